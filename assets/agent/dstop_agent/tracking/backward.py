"""Follows a backward pass from module to module."""

from __future__ import annotations

import functools
from time import perf_counter_ns
from typing import Any, Callable, NamedTuple

import torch

from ..model import graph
from ..model.graph import Owners
from ..model.tree import Node
from ..probes import dispatch
from ..runtime.guard import guarded
from .tracker import Place, Tracker


class Running(NamedTuple):
    place: Place
    owners: Owners
    handles: list[Any]
    ends_micro_batch: bool


class Backward:
    def __init__(self, tracker: Tracker, before: Callable[[Any, Any], None]) -> None:
        """`before` gets the outputs and the loss of each pass that ends a micro-batch."""
        self._before = before
        self._tracker = tracker
        #: The loss of the next pass and its weight in the step, if a library is about to scale it.
        self.announced: tuple[Any, float | None] | None = None
        self._on_handover = guarded(self._hand_over)
        self._on_derivative = guarded(self._tag_derivative)
        self._on_last_node = guarded(lambda: tracker.move("reduce", None))

    def begin(
        self, outputs: Any, gradients: Any, builds_graph: bool, accumulates: bool
    ) -> Running | None:
        tracker, step = self._tracker, self._tracker.step
        if not tracker.is_ours() or tracker.is_only_recording():
            return None
        if tracker.passes and step.is_replicated:
            self._begin_inside_replica(outputs)
            return None
        began = perf_counter_ns()
        place, owners, outermost = tracker.place(), tracker.owners, not tracker.passes
        dispatch.intercept(False)
        if not outermost:
            owners.outside = tracker.backward_owner()
        elif accumulates:
            loss = step.note_loss(*(self.announced or (outputs[0] if len(outputs) == 1 else None,)))
            self.announced = None
            tracker.devices.note_loss(next(iter(outputs), None))
            self._before(outputs, loss)
            if step.memory is not None:
                step.memory.begin_backward(tracker.models.nodes)
                began = tracker.charge(tracker.models.nodes[0], "memory", began)
        if outermost and place.here is None:
            tracker.flop_cache.backward(step, owners, outputs, builds_graph)
        began = tracker.charge(tracker.models.nodes[0], tracker.overhead_kind, began)
        tracker.move("backward", None)
        handles = []
        if step.times_modules:
            handles += self._hook_handovers(owners, outputs)
            began = tracker.charge(tracker.models.nodes[0], "time", began)
        if builds_graph and step.follows:
            handles += self._hook_derivatives(owners, [*outputs, *gradients])
            tracker.charge(tracker.models.nodes[0], tracker.overhead_kind, began)
        if outermost and self._reduces_at_the_end():
            self._mark_last_node(outputs, handles)
        tracker.passes.append((owners, builds_graph))
        tracker.owners, tracker.here = Owners(), None
        dispatch.intercept(tracker.watching and step.sees_operations)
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
        if running.handles and tracker.step.follows:
            tracker.charge(tracker.models.nodes[0], "time", began)

    def _begin_inside_replica(self, outputs: Any) -> None:
        """Begins a checkpoint's pass in a replica. Several threads do so, so no state is shared."""
        tracker = self._tracker
        owner = tracker.backward_owner()
        for node in graph.untagged_in_replica(outputs):
            graph.tags.set_owner(node, owner)
        if tracker.step.times_modules:
            self._hook_handovers(tracker.passes[-1][0], outputs)

    def _hook_handovers(self, owners: Owners, outputs: Any) -> list[Any]:
        return [
            node.register_prehook(functools.partial(self._on_handover, owner))
            for node, owner in owners.handovers(outputs)
        ]

    def _hook_began(self) -> int:
        """Estimates when a hook began: its call into Python costs about half an operation's."""
        tracker, now = self._tracker, perf_counter_ns()
        return now - tracker.dispatch_overhead_before(now, tracker.dispatch_overhead_ns // 2)

    def _hand_over(self, owner: Node | None, gradients: Any) -> None:
        tracker = self._tracker
        began = self._hook_began()
        if tracker.is_on_timed_device():
            tracker.move("backward", owner, began)
        tracker.charge(owner, "time", began)

    def _hook_derivatives(self, owners: Owners, tensors: list[Any]) -> list[Any]:
        """Tags the nodes of a second derivative with the module that owns the first."""
        handles = []
        for node in graph.nodes_behind(tensors):
            # With every old node tagged, an untagged one is known to be new.
            graph.tags.set_owner(node, owner := owners.of_node(node))
            handles.append(node.register_hook(functools.partial(self._on_derivative, owner)))
        return handles

    def _tag_derivative(self, owner: Node | None, results: Any, gradients: Any) -> None:
        tracker = self._tracker
        began = self._hook_began()
        for node in graph.untagged(results):
            graph.tags.set_owner(node, owner)
        tracker.charge(owner, tracker.overhead_kind, began)

    def _reduces_at_the_end(self) -> bool:
        return "DistributedDataParallel" in self._tracker.models.wrappers

    def _mark_last_node(self, outputs: Any, handles: list[Any]) -> None:
        """Marks backward's last node, since DDP then waits for its all-reduces unseen, in C++."""
        engine: Any = torch.autograd.Variable._execution_engine
        queue = guarded(lambda gradients: engine.queue_callback(self._on_last_node))
        if (first := getattr(outputs[0], "grad_fn", None)) is not None:
            handles.append(first.register_prehook(queue))
