"""Importing torch takes seconds, so a test that takes `run` is itself the job, in a fork."""

import atexit
import inspect
import os
import signal
import sys
import traceback
from pathlib import Path

os.environ.update(
    OMP_NUM_THREADS="1",
    CUDA_VISIBLE_DEVICES="",
    GLOO_SOCKET_IFNAME="lo",
    DS_ACCELERATOR="cpu",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
)

import pytest
import torch._dynamo  # Every optimizer imports it.

from support import PATIENCE_S, Run

sys.path.insert(0, str(Path(__file__).parents[2] / "assets/agent"))


@pytest.fixture(autouse=True)
def sandbox(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DSTOP_RUNTIME_DIR", str(tmp_path_factory.mktemp("run") / "r"))


@pytest.fixture
def run():
    with Run.waiting_for_an_agent() as run:
        yield run


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "run" not in pyfuncitem.funcargs:
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    failure = Path("failure.txt").absolute()
    child = os.fork()
    if child == 0:
        try:
            atexit._clear()
            signal.alarm(PATIENCE_S)
            torch.manual_seed(0)
            pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in names})
        except BaseException:
            failure.write_text(traceback.format_exc())
        finally:
            sys.stdout.flush()
            os._exit(0)
    _, status = os.waitpid(child, 0)
    if failure.exists():
        pytest.fail(failure.read_text(), pytrace=False)
    assert status == 0, f"the job ended with {os.waitstatus_to_exitcode(status)}"
    return True
