"""Everything that one step gathers."""

from __future__ import annotations

import weakref
from collections import defaultdict
from typing import Any, Callable, Protocol

import torch
from torch import Tensor

from ..model.tree import Node
from ..probes.memory import Memory
from ..probes.numerics import Numerics
from ..probes.timeline import Timeline
from ..runtime import tensors
from ..runtime.connection import real

#: The most losses, norms or overflow flags that a step keeps; later ones are ignored.
_MOST_VALUES = 4096


class CallObserver(Protocol):
    """Sees each call of a module in one step. `caller` is `None` for an outermost call."""

    def enter(self, node: Node, caller: Node | None, inputs: Any) -> None: ...

    def leave(self, node: Node, output: Any) -> None: ...


class Step:
    def __init__(self, number: int, timeline: Timeline) -> None:
        self.number = number
        self.timeline = timeline
        self.unix_ns = 0
        #: The CUDA events after which the host copies of the step's figures can be read.
        self.copies_done: list[Any] = []
        #: Every step's phases are timed, but only a sampled step's modules.
        self.is_sampled = False
        self.is_capture = False
        self.is_replicated = False
        self.counts = False
        self.is_uncountable = False
        #: Whether calls inside the model are followed at all.
        self.follows = False
        self.times_modules = False
        self.memory: Memory | None = None
        self.numerics: Numerics | None = None
        self.shapes: dict[Node, tuple[list[str], list[str]]] | None = None
        self.is_traced = False
        #: One step in `stride` is sampled once the job has settled.
        self.stride = 1
        self.calls: dict[Node, int] = defaultdict(int)
        self.recalls: dict[Node, int] = defaultdict(int)
        #: FLOPs by module, operation and pass.
        self.flops: dict[tuple[Node, str, str], int] = defaultdict(int)
        self.uncounted: set[tuple[Node, str, str]] = set()
        #: The modules with unknown times, as in a CUDA graph, and those with unknown FLOPs.
        self.untimed: set[Node] = set()
        self.uncountable: set[Node] = set()
        #: The node charged with work outside every module. Only a capture keeps such work.
        self.outside: Node | None = None
        self.op_calls: dict[tuple[Node, str, str], int] = defaultdict(int)
        self.op_ns: dict[tuple[Node, str, str], int] = defaultdict(int)
        self.flops_by_type: dict[Any, int] = defaultdict(int)
        self.bytes_moved: dict[Node, int] = defaultdict(int)
        self.held: dict[str, int] = {}
        #: The agent's own time on the host: in the step, and in describing it afterwards.
        self.overhead_ns = self.reporting_ns = 0
        self.micro_batches = 0
        self.samples: int | None = None
        self.tokens: int | None = None
        self.skipped = False
        #: The optimizers whose updates were captured; `None` ends a step that has no optimizer.
        self.captured_updates: list[weakref.ref[Any] | None] = []
        self.batch_is_from_last_call = False
        self.observers: list[CallObserver] = []
        #: Is given the results of products and copies, with the module that made them.
        self.on_new_tensors: Callable[[Any, Node | None], None] | None = None
        #: Whether operations are intercepted outside the model too.
        self.is_seen_throughout = False
        #: What each check has gathered in the step, and the checks' methods and arguments to call
        #: once the step's copies from the device can be read.
        self.results: dict[object, Any] = {}
        self.when_read: list[tuple[Any, ...]] = []
        self._batches_seen = 0
        self._overflows: list[Any] = []
        self._losses: list[tuple[Any, float | None]] = []
        self._norms: list[Any] = []
        self._rate: Any = None

    def observe(self, observer: CallObserver) -> None:
        self.observers.append(observer)
        self.follows = True

    @property
    def sees_operations(self) -> bool:
        return self.counts or self.memory is not None or self.is_seen_throughout

    def copy_of_counts(self) -> tuple[Any, ...]:
        return self.calls.copy(), self.flops.copy(), self.uncounted.copy()

    def take_counts(self, counts: tuple[Any, ...]) -> None:
        self.calls, self.flops, self.uncounted = (part.copy() for part in counts)
        self.counts = self.follows = True

    def main_type(self) -> Any:
        """Returns the dtype in which most of the work was done, if that was measured."""
        return max(self.flops_by_type, key=self.flops_by_type.__getitem__, default=None)

    def convolution_share(self) -> float:
        """Returns the share of the step's FLOPs that is in convolutions."""
        ours = sum(count for (_, name, _), count in self.flops.items() if "convolution" in name)
        return ours / max(sum(self.flops.values()), 1)

    def note_batch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Takes the batch from the first call of a micro-batch that records gradients."""
        is_first = self._batches_seen <= self.micro_batches and torch.is_grad_enabled()
        self.batch_is_from_last_call = is_first
        if is_first:
            self._batches_seen = self.micro_batches + 1
            self.add_batch(args, kwargs)

    def add_batch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The first dimension of the first input is taken for the samples."""
        batch = next(tensors.within([kwargs.get("input_ids"), args, kwargs]), None)
        if batch is not None and batch.dim() and not batch.is_nested:
            self.samples = (self.samples or 0) + batch.shape[0]
            if batch.dim() == 2 and not batch.is_floating_point():
                self.tokens = (self.tokens or 0) + batch.numel()

    def note_loss(self, loss: Any, weight: float | None = None) -> Any:
        """Notes a loss. Without a weight, pre-scaled losses are summed and others averaged."""
        if not isinstance(loss, Tensor) or len(self._losses) >= _MOST_VALUES:
            return None
        if weight is None and _was_scaled(loss.grad_fn):
            weight = 1.0
        if (value := self._keep(loss)) is not None:
            self._losses.append((value, weight))
        return value

    def note_rate(self, rate: Any) -> None:
        self._rate = self._keep(rate)

    def note_norm(self, norm: Any) -> None:
        if len(self._norms) < _MOST_VALUES and (value := self._keep(norm)) is not None:
            self._norms.append(value)

    def note_overflow(self, found_inf: Any) -> None:
        """Notes the `found_inf` flag, which makes a fused optimizer skip its update."""
        # The first update of a second optimizer comes after its step has been ended.
        if found_inf is None or not (self.micro_batches or self.is_capture):
            return
        if len(self._overflows) < _MOST_VALUES and (value := self._keep(found_inf)) is not None:
            self._overflows.append(value)

    def add_results_of(self, capture: Step) -> None:
        """Adds a captured graph's losses and other results, once its replay has been queued."""
        self.micro_batches += capture.micro_batches
        for loss, weight in capture._losses:
            self.note_loss(loss, weight)
        for norm in capture._norms:
            self.note_norm(norm)
        for found_inf in capture._overflows:
            self.note_overflow(found_inf)
        if capture._rate is not None:
            self.note_rate(capture._rate)
        if capture.samples is not None:
            self.samples = (self.samples or 0) + capture.samples
        if capture.tokens is not None:
            self.tokens = (self.tokens or 0) + capture.tokens

    def _keep(self, value: Any) -> Any:
        return _scalar(value)

    def is_readable(self) -> bool:
        return all(event.query() for event in self.copies_done) and self.timeline.is_readable()

    def gpu_overhead_ns(self) -> int:
        """How much longer the agent's kernels took than the agent's work on the host."""
        on_gpu = self.numerics is not None and self.timeline.last.gpu is not None
        return max(self.timeline.overhead_ns - self.overhead_ns, 0) if on_gpu else 0

    def row(self) -> dict[str, Any]:
        """The protocol's `Step` for this rank alone, once the timeline has been read."""
        phases = self.timeline.phases()
        even = 1 / max(len(self._losses), 1)
        terms = [float(loss) * (weight or even) for loss, weight in self._losses]
        norms = {real(float(norm)) for norm in self._norms}
        return {
            "step": self.number,
            "loss": real(sum(terms)) if terms else None,
            "skipped": self.skipped or any(map(float, self._overflows)),
            "time_ns": sum(phases.values()),
            "phases": phases,
            "overhead_ns": self.timeline.overhead_ns,
            "samples": self.samples,
            "tokens": self.tokens,
            "lr": None if self._rate is None else real(float(self._rate)),
            # Norms that differ cover parts of the model, so none is the model's norm.
            "grad_norm": norms.pop() if len(norms) == 1 else None,
        }


def _was_scaled(node: Any) -> bool:
    """Whether the loss was multiplied or divided last, also as in `loss / n + extra`."""
    while type(node).__name__.startswith("AddBackward"):
        node = node.next_functions[0][0]
    return type(node).__name__.startswith(("Div", "Mul"))


def _scalar(value: Any) -> Any:
    """Returns a value that `float` can read once the step is over."""
    if not isinstance(value, Tensor):
        return value
    is_partial = any(not p.is_replicate() for p in getattr(value, "placements", ()))
    share = None if is_partial or value.numel() != 1 else tensors.local(value)
    if share is None or not share.is_floating_point():
        return None
    return share.item() if share.is_cpu else tensors.to_host(share)
