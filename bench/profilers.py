"""Trains tiny in turns with and without another profiler. `python_agent.py` starts this."""

from __future__ import annotations

import functools
import importlib
import os
import socket
import sys
from pathlib import Path

import torch
from paced import Trainer

from turns import Series, row

NAMES = ("torch.profiler", "DeepSpeed", "TraceML")


def command(name: str, rounds: int) -> list[str]:
    if name != "TraceML":
        return [sys.executable, __file__, name, str(rounds)]
    ports = []
    for option in ("master", "aggregator"):
        with socket.create_server(("127.0.0.1", 0)) as free:
            ports.append(f"--{option}-port={free.getsockname()[1]}")
    launcher = str(Path(sys.executable).with_name("traceml"))
    return [launcher, "run", __file__, *ports, "--args", name, str(rounds)]


def with_torch_profiler(job: Trainer) -> None:
    """Records only: the events are not read."""
    with torch.profiler.profile(with_flops=True):
        job.train()


def with_deepspeeds(job: Trainer) -> None:
    profiler = importlib.import_module("deepspeed.profiling.flops_profiler").FlopsProfiler(
        job.model
    )
    for _ in range(job.steps):
        profiler.start_profile()
        job.step()
        profiler.end_profile()


def with_traceml(job: Trainer) -> None:
    """Its background threads also run in the turns without it, so this is a lower bound."""
    for _ in range(job.steps):
        with importlib.import_module("traceml_ai").trace_step(job.model):
            job.step()


def main(name: str, rounds: int) -> None:
    os.environ["DS_ACCELERATOR"] = "cpu"
    if name == "TraceML":
        importlib.import_module("traceml_ai").init(mode="auto")
    job = Trainer("tiny", Path.cwd())
    way = dict(zip(NAMES, (with_torch_profiler, with_deepspeeds, with_traceml)))[name]
    profiled = functools.partial(way, job)
    profiled()
    turns = [(job.turn(profiled), job.turn()) for _ in range(rounds)]
    watched, bare = (Series(list(times)) for times in zip(*turns))
    row(name, "tiny", watched.mean_over(bare), "")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
