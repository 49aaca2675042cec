"""Watches Dynamo hand each graph to its backend, to learn the graph's modules and costs."""

from __future__ import annotations

import copy
import functools
import threading
from pathlib import Path
from typing import Any, Callable

from ..runtime import undo
from ..runtime.guard import guarded, switch
from ..runtime.imports import after_import
from ..runtime.wrapping import around
from ..tracking.tracker import Tracker
from . import cache, modules
from .costs import CostReader
from .graph import Graph, fixed_sizes, size_arguments
from .history import History
from .runs import Runs


class _Compiling(threading.local):
    #: Whether Dynamo is calling a backend, and whether that has used AOTAutograd so far.
    is_in_backend = False
    used_aot = False
    #: The graph that AOTAutograd is working on, and the file for its costs.
    graph: Graph | None = None
    path: Path | None = None


class Backends:
    def __init__(self, tracker: Tracker, runs: Runs, history: History) -> None:
        self._tracker = tracker
        self._runs = runs
        self._history = history
        self._now = _Compiling()

    def install(self) -> None:
        watchers = {
            "torch._dynamo.variables.nn_module": self._watch_modules,
            "torch._dynamo.output_graph": self._watch_backends,
            "torch._dynamo.backends.common": self._watch_aot,
            "torch._functorch._aot_autograd.autograd_cache": self._watch_cache,
            "torch._inductor.output_code": self._runs.watch_inductor,
        }
        for name, watch in watchers.items():
            after_import(name, guarded(watch))

    def _watch_modules(self, module: Any) -> None:
        def note(key: str, source: Any, translator: Any, traced: Any) -> None:
            modules.traced[key] = traced

        around(module, "record_nn_module_stack", note)

    def _describe(self, traced: Any, inputs: list[Any]) -> Graph | None:
        # Compiled autograd passes lists.
        if not hasattr(traced, "graph") or any(isinstance(it, (list, tuple)) for it in inputs):
            return None
        here = self._tracker.here if self._tracker.is_ours() else None
        return Graph(traced, modules.GraphModules(traced, inputs, here.module() if here else None))

    def _watch_backends(self, module: Any) -> None:
        original, now = module.OutputGraph.call_user_compiler, self._now
        finish = guarded(self._follow_other_backend)
        self._runs.watch_backward()

        @functools.wraps(original)
        def call_user_compiler(output: Any, traced: Any, *args: Any) -> Any:
            # An exported or precompiled graph is stored, and must hold nothing of the agent's.
            if output.export or getattr(output, "package", None) or not switch.on:
                return original(output, traced, *args)
            guarded(self._history.note_graph)(traced, self._tracker.here)
            outer, now.is_in_backend, now.used_aot = (now.is_in_backend, now.used_aot), True, False
            try:
                compiled = original(output, traced, *args)
                inputs = args[0] if args else output.example_inputs()
                return compiled if now.used_aot else finish(traced, inputs, compiled) or compiled
            finally:
                now.is_in_backend, now.used_aot = outer

        undo.replace(module.OutputGraph, "call_user_compiler", call_user_compiler)

    def _follow_other_backend(self, traced: Any, inputs: list[Any], compiled: Any) -> Any:
        if (graph := self._describe(traced, inputs)) is None:
            return None
        is_plain = getattr(compiled, "__self__", compiled) is traced
        if is_plain and getattr(compiled, "__name__", "") == "_lazy_forward":
            type(traced).force_recompile(traced)
            compiled = traced.forward
        return self._runs.follow(graph, compiled, traced if is_plain else None)

    def _watch_aot(self, module: Any) -> None:
        original, now = module.AotAutograd.__call__, self._now
        describe, finish = guarded(self._describe), guarded(self._follow_aot)

        @functools.wraps(original)
        def compile_graph(backend: Any, traced: Any, inputs: Any, **options: Any) -> Any:
            graph = describe(traced, inputs) if now.is_in_backend else None
            if graph is None:
                return original(backend, traced, inputs, **options)
            reader = CostReader(graph.modules.index_of)
            outer, now.graph, now.path = (now.graph, now.path), graph, None
            try:
                compiled = original(_reading(backend, reader), traced, inputs, **options)
                now.used_aot = True
                return finish(graph, traced, reader, compiled) or compiled
            finally:
                now.graph, now.path = outer

        undo.replace(module.AotAutograd, "__call__", compile_graph)

    def _follow_aot(self, graph: Graph, traced: Any, reader: CostReader, compiled: Any) -> Any:
        if reader.has_read:
            graph.costs = reader.finish(size_arguments(traced))
            if self._now.path is not None:
                cache.store(self._now.path, graph.costs, fixed_sizes(traced))
        return self._runs.follow(graph, compiled)

    def _watch_cache(self, module: Any) -> None:
        """A graph cached without its costs is traced once more. Its kernels stay cached."""
        original = module.AOTAutogradCache._lookup

        @guarded
        def lacks_costs(key: str) -> bool:
            if (graph := self._now.graph) is not None:
                self._now.path = cache.path_of(key, graph.modules.structure)
                graph.costs = cache.load(self._now.path, graph.hints)
            return graph is not None and graph.costs is None

        @functools.wraps(original)
        def lookup(key: str, *args: Any, **kwargs: Any) -> Any:
            return None if lacks_costs(key) else original(key, *args, **kwargs)

        undo.replace(module.AOTAutogradCache, "_lookup", staticmethod(lookup))


def _reading(backend: Any, reader: CostReader) -> Any:
    """A copy of an AOTAutograd backend that shows its graphs to `reader`."""
    from torch._functorch.partitioners import default_partition

    options = backend.kwargs
    partition = options.get("partition_fn") or default_partition
    infer: Callable[..., Any] = options.get("inference_compiler") or options["fw_compiler"]
    read_whole, read_parts = guarded(reader.read_whole), guarded(reader.read_parts)

    def read_and_partition(joint: Any, *args: Any, **kwargs: Any) -> Any:
        read_whole(joint)
        parts = partition(joint, *args, **kwargs)
        read_parts(*parts)
        return parts

    @functools.wraps(infer, updated=())
    def read_and_infer(graph: Any, *args: Any, **kwargs: Any) -> Any:
        read_whole(graph)
        return infer(graph, *args, **kwargs)

    reading = copy.copy(backend)
    reading.kwargs = {
        **options,
        "partition_fn": read_and_partition,
        "inference_compiler": read_and_infer,
    }
    return reading
