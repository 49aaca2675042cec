"""Everything that one step gathers."""

from __future__ import annotations

import time
from collections import defaultdict
from typing import Any

from torch import Tensor

from . import tensors
from .link import real
from .memory import Memory
from .numerics import Numerics
from .timeline import Timeline
from .tree import Node

#: Of a step that holds more backward passes, the loss is that of the first so many.
_LOSSES = 4096


class Step:
    def __init__(self, number: int, began: int | None = None) -> None:
        self.number = number
        self.began = began or time.perf_counter_ns()
        self.unix_ns = time.time_ns()
        self.time_ns = 0
        #: The CUDA event after which everything here can be read.
        self.finished: Any = None
        self.counts = False
        self.is_uncountable = False
        #: Whether calls inside the model are followed at all.
        self.follows = False
        self.timeline: Timeline | None = None
        self.times_modules = False
        self.memory: Memory | None = None
        self.numerics: Numerics | None = None
        self.shapes: dict[Node, tuple[list[str], list[str]]] | None = None
        self.is_traced = False
        #: One step in so many is sampled once the job has settled.
        self.stride = 1
        self.calls: dict[Node, int] = defaultdict(int)
        self.recalls: dict[Node, int] = defaultdict(int)
        #: By module, operation and pass.
        self.flops: dict[tuple[Node, str, str], int] = defaultdict(int)
        self.uncounted: set[tuple[Node, str, str]] = set()
        self.op_calls: dict[tuple[Node, str, str], int] = defaultdict(int)
        self.op_ns: dict[tuple[Node, str, str], int] = defaultdict(int)
        self.flops_by_type: dict[Any, int] = defaultdict(int)
        self.bytes_moved: dict[Node, int] = defaultdict(int)
        self.held: dict[str, int] = {}
        self.overhead_ns = 0
        self.micro_batches = 0
        self.samples: int | None = None
        self.tokens: int | None = None
        self.skipped = False
        self._batches_seen = 0
        self._losses: list[tuple[Any, float | None]] = []
        self._norms: list[Any] = []
        self._rate: Any = None

    def copy_of_counts(self) -> tuple[Any, ...]:
        return self.calls.copy(), self.flops.copy(), self.uncounted.copy()

    def take_counts(self, counts: tuple[Any, ...]) -> None:
        self.calls, self.flops, self.uncounted = (part.copy() for part in counts)
        self.counts = self.follows = True

    def main_type(self) -> Any:
        """The type of number in which most of the work was done, if that was looked at."""
        return max(self.flops_by_type, key=self.flops_by_type.__getitem__, default=None)

    def note_batch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """From the first call of a micro-batch, whose first dimension is taken for the samples."""
        if self._batches_seen > self.micro_batches:
            return
        self._batches_seen = self.micro_batches + 1
        batch = next(tensors.within([kwargs.get("input_ids"), args, kwargs]), None)
        if batch is not None and batch.dim() and not batch.is_nested:
            self.samples = (self.samples or 0) + batch.shape[0]
            if batch.dim() == 2 and not batch.is_floating_point():
                self.tokens = (self.tokens or 0) + batch.numel()

    def note_loss(self, loss: Any, weight: float | None = None) -> None:
        """Without a weight, a loss that was just divided counts whole, and any other as a mean."""
        if not isinstance(loss, Tensor) or len(self._losses) >= _LOSSES:
            return
        if weight is None and _was_scaled(loss.grad_fn):
            weight = 1.0
        if (value := _scalar(loss)) is not None:
            self._losses.append((value, weight))

    def note_rate(self, rate: Any) -> None:
        self._rate = _scalar(rate)

    def note_norm(self, norm: Any) -> None:
        if len(self._norms) < _LOSSES and (value := _scalar(norm)) is not None:
            self._norms.append(value)

    def is_readable(self) -> bool:
        return (self.finished is None or self.finished.query()) and (
            self.timeline is None or self.timeline.is_readable()
        )

    def row(self) -> dict[str, Any]:
        """The protocol's `Step`, with this rank's own loss, samples and tokens."""
        even = 1 / max(len(self._losses), 1)
        terms = [float(loss) * (weight or even) for loss, weight in self._losses]
        norms = {real(float(norm)) for norm in self._norms}
        return {
            "step": self.number,
            "loss": real(sum(terms)) if terms else None,
            "skipped": self.skipped,
            "time_ns": self.time_ns,
            "samples": self.samples,
            "tokens": self.tokens,
            "lr": None if self._rate is None else real(float(self._rate)),
            # Norms that differ are those of parts, and none of them is the model's.
            "grad_norm": norms.pop() if len(norms) == 1 else None,
        }


def _was_scaled(node: Any) -> bool:
    """Looks into a sum's first term, as in `loss / n + extra`."""
    while type(node).__name__.startswith("AddBackward"):
        node = node.next_functions[0][0]
    return type(node).__name__.startswith(("Div", "Mul"))


def _scalar(value: Any) -> Any:
    """Something that `float` can read once the step is over."""
    if not isinstance(value, Tensor):
        return value
    is_partial = any(not p.is_replicate() for p in getattr(value, "placements", ()))
    share = None if is_partial or value.numel() != 1 else tensors.local(value)
    if share is None or not share.is_floating_point():
        return None
    return share.item() if share.is_cpu else tensors.to_host(share)
