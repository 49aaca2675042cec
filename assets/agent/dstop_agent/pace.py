"""Chooses the steps to sample, so that sampling stays a small part of the job's time."""

from __future__ import annotations

from collections import deque

_SHORTEST_GAP_NS = 100_000_000
_LIGHT_SHARE = 0.005
#: Whoever attaches `memory` or `numerics` wants figures more than speed.
_HEAVY_SHARE = 0.1
_DETAILS_EVERY_NS = 10_000_000_000
_AFTER_A_CHANGE = 3
_STEADY = 16


class Pace:
    def __init__(self) -> None:
        self.stride = 1
        self._owed = _AFTER_A_CHANGE
        self._costs: deque[int] = deque(maxlen=3)
        self._times: deque[int] = deque(maxlen=3)
        self._since_details_ns = self._since_sample_ns = self._gap_ns = 0
        self._flops = self._steady_for = 0

    def restart(self) -> None:
        self._owed = _AFTER_A_CHANGE

    def note_work(self, flops: int) -> bool:
        """Says whether a steady job has just changed, and then samples it afresh."""
        changed = flops != self._flops and self._steady_for >= _STEADY
        self._steady_for = self._steady_for + 1 if flops == self._flops else 0
        self._flops = flops
        if changed:
            self._owed = max(self._owed, 1)
        return changed

    def choose(self, step: int) -> tuple[bool, bool]:
        """Whether to sample the step, and whether in detail."""
        owed, self._owed = self._owed > 0, max(self._owed - 1, 0)
        # Steps may have grown slow since the stride was chosen.
        overdue = self._since_sample_ns > 8 * self._gap_ns
        sampled = owed or overdue or step % self.stride == 0
        detailed = owed or (sampled and self._since_details_ns >= _DETAILS_EVERY_NS)
        if detailed:
            self._since_details_ns = 0
        return sampled, detailed

    def note_step(self, time_ns: int) -> None:
        self._since_details_ns += time_ns
        self._times.append(time_ns)
        self._since_sample_ns += time_ns

    def note_sample(self, cost_ns: int, heavy: bool) -> None:
        """Strides are powers of two, so that ranks that choose differently still share steps."""
        self._costs.append(cost_ns)
        cost, step = min(self._costs), max(min(self._times), 1)
        self._gap_ns = max(_SHORTEST_GAP_NS, int(cost / (_HEAVY_SHARE if heavy else _LIGHT_SHARE)))
        self._since_sample_ns = 0
        self.stride = 1
        while self.stride * step < self._gap_ns:
            self.stride *= 2
