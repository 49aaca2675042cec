"""Learns how many steps a resumed job had taken, so that steps have the job's own numbers."""

from __future__ import annotations

from typing import Any

import torch

from ..runtime import tensors
from ..runtime.wrapping import around


class Resumption:
    def __init__(self) -> None:
        #: The count that a library keeps. It is exact, whereas an optimizer's omits skipped steps.
        self.announced: int | None = None
        self._counts: list[Any] = []
        self._copied: list[Any] = []

    def install(self) -> None:
        around(torch.optim.Optimizer, "load_state_dict", self._note_state)

    def _note_state(self, optimizer: Any, state_dict: Any, *args: Any, **kwargs: Any) -> None:
        parts = [*state_dict.get("state", {}).values(), *state_dict.get("param_groups", ())]
        counts = [part.get("step") for part in parts if isinstance(part, dict)]
        self._counts = [count for count in counts if isinstance(count, (int, float))]
        held = [it for it in map(tensors.local, counts) if it is not None and it.numel() == 1]
        if held := [it.reshape(()) for it in held if it.device == held[0].device]:
            self._counts.append(tensors.to_host(torch.stack(held).max()))
            self._copied = tensors.events_after_copies()

    def steps(self) -> int:
        if self.announced is not None:
            return self.announced
        has_arrived = all(event.query() for event in self._copied)
        return max((int(it) for it in self._counts if has_arrived and it is not None), default=0)
