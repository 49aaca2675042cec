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
        #: The state of a Hugging Face Trainer that was training when the agent came.
        self.trainer_state: Any = None
        self._counts: list[Any] = []
        self._copied: list[Any] = []
        #: The updates that a joined job has made since the counts were noted.
        self._since: int | None = None

    def install(self) -> None:
        around(torch.optim.Optimizer, "load_state_dict", self._note_loaded)

    def _note_loaded(self, optimizer: Any, state_dict: Any, *args: Any, **kwargs: Any) -> None:
        self._note(state_dict.get("state", {}), state_dict.get("param_groups", ()))

    def note_optimizer(self, optimizer: Any) -> None:
        self._note(getattr(optimizer, "state", {}), getattr(optimizer, "param_groups", ()))

    def _note(self, state: Any, groups: Any) -> None:
        counts = [it.get("step") for it in (*state.values(), *groups) if isinstance(it, dict)]
        self._counts = [count for count in counts if isinstance(count, (int, float))]
        held = [it for it in map(tensors.local, counts) if it is not None and it.numel() == 1]
        if held := [it.reshape(()) for it in held if it.device == held[0].device]:
            self._counts.append(tensors.to_host(torch.stack(held).max()))
            self._copied = tensors.events_after_copies()

    def learn_after_update(self, optimizer: Any) -> bool:
        """Counts the steps of a joined job. Returns false while that count is still on the GPU."""
        if self.trainer_state is not None:  # It counts this step only after the update.
            self.announced = int(self.trainer_state.global_step) + 1
        elif self._since is None:
            self._since = 0
            self.note_optimizer(optimizer)
        else:
            self._since += 1
        return self._has_arrived()

    def _has_arrived(self) -> bool:
        return all(event.query() for event in self._copied)

    def steps(self) -> int:
        if self.announced is not None:
            return self.announced
        counts = [it for it in self._counts if it is not None] if self._has_arrived() else []
        return max(map(int, counts), default=0) + (self._since or 0)
