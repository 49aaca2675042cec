"""Reads from AOTAutograd's graphs what each module of a compiled graph costs.

The result is plain data, so that it can be stored. Modules are indices into the Dynamo graph's
list of them, or -1 for none. FLOPs are Python expressions in `a`, the graph's arguments.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from typing import Any, Callable, NamedTuple

import torch

from ..probes import custom_ops
from ..probes.flops import FORMULAS, Deferred

#: Inductor rewrites the smallest of these products as a multiplication and a sum.
_DECOMPOSED = ("mm", "bmm", "addmm", "mv", "dot")
#: A device does about this many FLOPs in the time in which it moves a byte.
_FLOPS_PER_BYTE = 50


class Work(NamedTuple):
    module: int
    name: str
    phase: str
    dtype: str
    calls: int
    flops: str | None


class Operation(NamedTuple):
    """One node of a partitioned graph, for sharing out the time of the kernels."""

    #: The names by which Inductor's code may refer to the node, and the operator that it came from.
    name: str
    source: str
    original: str
    module: int
    is_heavy: bool
    is_recomputed: bool
    #: A rough measure of the node's time.
    weight: int


class Costs(NamedTuple):
    work: list[Work]
    forward: list[Operation]
    backward: list[Operation]
    #: The modules inside subgraphs, whose work is booked to the module that calls the subgraph.
    merged: list[int]


class _Shaped:
    """Stands for a traced tensor. Arithmetic on a real one's sizes could add guards."""

    layout = torch.strided
    is_nested = False

    def __init__(self, tensor: Any) -> None:
        self.shape, self.dtype = tuple(map(_plain, tensor.shape)), tensor.dtype

    def numel(self) -> Any:
        return math.prod(self.shape)

    def dim(self) -> int:
        return len(self.shape)


class CostReader:
    def __init__(self, module_of: Callable[[Any], int]) -> None:
        self._module_by_stack = module_of
        #: The module of each forward operation, by autograd's sequence number.
        self._numbered: dict[int, int] = {}
        #: The calls and the FLOPs by module, name, pass and type.
        self._work: dict[tuple[int, str, str, str], list[Any]] = defaultdict(lambda: [0, 0])
        self._operations: list[list[Operation]] = [[], []]
        self._merged: set[int] = set()
        self.has_read = False

    def _module_of(self, node: Any) -> int:
        """Older versions of torch give a backward node only the number of its forward."""
        if node.meta.keys() & {"nn_module_stack", "fwd_nn_module_stack"} or not self._numbered:
            return self._module_by_stack(node)
        return self._numbered.get(node.meta.get("seq_nr"), -1)

    def read_whole(self, graph: Any) -> None:
        """Reads the graph before the compiler has padded or fused anything."""
        self._work.clear()
        self.has_read = True
        later = _after_tangents(graph)
        if not any("fwd_nn_module_stack" in node.meta for node in later):
            forward = (it for it in graph.graph.nodes if it not in later and "seq_nr" in it.meta)
            for node in forward if later else ():
                self._numbered.setdefault(node.meta["seq_nr"], self._module_by_stack(node))
        for node in graph.graph.nodes:
            self._add(node, "backward" if node in later else "forward")
        self._operations[0] = self._list(graph, set())

    def read_parts(self, forward: Any, backward: Any) -> None:
        later = _after_tangents(backward)
        repeated = {node for node in backward.graph.nodes if node not in later}
        for node in repeated:
            self._add(node, "recompute")
        self._operations = [self._list(forward, set()), self._list(backward, repeated)]

    def finish(self, arguments: dict[Any, str]) -> Costs:
        """`arguments` maps each symbolic size to the expression that gives it in a call."""
        work = [
            Work(*key, calls, _expression(flops, arguments))
            for key, (calls, flops) in self._work.items()
        ]
        return Costs(work, self._operations[0], self._operations[1], sorted(self._merged))

    def _add(self, node: Any, phase: str, module: int | None = None) -> None:
        if node.op != "call_function":
            return
        module = self._module_of(node) if module is None else module
        if _name(node.target) == "invoke_subgraph":
            for inner in _nodes_below(node):
                self._merged.add(self._module_of(inner))
                self._add(inner, phase, module)
        elif (found := _flops(node)) is not None:
            name, flops = found
            tensors = [it for it in map(_value, node.args[:2]) if isinstance(it, _Shaped)]
            dtype = str(tensors[-1].dtype).rpartition(".")[2] if tensors else ""
            entry = self._work[module, name, phase, dtype]
            entry[:] = entry[0] + 1, None if None in (flops, entry[1]) else entry[1] + flops

    def _list(self, graph: Any, repeated: set[Any]) -> list[Operation]:
        found = []
        for node in graph.graph.nodes:
            if node.op != "call_function" or node.target is operator.getitem:
                continue
            heavy = _flops(node)
            results = torch.utils._pytree.tree_leaves([_value(it) for it in (node, *node.args)])
            size = sum(_hint(it.numel()) for it in results if isinstance(it, _Shaped))
            weight = 4 * size + _hint(heavy and heavy[1]) // _FLOPS_PER_BYTE
            origin = (node.meta.get("from_node") or [node])[0]
            source = origin[0] if isinstance(origin, tuple) else origin.name
            names = node.name, source, _name(node.meta.get("original_aten", node.target))
            weight *= not getattr(node.target, "is_view", False)
            found.append(
                Operation(*names, self._module_of(node), bool(heavy), node in repeated, weight)
            )
        return found


def _flops(node: Any) -> tuple[str, Any] | None:
    """The name and the FLOPs of a heavy node. The FLOPs are `None` if they cannot be told."""
    target, args = node.target, node.args
    name, original = _name(target), _name(node.meta.get("original_aten"))
    if name in FORMULAS:
        count = FORMULAS[name](tuple(map(_value, args)), _value(node))
        count = sum(count.values()) if isinstance(count, dict) else count
        return name, None if isinstance(count, Deferred) else count
    if name == "mul" and original in _DECOMPOSED and all(hasattr(it, "meta") for it in args):
        return original, 2 * _value(node).numel()
    if name.startswith("triton_kernel_wrapper"):
        table = torch._higher_order_ops.triton_kernel_wrap.kernel_side_table
        kernel = table.get_kernel(node.kwargs["kernel_idx"])
        return ("triton::kernel", None) if custom_ops.has_product(kernel) else None
    if name.startswith("auto_functionalized"):
        name = _name(args[0])
        return (name, None) if "::" in name and custom_ops.may_be_heavy(name) else None
    if "::" in name and (formula := custom_ops.registered_formula(target)):
        given = torch.utils._pytree.tree_map(
            lambda it: getattr(it, "shape", it),
            [[*map(_value, args)], {k: _value(v) for k, v in node.kwargs.items()}, _value(node)],
        )
        return name, custom_ops.apply(formula, *given)
    # How often a branch or a loop runs depends on the data.
    hides_work = any(it.op == "call_function" and _flops(it) for it in _nodes_below(node))
    return (name, None) if hides_work or ("::" in name and custom_ops.may_be_heavy(name)) else None


def _name(target: Any) -> str:
    if isinstance(target, torch._ops.OpOverload):
        return str(target._schema.name).removeprefix("aten::")
    return str(target.name()) if isinstance(target, torch._ops.HigherOrderOperator) else ""


def _nodes_below(node: Any) -> list[Any]:
    owner = node.graph.owning_module
    given: Any = (
        getattr(owner, it.target, None) for it in node.all_input_nodes if it.op == "get_attr"
    )
    return [inner for it in given if hasattr(it, "graph") for inner in it.graph.nodes]


def _after_tangents(graph: Any) -> set[Any]:
    """The nodes that depend on an output's gradient, and so belong to the backward pass."""
    found: set[Any] = set()
    for node in graph.graph.nodes:
        is_tangent = node.op == "placeholder" and "tangents" in str(node.target)
        if is_tangent or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _value(argument: Any) -> Any:
    if isinstance(argument, torch.fx.Node):
        argument = argument.meta.get("val")
    if isinstance(argument, (list, tuple)):
        return [_value(item) for item in argument]
    return _Shaped(argument) if isinstance(argument, torch.Tensor) else _plain(argument)


def _plain(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def _hint(count: Any) -> int:
    """A symbolic count at some plausible sizes, which is enough to compare nodes."""
    symbols = getattr(count, "free_symbols", None)
    value = count.xreplace(dict.fromkeys(symbols, 256)) if symbols else count
    return int(value or 0)


def _expression(flops: Any, arguments: dict[Any, str]) -> str | None:
    symbols: Any = getattr(flops, "free_symbols", set())
    if flops is None or not symbols <= arguments.keys():
        return None  # A size depends on the data.
    return str(
        flops.xreplace({it: type(it)(arguments[it]) for it in symbols}) if symbols else flops
    )
