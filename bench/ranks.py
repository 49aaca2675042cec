"""Plays the ranks of a large pipelined job, under `dstop run`. They can pause and resume."""

from __future__ import annotations

import json
import os
import random
import socket
import sys
import time
from contextlib import suppress
from typing import Any

STAGES = 4
MODULES_OF_A_STAGE = 15
MICRO_BATCHES = 8
#: A step takes one second, and a real rank sends this many heartbeats in that time.
HEARTBEATS = 5
KINDS = ["flops", "time"]
PATHS = ["", *(f"h{index}" for index in range(STAGES * MODULES_OF_A_STAGE))]


class Rank:
    def __init__(self, rank: int, world: int, source: str = "engine", pid: int = 0) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(os.environ["DSTOP_AGENT_SOCKET"])
        stage = rank % STAGES
        self.modules = [0, *range(1 + stage, len(PATHS), STAGES)]
        identity = {"version": 1, "source": source, "rank": rank, "world": world, "pid": pid}
        place = {"stage": stage, "replica": rank // STAGES, "host": "node"}
        offers = {"kinds": [], "verbs": ["pause", "resume"], "versions": {}}
        self.send(hello=identity | place | offers | {"clock_ns": time.time_ns()})
        stages = [list(range(STAGES)), *([index % STAGES] for index in range(len(PATHS) - 1))]
        self.send(modules=[{"path": path, "stages": it} for path, it in zip(PATHS, stages)])
        hooks = [(kind, PATHS[module]) for module in self.modules for kind in KINDS]
        self.send(hooks=[{"kind": kind, "module": path, "owner": "user"} for kind, path in hooks])
        self.training = False

    def send(self, **event: Any) -> None:
        self.socket.sendall(json.dumps(event, separators=(",", ":")).encode() + b"\n")

    def obey(self) -> None:
        with suppress(BlockingIOError):
            for order in map(json.loads, self.socket.recv(4096, socket.MSG_DONTWAIT).splitlines()):
                self.training = order["command"]["verb"] == "resume"
                self.send(status={"state": "training" if self.training else "paused"})
                self.send(reply={"id": order["id"], "outcome": {"Ok": {"text": ""}}})

    def report(self, step: int) -> None:
        spans, now = [], 0
        phases: dict[str, int] = {}
        for batch in range(MICRO_BATCHES):
            for phase in ("idle", "forward", "idle", "backward"):
                took = random.randint(30_000_000, 32_000_000)
                spans.append(
                    {"phase": phase, "micro_batch": batch, "start_ns": now, "time_ns": took}
                )
                now, phases[phase] = now + took, phases.get(phase, 0) + took
        flops = {"forward": 10**12, "backward": 2 * 10**12, "recompute": 0}
        modules = [
            {"module": index, "calls": MICRO_BATCHES, "flops": flops, "time_ns": passes()}
            for index in self.modules
        ]
        cost = {"calls": step * MICRO_BATCHES, "cost_ns": step * 9000, "step_cost_ns": 9000}
        times = {"step": step, "time_ns": now, "phases": phases}
        hooks = [cost] * len(KINDS) * len(modules)
        sample = {"start_ns": time.time_ns(), "spans": spans, "modules": modules, "hooks": hooks}
        self.send(report={"steps": [times | {"loss": 1 / step}], "sample": times | sample})


def passes() -> dict[str, int]:
    forward = random.randint(15_000_000, 16_000_000)
    return {"forward": forward, "backward": 2 * forward, "recompute": 0}


def main(world: int) -> None:
    ranks = [Rank(rank, world) for rank in range(world)]
    step, due = 1, time.monotonic()
    while True:
        for _ in range(HEARTBEATS):
            due += 1 / HEARTBEATS
            time.sleep(max(0, due - time.monotonic()))
            for rank in ranks:
                rank.obey()
                rank.send(activity={"step": step, "module": "h1", "waiting": None})
        if all(rank.training for rank in ranks):
            for rank in ranks:
                rank.report(step)
            step += 1


if __name__ == "__main__":
    main(int(sys.argv[1]))
