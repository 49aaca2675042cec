"""What a step was doing at each moment, and the times, spans and trace that follow from it."""

from __future__ import annotations

from collections import Counter
from time import perf_counter_ns
from typing import Any, NamedTuple

import torch

from .guard import is_capturing
from .tree import Node

PASSES = ("forward", "backward", "recompute")
#: A step with more, as when it holds a long evaluation, goes untimed.
_MARKS = 200_000
_SPANS = 2_000


class Stretch(NamedTuple):
    start_ns: int
    time_ns: int
    #: Less the agent's own time.
    net_ns: int
    phase: str
    node: Node | None
    micro_batch: int | None


def cuda_event(device: torch.device) -> Any:
    """Marks a place in the current stream."""
    if is_capturing():
        return None
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


class Timeline:
    """On a GPU the marks are events, which are read once the device has passed them all."""

    def __init__(self, device: torch.device) -> None:
        self.on_cuda = device.type == "cuda"
        self._now = (lambda: cuda_event(device)) if self.on_cuda else perf_counter_ns
        self._marks: list[tuple[Any, int, str, Node | None, int]] = []
        self.is_whole = True

    def mark(self, phase: str, node: Node | None, micro_batch: int, overhead_ns: int) -> None:
        stamp = self._now() if len(self._marks) < _MARKS else None
        if stamp is None:
            self.is_whole = False
        else:
            self._marks.append((stamp, overhead_ns, phase, node, micro_batch))

    def is_readable(self) -> bool:
        return not self.on_cuda or all(mark[0].query() for mark in reversed(self._marks))

    def stretches(self) -> list[Stretch]:
        """From each mark to the next; the last mark is the step's end."""
        marks, origin = self._marks, self._marks[0][0]
        found, start = [], 0
        for (_, spent, phase, node, batch), (stamp, spent_by_end, *_) in zip(marks, marks[1:]):
            if self.on_cuda:
                # Events on different streams need not pass in the order of their making.
                time = net = max(round(origin.elapsed_time(stamp) * 1e6) - start, 0)
            else:
                time = stamp - origin - start
                net = max(time - (spent_by_end - spent), 0)
            found.append(Stretch(start, time, net, phase, node, batch if phase in PASSES else None))
            start += time
        return found


def phases(stretches: list[Stretch]) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for stretch in stretches:
        totals[stretch.phase] += stretch.time_ns
    return dict(totals)


def spans(stretches: list[Stretch]) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    last = None
    for start, time, _, phase, _, batch in stretches:
        if (phase, batch) == last:
            found[-1]["time_ns"] += time
        else:
            found.append({"phase": phase, "micro_batch": batch, "start_ns": start, "time_ns": time})
            last = (phase, batch)
    return [span for span in found if span["phase"] != "other"][:_SPANS]


def trace(stretches: list[Stretch], step: int, unix_ns: int) -> list[dict[str, Any]]:
    """The step, its phases and the modules with a `time` hook, each inside the one before."""
    found: list[dict[str, Any]] = []
    opened: list[dict[str, Any]] = []
    for start, time, _, phase, node, batch in stretches:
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
