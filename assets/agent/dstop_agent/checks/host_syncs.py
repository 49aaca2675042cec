"""Counts, in one step now and then, the operations for which the host must wait for the GPU."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch

from ..health import frames
from ..probes import dispatch
from ..runtime.guard import guarded
from ..tracking.step import Step
from .check import Check

#: Maps an operation to the name by which users call it. Each needs a value from the GPU.
_SYNCING = {
    "_local_scalar_dense": "item",
    "_to_copy": "cpu",
    "nonzero": "nonzero",
    "masked_select": "masked_select",
    "equal": "equal",
}
_FIRST_STEP = 16
_LINES_SENT = 4


class HostSyncs(Check):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._steps = 0
        self._next = _FIRST_STEP
        self._kernels: Any = None
        self._counts: Counter[tuple[Any, ...]] = Counter()
        self._was_free = True

    def begin_step(self, step: Step) -> None:
        self._steps += 1
        # Other probes have kernels for the same operations, in their step and until the next.
        was_free, self._was_free = self._was_free, not (step.memory or step.on_new_tensors)
        is_free = was_free and self._was_free and "memory" not in self.tracker.models.kinds
        if self._steps >= self._next and is_free and self.tracker.devices.gpu is not None:
            self._next *= 2
            self._kernels = dispatch.watch_calls(_SYNCING, guarded(self._note))
            step.is_seen_throughout = True

    def _note(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        target = kwargs.get("device")
        waits = name != "_to_copy" or (
            target == torch.device("cpu") and not kwargs.get("non_blocking")
        )
        if waits and args[0].is_cuda and (line := frames.source(frames.here())):
            self._counts[(_SYNCING[name], *line.values())] += 1

    def end_step(self, step: Step) -> None:
        if self._kernels is None:
            return
        self._kernels._destroy()
        counts, self._counts, self._kernels = self._counts, Counter(), None
        lines = [
            {"operation": name, "source": dict(zip(("file", "line", "function"), line)), "count": n}
            for (name, *line), n in counts.most_common(_LINES_SENT)
        ]
        step.results[self] = {
            "step": step.number,
            "micro_batches": step.micro_batches,
            "lines": lines,
        }

    def read_step(self, step: Step, row: dict[str, Any]) -> None:
        # An evaluation may well read every result, and says nothing of the other steps.
        if (fact := step.results.get(self)) and not row["phases"].keys() & {
            "evaluation",
            "checkpoint",
        }:
            self.report("host_syncs", fact)
