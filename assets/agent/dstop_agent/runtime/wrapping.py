"""Puts the agent's code before and after a function of the job's libraries."""

from __future__ import annotations

import functools
import gc
from types import ModuleType
from typing import Any, Callable

from torch.compiler import is_dynamo_compiling

from . import undo
from .guard import guarded, shielded, switch


def around(
    owner: Any,
    name: str,
    before: Callable[..., Any],
    after: Callable[[Any, Any], None] | None = None,
) -> None:
    """Wraps a function. Unless `before` returns `None`, `after` gets its value and the result."""
    original = getattr(owner, name)
    begin, end = guarded(before), after and guarded(after)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        token, result = begin(*args, **kwargs), None
        try:
            result = original(*args, **kwargs)
            return result
        except Exception as error:
            switch.on_job_error(error)
            raise
        finally:
            if end and token is not None:
                end(token, result)

    if isinstance(owner, ModuleType):
        wrapper.__module__ = owner.__name__  # Pickle looks the wrapper up there.
    undo.replace(owner, name, shielded(wrapper))


class _Existing:
    #: Whether the agent has come into a job that was running, and so missed what that had made.
    is_late = False

    def of(self, kind: type) -> list[Any]:
        """The instances that were made before the agent came."""
        everything = gc.get_objects() if self.is_late else []
        # `isinstance` would ask lazy proxies for their class, which makes them load.
        kinds = {it for it in set(map(type, everything)) if type.__subclasscheck__(kind, it)}
        return [it for it in everything if type(it) in kinds] if kinds else []


existing = _Existing()


def on_creation(kind: type, made: Callable[[Any], object]) -> None:
    """Tells `made` of each instance of the class, once its `__init__` has run."""

    def end(instance: Any, result: None) -> None:
        made(instance)

    around(kind, "__init__", lambda instance, /, *args, **kwargs: instance, end)
    for instance in existing.of(kind):
        made(instance)
