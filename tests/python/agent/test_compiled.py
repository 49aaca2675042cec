"""`torch.compile` compiles what it would anyway, and its modules count as in eager mode."""

import copy
import subprocess
from pathlib import Path

import pytest
import torch
import torch._inductor.compile_fx  # Each test is a fork, and would spend seconds on this.
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from support import Calls, linear, python, trainer, watch

BATCH = torch.ones(4, 8)
ONE = 2 * 4 * 8 * 8


def compiled(target, **options):
    return torch.compile(target, backend="aot_eager", **options)


class Block(nn.Module):
    def __init__(self, between=torch.tanh):
        super().__init__()
        self.up, self.down, self.between = linear(8, 16), linear(16, 8), between

    def forward(self, x):
        return x + self.down(self.between(self.up(x)))


class Net(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.first, self.head = linear(), linear(8, 2)
        self.blocks = nn.ModuleList(Block(**options) for _ in range(2))

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def assert_exact(snapshot, rows=4):
    one = 2 * rows * 8 * 8
    expected = {"first": (one, one), "head": (one // 4, one // 2), "": (9.25 * one, 17.5 * one)}
    for block in ("blocks.0", "blocks.1"):
        expected |= {block: (4 * one, 8 * one), f"{block}.down": (2 * one, 4 * one)}
    assert {path: snapshot.flops(path) for path in expected} == expected
    assert {snapshot.rows[path]["calls"] for path in expected} == {1}
    assert not snapshot.rows[""].get("lower_bound") and snapshot["steps"][-1]["samples"] == rows


def breaking(x):
    torch._dynamo.graph_break()
    return x.tanh()


def test_a_watched_job_compiles_the_same_graphs_and_keeps_its_sitecustomize(monkeypatch):
    Path("sitecustomize.py").write_text("WHOSE = 'the user\\'s own'")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    with subprocess.Popen(python("compiled.py"), stdout=subprocess.PIPE, text=True) as alone:
        snapshot, watched = watch(*python("compiled.py"))
        assert watched.stdout == alone.stdout.read()
    assert watched.stdout.endswith("the user's own\n") and snapshot["step"] >= 14


@pytest.mark.parametrize("between", [torch.tanh, breaking], ids=["one graph", "breaks"])
@pytest.mark.parametrize("form", ["model", "in place", "blocks", "forward", "function", "step"])
def test_compiled_modules_count_like_eager_ones(run, form, between):
    run.start_agent()
    model = called = Net(between=between)
    if form == "model":
        called = compiled(model)
    elif form == "forward":
        model.forward = compiled(model.forward)
    for module in {"in place": [model], "blocks": model.blocks}.get(form, ()):
        module.compile(backend="aot_eager")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def loss_of(batch):
        return called(batch).square().mean()

    loss_of = compiled(loss_of) if form == "function" else loss_of

    def step(batch):
        loss_of(batch).backward()
        optimizer.step()

    step = compiled(step) if form == "step" else step
    for _ in range(14):
        step(BATCH)
    snapshot = run.finish()
    assert_exact(snapshot)
    assert snapshot["step"] == 14 and snapshot.rows["blocks.1.up"]["compiled"]
    breaks = [Path(it["source"]["file"]).name for it in snapshot["compilation"]["breaks"]]
    assert bool(breaks) == (between is breaking or form == "step")
    assert snapshot["compilation"]["graphs"] and snapshot["compilation"]["compile_ns"] > 0


def test_a_break_is_listed_with_its_line(run):
    run.start_agent()
    trainer(compiled(Net(between=breaking)), BATCH)()
    [found] = run.finish()["compilation"]["breaks"]
    assert found["source"]["line"] == breaking.__code__.co_firstlineno + 1
    assert "graph_break" in found["reason"]


def test_one_compiled_function_serves_several_modules(run):
    run.start_agent()
    call, model = compiled(lambda block, x: block(x)), Net()
    model.forward = lambda x: model.head(
        call(model.blocks[1], call(model.blocks[0], model.first(x)))
    )
    trainer(model, BATCH)()
    assert_exact(run.finish())


def test_a_backend_that_compiles_nothing_is_followed_node_by_node(run):
    run.start_agent()
    trainer(torch.compile(Net(), backend="eager"), BATCH)()
    snapshot = run.finish()
    assert_exact(snapshot)
    assert snapshot.rows["blocks.1.up"]["time_ns"]["backward"] > 0


def test_an_unknown_backend_gives_a_lower_bound(run):
    run.start_agent()
    trainer(torch.compile(Net(), backend=lambda graph, _: lambda *args: graph(*args)), BATCH)()
    snapshot = run.finish()
    assert snapshot.rows[""]["lower_bound"] and snapshot.flops("head") is None


def test_dynamic_shapes_are_counted_as_they_ran(run):
    run.start_agent()
    model = compiled(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for rows in [4, 6, 9] * 5 + [7]:
        model(torch.ones(rows, 8)).sum().backward()
        optimizer.step()
    assert_exact(run.finish(), rows=7)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2


@pytest.mark.parametrize("inside", [True, False])
def test_recomputation_in_or_around_a_graph_is_a_figure_of_its_own(run, inside):
    run.start_agent()
    block = nn.Sequential(linear(), nn.Tanh(), linear(), nn.Sigmoid())
    model = Calls(
        lambda m, x: checkpoint(m.block, m.first(x), use_reentrant=False),
        first=linear(),
        block=block,
    )
    (model if inside else block).compile(backend="aot_eager")
    trainer(model, BATCH)()
    flops = run.finish().rows["block.0"]["flops"]
    assert flops == {"forward": ONE, "backward": 2 * ONE, "recompute": ONE}


def test_products_between_graphs_are_counted_or_marked(run):
    def forward(m, x):
        for _ in range(2):  # A break in a loop leaves the whole function to Python.
            x = breaking(x @ m.weight)
        return m.attend(x[None, None])

    attend = torch.compiler.disable(lambda m, x: functional.scaled_dot_product_attention(x, x, x))
    run.start_agent()
    model = Calls(forward, weight=torch.rand(8, 8), attend=Calls(attend))
    trainer(compiled(model), BATCH)()
    snapshot = run.finish()
    assert snapshot.flops()[0] == 2 * ONE and snapshot.rows[""]["lower_bound"]


def test_an_opaque_attention_between_graphs_is_marked(run):
    class FlashAttn(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: gradient)

    attend = Calls(torch.compiler.disable(lambda m, x: FlashAttn.apply(x)))
    run.start_agent()
    trainer(compiled(Calls(lambda m, x: m.b(m.a(x)), a=linear(), b=attend)), BATCH)()
    rows = run.finish().rows
    assert rows[""]["lower_bound"] and not rows["a"].get("lower_bound")


def test_stored_costs_serve_only_the_sizes_that_were_fixed_in_them():
    from dstop_agent.compiled import cache
    from dstop_agent.compiled.costs import Costs

    cache.store(path := Path("costs.json").absolute(), costs := Costs([], [], [], []), {"a[1]": 8})
    assert cache.load(path, {"a[0]": 3, "a[1]": 8}) == costs
    assert cache.load(path, {"a[0]": 3, "a[1]": 9}) is None


def test_a_list_inside_a_graph_that_is_timed_as_a_whole_has_no_time(run):
    run.start_agent()
    trainer(compiled(Net()), BATCH)()
    assert run.finish().rows["blocks"]["time_ns"] is None


def test_a_frozen_product_between_graphs_is_marked(run):
    class Frozen(nn.Module):
        def forward(self, x):
            for _ in range(2):
                x = breaking(torch.matmul(x, torch.ones(8, 8)))
            return x

    run.start_agent()
    trainer(compiled(Calls(lambda m, x: m.b(m.a(x)), a=Frozen(), b=linear())), BATCH)()
    rows = run.finish().rows
    assert rows["a"]["lower_bound"] and not rows["b"].get("lower_bound")


def test_a_compiled_teacher_counts_and_a_compiled_evaluation_does_not(run):
    run.start_agent()
    student = nn.Sequential(linear())
    teacher = copy.deepcopy(student).eval().requires_grad_(False)
    predict = compiled(lambda model, x: model(x))
    optimizer = torch.optim.SGD(student.parameters(), lr=1e-3)
    for _ in range(4):
        with torch.no_grad():
            predict(student.eval(), BATCH)
            target = predict(teacher, BATCH)
        functional.mse_loss(predict(student.train(), BATCH), target).backward()
        optimizer.step()
    snapshot = run.finish()
    assert snapshot.flops() == (2 * ONE, ONE) and snapshot.flops("Sequential_2") == (ONE, 0)


def test_attaching_and_detaching_compile_nothing(run):
    run.start_agent()
    step = trainer(compiled(Net(between=breaking)), BATCH)
    step()
    compiles = dict(torch._dynamo.utils.counters["frames"])
    for kind in ("memory", "numerics", "kernels"):
        run.order(step, "attach", kind, "**")
        step()
    run.order(step, "detach", "all", "**")
    run.order(step, "attach", "flops", "**")
    step()
    assert dict(torch._dynamo.utils.counters["frames"]) == compiles
    assert_exact(run.finish())
