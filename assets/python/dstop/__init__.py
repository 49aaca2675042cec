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
import tempfile

__all__ = ["watch"]

_PR_SET_PTRACER = 0x59616D61
#: The process that is watched, and its run's name.
_watched: tuple[int, str] | None = None


def watch(name: str | None = None, *flags: str) -> str | None:
    """Starts to watch this process, and returns the run's name for `dstop attach`.

    `flags` are those of `dstop run`, such as `"--fail-on=stall"`. If the process is watched
    already, nothing changes; under `dstop run` the result is then `None`.
    """
    global _watched
    if (agent := sys.modules.get("dstop_agent")) is not None:
        is_joined = "dstop_agent.joining" in sys.modules
        if not is_joined or agent.link.is_alive():
            return _watched[1] if _watched and _watched[0] == os.getpid() else None
        agent.joining.leave_now()
    run = _start_supervisor([*([f"--name={name}"] if name else []), *flags])
    if sys.platform == "linux":
        # Most systems let only an ancestor read the stack of a process that is stuck.
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(int(run["pid"])), 0, 0, 0)
    runpy.run_path(os.path.join(run["agent"], "enter.py"))["enter"](run["agent"], run["socket"])
    _watched = os.getpid(), run["name"]
    with contextlib.suppress(OSError):
        print(f"dstop: watching; `dstop attach {run['name']}` shows it", file=sys.stderr)
    return run["name"]


def _start_supervisor(flags: list[str]) -> dict[str, str]:
    """The supervisor is no child of this process, which would have to collect its status."""
    command = [_binary(), "run", "--headless", "--from-inside", f"--pid={os.getpid()}", *flags]
    with tempfile.TemporaryFile("w+") as errors:
        with subprocess.Popen(
            ["/bin/sh", "-c", '"$@" &', "sh", *command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            start_new_session=True,
        ) as shell:
            assert shell.stdout is not None
            line = shell.stdout.readline()
        if not line:
            errors.seek(0)
            raise RuntimeError(f"dstop did not start: {errors.read().strip()}")
    return dict(json.loads(line))


def _binary() -> str:
    """The binary that came with this package. A notebook's `PATH` often lacks its folder."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files("dstop") or ():
            if file.name == "dstop":
                return str(file.locate())
    return "dstop"
