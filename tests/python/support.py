"""Drives the binary that `DSTOP` names, as a user would."""

import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn

from protocol import Messages

DSTOP = os.path.abspath(os.environ.get("DSTOP", "target/debug/dstop"))
JOBS = Path(__file__).with_name("jobs")
PATIENCE_S = 600
NAME = "job"
WATCH = [DSTOP, "run", "--headless", "--name", NAME, "--snapshot", "end.json", "--"]


class Snapshot(dict):
    @classmethod
    def read(cls, file="end.json"):
        return cls(json.loads(Path(file).read_text()))

    @property
    def rows(self):
        return {row["path"]: row for row in self["modules"]}

    @property
    def losses(self):
        return [step["loss"] for step in self["steps"]]

    def flops(self, path=""):
        flops = self.rows[path]["flops"]
        return flops and (flops["forward"], flops["backward"])

    def hooks(self, owner):
        return [hook for hook in self["hooks"] if hook["owner"] == owner]

    def findings(self, kind):
        return [finding for finding in self["findings"] if finding["kind"] == kind]


def dstop(*arguments, code=0):
    done = subprocess.run(
        [DSTOP, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done


def watch(*command, code=0):
    """Runs a job to its end; returns its last snapshot and what was printed."""
    done = dstop(*WATCH[1:], *command, code=code)
    assert "the agent" not in done.stderr, done.stderr
    return Snapshot.read(), done


def wait_for(condition, meanwhile=lambda: None):
    deadline = time.monotonic() + PATIENCE_S / 2
    while not (value := condition()):
        assert time.monotonic() < deadline
        meanwhile()
        time.sleep(0.01)
    return value


class Run:
    """A real supervisor, whose job only tells where agents connect and then waits."""

    def __init__(self, supervisor):
        self.supervisor = supervisor
        self.socket = supervisor.stdout.readline().strip()
        self.messages = Messages()

    @classmethod
    @contextlib.contextmanager
    def waiting_for_an_agent(cls):
        job = ["sh", "-c", 'echo "$DSTOP_AGENT_SOCKET"; read line; echo over']
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([*WATCH, *job], **pipes) as supervisor:
            try:
                yield cls(supervisor)
            finally:
                supervisor.kill()

    def start_agent(self):
        import dstop_agent

        self.messages.listen()
        dstop_agent.arm(self.socket)

    def order(self, step, *verb, code=0):
        """Keeps training until the command has been answered."""
        ctl = [DSTOP, "ctl", NAME, *verb]
        with subprocess.Popen(ctl, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            try:
                wait_for(lambda: process.poll() is not None, step)
            finally:
                process.kill()
            said = process.stdout.read().decode()
        assert process.returncode == code, said
        return said

    def snapshot(self):
        dstop("ctl", NAME, "snapshot", "now.json")
        return Snapshot.read("now.json")

    def until(self, step, condition):
        return wait_for(lambda: condition(now := self.snapshot()) and now, step)

    def finish(self, agent_off=False):
        """Ends the job as the interpreter would, and returns the last snapshot."""
        atexit._run_exitfuncs()
        print(file=self.supervisor.stdin, flush=True)
        wait_for(Path("end.json").exists)
        self.messages.check()
        snapshot = Snapshot.read()
        assert not [line for line in snapshot["log"] if "cannot be understood" in line["text"]]
        assert bool(snapshot.findings("agent_off")) == agent_off, snapshot["findings"]
        return snapshot

    def kill_supervisor(self):
        os.kill(self.supervisor.pid, signal.SIGKILL)


def trainer(model, *inputs, loss=lambda output: output.square().mean()):
    """A function that takes one step, and returns its loss."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step():
        optimizer.zero_grad()
        value = loss(model(*inputs))
        value.backward()
        optimizer.step()
        return value.item()

    return step


class Calls(nn.Module):
    """A module whose forward is a function of itself and its inputs."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if torch.is_tensor(part) else part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def linear(inputs=8, outputs=8):
    return nn.Linear(inputs, outputs, bias=False)


def python(script, *arguments):
    return [sys.executable, JOBS / script, *arguments]
