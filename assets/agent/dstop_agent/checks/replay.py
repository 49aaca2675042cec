"""Runs a pass that gave a non-finite value again, in a fork, and checks every operation.

The fork has the weights, inputs and random state of the pass, and whatever it changes is lost with
it. So the job neither waits nor differs by a bit.
"""

from __future__ import annotations

import ctypes
import gc
import json
import mmap
import os
import resource
import select
import signal
import sys
import warnings
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import torch

from ..health import frames, resident
from ..health.link import link
from ..model.models import Models
from ..model.tree import Node
from ..runtime import tensors
from .origin import OriginTracer

_LONGEST_S = 120
_WAIT_AT_EXIT_S = 3
#: Audit events by which the job's code could act outside the fork a second time.
_OUTWARD = ("socket.", "subprocess.", "shutil.", "os.", "mmap.")
_HARMLESS = ("os.listdir", "os.scandir", "os.walk", "os.putenv", "os.unsetenv")


class Call(NamedTuple):
    node: Node
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    random_state: torch.Tensor
    autocast: torch.dtype | None
    #: The inputs' counts of changes in place.
    versions: list[int]
    #: The job's line, if an input comes from an earlier call.
    line: dict[str, Any] | None

    @classmethod
    def now(cls, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        inputs = [*tensors.within((*args, *kwargs.values()), 2)]
        line = frames.source(frames.here()) if [it for it in inputs if it.grad_fn] else None
        state = torch.default_generator.get_state()
        return cls(node, args, kwargs, state, autocast, _versions(inputs), line)


def _versions(inputs: list[Any]) -> list[int]:
    return [tensor._version for tensor in inputs if not tensor.is_inference()]


class Replay:
    def __init__(self, pid: int, pipe: int) -> None:
        self._pid = pid
        self._pipe = pipe

    @classmethod
    def start(cls, calls: list[Call], backward: bool, models: Models) -> Replay | None:
        if any(
            call.versions != _versions([*tensors.within([call.args, call.kwargs])])
            for call in calls
        ):
            return None
        if not all(tensors.is_dense(p) for node in models.nodes for p in node.own_parameters()):
            return None  # Distributed tensors would wait for other ranks.
        # The fork comes to hold a copy of whatever the job changes meanwhile.
        held = resident.resident_bytes()
        if (
            held is None
            or 3 * held > resident.limit_bytes()
            or models.sharding() not in (None, "DDP")
        ):
            return None
        reading, writing = os.pipe()
        pid = None
        with suppress(OSError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python warns of any fork beside other threads.
            pid = os.fork()
        if pid == 0:
            _run(calls, backward, models, writing)
        os.close(writing)
        if pid is None:
            os.close(reading)
        return None if pid is None else cls(pid, reading)

    def result(self, wait: bool) -> dict[str, Any] | None:
        """Fields of the protocol's `NonFinite`: none if the replay failed, `None` while it runs."""
        poll = select.poll()
        poll.register(self._pipe)
        if not (is_ready := poll.poll(_WAIT_AT_EXIT_S * 1000 * wait)) and not wait:
            return None
        answer = os.read(self._pipe, 65536) if is_ready else b""
        os.close(self._pipe)
        with suppress(OSError):
            if os.waitpid(self._pid, os.WNOHANG)[0] == 0:
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)
        return json.loads(answer) if answer else {}


def _run(calls: list[Call], backward: bool, models: Models, pipe: int) -> NoReturn:
    try:
        _isolate(pipe)
        origin: dict[str, Any] = {}
        for call in calls:
            torch.default_generator.set_state(call.random_state)
            with torch.autocast("cpu", call.autocast, enabled=call.autocast is not None):
                tracer = OriginTracer(models)
                output = tracer.call(call.node.module(), call.args, call.kwargs, call.line)
            if origin := tracer.of_gradients(output) if backward else tracer.of_values(output):
                break
        else:
            origin = {} if backward else {"place": "loss"}
        os.write(pipe, json.dumps(origin).encode())
    finally:
        os._exit(0)


def _isolate(pipe: int) -> None:
    """Cuts the fork off from the job's files, memory, peers, signal handlers and thread pool."""
    link.send({"exiting": {"code": 0}})
    for number in signal.valid_signals():
        with suppress(OSError, ValueError):
            signal.signal(number, signal.SIG_DFL)
    signal.alarm(_LONGEST_S)
    gc.disable()
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as first_to_be_killed:
        first_to_be_killed.write("1000")
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {pipe, nothing}:
        os.dup2(nothing, descriptor)
    _protect_shared_memory()
    sys.dont_write_bytecode = True
    sys.addaudithook(_refuse_outward_action)
    torch.set_num_threads(1)
    if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
        torch.compiler.set_stance("force_eager")


def _protect_shared_memory() -> None:
    """A write to memory that the fork shares with the job then ends the fork, with no core file."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    protect = ctypes.CDLL(None).mprotect
    with open("/proc/self/maps", "rb") as maps:
        regions = [line.split()[:2] for line in maps]
    for addresses, rights in regions:
        start, end = (int(address, 16) for address in addresses.split(b"-"))
        is_shared = rights[1:2] == b"w" and rights[3:] == b"s"
        if is_shared and protect(
            ctypes.c_size_t(start), ctypes.c_size_t(end - start), mmap.PROT_READ
        ):
            os._exit(0)


def _refuse_outward_action(event: str, details: tuple[Any, ...]) -> None:
    writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or (event.startswith(_OUTWARD) and event not in _HARMLESS):
        os._exit(0)
