"""Says where the rank is, for its heartbeats and its errors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Callable

import torch

from ..health import frames
from ..health.heartbeat import heartbeat
from ..health.link import link
from ..integrations import flight_recorder
from ..probes.timeline import Mark
from ..runtime import guard
from ..tracking.tracker import Tracker

if TYPE_CHECKING:
    from ..health.frames import Stack

#: After this many heartbeats without progress, the GPU and the flight recorder are asked too.
_QUIET_BEATS = 2


class Position:
    def __init__(self, tracker: Tracker, unread_marks: Callable[[], Iterable[Mark]]) -> None:
        self._tracker = tracker
        self._unread_marks = unread_marks
        self._progress = self._quiet_beats = self._tree_version = 0
        #: The first mark that the GPU had yet to reach, and how often that has changed.
        self._awaited: Mark | None = None
        self._gpu_progress = 0
        #: The id of the job's latest error, and where it was raised.
        self._error: tuple[int, dict[str, Any]] = (0, {})

    def note_error(self, error: Exception) -> None:
        """Runs on the training thread, before the error has unwound the phase."""
        if self._error[0] != id(error) or self._error[1]["step"] != self._tracker.step.number:
            self._error = id(error), self._tracker.locate_stack(frames.of_error(error))

    def of_error(self, error: BaseException, stack: Stack) -> dict[str, Any]:
        """Fields of the protocol's `Raised`."""
        if not self._tracker.thread:
            return {}
        now = self._tracker.locate_stack(stack)
        known, then = self._error
        # Another error may have come to have the same id.
        is_same = known == id(error) and now["module"] in (None, then["module"])
        return then if is_same and then["step"] == now["step"] else now

    def locate(self, stack: Stack) -> dict[str, Any]:
        return self._tracker.locate_stack(stack) if guard.switch.on and self._tracker.thread else {}

    def describe(self) -> dict[str, Any]:
        """Fields of the protocol's `Heartbeat`. This runs on the heartbeat's thread."""
        tracker = self._tracker
        before, self._progress = self._progress, tracker.progress
        self._quiet_beats = self._quiet_beats + 1 if before == self._progress else 0
        beat: dict[str, Any] = {}
        is_quiet = heartbeat.is_quiet = self._quiet_beats >= _QUIET_BEATS
        if guard.switch.on and tracker.thread:
            self._send_addresses()
            beat["on_gpu"] = self._gpus_place() if is_quiet else None
            beat["progress"] = self._progress + self._gpu_progress
        if is_quiet:
            with guard.capture_lock:
                if not guard.graphs_in_capture:
                    self._use_jobs_gpu()
                    beat["collective"] = flight_recorder.oldest_unfinished()
        return beat

    def _send_addresses(self) -> None:
        """Lets the supervisor name modules in a stack that it has to read from outside."""
        models = self._tracker.models
        if self._tree_version != models.version:
            self._tree_version = models.version
            link.send({"addresses": [[id(node.module()), node.path] for node in models.nodes]})

    def _use_jobs_gpu(self) -> None:
        """A query from a thread that has chosen no GPU could make a context on the first one."""
        if (gpu := self._tracker.devices.gpu) is not None:
            torch.cuda.set_device(gpu)

    def _gpus_place(self) -> dict[str, Any] | None:
        """The segment that the GPU is in, if it is behind the host."""
        running = awaited = None
        with guard.capture_lock:
            if self._tracker.devices.gpu is None or guard.graphs_in_capture:
                return None
            self._use_jobs_gpu()
            for mark in self._unread_marks():
                if mark.event is not None and not mark.event.query():
                    awaited = mark
                    break
                running = mark
            stream = self._tracker.devices.stream
            is_behind = awaited is not None or (stream is not None and not stream.query())
        self._gpu_progress += self._awaited is not None and awaited is not self._awaited
        self._awaited = awaited
        if not is_behind or running is None:
            return None
        return {"phase": running.phase, "module": running.node and running.node.path}
