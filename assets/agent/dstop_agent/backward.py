"""Follows a backward pass from module to module."""

from __future__ import annotations

import functools
from threading import get_ident
from time import perf_counter_ns
from typing import Any, NamedTuple

import torch

from . import dispatch
from .graph import Owners
from .guard import guarded, is_traced
from .tracker import Place, Tracker
from .tree import Node


class Running(NamedTuple):
    place: Place
    owners: Owners
    handles: list[Any]
    ends_micro_batch: bool


class Backward:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        #: The loss of the next pass and its weight in the step, if a library is about to scale it.
        self.announced: tuple[Any, float | None] | None = None
        self._on_handover = guarded(self._hand_over)
        self._on_last_node = guarded(lambda: tracker.move("reduce", None))

    def begin(self, outputs: Any, builds_graph: bool, accumulates: bool) -> Running | None:
        tracker, step = self._tracker, self._tracker.step
        if not tracker.is_ours() or is_traced():
            return None
        began = perf_counter_ns()
        place, owners, outermost = tracker.place(), tracker.owners, not tracker.passes
        dispatch.intercept(False)
        if not outermost:
            owners.outside = tracker.backward_owner()
        elif accumulates:
            step.note_loss(*(self.announced or (outputs[0] if len(outputs) == 1 else None,)))
            self.announced = None
            if step.memory is not None:
                step.memory.begin_backward(tracker.models.nodes)
                began = tracker.charge(tracker.models.nodes[0], "memory", began)
        if outermost and place.here is None:
            tracker.routine.backward(step, owners, outputs, builds_graph)
        tracker.move("backward", None)
        handles = []
        if step.times_modules or (builds_graph and step.follows):
            for node, owner in owners.handovers(outputs):
                handles.append(node.register_prehook(functools.partial(self._on_handover, owner)))
            tracker.charge(tracker.models.nodes[0], "time", began)
        if outermost and step.timeline is not None and self._reduces_at_the_end():
            self._mark_last_node(outputs, handles)
        tracker.passes.append((owners, builds_graph))
        tracker.owners, tracker.here = Owners(), None
        tracker.watching &= step.follows
        dispatch.intercept(tracker.watching and (step.counts or step.memory is not None))
        return Running(place, owners, handles, outermost and accumulates)

    def end(self, running: Running) -> None:
        tracker = self._tracker
        began = perf_counter_ns()
        tracker.passes.pop()
        tracker.owners = running.owners
        tracker.step.micro_batches += running.ends_micro_batch
        tracker.restore(running.place)
        for handle in running.handles:
            handle.remove()
        if running.handles:
            tracker.charge(tracker.models.nodes[0], "time", began)

    def _hand_over(self, owner: Node | None, gradients: Any) -> None:
        tracker = self._tracker
        began = perf_counter_ns()
        tracker.move("backward", owner)
        if tracker.passes and tracker.passes[-1][1] and get_ident() == tracker.thread:
            # The nodes of a second derivative belong to the module of the first.
            tracker.passes[-1][0].from_now(owner)
        tracker.charge(owner, "time", began - tracker.detour_ns // 2)

    def _reduces_at_the_end(self) -> bool:
        return "DistributedDataParallel" in self._tracker.models.wrappers

    def _mark_last_node(self, outputs: Any, handles: list[Any]) -> None:
        """DDP waits for its all-reduces in C++, in a callback that it queues later than this."""
        engine: Any = torch.autograd.Variable._execution_engine
        queue = guarded(lambda gradients: engine.queue_callback(self._on_last_node))
        if (first := getattr(outputs[0], "grad_fn", None)) is not None:
            handles.append(first.register_prehook(queue))
