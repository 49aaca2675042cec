"""Runs a test's script as a Python job under `dstop run`, and checks its snapshot."""

import atexit
import sys
import tempfile
import textwrap

from support import DSTOP, NULL, GpuTest, modules

#: The least that a `Slow` module takes on a real GPU, and what each kernel then takes on the null.
SLOW_NS = 5_000_000

PRELUDE = """
import ctypes, json, os, subprocess, time
import torch
from torch import nn
from torch.nn import functional

def linear(inputs=16, outputs=16):
    return nn.Linear(inputs, outputs, bias=False)

class Slow(nn.Module):
    def forward(self, x):
        if x.is_cuda:
            torch.cuda._sleep(20_000_000)
        return x

def trainer(model, x=None, optimizer=None):
    x = torch.ones(8, 16, device="cuda") if x is None else x
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=1e-3)
    def step():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()
    return step

def ctl(step, *words):
    order = subprocess.Popen([os.environ["DSTOP"], "ctl", "job", *words])
    while order.poll() is None:
        step()
        time.sleep(0.02)
    assert order.returncode == 0

def count(name):
    return ctypes.CDLL(None).null_gpu_count(name.encode())

def tell(value):
    with open("told.json", "w") as file:
        json.dump(value, file)

torch.manual_seed(0)
model = nn.Sequential(linear(), nn.Tanh(), linear())
"""
#: The FLOPs of one product of `linear()` with a batch of 8.
PRODUCT = 2 * 8 * 16 * 16
BYTECODE = tempfile.TemporaryDirectory()
atexit.register(BYTECODE.cleanup)


def passes(forward, backward, recompute=0):
    return {"forward": forward, "backward": backward, "recompute": recompute}


class PythonJobTest(GpuTest):
    def setUp(self):
        super().setUp()
        # A torch that was installed without bytecode would be compiled anew by every job.
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)
        self.env.setdefault("PYTHONPYCACHEPREFIX", BYTECODE.name)

    def watch(self, script, launcher=()):
        """Runs the script after the prelude, and returns the last snapshot."""
        (self.folder / "job.py").write_text(PRELUDE + textwrap.dedent(script))
        self.env["DSTOP"] = DSTOP
        run = ["run", "--headless", "--name", "job", "--snapshot", "end.json", "--"]
        said = self.dstop(*run, sys.executable, *launcher, "job.py")
        self.assertNotIn("the agent", said)
        return self.read_json("end.json")

    def told(self):
        return self.read_json("told.json")

    def slow_down_the_null_gpu(self):
        self.env["NULL_GPU_KERNEL_US"] = str(SLOW_NS // 1000)

    def assert_flops(self, snapshot, expected):
        rows = modules(snapshot)
        self.assertEqual({path: rows[path]["flops"] for path in expected}, expected)

    def assert_losses_are_the_jobs(self, snapshot):
        """The job has told its last losses. On the null GPU they can only be present."""
        expected = self.told()
        shown = [step["loss"] for step in snapshot["steps"]][-len(expected) :]
        self.assertEqual(len(shown), len(expected))
        self.assertNotIn(None, shown)
        if not NULL:
            self.assertEqual(shown, expected)
