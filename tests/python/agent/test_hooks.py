"""Attaching and detaching at run time, what each kind measures, and the other verbs."""

import contextlib
import json
import subprocess
import time
from pathlib import Path

import pytest
import torch
from torch import nn

from dstop_agent.runtime.pattern import matches
from support import DSTOP, NAME, Calls, dstop, linear, trainer, wait_for

PAUSE_NS = 50_000_000


def state(model):
    holders = [*model.modules(), *model.parameters()]
    return [{k: repr(v) for k, v in vars(h).items() if k != "_parameters"} for h in holders]


def test_attach_is_idempotent_and_detach_leaves_no_trace(run):
    model = nn.Sequential(nn.Sequential(linear(), nn.ReLU()), linear())
    before = state(model)
    run.start_agent()
    step = trainer(model, torch.rand(4, 8))
    first = run.until(step, lambda now: now["step"] > 1)
    assert "attached 0 hooks" in run.order(step, "attach", "flops", "**")
    for kind in ("memory", "numerics"):
        run.order(step, "attach", kind, "0.**")
        run.order(step, "attach", kind, "*.0")
    assert len(run.snapshot().hooks("user")) == 2 * 5 + 2 * 3

    run.order(step, "detach", "all", "**")
    done = run.snapshot()["step"]
    bare = run.until(step, lambda now: now["step"] > done + 2)
    assert bare["hooks"] == [] and bare.losses[-1] is not None
    assert all(row["flops"] is row["time_ns"] is None for row in bare["modules"])
    assert state(model) == before
    assert all(p._backward_hooks is None for p in model.parameters())

    run.order(step, "attach", "flops", "1")
    one = run.until(step, lambda now: now.flops("1"))
    assert one.flops("1") == (512, 1024) and one.flops() is None
    run.order(step, "attach", "time", "**")
    run.order(step, "attach", "flops", "**")
    again = run.until(step, lambda now: now.flops())
    assert again.flops() == first.flops()
    assert [hook["id"] for hook in again["hooks"]] == [hook["id"] for hook in first["hooks"]]
    assert all(hook["calls"] and hook["cost_ns"] for hook in again["hooks"])


def test_a_thousand_steps_that_fail_now_and_then_leave_the_counts_as_they_were(run):
    failing = Calls(lambda m, x: x if m.well else 1 / 0)
    model = nn.Sequential(linear(), nn.Sequential(failing), linear())
    run.start_agent()
    step = trainer(model, torch.rand(4, 8))
    for number in range(1000):
        failing.well = number % 10 != 3
        with contextlib.suppress(ZeroDivisionError):
            step()
    snapshot = run.finish()
    assert (snapshot["step"], sum(snapshot.flops())) == (900, 2_560)


def test_bad_requests_are_refused_with_a_remedy(run):
    run.start_agent()
    step = trainer(Calls(lambda m, x: m.body(x), body=nn.Sequential(linear())), torch.rand(4, 8))
    assert "the nearest is `body.0`" in run.order(step, "attach", "time", "bdoy.0", code=2)
    assert "flops, time, memory, numerics" in run.order(step, "attach", "flop", "**", code=2)
    assert "never removed" in run.order(step, "detach", "forward", "**", code=2)
    assert "does not offer `unshard`" in run.order(step, "unshard", code=1)


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(PAUSE_NS / 1e9)
        return gradient


class SlowData(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(PAUSE_NS / 1e9)
            yield torch.rand(8)


def test_time_goes_to_the_module_and_the_phase_that_spend_it(run):
    model = nn.Sequential(
        linear(),
        Calls(lambda m, x: time.sleep(PAUSE_NS / 1e9) or x * 2),
        Calls(
            lambda m, x: m.after(SlowBackward.apply(m.before(x))), before=linear(), after=linear()
        ),
    )
    run.start_agent()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for _, batch in zip(range(3), torch.utils.data.DataLoader(SlowData())):
        model(batch).sum().backward()
        optimizer.step()
    snapshot = run.finish()
    times = {path: row["time_ns"] for path, row in snapshot.rows.items()}
    assert times["1"]["forward"] >= PAUSE_NS
    inner = times["2.before"]["backward"] + times["2.after"]["backward"]
    assert times["2"]["backward"] - inner >= PAUSE_NS
    assert times[""]["backward"] >= sum(times[path]["backward"] for path in "012")
    assert all(snapshot["phases"][p]["mean"] >= PAUSE_NS for p in ("data", "forward", "backward"))
    lane = snapshot["ranks"][0]["timeline"]
    assert [span["phase"] for span in lane["spans"]] == ["data", "forward", "backward", "optimizer"]


def test_memory_is_what_each_module_leaves_for_backward_and_what_it_needs_on_the_way(run):
    hog = Calls(lambda m, x: x + torch.zeros(1 << 18).sum())
    model = nn.Sequential(linear(8, 256), nn.Tanh(), hog, linear(256, 4))
    run.start_agent()
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        optimizer.zero_grad()
        for _ in range(2):
            model(torch.rand(16, 8)).sum().backward()
        optimizer.step()

    run.order(step, "attach", "memory", "**")
    snapshot = run.until(step, lambda now: now.rows[""]["memory"])
    memory = {path: row["memory"] for path, row in snapshot.rows.items()}
    hidden, weights = 16 * 256 * 4, (8 + 4) * 256 * 4
    assert [memory[path]["activations"] for path in ("0", "1", "2", "")] == [
        0,
        hidden,
        hidden,
        2 * hidden,
    ]
    assert memory["0"]["peak"] == hidden and memory["2"]["peak"] == (1 << 20) + 4
    rank = snapshot["ranks"][0]
    assert rank["peak_at"] == {"phase": "forward", "micro_batch": 1, "module": "2"}
    assert [rank["bytes"][name] for name in ("params", "grads")] == [weights, weights]
    assert rank["bytes"]["optimizer"] == 2 * weights + 8
    batch = 16 * 8 * 4
    expected = (1 << 20) + 4 * weights + hidden + batch
    assert rank["bytes"]["peak"] == pytest.approx(expected, abs=100)


def test_a_product_written_into_an_old_tensor_takes_no_memory(run):
    total = torch.zeros(4, 4)
    model = nn.Sequential(linear(), Calls(lambda m, x: [total.addmm_(x.data, x.data.T), x][1]))
    run.start_agent()
    step = trainer(model, torch.rand(4, 8))
    run.order(step, "attach", "memory", "**")
    memory = run.until(step, lambda now: now.rows["1"]["memory"]).rows["1"]["memory"]
    assert memory == {"activations": 0, "peak": 0}


def test_numerics_are_those_of_the_tensors(run):
    model, batch = nn.Sequential(linear(), nn.ReLU(inplace=True)), torch.randn(32, 8)
    weight = model[0].weight.detach().clone()
    before = (batch @ weight.T).requires_grad_()
    after = before.relu()
    after.square().mean().backward()
    run.start_agent()
    train = trainer(model, batch)

    def step():
        model[0].weight.data.copy_(weight)
        train()

    run.order(step, "attach", "numerics", "**")
    rows = run.until(step, lambda now: now.rows[""]["numerics"]).rows
    first = rows["0"]["numerics"]
    for seen, tensor in [
        (first["output"], before),
        (first["gradient"], before.grad),
        (rows["1"]["numerics"]["output"], after),
    ]:
        figures = [tensor.mean(), tensor.std(correction=0), tensor.abs().max()]
        assert [seen[name] for name in ("mean", "std", "max_abs")] == pytest.approx(
            [figure.item() for figure in figures], rel=1e-4
        )
        assert (seen["count"], seen["zeros"]) == (256, (tensor == 0).sum())
        assert sum(seen["histogram"]) == 256 - seen["zeros"]
        assert seen["histogram"][12] == ((tensor.abs() >= 1) & (tensor.abs() < 4)).sum()
    norm = model[0].weight.grad.norm().item()
    assert [first[name] for name in ("grad_norm", "weight_norm", "update_norm")] == pytest.approx(
        [norm, weight.norm().item(), norm * 1e-3], rel=1e-3
    )
    batch[0] = torch.inf
    seen = run.until(step, lambda now: now.rows["0"]["numerics"]["output"]["non_finite"])
    assert seen.rows["0"]["numerics"]["output"]["non_finite"] == 8
    [finding] = run.until(step, lambda now: now.findings("non_finite")).findings("non_finite")
    assert "input was not finite" in finding["message"]


def test_a_trace_nests_modules_in_phases(run):
    run.start_agent()
    step = trainer(nn.Sequential(nn.Sequential(linear()), linear()), torch.rand(4, 8))
    run.order(step, "trace", "trace.json")
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    inner = [span for span in spans if span["name"] == "0.0"]
    assert len(inner) == 2 * sum(span["name"].startswith("step") for span in spans) == 6
    for span, phase in zip(inner, ["forward 0", "backward 0"] * 3):
        middle = span["ts"] + span["dur"] / 2
        around = [s["name"] for s in spans if s["ts"] <= middle <= s["ts"] + s["dur"]]
        assert sorted(around)[:3] == ["0", "0.0", phase]


def test_a_finished_job_can_be_shown_and_compared(run):
    run.start_agent()
    step = trainer(Calls(lambda m, x: m.body(x), body=linear()), torch.rand(4, 8))
    for _ in range(30):
        step()
    run.finish()
    replayed = dstop("show", "dstop-runs/job/recording.jsonl", "--csv").stdout
    assert replayed == dstop("show", "end.json", "--csv").stdout and "body" in replayed
    dstop("diff", "end.json", "dstop-runs/job", "--fail-over", "1%")


@pytest.mark.parametrize(
    ("pattern", "selected"),
    [
        ("**", ["", "h", "h.0", "h.0.ln_1", "h.10.x.ln_2", "hx"]),
        ("", [""]),
        ("*", ["h", "hx"]),
        ("h.**", ["h", "h.0", "h.0.ln_1", "h.10.x.ln_2"]),
        ("h.*.ln_*", ["h.0.ln_1"]),
        ("**.1*.**.ln_2", ["h.10.x.ln_2"]),
    ],
)
def test_patterns_mean_what_they_mean_to_the_engine(pattern, selected):
    paths = ["", "h", "h.0", "h.0.ln_1", "h.10.x.ln_2", "hx"]
    assert [path for path in paths if matches(pattern, path)] == selected


def test_patterns_pass_the_cases_that_rust_does():
    cases = json.loads((Path(__file__).parents[2] / "vectors/patterns.json").read_text())
    assert [[pattern, path, matches(pattern, path)] for pattern, path, _ in cases] == cases


def test_pause_holds_the_job_and_step_lets_one_through(run):
    run.start_agent()
    step = trainer(linear(), torch.rand(4, 8))
    ctl = f"'{DSTOP}' ctl {NAME}"
    script = f"{ctl} pause && {ctl} snapshot a.json && {ctl} step && {ctl} snapshot b.json"
    with subprocess.Popen(f"{script}; {ctl} resume", shell=True) as user:
        wait_for(lambda: user.poll() is not None, step)
    one, other = (json.loads(Path(name).read_text()) for name in ("a.json", "b.json"))
    assert (one["state"], other["state"], other["step"]) == ("paused", "paused", one["step"] + 1)
