"""One compiled graph: what is known of it, and the booking of its work to a step."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from ..model.tree import Node
from ..tracking.operations import Operations
from .costs import Costs
from .launches import Launch, Launches
from .modules import GraphModules


class Graph:
    def __init__(self, traced: Any, modules: GraphModules) -> None:
        self.modules = modules
        #: Is `None` for a backend that does not use AOTAutograd.
        self.costs: Costs | None = None
        placeholders = [node for node in traced.graph.nodes if node.op == "placeholder"]
        #: The arguments that are not a module's weights or buffers.
        self.inputs = [n for n, it in enumerate(placeholders) if not _is_state(it)]
        self.divisor = _divisor(traced)
        self._launches: dict[tuple[int, bool], list[Launch]] = {}

    @functools.cached_property
    def _count(self) -> Any:
        """A function from the graph's arguments to the FLOPs of each item of its work."""
        from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

        items = "".join(f"{work.flops}," for work in (self.costs.work if self.costs else ()))
        return eval(f"lambda a: ({items})", {**SYMPY_INTERP, "Max": max, "Min": min})

    def run_with(self, nodes: list[Node], args: tuple[Any, ...]) -> GraphRun:
        return GraphRun(self, nodes, self._count(args))

    def launches(self, code: Launches, is_backward: bool) -> list[Launch]:
        if (key := (id(code), is_backward)) not in self._launches and self.costs:
            operations = self.costs.backward if is_backward else self.costs.forward
            self._launches[key] = code.attribute(operations)
        return self._launches[key]


class GraphRun(NamedTuple):
    """One call of a graph. It is kept for the call's backward pass."""

    graph: Graph
    #: The node of each of the graph's modules, and then that of its caller.
    nodes: list[Node]
    flops: tuple[int | None, ...]

    def book(self, operations: Operations, phase: str) -> None:
        """Books the forward graph to `phase`, or else the backward graph."""
        for work, flops in zip(self.graph.costs.work if self.graph.costs else (), self.flops):
            if (work.phase == "forward") != (phase == "backward"):
                booked = phase if work.phase == "forward" else work.phase
                dtype = getattr(torch, work.dtype, None)
                key = (self.nodes[work.module], work.name, booked)
                operations.book(key, None if flops is None else int(flops), dtype, calls=work.calls)


def size_arguments(traced: Any) -> dict[Any, str]:
    """Maps each symbolic size of a Dynamo graph to where a call's arguments `a` have it."""
    found: dict[Any, str] = {}
    placeholders = (node for node in traced.graph.nodes if node.op == "placeholder")
    for index, node in enumerate(placeholders):
        value = node.meta.get("example_value")
        sizes = {f"a[{index}]": value}
        if isinstance(value, torch.Tensor) and not value.is_nested:
            sizes = {f"a[{index}].shape[{dim}]": size for dim, size in enumerate(value.shape)}
        for place, size in sizes.items():
            if isinstance(size, torch.SymInt):
                found.setdefault(size.node.expr, place)
    return found


def _is_state(placeholder: Any) -> bool:
    is_weight = isinstance(placeholder.meta.get("example_value"), torch.nn.Parameter)
    return is_weight or any(word in placeholder.name for word in ("_buffers_", "_modules_"))


def _divisor(traced: Any) -> float | None:
    """The constant by which the graph divides a scalar result last, as under accumulation."""
    for node in next(iter(reversed(traced.graph.nodes))).all_input_nodes:
        is_scalar = getattr(node.meta.get("example_value"), "ndim", None) == 0
        if is_scalar and "div" in getattr(node.target, "__name__", str(node.target)):
            return node.args[1] if isinstance(node.args[-1], (int, float)) else None
    return None
