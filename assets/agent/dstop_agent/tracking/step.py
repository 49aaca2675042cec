"""Everything that one step gathers."""

from __future__ import annotations

import weakref
from collections import defaultdict
from typing import Any, Callable, NamedTuple, Protocol

import torch
from torch import Tensor

from ..model.tree import Node
from ..probes.experts import ExpertLoads
from ..probes.flops import Deferred
from ..probes.kernels import Recording
from ..probes.memory import Memory
from ..probes.numerics import Numerics
from ..probes.timeline import Timeline
from ..runtime import tensors
from ..runtime.connection import real
from .batch import Batches
from .loss import Accumulation, Scale

#: The most losses, norms or overflow flags that a step keeps; later ones are ignored.
_MOST_VALUES = 4096


class CallObserver(Protocol):
    """Sees each call of a module in one step. `caller` is `None` for an outermost call."""

    def enter(self, node: Node, caller: Node | None, inputs: Any) -> None: ...

    def leave(self, node: Node, output: Any) -> None: ...


class Collective(NamedTuple):
    operation: str
    group: str
    ranks: tuple[int, ...]


class Step:
    def __init__(self, number: int, timeline: Timeline) -> None:
        self.number = number
        #: Whether the checks that are too costly for every step run in this one.
        self.is_checked = False
        self.timeline = timeline
        self.unix_ns = 0
        #: The CUDA events after which the host copies of the step's figures can be read.
        self.copies_done: list[Any] = []
        #: Every step's phases are timed, but only a sampled step's modules.
        self.is_sampled = False
        self.is_capture = False
        self.is_replicated = False
        self.counts = False
        #: Whether the counts are those of an earlier step, which this one has repeated.
        self.is_repeat = False
        self.is_uncountable = False
        #: Whether calls inside the model are followed at all.
        self.follows = False
        self.times_modules = False
        self.memory: Memory | None = None
        self.numerics: Numerics | None = None
        self.kernels: Recording | None = None
        self.experts: ExpertLoads | None = None
        self.shapes: dict[Node, tuple[list[str], list[str]]] | None = None
        self.is_traced = False
        #: One step in `stride` is sampled once the job has settled.
        self.stride = 1
        self.calls: dict[Node, int] = defaultdict(int)
        self.recalls: dict[Node, int] = defaultdict(int)
        #: FLOPs by module, operation and pass.
        self.flops: dict[tuple[Node, str, str], int] = defaultdict(int)
        self.uncounted: set[tuple[Node, str, str]] = set()
        self.deferred: list[tuple[tuple[Node, str, str], Deferred]] = []
        #: The modules with unknown times, as in a CUDA graph, and those with unknown FLOPs.
        self.untimed: set[Node] = set()
        self.uncountable: set[Node] = set()
        #: The modules that ran inside compiled graphs, and those that called such graphs.
        self.in_graphs: set[Node] = set()
        self.beside_graphs: set[Node] = set()
        #: The autograd numbers that compiled regions span, and those among them that are counted.
        self.regions: list[list[float]] = []
        self.counted_nodes: set[int | None] = set()
        #: The node charged with work outside every module, if that is not the root.
        self.outside: Node | None = None
        self.op_calls: dict[tuple[Node, str, str], int] = defaultdict(int)
        self.op_ns: dict[tuple[Node, str, str], int] = defaultdict(int)
        self.flops_by_type: dict[Any, int] = defaultdict(int)
        self.bytes_moved: dict[Node, int] = defaultdict(int)
        #: The calls and the bytes of each kind of collective.
        self.collectives: dict[Collective, list[int]] = {}
        self.held: dict[str, int] = {}
        #: The agent's own time on the host: in the step, and in describing it afterwards.
        self.overhead_ns = self.reporting_ns = 0
        self.micro_batches = 0
        #: The micro-batch that a pipeline is working on, and how many it has begun.
        self.chunk: int | None = None
        self.chunks = 0
        self.batches = Batches()
        #: Whether the optimizer may run the same batch again, through its closure.
        self.repeats_batch = False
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
        self._losses: list[tuple[Any, float | Scale]] = []
        self._norms: list[Any] = []
        #: The learning rates of each optimizer's groups, by the optimizer's id.
        self._rates: dict[int, list[Any]] = {}

    def observe(self, observer: CallObserver) -> None:
        self.observers.append(observer)
        self.follows = True

    @property
    def sees_operations(self) -> bool:
        return self.counts or self.memory is not None or self.is_seen_throughout

    def copy_of_counts(self) -> tuple[Any, ...]:
        return self.calls.copy(), self.flops.copy(), self.uncounted.copy(), self.uncountable.copy()

    def take_counts(self, counts: tuple[Any, ...], is_repeat: bool = False) -> None:
        """The counts of a repeat are final, and so are shared and not copied."""
        own = counts if is_repeat else [it.copy() for it in counts]
        self.calls, self.flops, self.uncounted, self.uncountable = own
        self.counts, self.follows, self.is_repeat = True, True, is_repeat

    def main_type(self) -> Any:
        """Returns the dtype in which most of the work was done, if that was measured."""
        return max(self.flops_by_type, key=self.flops_by_type.__getitem__, default=None)

    def convolution_share(self) -> float:
        """Returns the share of the step's FLOPs that is in convolutions."""
        ours = sum(count for (_, name, _), count in self.flops.items() if "convolution" in name)
        return ours / max(sum(self.flops.values()), 1)

    def note_batch(
        self, model: Node, args: Any, kwargs: dict[str, Any], chunk: tuple[int, bool] | None
    ) -> None:
        """Takes the batch from the first call of a micro-batch that records gradients."""
        is_first = self._batches_seen <= self.micro_batches and torch.is_grad_enabled()
        if chunk is not None:
            self.chunk, self.chunks, is_first = chunk[0], max(self.chunks, chunk[0] + 1), chunk[1]
        elif self.chunks or (self.repeats_batch and self._batches_seen):
            is_first = False
        self.batch_is_from_last_call = is_first
        if is_first:
            self._batches_seen = self.micro_batches + 1
            self.batches.add(model, args, kwargs)

    def note_special_call(self, node: Node, inputs: Any) -> None:
        if node.role == "time first":
            self.batches.note_time_first(inputs)
        elif self.experts is not None:
            self.experts.note(node, inputs)

    def note_traffic(self, collective: Collective, owner: Node, size: int) -> None:
        self.bytes_moved[owner] += size
        totals = self.collectives.setdefault(collective, [0, 0])
        totals[:] = totals[0] + 1, totals[1] + size

    def note_loss(self, loss: Any, weight: float | Scale) -> Any:
        if not isinstance(loss, Tensor) or len(self._losses) >= _MOST_VALUES:
            return None
        value = self.keep(loss) if loss.is_floating_point() else None
        if value is not None and not (self.repeats_batch and self._losses):
            self._losses.append((value, weight))
        return value

    def note_rates(self, optimizer: int, rates: list[Any]) -> None:
        self._rates[optimizer] = [self.keep(rate) for rate in rates]

    def note_norm(self, norm: Any) -> None:
        if len(self._norms) < _MOST_VALUES and (value := self.keep(norm)) is not None:
            self._norms.append(value)

    def note_overflow(self, found_inf: Any) -> None:
        """Notes the `found_inf` flag, which makes a fused optimizer skip its update."""
        # The first update of a second optimizer comes after its step has been ended.
        if found_inf is None or not (self.micro_batches or self.is_capture):
            return
        if len(self._overflows) < _MOST_VALUES and (value := self.keep(found_inf)) is not None:
            self._overflows.append(value)

    def add_results_of(self, capture: Step) -> None:
        """Adds a captured graph's losses and other results, once its replay has been queued."""
        self.micro_batches += capture.micro_batches
        for loss, weight in capture._losses:
            self.note_loss(loss, weight.kept(self.keep) if isinstance(weight, Scale) else weight)
        for norm in capture._norms:
            self.note_norm(norm)
        for found_inf in capture._overflows:
            self.note_overflow(found_inf)
        for optimizer, rates in capture._rates.items():
            self.note_rates(optimizer, rates)
        self.batches.extend(capture.batches)

    def keep(self, value: Any) -> Any:
        """Returns a value that `float` can read once the step is over."""
        if not isinstance(value, Tensor):
            return value
        if type(value) is Tensor and value.is_cpu and not tensors.may_be_wrapped():
            return value.item() if value.numel() == 1 and not value.is_complex() else None
        is_partial = any(not p.is_replicate() for p in getattr(value, "placements", ()))
        share = None if is_partial else tensors.local(tensors.unwrapped(value))
        if share is None or share.numel() != 1 or share.is_complex():
            return None
        return share.item() if share.is_cpu else tensors.to_host(share)

    def settle_counts(self) -> None:
        """Adds the FLOPs that had to wait for values from the device."""
        for key, (copies, count) in self.deferred:
            self.flops[key] += count(*(copy.tolist() for copy in copies))
        self.deferred = []

    def is_readable(self) -> bool:
        return all(event.query() for event in self.copies_done) and self.timeline.is_readable()

    def gpu_overhead_ns(self) -> int:
        """How much longer the agent's kernels took than the agent's work on the host."""
        on_gpu = self.numerics is not None and self.timeline.last.gpu is not None
        return max(self.timeline.overhead_ns - self.overhead_ns, 0) if on_gpu else 0

    def row(self, accumulation: Accumulation) -> dict[str, Any]:
        """The protocol's `Step` for this rank alone, once the timeline has been read."""
        phases = self.timeline.phases()
        norms = {real(float(norm)) for norm in self._norms}
        rates = [real(float(it)) for own in self._rates.values() for it in own if it is not None]
        return {
            "step": self.number,
            "loss": real(accumulation.combine(self._losses)),
            "skipped": self.skipped or any(map(float, self._overflows)),
            "time_ns": sum(phases.values()),
            "phases": phases,
            "overhead_ns": self.timeline.overhead_ns,
            **self.batches.figures(),
            "lr": rates[0] if rates else None,
            "lrs": rates if len(rates) > 1 else [],
            # Norms that differ cover parts of the model, so none is the model's norm.
            "grad_norm": norms.pop() if len(norms) == 1 else None,
        }
