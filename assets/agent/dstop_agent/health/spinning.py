"""Tells a busy wait, such as `while not ready(): pass`, from a loop that gets something done."""

from __future__ import annotations

import dis
from typing import TYPE_CHECKING

from .frames import is_users

if TYPE_CHECKING:
    from .frames import Stack

#: The instructions by which a loop keeps a result or takes its next item.
_PROGRESS = ("STORE_", "DELETE_", "FOR_ITER", "YIELD_", "POP_TOP")


def is_busy_wait(stack: Stack) -> bool:
    """Whether the user's innermost loop only tests its condition, perhaps through a function."""
    for frame, _ in reversed(stack):
        if not is_users(frame.f_code.co_filename):
            continue
        code, position = list(dis.get_instructions(frame.f_code)), frame.f_lasti
        jumps = (it for it in code if "JUMP" in it.opname and it.argval <= position <= it.offset)
        loop = min(jumps, key=lambda jump: jump.offset - jump.argval, default=None)
        if loop is not None:
            body = (it.opname for it in code if loop.argval <= it.offset <= loop.offset)
            return not any(name.startswith(_PROGRESS) for name in body)
        # A function's local variables do not outlast the call.
        if any(it.opname.startswith(_PROGRESS) and "_FAST" not in it.opname for it in code):
            return False
    return False
