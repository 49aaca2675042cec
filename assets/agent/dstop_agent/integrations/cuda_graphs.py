"""Counts a CUDA graph's work while the job captures it, and books that work at each replay.

Nothing of the agent's enters a graph, so the modules inside one have no times.
"""

from __future__ import annotations

import weakref
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from ..model.graph import is_compiled_backward, running_node
from ..model.tree import Node
from ..probes.timeline import Timeline
from ..runtime import guard
from ..runtime.wrapping import around
from ..tracking.flop_cache import FlopCache
from ..tracking.step import Step
from ..tracking.tracker import Tracker
from ..tracking.updates import Updates


class _PhasesSeen(Timeline):
    def __init__(self) -> None:
        self.seen: set[str] = set()

    def mark(self, phase: str, *details: Any, **options: Any) -> None:
        self.seen.add(phase)


class Capture(Step):
    """A `Step` that collects the counts while a CUDA graph is captured."""

    def __init__(self, number: int) -> None:
        self._phases = _PhasesSeen()
        super().__init__(number, self._phases)
        self.counts = self.follows = self.is_capture = True
        self.shapes = {}
        self.outside = Node(None)
        #: The modules whose work is in the graph, and all above them.
        self.nodes: set[Node] = set()
        self.was_replayed = False

    def keep(self, value: Any) -> Any:
        """Each replay writes its own value into the captured tensor."""
        return value.detach() if isinstance(value, Tensor) else value

    def finish(self) -> None:
        ran = {*self.calls, *(node for node, _, _ in self.op_calls)} - {self.outside}
        self.nodes = {above for node in ran if node for above in node.chain}

    def phase(self) -> str:
        """Returns the graph's phase, or `other` for several, since a replay is timed whole."""
        phases = {"backward" if p == "recompute" else p for p in self._phases.seen} - {"other"}
        return phases.pop() if len(phases) == 1 else "other"

    def add_to(self, step: Step, caller: Node | None, phase: str, root: Node) -> None:
        """Adds a replay to the step. `caller` replays the graph, and was counted already."""
        running = caller.chain if caller else ()
        step.untimed.update(self.nodes.difference(running))
        step.uncountable |= self.uncountable
        for node, calls in self.calls.items():
            if node not in running:
                step.calls[node] += calls
        for key, calls in self.op_calls.items():
            booked = key
            if key[0] is self.outside:
                booked = (root, *key[1:]) if caller is None else (caller, key[1], phase)
            if key in self.uncounted:
                step.uncounted.add(booked)
            if key in self.flops:
                step.flops[booked] += self.flops[key]
            if step.shapes is not None:
                step.op_calls[booked] += calls
        if step.shapes is not None:
            step.shapes = {**(self.shapes or {}), **step.shapes}
            for dtype, count in self.flops_by_type.items():
                step.flops_by_type[dtype] += count
        if caller is None:
            step.add_results_of(self)


class _Suspended(NamedTuple):
    """The tracker's state from before a capture, to be restored afterwards."""

    graph: int
    step: Step
    flop_cache: FlopCache


class CudaGraphs:
    def __init__(self, tracker: Tracker, updates: Updates, resample: Callable[[], None]) -> None:
        self._tracker = tracker
        self._updates = updates
        self._resample = resample
        self._captures: weakref.WeakKeyDictionary[Any, Capture] = weakref.WeakKeyDictionary()
        self._suspended: _Suspended | None = None

    def install(self, wake: Callable[[], None]) -> None:
        def before_capture(graph: Any, *args: Any, **kwargs: Any) -> Any:
            with guard.capture_lock:
                guard.graphs_in_capture.add(id(graph))
            self._forget(graph)
            if self._is_followed():
                wake()
            return graph

        graph = torch.cuda.CUDAGraph
        around(graph, "capture_begin", before_capture, self._begin_capture)
        around(graph, "capture_end", self._end_capture, self._after_capture)
        around(graph, "replay", self._begin_replay, self._end_replay)
        around(graph, "reset", self._forget)

    def _is_followed(self) -> bool:
        """Whether to follow this graph. `torch.compile`'s own are counted from their FX graphs."""
        tracker = self._tracker
        is_ours = not tracker.thread or tracker.is_ours()
        is_compiled = tracker.in_region or is_compiled_backward(running_node())
        return is_ours and tracker.watching and not is_compiled

    def _forget(self, graph: Any) -> None:
        self._captures.pop(graph, None)

    def _begin_capture(self, graph: Any, result: None) -> None:
        tracker = self._tracker
        if not guard.is_capturing():  # The capture failed to begin.
            guard.graphs_in_capture.discard(id(graph))
        elif self._is_followed() and self._suspended is None:
            self._suspended = _Suspended(id(graph), tracker.step, tracker.flop_cache)
            tracker.step = self._captures[graph] = Capture(tracker.step.number)
            tracker.flop_cache = FlopCache()
            tracker.update_interception()

    def _end_capture(self, graph: Any) -> Any:
        tracker, suspended = self._tracker, self._suspended
        if suspended is not None and suspended.graph == id(graph):
            self._captures[graph].finish()
            tracker.step, tracker.flop_cache, self._suspended = (
                suspended.step,
                suspended.flop_cache,
                None,
            )
            tracker.update_interception()
        return graph

    def _after_capture(self, graph: Any, result: None) -> None:
        guard.graphs_in_capture.discard(id(graph))

    def _begin_replay(self, graph: Any) -> tuple[Capture | None, str, Node | None] | None:
        tracker = self._tracker
        tracker.progress += 1
        if not (tracker.models.nodes and self._is_followed()):
            return None
        capture, is_outermost = self._captures.get(graph), not (tracker.here or tracker.passes)
        if is_outermost:
            self._updates.after_update_by_hand()
        tracker.flop_cache.stop_skipping(tracker.step, tracker.owners, is_outermost)
        token = capture, tracker.phase, tracker.owner
        if is_outermost and capture is not None:
            tracker.move(capture.phase(), None)
        return token

    def _end_replay(self, token: tuple[Capture | None, str, Node | None], result: None) -> None:
        tracker, step = self._tracker, self._tracker.step
        capture, phase, owner = token
        tracker.move(phase, owner)
        step.memory = None  # A graph's tensors are allocated once, in its capture.
        caller, phase = tracker.locate()
        if capture is None:
            unknown = caller or tracker.models.nodes[0]
            step.uncountable.update(unknown.chain, unknown.walk())
            step.untimed.update(node for node in unknown.walk() if node is not caller)
            return
        capture.add_to(step, caller, phase, tracker.models.nodes[0])
        if not capture.was_replayed:
            capture.was_replayed = True
            self._resample()
        if caller is None and not tracker.passes:
            self._updates.after_replay(capture)
