"""The health layer, which must work where torch and the rest of the agent do not."""

import pkgutil
import subprocess
import sys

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
