"""Puts the agent's code before and after a function of the job's libraries."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any, Callable

from torch.compiler import is_dynamo_compiling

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
    setattr(owner, name, shielded(wrapper))
