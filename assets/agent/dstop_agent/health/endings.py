"""Reports how this process and its children end: by an exception, a signal or an exit code.

A launcher such as torchrun hides its workers' exit statuses behind its own, so they are read where
it collects them.
"""

from __future__ import annotations

import os
import sys
import time

from ..runtime import undo
from ..runtime.imports import after_import
from . import frames
from .link import link

# Importing `typing` would slow the start of every Python process in the job.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

    from .frames import Stack

_LONGEST_MESSAGE = 2000
#: A loader's or a launcher's error quotes the traceback of its worker in this form.
_QUOTED_FRAME = r'\n +File "([^"\n]+)", line (\d+), in ([^\n]+)'
_PEER_IS_GONE = (
    "timed out",
    "timeout",
    "reset",
    "closed",
    "remote process",
    "broken pipe",
    "abort",
)


class _Replacement:
    """Takes a built-in function's place. Like it, this is pickled by name and never binds."""

    def __init__(self, module: Any, name: str, function: Callable[..., Any]) -> None:
        self.__module__, self.__name__, self.__qualname__ = module.__name__, name, name
        self.__doc__, self._function = getattr(module, name).__doc__, function
        undo.replace(module, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> str:
        return self.__name__


class Endings:
    def __init__(self) -> None:
        #: Gives the step, the phase and the module in which an error was raised, where known.
        self.locate: Callable[[BaseException, Stack], dict[str, Any]] = lambda error, stack: {}
        self._fault_descriptor: int | None = None

    def install(self) -> None:
        waitpid, leave, leave_at_once = os.waitpid, sys.exit, os._exit

        def watched_waitpid(pid: int, options: int, /) -> tuple[int, int]:
            child, status = waitpid(pid, options)
            if status:
                _quietly(_child_ended, child, status)
            return child, status

        def watched_exit(status: Any = None, /) -> NoReturn:
            if status not in (None, 0):
                _quietly(self._exits_with_failure)
            leave(status)

        def watched_immediate_exit(status: int) -> NoReturn:
            if status:
                _quietly(self._exits_with_failure)
            if link.socket is not None:
                _quietly(link.send, {"exiting": {"code": status}})
            leave_at_once(status)

        _Replacement(os, "waitpid", watched_waitpid)
        _Replacement(sys, "exit", watched_exit)
        _Replacement(os, "_exit", watched_immediate_exit)
        undo.in_forked_child(lambda: _quietly(self._after_fork))
        undo.at_exit(lambda: _quietly(self._at_exit))
        undo.on_leaving(link.close)
        after_import("multiprocessing.process", self._watch_children)

    def dump_faults(self) -> None:
        """Has a fatal signal write the stack to the link, unless the job wants it elsewhere."""
        import faulthandler
        import functools

        link.open()
        if link.socket is None:
            return
        if self._fault_descriptor is not None:
            os.dup2(link.socket.fileno(), self._fault_descriptor, inheritable=False)
        elif not faulthandler.is_enabled():
            # The link's own descriptor may be closed, and then reused for a file of the job.
            self._fault_descriptor = os.dup(link.socket.fileno())
            faulthandler.enable(self._fault_descriptor, all_threads=False)
            undo.on_leaving(functools.partial(os.close, self._fault_descriptor))
            undo.on_leaving(faulthandler.disable)

    def _after_fork(self) -> None:
        link.after_fork()
        if self._fault_descriptor is not None:
            self.dump_faults()

    def _watch_children(self, module: Any) -> None:
        """`multiprocessing` catches a child's exception itself, so `sys.last_value` misses it."""
        run = module.BaseProcess.run

        def watched_run(process: Any) -> None:
            try:
                run(process)
            except Exception as error:
                _quietly(self._raised, error)
                raise

        undo.replace(module.BaseProcess, "run", watched_run)

    def _exits_with_failure(self) -> None:
        """Hydra and `torch.multiprocessing` catch the job's exception, print it, and exit."""
        if isinstance(error := sys.exc_info()[1], Exception):
            self._raised(error)
        elif link.socket is not None:
            link.send({"exit_called": frames.describe(frames.here())})

    def _at_exit(self) -> None:
        # A notebook or a prompt outlives its errors.
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        if isinstance(error, Exception):
            self._raised(error)
        if link.socket is not None:
            link.send({"exiting": {"code": None}})

    def _raised(self, error: Exception) -> None:
        import re

        outer = frames.of_error(error)
        # A library that wraps an error, as Lightning or torch.compile may, hides where it began.
        first: BaseException = error
        if error.__cause__ is not None and error.__cause__.__traceback__ is not None:
            first = error.__cause__
        stack = frames.of_error(first)
        if not any(frames.is_users(frame.f_code.co_filename) for frame, _ in stack):
            stack = outer
        described, message = frames.describe(stack), str(error).strip()
        if quoted := re.findall(_QUOTED_FRAME, message):
            described += [{"file": f, "line": int(n), "function": name} for f, n, name in quoted]
            lines = message.splitlines()
            message = f"{lines[0]} {lines[-1]}"
        raised = {
            "type": type(error).__name__,
            "message": message[:_LONGEST_MESSAGE],
            "stack": described,
            "lost_peer": _is_lost_peer(first) or _is_lost_peer(error),
            "at_ns": time.time_ns(),
            **(_quietly(self.locate, first, stack) or {}),
        }
        link.send({"raised": raised})


def _quietly(function: Callable[..., Any], *args: Any) -> Any:
    """Keeps an error of the agent from the job, as when the interpreter is shutting down."""
    try:
        return function(*args)
    except Exception:
        return None


def _child_ended(pid: int, status: int) -> None:
    if os.WIFSIGNALED(status):
        link.send({"child_ended": {"pid": pid, "exit": {"signal": os.WTERMSIG(status)}}})
    elif os.WIFEXITED(status):
        link.send({"child_ended": {"pid": pid, "exit": {"code": os.WEXITSTATUS(status)}}})


def _is_lost_peer(error: BaseException) -> bool:
    """Whether a collective failed because of another rank. torch has no error type for that."""
    text = str(error).lower()
    is_distributed = any(cls.__name__ == "DistError" for cls in type(error).__mro__)
    return (is_distributed or "gloo/transport" in text) and any(it in text for it in _PEER_IS_GONE)


endings = Endings()
