"""Carries the first host's invitation to dstop on the others, through the job's own store."""

from __future__ import annotations

import os
import threading
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

import torch

from ..health.link import link
from ..runtime import undo
from ..runtime.wrapping import existing

_KEY = "dstop/invitation"
_PATIENCE_S = 120
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 2.0


def meet(socket: str) -> None:
    """Call this once the default process group exists. The work is done on a thread."""
    rank, world = torch.distributed.get_rank(), torch.distributed.get_world_size()
    store = _store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    # Ranks that call `dstop.watch()` have a supervisor each, also on one host.
    is_on_one_host = os.environ.get("LOCAL_WORLD_SIZE") == str(world) and not existing.is_late
    if world == 1 or is_on_one_host or not isinstance(store, torch.distributed.TCPStore):
        return
    if rank == 0:
        link.send({"store": {"host": store.host, "port": store.port, "world": world}})
    is_over, file = threading.Event(), Path(socket).with_name("invitation")

    def poll() -> None:
        pause, deadline = _FIRST_PAUSE_S, monotonic() + _PATIENCE_S
        with suppress(Exception):  # The job has destroyed its group.
            while not is_over.wait(pause) and monotonic() < deadline:
                if _publish(file) if rank == 0 else _receive():
                    return
                pause = min(pause * 1.3, _LONGEST_PAUSE_S)

    def end() -> None:
        """A thread that is in torch's C++ code when Python exits would abort the process."""
        is_over.set()
        thread.join(_LONGEST_PAUSE_S)

    thread = threading.Thread(target=poll, name="dstop-hosts", daemon=True)
    thread.start()
    undo.at_exit(end)
    undo.on_leaving(is_over.set)


def _store() -> Any:
    """Nothing may keep this, or the store would outlive its group and hold on to its port."""
    return torch.distributed.distributed_c10d._get_default_store()


def _publish(file: Path) -> bool:
    if is_written := file.exists():
        _store().set(_KEY, file.read_text())
    return is_written


def _receive() -> bool:
    """Returns whether the invitation is final. A joined job's may be that of an earlier join."""
    # `get` would wait for a missing key, and meanwhile block the job's own use of the store.
    if not _store().check([_KEY]):
        return False
    link.send({"invitation": (text := _store().get(_KEY).decode())})
    return not (text and existing.is_late)
