"""Follows the stretches of the job in which Dynamo may compile any function that is called.

There the agent's code must run with Dynamo off, and its dispatch key must be off whenever Dynamo
may check a guard. Otherwise the job would compile other graphs, or the same ones again.
"""

from __future__ import annotations

import dis
import functools
import inspect
import math
import re
from types import CodeType
from typing import Any, Callable, NamedTuple

from torch import nn

from ..model.graph import next_number
from ..runtime import tensors, undo
from ..runtime.guard import code_of, guarded, shield_from, shielded
from ..runtime.imports import after_import
from ..runtime.wrapping import around, existing
from ..tracking.tracker import Tracker

#: Dynamo compiles nothing in these layers when it has had to leave their caller to Python.
_NEVER_COMPILED = {
    *(nn.Linear, nn.Bilinear, nn.MultiheadAttention, nn.RNN, nn.LSTM, nn.GRU),
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
}
_PRODUCT = re.compile(r"@=?|\w*mm|matmul|einsum|linear|conv\w*|\w*attention")


class Call(NamedTuple):
    follower: Any
    entered: Any
    was_in_region: bool
    #: Whether the call should run with Dynamo off, so that its operations can be seen.
    is_uncompiled: bool


class Regions:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        #: The agent came while the job was inside a region, whose end it will not see.
        self.came_inside = False

    def install(self) -> None:
        after_import("torch._dynamo.eval_frame", guarded(self._watch))

    def _watch(self, eval_frame: Any) -> None:
        shield_from(eval_frame)
        begin, end = guarded(self._begin), guarded(self._end)

        @shielded
        def on_entry(is_older: bool = False) -> Callable[[], object]:
            begun = begin(is_older)
            return tuple if begun is None else functools.partial(end, *begun)

        def add_hook(context: Any, result: Any) -> None:
            context.enter_exit_hooks.append(on_entry)

        def remove_hooks(kind: type) -> None:
            for context in existing.of(kind):
                hooks = context.enter_exit_hooks
                hooks[:] = [it for it in hooks if getattr(it, "func", it) is not on_entry]

        for kind in (eval_frame.OptimizeContext, eval_frame.RunOnlyContext):
            around(kind, "__init__", lambda context, *args, **kwargs: context, add_hook)
            for context in existing.of(kind):
                context.enter_exit_hooks.append(functools.partial(on_entry, True))
            undo.on_leaving(functools.partial(remove_hooks, kind))

    def _begin(self, is_older: bool) -> tuple[bool, list[float]] | None:
        """`is_older` tells that the region may have graphs from before the agent came."""
        tracker = self._tracker
        if tracker.thread and not tracker.is_ours():
            return None
        if is_older and tracker.watching:
            self._enter_older()
        was_in_region, span = tracker.in_region and not self.came_inside, [next_number(), math.inf]
        self.came_inside = False
        tracker.progress += 1
        tracker.set_region(True)
        if tracker.step.counts or not tracker.step.regions:
            tracker.step.regions.append(span)
        tracker.open_region = tracker.open_region or span
        return was_in_region, span

    def _enter_older(self) -> None:
        """What such a graph computes is unknown, and so are the step's FLOPs."""
        tracker = self._tracker
        tracker.step.uncountable.update(tracker.models.nodes)
        tracker.step.untimed.update(tracker.models.nodes[1:])

    def _end(self, was_in_region: bool, span: list[float]) -> None:
        tracker, span[1] = self._tracker, next_number()
        # Generating or evaluating makes no autograd nodes, in any number of calls.
        if span[0] == span[1] and len(spans := tracker.step.regions) > 1 and spans[-1] is span:
            spans.pop()
        if tracker.open_region is span:
            tracker.open_region = None
        tracker.set_region(was_in_region)

    def enter(
        self, follower: Any, module: nn.Module, args: Any, kwargs: Any, is_compiling: bool
    ) -> Call | None:
        """Begins a module's call inside a region, or while a profiler runs."""
        tracker = self._tracker
        here, was_in_region = tracker.here, tracker.in_region
        # `torch.compile`'s wrapper has entered the model already.
        if was_in_region and here is not None and here.module() is module:
            return None
        if (entered := follower.enter(module, args, kwargs)) is None:
            return None
        is_uncompiled = not is_compiling or _is_never_compiled(module)
        if follower is not tracker or not (was_in_region and is_uncompiled):
            return Call(follower, entered, was_in_region, False)
        tracker.set_region(False)
        return Call(follower, entered, was_in_region, True)

    def leave(self, call: Call, output: Any) -> None:
        if call.is_uncompiled:
            self._tracker.set_region(call.was_in_region)
        elif call.was_in_region and self._tracker.step.counts:
            self._mark_unseen(output)
        call.follower.leave(call.entered, output)

    def _mark_unseen(self, output: Any) -> None:
        """Products that run in no graph, and leave no autograd node, cannot be counted at all."""
        node, step = self._tracker.here, self._tracker.step
        if node is None or node in step.in_graphs:
            return
        code = code_of(inspect.unwrap(getattr(node.module(), "forward", len)))
        has_nodes = any(tensor.requires_grad for tensor in tensors.within(output))
        if code is None or has_nodes or not _names_a_product(code):
            return
        # A graph that ran in this module may have held its products, or only what came between.
        if node not in step.beside_graphs or not any(node in it[0].chain for it in step.flops):
            step.uncounted.add((node, "between graphs", "forward"))


@functools.lru_cache(256)
def _names_a_product(code: CodeType) -> bool:
    operators = (it.argrepr for it in dis.get_instructions(code) if it.opname == "BINARY_OP")
    return any(map(_PRODUCT.fullmatch, (*code.co_names, *operators)))


def _is_never_compiled(module: nn.Module) -> bool:
    fields = vars(module)
    runs_other_code = "forward" in fields or fields.get("_compiled_call_impl") is not None
    has_hooks = module._forward_hooks or module._forward_pre_hooks
    has_hooks = has_hooks or nn.modules.module._global_forward_hooks
    has_hooks = has_hooks or nn.modules.module._global_forward_pre_hooks
    return type(module) in _NEVER_COMPILED and not (runs_other_code or has_hooks)
