"""Follows each call of a compiled graph, forward and backward, as if its modules were called."""

from __future__ import annotations

import functools
import sys
from time import perf_counter_ns
from typing import Any, Callable, NamedTuple

import torch

from ..model import graph as autograd_graph
from ..model.tree import Node, common_ancestor
from ..runtime.guard import guarded, is_traced, shielded, switch
from ..runtime.wrapping import around
from ..tracking.operations import Operations
from ..tracking.tracker import Place, Tracker
from .graph import Graph, GraphRun
from .launches import Launch, Launches

_GENERATED = "torch._inductor.runtime.compile_tasks."


class _Running:
    def __init__(self, run: GraphRun, phase: str, place: Place, outer: _Running | None) -> None:
        self.run, self.phase, self.place, self.outer = run, phase, place, outer
        self.first_number = autograd_graph.next_number()
        self.launches: list[Launch] = []
        #: Whether the time has been divided among the graph's modules.
        self.is_timed = False


class _Entered(NamedTuple):
    #: What the tracker needs to leave the model, if the graph is the outermost call.
    model: Any
    running: _Running | None


class Runs:
    def __init__(self, tracker: Tracker, operations: Operations) -> None:
        self._tracker = tracker
        self._operations = operations
        self._running: _Running | None = None
        self._code: dict[str, Launches] = {}
        self._on_launch = guarded(self._launch)
        self._on_node = guarded(self._enter_node)

    def follow(self, graph: Graph, compiled: Callable[..., Any], traced: Any = None) -> Any:
        """Wraps a backend's result. `traced` is given if that result only runs Dynamo's graph."""
        tracker, begin, end = self._tracker, guarded(self._begin), guarded(self._end)

        @functools.wraps(compiled, updated=())
        def run(*args: Any) -> Any:
            if graph.scale is not None:
                tracker.compiled_loss = (autograd_graph.next_number(), graph.scale)
            entered = begin(graph, args, traced is not None) if tracker.watching else None
            if entered is None:
                return compiled(*args)
            try:
                if traced is not None and entered.running is not None:
                    return _Interpreter(traced, self._on_node).run(*args)
                return compiled(*args)
            except Exception as error:
                switch.on_job_error(error)
                raise
            finally:
                end(entered)

        return shielded(run)

    def _begin(self, graph: Graph, args: tuple[Any, ...], is_plain: bool) -> _Entered | None:
        tracker, model = self._tracker, None
        if (tracker.thread and not tracker.is_ours()) or is_traced():
            return None
        if tracker.here is None and (modules := graph.modules.outermost()):
            inputs = tuple(args[index] for index in graph.inputs)
            model = tracker.enter_outermost(modules, inputs, {}, graph)
        began, step = perf_counter_ns(), tracker.step
        if not (tracker.watching and step.follows and tracker.models.nodes):
            return _Entered(model, None)
        here, phase = tracker.locate()
        if here is None and phase not in ("other", "backward", "recompute"):
            return _Entered(model, None)  # A compiled optimizer is no part of the model.
        phase = "recompute" if tracker.passes else "forward"
        nodes = graph.modules.bind(tracker.models, here or tracker.models.nodes[0], args)
        run = graph.run_with(nodes, args)
        self._running = _Running(run, phase, tracker.place(), self._running)
        self._note_modules(run, phase, is_plain)
        # A graph's own kernels are known from its costs, or else seen as in eager mode.
        tracker.set_region(graph.costs is not None)
        if here is not None:
            tracker.move(phase, here, began)
        tracker.charge(nodes[-1], tracker.overhead_kind, began)
        return _Entered(model, self._running)

    def _note_modules(self, run: GraphRun, phase: str, is_plain: bool) -> None:
        step, graph, here = self._tracker.step, run.graph, run.nodes[-1]
        for index, calls in graph.modules.calls.items():
            node = run.nodes[index]
            if phase == "forward" and graph.modules.is_in_tree(index, run.nodes):
                step.calls[node] += calls
            node.compiled = True
        step.in_graphs.update(run.nodes[:-1])
        step.beside_graphs.add(here)
        if not step.counts:
            return
        run.book(self._operations, phase)
        merged = graph.costs.merged if graph.costs else graph.modules.in_subgraphs
        if graph.costs is None and not is_plain:
            merged = list(graph.modules.calls)
            self._operations.book((here, "torch.compile backend", phase), None)
        self._blank({run.nodes[index] for index in merged} - set(here.chain))

    def _blank(self, nodes: set[Node]) -> None:
        """Blanks the figures of modules whose work is booked to one above them."""
        step = self._tracker.step
        inner = {below for node in nodes for below in node.walk()}
        step.uncountable |= inner
        step.untimed |= inner

    def _end(self, entered: _Entered) -> None:
        tracker, running = self._tracker, entered.running
        if running is not None:
            self._finish(running)
            numbers = range(running.first_number, autograd_graph.next_number())
            if running.run.graph.costs is not None:
                tracker.owners.graph_runs.update(dict.fromkeys(numbers, running.run))
            elif tracker.step.regions:
                tracker.step.counted_nodes.update(numbers)
        if entered.model is not None:
            tracker.leave(entered.model, None)

    def _finish(self, running: _Running) -> None:
        tracker, step, nodes = self._tracker, self._tracker.step, running.run.nodes
        self._running = running.outer
        if not running.is_timed:
            inside = {above for node in set(nodes) for above in node.chain}
            step.untimed.update(inside.difference(nodes[-1].chain))
        if step.kernels is not None:
            step.kernels.name_next(None)
        tracker.restore(running.place)

    def watch_backward(self) -> None:
        around(
            torch.autograd.function.BackwardCFunction,
            "apply",
            self._begin_backward,
            self._end_backward,
        )

    def _begin_backward(self, node: Any, *gradients: Any) -> _Running | None:
        tracker, step = self._tracker, self._tracker.step
        is_followed = step.follows and tracker.passes and tracker.is_ours()
        if not is_followed or not autograd_graph.is_compiled_backward(node):
            return None
        began = perf_counter_ns()
        run = tracker.passes[-1][0].graph_runs.get(node._sequence_nr())
        if run is None:  # Its forward pass was not followed.
            step.uncountable.update(tracker.models.nodes)
            step.untimed.update(tracker.models.nodes[1:])
            return None
        self._running = _Running(run, "backward", tracker.place(), self._running)
        if step.counts:
            run.book(self._operations, "backward")
        tracker.set_region(True)
        tracker.charge(run.nodes[-1], tracker.overhead_kind, began)
        return self._running

    def _end_backward(self, running: _Running, result: Any) -> None:
        self._finish(running)

    def watch_inductor(self, module: Any) -> None:
        around(module.CompiledFxGraph, "__call__", self._begin_code, self._end_code)

    def _begin_code(self, code: Any, *inputs: Any) -> Launches | None:
        tracker, running = self._tracker, self._running
        if running is None or not (tracker.step.times_modules and tracker.is_ours()):
            return None
        generated = sys.modules.get(_GENERATED + str(code.cache_key))
        # A CUDA graph is replayed whole.
        if generated is None or running.run.graph.costs is None or code.fx_kwargs.get("cudagraphs"):
            return None
        began = perf_counter_ns()
        if (launches := self._code.get(code.cache_key)) is None or launches.module is not generated:
            launches = self._code[code.cache_key] = Launches(generated)
        running.launches = running.run.graph.launches(launches, running.phase == "backward")
        launches.swap(self._on_launch)
        tracker.charge(running.run.nodes[-1], "time", began)
        return launches

    def _end_code(self, launches: Launches, result: Any) -> None:
        launches.swap(self._on_launch)

    def _launch(self, index: int) -> None:
        tracker, running = self._tracker, self._running
        if running is None or not tracker.is_ours():
            return
        began = perf_counter_ns()
        launch, nodes, running.is_timed = running.launches[index], running.run.nodes, True
        phase = "recompute" if launch.is_recomputed else running.phase
        shares = [(nodes[module], share) for module, share in launch.shares]
        owner = shares[0][0] if len(shares) == 1 else common_ancestor([it for it, _ in shares])
        if tracker.step.kernels is not None:
            tracker.step.kernels.name_next(None)
        tracker.move(phase, owner, began, shares if len(shares) > 1 else None)
        if tracker.step.kernels is not None:
            tracker.step.kernels.name_next(launch.name)
        tracker.charge(owner, "time", began)

    def _enter_node(self, node: Any) -> None:
        tracker, running = self._tracker, self._running
        if running is not None:
            running.is_timed = True
            owner = tracker.here = running.run.nodes[running.run.graph.modules.index_of(node)]
            tracker.owners.from_now(owner)
            if owner is not tracker.owner:
                tracker.move(running.phase, owner)


class _Interpreter(torch.fx.Interpreter):
    """Runs a Dynamo graph as its own `forward` would, and tells which node is next."""

    def __init__(self, graph: Any, before: Callable[[Any], object]) -> None:
        super().__init__(graph)
        self.extra_traceback, self._before = False, before

    def run_node(self, node: Any) -> Any:
        if node.op.startswith("call"):
            self._before(node)
        return super().run_node(node)
