"""One compiled graph: what is known of it, and the booking of its work to a step."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from ..model.tree import Node
from ..tracking.loss import Scale, scale_of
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
        self.scale = _scale(traced, [placeholders[n] for n in self.inputs])
        #: The value that each symbolic size has in the call for which the graph is compiled.
        self.hints = {place: size.hint for place, size in _sizes(traced).items()}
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
    """Maps each symbolic size of a Dynamo graph to where a call's arguments `a` first have it."""
    return {size.expr: place for place, size in reversed(_sizes(traced).items())}


def fixed_sizes(traced: Any) -> dict[str, int]:
    """The symbolic sizes that tracing has tied to a value or to each other, by their places."""
    return {place: size.hint for place, size in _sizes(traced).items() if not size.expr.is_Symbol}


def _sizes(traced: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    placeholders = (node for node in traced.graph.nodes if node.op == "placeholder")
    for index, node in enumerate(placeholders):
        value = node.meta.get("example_value")
        sizes = {f"a[{index}]": value}
        if isinstance(value, torch.Tensor) and not value.is_nested:
            sizes = {f"a[{index}].shape[{dim}]": size for dim, size in enumerate(value.shape)}
        found |= {place: it.node for place, it in sizes.items() if isinstance(it, torch.SymInt)}
    return found


def _is_state(placeholder: Any) -> bool:
    is_weight = isinstance(placeholder.meta.get("example_value"), torch.nn.Parameter)
    return is_weight or any(word in placeholder.name for word in ("_buffers_", "_modules_"))


def _scale(traced: Any, inputs: list[Any]) -> Scale | None:
    """How the graph makes its scalar result, read from the autograd graph of Dynamo's example."""
    unreadable = []

    def keep(value: Any) -> Any:
        if type(value) is torch.Tensor and value.is_cpu and value.dim() == 0:
            return value.item()  # A number in the job's code.
        unreadable.append(value)
        return None

    def is_scalar(node: Any) -> bool:
        value = node.meta.get("example_value")
        return isinstance(value, torch.Tensor) and value.dim() == 0

    results = next(iter(reversed(traced.graph.nodes))).all_input_nodes
    losses = [it.meta["example_value"] for it in results if is_scalar(it)]
    for loss in (it for it in losses if it.grad_fn is not None):
        factors, summed, _ = scale_of(loss, keep)
        # A divisor computed in the graph is the batch's own count. One given to it may not be.
        if any(it is not None for it in unreadable) and any(map(is_scalar, inputs)):
            return Scale(is_known=False)
        if factors or summed is not None:
            return Scale(factors, summed and tuple(_hint(size) for size in summed))
    return None


def _hint(size: Any) -> int:
    """Comparing a symbolic size would add a guard to the job's graph."""
    return int((size.node.hint or 1) if isinstance(size, torch.SymInt) else size)
