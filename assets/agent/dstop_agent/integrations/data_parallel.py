"""Follows `nn.DataParallel`, which runs copies of the model in threads, one for each GPU.

To the tracker that is one call of the model. The copies add their calls, FLOPs and numerics to the
original modules, and the copy on the GPU whose clock is read gives the times.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections import Counter
from time import perf_counter_ns
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from ..model import graph
from ..model.tree import Node
from ..probes import dispatch
from ..runtime import tensors
from ..runtime.wrapping import around
from ..tracking.tracker import Tracker


class _Thread(threading.local):
    """Per-thread state for the outermost replica call that is under way."""

    def __init__(self) -> None:
        self.owners = graph.Owners()
        self.first_number = 0
        self.calls: Counter[Node] = Counter()
        self.is_timed = False


class _Call(NamedTuple):
    node: Node
    caller: Node | None
    phase: str
    owner: Node | None
    intercepting: bool


class Replicas:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        #: Maps a replica's id to the replica and its original module.
        self._originals: dict[int, tuple[weakref.ref[Module], weakref.ref[Module]]] = {}
        self._thread = _Thread()

    def install(self) -> None:
        # `torch.nn.parallel.data_parallel` as an attribute is a function, not the module.
        module = sys.modules["torch.nn.parallel.data_parallel"]
        around(module, "replicate", lambda network, *args, **kwargs: network, self._replicated)
        around(module, "parallel_apply", self._begin_apply, self._end_apply)

    def _replicated(self, network: Module, copies: list[Module] | None) -> None:
        self._originals = {k: pair for k, pair in self._originals.items() if pair[0]() is not None}
        originals = [weakref.ref(module) for module in network.modules()]
        for copy in copies or ():
            for module, original in zip(copy.modules(), originals):
                self._originals[id(module)] = (weakref.ref(module), original)

    def _original(self, copy: Module) -> Module | None:
        pair = self._originals.get(id(copy))
        return pair[1]() if pair and pair[0]() is copy else None

    def _begin_apply(self, copies: list[Module], inputs: Any, kwargs: Any, devices: Any) -> Any:
        tracker, original = self._tracker, self._original(copies[0])
        if original is None or not tracker.watching:
            return None
        entered = tracker.enter(original, inputs[0], kwargs[0])
        if entered is None or entered[0] is None:
            return entered
        step = tracker.step
        tracker.flop_cache.stop_skipping(step, tracker.owners, is_outermost=False)
        tracker.devices.note_replicas(
            torch.device("cuda", d) if isinstance(d, int) else torch.device(d) for d in devices
        )
        step.is_replicated = True
        step.memory = None  # The memory probe cannot describe several GPUs.
        if step.batch_is_from_last_call and entered[1] is None:
            for part in zip(inputs[1:], kwargs[1:]):
                step.batches.add(entered[0], *part)
        return entered

    def _end_apply(self, entered: Any, outputs: Any) -> None:
        self._tracker.leave(entered, None)  # Each replica has reported its own output.

    def enter(self, copy: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
        """Replaces `Tracker.enter` for a call of a replica."""
        began = perf_counter_ns()
        tracker, step, thread = self._tracker, self._tracker.step, self._thread
        original, caller = self._original(copy), tracker.replica.node
        around_it = caller or (tracker.backward_owner() if tracker.passes else tracker.here)
        if original is None or around_it is None:
            return None
        if not (nodes := tracker.models.candidates(original, around_it)):
            return None
        if caller is None:
            thread.owners, thread.first_number = graph.Owners(), graph.next_number()
            thread.calls, thread.is_timed = Counter(), tracker.is_on_timed_device()
        node = min(nodes, key=thread.calls.__getitem__)
        call = _Call(node, caller, tracker.phase, tracker.owner, dispatch.is_intercepting())
        thread.calls[node] += 1
        thread.owners.from_now(node)
        tracker.replica.node = node
        dispatch.intercept(step.counts)
        if thread.is_timed:
            tracker.move("recompute" if tracker.passes else "forward", node)
        with tracker.lock:
            if caller is not None and not tracker.passes:
                tracker.note_call(node, args, kwargs)
            tracker.charge(node, tracker.overhead_kind, began)
        return call

    def leave(self, call: _Call, output: Any) -> None:
        began = perf_counter_ns()
        tracker, thread = self._tracker, self._thread
        tracker.replica.node = call.caller
        thread.owners.from_now(call.caller)
        dispatch.intercept(call.intercepting)
        if thread.is_timed:
            tracker.move(call.phase, call.owner)
        numbers = range(thread.first_number, graph.next_number())
        for made in graph.untagged_in_replica(tensors.within(output)):
            if (number := made._sequence_nr()) in numbers:
                graph.tags.set_owner(made, thread.owners.of(number))
        with tracker.lock:
            if tracker.step.is_sampled and not tracker.passes:
                began = tracker.inspect(call.node, output, began)
            tracker.charge(call.node, tracker.overhead_kind, began)
