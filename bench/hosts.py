"""Measures what 1,024 ranks on 16 hosts cost the first host, and how soon it names a stall.

Each host is a real `dstop run` on loopback, whose job plays 64 ranks with their heartbeats.
"""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ranks import Rank

HOSTS, RANKS_OF_A_HOST, STUCK_RANK = 16, 64, 777
SECONDS_SETTLING, SECONDS_WATCHED = 10, 30
#: About as deep as a stack in a `transformers` model.
LIBRARY = [
    {"file": f"/env/lib/python3.12/site-packages/torch/nn/m{n}.py", "line": n, "function": "call"}
    for n in range(40)
]


class Process(Rank):
    """A rank with the link on which a real one tells where it is."""

    def __init__(self, rank: int) -> None:
        self.link = socket.socket(socket.AF_UNIX)
        self.link.connect(os.environ["DSTOP_AGENT_SOCKET"] + "h")
        self.rank = rank
        # No real process has such an id.
        self.tell(started={"pid": 5_000_000 + rank, "parent": 1, "rank": rank})

    def connect(self) -> None:
        super().__init__(self.rank, HOSTS * RANKS_OF_A_HOST, "python", 5_000_000 + self.rank)

    def tell(self, **message: Any) -> None:
        self.link.sendall(json.dumps(message).encode() + b"\n")

    def beat(self, step: int, is_stalled: bool) -> None:
        stack = [*LIBRARY, {"file": "train.py", "line": 7, "function": "forward"}]
        where: dict[str, Any] = {"phase": "forward", "module": "h1", "stack": stack}
        if is_stalled and self.rank != STUCK_RANK:
            where["collective"] = {"operation": "all_reduce", "group": "default", "sequence": step}
            where["collective"]["stack"] = []
        self.tell(heartbeat={"progress": step, "step": step, **where})


def play(host: int) -> None:
    first = host * RANKS_OF_A_HOST
    ranks = [Process(rank) for rank in range(first, first + RANKS_OF_A_HOST)]
    if host == 0:
        ranks[0].tell(store={"host": "127.0.0.1", "port": 1, "world": HOSTS * RANKS_OF_A_HOST})
        Path("invitation").symlink_to(Path(os.environ["DSTOP_AGENT_SOCKET"]).parent / "invitation")
    while not Path("invitation").exists():
        time.sleep(0.1)
    ranks[0].tell(invitation=Path("invitation").read_text())
    for rank in ranks:
        rank.connect()
    began, step = int(Path("began").read_text()), 0
    while True:
        time.sleep(1 - time.time() % 1)
        is_stalled = Path("stall").exists()
        step = step if is_stalled else int(time.time()) - began
        for rank in ranks:
            rank.beat(step, is_stalled)
            if not is_stalled:
                rank.report(step)


def main(dstop: str) -> None:
    from scale import cpu_seconds, status_mib
    from turns import heading, row

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        Path(folder, "began").write_text(str(int(time.time())))
        log, runs = Path(folder, "log"), []
        for host in range(HOSTS):
            command = [dstop, "run", "--", sys.executable, __file__, str(host)]
            output = stack.enter_context(log.open("w")) if host == 0 else subprocess.DEVNULL
            runs.append(stack.enter_context(subprocess.Popen(command, cwd=folder, stderr=output)))
            stack.callback(runs[-1].terminate)

        def share_of_a_core() -> str:
            before = cpu_seconds(runs[0].pid)
            time.sleep(SECONDS_WATCHED)
            return f"{(cpu_seconds(runs[0].pid) - before) / SECONDS_WATCHED:.0%}"

        time.sleep(SECONDS_SETTLING)
        training = share_of_a_core()
        Path(folder, "stall").touch()
        stalled_at = time.monotonic()
        while f"(stall): Rank {STUCK_RANK} " not in log.read_text():
            if time.monotonic() > stalled_at + 120:
                raise SystemExit(log.read_text())
            time.sleep(0.1)
        named = f"{time.monotonic() - stalled_at:.1f} s"
        stalled, peak = share_of_a_core(), f"{status_mib(runs[0].pid, 'VmHWM'):.0f} MiB"
        heading("Ranks", "First host, training", "In a stall", "Peak memory", "Stall named after")
        row(f"{HOSTS * RANKS_OF_A_HOST:,}", training, stalled, peak, named)


if __name__ == "__main__":
    play(int(sys.argv[1]))
