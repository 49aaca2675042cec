"""Python stacks as the protocol's `Frame`s, outermost first and without the agent's own."""

from __future__ import annotations

import os
import sys

# Importing `typing` would slow the start of every Python process in the job.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    Stack = list[tuple[FrameType, int]]

PACKAGE = os.path.dirname(os.path.dirname(__file__))
_LIBRARY_FOLDERS = ("/site-packages/", "/dist-packages/", "/lib/python3", "/torchinductor_")
#: Of a deeper stack, as in endless recursion, only the innermost frames are sent.
_DEEPEST = 200


def is_users(file: str) -> bool:
    """Whether a file is the user's own code, and not a library's or generated."""
    is_script = file.endswith(".py") or file in ("<string>", "<stdin>")
    return is_script and not any(folder in file for folder in _LIBRARY_FOLDERS)


def is_agents(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(PACKAGE)


def above(frame: FrameType | None) -> Stack:
    """This frame and its callers, each with its line."""
    found = []
    while frame is not None:
        found.append((frame, frame.f_lineno or 0))
        frame = frame.f_back
    return found[::-1]


def here() -> Stack:
    return above(sys._getframe())


def of_error(error: BaseException) -> Stack:
    """The stack at which an error was raised, also while the error is still on its way up."""
    link = error.__traceback__
    found = above(link.tb_frame.f_back) if link else []
    while link is not None:
        found.append((link.tb_frame, link.tb_lineno or 0))
        link = link.tb_next
    return found


def describe(stack: Stack) -> list[dict[str, Any]]:
    return [
        {"file": frame.f_code.co_filename, "line": line, "function": frame.f_code.co_name}
        for frame, line in stack[-_DEEPEST:]
        if not is_agents(frame)
    ]


def source(stack: Stack) -> dict[str, Any] | None:
    """The innermost frame in the user's own code, or else the innermost of all."""
    last = None
    for entry in reversed(stack):
        if not is_agents(entry[0]):
            last = last or entry
            if is_users(entry[0].f_code.co_filename):
                return describe([entry])[0]
    return describe([last])[0] if last else None
