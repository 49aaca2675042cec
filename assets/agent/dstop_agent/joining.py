"""Enters a job that is already running, and leaves it again.

Both happen on the training thread, right after a backward pass: no module is being called then, and
torch is going through none of its lists of hooks.
"""

from __future__ import annotations

import functools
import sys
import threading
from time import time_ns
from typing import Any, Callable

import torch
from torch.compiler import is_dynamo_compiling

from . import patches
from .agent import Agent
from .health import frames
from .health.heartbeat import heartbeat
from .runtime import guard, tensors, undo, wrapping


class _AfterBackward:
    """Runs one action at the next safe point. A later action takes the place of one that waits."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._action: Callable[[bool], None] | None = None
        self._not_before_ns = 0
        self._remove: Callable[[], None] | None = None

    def run(self, action: Callable[[bool], None], not_before_ns: int = 0) -> None:
        """The action is told whether the backward pass was called from compiled code."""
        with self._lock:
            self._action, self._not_before_ns = action, not_before_ns
            self._remove = self._remove or self._install()

    def _install(self) -> Callable[[], None]:
        autograd: Any = torch.autograd
        original = autograd._engine_run_backward

        @functools.wraps(original)
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if not is_dynamo_compiling():
                compiler = guard.set_compiler(None)
                try:
                    if self._action and time_ns() >= self._not_before_ns and _is_safe():
                        self.run_now(compiler is not None)
                finally:
                    guard.set_compiler(compiler)
            return result

        def remove() -> None:
            if autograd._engine_run_backward is run_backward:
                autograd._engine_run_backward = original

        if (eval_frame := sys.modules.get("torch._dynamo.eval_frame")) is not None:
            eval_frame.skip_code(guard.code_of(run_backward))
        autograd._engine_run_backward = run_backward
        return remove

    def run_now(self, in_region: bool) -> None:
        with self._lock:
            action, remove, self._action, self._remove = self._action, self._remove, None, None
            if action and remove:
                remove()
                action(in_region)


_after_backward = _AfterBackward()


def _is_safe() -> bool:
    if torch._C._current_graph_task_id() != -1 or guard.is_traced() or guard.is_capturing():
        return False
    callers = (frame.f_code.co_name for frame, _ in frames.here())
    return "_call_impl" not in callers and not tensors.may_be_wrapped()


def enter(socket: str, not_before_ns: int | None) -> None:
    """Without a time, the caller is the job's own code, and the agent starts at once."""

    def start(in_region: bool) -> None:
        try:
            wrapping.existing.is_late = True
            agent = Agent(socket)
            patches.install(agent)
            agent.join(is_in_mid_step=not_before_ns is not None, in_region=in_region)
        except Exception as error:
            guard.fail(error)

    heartbeat.on_lost = lambda: _after_backward.run(_leave)
    # A job that spins never reaches the backward pass after which the agent would tell.
    heartbeat.is_quiet = not_before_ns is not None
    if not_before_ns is None:
        start(False)
    else:
        _after_backward.run(start, not_before_ns)
    heartbeat.start(threading.main_thread().ident if not_before_ns else None)


def leave_now() -> None:
    """For a caller that is the job's own code, and so at a safe point."""
    heartbeat.on_lost = lambda: None
    _after_backward.run(_leave)
    _after_backward.run_now(False)


def _leave(in_region: bool) -> None:
    guard.switch.turn_off()
    undo.leave()
