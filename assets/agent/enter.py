"""Loads the agent into a running job, for `dstop run --pid` and `dstop.watch()`."""

from __future__ import annotations

import importlib.util
import os
import sys
import time


def enter(folder: str, socket: str, not_before_ns: int | None = None) -> None:
    # An earlier agent leaves at the job's next backward pass.
    while "dstop_agent" in sys.modules:
        if not os.path.exists(folder):
            return
        time.sleep(0.05)
    file = os.path.join(folder, "dstop_agent", "__init__.py")
    spec = importlib.util.spec_from_file_location("dstop_agent", file)
    assert spec and spec.loader
    package = sys.modules["dstop_agent"] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(package)
    except Exception:  # dstop has gone meanwhile, and its files with it.
        for name in list(sys.modules):
            if name.partition(".")[0] == "dstop_agent":
                del sys.modules[name]
        return
    package.join(socket, not_before_ns)
