"""What a step was doing at each moment, and the times, spans and trace that follow from it."""

from __future__ import annotations

from time import perf_counter_ns
from typing import Any, Callable, NamedTuple

import torch

from ..model.tree import Node
from ..runtime import guard
from .devices import Devices

PASSES = ("forward", "backward", "recompute")
#: A step with more marks than this, as in a long evaluation, keeps only its phases' totals.
_SAMPLED_MARKS = 200_000
_PLAIN_MARKS = 1_000
_SPANS = 2_000
#: The label of a segment in which the GPU runs the agent's own kernels.
OVERHEAD = "overhead"


class Mark(NamedTuple):
    """The start of a segment."""

    host_ns: int
    gpu: torch.device | None
    event: Any
    #: The agent's own time on the host, from the start of the step.
    overhead_ns: int
    phase: str
    node: Node | None
    micro_batch: int
    #: `OVERHEAD`, the collective that is waited for, or a fused kernel's modules with their shares.
    label: Any


class Segment(NamedTuple):
    start_ns: int
    time_ns: int
    #: The segment's time, less the agent's own time.
    net_ns: int
    phase: str
    node: Node | None
    micro_batch: int | None
    label: Any


class Timeline:
    """A step's marks. On a GPU they are events, read once the device has passed them all."""

    def __init__(self, devices: Devices, is_sampled: bool, after: Mark | None = None) -> None:
        """`after` is the previous step's end. The time since then is the agent's overhead."""
        self._devices = devices
        self._limit = _SAMPLED_MARKS if is_sampled else _PLAIN_MARKS
        self._marks: list[Mark] = []
        #: The job's time in each phase, and the agent's own, in the segments read so far.
        self._phases: dict[str, int] = {}
        self.overhead_ns = 0
        #: Whether `read` can still give every segment.
        self.is_whole = True
        #: The spans of the host's clock, outside the model, in which the GPU still had work queued.
        self.host_waits: list[tuple[int, int]] = []
        #: Is told the index of each new mark.
        self.on_mark: Callable[[int], None] | None = None
        if after is None:
            self.mark("other", None, 0, 0)
        else:
            self._marks.append(after._replace(overhead_ns=after.host_ns - perf_counter_ns()))

    @property
    def last(self) -> Mark:
        return self._marks[-1]

    def unread_marks(self) -> list[Mark]:
        return self._marks.copy()

    def mark(
        self,
        phase: str,
        node: Node | None,
        micro_batch: int,
        overhead_ns: int,
        label: Any = None,
    ) -> None:
        gpu, event = self._devices.gpu, None
        if gpu is not None:
            if guard.is_capturing():
                return
            event = torch.cuda.Event(enable_timing=True)
            self._devices.stream = torch.cuda.current_stream(gpu)
            event.record(self._devices.stream)
        self._marks.append(
            Mark(perf_counter_ns(), gpu, event, overhead_ns, phase, node, micro_batch, label)
        )
        if self.on_mark is not None:
            self.on_mark(len(self._marks) - 1)
        if len(self._marks) > self._limit and guard.may_query_events():
            self._keep_only_totals()

    def _keep_only_totals(self) -> None:
        passed = 0
        while passed < len(self._marks) and _has_passed(self._marks[passed]):
            passed += 1
        self._read(passed)
        self.is_whole = False
        self._limit = len(self._marks) + _PLAIN_MARKS

    def is_readable(self) -> bool:
        return all(map(_has_passed, reversed(self._marks)))

    def read(self) -> list[Segment]:
        """Returns the segments from each mark to the next; the last mark is the step's end."""
        return self._read(len(self._marks))

    def phases(self) -> dict[str, int]:
        """Returns the time by phase in the segments read, with the agent's own under `other`."""
        phases = {**self._phases, "other": self._phases.get("other", 0) + self.overhead_ns}
        return {phase: time for phase, time in phases.items() if time}

    def _read(self, count: int) -> list[Segment]:
        marks, phases = self._marks[:count], self._phases
        del self._marks[: max(count - 1, 0)]
        found: list[Segment] = []
        start = origin_ns = 0
        origin: Any = marks[0].event if marks else None
        for mark, end in zip(marks, marks[1:]):
            if mark.gpu is not None and mark.gpu == end.gpu:
                # Events on different streams may complete out of their recorded order.
                time = max(origin_ns + round(origin.elapsed_time(end.event) * 1e6) - start, 0)
                net = 0 if mark.label is OVERHEAD else time
                if mark.phase not in PASSES and len(self.host_waits) < _SPANS:
                    self.host_waits.append((mark.host_ns, end.host_ns - time))
            else:
                time = end.host_ns - mark.host_ns
                net = max(time - (end.overhead_ns - mark.overhead_ns), 0)
                origin, origin_ns = end.event, start + time
            phase = mark.phase
            batch = mark.micro_batch if phase in PASSES else None
            found.append(Segment(start, time, net, phase, mark.node, batch, mark.label))
            phases[phase] = phases.get(phase, 0) + net
            self.overhead_ns += time - net
            start += time
        return found


def _has_passed(mark: Mark) -> bool:
    return mark.event is None or mark.event.query()


def spans(segments: list[Segment]) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    last = None
    for start, time, _, phase, _, batch, _ in segments:
        if (phase, batch) == last:
            found[-1]["time_ns"] += time
        else:
            found.append({"phase": phase, "micro_batch": batch, "start_ns": start, "time_ns": time})
            last = (phase, batch)
    return [span for span in found if span["phase"] != "other"][:_SPANS]


def trace(segments: list[Segment], step: int, unix_ns: int) -> list[dict[str, Any]]:
    """The step, its phases and the modules with a `time` hook, each inside the one before."""
    found: list[dict[str, Any]] = []
    opened: list[dict[str, Any]] = []
    for start, time, _, phase, node, batch, _ in segments:
        names = [f"step {step}", phase if batch is None else f"{phase} {batch}"]
        if node is not None and phase in PASSES:
            names += [above.path for above in node.chain[1:] if "time" in above.hooks]
        kept = 0
        while kept < min(len(names), len(opened)) and opened[kept]["name"] == names[kept]:
            kept += 1
        opened[kept:] = [
            {"name": name, "phase": phase if depth else None, "start_ns": unix_ns + start}
            for depth, name in enumerate(names[kept:], kept)
        ]
        found += opened[kept:]
        for span in opened:
            span["time_ns"] = unix_ns + start + time - span["start_ns"]
    return found
