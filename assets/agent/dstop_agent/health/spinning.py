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
    """Whether the innermost of the user's frames is in a loop that only tests its condition."""
    frame = next((it for it, _ in reversed(stack) if is_users(it.f_code.co_filename)), None)
    if frame is None:
        return False
    code, position = list(dis.get_instructions(frame.f_code)), frame.f_lasti
    jumps = (it for it in code if "JUMP" in it.opname and it.argval <= position <= it.offset)
    loop = min(jumps, key=lambda jump: jump.offset - jump.argval, default=None)
    if loop is None:
        return False
    body = (it for it in code if loop.argval <= it.offset <= loop.offset)
    return not any(it.opname.startswith(_PROGRESS) for it in body)
