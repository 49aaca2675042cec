"""Finds the step in which a loss or a gradient first stops being finite, and where that began.

Checking every module in every step would cost too much. So only the loss and a few gradients are
checked. On a CPU the pass that failed is then run again in a fork. On a GPU the failure is known
only a step later, so each module is watched for a while, for the next occurrence.
"""

from __future__ import annotations

import math
import weakref
from time import monotonic
from typing import Any

import torch

from ..health import frames
from ..model.tree import Node
from ..probes.dispatch import unseen
from ..runtime import tensors
from ..runtime.connection import real
from ..tracking.step import Step
from .check import Check
from .module_sums import ModuleSums, total
from .replay import Call, Replay

_CALLS_KEPT = 16
_STEPS_WATCHED = 200
_REPLAY_PATIENCE_S = 2
#: The share of a CPU's step that checking gradients may take, and what checking one costs.
_GRADIENT_SHARE = 0.001
_NS_PER_TENSOR = 100_000
_NS_PER_VALUE = 0.25
#: Python adds up this many values faster than torch can start an operation with cold caches.
_FEW_VALUES = 1024


class NonFinite(Check):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        #: The protocol's `NonFinite`, once there has been a failure.
        self._fact: dict[str, Any] | None = None
        self._is_settled = False
        self._calls: list[Call] = []
        self._replay: Replay | None = None
        self._report_at = math.inf
        self._backward_line: dict[str, Any] | None = None
        self._checked: list[weakref.ref[Any]] | None = None
        #: The modules without children, in the order in which they run.
        self._layers: list[Node] = []
        self._step_ns = 0
        self._sums: ModuleSums | None = None
        self._watch_until: int | None = None
        #: What the device has yet to tell of this step: sums of inputs, and of gradients.
        self._inputs: list[Any] = []
        self._gradients: list[Any] = []
        self._weights_are_intact = True

    def begin_step(self, step: Step) -> None:
        if self._watch_until is None:
            # Many faults show at once, and the first step is a warm-up anyway.
            self._watch_until = step.number if self.tracker.devices.gpu else 0
        self._sums = None
        if step.number <= self._watch_until and not self._is_settled:
            self._sums = ModuleSums(self.tracker)
            step.observe(self._sums)

    def before_call(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._fact is not None:
            return
        if self.tracker.devices.is_cpu:
            if len(self._calls) < _CALLS_KEPT:
                self._calls.append(Call.now(node, args, kwargs))
        elif len(self._inputs) < _CALLS_KEPT:
            first = tensors.first_float([args, kwargs])
            if first is not None and first.grad_fn is None:
                self._inputs.append(tensors.to_host(total(first)))

    def before_backward(self, outputs: Any, loss: Any) -> None:
        if self._sums is not None:
            self._sums.watch_backward(outputs)
        if self._fact is None and isinstance(loss, float) and not math.isfinite(loss):
            self._found(self.tracker.step.number, "forward", loss)

    def after_backward(self) -> None:
        step = self.tracker.step
        # Loss scaling overflows on purpose now and then.
        if self._fact is None and not self.tracker.scales_loss:
            if self._checked is None or (step.micro_batches == 1 and step.is_checked):
                self._checked = self._choose_gradients()
            for reference in self._checked:
                gradient = tensors.local(getattr(reference(), "grad", None))
                if gradient is None:
                    continue
                if not gradient.is_cpu:
                    self._gradients.append(tensors.to_host(total(gradient)))
                elif not math.isfinite(_sum_on_cpu(gradient)):
                    self._found(step.number, "backward")
                    break
        self._calls = []

    def _choose_gradients(self) -> list[weakref.ref[Any]]:
        """A fault reaches every layer before it, so the first layers' gradients tell the most."""
        if len(calls := self.tracker.step.calls) > 1:  # Only some steps follow inner calls.
            self._layers = [node for node in calls if not node.children]
        nodes = dict.fromkeys([*self._layers, *self.tracker.models.nodes])
        trained = [p for node in nodes for p in node.own_parameters() if p.grad is not None]
        trained[:3] = sorted(trained[:3], key=lambda parameter: parameter.numel())
        budget_ns = self._step_ns * _GRADIENT_SHARE if self.tracker.devices.is_cpu else 0
        chosen: list[weakref.ref[Any]] = []
        for parameter in trained:
            budget_ns -= _NS_PER_TENSOR + parameter.numel() * _NS_PER_VALUE
            if budget_ns < 0 and chosen:
                break
            chosen.append(weakref.ref(parameter))
        return chosen

    def _found(self, number: int, place: str, loss: float | None = None) -> None:
        """Starts to look for a failure's origin. The report waits a moment for a replay."""
        is_now = number == self.tracker.step.number and self.tracker.devices.is_cpu
        self._fact = {"step": number, "place": place, "loss": real(loss)}
        if is_now and place == "backward":
            self._fact["last_reached"] = self._last_module_reached()
        if is_now and self._calls and not self.tracker.splits_model:
            self._backward_line = frames.source(frames.here())
            self._replay = Replay.start(self._calls, place == "backward", self.tracker.models)
        self._watch_until = self.tracker.step.number + _STEPS_WATCHED
        self._report_at = monotonic() + _REPLAY_PATIENCE_S
        if self._replay is None:
            self.report("non_finite", self._fact)

    def _last_module_reached(self) -> str | None:
        """The last module with a non-finite gradient. The fault is in it or after it."""
        for node in reversed(self._layers):
            gradients = (tensors.local(parameter.grad) for parameter in node.own_parameters())
            with unseen():
                if any(it is not None and not torch.isfinite(it).all() for it in gradients):
                    return node.path
        return None

    def end_step(self, step: Step) -> None:
        self._calls = []
        self._collect_replay(wait=False)
        if self._replay is not None and monotonic() > self._report_at:
            self._report_at = math.inf
            self.report("non_finite", self._fact)
        if self._inputs or self._gradients or self._sums is not None:
            sums = self._sums and self._sums.finish()
            step.results[self] = (self._inputs, self._gradients, sums)
            self._inputs, self._gradients = [], []

    def read_step(self, step: Step, row: dict[str, Any]) -> None:
        self._step_ns = row["time_ns"]
        is_finite = not (isinstance(row["loss"], str) or isinstance(row["grad_norm"], str))
        if is_finite and self not in step.results:
            self._weights_are_intact = True
            return
        inputs, gradients, sums = step.results.get(self, ((), (), None))
        bad_loss = isinstance(row["loss"], str)
        bad_norm = isinstance(row["grad_norm"], str) and not self.tracker.scales_loss
        has_failed = bad_loss or bad_norm or _any_non_finite(gradients)
        if has_failed and self._fact is None:
            from_input = bad_loss and _any_non_finite(inputs)
            place = "input" if from_input else "forward" if bad_loss else "backward"
            self._found(step.number, place, float(row["loss"]) if bad_loss else None)
            self._is_settled = from_input
        if (
            sums is not None
            and self._fact is not None
            and not self._is_settled
            and not self._replay
        ):
            if not self._weights_are_intact:
                self._is_settled = bad_loss
            elif origin := sums.origin(bad_loss, not self.tracker.scales_loss):
                self._settle({"source": None, **origin, "located_in_step": step.number})
        self._weights_are_intact = not has_failed or row["skipped"]

    def at_exit(self) -> None:
        self._collect_replay(wait=True)

    def _collect_replay(self, wait: bool) -> None:
        if self._replay is not None and (origin := self._replay.result(wait)) is not None:
            self._replay = None
            if origin.get("place") == "loss":
                origin["source"] = self._backward_line
            # A model that keeps a state may have run differently, so its modules are still watched.
            if origin.get("module") is not None or origin.get("place") == "input":
                self._settle(origin)
            else:
                self._fact = {**(self._fact or {}), **origin}
                self.report("non_finite", self._fact)

    def _settle(self, origin: dict[str, Any]) -> None:
        self._is_settled, self._fact = True, {**(self._fact or {}), **origin}
        self.report("non_finite", self._fact)


def _sum_on_cpu(tensor: Any) -> float:
    is_short = tensor.dim() == 1 and len(tensor) <= _FEW_VALUES
    return float(abs(sum(tensor.tolist())) if is_short else total(tensor).item())


def _any_non_finite(sums: Any) -> bool:
    return any(it is not None and not math.isfinite(it.item()) for it in sums)
