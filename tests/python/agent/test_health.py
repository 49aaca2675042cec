"""The health layer, which must work where torch and the rest of the agent do not."""

import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import dstop_agent.health
from dstop_agent.health import frames, spinning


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


@pytest.mark.parametrize(
    ("script", "spins"),
    [
        ("while not look(): pass", True),
        ("def ready():\n  seen = look()\n  return seen\nwhile not ready(): pass", True),
        ("def work():\n  kept[0] = look()\n  return kept[0]\nwhile not work(): pass", False),
        ("def ready(): return look()\nwhile not kept[0]: kept[0] = ready()", False),
        ("def ready(): return look()\nfor _ in range(2): ready()", False),
    ],
)
def test_a_loop_spins_if_neither_it_nor_what_it_calls_keeps_anything(script, spins):
    answers = []

    def look():
        answers.append(spinning.is_busy_wait(frames.above(sys._getframe(1))))
        return len(answers) > 1

    exec(script, {"look": look, "kept": [False]})
    assert answers[1] == spins
