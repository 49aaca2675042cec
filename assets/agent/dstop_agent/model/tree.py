"""The module tree. It refers to the job's modules weakly, and leaves no mark on them."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Callable

from torch.nn import Module

from ..runtime import tensors

KINDS = ("flops", "time", "memory", "numerics")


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
        #: Whether the module's calls go into `torch.compile`, where they cannot be followed.
        self.compiled = False
        self.ever_called = False
        #: Whether the job has called this module itself while recording gradients.
        self.is_trained = False
        #: The device of the module's first weight when the job last called it.
        self.device: object = None
        #: The calls since the last sample, and the agent's own time in them by kind of hook.
        self.fired = 0
        self.spent = dict.fromkeys(KINDS, 0)

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def grow(self, above: tuple[Module, ...] = ()) -> bool:
        """Updates the children to match the module's. Returns whether any differed."""
        module = self.module()
        if module is None:
            return False
        above = (*above, module)
        old, self.children, self._below = self.children, {}, None
        changed = False
        for name, child in submodules(module):
            if any(child is ancestor for ancestor in above):
                continue
            node = old.get(name)
            if node is None or node.module() is not child:
                node, changed = Node(child, self), True
            self.children[name] = node
            changed |= node.grow(above)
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
    return nodes


def parameters_below(nodes: list[Node]) -> list[dict[int, Any]]:
    """Returns each node's parameters and those below it, by id so that tied ones count once."""
    found = [{id(p): p for p in node.own_parameters()} for node in nodes]
    for node in reversed(nodes):
        if node.parent:
            found[node.parent.index].update(found[node.index])
    return found


def describe(nodes: list[Node]) -> list[dict[str, Any]]:
    """The protocol's `ModuleInfo` of each node."""
    below = parameters_below(nodes)
    sizes = {key: tensors.whole_size(p) for key, p in below[0].items()}
    trainable = {key: sizes[key] * p.requires_grad for key, p in below[0].items()}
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
            "params": sum(map(sizes.__getitem__, below[node.index])),
            "trainable": sum(map(trainable.__getitem__, below[node.index])),
            "shared": places[id(node.module())] > 1,
            "tied": any(len(holders[id(p)]) > 1 for p in node.own_parameters()),
            "compiled": any(above.compiled for above in node.chain),
        }
        for node in nodes
    ]
