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
from .loss import scale_of
from .operations import Operations
from .tracker import Place, Tracker


class Running(NamedTuple):
    place: Place
    owners: Owners
    handles: list[Any]
    ends_micro_batch: bool


class Backward:
    def __init__(
        self, tracker: Tracker, operations: Operations, before: Callable[[Any, Any], None]
    ) -> None:
        """`before` gets the outputs and the loss of each pass that ends a micro-batch."""
        self._before = before
        self._tracker = tracker
        #: The loss of the next pass and its weight in the step, if a library is about to scale it.
        self.announced: tuple[Any, float | None] | None = None
        self._on_handover = guarded(self._hand_over)
        self._on_derivative = guarded(self._tag_derivative)
        self._operations = operations
        #: Whether the job has divided each loss so that a step's losses add up, as a library says.
        self.sums_losses = False
        #: Gives the collective that DDP will wait for at the end of a pass from these outputs.
        self.begin_reduction: Callable[[Any], object] = lambda outputs: None

    def begin(
        self, outputs: Any, gradients: Any, builds_graph: bool, is_final: bool
    ) -> Running | None:
        """`is_final` says whether the pass yields the weights' gradients for a micro-batch."""
        tracker, step = self._tracker, self._tracker.step
        if not tracker.is_ours() or tracker.is_only_recording():
            return None
        if tracker.passes and step.is_replicated:
            self._begin_inside_replica(outputs)
            return None
        began = perf_counter_ns()
        place, owners, outermost = tracker.place(), tracker.owners, not tracker.passes
        dispatch.intercept(False)
        # Only a pipeline's schedule knows which of its passes begins a micro-batch's backward.
        if tracker.models.is_pipelined:
            is_final = self.announced is not None or (is_final and step.chunk is None)
        if not outermost:
            owners.outside = tracker.backward_owner()
        elif is_final:
            loss = self._note_loss(outputs)
            tracker.devices.note_loss(next(iter(outputs), None))
            self._before(outputs, loss)
            if step.memory is not None:
                step.memory.begin_backward(tracker.models.nodes)
                began = tracker.charge(tracker.models.nodes[0], "memory", began)
        if outermost and place.here is None:
            tracker.flop_cache.backward(step, owners, outputs, builds_graph)
        if step.counts and step.regions:
            self._operations.book_unseen(outputs, not tracker.in_region)
        began = tracker.charge(tracker.models.nodes[0], tracker.overhead_kind, began)
        tracker.move("backward", None)
        handles = []
        if step.times_modules:
            handles += self._hook_handovers(owners, outputs)
            began = tracker.charge(tracker.models.nodes[0], "time", began)
        if builds_graph and step.follows:
            handles += self._hook_derivatives(owners, [*outputs, *gradients])
            tracker.charge(tracker.models.nodes[0], tracker.overhead_kind, began)
        if outermost and is_final and (collective := self.begin_reduction(outputs)):
            self._mark_last_node(outputs, collective, handles)
        tracker.passes.append((owners, builds_graph))
        tracker.owners, tracker.here = Owners(), None
        tracker.update_interception()
        return Running(place, owners, handles, outermost and is_final)

    def _note_loss(self, outputs: Any) -> Any:
        step = self._tracker.step
        loss, weight = self.announced or (outputs[0] if len(outputs) == 1 else None, None)
        self.announced = None
        if not isinstance(loss, torch.Tensor):
            return None
        weight = weight or (1.0 if self.sums_losses else None)
        compiled = self._tracker.compiled_loss
        return step.note_loss(loss, weight or scale_of(loss, step.keep, compiled))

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
        return now - tracker.dispatch_overhead_before(now, share=0.5)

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

    def _mark_last_node(self, outputs: Any, collective: object, handles: list[Any]) -> None:
        """Marks backward's last node, since DDP then waits for its all-reduces unseen, in C++."""
        engine: Any = torch.autograd.Variable._execution_engine
        root = self._tracker.models.nodes[0]
        begin_wait = guarded(lambda: self._tracker.move("reduce", root, label=collective))
        queue = guarded(lambda gradients: engine.queue_callback(begin_wait))
        if (first := getattr(outputs[0], "grad_fn", None)) is not None:
            handles.append(first.register_prehook(queue))
