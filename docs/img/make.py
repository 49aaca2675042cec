"""Draws the manual's pictures in tmux: from a fine-tune of distilgpt2, and from a job that hangs.

Usage: PYTHON docs/img/make.py target/release/dstop, with a Python that has torch.
"""

import argparse
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from ansi_svg import render

HERE = Path(__file__).resolve().parent
NAME = "tune"
COLUMNS = 132
PATIENCE_S = 1800
CONFIG = """\
[model]
source = "distilbert/distilgpt2"

[data]
path = "corpus.txt"
seq_len = 64

[train]
steps = 200
global_batch = 8
micro_batch = 1
save = false

[optimizer]
lr = 5e-5
schedule = "cosine"
warmup_steps = 10

[parallel]
pipeline = 2
data = 2
zero = 3
"""


class Terminal:
    """dstop in a tmux server of its own."""

    def __init__(self, dstop: Path, folder: Path) -> None:
        self.dstop, self.folder = dstop, folder
        # A private runtime folder keeps this run apart from the user's own.
        self.environment = {**os.environ, "DSTOP_RUNTIME_DIR": str(folder / "sockets")}
        self.environment.pop("NO_COLOR", None)

    def run(self, *command: object, check: bool = True) -> str:
        words = [str(word) for word in command]
        return subprocess.run(
            words,
            cwd=self.folder,
            env=self.environment,
            check=check,
            text=True,
            stdout=subprocess.PIPE,
        ).stdout

    def tmux(self, *arguments: object) -> str:
        return self.run("tmux", "-u", "-f", os.devnull, "-S", self.folder / "tmux", *arguments)

    def ctl(self, *arguments: object) -> str:
        return self.run(self.dstop, "ctl", NAME, *arguments)

    def press(self, *keys: str) -> None:
        for key in keys:
            self.tmux("send-keys", key)
            time.sleep(0.2)  # An Esc that arrives with the next key could read as a sequence.

    def wait(self, what: str, seen: Callable[[str], object]) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while not seen(screen := self.tmux("capture-pane", "-p")):
            if time.monotonic() > deadline or re.search("✗ failed|✓ finished|■ stopped", screen):
                raise SystemExit(f"gave up waiting for {what}:\n{screen}")
            time.sleep(0.5)

    def wait_for_step(self, step: int) -> None:
        self.wait(
            f"step {step}",
            lambda screen: any(int(n) >= step for n in re.findall(r"step (\d+)/", screen)),
        )

    def picture(self, name: str, rows: int, expected: str, columns: int = COLUMNS) -> None:
        self.tmux("resize-window", "-x", columns, "-y", rows)
        self.wait(f"`{expected}`", lambda screen: expected in screen)
        time.sleep(1)
        screen = self.tmux("capture-pane", "-epN")
        # The temporary folder is cut from each path, and padding keeps the columns in line.
        prefix = f"{self.folder}/"
        screen = re.sub(rf"{re.escape(prefix)}([^\s\x1b]*)", r"\1" + " " * len(prefix), screen)
        screen = re.sub(rf"\b{re.escape(socket.gethostname())}\b", "localhost", screen)
        (HERE / f"{name}.svg").write_text(render(screen, columns, rows), encoding="utf-8")
        print(f"drew {name}.svg", flush=True)


def tour(terminal: Terminal, steps: int) -> None:
    terminal.wait_for_step(steps)
    terminal.picture("modules", 43, "lm_head")
    for key, name, rows, expected in [
        ("2", "hooks", 24, "OWNER"),
        ("3", "timeline", 46, "bubble"),
        ("5", "metrics", 40, "Loss"),
        ("8", "config", 44, "Settings"),
    ]:
        terminal.press(key)
        terminal.picture(name, rows, expected)

    terminal.press("4", "m")
    terminal.picture("memory", 36, "one micro-batch")
    terminal.press("1", "/", "h.0.attn", "Enter", "Escape", "N", "Enter")
    terminal.wait_for_step(steps + 16)
    terminal.picture("detail", 42, "LARGEST")
    terminal.press("1", "i", "A profiler is", "Enter")
    terminal.picture("generate", 28, "done generate")
    terminal.press("Escape", "c")
    terminal.wait("a checkpoint", lambda screen: "✓ done" in screen)

    # A healthy run has no findings, so hold one rank up.
    terminal.ctl("snapshot", "now.json")
    rank = json.loads((terminal.folder / "now.json").read_text())["ranks"][-1]["pid"]
    os.kill(rank, signal.SIGSTOP)
    try:
        terminal.press("6")
        terminal.picture("findings", 12, "✗ stall")
    finally:
        os.kill(rank, signal.SIGCONT)
    terminal.press("7")
    terminal.picture("log", 12, "Output")


def tour_of_a_hang(terminal: Terminal) -> None:
    terminal.wait("the stall", lambda screen: "! stalled" in screen)
    terminal.press("6")
    terminal.picture("stall", 24, "✗ stall", columns=100)
    terminal.press("9")
    terminal.picture("stacks", 28, "still for", columns=100)


def draw(dstop: Path, command: list[object], pictures: Callable[[Terminal], None]) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        (folder / "train.toml").write_text(CONFIG)
        shutil.copy(HERE.parents[1] / "assets/demo.txt", folder / "corpus.txt")
        shutil.copy(HERE / "hang.py", folder / "train.py")
        terminal = Terminal(dstop.resolve(), folder)
        terminal.tmux("new-session", "-d", "-x", COLUMNS, "-y", 42, terminal.dstop, *command)
        try:
            terminal.tmux("set-option", "status", "off")
            pictures(terminal)
        finally:
            terminal.run(terminal.dstop, "ctl", NAME, "stop", check=False)
            terminal.tmux("kill-server")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dstop", type=Path, help="the binary")
    parser.add_argument("--steps", type=int, default=60, help="steps before the first picture")
    parser.add_argument("--only", choices=["engine", "hang"], help="draw only this run's pictures")
    arguments = parser.parse_args()
    if arguments.only != "hang":
        draw(arguments.dstop, ["train.toml", "--name", NAME], lambda it: tour(it, arguments.steps))
    if arguments.only != "engine":
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=4", "--local-addr=127.0.0.1"]
        torchrun += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-endpoint=store"]
        os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
        job = [sys.executable, *torchrun, "train.py"]
        draw(arguments.dstop, ["run", "--name", NAME, "--", *job], tour_of_a_hang)


if __name__ == "__main__":
    main()
