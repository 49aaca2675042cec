"""Measures the costs that must not grow with the size of a model, a run or a corpus."""

from __future__ import annotations

import fcntl
import json
import os
import pty
import random
import struct
import subprocess
import sys
import tempfile
import termios
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from driver import DSTOP, Run, paused, paused_run, write_config
from turns import heading, row
from workloads import WORKLOADS, Workload

MIB = 1 << 20
SECONDS_SETTLING = 5
SECONDS_WATCHED = 30
#: Output that comes this soon after the start of a frame is a part of that frame.
LONGEST_FRAME_S = 0.1
#: A model so small that 200,000 steps take minutes.
SPECK = Workload(layers=1, heads=1, width=8, tokens=8, global_batch=1)
#: A model of over 10,000 modules, at 13 a block.
TOWER = Workload(layers=770, heads=1, width=8, tokens=8, global_batch=1)
ALL_HOOKS = 'profile.hooks=["flops:**", "time:**", "memory:**", "numerics:**"]'
PEAK_OF_CHILDREN = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def status_mib(pid: int, field: str) -> float:
    text = Path(f"/proc/{pid}/status").read_text()
    return int(text.split(f"{field}:")[1].split()[0]) / 1024


def cpu_seconds(pid: int) -> float:
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


@contextmanager
def screen_of(run: Run) -> Iterator[tuple[int, list[float]]]:
    """Attaches on a terminal of 160×48. Gives the screen's process id, and when it has drawn."""
    near, far = pty.openpty()
    fcntl.ioctl(far, termios.TIOCSWINSZ, struct.pack("HHHH", 48, 160, 0, 0))

    frames = [0.0]

    def drain() -> None:
        with suppress(OSError):
            while os.read(near, MIB):
                if time.monotonic() > frames[-1] + LONGEST_FRAME_S:
                    frames.append(time.monotonic())
        os.close(near)

    environment = os.environ | {"TERM": "xterm-256color"}
    with subprocess.Popen(
        [DSTOP, "attach", run.name],
        stdin=far,
        stdout=far,
        stderr=far,
        env=environment,
        start_new_session=True,
    ) as screen:
        os.close(far)
        threading.Thread(target=drain, daemon=True).start()
        try:
            yield screen.pid, frames
        finally:
            screen.kill()


@contextmanager
def played_run(ranks: int) -> Iterator[Run]:
    """A paused run whose ranks are played by one process, since real ones would not fit."""
    job = [sys.executable, str(Path(__file__).with_name("ranks.py")), str(ranks)]
    with (
        tempfile.TemporaryDirectory() as folder,
        paused(Path(folder), ["run"], ["--", *job]) as run,
    ):
        yield run


def screen() -> None:
    heading("Run", "Refreshes/s", "Screen", "Supervisor")
    for start in [*map(paused_run, [WORKLOADS["tiny"], SPECK, TOWER]), played_run(512)]:
        with start as run, screen_of(run) as (viewer, frames):
            for verb in ("resume", "pause"):
                run.ctl(verb)
                step = run.snapshot()["step"]
                time.sleep(SECONDS_SETTLING)
                pids = [viewer, run.process.pid]
                drawn, before = len(frames), [*map(cpu_seconds, pids)]
                time.sleep(SECONDS_WATCHED)
                used = [cpu_seconds(pid) - then for pid, then in zip(pids, before)]
                refreshes = (len(frames) - drawn) / SECONDS_WATCHED
                snapshot = run.snapshot()
                rate = (snapshot["step"] - step) / (SECONDS_SETTLING + SECONDS_WATCHED)
                size = f"{len(snapshot['modules']):,} modules, {len(snapshot['ranks'])} ranks"
                shares = [f"{seconds / SECONDS_WATCHED:.2%}" for seconds in used]
                row(f"{size}, {rate:.1f} steps/s", f"{refreshes:.2f}", *shares)


def large_screen() -> None:
    print(flush=True)
    test = ["cargo", "test", "--quiet", "--release", "--lib", "screen_benchmark"]
    subprocess.run([*test, "--", "--ignored", "--nocapture"], check=True)


def long_run() -> None:
    heading("Step", "Rank MiB", "Supervisor MiB", "Screen MiB", "Snapshot MiB", "Recording MiB")
    with paused_run(SPECK, ALL_HOOKS) as run, screen_of(run) as (viewer, _):
        run.ctl("resume")
        for goal in range(25_000, 200_001, 25_000):
            while (snapshot := run.snapshot())["step"] < goal:
                time.sleep(1)
            pids = [snapshot["ranks"][0]["pid"], run.process.pid, viewer]
            files = [
                run.folder / "now.json",
                run.folder / "dstop-runs" / run.name / "recording.jsonl",
            ]
            sizes = [status_mib(pid, "VmRSS") for pid in pids]
            sizes += [file.stat().st_size / MIB for file in files]
            row(f"{snapshot['step']:,}", *(f"{size:.2f}" for size in sizes))


def large_corpus() -> None:
    """Times a start on a large shuffled corpus, with GPT-2's tokenizer and an empty cache."""
    letters = "etaoinshrdlu"
    words = ["".join(random.choices(letters, k=random.randint(2, 8))) for _ in range(5000)]
    texts = [" ".join(random.choices(words, k=200)) for _ in range(1000)]
    corpora = {
        "1 GB of text": ("corpus.txt", texts),
        "1 GB of JSON Lines": ("corpus.jsonl", [json.dumps({"text": text}) for text in texts]),
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_config(folder, Workload(layers=1, heads=1, width=8, tokens=64, vocabulary=50257))
        settings = [
            "model.source=distilbert/distilgpt2",
            "data.tokenizer=model",
            "data.shuffle=true",
        ]
        command = [DSTOP, "train.toml", "--steps=1", *(f"--set={it}" for it in settings)]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        home = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
        environment = os.environ | {"HF_HOME": home, "XDG_CACHE_HOME": str(folder / "cache")}
        heading("Corpus", "Start to the end of step 1", "Largest process")
        for title, (file, lines) in corpora.items():
            block = "".join(line + "\n" for line in lines).encode()
            with (folder / file).open("wb") as corpus:
                corpus.writelines([block] * (10**9 // len(block) + 1))
            began = time.perf_counter()
            # A direct child would inherit this process's peak memory, which includes torch.
            measured = [sys.executable, "-c", PEAK_OF_CHILDREN, *command, f"--set=data.path={file}"]
            kib = int(subprocess.check_output(measured, cwd=folder, env=environment))
            row(title, f"{time.perf_counter() - began:.1f} s", f"{kib / 1024:.0f} MiB")
            (folder / file).unlink()
