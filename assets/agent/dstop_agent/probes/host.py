"""Describes this process and the host that it runs on."""

from __future__ import annotations

import functools
import os
import platform
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Callable

import torch

from ..model.mesh import rank_and_world
from . import dispatch

PROTOCOL_VERSION = 1
_LIBRARIES = ("torch", "deepspeed", "transformers", "accelerate")


def steps_done_before(socket: str) -> int:
    """Returns the steps done by the job's earlier processes, as in a sweep or after a restart."""
    with suppress(OSError, ValueError):
        return int(Path(socket).with_name("steps-done").read_text())
    return 0


def hello(kinds: list[str]) -> dict[str, Any]:
    rank, world = rank_and_world()
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    versions["python"] = platform.python_version()
    # Ranks get a command at different steps, and a rank that paused would hang the others.
    pausing = ["pause", "step", "resume"] if world == 1 else []
    return {
        "version": PROTOCOL_VERSION,
        "source": "python",
        "rank": rank,
        "world": world,
        "stage": 0,
        "replica": rank,
        "pid": os.getpid(),
        "host": platform.node(),
        "clock_ns": time.time_ns(),
        "kinds": kinds,
        "verbs": ["attach", "detach", "trace", *pausing, "stop"],
        "versions": {name: str(version) for name, version in versions.items() if version},
    }


def placement(device: torch.device) -> dict[str, Any]:
    """The protocol's `Placement`."""
    backends = {}
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        # For example `cpu:gloo,cuda:nccl`.
        for pair in str(torch.distributed.get_backend_config()).split(","):
            kind, _, backend = pair.partition(":")
            backends[kind] = backend
    return {
        "backend": backends.get(device.type),
        "visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
    }


def describe_cpu(dtype: torch.dtype) -> dict[str, Any]:
    """Returns the protocol's `Device`, with the peak of a matrix product in the job's dtype."""
    size = 384
    with _by_ourselves():
        square = torch.ones(size, size, dtype=dtype, device="cpu")
        # Which layout is faster depends on the processor and the type.
        layouts = [functools.partial(torch.mm, square, other) for other in (square, square.T)]
        fastest = min(_fastest(product, 10) for product in layouts)
    return {
        "id": "cpu",
        "name": _cpu_name(),
        "threads": torch.get_num_threads(),
        "peak_flops": 2 * size**3 * 10**9 // fastest,
        "peak_origin": "measured",
    }


def dispatch_overhead_ns() -> int:
    """Measures the time that interception adds to an operation when the CPU's caches are cold."""
    times: dict[bool, list[int]] = {False: [], True: []}
    with _by_ourselves():
        one, large = (torch.ones(n, dtype=torch.float32, device="cpu") for n in (1, 1 << 20))
        for seen in (False, True) * 9:
            large.neg_()
            dispatch.intercept(seen)
            try:
                times[seen].append(_fastest(lambda: torch.dot(one, one), 1))
            finally:
                dispatch.intercept(False)
    return max(sorted(times[True])[4] - sorted(times[False])[4], 0)


@contextmanager
def _by_ourselves() -> Iterator[None]:
    core: Any = torch._C
    with core.DisableTorchFunction(), core._DisableTorchDispatch(), core._DisableAutocast():
        yield


def _fastest(work: Callable[[], object], tries: int) -> int:
    """Returns the shortest time among as many tries as fit into 30 ms."""
    times: list[int] = []
    while len(times) < tries and sum(times[1:]) < 30_000_000:
        began = time.perf_counter_ns()
        work()
        times.append(time.perf_counter_ns() - began)
    return max(min(times), 1)


def _cpu_name() -> str:
    with suppress(OSError), open("/proc/cpuinfo", errors="replace") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
