"""Launchers and shells hide how their workers end, yet a failure after `stop` must come through."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from test_jobs import TORCHRUN

from support import DSTOP, NAME, dstop, wait_for

JOB = """
import os, signal, sys, time, torch
from pathlib import Path

signal.signal(signal.SIGTERM, lambda *_: {on_stop})
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters())
for step in range(10**9):
    model(torch.ones(1, 2)).sum().backward()
    optimizer.step()
    if step == 3:
        Path("training").touch()
"""
LAUNCHERS = {
    "torchrun": [*TORCHRUN, "job.py"],
    "shell": ["sh", "-c", f"{shlex.quote(sys.executable)} job.py; echo over"],
}


@pytest.mark.parametrize(
    "launcher, on_stop, code",
    [
        ("torchrun", "sys.exit()", 0),
        ("torchrun", "open('no/such/folder', 'w')", 1),
        ("torchrun", "sys.exit(3)", 3),
        ("torchrun", "os.abort()", 134),
        ("shell", "sys.exit(143)", 0),
        ("shell", "(time.sleep(1), os._exit(4))", 4),
    ],
)
def test_a_worker_that_fails_while_it_stops_fails_the_run(launcher, on_stop, code):
    Path("job.py").write_text(JOB.format(on_stop=on_stop))
    with subprocess.Popen([DSTOP, "run", "--name", NAME, "--", *LAUNCHERS[launcher]]) as run:
        wait_for(Path("training").exists)
        dstop("ctl", NAME, "stop")
    assert run.returncode == code
