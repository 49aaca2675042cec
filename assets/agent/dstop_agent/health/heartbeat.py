"""A thread that samples the training thread's stack, and says where it is once a second."""

from __future__ import annotations

import gc
import itertools
import os
import sys
import threading
from contextlib import suppress
from time import perf_counter_ns, sleep
from types import FrameType
from typing import TYPE_CHECKING, Any, Callable

from ..runtime import undo
from . import frames
from .link import link
from .spinning import is_busy_wait

if TYPE_CHECKING:
    from .frames import Stack

_BEAT_EVERY_NS = 1_000_000_000
#: The mean time between samples: at first, so that a short job has enough of them, and later.
_GAPS_S = (0.05, 0.1)
_FIRST_SAMPLES = 200
#: Adding this again and again spreads the gaps evenly, with no period and no random state.
_GOLDEN_RATIO = 0.6180339887


class Heartbeat:
    def __init__(self) -> None:
        #: The id of the thread that trains.
        self.thread = 0
        #: These give the fields of the protocol's `Heartbeat` that the rest of the agent knows:
        #: those that follow from the stack, and those that may take a while to get.
        self.locate: Callable[[Stack], dict[str, Any]] = lambda stack: {}
        self.describe: Callable[[], dict[str, Any]] = dict
        #: Gets each sample of the stack, with the nanoseconds that the sample stands for.
        self.on_sample: Callable[[Stack, int], None] = lambda stack, time_ns: None
        #: Is called once the supervisor has gone.
        self.on_lost: Callable[[], None] = lambda: None
        #: Whether the job has made no progress for some heartbeats.
        self.is_quiet = False
        self._started_in = 0
        self._pauses_collection = False
        undo.in_forked_child(self._resume_collection)

    def start(self, thread: int | None = None) -> None:
        """Starts to watch a thread, by default the calling one."""
        self.thread = thread or threading.get_ident()
        if self._started_in != os.getpid():
            self._started_in = os.getpid()
            threading.Thread(target=self._run, name="dstop-heartbeat", daemon=True).start()

    def _run(self) -> None:
        link.open()
        last, next_beat, jitter = perf_counter_ns(), 0, 0.0
        for count in itertools.takewhile(lambda _: link.socket is not None, itertools.count()):
            jitter = (jitter + _GOLDEN_RATIO) % 1
            sleep(_GAPS_S[count >= _FIRST_SAMPLES] * (0.5 + jitter))
            now = perf_counter_ns()
            # The job changes what is read here at any moment, so a failed look is only skipped.
            with suppress(Exception):
                self._look(now - last, now >= next_beat)
            last, next_beat = now, next_beat if now < next_beat else now + _BEAT_EVERY_NS
        self.on_lost()

    def _look(self, time_ns: int, is_beat: bool) -> None:
        # Before Python 3.12, reading another thread's frames can start a collection. That may let
        # the thread run on and free the very frame that is being read.
        self._pauses_collection = sys.version_info < (3, 12) and gc.isenabled()
        if self._pauses_collection:
            gc.disable()
        try:
            beat = self._read_stack(time_ns, is_beat)
        finally:
            self._resume_collection()
        if is_beat:
            with suppress(Exception):
                beat.update(self.describe())
            link.send({"heartbeat": beat})

    def _resume_collection(self) -> None:
        if self._pauses_collection:
            gc.enable()
        self._pauses_collection = False

    def _read_stack(self, time_ns: int, is_beat: bool) -> dict[str, Any]:
        """A frame keeps the job's tensors alive, so none outlives this call."""
        threads = sys._current_frames()
        del threads[threading.get_ident()]  # This frame would make a cycle with all the others.
        main = threading.main_thread().ident or 0
        stack = frames.above(threads.pop(self.thread, None) or threads.get(main))
        self.on_sample(stack, time_ns)
        if not is_beat:
            return {}
        if stack and stack[-1][0].f_code.co_name == "_engine_run_backward":
            threads.pop(main, None)
            stack += _autograds_stack(threads)
        # Reading bytecode takes a while, so it waits for a sign that the job stands still.
        is_spinning = self.is_quiet and is_busy_wait(stack)
        return {"stack": frames.describe(stack), "is_spinning": is_spinning, **self.locate(stack)}


def _autograds_stack(threads: dict[int, FrameType]) -> Stack:
    """A GPU's backward pass calls Python from a thread that `threading` did not start."""
    stacks = map(frames.above, threads.values())
    return next((stack for stack in stacks if stack[0][0].f_code.co_name != "_bootstrap"), [])


heartbeat = Heartbeat()
