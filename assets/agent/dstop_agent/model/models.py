"""Finds the job's models from the modules that it calls, and joins them into one tree."""

from __future__ import annotations

import gc
from itertools import chain
from typing import TYPE_CHECKING, Any, Callable

import torch
from torch.nn import Module

from ..runtime import pattern, tensors
from . import tree
from .tree import Hook, Node

if TYPE_CHECKING:
    from ..health.frames import Stack

#: Maps a wrapper's class to the field that holds the user's model.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "OptimizedModule": "_orig_mod",
}
_FIELDS = frozenset(_WRAPPERS.values())
#: The limit on searches for a model, since each scans every object of the process.
_SEARCHES = 16
_FORGOTTEN_AFTER_STEPS = 20


class Models:
    def __init__(self) -> None:
        #: Each model's top-level node, with the last step that called it.
        self.tops: dict[Node, int] = {}
        self.nodes: list[Node] = []
        #: Counts the changes of `nodes`.
        self.version = 0
        self.wrappers: set[str] = set()
        #: Whether every rank trains on samples of its own, if a library has said.
        self.is_data_parallel: bool | None = None
        self.is_pipelined = False
        self._classes: set[str] = set()
        self.kinds: set[str] = set()
        self._by_id: dict[int, list[Node]] = {}
        self._joint = Node(None)
        self._passing: dict[int, int] = {}
        self._searches = 0
        #: Every attach and detach in order, for modules that turn up later.
        self._rules = [(True, "flops", "**"), (True, "time", "**")]

    def unwrap(self, module: Module) -> Module:
        # A scripted module's table of children cannot be iterated.
        if not any(map(module._modules.__contains__, _FIELDS)):
            return module
        for cls in type(module).__mro__:
            field = _WRAPPERS.get(cls.__name__)
            if field and (inner := module._modules.get(field)) is not None:
                self.wrappers.add(cls.__name__)
                return self.unwrap(inner)
        return module

    def candidates(self, module: Module, caller: Node | None) -> list[Node]:
        """Returns the module's nodes nearest the caller; several only if they are siblings."""
        nodes = self._by_id.get(id(module))
        if not nodes or nodes[0].module() is not module:
            if self.is_pipelined and tree.is_placeholder(module):
                return []
            added = caller and any(module is m for _, m in _submodules_of(caller))
            if not (added and self.refresh()):
                return []
            nodes = self._by_id.get(id(module), [])
        if caller is None or len(nodes) < 2:
            return nodes
        closeness = [(len(set(node.chain) & set(caller.chain)), -len(node.chain)) for node in nodes]
        return [node for node, near in zip(nodes, closeness) if near == max(closeness)]

    def node_on(self, stack: Stack) -> Node | None:
        """The innermost module that a stack is calling. It may be another thread's stack."""
        found = None
        for frame, _ in stack:
            if frame.f_code.co_name == "watched_call":
                nodes = self._by_id.get(id(frame.f_locals.get("self")), [])
                found = next(
                    (it for it in nodes if found in it.chain), nodes[0] if nodes else found
                )
        return found

    def sharding(self) -> str | None:
        if "FSDPModule" in self._classes:
            return "FSDP2"
        if "FullyShardedDataParallel" in self._classes:
            return "FSDP"
        if "DeepSpeedEngine" in self.wrappers:
            return "ZeRO"
        return "DDP" if "DistributedDataParallel" in self.wrappers else None

    def shows_gradients(self) -> bool:
        """Whether gradients arrive in each parameter's `grad`, and not in a library's buffers."""
        return self.sharding() not in ("FSDP", "ZeRO")

    def owners_of_weights(self) -> dict[int, Node]:
        """Maps a parameter's id to the first module that holds it."""
        return {id(p): node for node in reversed(self.nodes) for p in node.own_parameters()}

    def admit(self, modules: list[Module], inputs: Any, step: int) -> bool:
        """Returns whether any was added. Adding one may add the others, as parts of its model."""
        new = (module for module in modules if not self.candidates(module, None))
        return sum(self._admit(module, inputs, step) for module in new) > 0

    def _admit(self, module: Module, inputs: Any, step: int) -> bool:
        """Adds a model that gradients pass through, or that every step uses, such as a teacher.

        An averaged copy that is evaluated only now and then is left out, so that no path changes.
        """
        sources = chain(module.parameters(), tensors.within(inputs))
        if not (torch.is_grad_enabled() and any(source.requires_grad for source in sources)):
            if len(self._passing) > 1000:
                self._passing.clear()
            last, self._passing[id(module)] = self._passing.get(id(module)), step
            if last != step - 1:
                return False
        self._add(self._outermost(lambda other: other is module) or module, step)
        return True

    def admit_holder_of(self, parameter: Any, step: int) -> None:
        """Adds the model that holds a parameter, for a model that is never seen to be called."""
        holder = self._outermost(lambda m: any(p is parameter for p in m._parameters.values()))
        if holder is not None:
            self._add(holder, step)

    def note_call(self, node: Node, step: int) -> None:
        self.tops[node.chain[node.chain[0] is self._joint]] = step

    def refresh(self) -> bool:
        """Updates the tree to match the job's models. Returns whether anything changed."""
        newest = max(self.tops.values(), default=0)
        changed = sum(top.grow(self.is_pipelined) for top in self.tops)
        inner = {id(node.module()) for top in self.tops for node in top.walk() if node is not top}
        kept = {
            top: step
            for top, step in self.tops.items()
            if top.module() is not None
            and id(top.module()) not in inner
            and step > newest - _FORGOTTEN_AFTER_STEPS
        }
        if not kept or not (changed or len(kept) < len(self.tops) or any(t.is_new for t in kept)):
            return False
        self.tops = kept
        self.nodes = tree.number(self._root())
        self._by_id = {}
        for node in self.nodes:
            self._by_id.setdefault(id(node.module()), []).append(node)
        types = {type(node.module()) for node in self.nodes}
        self._classes = {cls.__name__ for kind in types for cls in kind.__mro__}
        new = [node for node in self.nodes if node.is_new]
        for rule in self._rules:
            self._apply(*rule, new)
        for node in new:
            node.is_new = False
        self.version += 1
        return True

    def set_hooks(self, attach: bool, kind: str, paths: str) -> int:
        """Returns the number of hooks that this added or removed."""
        rule = (attach, kind, paths)
        self._rules = [old for old in self._rules if old[1:] != rule[1:]] + [rule]
        return self._apply(*rule, self.nodes)

    def _apply(self, attach: bool, kind: str, paths: str, nodes: list[Node]) -> int:
        changes = 0
        for node in nodes:
            if (kind in node.hooks) != attach and pattern.matches(paths, node.path):
                changes += 1
                if attach:
                    node.hooks[kind] = Hook()
                else:
                    del node.hooks[kind]
        self.kinds = {kind for node in self.nodes for kind in node.hooks}
        return changes

    def _add(self, model: Module, step: int) -> None:
        if not any(top.module() is model for top in self.tops):
            self.tops[Node(model)] = step
        self.refresh()

    def _root(self) -> Node:
        if len(self.tops) == 1:
            return next(iter(self.tops))
        children = self._joint.children = {}
        for top in self.tops:
            name = stem = type(top.module()).__name__
            copies = 1
            while name in children:
                copies += 1
                name = f"{stem}_{copies}"
            children[name] = top
        return self._joint

    def _outermost(self, is_wanted: Callable[[Module], bool]) -> Module | None:
        """Searches the heap for the outermost module, since modules do not know their parents."""
        self._searches += 1
        if self._searches > _SEARCHES:
            return None
        # `isinstance` would ask lazy proxies for their class, which makes them load.
        modules = [o for o in gc.get_objects() if issubclass(type(o), Module)]
        modules = [m for m in modules if "_modules" in vars(m) and "_parameters" in vars(m)]
        parents = {id(child): m for m in modules for _, child in tree.submodules(m)}
        found = next(filter(is_wanted, modules), None)
        while id(found) in parents:
            found = parents.pop(id(found))
        return None if found is None else self.unwrap(found)


def _submodules_of(node: Node) -> list[tuple[str, Module]]:
    module = node.module()
    return [] if module is None else list(module.named_modules())
