"""top for model training. `dstop.watch()` does from inside a process what `dstop run` does."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.metadata
import json
import os
import runpy
import subprocess
import sys

__all__ = ["watch"]

_PR_SET_PTRACER = 0x59616D61
#: The process that is watched, and its run's name.
_watched: tuple[int, str] | None = None


def watch(name: str | None = None, *flags: str) -> str | None:
    """Starts to watch this process, and returns the run's name for `dstop attach`.

    `flags` are those of `dstop run`, such as `"--fail-on=stall"`. If the process is watched
    already, nothing changes; under `dstop run` the result is then `None`. So it is if dstop cannot
    start, which is printed and never raised.
    """
    global _watched
    if (agent := sys.modules.get("dstop_agent")) is not None:
        is_joined = "dstop_agent.joining" in sys.modules
        if not is_joined or agent.link.is_alive():
            return _watched[1] if _watched and _watched[0] == os.getpid() else None
        agent.joining.leave_now()
    run = _start_supervisor([*([f"--name={name}"] if name else []), *flags])
    if run is None:
        _say("not watching; the job goes on")
        return None
    if sys.platform == "linux":
        # Most systems let only an ancestor read the stack of a process that is stuck.
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(int(run["pid"])), 0, 0, 0)
    runpy.run_path(os.path.join(run["agent"], "enter.py"))["enter"](run["agent"], run["socket"])
    _watched = os.getpid(), run["name"]
    _say(f"watching; `dstop attach {run['name']}` shows it")
    if os.getpid() == 1:
        _say("process 1 cannot be ended or outlived; start the container with --init")
    return run["name"]


def _say(line: str) -> None:
    with contextlib.suppress(OSError):
        print(f"dstop: {line}", file=sys.stderr)


def _start_supervisor(flags: list[str]) -> dict[str, str] | None:
    """The supervisor is no child of this process, which would have to collect its status."""
    command = [_binary(), "run", "--headless", "--from-inside", f"--pid={os.getpid()}", *flags]
    environment = dict(os.environ)
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        # `mp.spawn` sets no such variable.
        environment.setdefault("LOCAL_RANK", str(distributed.get_rank()))
    with subprocess.Popen(
        ["/bin/sh", "-c", '"$@" &', "sh", *command],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as shell:
        assert shell.stdout is not None
        line = shell.stdout.readline()
    return dict(json.loads(line)) if line else None


def _binary() -> str:
    """The binary that came with this package. A notebook's `PATH` often lacks its folder."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files("dstop") or ():
            if file.name == "dstop":
                return str(file.locate())
    return "dstop"
