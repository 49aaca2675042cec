"""Samples the training thread's stack, to say which lines take the time and which slow a step."""

from __future__ import annotations

from collections import Counter, deque
from statistics import median
from time import monotonic, perf_counter_ns
from typing import TYPE_CHECKING, Any, NamedTuple

from ..health import frames
from ..health.garbage import GarbageTimer
from ..health.heartbeat import heartbeat
from ..runtime.guard import switch
from ..tracking.step import Step
from .check import Check

_MOST_SAMPLES = 2000
#: The time outside the model is spread over many lines, so a few samples of it would mislead.
_FEWEST_SAMPLES = 20
#: The phases whose lines are kept. In the others the stack ends in torch, or the time is explained.
_PHASES = ("other", "data", "forward", "optimizer")
_EXPLAINED = ("evaluation", "checkpoint", "compile", "gather", "reduce", "idle", "all_to_all")
_WAITS_FOR_RANKS = ("/torch/distributed/", "/torch/nn/parallel/distributed.py")
_LINES_SENT = 12
#: The totals are halved when they cover more than both of these, so that they follow the job.
_WINDOW_NS = 60_000_000_000
_WINDOW_STEPS = 128
#: A step is slow if it takes this many times as long as usual, and this much longer.
_SLOW_FACTOR = 2
_SLOW_EXTRA_NS = 50_000_000
_SLOW_STEPS_SENT = 16


if TYPE_CHECKING:
    from ..health.frames import Stack

    #: Nanoseconds by phase, the user's line and the innermost line.
    _Times = Counter[tuple[str, tuple[Any, ...], tuple[Any, ...]]]


class _Sample(NamedTuple):
    at_ns: int
    time_ns: int
    phase: str
    #: The user's line and the innermost line, each as a file, a number and a function.
    line: tuple[Any, ...]
    innermost: tuple[Any, ...]


class HotLines(Check):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._garbage = GarbageTimer()
        self._garbage_at_sample = self._garbage_at_step = 0
        self._samples: list[_Sample] = []
        self._times: _Times = Counter()
        self._window_ns = self._window_steps = self._samples_outside = 0
        self._recent_ns: deque[int] = deque(maxlen=63)
        self._usual_ns = self._steps = 0
        self._slow: deque[dict[str, Any]] = deque(maxlen=_SLOW_STEPS_SENT)
        self._has_new_slow_step = False
        self._began = self._next_report = monotonic()

    def install(self) -> None:
        self._garbage.install()
        heartbeat.on_sample = self._sample

    def _sample(self, stack: Stack, time_ns: int) -> None:
        """Runs on the heartbeat's thread, which a collection holds up like any other."""
        before, self._garbage_at_sample = self._garbage_at_sample, self._garbage.total_ns
        phase = self.tracker.phase
        if phase not in _PHASES or not switch.on or len(self._samples) >= _MOST_SAMPLES:
            return
        if phase == "other" and (self.tracker.in_region or not self.tracker.watching):
            return  # A compiled function holds the model, or an unknown model is running.
        line, innermost = frames.source(stack), frames.describe(stack[-1:])
        if (
            line
            and innermost
            and not any(part in innermost[0]["file"] for part in _WAITS_FOR_RANKS)
        ):
            time_ns = max(time_ns - (self._garbage_at_sample - before), 0)
            lines = tuple(line.values()), tuple(innermost[0].values())
            self._samples.append(_Sample(perf_counter_ns(), time_ns, phase, *lines))

    def end_step(self, step: Step) -> None:
        before, self._garbage_at_step = self._garbage_at_step, self._garbage.total_ns
        step.results[self] = (self._samples, self._garbage_at_step - before)
        self._samples = []

    def read_step(self, step: Step, row: dict[str, Any]) -> None:
        samples, garbage_ns = step.results.get(self, ((), 0))
        self._steps += 1
        if self._steps == 1:
            return  # The first step is a warm-up, and its samples include the job's start.
        waits = step.timeline.host_waits
        if waits:
            samples = [it for it in samples if not any(a <= it.at_ns < b for a, b in waits)]
        for sample in samples:
            self._times[sample.phase, sample.line, sample.innermost] += sample.time_ns
            self._samples_outside += sample.phase == "other"
        self._window_ns += row["time_ns"]
        self._window_steps += 1
        phases = row["phases"]
        own_ns = row["time_ns"] - row["overhead_ns"] - sum([phases.get(p, 0) for p in _EXPLAINED])
        if self._usual_ns and own_ns > max(
            _SLOW_FACTOR * self._usual_ns, self._usual_ns + _SLOW_EXTRA_NS
        ):
            self._note_slow(step.number, own_ns - self._usual_ns, garbage_ns, samples)
        self._recent_ns.append(own_ns)
        if self._steps % 8 == 0:
            self._usual_ns = int(median(self._recent_ns))
        if (now := monotonic()) >= self._next_report:
            self._next_report = now + min(1 + (now - self._began) / 10, 10)
            self._report()

    def at_exit(self) -> None:
        self._report()

    def _note_slow(
        self, number: int, extra_ns: int, garbage_ns: int, samples: list[_Sample]
    ) -> None:
        times: _Times = Counter()
        for sample in samples:
            times[sample.phase, sample.line, sample.innermost] += sample.time_ns
        line = next(iter(_by_line(times)), None)
        self._slow.append(
            {"step": number, "extra_ns": extra_ns, "garbage_ns": garbage_ns, "line": line}
        )
        self._has_new_slow_step = True

    def _report(self) -> None:
        if not self._window_steps:
            return
        lines = _by_line(self._times)
        if self._samples_outside < _FEWEST_SAMPLES:
            lines = [line for line in lines if line["phase"] != "other"]
        outside = [line for line in lines if line["phase"] == "other"][: _LINES_SENT // 2]
        inside = [line for line in lines if line["phase"] != "other"][: _LINES_SENT // 2]
        fact = {"steps": self._window_steps, "lines": outside + inside}
        self.offer({"fact": {"hot_lines": {**fact, "garbage_ns": self._garbage.total_ns}}})
        if self._has_new_slow_step:
            self._has_new_slow_step = False
            self.offer(
                {"fact": {"slow_steps": {"usual_ns": self._usual_ns, "steps": list(self._slow)}}}
            )
        if self._window_ns > _WINDOW_NS and self._window_steps > _WINDOW_STEPS:
            self._window_ns, self._window_steps = self._window_ns // 2, self._window_steps // 2
            self._times = Counter({key: ns // 2 for key, ns in self._times.most_common(256)})


def _by_line(times: _Times) -> list[dict[str, Any]]:
    """The protocol's `HotLine`s, longest first."""
    # A line that also runs the model, such as `trainer.train()`, says nothing of the rest.
    enclosing = {line for phase, line, _ in times if phase in ("forward", "optimizer")}
    below: dict[tuple[str, tuple[Any, ...]], Counter[tuple[Any, ...]]] = {}
    for (phase, line, innermost), time_ns in times.items():
        source = innermost if phase == "other" and line in enclosing else line
        below.setdefault((phase, source), Counter())[innermost] += time_ns
    found: list[dict[str, Any]] = []
    for (phase, source), parts in below.items():
        total_ns, [(innermost, most_ns)] = sum(parts.values()), parts.most_common(1)
        lines = {
            "source": _frame(source),
            "innermost": _frame(innermost if 2 * most_ns > total_ns else source),
        }
        found.append({"phase": phase, **lines, "time_ns": total_ns})
    return sorted(found, key=lambda line: -line["time_ns"])


def _frame(line: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip(("file", "line", "function"), line))
