"""The hook kind `kernels`."""

import json
from pathlib import Path

import torch
from torch import nn

from support import linear, trainer


def attached(run, pattern="**"):
    run.start_agent()
    step = trainer(nn.Sequential(linear(), nn.Tanh(), linear(8, 2)), torch.rand(4, 8))
    step()
    run.order(step, "attach", "kernels", pattern)
    return step


def test_a_cpu_lists_each_modules_operators(run):
    step = attached(run)
    found = run.until(step, lambda now: now.get("kernels"))["kernels"]
    rows = {(it["module"], it["phase"], it["name"]): it for it in found["kernels"]}
    assert rows["0", "forward", "aten::mm"]["flops"] == 512
    assert [rows["2", "backward", "aten::mm"][name] for name in ("calls", "flops")] == [2, 256]
    assert rows["1", "backward", "aten::tanh_backward"]["flops"] is None
    assert (None, "optimizer", "aten::add_") in rows
    assert 0 < sum(it["time_ns"] for it in found["kernels"]) < found["time_ns"]
    run.order(step, "trace", "trace.json")
    assert "aten::tanh" in {
        it.get("name") for it in json.loads(Path("trace.json").read_text())["traceEvents"]
    }
    run.order(step, "detach", "kernels", "**")
    step()
    assert not torch.autograd._profiler_enabled() and not run.finish().get("kernels")


def test_only_hooked_modules_are_listed(run):
    found = run.until(attached(run, "2"), lambda now: now.get("kernels"))["kernels"]
    assert {it["module"] for it in found["kernels"]} == {"2"}


def profiling(run):
    step = attached(run)
    while not torch.autograd._profiler_enabled():
        run.order(step, "attach", "kernels", "**")
        step()
    return step


def test_a_session_never_follows_another_at_once(run):
    profiling(run)()
    assert not torch.autograd._profiler_enabled()


def test_an_evaluation_is_not_recorded(run):
    profiling(run)
    with torch.no_grad():
        linear().eval()(torch.rand(4, 8))
    assert not torch.autograd._profiler_enabled()


def test_the_jobs_own_profiler_comes_first(run):
    step = profiling(run)
    with torch.profiler.profile() as profile:
        for _ in range(2):
            step()
    counts = {event.key: event.count for event in profile.key_averages()}
    assert counts["aten::tanh"] == 2 and not [name for name in counts if "dstop" in name]
    assert "profiler" in run.finish()["kernels"]["unavailable"]


def test_gpu_kernels_belong_to_the_segment_that_launched_them():
    from dstop_agent.probes.kernel_events import MARKER, Event, gaps, kernels

    events = [
        Event(f"{MARKER}1", 10, 1, False, 1, 1, 0),
        Event("aten::linear", 20, 30, False, 1, 2, 0),
        Event("aten::addmm", 25, 20, False, 1, 3, 0),
        Event("cudaLaunchKernel", 30, 5, False, 1, 2, 3),
        Event(f"{MARKER}2", 60, 1, False, 1, 4, 0),
        Event("cuLaunchKernel", 70, 5, False, 1, 3, 0),
        Event(f"{MARKER}3", 80, 1, False, 1, 5, 0),
        Event("cuLaunchKernel", 90, 5, False, 1, 4, 0),
        Event("sgemm", 100, 50, True, 7, 2, 3),
        Event("add_kernel", 170, 10, True, 7, 3, 0),
        Event("of the next step", 190, 10, True, 7, 4, 0),
    ]
    found = kernels(events, segments=3, on_gpu=True)
    assert [(it.name, it.segment, it.heavy) for it in found] == [
        ("sgemm", 1, "addmm"),
        ("add_kernel", 2, None),
    ]
    assert gaps(found) == [(150, 20, found[1])]
