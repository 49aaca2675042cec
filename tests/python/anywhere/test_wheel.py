"""The wheel, installed in an environment of its own, outside the checkout."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from running import (
    FORWARD_FLOPS,
    TORCHRUN,
    findings,
    has_figures,
    losses,
    more_steps,
    script,
    snapshot_when,
    started,
)
from support import PATIENCE_S, Snapshot, dstop, wait_for


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The folder of commands. torch is added only after the install, which must not need it."""
    folder = tmp_path_factory.mktemp("wheel")
    if (wheel := os.environ.get("DSTOP_WHEEL")) is None:
        build = [sys.executable, "-m", "maturin", "build", "--profile=dev", "--auditwheel=skip"]
        # cargo's own binary has the engine, and other tests are running it.
        checkout = Path(__file__).parents[3]
        build += ["--out", folder, "--target-dir", checkout / "target/wheel"]
        subprocess.run(build, cwd=checkout, check=True)
        [wheel] = folder.glob("*.whl")
    venv.create(folder / "env")
    pip = [sys.executable, "-m", "pip", "--python", folder / "env/bin/python"]
    subprocess.run([*pip, "install", "--no-index", wheel], check=True)
    [packages] = folder.glob("env/lib/*/site-packages")
    (packages / "torch.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "env/bin"


def test_the_installed_command_watches_a_job(installed):
    script("for _ in range(3):\n    step()")
    command = [installed / "python", "job.py"]
    subprocess.run([installed / "dstop", "run", "--snapshot=end.json", *command], check=True)
    assert Snapshot.read().flops()[0] == FORWARD_FLOPS


def test_a_process_can_ask_to_be_watched_also_after_its_model_was_made_and_again(installed):
    script("""
        import dstop
        for _ in range(3):
            step()
        assert dstop.watch("job") == dstop.watch() == "job"
        while not asked("again"):
            step()
        dstop.watch("next")
        while not asked("end"):
            step()
        raise KeyError(7)
    """)
    with started(installed / "python", "job.py") as job:
        now = snapshot_when(has_figures)
        assert now.flops()[0] == FORWARD_FLOPS and now["steps"][0]["step"] == 4
        assert now.losses == pytest.approx(losses()[3 : now["step"]])
        dstop("ctl", "job", "stop")
        Path("again").touch()
        snapshot_when(has_figures, "next")
        Path("end").touch()
        assert job.wait(PATIENCE_S) == 1
    wait_for((last := Path("dstop-runs/next/snapshot.json")).exists)
    assert "KeyError" in Snapshot.read(last).findings("crash")[0]["message"]


def test_ranks_that_ask_to_be_watched_become_one_run_which_they_all_leave(installed):
    script("import dstop\ndstop.watch('job')\nwhile True:\n    step()")
    with started(installed / "python", *TORCHRUN[1:], "job.py"):
        now = snapshot_when(lambda it: has_figures(it) and it["steps"][-1]["samples"] == 32)
        assert len(now["ranks"]) == 2 and not findings(now)
        dstop("ctl", "job", "stop")
        wait_for(Path("dstop-runs/job-task1/snapshot.json").exists)
        more_steps()


def test_a_mistake_in_the_flags_or_an_old_error_at_a_prompt_ends_nothing(installed):
    script("""
        import dstop
        assert dstop.watch("job", "--fail-on=stal") is None
        dstop.watch("job")
        sys.ps1, sys.last_value = ">>> ", KeyError(7)
        step()
    """)
    with started(installed / "python", "job.py") as job:
        assert job.wait(PATIENCE_S) == 0
    wait_for((last := Path("dstop-runs/job/snapshot.json")).exists)
    assert not Snapshot.read(last).findings("crash") and "stal" in Path("job.log").read_text()
