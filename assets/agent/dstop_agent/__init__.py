"""Watches a PyTorch job from inside and speaks dstop's protocol (src/protocol) to its supervisor.

Nothing is stored on the job's modules, tensors or optimizers. `patches` wraps a few of torch's
entry points, `tracking` follows the step through them, and `agent` reports between steps.
"""

from __future__ import annotations

import sys

from .health.endings import endings
from .health.link import link
from .runtime.imports import after_import

OLDEST_TORCH = (2, 4)


def arm(socket: str) -> None:
    """Defers the agent's start until torch is imported, which many processes never do."""
    link.path = socket + "h"
    endings.install()
    after_import("torch", lambda torch: _start(socket, str(torch.__version__)))


def _start(socket: str, version: str) -> None:
    from contextlib import suppress

    try:
        endings.dump_faults()
        if tuple(int(part) for part in version.split(".")[:2]) < OLDEST_TORCH:
            raise RuntimeError(f"it needs torch 2.4 or later, and the job has {version}")
        from . import agent, patches

        patches.install(agent.Agent(socket))
    except Exception as error:
        if guard := sys.modules.get(f"{__name__}.runtime.guard"):
            guard.switch.turn_off()
        # Standard error may be a pipe to a supervisor that has died.
        with suppress(OSError):
            sys.stderr.write(f"dstop: the agent could not start, and the job goes on: {error}\n")
