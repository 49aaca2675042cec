"""Drives a dstop run through its command line."""

from __future__ import annotations

import json
import random
import statistics
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workloads import Workload

DSTOP = str(Path(__file__).parents[1] / "target/release/dstop")
#: The first step after a command records operation details, and finds the caches cold.
SETTLING_STEPS = 1


def write_config(folder: Path, workload: Workload, device: str = "cpu") -> None:
    (folder / "corpus.txt").write_bytes(bytes(random.choices(range(32, 127), k=1 << 20)))
    (folder / "train.toml").write_text(f"""
        [model]
        init = "random"
        [model.config]
        model_type = "gpt2"
        vocab_size = {workload.vocabulary}
        n_positions = {workload.tokens}
        n_embd = {workload.width}
        n_layer = {workload.layers}
        n_head = {workload.heads}
        tie_word_embeddings = {str(workload.tied).lower()}
        attn_pdrop = 0.0
        embd_pdrop = 0.0
        resid_pdrop = 0.0
        [data]
        path = "corpus.txt"
        tokenizer = "bytes"
        seq_len = {workload.tokens}
        [train]
        steps = 100_000_000
        global_batch = {workload.global_batch}
        micro_batch = {workload.global_batch}
        clip = 0
        threads = 1
        save = false
        device = "{device}"
        precision = "{"bf16" if device == "cuda" else "fp32"}"
    """)


@dataclass
class Run:
    folder: Path
    name: str
    process: subprocess.Popen[bytes]

    def ctl(self, *verb: str) -> str:
        command = [DSTOP, "ctl", self.name, *verb]
        return subprocess.run(
            command, cwd=self.folder, check=True, capture_output=True, text=True
        ).stdout

    def snapshot(self) -> dict[str, Any]:
        self.ctl("snapshot", "now.json")
        snapshot: dict[str, Any] = json.loads((self.folder / "now.json").read_text())
        return snapshot

    def turn(self, seconds: float) -> float:
        """Trains and returns the mean step time; a median would miss the reported steps."""
        settled = self.snapshot()["step"] + SETTLING_STEPS
        times: list[int] = []
        while not times:
            self.ctl("resume")
            time.sleep(seconds)
            self.ctl("pause")
            times = [step["time_ns"] for step in self.snapshot()["steps"] if step["step"] > settled]
        return statistics.mean(times) / 1e9


def whole_run(workload: Workload, steps: int, *settings: str) -> tuple[float, list[float]]:
    """Returns the seconds that the command took, and those that it reports for each step."""
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), workload)
        flags = [f"--steps={steps}", "--snapshot=end.json", *(f"--set={it}" for it in settings)]
        began = time.perf_counter()
        subprocess.run([DSTOP, "train.toml", *flags], cwd=folder, check=True, capture_output=True)
        wall = time.perf_counter() - began
        snapshot = json.loads(Path(folder, "end.json").read_text())
    return wall, [step["time_ns"] / 1e9 for step in snapshot["steps"]]


@contextmanager
def paused_run(workload: Workload, *settings: str, device: str = "cpu") -> Iterator[Run]:
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), workload, device)
        with paused(Path(folder), ["train.toml"], [f"--set={it}" for it in settings]) as run:
            yield run


@contextmanager
def paused(folder: Path, subcommand: list[str], arguments: list[str]) -> Iterator[Run]:
    name, log = f"bench-{uuid.uuid4().hex[:8]}", folder / "log.txt"
    command = [DSTOP, *subcommand, "--name", name, *arguments]
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=folder, stdout=output, stderr=output) as process,
    ):
        try:
            while subprocess.run([DSTOP, "ctl", name, "pause"], capture_output=True).returncode:
                if process.poll() is not None:
                    raise SystemExit(log.read_text())
                time.sleep(0.1)
            yield Run(folder, name, process)
        finally:
            process.terminate()
