"""Runs dstop and its peers in turn, and prints medians, quartiles and ratios as Markdown."""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import fine_tune

import hooks
import hosts
import peers
import scale
from driver import DSTOP, paused_run, whole_run
from turns import Series, Turn, alternate, heading, row
from workloads import WORKLOADS, Workload

GPT2_124M = Workload(12, 12, 768, tokens=1024, vocabulary=50257, global_batch=8, tied=True)
ZERO3 = ["parallel.data=2", "parallel.zero=3", "train.micro_batch=2"]
#: Each layout's settings and peers.
LAYOUTS = {
    "One rank": ([], ["PyTorch eager", "torch.compile"]),
    "ZeRO-3, 2 replicas": (ZERO3, ["FSDP2", "DeepSpeed"]),
    "1F1B, 2 stages": (
        ["parallel.pipeline=2", "train.micro_batch=1"],
        ["torch.distributed.pipelining"],
    ),
}


@dataclass
class Options:
    device: str
    rounds: int
    workloads: dict[str, Workload]

    @property
    def long_rounds(self) -> int:
        """The number of rounds for the parts whose rounds take ten times as long."""
        return max(self.rounds // 4, 2)


def turn_seconds(workload: Workload) -> float:
    return 0.3 if workload == WORKLOADS["tiny"] else 0.7


def steps(options: Options) -> None:
    heading("Step time", "Workload", "dstop, ms", "Peer", "Peer, ms", "dstop ÷ peer", "Fastest")
    for layout, (settings, names) in list(LAYOUTS.items())[
        : 1 if options.device == "cuda" else None
    ]:
        for name, workload in options.workloads.items():
            with ExitStack() as stack:
                run = stack.enter_context(paused_run(workload, *settings, device=options.device))
                contenders: dict[str, Callable[[float], float]] = {"dstop": run.turn}
                for peer in names:
                    contenders[peer] = stack.enter_context(
                        peers.started(peer, workload, options.device)
                    )
                turns: dict[str, Turn] = {
                    who: functools.partial(train, turn_seconds(workload))
                    for who, train in contenders.items()
                }
                times = alternate(turns, options.rounds)
            for peer in names:
                ours, theirs = times["dstop"], times[peer]
                row(
                    layout,
                    name,
                    ours.show(1, 1e3),
                    peer,
                    theirs.show(1, 1e3),
                    *ours.ratios(theirs, 2),
                )


def whole_runs(options: Options) -> None:
    """Times runs from outside, to show whether the steps' own times leave anything out."""
    heading("Whole runs", "Workload", "Outside 10 steps, s", "Outside 70, s", "Steps 2–10 ÷ later")
    for layout, (settings, _) in LAYOUTS.items():
        for name, workload in options.workloads.items():
            short, long, early = Series([]), Series([]), Series([])
            for _ in range(3):
                for outside, count in ((short, 10), (long, 70)):
                    wall, times = whole_run(workload, count, *settings)
                    outside.values.append(wall - sum(times))
                early.values.append(statistics.mean(times[1:10]) / statistics.mean(times[10:]))
            row(layout, name, short.show(2), long.show(2), early.show(2))


def hook_costs(options: Options) -> None:
    heading("Hooks on every module", "Workload", "÷ no hooks", "As the Hooks view claims")
    for name, workload in options.workloads.items():
        hooks.measure(name, workload, options.device, options.long_rounds)


def generate(options: Options) -> None:
    heading("64 tokens on 2 replicas", "Hooks on, ms", "Unsharded, ms", "Times as fast")
    for name, workload in options.workloads.items():
        with paused_run(workload, *ZERO3, device=options.device) as run:

            def turn(*flags: str, ctl: Callable[..., str] = run.ctl) -> float:
                began = time.perf_counter()
                ctl("generate", "a", "--tokens=64", *flags)
                return time.perf_counter() - began

            times = alternate({"on": functools.partial(turn, "--sharded"), "off": turn}, 3)
        row(
            name,
            times["on"].show(0, 1e3),
            times["off"].show(0, 1e3),
            times["on"].over(times["off"]).show(1),
        )


def python_agent(options: Options) -> None:
    script = str(Path(__file__).with_name("python_agent.py"))
    command = [sys.executable, "-B", script, f"--dstop={DSTOP}", f"--rounds={options.rounds}"]
    subprocess.run(
        [*command, *(options.workloads if len(options.workloads) == 1 else ())], check=True
    )


def python_memory(_: Options) -> None:
    script = str(Path(__file__).with_name("python_memory.py"))
    subprocess.run([sys.executable, "-B", script, f"--dstop={DSTOP}"], check=True)


PARTS: dict[str, Callable[[Options], None]] = {
    "steps": steps,
    "whole-runs": whole_runs,
    "fine-tune": lambda it: fine_tune.measure(it.device, max(it.rounds // 8, 2)),
    "hooks": hook_costs,
    "generate": generate,
    "python-agent": python_agent,
    "python-memory": python_memory,
    "screen": lambda _: scale.screen(),
    "hosts": lambda _: hosts.main(DSTOP),
    "large-screen": lambda _: scale.large_screen(),
    "long-run": lambda _: scale.long_run(),
    "large-corpus": lambda _: scale.large_corpus(),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"all by default: {', '.join(PARTS)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--workload", choices=WORKLOADS, help="both by default")
    parser.add_argument("--rounds", type=int, default=32)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"{unknown.pop()} is no part: choose from {', '.join(PARTS)}")
    workloads = {name: it for name, it in WORKLOADS.items() if arguments.workload in (None, name)}
    parts = arguments.parts or list(PARTS)
    if arguments.device == "cuda":
        workloads, parts = (
            {"GPT-2 124M": GPT2_124M},
            arguments.parts or ["steps", "fine-tune", "hooks"],
        )
    with paused_run(scale.SPECK, device=arguments.device) as run:
        print(f"{run.snapshot()['hardware']['devices'][0]}, {len(os.sched_getaffinity(0))} cores")
    for part in parts:
        PARTS[part](Options(arguments.device, max(arguments.rounds, 2), workloads))


if __name__ == "__main__":
    main()
