"""Reports how much memory the rank holds between steps and, if that grows, what the job keeps."""

from __future__ import annotations

from collections import deque
from time import monotonic
from typing import Any

import torch

from ..health.resident import resident_bytes
from ..tracking.step import Step
from .check import Check
from .retention import Retention

#: Readings start often, so that a short job has enough of them, and thin out.
_SHORTEST_GAP_S = 0.1
_LONGEST_GAP_S = 1.0
_WARM_UP_STEPS = 8
#: Memory is suspect once it has risen by this much, and in each of the last few spans of readings.
_SUSPECT_BYTES = 32 << 20
_READINGS = 12
_SPAN = 3
#: What a step made and the job still holds this many steps later counts as kept.
_STEPS_LATER = 4


def read_memory(gpu: torch.device | None) -> dict[str, Any]:
    """The protocol's `MemoryReading`, without its step."""
    reading: dict[str, Any] = {"resident": resident_bytes()}
    stats = torch.cuda.memory_stats_as_nested_dict(gpu) if gpu is not None else {}
    if stats:
        allocated = stats["allocated_bytes"]["all"]
        reading["allocator"] = {
            "allocated": allocated["current"],
            "peak": allocated["peak"],
            "reserved": stats["reserved_bytes"]["all"]["current"],
            "capacity": torch.cuda.get_device_properties(gpu).total_memory,
        }
    return reading


class MemoryLevel(Check):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._began = self._next_reading = monotonic()
        self._steps = 0
        #: The host's and the device's bytes together: of late, and at the last look for a leak.
        self._levels: deque[int] = deque(maxlen=_READINGS)
        self._base: int | None = None
        self._rise_needed = _SUSPECT_BYTES
        self._is_suspect = False
        self._retention: Retention | None = None

    def begin_step(self, step: Step) -> None:
        if self._is_suspect:
            self._is_suspect, self._retention = False, Retention(step.number + 1)
        if (retention := self._retention) is not None and step.number <= retention.step:
            if step.number == retention.step:
                retention.begin()
            step.observe(retention)
            step.on_new_tensors = retention.note
            # A job may copy what it keeps outside the model.
            step.is_seen_throughout = "memory" not in self.tracker.models.kinds

    def end_step(self, step: Step) -> None:
        self._steps += 1
        retention = self._retention
        if retention is not None and step.number <= retention.step:
            retention.note_young(None)
        if retention is not None and step.number >= retention.step + _STEPS_LATER:
            self._retention = None
            self.report("retained", retention.survivors(self.tracker.models.nodes))
        if (now := monotonic()) < self._next_reading:
            return
        self._next_reading = now + min(_SHORTEST_GAP_S + (now - self._began) / 100, _LONGEST_GAP_S)
        reading = read_memory(self.tracker.devices.gpu)
        self.offer({"memory": {"step": step.number, **reading}})
        if self._steps > _WARM_UP_STEPS and self._retention is None:
            self._judge(
                (reading["resident"] or 0) + reading.get("allocator", {}).get("allocated", 0)
            )

    def _judge(self, level: int) -> None:
        self._levels.append(level)
        self._base = level if self._base is None else self._base
        levels = list(self._levels)
        floors = [min(levels[start : start + _SPAN]) for start in range(0, len(levels), _SPAN)]
        rises = len(levels) > 2 * _SPAN and all(a < b for a, b in zip(floors, floors[1:]))
        if rises and level - self._base >= self._rise_needed:
            self._is_suspect, self._base = True, level
            self._rise_needed *= 2
