"""Times Python's garbage collections, which stop every thread of the process."""

from __future__ import annotations

import gc
from collections import deque
from functools import partial
from itertools import accumulate, cycle
from operator import mul
from time import perf_counter_ns

from ..runtime import undo


class GarbageTimer:
    """Its callback runs no Python code.

    Before Python 3.12 a collection can begin inside any allocation. Python code there would let
    another thread run, which crashes whatever is in the middle of reading that thread's stack.
    """

    def __init__(self) -> None:
        # A collection's start subtracts the clock from the total, and its end adds the clock.
        totals = accumulate(map(mul, cycle((-1, 1)), iter(perf_counter_ns, None)))
        self._last_totals = deque([0], maxlen=2)
        tick = property(partial(next, map(self._last_totals.append, totals)))
        # A callback is given the phase's name first, which `getattr` looks up here.
        self._callback = partial(getattr, type("Phases", (), {"start": tick, "stop": tick})())

    def install(self) -> None:
        gc.callbacks.append(self._callback)
        undo.on_leaving(lambda: gc.callbacks.remove(self._callback))

    @property
    def total_ns(self) -> int:
        return max(self._last_totals)
