"""The module tree. It refers to the job's modules weakly, and leaves no mark on them."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Callable

from torch.nn import Identity, Module

from ..runtime import tensors

KINDS = ("flops", "time", "memory", "numerics", "kernels")


@dataclass
class Hook:
    calls: int = 0
    cost_ns: int = 0


class Node:
    """One path in the tree. A module that sits under several parents has a node under each."""

    def __init__(self, module: Module | None, parent: Node | None = None) -> None:
        self.module = weakref.ref(module) if module is not None else lambda: None
        self.parent = parent
        self.children: dict[str, Node] = {}
        self.path = ""
        self.index = 0
        #: The nodes from the root down to this node.
        self.chain: tuple[Node, ...] = (self,)
        #: Maps a module's id to the nodes that a call of it from this node may stand for.
        self.callees: dict[int, list[Node]] = {}
        self._below: list[Callable[[], Module | None]] | None = None
        self.hooks: dict[str, Hook] = {}
        self.is_new = True
        #: Whether the module runs under `torch.compile`.
        self.compiled = False
        #: "time first" or "expert", if the module's inputs tell of the batch or of the routing.
        self.role: str | None = None
        self.holds_experts = self.is_linear = False
        #: For a model: the dimension of its input that counts samples, once a layer shows it.
        self.batch_dim: int | None = None
        self.ever_called = False
        #: Whether the job has called this module itself while recording gradients.
        self.is_trained = False
        #: The device of the module's first weight when the job last called it.
        self.device: object = None
        self.first_weight: Callable[[], Any] = lambda: None
        #: The calls since the last sample, and the agent's own time in them by kind of hook.
        self.fired = 0
        self.spent = dict.fromkeys(KINDS, 0)

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def grow(self, is_stage: bool, above: tuple[Module, ...] = ()) -> bool:
        """Updates the children to match the module's. Returns whether any differed."""
        module = self.module()
        if module is None:
            return False
        above = (*above, module)
        old, self.children, self._below = self.children, {}, None
        changed = False
        for name, child in submodules(module):
            if any(child is ancestor for ancestor in above) or (is_stage and is_placeholder(child)):
                continue
            node = old.get(name)
            if node is None or node.module() is not child:
                node, changed = Node(child, self), True
            self.children[name] = node
            changed |= node.grow(is_stage, above)
        self.compiled |= _is_compiled(module)
        return changed or len(old) != len(self.children)

    def own_parameters(self) -> list[Any]:
        module = self.module()
        return [] if module is None else [p for p in module._parameters.values() if p is not None]

    def settings(self) -> list[bool]:
        """The modes and the trainability of this module and all below it."""
        if self._below is None:
            self._below = [node.module for node in self.walk()]
        found = []
        for reference in self._below:
            if (module := reference()) is not None:
                found.append(module.training)
                for parameter in module._parameters.values():
                    found.append(parameter is not None and parameter.requires_grad)
        return found

    def is_scripted(self) -> bool:
        """Whether this is TorchScript, whose operations are visible but whose calls are not."""
        return type(self.module()).__name__ in ("RecursiveScriptModule", "TopLevelTracedModule")


def submodules(module: Module) -> list[tuple[str, Module]]:
    """Lists the children, with a shared module under each name (unlike `named_children`)."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def is_placeholder(module: Module) -> bool:
    """Whether the module may be what a pipeline stage keeps in the place of another's layer."""
    return type(module) is Identity


def common_ancestor(nodes: list[Node]) -> Node:
    levels: Iterable[tuple[Node, ...]] = zip(*(node.chain for node in nodes))
    return [level[0] for level in levels if len(set(level)) == 1][-1]


def _is_compiled(module: Module) -> bool:
    fields = vars(module)
    return any(
        hasattr(function, "_torchdynamo_orig_callable")
        and not getattr(function, "_torchdynamo_disable", False)
        for function in (fields.get("forward"), fields.get("_compiled_call_impl"))
        if function is not None
    )


def number(root: Node) -> list[Node]:
    """Gives every node its path, chain and index: parents before children."""
    root.parent, root.path, root.chain = None, "", (root,)
    nodes = list(root.walk())
    for index, node in enumerate(nodes):
        node.index, node.callees = index, {}
        for name, child in node.children.items():
            child.parent, child.chain = node, (*node.chain, child)
            child.path = f"{node.path}.{name}" if node.parent else name
            child.holds_experts = name.endswith("experts") and not name.startswith("shared")
            if child.holds_experts or node.holds_experts:
                child.role = "expert"
        fields = getattr(node.module(), "__dict__", {})
        node.is_linear = "in_features" in fields and "out_features" in fields
        if fields.get("batch_first") is False:
            node.role = "time first"
    return nodes


def parameters_below(nodes: list[Node]) -> list[dict[int, Any]]:
    """Returns each node's parameters and those below it, by id so that tied ones count once."""
    found = [{id(p): p for p in node.own_parameters()} for node in nodes]
    for node in reversed(nodes):
        if node.parent:
            found[node.parent.index].update(found[node.index])
    return found


def describe(
    nodes: list[Node], optimizers: Iterable[Any], copies_of: Callable[[Any, Node], int]
) -> list[dict[str, Any]]:
    """The protocol's `ModuleInfo` of each node. `copies_of` scales a shard up to the whole."""
    below = parameters_below(nodes)
    own = [(p, node) for node in nodes for p in node.own_parameters()]
    sizes = {id(p): tensors.whole_size(p) * copies_of(p, node) for p, node in own}
    trained = _trained(below[0], optimizers)
    trainable = {key: size * (key in trained) for key, size in sizes.items()}
    packed = [0] * len(nodes)
    for node in nodes:
        if size := _packed_size(node.module()):
            for above in node.chain:
                packed[above.index] += size
    places: dict[int, int] = {}
    holders: dict[int, set[int]] = {}
    for node in nodes:
        key = id(node.module())
        places[key] = places.get(key, 0) + 1
        for parameter in node.own_parameters():
            holders.setdefault(id(parameter), set()).add(key)
    return [
        {
            "path": node.path,
            "type": "Models" if node.module() is None else type(node.module()).__name__,
            "params": sum(map(sizes.__getitem__, below[node.index])) + packed[node.index],
            "trainable": sum(map(trainable.__getitem__, below[node.index])),
            "shared": places[id(node.module())] > 1,
            "tied": any(len(holders[id(p)]) > 1 for p in node.own_parameters()),
            "compiled": any(above.compiled for above in node.chain),
        }
        for node in nodes
    ]


def _trained(parameters: dict[int, Any], optimizers: Iterable[Any]) -> set[int]:
    """The ids of the parameters that need gradients and, where that can be told, are updated."""
    groups = [group for it in optimizers for group in getattr(it, "param_groups", ())]
    held = {id(p): p for group in groups for p in group["params"]}
    wanting = {key for key, p in parameters.items() if p.requires_grad}
    # An optimizer with more than a few other values works on copies, such as master weights.
    others = sum(p.numel() for key, p in held.items() if key not in parameters)
    known = sum(p.numel() for key, p in held.items() if key in parameters)
    return wanting & held.keys() if 100 * others < known else wanting


def _packed_size(module: Any) -> int:
    """The weights of a quantised layer that keeps them packed, and not as parameters."""
    fields = getattr(module, "__dict__", {})
    has_packed = "_packed_params" in fields or any(
        name in fields.get(table, ())
        for table, name in (("_modules", "_packed_params"), ("_buffers", "qweight"))
    )
    if has_packed and "kernel_size" in fields:
        inputs = module.in_channels // module.groups * math.prod(module.kernel_size)
        return int(inputs * module.out_channels)
    return int(fields.get("in_features", 0) * fields.get("out_features", 0)) if has_packed else 0
