"""NVML's readings are those of the GPUs that the run can use."""

import sys

from support import DSTOP, GpuTest, only_null

#: Ends once the run has a reading.
JOB = """
import json, subprocess, sys, time
command = [sys.argv[1], "ctl", "job", "snapshot", "/dev/stdout"]
for _ in range(1000):
    if json.loads(subprocess.check_output(command))["hardware"]["gpus"]:
        break
    time.sleep(0.1)
"""


class Readings(GpuTest):
    def gpus_read(self, visible):
        self.env["CUDA_VISIBLE_DEVICES"] = visible
        self.dstop("run", "--name=job", "--snapshot=end.json", sys.executable, "-c", JOB, DSTOP)
        return [gpu["index"] for gpu in self.read_json("end.json")["hardware"]["gpus"][-1]]

    @only_null
    def test_the_readings_follow_cuda_visible_devices(self):
        self.env["NULL_GPU_COUNT"] = "3"
        self.assertEqual(self.gpus_read("2,0"), [2, 0])
        self.assertEqual(self.gpus_read("1"), [1])
