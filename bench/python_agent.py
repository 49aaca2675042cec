"""Measures what the Python agent costs a step, by alternating within one process.

    python bench/python_agent.py [--dstop target/release/dstop] [--rounds 8] [tiny] [small]

Each round trains for a while with the default hooks, with none, and with the agent taken out.
A pacer trains the same model on the same core all along, and a turn's CPU time is set against its.
"""

from __future__ import annotations

import argparse
import importlib
import itertools
import json
import mmap
import multiprocessing
import os
import statistics
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

import workloads
from turns import Series, heading, row

RUN = "python-agent-bench"
#: The steps after a command are all sampled, so they are left out of the steady state.
SETTLING_STEPS = 4
#: Multiples of the agent's sampling strides, so that each turn holds its share of samples.
STEPS = {"tiny": 64, "small": 8}
#: The file in which the pacer keeps its count of steps, and the CPU seconds up to the last one.
PACE_FILE = "pace"
PACE = struct.Struct("qd")


@contextmanager
def agent_taken_out() -> Iterator[None]:
    """Stops the agent's sampling, and removes all but the few patches that run once a step."""
    switch = importlib.import_module("dstop_agent.runtime.guard").switch
    sampler: Any = importlib.import_module("dstop_agent.health.heartbeat")
    module: Any = torch.nn.Module
    watched, is_back = module.__call__, threading.Event()
    switch.on, module.__call__ = False, watched.__wrapped__
    sampler.sleep = lambda seconds: is_back.wait()
    try:
        yield
    finally:
        switch.on, module.__call__, sampler.sleep = True, watched, time.sleep
        is_back.set()


class Trainer:
    def __init__(self, name: str, folder: Path) -> None:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        torch.set_num_threads(1)
        with (folder / PACE_FILE).open("r+b") as file:
            self.pace = mmap.mmap(file.fileno(), PACE.size)
        self.model = workloads.gpt2(workload := workloads.WORKLOADS[name])
        self.optimizer = workloads.adamw(self.model.parameters())
        self.inputs, self.labels = workloads.batch(workload, workload.global_batch)

    def step(self) -> None:
        self.optimizer.zero_grad()
        workloads.loss(self.model(self.inputs), self.labels).backward()
        self.optimizer.step()


def set_pace(name: str, folder: Path) -> None:
    pacer = Trainer(name, folder)
    for steps in itertools.count(1):
        pacer.step()
        PACE.pack_into(pacer.pace, 0, steps, time.process_time())


class Job(Trainer):
    def __init__(self, name: str, dstop: str) -> None:
        super().__init__(name, Path.cwd())
        self.name, self.dstop = name, dstop

    def order(self, *verb: str) -> None:
        with subprocess.Popen([self.dstop, "ctl", RUN, *verb], stdout=subprocess.DEVNULL) as ctl:
            while ctl.poll() is None:
                self.step()
        if ctl.returncode:
            sys.exit(ctl.returncode)

    def turn(self) -> float:
        """Returns the mean step time over the pacer's; a median would miss sampled steps."""
        for _ in range(SETTLING_STEPS):
            self.step()
        began, (steps_before, seconds_before) = time.process_time(), PACE.unpack(self.pace)
        for _ in range(STEPS[self.name]):
            self.step()
        own = (time.process_time() - began) / STEPS[self.name]
        steps, seconds = PACE.unpack(self.pace)
        return float(own * (steps - steps_before) / (seconds - seconds_before))

    def claimed_share(self) -> float:
        self.order("snapshot", "now.json")
        return float(json.loads(Path("now.json").read_text())["rates"]["hook_share"])

    def measure(self, rounds: int) -> None:
        hooked, detached, bare, claimed = [], [], [], []
        for _ in range(rounds):
            hooked.append(self.turn())
            claimed.append(self.claimed_share())
            with agent_taken_out():
                bare.append(self.turn())
            self.order("detach", "all", "**")
            detached.append(self.turn())
            for kind in ("flops", "time"):
                self.order("attach", kind, "**")
        ratios = [Series(times).over(Series(bare)).show(3) for times in (hooked, detached)]
        row(self.name, *ratios, f"{1 / (1 - statistics.median(claimed)):.3f}")


def run_job(name: str, dstop: str, rounds: int) -> None:
    job = [sys.executable, __file__, name, f"--rounds={rounds}", f"--dstop={dstop}"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, PACE_FILE).write_bytes(bytes(PACE.size))
        pacer = multiprocessing.Process(target=set_pace, args=(name, Path(folder)), daemon=True)
        pacer.start()
        watch = [dstop, "run", "--headless", "--name", RUN, "--", *job]
        done = subprocess.run(watch, cwd=folder, stderr=subprocess.PIPE, text=True)
        pacer.kill()
    if done.returncode:
        sys.exit(done.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help="tiny and small by default")
    parser.add_argument("--dstop", default="target/release/dstop", type=os.path.abspath)
    parser.add_argument("--rounds", default=8, type=int)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(STEPS):
        parser.error(f"{unknown.pop()} is no workload: choose from {', '.join(STEPS)}")
    if "dstop_agent" in sys.modules:
        Job(options.workloads[0], options.dstop).measure(max(options.rounds, 2))
        return
    heading("Python job", "Default hooks ÷ no agent", "Detached", "As the Hooks view claims")
    for name in options.workloads or STEPS:
        run_job(name, options.dstop, options.rounds)


if __name__ == "__main__":
    main()
