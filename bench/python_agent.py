"""Measures what the Python agent and other profilers cost a step, against no profiler.

    python bench/python_agent.py [--dstop target/release/dstop] [--rounds 8] [JOB or PEER ...]

One process trains in turns with the profiler and without. A pacer trains the same model on the same
core all along, and a turn's CPU time is set against its.
"""

from __future__ import annotations

import argparse
import importlib
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import profilers
import torch
from paced import JOBS, PACE, PACE_FILE, Trainer, set_pace

from turns import Series, heading, row

RUN = "python-agent-bench"
#: A job whose shapes vary is counted in every step until the agent's reserve of time is spent.
WARM_UP_STEPS = {"varying": 320}


@contextmanager
def agent_taken_out() -> Iterator[None]:
    """Stops the agent's sampling, and removes all but the few patches that run once a step."""
    switch = importlib.import_module("dstop_agent.runtime.guard").switch
    sampler: Any = importlib.import_module("dstop_agent.health.heartbeat")
    intercept = importlib.import_module("dstop_agent.probes.dispatch").intercept
    module: Any = torch.nn.Module
    watched, is_back = module.__call__, threading.Event()
    switch.on, module.__call__ = False, watched.__wrapped__
    sampler.sleep = lambda seconds: is_back.wait()
    intercept(False)
    try:
        yield
    finally:
        switch.on, module.__call__, sampler.sleep = True, watched, time.sleep
        is_back.set()


class Watched(Trainer):
    def __init__(self, name: str, dstop: str) -> None:
        super().__init__(name, Path.cwd())
        self.dstop = dstop

    def order(self, *verb: str) -> None:
        with subprocess.Popen([self.dstop, "ctl", RUN, *verb], stdout=subprocess.DEVNULL) as ctl:
            while ctl.poll() is None:
                self.step()
        if ctl.returncode:
            sys.exit(ctl.returncode)

    def against_no_agent(self, rounds: int) -> str:
        watched, bare = [], []
        for _ in range(rounds):
            watched.append(self.turn())
            with agent_taken_out():
                bare.append(self.turn())
        return Series(watched).mean_over(Series(bare))

    def claim(self) -> str:
        shares = []
        for _ in range(4):
            self.turn()
            self.order("snapshot", "now.json")
            shares.append(json.loads(Path("now.json").read_text())["rates"]["hook_share"])
        return f"{1 / (1 - statistics.median(shares)):.3f}"

    def measure(self, rounds: int) -> None:
        for _ in range(WARM_UP_STEPS.get(self.name, 0) + 12):
            self.step()
        row("dstop", self.name, self.against_no_agent(rounds), self.claim())
        if self.name == "tiny":
            self.order("detach", "all", "**")
            self.turn()
            row("dstop, hooks detached", self.name, self.against_no_agent(rounds), "")


def run_job(name: str, command: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, PACE_FILE).write_bytes(bytes(PACE.size))
        pacer = multiprocessing.Process(target=set_pace, args=(name, Path(folder)), daemon=True)
        pacer.start()
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        pacer.kill()
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    print(*(it for it in done.stdout.splitlines() if " ± " in it), sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    choices = [*JOBS, *profilers.NAMES]
    parser.add_argument("parts", nargs="*", help=f"all by default: {', '.join(choices)}")
    parser.add_argument("--dstop", default="target/release/dstop", type=os.path.abspath)
    parser.add_argument("--rounds", default=8, type=int)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(choices):
        parser.error(f"{unknown.pop()} is no part: choose from {', '.join(choices)}")
    rounds = max(options.rounds, 2)
    if "dstop_agent" in sys.modules:
        Watched(options.parts[0], options.dstop).measure(rounds)
        return
    heading("Profiler", "Python job", "÷ no profiler", "As the Hooks view claims")
    for name in options.parts or choices:
        if name in JOBS:
            job = [sys.executable, __file__, name, f"--rounds={rounds}", f"--dstop={options.dstop}"]
            run_job(name, [options.dstop, "run", "--headless", "--name", RUN, "--", *job])
        else:
            run_job("tiny", profilers.command(name, rounds))


if __name__ == "__main__":
    main()
