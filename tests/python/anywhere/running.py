"""Jobs that run by themselves, and runs that watch them, for tests to act on from outside."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

from support import DSTOP, NAME, PATIENCE_S, Snapshot, wait_for

#: 16 samples through 8 → 32 → 1.
FORWARD_FLOPS = 2 * 16 * (8 * 32 + 32)
PRELUDE = """
import itertools, os, sys, threading, time
import torch
from torch import distributed as dist, nn
torch.manual_seed(0)
RANK = int(os.environ.get("RANK", 0))
net = model = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.1), nn.Linear(32, 1))
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(net)
    torch.manual_seed(RANK)
optimizer = torch.optim.AdamW(net.parameters())
losses = open(f"losses-{RANK}.txt", "w", buffering=1)

def step(pause=0.01):
    loss = model(torch.randn(16, 8)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(loss.item(), file=losses)
    time.sleep(pause)

def asked(file):
    return os.path.exists(file)
"""
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
ENDLESS = "while not asked('end'):\n    step()"


def script(body):
    Path("job.py").write_text(PRELUDE + textwrap.dedent(body) + "\n")
    return [sys.executable, "job.py"]


def line_of(mark):
    lines = Path("job.py").read_text().splitlines()
    return f"job.py:{next(n for n, it in enumerate(lines, 1) if it.endswith(mark))}"


def losses(rank=0):
    file = Path(f"losses-{rank}.txt")
    return [float(it) for it in file.read_text().split("\n")[:-1]] if file.exists() else []


def more_steps(count=5):
    goal = len(losses()) + count
    wait_for(lambda: len(losses()) >= goal)


@contextlib.contextmanager
def started(*command, log="job.log", **options):
    """Kills the command's process group at the end, and shows its output."""
    options["start_new_session"] = True
    with open(log, "w") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen([*map(str, command)], **streams, **options)
    try:
        yield process
    finally:
        # torchrun's ranks have sessions of their own, and only it can end them.
        for number, patience in (signal.SIGTERM, 40), (signal.SIGKILL, PATIENCE_S):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(patience)
        print(f"{log}:", Path(log).read_text())


def join(pid, *flags):
    return started(DSTOP, "run", "--name", NAME, "--pid", pid, *flags, log="dstop.log")


def snapshot_when(condition, name=NAME):
    def look():
        done = subprocess.run([DSTOP, "ctl", name, "snapshot", "now.json"], capture_output=True)
        now = None if done.returncode else Snapshot.read("now.json")
        return now and condition(now) and now

    return wait_for(look)


def findings(now):
    """The jobs here sleep between steps, of which dstop may rightly speak."""
    return [it for it in now["findings"] if it["kind"] not in ("outside_model", "slow_steps")]


def has_figures(now):
    return len(now["steps"]) > 5 and now["modules"] and now.flops()
