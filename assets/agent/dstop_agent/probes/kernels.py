"""Runs torch's profiler (Kineto) for single steps, and gives way whenever the job wants it."""

from __future__ import annotations

import os
from time import monotonic
from typing import Any

import torch
from torch.autograd import profiler

from ..runtime import guard
from ..runtime.wrapping import around
from .kernel_events import MARKER, Event

_C: Any = torch._C
JOB_PROFILES = "the job is running torch's profiler itself"
#: A session's events are kept in the job's memory until it ends.
_LONGEST_S = 30


class Recording:
    """The profiling of one step. On a GPU it goes on until the device has finished that step."""

    def __init__(self, on_gpu: bool) -> None:
        self.on_gpu = on_gpu
        #: Why there are no events.
        self.unavailable: str | None = None
        self.events: list[Event] = []
        self._range: Any = None

    def mark(self, index: int) -> None:
        """Tells the profile that the timeline's segment with this index begins."""
        if self.unavailable is None:
            with guard.profiled(), _C._profiler._RecordFunctionFast(f"{MARKER}{index}"):
                pass

    def name_next(self, name: str | None) -> None:
        """Names a generated kernel, for which no operator is recorded. `None` ends it."""
        if self._range is not None:
            self._range.__exit__(None, None, None)
        self._range = None
        if name is not None and self.unavailable is None:
            self._range = _C._profiler._RecordFunctionFast(name)
            with guard.profiled():
                self._range.__enter__()


class Profiler:
    def __init__(self) -> None:
        self._running: Recording | None = None
        #: The ids of the job's profilers that are prepared or running.
        self._jobs: set[int] = set()
        self._deadline = 0.0
        #: A range of torch's that outlives its session writes to that session's freed memory, if
        #: another is running by then. So a step without a session follows each one.
        self._has_just_stopped = False

    def install(self) -> None:
        def job_begins(own: Any, *args: Any, **kwargs: Any) -> None:
            self._jobs.add(id(own))
            self.stop(JOB_PROFILES)

        def job_ends(own: Any, *args: Any) -> None:
            self._jobs.discard(id(own))

        around(profiler.profile, "_prepare_trace", job_begins)
        around(profiler.profile, "__exit__", job_ends)
        for kind in (profiler.emit_nvtx, profiler.emit_itt):
            around(kind, "__enter__", job_begins)
            around(kind, "__exit__", job_ends)

    @property
    def is_used_by_job(self) -> bool:
        return bool(self._jobs) or (self._running is None and _C._autograd._profiler_enabled())

    def start(self, on_gpu: bool) -> Recording | None:
        """Returns `None` while an earlier step is being profiled, or just was."""
        if self._running is not None or self._has_just_stopped:
            return None
        recording, kinds = Recording(on_gpu), profiler.ProfilerActivity
        if self.is_used_by_job:
            recording.unavailable = JOB_PROFILES
            return recording
        # `profile.__exit__` would wait for the GPU, so this calls what that class calls.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # It would write to the job's output.
        config = profiler.profile(use_kineto=True).config()
        activities = {kinds.CPU, kinds.CUDA} if on_gpu else {kinds.CPU}
        _C._autograd._prepare_profiler(config, activities)
        # The job's own ranges are left out, since they may last from one session into another.
        scopes = {_C._profiler.RecordScope.FUNCTION, _C._profiler.RecordScope.BACKWARD_FUNCTION}
        _C._autograd._enable_profiler(config, activities, scopes)
        self._running, self._deadline = recording, monotonic() + _LONGEST_S
        return recording

    def allow_next(self) -> None:
        """Call this once a new step has begun, with a session or without."""
        self._has_just_stopped = False

    def stop_if_overdue(self) -> None:
        if self._running is not None and monotonic() > self._deadline:
            self.stop(f"the step took more than {_LONGEST_S} s")

    def disown(self) -> None:
        """A forked child would record for as long as it lives, and cannot safely stop Kineto."""
        if self._running is not None:
            self._running = None
            guard.hide_from_profiler()

    def finish(self, recording: Recording) -> None:
        if recording is self._running:
            self.stop(None)

    def stop(self, reason: str | None) -> None:
        """With a reason, the events are dropped."""
        recording, self._running = self._running, None
        if recording is None:
            return
        self._has_just_stopped = True
        recording.name_next(None)
        result = _C._autograd._disable_profiler()
        recording.unavailable = reason
        if reason is None:
            recording.events = [_event(event) for event in result.events()]


def _event(event: Any) -> Event:
    on_gpu = event.device_type() != torch.autograd.DeviceType.CPU
    is_annotation = on_gpu and event.is_user_annotation()
    ids = event.start_thread_id(), event.correlation_id(), event.linked_correlation_id()
    return Event(
        "" if is_annotation else event.name(), event.start_ns(), event.duration_ns(), on_gpu, *ids
    )
