"""Finds dropout and batch norm that are trained in evaluation mode."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Hashable
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from ..health import frames
from ..model.tree import Node
from ..runtime import undo
from ..runtime.guard import guarded, shielded
from .check import Check

_CHECKS_NEEDED = 3


class EvalMode(Check):
    rare_moments = ("after_update",)

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        #: For each module that the job put into evaluation mode: the next step, and the line.
        self._set_at: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        #: For each module that was trained in that mode: the first step, and the checks since.
        self._seen: dict[Node, tuple[int, int]] = {}
        self._reported: set[Node] = set()
        #: The code of `Module.train`, which calls itself for every child.
        self._train = nn.Module.train.__code__

    def install(self) -> None:
        """Patches `Module.train` by hand, since trainers call it on each module in each step."""
        train, tracker, note = nn.Module.train, self.tracker, guarded(self._note_switch)

        @functools.wraps(train)
        def watched_train(module: Any, mode: bool = True) -> Any:
            if not is_dynamo_compiling() and (mode is not True or tracker.is_evaluating):
                note(module, mode, sys._getframe(1))
            return train(module, mode)

        undo.replace(nn.Module, "train", shielded(watched_train))

    def _note_switch(self, module: Any, mode: bool, caller: Any) -> None:
        if mode:
            self.tracker.end_evaluation()
        elif caller.f_code is not self._train and isinstance(
            model := self.tracker.models.unwrap(module), Hashable
        ):
            source = frames.source(frames.above(caller))
            self._set_at[model] = (self.tracker.step.number, source)

    def after_update(self, optimizer: Any) -> None:
        number, nodes = self.tracker.step.number, self.tracker.models.nodes
        tops = [node for node in nodes if _is_eval(node) and not _is_eval(node.parent)]
        groups = getattr(optimizer, "param_groups", ()) if tops else ()
        updated = {id(p) for group in groups for p in group["params"] if p.grad is not None}
        self._seen = {node: seen for node, seen in self._seen.items() if node in tops}
        for top in tops:
            # A lone layer in evaluation mode, such as a frozen batch norm, is meant.
            trained = {
                above
                for node in top.walk()
                if _is_eval(node) and any(id(p) in updated for p in node.own_parameters())
                for above in node.chain
            }
            below = (node for node in top.walk() if node is not top)
            layers = [node for node in below if _depends_on_mode(node) and _block(node) in trained]
            if layers:
                first, checks = self._seen.get(top, (number, 0))
                self._seen[top] = (first, checks + 1)
                if checks + 1 >= _CHECKS_NEEDED and top not in self._reported:
                    self._report(top, first, layers)

    def _report(self, top: Node, first_step: int, layers: list[Node]) -> None:
        self._reported.add(top)
        module = top.module()
        known = self._set_at.get(module) if isinstance(module, Hashable) else None
        step, source = known or (first_step, None)
        fact = {"module": top.path, "step": min(step, first_step), "source": source}
        self.report("eval_mode", {**fact, "layers": len(layers), "first_layer": layers[0].path})


def _is_eval(node: Node | None) -> bool:
    module = node.module() if node else None
    return module is not None and not module.training


def _block(layer: Node) -> Node:
    """The nearest module above that has weights. If they are frozen, its mode is meant too."""
    above = reversed(layer.chain[:-1])
    return next((it for it in above if any(node.own_parameters() for node in it.walk())), layer)


def _depends_on_mode(node: Node) -> bool:
    module: Any = node.module()
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        return _is_eval(node) and module.track_running_stats
    return isinstance(module, nn.modules.dropout._DropoutNd) and _is_eval(node) and module.p > 0
