"""What hooks cost. Two equal runs train at once on one core, and take turns at having the hooks.

The kernel switches between them every few milliseconds, so whatever slows the machine slows both,
and their CPU time per step shows a difference far smaller than the machine's own swings.
"""

from __future__ import annotations

import math
import os
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from driver import Run, paused_run
from turns import Series, row
from workloads import WORKLOADS, Workload

HOOK_SETS = {
    "`flops` and `time`": ["flops", "time"],
    "All four kinds": ["flops", "time", "memory", "numerics"],
}


def set_hooks(run: Run, kinds: list[str]) -> None:
    run.ctl("detach", "all", "**")
    for kind in kinds:
        run.ctl("attach", kind, "**")


def progress(run: Run) -> tuple[int, int]:
    """The steps so far, and the nanoseconds for which the training thread has had a core."""
    snapshot = run.snapshot()
    times = Path(f"/proc/{snapshot['ranks'][0]['pid']}/schedstat").read_text()
    return snapshot["step"], int(times.split()[0])


@dataclass
class Twins:
    runs: tuple[Run, Run]
    device: str
    seconds: float

    def race(self) -> float:
        """Trains both runs, and returns the first's time per step divided by the second's."""
        if self.device == "cuda":
            # CPU time does not measure a GPU, whose speed is steady enough to time whole turns.
            first, second = (run.turn(self.seconds) for run in self.runs)
            return first / second
        before = [progress(run) for run in self.runs]
        for run in self.runs:
            run.ctl("resume")
        time.sleep(self.seconds)
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda run: run.ctl("pause"), self.runs))
        first, second = (
            (now[1] - then[1]) / (now[0] - then[0])
            for now, then in zip(map(progress, self.runs), before)
        )
        return first / second

    def detached(self, rounds: int) -> Series:
        """Compares races after the first run's hooks are detached with races before it had any."""
        never = Series([self.race() for _ in range(rounds)])
        set_hooks(self.runs[0], HOOK_SETS["All four kinds"])
        self.runs[0].ctl("step")
        set_hooks(self.runs[0], [])
        return Series([self.race() for _ in range(rounds)]).over(never)

    def attached(self, kinds: list[str], rounds: int) -> tuple[Series, float]:
        """Returns the measured ratios and dstop's own estimate. Swapping runs cancels bias."""
        ratios, claims = [], []
        for _ in range(rounds):
            races = []
            for hooked in self.runs:
                for run in self.runs:
                    set_hooks(run, kinds if run is hooked else [])
                races.append(self.race())
                claims.append(1 / (1 - hooked.snapshot()["rates"]["hook_share"]))
            ratios.append(math.sqrt(races[0] / races[1]))
        return Series(ratios), statistics.mean(claims)


@contextmanager
def twins(workload: Workload, device: str) -> Iterator[Twins]:
    with (
        paused_run(workload, "profile.hooks=[]", device=device) as first,
        paused_run(workload, "profile.hooks=[]", device=device) as second,
    ):
        for run in (first, second):
            os.sched_setaffinity(run.snapshot()["ranks"][0]["pid"], {max(os.sched_getaffinity(0))})
        pair = Twins((first, second), device, 8 if workload == WORKLOADS["small"] else 3)
        pair.race()
        yield pair


def measure(name: str, workload: Workload, device: str, rounds: int) -> None:
    with twins(workload, device) as pair:
        row("Detached ÷ never attached", name, pair.detached(rounds).show(3), "")
        for label, kinds in HOOK_SETS.items():
            ratios, claim = pair.attached(kinds, rounds)
            row(label, name, ratios.show(3), f"{claim:.3f}")
