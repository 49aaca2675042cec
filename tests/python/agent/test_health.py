"""The health layer, which must work where torch and the rest of the agent do not."""

import pkgutil
import subprocess
import sys
from pathlib import Path

import dstop_agent.health


def test_the_health_layer_needs_only_the_standard_library():
    names = [
        f"dstop_agent.health.{it.name}" for it in pkgutil.iter_modules(dstop_agent.health.__path__)
    ]
    assert names
    # `-S` hides every installed package.
    script = f"import sys; sys.path.insert(0, sys.argv[1]); import {', '.join(names)}"
    subprocess.run(
        [sys.executable, "-BS", "-c", script, dstop_agent.__path__[0] + "/.."], check=True
    )


def test_reading_the_flight_recorder_imports_nothing():
    """An import on the agent's thread can meet the job's own half done, and crash the job."""
    script = """
import sys, torch
from dstop_agent.integrations.flight_recorder import oldest_unfinished
store = torch.distributed.HashStore()
torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
torch.distributed.all_reduce(torch.ones(1))
before = set(sys.modules)
oldest_unfinished()
print(sorted(set(sys.modules) - before))
"""
    agent = Path(__file__).parents[3] / "assets/agent"
    done = subprocess.run([sys.executable, "-c", script], cwd=agent, capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr
