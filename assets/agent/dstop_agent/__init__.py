"""Watches a PyTorch job from inside and speaks dstop's protocol (src/protocol) to its supervisor.

Nothing is stored on the job's modules, tensors or optimizers. `patches` wraps a few of torch's
entry points, `tracking` follows the step through them, and `agent` reports between steps.
"""

from __future__ import annotations

import os
import sys

from .health.endings import endings
from .health.link import link
from .runtime import undo
from .runtime.imports import after_import

# Importing `typing` would slow the start of every Python process in the job.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

OLDEST_TORCH = (2, 4)


def arm(socket: str) -> None:
    """Defers the agent's start until torch is imported, which many processes never do."""
    link.path = socket + "h"
    endings.install()
    after_import("torch", lambda torch: _start(torch, lambda: _install(socket)))


def join(socket: str, not_before_ns: int | None = None) -> None:
    """Starts the agent in a running job, from which it takes itself out when dstop has gone.

    With a time, any thread may call this, and the agent starts at the first safe point after it.
    """

    def enter() -> None:
        from . import joining

        joining.enter(socket, not_before_ns)

    import torch

    undo.on_leaving(_forget_package)
    link.path = socket + "h"
    endings.install()
    if not _start(torch, enter):
        undo.leave()


def _install(socket: str) -> None:
    from . import agent, patches

    patches.install(agent.Agent(socket))


def _start(torch: Any, install: Callable[[], None]) -> bool:
    from contextlib import suppress

    try:
        endings.dump_faults()
        version = str(torch.__version__)
        if tuple(int(part) for part in version.split(".")[:2]) < OLDEST_TORCH:
            raise RuntimeError(f"it needs torch 2.4 or later, and the job has {version}")
        install()
        return True
    except Exception as error:
        if guard := sys.modules.get(f"{__name__}.runtime.guard"):
            guard.switch.turn_off()
        # Standard error may be a pipe to a supervisor that has died.
        with suppress(OSError):
            sys.stderr.write(f"dstop: the agent could not start, and the job goes on: {error}\n")
        return False


def _forget_package() -> None:
    """The next agent, perhaps of another version, then starts from nothing."""
    folder = os.path.dirname(__file__)
    for path in [it for it in list(sys.path_importer_cache) if str(it).startswith(folder)]:
        del sys.path_importer_cache[path]
    names = [name for name in list(sys.modules) if name.partition(".")[0] == __name__]
    for name in sorted(names, reverse=True):
        del sys.modules[name]
