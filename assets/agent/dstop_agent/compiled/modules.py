"""The modules that Dynamo traced into a graph, and those that they stand for in a later call.

One graph serves all modules that are alike, such as the blocks of a model.
"""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from typing import Any

from torch.nn import Module, Parameter

from ..model.models import Models
from ..model.tree import Node

#: The modules that Dynamo has traced, by their keys in a node's `nn_module_stack`.
traced: weakref.WeakValueDictionary[str, Module] = weakref.WeakValueDictionary()
_BINDINGS_KEPT = 4096


class GraphModules:
    def __init__(self, graph: Any, inputs: list[Any], caller: Module | None) -> None:
        """`caller` is the innermost module that was being called when the graph was traced."""
        self._caller = weakref.ref(caller) if caller is not None else lambda: None
        self._indices: dict[tuple[str, ...], int] = {}
        #: Each module and the index of the one that called it, callers first.
        self._modules: list[tuple[weakref.ref[Module], int]] = []
        calls: set[tuple[int, tuple[str, ...]]] = set()
        parts = [part for part in graph.modules() if hasattr(part, "graph")]
        for node in (node for part in parts for node in part.graph.nodes):
            keys = _known_keys(node)
            calls.update((self._add(keys[: n + 1]), keys[: n + 1]) for n in range(len(keys)))
        self.calls = Counter(index for index, _ in calls)
        self.structure = [self.index_of(node) for part in parts for node in part.graph.nodes]
        inner = {self.index_of(node) for part in parts[1:] for node in part.graph.nodes}
        #: The modules that are called inside subgraphs, such as checkpointed ones.
        self.in_subgraphs = sorted(inner - {self.index_of(node) for node in graph.graph.nodes})
        #: The arguments that are weights, each with the id of the weight that was traced.
        self._weights = {n: id(it) for n, it in enumerate(inputs) if isinstance(it, Parameter)}
        self._first_weight = next(iter(self._weights), None)
        self._bindings: dict[tuple[Any, ...], list[Node]] = {}

    def _add(self, keys: tuple[str, ...]) -> int:
        path = _without_counts(keys)
        if path not in self._indices:
            self._indices[path] = len(self._modules)
            self._modules.append((weakref.ref(traced[path[-1]]), self._indices.get(path[:-1], -1)))
        return self._indices[path]

    def index_of(self, node: Any) -> int:
        return self._indices.get(_without_counts(_known_keys(node)), -1)

    def is_in_tree(self, index: int, nodes: list[Node]) -> bool:
        """A module that is no part of the model is bound to its caller's node."""
        return nodes[index] is not nodes[self._modules[index][1]]

    def outermost(self) -> list[Module]:
        found = (module() for module, caller in self._modules if caller < 0)
        return [module for module in found if module is not None]

    def bind(self, models: Models, here: Node, args: tuple[Any, ...]) -> list[Node]:
        """The node of each module in this call, and then `here`, which the index -1 picks."""
        weight = None if self._first_weight is None else id(args[self._first_weight])
        key = (models.version, here, weight)
        if key not in self._bindings:
            if len(self._bindings) >= _BINDINGS_KEPT:
                self._bindings.clear()
            self._bindings[key] = self._resolve(models, here, args)
        return self._bindings[key]

    def _resolve(self, models: Models, here: Node, args: tuple[Any, ...]) -> list[Node]:
        """Maps traced modules to present ones by the caller and the weights, and then by name."""
        caller, owners = self._caller(), models.owners_of_weights()
        pairs = [(owners.get(old), owners.get(id(args[n]))) for n, old in self._weights.items()]
        if caller is not None:
            pairs.insert(0, (next(iter(models.candidates(caller, here)), None), here))
        present: dict[Node, Node] = {}
        for old, new in pairs:
            while old and new and old not in present and type(old.module()) is type(new.module()):
                present[old], old, new = new, old.parent, new.parent
        was: list[Node | None] = []
        nodes: list[Node] = []
        for reference, above in self._modules:
            module, near = (
                reference(),
                was[above] if above >= 0 else pairs[0][0] if caller else here,
            )
            found = models.candidates(module, near) if module is not None else []
            was.append(found[0] if found else None)
            fallback = nodes[above] if above >= 0 else here
            nodes.append((found and _counterpart(found[0], present)) or fallback)
        return [*nodes, here]


def _counterpart(node: Node, present: dict[Node, Node]) -> Node | None:
    if node in present or node.parent is None:
        return present.get(node, node)
    name = next(name for name, child in node.parent.children.items() if child is node)
    parent = _counterpart(node.parent, present)
    return parent and parent.children.get(name)


def _known_keys(node: Any) -> tuple[str, ...]:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or ()
    # A module is on the stack twice if its class has a `__call__` or a decorated `forward`.
    entries = itertools.groupby(stack, lambda key: key.partition("@")[0])
    return tuple(next(keys) for module, keys in entries if module in traced)


def _without_counts(keys: tuple[str, ...]) -> tuple[str, ...]:
    """Dynamo adds `@N` to the key for each further call of a module."""
    return tuple(key.partition("@")[0] for key in keys)
