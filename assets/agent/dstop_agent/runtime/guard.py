"""Keeps the agent's errors from the job, and the agent's code from `torch.compile`."""

from __future__ import annotations

import functools
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import CodeType
from typing import Any, Callable, TypeVar

import torch

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

#: Sets this thread's Dynamo callback, and returns the last. With `None` nothing is compiled.
set_compiler: Callable[[Any], Any] = torch._C._dynamo.eval_frame.set_eval_frame
is_profiled: Callable[[], bool] = torch._C._autograd._profiler_enabled
_record_operations: Callable[[bool], None] = torch._C._autograd._enable_record_function
#: How CUDA reports a kernel that has failed. torch has no exception type for these alone.
_FAILED_KERNEL = (
    "device-side assert",
    "illegal memory access",
    "illegal instruction",
    "misaligned address",
    "launch failure",
)


class Switch:
    """The agent's on/off switch. Once it is off, every patch only passes its call on."""

    def __init__(self) -> None:
        self.on = True
        self.when_off: Callable[[str | None], None] = lambda reason: None
        #: Is told of each error of the job that passes one of the agent's wrappers.
        self.on_job_error: Callable[[Exception], object] = lambda error: None

    def turn_off(self, reason: str | None = None) -> None:
        if self.on:
            self.on = False
            with suppress(Exception):
                self.when_off(reason)


switch = Switch()


def fail(error: Exception) -> None:
    """Turns the agent off and says so, unless the error is the job's own."""
    if _raised_by_signal_handler(error):
        raise error
    if not switch.on:
        return
    if is_jobs_own(error):
        switch.turn_off()
        return
    reason = f"the agent turned itself off after {explain(error)}"
    with suppress(Exception):
        print(f"dstop: {reason}. The job goes on unwatched.", file=sys.stderr, flush=True)
    switch.turn_off(reason)


def explain(error: Exception) -> str:
    """Describes an error of the agent, with the agent's line that met it."""
    frames = traceback.extract_tb(error.__traceback__)
    package = os.path.dirname(os.path.dirname(__file__))
    ours = [frame for frame in frames if frame.filename.startswith(package)]
    place = f" at {os.path.basename(ours[-1].filename)}:{ours[-1].lineno}" if ours else ""
    return f"{type(error).__name__}{place}: {error}"


def is_jobs_own(error: Exception) -> bool:
    """After a failed kernel every CUDA call raises, so the job will meet that error by itself."""
    return _raised_by_signal_handler(error) or any(it in str(error) for it in _FAILED_KERNEL)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. Only the GPU's allocator has an exception type for that."""
    if isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError)):
        return True
    words = ("can't allocate memory", "out of memory")
    return isinstance(error, RuntimeError) and any(it in str(error) for it in words)


def _raised_by_signal_handler(error: Exception) -> bool:
    """Whether the error came from the job's signal handler, which can run in the agent's code."""
    handlers = {code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def code_of(function: Any) -> CodeType | None:
    while isinstance(function, functools.partial):
        function = function.func
    if not hasattr(function, "__code__") and callable(function):
        function = function.__call__
    return getattr(function, "__code__", None)


_shielded: list[CodeType] = []
_skip_code: Callable[[CodeType], None] = _shielded.append


def shielded(function: F) -> F:
    """Keeps `torch.compile` from compiling this function after a graph break."""
    _skip_code(function.__code__)
    return function


def shield_from(eval_frame: Any) -> None:
    """Applies the shields once the job has imported `torch._dynamo.eval_frame`, a slow import."""
    global _skip_code
    _skip_code = eval_frame.skip_code
    for code in _shielded:
        _skip_code(code)


class _Profiling(threading.local):
    is_recorded = True


_profiling = _Profiling()


@contextmanager
def profiled(is_recorded: bool = True) -> Iterator[None]:
    """Shows this thread's operations to torch's profiler, or hides them."""
    was, _profiling.is_recorded = _profiling.is_recorded, is_recorded
    _record_operations(is_recorded)
    try:
        yield
    finally:
        _profiling.is_recorded = was
        _record_operations(was)


def hide_from_profiler() -> None:
    _profiling.is_recorded = False
    _record_operations(False)


def guarded(function: Callable[..., T]) -> Callable[..., T | None]:
    """Wraps an entry point of the agent so that it returns `None` after an error, or when off."""

    def entry(*args: Any, **kwargs: Any) -> T | None:
        if not switch.on:
            return None
        compiler = set_compiler(None)
        try:
            if is_profiled():
                with profiled(False):
                    return function(*args, **kwargs)
            return function(*args, **kwargs)
        except Exception as error:
            fail(error)
            return None
        finally:
            set_compiler(compiler)

    entry._torchdynamo_disable = True  # type: ignore[attr-defined]
    return shielded(entry)


def is_traced() -> bool:
    """Whether torch is running the job's code to record it, rather than to compute."""
    return (
        torch._guards.TracingContext.try_get() is not None
        or torch._C._get_tracing_state() is not None
        or torch.compiler.is_compiling()
    )


#: The ids of the CUDA graphs that any thread is capturing.
graphs_in_capture: set[int] = set()
#: Another thread holds this while it queries the GPU, so that no capture begins meanwhile.
capture_lock = threading.RLock()


def may_query_events() -> bool:
    """Whether CUDA events may be queried. A query breaks a capture, even on another thread."""
    return not (graphs_in_capture or is_capturing())


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, which must record no event or copy of the agent."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
