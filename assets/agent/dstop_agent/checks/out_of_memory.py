"""Reports an allocation that failed, even if the job catches the error, and who held the memory."""

from __future__ import annotations

import re
import sys
from typing import TYPE_CHECKING, Any

import torch

from ..health import frames
from ..health.link import link
from ..probes import memory
from ..runtime.guard import guarded, is_out_of_memory
from ..tracking.step import Step
from .check import Check
from .memory_level import read_memory

if TYPE_CHECKING:
    from ..health.frames import Stack

_SIZE = re.compile(r"to allocate ([\d.]+) (bytes|[KMGTP]iB)")
_UNITS = ["bytes", "KiB", "MiB", "GiB", "TiB", "PiB"]
#: cuDNN tries workspaces that are too large, here, and goes on with a smaller one.
_TRIES_WORKSPACES = re.compile("conv|_engine_run_backward", re.IGNORECASE)


class OutOfMemory(Check):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._last_error: tuple[int, str] | None = None
        self._observes_allocator = False

    def begin_step(self, step: Step) -> None:
        if self.tracker.devices.gpu is not None and not self._observes_allocator:
            self._observes_allocator = True
            core: Any = torch._C
            core._cuda_attach_out_of_memory_observer(guarded(self._allocator_failed))

    def _allocator_failed(self, device: int, size: int, *figures: int) -> None:
        """Sees the failures that the job catches before they reach a wrapper."""
        caller = sys._getframe(2)
        # The agent's kernels run the job's operations; whatever else it allocates is its own.
        while caller.f_code.co_name == "kernel" and frames.is_agents(caller) and caller.f_back:
            caller = caller.f_back
        if not (frames.is_agents(caller) or _TRIES_WORKSPACES.search(caller.f_code.co_name)):
            self._report(frames.above(caller), size, on_device=True)

    def on_error(self, error: Exception) -> None:
        identity = (id(error), str(error))
        if identity == self._last_error or not is_out_of_memory(error):
            return
        self._last_error = identity
        size = _SIZE.search(str(error))
        asked = int(float(size[1]) * 1024 ** _UNITS.index(size[2])) if size else None
        on_host = isinstance(error, MemoryError) or "CPUAllocator" in str(error)
        self._report(frames.of_error(error), asked, on_device=not on_host)

    def _report(self, stack: Stack, asked: int | None, on_device: bool) -> None:
        tracker, gpu = self.tracker, self.tracker.devices.gpu
        if gpu is None and on_device and torch.cuda.is_initialized():
            gpu = torch.device("cuda", torch.cuda.current_device())
        fact = {
            **tracker.locate_stack(stack),
            "asked": asked,
            "on_device": on_device,
            "stack": frames.describe(stack),
            "held": memory.held_bytes(tracker.models.nodes, list(tracker.optimizers)),
            "reading": {"step": tracker.step.number, **read_memory(gpu)},
        }
        # The rank's own connection opens only with its first backward pass.
        link.send({"fact": {"out_of_memory": fact}})
