"""Finds gradients that are never cleared between one update and the next."""

from __future__ import annotations

import weakref
from typing import Any

from ..health import frames
from ..probes.dispatch import unseen
from ..runtime import tensors
from .check import Check

_UPDATES_NEEDED = 8
#: After a verdict that took device work, an optimizer is left alone for this many updates.
_REST = 256


class _Watch:
    """One parameter of an optimizer, whose gradient stands for all of them."""

    def __init__(self, parameter: Any) -> None:
        self.parameter = weakref.ref(parameter)
        #: The gradient's identity and version after the last backward pass or update.
        self.seen: tuple[int, int] | None = None
        self.was_cleared = True
        #: For each backward pass since the last update, whether the gradient held values before it.
        self.held_values: list[Any] = []
        self.stale_updates = self.rest = 0

    def state(self) -> tuple[int, int] | None:
        gradient = getattr(self.parameter(), "grad", None)
        return None if gradient is None else (id(gradient), gradient._version)


class StaleGradients(Check):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._watches: weakref.WeakKeyDictionary[Any, _Watch] = weakref.WeakKeyDictionary()
        #: The watches whose gradient has not been cleared since their last update.
        self._open: list[_Watch] = []
        self._is_reported = False

    def before_backward(self, outputs: Any, loss: Any) -> None:
        for watch in self._open:
            state = watch.state()
            if state is None or state != watch.seen:
                watch.was_cleared = True
            elif (share := tensors.local(getattr(watch.parameter(), "grad", None))) is not None:
                # Clearing through `.data` or a flat buffer leaves the version as it was.
                with unseen():
                    watch.held_values.append(tensors.to_host(share.any()))
        self._open = [watch for watch in self._open if not watch.was_cleared]

    def after_backward(self) -> None:
        for watch in self._open:
            watch.seen = watch.state()

    def after_update(self, optimizer: Any) -> None:
        watch = self._watches.get(optimizer)
        if self._is_reported or (watch is None and (watch := self._watch(optimizer)) is None):
            return
        step = self.tracker.step
        if watch.was_cleared:
            watch.stale_updates = 0
        elif watch.held_values:
            source = frames.source(frames.here())
            step.when_read.append((self._judge, watch, watch.held_values, step.number, source))
        watch.rest = max(watch.rest - 1, 0)
        watch.seen, watch.was_cleared, watch.held_values = watch.state(), watch.rest > 0, []
        if watch not in self._open:
            self._open.append(watch)

    def _watch(self, optimizer: Any) -> _Watch | None:
        groups = getattr(optimizer, "param_groups", ())
        trained = [p for group in groups for p in group["params"] if p.grad is not None]
        if trained:
            self._watches[optimizer] = _Watch(min(trained[-4:], key=lambda p: p.numel()))
        return self._watches.get(optimizer)

    def _judge(self, watch: _Watch, held_values: list[Any], number: int, source: Any) -> None:
        watch.stale_updates += 1
        if not all(held is not None and held.item() for held in held_values):
            watch.stale_updates, watch.rest = 0, _REST
        elif watch.stale_updates == _UPDATES_NEEDED:
            self._is_reported = True
            first = number - _UPDATES_NEEDED + 1
            self.report(
                "stale_gradients", {"step": first, "updates": _UPDATES_NEEDED, "source": source}
            )
