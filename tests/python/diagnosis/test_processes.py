"""Whole jobs that hang, die or disagree. They mostly wait, so several run at once."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

from faults import names_the_cause
from support import DSTOP, PATIENCE_S, Snapshot, wait_for

PRELUDE = """\
import ctypes, os, signal, sys, threading, time, torch
import torch.distributed as dist
from faults import *
model, step = Net(), 0
def train(model, steps=12, after=lambda: None, batches=None):
    global step
    optimizer = sgd(model)
    for step, batch in zip(range(1, steps + 1), batches or [None] * steps):
        train_step(model, optimizer, batch)
        after()
class Data(torch.utils.data.Dataset):
    def __init__(self, at_ten): self.at_ten = at_ten
    def __len__(self): return 99
    def __getitem__(self, index):
        if index == 10: self.at_ten()
        return torch.ones(8)
def loader(at_ten): return torch.utils.data.DataLoader(Data(at_ten), num_workers=1)
"""


class Case(NamedTuple):
    script: str
    kind: str | None = None
    rank: int = 0
    module: str | None = None
    says: str = ""
    ranks: int = 1
    hangs: bool = False


CASES = {
    "hang_in_a_module_of_one_rank": Case(
        """
        def act(x):
            while RANK == 1 and step == 9: pass  # cause
            return x
        model.blocks[1].act = Function(act)
        train(distributed(model))
        """,
        *("stall", 1, "blocks.1.act", "rank 0 waits in all_reduce"),
        ranks=2,
        hangs=True,
    ),
    "busy_wait_between_steps": Case(
        """
        def wait():
            end = time.monotonic() + 45  # Any computing would count as a stall after 60 s.
            while step == 9 and time.monotonic() < end: pass  # cause
        train(model, after=wait)
        """,
        "stall",
        hangs=True,
    ),
    "hang_holding_the_interpreters_lock": Case(
        """
        def act(x):
            if step == 9: ctypes.PyDLL(None).sleep(999)  # cause
            return x
        model.blocks[0].act = Function(act)
        train(model, after=lambda: time.sleep(step == 3 and 1.5))
        """,
        *("stall", 0, "blocks.0.act", "native code"),
        hangs=True,
    ),
    "hang_in_a_loaders_worker": Case(
        """
        def wait():
            threading.Event().wait()  # cause
        train(model, batches=loader(wait))
        """,
        *("stall", 0, None, "worker"),
        hangs=True,
    ),
    "hang_before_the_model_is_called": Case(
        "threading.Event().wait()  # cause", *("stall", 0, None, "before training"), hangs=True
    ),
    "barrier_on_one_rank": Case(
        """
        def after():
            if (RANK, step) == (1, 5): dist.barrier()  # cause
        train(distributed(model), after=after)
        """,
        *("collective_mismatch", 1, None, "rank 1 waits in barrier"),
        ranks=2,
        hangs=True,
    ),
    "rank_leaves_early": Case(
        "train(distributed(model), 12 - RANK)", *("collective_mismatch", 1, None, "left"), ranks=2
    ),
    "long_evaluation_and_save": Case(
        """
        class Slow:
            def __reduce__(self): return time.sleep(13) or (int, ())
        def after():
            if (RANK, step) == (0, 5):
                torch.save(Slow(), "saved")
                with torch.no_grad():
                    for _ in range(130): model.eval()(torch.ones(1, 8)), time.sleep(0.1)
                model.train()
        train(distributed(model), 60, after)
        dist.barrier()
        """,
        ranks=2,
    ),
    "error_in_backward_on_one_rank": Case(
        """
        class Picky(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x.clone())
            @staticmethod
            def backward(context, gradient):
                assert (RANK, step) != (1, 30), "too large"  # cause
                return gradient
        model.blocks[1].act = Function(Picky.apply)
        train(distributed(model), 40)
        """,
        *("crash", 1, "blocks.1.act", "AssertionError in step 30, in the backward pass"),
        ranks=2,
    ),
    "error_in_set_up": Case("open('no/such/file')  # cause", "crash", says="FileNotFoundError"),
    "error_in_a_loaders_worker": Case(
        """
        def fail():
            raise KeyError("label")  # cause
        train(model, batches=loader(fail))
        """,
        "crash",
        says="KeyError: 'label'",
    ),
    "error_that_is_caught_and_exits": Case(
        """
        try:
            train(model, 3), 1 / 0  # cause
        except Exception:
            sys.exit(1)
        """,
        "crash",
        says="ZeroDivisionError",
    ),
    "exit_that_is_caught": Case(
        """
        try:
            try: 1 / 0
            except Exception: sys.exit(2)
        except SystemExit:
            import pickle
            assert pickle.loads(pickle.dumps([sys.exit, os._exit])) == [sys.exit, os._exit]
            train(model, 3), time.sleep(1)
        """
    ),
    "segmentation_fault": Case(
        """
        train(model)
        os.kill(os.getpid(), signal.SIGSEGV)  # cause
        """,
        "crash",
        says="SIGSEGV",
    ),
    "rank_is_killed": Case(
        """
        train(distributed(model), after=lambda: (RANK, step) == (1, 5) and os.kill(os.getpid(), 9))
        """,
        *("crash", 1, None, "SIGKILL"),
        ranks=2,
    ),
    "fatal_allocation": Case(
        """
        def act(x):
            return torch.zeros(2**48)  # cause
        model.blocks[0].act = Function(act)
        train(model)
        """,
        *("out_of_memory", 0, "blocks.0.act", "1.00 PiB"),
    ),
    "slow_module_on_one_rank": Case(
        """
        def act(x):
            if RANK == 1: time.sleep(0.15)  # cause
            return x
        model.blocks[1].act = Function(act)
        train(distributed(model), 30)
        """,
        *("straggler", 1, "blocks.1.act"),
        ranks=2,
    ),
    "wrapper_is_bypassed": Case(
        "torch.manual_seed(0); ddp = distributed(model := Net()); train(model, 20); dist.barrier()",
        *("replicas_differ", 1, None, "since step 1"),
        ranks=2,
    ),
    "one_seed_for_all": Case(
        "wrapped = distributed(model); torch.manual_seed(0); train(wrapped, 20); dist.barrier()",
        *("same_data", 1, None, "since step 1"),
        ranks=2,
    ),
}


def run_case(case, folder):
    """Returns the last snapshot, what was printed, and the stacks of a job that hangs."""
    (folder / "job.py").write_text(PRELUDE + textwrap.dedent(case.script))
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={case.ranks}"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-endpoint=store"]
    launcher += ["--local-addr=127.0.0.1"]
    command = [DSTOP, "run", "--name", "job", "--snapshot", "end.json", "--", sys.executable]
    command += [*(launcher if case.ranks > 1 else []), "job.py"]
    variables = {
        "PYTHONPATH": str(Path(__file__).parent),
        "DSTOP_RUNTIME_DIR": str(folder / "r"),
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    options = {"cwd": folder, "env": os.environ | variables, "text": True}
    output, stacks = folder / "output", None
    with output.open("w") as file, subprocess.Popen(command, stderr=file, **options) as run:
        try:
            if case.hangs:
                wait_for(lambda: "finding (" in output.read_text() or run.poll() is not None)
                stacks = subprocess.check_output([DSTOP, "ctl", "job", "stacks"], **options)
                subprocess.run([DSTOP, "ctl", "job", "stop"], timeout=PATIENCE_S, **options)
            run.wait(PATIENCE_S)
        finally:
            run.terminate()
    return Snapshot.read(folder / "end.json"), output.read_text(), stacks


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    tests = [item for item in request.session.items if item.module is request.module]
    names = [item.callspec.params["name"] for item in tests]
    with ThreadPoolExecutor(3) as pool:
        yield {it: pool.submit(run_case, CASES[it], tmp_path_factory.mktemp("j")) for it in names}


@pytest.mark.parametrize("name", CASES)
def test_the_rank_the_module_and_the_line_are_named(results, name):
    case, (snapshot, printed, stacks) = CASES[name], results[name].result()
    assert "the agent" not in printed
    if case.kind is None:
        assert snapshot["state"] == "finished" and snapshot["findings"] == [], printed
        assert "finding (" not in printed
        return
    assert snapshot["findings"], printed
    finding, *others = snapshot["findings"]
    subject = (finding["kind"], finding["rank"], finding["module"])
    assert subject == (case.kind, case.rank, case.module), printed
    assert case.says in finding["message"] and not finding["past"] and not others
    assert "# cause" not in case.script or names_the_cause(finding), finding
    if case.hangs:
        assert stacks.startswith(f"rank {case.rank}: still for") and finding["source"] in stacks
    if snapshot["state"] == "failed":
        assert any(finding["message"] in line for line in printed.splitlines()[-3:]), printed
