"""Records each change that the agent makes to its process, so that it can leave a running job."""

from __future__ import annotations

import atexit
import os

# Importing `typing` would slow the start of every Python process in the job.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_on_leaving: list[Callable[[], object]] = []
_in_child: list[Callable[[], object]] = []


def on_leaving(action: Callable[[], object]) -> None:
    _on_leaving.append(action)


def replace(owner: Any, name: str, value: object) -> None:
    """Sets an attribute. If the job later wraps the value, it stays, and must pass calls on."""
    was_own, old = name in vars(owner), vars(owner).get(name)

    def restore() -> None:
        if vars(owner).get(name) is value:
            setattr(owner, name, old) if was_own else delattr(owner, name)

    setattr(owner, name, value)
    on_leaving(restore)


def at_exit(action: Callable[[], object]) -> None:
    atexit.register(action)
    on_leaving(lambda: atexit.unregister(action))


def in_forked_child(action: Callable[[], object]) -> None:
    """Python cannot unregister such a function, so one function of this module runs them all."""
    _in_child.append(action)


def leave() -> None:
    """Undoes the changes, newest first. One that fails does not keep the others."""
    _in_child.clear()
    while _on_leaving:
        try:
            _on_leaving.pop()()
        except Exception:
            continue


def _after_fork() -> None:
    for action in _in_child:
        action()


os.register_at_fork(after_in_child=_after_fork)
