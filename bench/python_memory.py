"""Measures the memory that the Python agent adds to a job, and whether that grows.

python bench/python_memory.py [--dstop target/release/dstop]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile

from turns import heading, row

STEPS = [1_000, 25_000, 50_000, 100_000]
#: A model so small that these steps take minutes. It prints its resident MiB at each mark.
JOB = f"""
import json, torch
torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
optimizer, sizes = torch.optim.SGD(model.parameters(), lr=1e-3), []
for step in range(1, {STEPS[-1]} + 1):
    optimizer.zero_grad()
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
    if step in {STEPS}:
        sizes.append(int(open("/proc/self/status").read().split("VmRSS:")[1].split()[0]) / 1024)
print(json.dumps(sizes))
"""


def sizes_mib(*before: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [*before, sys.executable, "-c", JOB]
        done = subprocess.run(command, cwd=folder, capture_output=True, check=True)
    return [float(size) for size in json.loads(done.stdout)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dstop", default="target/release/dstop", type=os.path.abspath)
    watched, alone = sizes_mib(parser.parse_args().dstop, "run", "--headless", "--"), sizes_mib()
    heading("Step", *(f"{step:,}" for step in STEPS))
    row("MiB added to a Python job", *(f"{a - b:.1f}" for a, b in zip(watched, alone)))


if __name__ == "__main__":
    main()
