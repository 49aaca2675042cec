"""Reports how this process and its children end.

A launcher such as torchrun hides its workers' exit statuses behind its own, so they are read where
it collects them.
"""

from __future__ import annotations

import atexit
import os
import sys

from .link import link


def install() -> None:
    waitpid = os.waitpid

    def watched_waitpid(pid: int, options: int, /) -> tuple[int, int]:
        child, status = waitpid(pid, options)
        if status:
            _child_ended(child, status)
        return child, status

    os.waitpid = watched_waitpid
    os.register_at_fork(after_in_child=link.after_fork)
    atexit.register(_at_exit)


def _child_ended(pid: int, status: int) -> None:
    try:
        if os.WIFSIGNALED(status):
            link.send({"child_ended": {"pid": pid, "exit": {"signal": os.WTERMSIG(status)}}})
        elif os.WIFEXITED(status):
            link.send({"child_ended": {"pid": pid, "exit": {"code": os.WEXITSTATUS(status)}}})
    except ImportError:
        pass  # The interpreter is shutting down.


def _at_exit() -> None:
    if isinstance(error := getattr(sys, "last_value", None), Exception):
        link.send({"raised": {"lost_peer": _is_lost_peer(error)}})


def _is_lost_peer(error: BaseException) -> bool:
    """Whether a collective failed because another rank had ended. Gloo has no error type for it."""
    return "gloo/transport" in str(error) or any(
        cls.__name__ == "DistError" for cls in type(error).__mro__
    )
