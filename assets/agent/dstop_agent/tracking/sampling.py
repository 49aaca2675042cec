"""Chooses the steps to sample, so that sampling stays a small part of the job's time."""

from __future__ import annotations

from collections import deque

_SHORTEST_GAP_NS = 100_000_000
_LIGHT_SHARE = 0.0025
#: A larger share of the time for `memory` and `numerics`, whose users want figures more than speed.
_HEAVY_SHARE = 0.1
_DETAILS_EVERY_NS = 10_000_000_000
_AFTER_A_CHANGE = 3
_STEADY = 16
#: The mean step time spans many steps, so that the stride does not follow a cycle of the job.
_MEAN_OVER_STEPS = 256
_64_BITS = 2**64 - 1


class Sampler:
    def __init__(self) -> None:
        #: One step in `stride` is sampled. The stride is a power of two.
        self.stride = 1
        self._block, self._chosen = (0, 0), 0
        self._owed = _AFTER_A_CHANGE
        self._costs: deque[int] = deque(maxlen=3)
        self._times: deque[int] = deque(maxlen=3)
        self._gap_ns = _SHORTEST_GAP_NS
        self._steps = self._mean_ns = self._since_details_ns = 0
        self._flops = self._steady_for = 0

    def restart(self) -> None:
        self._owed = _AFTER_A_CHANGE

    def note_work(self, flops: int | None) -> bool:
        """Returns whether a steady job's FLOPs have just changed, and if so asks for a sample.

        `None` stands for the same FLOPs again.
        """
        flops = self._flops if flops is None else flops
        changed = flops != self._flops and self._steady_for >= _STEADY
        self._steady_for = self._steady_for + 1 if flops == self._flops else 0
        self._flops = flops
        if changed:
            self._owed = max(self._owed, 1)
        return changed

    def choose(self, step: int) -> tuple[bool, bool]:
        """Whether to sample the step, and whether in detail."""
        owed, self._owed = self._owed > 0, max(self._owed - 1, 0)
        if (block := (step // self.stride, self.stride)) != self._block:
            self._block, self._chosen = block, chosen_in(*block)
        sampled = owed or step == self._chosen
        detailed = owed or (sampled and self._since_details_ns >= _DETAILS_EVERY_NS)
        if detailed:
            self._since_details_ns = 0
        return sampled, detailed

    def note_step(self, time_ns: int) -> None:
        self._since_details_ns += time_ns
        self._times.append(time_ns)
        self._steps = min(self._steps + 1, _MEAN_OVER_STEPS)
        # One very long step, such as a compilation, must not pay for many samples.
        self._mean_ns += (min(time_ns, 2 * self._gap_ns) - self._mean_ns) // self._steps
        # The last few steps show sooner than the mean that the job has grown slow.
        step_ns = max(self._mean_ns, min(self._times), 1)
        self.stride = 1 << ((self._gap_ns - 1) // step_ns).bit_length()

    def note_sample(self, cost_ns: int, heavy: bool) -> None:
        self._costs.append(cost_ns)
        share = _HEAVY_SHARE if heavy else _LIGHT_SHARE
        self._gap_ns = max(_SHORTEST_GAP_NS, int(min(self._costs) / share))


def chosen_in(block: int, stride: int) -> int:
    """Picks one step from each block of `stride`, at a place that no cycle of the job can follow.

    A hash picks one half of each block, then one half of that, and so on. So a step that is chosen
    at one stride is chosen at every smaller one, and ranks with different strides share steps.
    """
    step, size = block * stride, stride // 2
    while size:
        step += size * _hash_bit(step | size)
        size //= 2
    return step


def _hash_bit(number: int) -> bool:
    """Returns a bit of SplitMix64's hash, which leaves the job's random state alone."""
    number = number * 0x9E3779B97F4A7C15 & _64_BITS
    number = (number ^ number >> 30) * 0xBF58476D1CE4E5B9 & _64_BITS
    number = (number ^ number >> 27) * 0x94D049BB133111EB & _64_BITS
    return bool(number >> 63)
