"""Sees when a rank waits for others, and how much it exchanges with them."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..runtime import tensors
from ..runtime.wrapping import around
from ..tracking.tracker import Tracker

#: Maps a word in a process group method's name to the phase.
_PHASES = {
    "gather": "gather",
    "reduce": "reduce",
    "send": "idle",
    "recv": "idle",
    "broadcast": "other",
    "barrier": "other",
}
_REMEMBERED = 4096


def install(tracker: Tracker) -> None:
    if not torch.distributed.is_available():
        return
    unfinished: dict[int, str] = {}

    def begin(phase: str | None, *args: Any, **kwargs: Any) -> Any:
        # Waiting for other ranks is a part of saving and of evaluating.
        if phase is None or not tracker.is_ours() or tracker.phase in ("checkpoint", "evaluation"):
            return None
        # An event on a side stream would charge the collective with the compute that it overlaps.
        resumed = None if tracker.devices.is_on_side_stream() else (tracker.phase, tracker.owner)
        step = tracker.step
        tracker.splits_model |= tracker.phase == "forward" or phase == "idle"
        owner = tracker.owner or tracker.models.nodes[0]
        if step.is_sampled:
            step.bytes_moved[owner] += max(map(_size, args), default=0)
        if resumed is not None:
            tracker.move(phase, owner)
        return phase, resumed

    def end(earlier: Any, work: Any) -> None:
        phase, resumed = earlier
        if resumed is not None:
            tracker.move(*resumed)
        if isinstance(work, torch.distributed.Work):
            if len(unfinished) > _REMEMBERED:
                unfinished.clear()
            unfinished[id(work)] = phase

    def begin_waiting(work: Any, *args: Any, **kwargs: Any) -> Any:
        return begin(unfinished.pop(id(work), None))

    group = torch.distributed.ProcessGroup
    for name in list(vars(group)):
        for word, phase in _PHASES.items():
            if word in name and type(vars(group)[name]).__name__ == "instancemethod":
                around(group, name, functools.partial(begin, phase), end)
                break
    around(torch.distributed.Work, "wait", begin_waiting, end)


def _size(argument: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors.within(argument))
