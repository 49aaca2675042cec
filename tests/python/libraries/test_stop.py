"""torchrun answers every signal with 1, so only the agent can tell a failure from a good stop."""

import subprocess
from pathlib import Path

import pytest
from test_jobs import TORCHRUN

from support import DSTOP, NAME, dstop, wait_for

JOB = """
import signal, sys, torch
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


@pytest.mark.parametrize("on_stop, code", [("sys.exit()", 0), ("open('no/such/folder', 'w')", 1)])
def test_a_worker_that_fails_while_it_stops_fails_the_run(on_stop, code):
    Path("job.py").write_text(JOB.format(on_stop=on_stop))
    with subprocess.Popen([DSTOP, "run", "--name", NAME, "--", *TORCHRUN, "job.py"]) as run:
        wait_for(Path("training").exists)
        dstop("ctl", NAME, "stop")
    assert run.returncode == code
