"""Finds trainable parameters that never get a gradient, or that get one and never change."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import nn

from ..model.tree import Node, common_ancestor
from ..probes.dispatch import unseen
from ..runtime import tensors
from ..runtime.wrapping import on_creation
from ..tracking.step import Step
from .check import Check

#: How many steps a parameter must go without a gradient, if its module runs and if it does not.
_STEPS_IF_CALLED = 20
_STEPS_IF_UNCALLED = 100
_STEPS_UNCHANGED = 16
_MODULES_NAMED = 8
_NAMES_SHOWN = 4
_VALUES_COMPARED = 256


class _Parameter(NamedTuple):
    reference: weakref.ref[Any]
    node: Node
    name: str
    since_step: int


class UnusedParameters(Check):
    rare_moments = ("after_update", "end_step")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        #: The trainable parameters by id, and those of them that have never had a gradient.
        self._trainable: dict[int, _Parameter] = {}
        self._waiting: dict[int, _Parameter] = {}
        #: For a parameter in no optimizer: a step, and its values then; `None` once they changed.
        self._values: dict[int, tuple[int, list[float] | None]] = {}
        self._sent: dict[str, object] = {}

    def install(self) -> None:
        on_creation(torch.optim.Optimizer, self._optimizers.add)

    def after_backward(self) -> None:
        if self.tracker.step.micro_batches == 1 and self.tracker.step.is_checked:
            self._list_parameters()
        if self._waiting:
            self._note_gradients()

    def after_update(self, optimizer: Any) -> None:
        self._optimizers.add(optimizer)

    def _list_parameters(self) -> None:
        known, self._trainable, number = self._trainable, {}, self.tracker.step.number
        for node in self.tracker.models.nodes:
            for name, parameter in getattr(node.module(), "_parameters", {}).items():
                key = id(parameter)
                if parameter is None or not parameter.requires_grad or key in self._trainable:
                    continue
                entry = known.get(key)
                if entry is None or entry.reference() is not parameter:
                    entry = _Parameter(weakref.ref(parameter), node, name, number)
                    self._waiting[key] = entry
                    self._values.pop(key, None)
                self._trainable[key] = entry
        self._waiting = {k: it for k, it in self._waiting.items() if k in self._trainable}
        if not self.tracker.models.shows_gradients():
            self._waiting = {}

    def _note_gradients(self) -> None:
        """Looks after every pass, so that a module that is used rarely is not missed."""
        for key in [k for k, it in self._waiting.items() if _has_gradient(it.reference())]:
            del self._waiting[key]

    def end_step(self, step: Step) -> None:
        if len(self._waiting) == len(self._trainable):
            return  # With no gradient at all, a library keeps the gradients elsewhere.
        idle = {key for key, it in self._waiting.items() if _is_overdue(it, step.number)}
        self._report("idle_parameters", idle, step.number)
        groups = [group for it in self._optimizers for group in getattr(it, "param_groups", ())]
        held = {id(parameter) for group in groups for parameter in group["params"]}
        copies = {}
        # An optimizer that holds none of them works on copies, as DeepSpeed's does.
        if not held.isdisjoint(self._trainable):
            for key in self._trainable.keys() - held - self._waiting.keys():
                share = tensors.local(self._trainable[key].reference())
                if share is not None and self._values.get(key, (0, []))[1] is not None:
                    with unseen():
                        copies[key] = tensors.to_host(tensors.spread(share, _VALUES_COMPARED))
        step.when_read.append((self._compare, copies, step.number))

    def _compare(self, copies: dict[int, Any], number: int) -> None:
        """Only values show that a job updates a parameter by hand or through a master copy."""
        unchanged = set()
        for key, copy in copies.items():
            values = None if copy is None else copy.flatten().tolist()
            since, first = self._values.setdefault(key, (number, values))
            if not values or values != first:
                self._values[key] = (since, None)
            elif number - since >= _STEPS_UNCHANGED and key in self._trainable:
                unchanged.add(key)
        self._report("unoptimized_parameters", unchanged, number)

    def _report(self, kind: str, keys: set[int], number: int) -> None:
        """Sends the parameters under the highest modules that hold no other trainable ones."""
        if keys == self._sent.get(kind, set()):
            return
        self._sent[kind] = keys
        mixed = {n for k, it in self._trainable.items() if k not in keys for n in it.node.chain}
        by_module: dict[Node, list[_Parameter]] = {}
        for entry in (entry for key, entry in self._trainable.items() if key in keys):
            top = next((node for node in entry.node.chain if node not in mixed), entry.node)
            by_module.setdefault(top, []).append(entry)
        modules = [_describe(entries, number) for entries in by_module.values()]
        self.report(kind, {"tensors": len(keys), "modules": modules[:_MODULES_NAMED]})


def _has_gradient(parameter: Any) -> bool:
    return parameter is None or parameter.grad is not None or hasattr(parameter, "main_grad")


def _is_overdue(entry: _Parameter, number: int) -> bool:
    if any(map(_is_one_of_many, entry.node.chain)):
        return False
    steps = _STEPS_IF_CALLED if entry.node.ever_called else _STEPS_IF_UNCALLED
    return number - entry.since_step >= steps


def _is_one_of_many(node: Node) -> bool:
    """Whether the module is one of a list that the data chooses from, such as an idle expert."""
    siblings = node.parent.module() if node.parent else None
    is_listed = isinstance(siblings, (nn.ModuleList, nn.ModuleDict))
    return is_listed and (not node.ever_called or "expert" in node.path)


def _describe(entries: list[_Parameter], number: int) -> dict[str, Any]:
    """The protocol's `IdleModule`, for the lowest module that holds all of these parameters."""
    common = common_ancestor([entry.node for entry in entries])
    names = [f"{it.node.path}.{it.name}".lstrip(".") for it in entries[:_NAMES_SHOWN]]
    steps = number - max(entry.since_step for entry in entries)
    return {"module": common.path, "parameters": names, "tensors": len(entries), "steps": steps}
