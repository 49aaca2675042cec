"""Measures what the Python agent costs a step, by alternating within one process.

    python bench/python_agent.py [--dstop target/release/dstop] [--rounds 30] [tiny] [small]

Each round trains for a while with the default hooks, with none, and with the agent taken out.
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

import workloads

RUN = "python-agent-bench"
#: The steps after a command are all sampled, which is no part of the steady state.
SETTLING_STEPS = 4
#: Multiples of the agent's sampling strides, so that each turn holds its share of samples.
STEPS = {"tiny": 64, "small": 8}


@contextmanager
def agent_taken_out() -> Iterator[None]:
    """Leaves only a few calls a step that pass straight through."""
    switch = importlib.import_module("dstop_agent.guard").switch
    module: Any = torch.nn.Module
    watched = module.__call__
    switch.on, module.__call__ = False, watched.__wrapped__
    try:
        yield
    finally:
        switch.on, module.__call__ = True, watched


class Job:
    def __init__(self, name: str, dstop: str, clock: Callable[[], float]) -> None:
        self.name, self.dstop, self.clock = name, dstop, clock
        self.model = workloads.gpt2(workload := workloads.WORKLOADS[name])
        self.optimizer = workloads.adamw(self.model.parameters())
        self.inputs, self.labels = workloads.batch(workload, workload.global_batch)

    def step(self) -> None:
        self.optimizer.zero_grad()
        workloads.loss(self.model(self.inputs), self.labels).backward()
        self.optimizer.step()

    def order(self, *verb: str) -> None:
        with subprocess.Popen([self.dstop, "ctl", RUN, *verb], stdout=subprocess.DEVNULL) as ctl:
            while ctl.poll() is None:
                self.step()
        if ctl.returncode:
            sys.exit(ctl.returncode)

    def turn(self) -> float:
        """The mean, since a median would pass over the sampled steps."""
        for _ in range(SETTLING_STEPS):
            self.step()
        began = self.clock()
        for _ in range(STEPS[self.name]):
            self.step()
        return (self.clock() - began) / STEPS[self.name]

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
        print(f"{self.name}: {statistics.median(bare) * 1e3:.1f} ms a step without the agent")
        for label, times in [("default hooks", hooked), ("detached", detached)]:
            low, median, high = statistics.quantiles(a / b for a, b in zip(times, bare))
            print(f"  {label:14} {median:.3f}  (quartiles {low:.3f} to {high:.3f})")
        print(f"  {'claimed':14} {1 + statistics.median(claimed):.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help="tiny and small by default")
    parser.add_argument("--dstop", default="target/release/dstop", type=os.path.abspath)
    parser.add_argument("--rounds", default=30, type=int)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine with other work")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(STEPS):
        parser.error(f"{unknown.pop()} is no workload: choose from {', '.join(STEPS)}")
    if "dstop_agent" in sys.modules:
        torch.set_num_threads(1)
        clock = time.process_time if options.cpu_time else time.perf_counter
        Job(options.workloads[0], options.dstop, clock).measure(max(options.rounds, 2))
        return
    for name in options.workloads or STEPS:
        job = [sys.executable, os.path.abspath(__file__), name, f"--rounds={options.rounds}"]
        job += [f"--dstop={options.dstop}", *["--cpu-time"] * options.cpu_time]
        with tempfile.TemporaryDirectory() as folder:
            watch = [options.dstop, "run", "--headless", "--name", RUN, "--", *job]
            done = subprocess.run(watch, cwd=folder, stderr=subprocess.PIPE, text=True)
        if done.returncode:
            sys.exit(done.stderr)


if __name__ == "__main__":
    main()
