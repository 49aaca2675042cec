"""`dstop run --pid`, on jobs that were running before dstop came."""

import ctypes
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from running import (
    ENDLESS,
    FORWARD_FLOPS,
    TORCHRUN,
    findings,
    has_figures,
    join,
    line_of,
    losses,
    more_steps,
    script,
    snapshot_when,
    started,
)
from support import DSTOP, NAME, PATIENCE_S, Snapshot, dstop, wait_for

JOINS = int(os.environ.get("DSTOP_TEST_JOINS", 3))
NOBODY = 65534


def test_joining_and_leaving_again_and_again_changes_no_loss_and_leaves_nothing_behind():
    job = script("""
        import faulthandler, gc
        hooks = sys.modules["torch.optim.optimizer"]

        def traces():
            owners = [nn.Module, torch, torch.autograd, torch.optim.Optimizer, os, sys]
            owners += [torch.utils.data.DataLoader, dist, dist.ProcessGroup, torch.nn.utils]
            functions = [[it for it in vars(owner).values() if callable(it)] for owner in owners]
            lists = [*sys.meta_path, *gc.callbacks, *hooks._global_optimizer_post_hooks]
            kernels = torch._C._dispatch_get_registrations_for_dispatch_key("DeferredInit")
            agent = [name for name in sys.modules if name.startswith("dstop")]
            counts = threading.active_count(), len(os.listdir("/proc/self/fd"))
            settings = sys.getrecursionlimit(), faulthandler.is_enabled()
            return functions, lists, kernels, agent, counts, settings

        step()
        before = traces()
        while len(sys.argv) == 1 and not asked("end"):
            step()
            if asked("look") and traces() == before:
                os.remove("look")
        for _ in range(int(sys.argv[1]) - 1 if sys.argv[1:] else 0):
            step(pause=0)
    """)
    with started(*job) as process:
        more_steps()
        for _ in range(JOINS):
            with join(process.pid) as run:
                now = snapshot_when(has_figures)
                assert "it goes on" in dstop("ctl", NAME, "stop").stdout
                assert run.wait(PATIENCE_S) == 0
            assert now.flops()[0] == FORWARD_FLOPS and not findings(now)
            assert now["time_spent"]["start_up_ns"] == 0
            # The steps have the job's own numbers, and the first is whole.
            assert now.losses == pytest.approx([losses()[it["step"] - 1] for it in now["steps"]])
            Path("look").touch()
            wait_for(lambda: not Path("look").exists())
        Path("end").touch()
        assert process.wait(PATIENCE_S) == 0 and Path("job.log").read_text() == ""
    watched = losses()
    subprocess.run([*job, str(len(watched))], check=True)
    assert losses() == watched


def test_one_rank_leads_to_the_others_and_a_crash_is_named():
    script("""
        open(f"pid-{RANK}", "w").write(str(os.getpid()))
        while not (asked("end") and RANK == 1):
            step()
        raise KeyError("late")  # cause
    """)
    with started(*TORCHRUN, "job.py"):
        more_steps()
        pids = [int(Path(f"pid-{rank}").read_text()) for rank in (0, 1)]
        assert any(str(pids[0]) in it and " 2 " in it for it in joinable())
        with join(pids[1], "--snapshot=end.json") as run:
            now = snapshot_when(lambda it: has_figures(it) and it["steps"][-1]["samples"])
            assert [rank["pid"] for rank in now["ranks"]] == pids
            assert (now["steps"][-1]["samples"], now["run"]["sharding"]) == (32, "DDP")
            assert not any(str(pids[0]) in it for it in joinable())
            assert "watched already" in dstop("run", "--pid", pids[0], code=2).stderr
            Path("end").touch()
            assert run.wait(PATIENCE_S) == 1
    [crash] = Snapshot.read().findings("crash")
    assert crash["rank"] == 1 and crash["source"].endswith(line_of("# cause"))


def joinable():
    return dstop("ls", "--joinable").stdout.splitlines()


def test_a_job_that_is_stuck_already_is_explained_untouched_and_can_be_ended():
    script("""
        step()
        open(f"stuck-{RANK}", "w").close()
        if RANK == 1:
            threading.Event().wait()  # cause
        dist.barrier()
    """)
    with started(*TORCHRUN, "job.py") as job:
        wait_for(lambda: len(list(Path().glob("stuck-*"))) == 2)
        with join(job.pid, "--fail-on=stall", "--snapshot=end.json") as run:
            assert run.wait(PATIENCE_S) == 1
        assert job.wait(PATIENCE_S) != 0
    [stall] = (snapshot := Snapshot.read()).findings("stall")
    assert stall["rank"] == 1 and stall["source"].endswith(line_of("# cause"))
    assert "rank 0 waits in barrier" in stall["message"] and not snapshot["ranks"]


def test_a_job_that_spins_already_is_a_stall():
    job = script("""
        step()
        while not asked("never"):  # cause
            pass
    """)
    with started(*job) as process:
        wait_for(losses)
        with join(process.pid, "--fail-on=stall", "--snapshot=end.json") as run:
            assert run.wait(PATIENCE_S) == 1
    [stall] = Snapshot.read().findings("stall")
    assert any(f"job.py:{it['line']}" == line_of("# cause") for it in stall["stack"])


def test_a_job_compiled_before_is_not_compiled_again_and_has_no_false_flops():
    job = script("""
        model = torch.compile(net, backend="aot_eager")
        while not asked("end"):
            step()
        print(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    """)
    with started(*job) as process:
        more_steps()
        with join(process.pid):
            now = snapshot_when(lambda it: len(it["steps"]) > 20)
        more_steps(200)
        Path("end").touch()
        assert process.wait(PATIENCE_S) == 0 and Path("job.log").read_text() == "1\n"
    assert now.rows[""]["params"] == 321 and now.flops() is None and now.losses[-1] > 0


def test_a_joined_jobs_secrets_stay_out_of_its_files():
    secret = "".join(["s3cr3t", "-value"] * 2)
    environment = os.environ | {"MY_API_KEY": secret[::-1]}
    job = script("step()\nwhile not asked('end'):\n    step()\nraise OSError(sys.argv[2])")
    with started(*job, "--password", secret, "--note", secret[::-1], env=environment) as process:
        more_steps()
        with join(process.pid) as run:
            assert "--password" in snapshot_when(has_figures)["run"]["command"]
            Path("end").touch()
            assert run.wait(PATIENCE_S) == 1
    stored = "".join(file.read_text() for file in Path("dstop-runs/job").glob("*.json*"))
    assert "OSError" in stored and secret not in stored and secret[::-1] not in stored


def test_what_is_no_pytorch_job_is_refused():
    with started("sleep", "600") as process:
        assert "has loaded PyTorch" in dstop("run", "--pid", process.pid, code=2).stderr
    assert "there is no process" in dstop("run", "--pid", process.pid, code=2).stderr


def test_an_ordinary_user_is_told_which_permission_is_missing():
    """Root runs dstop as nobody. Anybody else has a process that is not dumpable."""

    def guard():
        ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE
        os.write(ready, b".")
        os.read(done, 1)
        os._exit(0)

    (is_ready, ready), (done, end) = os.pipe(), os.pipe()
    pid = os.fork() or guard()
    os.read(is_ready, 1)
    is_root = os.geteuid() == 0
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o777)
        user = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if is_root else {}
        command = [shutil.copy(DSTOP, folder), "run", "--pid", str(pid)]
        refused = subprocess.run(command, cwd=folder, capture_output=True, text=True, **user)
    os.write(end, b".")
    os.waitpid(pid, 0)
    assert refused.returncode == 1 and "no permission to ptrace" in refused.stderr
    causes = ["belongs to user 0"] if is_root else ["not dumpable", "ptrace_scope is"]
    assert any(it in refused.stderr for it in causes)
    assert f"run --pid {pid}" in refused.stderr


def test_a_job_outlives_a_dstop_that_is_killed():
    with started(*script(ENDLESS)) as process:
        more_steps()
        with join(process.pid) as run:
            snapshot_when(has_figures)
            dstop("ctl", NAME, "pause")
            run.kill()
        more_steps()
        with join(process.pid):
            assert snapshot_when(has_figures).flops()[0] == FORWARD_FLOPS
