"""What the GPU tests share. The null GPU computes nothing, so only a real one checks values."""

import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

import torch

DSTOP = os.environ["DSTOP"]
NULL = bool(os.environ["DSTOP_NULL_GPU"])
GPUS = 2 if NULL else torch.cuda.device_count()

only_null = unittest.skipUnless(NULL, "needs the null GPU's counters or settings")
needs_two_gpus = unittest.skipUnless(GPUS >= 2, "needs two GPUs")


class GpuTest(unittest.TestCase):
    """Each test has a folder and a list of live runs of its own, and may change `self.env`."""

    maxDiff = None

    def setUp(self):
        # A socket's path must be short.
        folder = tempfile.TemporaryDirectory(dir="/tmp")
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.env = {**os.environ, "DSTOP_RUNTIME_DIR": str(self.folder / "live")}
        if NULL:
            (self.folder / "counters").mkdir()
            # Small results read back as positive numbers, so that no step looks non-finite.
            self.env.update(NULL_GPU_COUNT=str(GPUS), NULL_GPU_BYTE="63")
            self.env["NULL_GPU_OUT"] = str(self.folder / "counters")

    def dstop(self, *arguments, code=0):
        """Runs dstop to its end, checks its exit code, and returns all that it printed."""
        done = subprocess.run(
            [DSTOP, *map(str, arguments)],
            cwd=self.folder,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
        )
        self.assertEqual(done.returncode, code, done.stdout)
        return done.stdout

    def read_json(self, name):
        return json.loads((self.folder / name).read_text())

    def counters(self, snapshot):
        """The null GPU's counters for each rank of a run that has ended."""
        return [self.read_json(f"counters/{rank['pid']}.json") for rank in snapshot["ranks"]]


def modules(snapshot):
    return {row["path"]: row for row in snapshot["modules"]}
