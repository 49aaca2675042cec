"""Python jobs that time themselves against a pacer: the same job, on the same core."""

from __future__ import annotations

import itertools
import mmap
import os
import struct
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import workloads

#: Each job's workload, and the steps of one turn.
JOBS = {
    "tiny": ("tiny", 32),
    "small": ("small", 4),
    "varying": ("tiny", 32),
    "compiled": ("tiny", 32),
}
#: The file in which the pacer keeps its count of steps, and the CPU seconds up to the last one.
PACE_FILE = "pace"
PACE = struct.Struct("qd")
#: The job `varying` takes each of these lengths in turn.
LENGTHS = [33 + 13 * n % 32 for n in range(32)]


class Trainer:
    def __init__(self, name: str, folder: Path) -> None:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        torch.set_num_threads(1)
        with (folder / PACE_FILE).open("r+b") as file:
            self.pace = mmap.mmap(file.fileno(), PACE.size)
        self.name, (workload, self.steps) = name, JOBS[name]
        self.workload = workloads.WORKLOADS[workload]
        self.model = workloads.gpt2(self.workload)
        self.called: Any = torch.compile(self.model) if name == "compiled" else self.model
        self.optimizer = workloads.adamw(self.model.parameters())
        self.lengths = itertools.cycle(LENGTHS if name == "varying" else [self.workload.tokens])

    def step(self) -> None:
        inputs, labels = workloads.batch(self.workload, self.workload.global_batch)
        length = next(self.lengths)
        self.optimizer.zero_grad()
        workloads.loss(self.called(inputs[:, :length]), labels[:, :length]).backward()
        self.optimizer.step()

    def turn(self, train: Callable[[], object] | None = None) -> float:
        """Returns the mean step time over the pacer's. `train` may take the turn's steps itself."""
        began, (steps_before, seconds_before) = time.process_time(), PACE.unpack(self.pace)
        (train or self.train)()
        own = (time.process_time() - began) / self.steps
        steps, seconds = PACE.unpack(self.pace)
        return float(own * (steps - steps_before) / (seconds - seconds_before))

    def train(self) -> None:
        for _ in range(self.steps):
            self.step()


def set_pace(name: str, folder: Path) -> None:
    """The pacer's steps are all alike, so that any number of them is a fair measure."""
    pacer = Trainer(JOBS[name][0], folder)
    for steps in itertools.count(1):
        pacer.step()
        PACE.pack_into(pacer.pace, 0, steps, time.process_time())
