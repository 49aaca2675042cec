"""FLOPs and parameters, against figures worked out from the formulas."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from support import Calls, linear, trainer


def one_step(run, model, *inputs, **options):
    run.start_agent()
    trainer(model, *inputs, **options)()
    return run.finish()


def test_a_shared_module_counts_under_the_path_of_each_call(run):
    shared = linear(100, 100)
    model = nn.Sequential(*(nn.Sequential(shared) for _ in range(3)), shared, shared)
    snapshot = one_step(run, model, torch.ones(1, 100))
    for path in ["0", "1", "2", "0.0", "1.0", "2.0", "3", "4"]:
        assert (snapshot.flops(path)[0], snapshot.rows[path]["calls"]) == (20_000, 1)
    assert snapshot.flops("0") == (20_000, 20_000) and snapshot.flops("2") == (20_000, 40_000)
    assert snapshot.flops() == (100_000, 180_000)
    assert snapshot.rows[""]["params"] == 10_000
    assert snapshot.rows["1.0"]["shared"] and not snapshot.rows["1"]["shared"]


def test_operations_have_the_flops_that_the_engine_gives_them(run):
    cases = json.loads((Path(__file__).parents[2] / "vectors/flops.json").read_text())

    def call(name, shapes):
        operation = getattr(torch.ops.aten, name)
        return Calls(lambda m: m.w * operation(*map(torch.ones, shapes)).sum(), w=torch.ones(1))

    parts = {name: call(name, shapes) for name, shapes, _ in cases}
    snapshot = one_step(run, Calls(lambda m: sum(part() for part in m.children()), **parts))
    assert [[name, shapes, snapshot.flops(name)[0]] for name, shapes, _ in cases] == cases


def test_every_spelling_has_its_formula(run):
    def attention(function, heads=4):
        query, other = torch.rand(2, 4, 8, 16), torch.rand(2, heads, 8, 16)
        return Calls(lambda m: function(m.q, m.k, m.v), q=query, k=other, v=other.clone())

    def product(function, *shape):
        return Calls(lambda m: function(m.a, m.b), a=torch.rand(4, 8), b=torch.rand(*shape))

    def image(layer):
        return Calls(lambda m: m.layer(m.x), layer=layer, x=torch.rand(1, 4, 8, 8))

    def grouped(query, *others):
        if torch.__version__ >= "2.5":
            return fused(query, *others, enable_gqa=True)
        return fused(query, *(other.repeat_interleave(2, 1) for other in others))

    fused = functional.scaled_dot_product_attention
    lstm = Calls(lambda m: m.layer(m.x)[0], layer=nn.LSTM(8, 6), x=torch.rand(5, 2, 8))
    cases = {
        "fused": (attention(fused), 32_768),
        "written_out": (attention(lambda q, k, v: (q @ k.mT).softmax(-1) @ v), 32_768),
        "grouped": (attention(grouped, heads=2), 32_768),
        "matmul": (product(torch.matmul, 8, 6), 384),
        "einsum": (product(lambda a, b: torch.einsum("ij,jk", a, b), 8, 6), 384),
        "linear": (product(lambda a, b: functional.linear(a, b, b[:, 0]), 6, 8), 384),
        "tensordot": (product(lambda a, b: torch.tensordot(a, b, 1), 8, 6), 384),
        "batched": (product(torch.matmul, 5, 8, 6), 1_920),
        "mapped": (product(torch.vmap(torch.mm, in_dims=(None, 0)), 5, 8, 6), 1_920),
        "convolution": (image(nn.Conv2d(4, 8, 3, groups=2)), 10_368),
        "transposed": (image(nn.ConvTranspose2d(4, 8, 3, stride=2, groups=2)), 18_432),
        "lstm": (lstm, 2 * 10 * 24 * (8 + 6)),
    }
    parts = {name: module for name, (module, _) in cases.items()}
    parts["vector"] = product(torch.matmul, 8)
    parts["fourier"] = product(lambda a, b: torch.fft.rfft(a).abs(), 1)
    model = Calls(lambda m: sum(part().sum() for part in m.children()), **parts)
    snapshot = one_step(run, model)
    for name, (_, forward) in cases.items():
        assert snapshot.flops(name) == (forward, 2 * forward), name
    assert snapshot.flops("vector")[0] == 64
    assert ("_fft_r2c", None) in [(o["name"], o["flops"]) for o in snapshot.rows["fourier"]["ops"]]


@pytest.mark.parametrize("autocast", [False, True])
def test_a_product_counts_wherever_its_result_goes(run, autocast):
    a, b, c, v = torch.rand(4, 8), torch.rand(8, 6), torch.rand(4, 6), torch.rand(8)
    many, image, kernel = (a[None], b[None]), torch.rand(1, 2, 4, 4), torch.rand(3, 2, 4, 4)
    sliding = (image, kernel, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)
    cases = {
        "mm": (lambda out: torch.mm(a, b, out=out), 384),
        "matmul": (lambda out: torch.matmul(a[None], b, out=out), 384),
        "linear": (lambda out: functional.linear(a, b.T, out=out), 384),
        "tensordot": (lambda out: torch.tensordot(a, b, 1, out=out), 384),
        "multi_dot": (lambda out: torch.linalg.multi_dot([a, b], out=out), 384),
        "bmm": (lambda out: torch.bmm(*many, out=out), 384),
        "addmm": (lambda out: torch.addmm(c, a, b, out=out), 384),
        "addmm_": (lambda out: c.clone().addmm_(a, b), 384),
        "baddbmm": (lambda out: torch.baddbmm(c[None], *many, out=out), 384),
        "baddbmm_": (lambda out: c[None].clone().baddbmm_(*many), 384),
        "addbmm": (lambda out: torch.addbmm(c, *many, out=out), 384),
        "mv": (lambda out: torch.mv(a, v, out=out), 64),
        "addmv": (lambda out: torch.addmv(c[:, 0], a, v, out=out), 64),
        "dot": (lambda out: torch.dot(v, v, out=out), 16),
        "addr": (lambda out: torch.addr(c, a[:, 0], b[0], out=out), 48),
        "convolution": (lambda out: torch.ops.aten.convolution.out(*sliding, out=out), 192),
    }
    expected = {name: product(torch.empty(0)) for name, (product, _) in cases.items()}

    def forward(m, x):
        for name in cases:
            # Autocast passes over these spellings, except for those that it sees in parts.
            with torch.autocast("cpu", enabled=autocast and name in ("mm", "bmm", "addmm_")):
                assert torch.equal(getattr(m, name)(torch.empty(0)), expected[name])
        return m.layer(x)

    parts = {name: Calls(lambda m, out, f=f: f(out)) for name, (f, _) in cases.items()}
    snapshot = one_step(run, Calls(forward, layer=linear(), **parts), a)
    assert {name: snapshot.flops(name)[0] for name in cases} == {n: c[1] for n, c in cases.items()}


@pytest.mark.parametrize("tied", [True, False])
def test_a_lookup_is_free_and_a_tied_weight_counts_once(run, tied):
    model = nn.Sequential(nn.Embedding(100, 16), linear(16, 100))
    if tied:
        model[1].weight = model[0].weight
    snapshot = one_step(run, model, torch.arange(8)[None])
    assert (snapshot.flops("0")[0], snapshot.flops("1")[0]) == (0, 25_600)
    assert snapshot.rows[""]["params"] == (1_600 if tied else 3_200)
    assert snapshot.rows["1"]["tied"] == tied
    assert (snapshot["steps"][0]["samples"], snapshot["steps"][0]["tokens"]) == (1, 8)
    assert snapshot.rows["1"]["inputs"] == ["f32[1, 8, 16]"]
    assert snapshot.rows["1"]["outputs"] == ["f32[1, 8, 100]"]
    ops = [(op["pass"], op["calls"], op["flops"]) for op in snapshot.rows["1"]["ops"]]
    assert ops == [("forward", 1, 25_600), ("backward", 2, 51_200)]


STEADY = 42


@pytest.mark.parametrize(
    ("calls", "frozen", "total"),
    [
        pytest.param([[4], [4, 4]], False, 3 * 2_560, id="the same"),
        pytest.param([[4], [4, 4]], True, 3 * 2_048, id="frozen"),
        pytest.param([[8], [4, 4]], False, 4 * 2_560, id="a longer first call"),
        pytest.param([[4], [4, 8]], False, 4 * 2_560, id="a longer call after a skipped one"),
        pytest.param([[4]], False, 2_560, id="fewer micro-batches"),
        pytest.param([[4], [4, 4], [4]], False, 4 * 2_560, id="more micro-batches"),
    ],
)
def test_a_change_shows_in_the_very_step_that_has_it(run, calls, frozen, total):
    def step(calls):
        for sizes in calls:
            sum(model(torch.rand(size, 8)).sum() for size in sizes).backward()
        optimizer.step()

    model = nn.Sequential(linear(), linear())
    run.start_agent()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for _ in range(STEADY):
        step([[4], [4, 4]])
    model[1].requires_grad_(not frozen)
    step(calls)
    snapshot = run.finish()
    assert (snapshot["step"], sum(snapshot.flops())) == (STEADY + 1, total)
    forward = 128 * sum(map(sum, calls))
    assert snapshot.flops("0") == (forward, forward)
    assert snapshot.rows["0"]["calls"] == sum(map(len, calls))
    assert snapshot.rows["0"]["time_ns"]["backward"] > 0
    assert snapshot.rows[""]["trainable"] == (64 if frozen else 128)


@pytest.mark.parametrize("skips", [[2, STEADY], [STEADY - 1, STEADY], [STEADY]], ids=str)
def test_a_module_that_was_not_called_never_keeps_the_last_steps_figures(run, skips):
    model = Calls(
        lambda m, x: m.first(x) if m.skip else m.second(m.first(x)), first=linear(), second=linear()
    )
    run.start_agent()
    step = trainer(model, torch.rand(4, 8))
    for number in range(STEADY + 1):
        model.skip = number in skips
        step()
    snapshot = run.finish()
    seen = (snapshot.rows["second"]["calls"], snapshot.flops("second"), snapshot.flops())
    counted, unknown = (0, (0, 0), (512, 512)), (None, None, None)
    assert seen == counted or (seen == unknown and skips == [STEADY])


def test_work_that_follows_the_data_is_counted_in_every_step(run):
    model, batch = Calls(lambda m, x: m.expert(x[x[:, 0] > 0]), expert=linear()), torch.ones(8, 8)
    run.start_agent()
    step = trainer(model, batch)
    for number in range(STEADY + 1):
        batch[:, 0] = torch.arange(8) <= number % 8
        step()
    assert run.finish().flops() == (128 * (STEADY % 8 + 1),) * 2


@pytest.mark.parametrize("sizes", [[1] * 8, [4, 4], [5, 1, 2]], ids=str)
def test_the_split_into_micro_batches_changes_no_count(run, sizes):
    model = nn.Sequential(linear(), linear())
    run.start_agent()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    batch = torch.rand(8, 8)
    for part in batch.split(sizes):
        (model(part).square().sum() / 8).backward()
    optimizer.step()
    snapshot = run.finish()
    assert sum(snapshot.flops()) == 5_120
    assert (snapshot["steps"][0]["samples"], snapshot["run"]["micro_batches"]) == (8, len(sizes))
    assert snapshot.losses == [pytest.approx(model(batch).square().sum().item() / 8)]


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_is_a_figure_of_its_own(run, reentrant):
    def forward(m, x):
        x = checkpoint(m.block, m.first(x), use_reentrant=reentrant)
        return checkpoint(lambda x: (x @ m.weight).tanh(), x, use_reentrant=reentrant)

    block = nn.Sequential(linear(), linear(), nn.Tanh())
    model = Calls(forward, first=linear(), block=block, weight=torch.rand(8, 8))
    rows = one_step(run, model, torch.rand(4, 8)).rows
    assert rows["block.1"]["flops"] == {"forward": 512, "backward": 1024, "recompute": 512}
    assert rows[""]["flops"] == {"forward": 2048, "backward": 3584, "recompute": 1536}
    assert rows["block.1"]["calls"] == 1 and all(rows["block.1"]["time_ns"].values())


def test_autocast_counts_once_and_names_the_precision(run):
    def forward(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            return torch.mm(m.layer(x), m.weight)

    model = Calls(forward, layer=linear(), weight=torch.rand(8, 8))
    snapshot = one_step(run, model, torch.rand(4, 8))
    assert (sum(snapshot.flops()), snapshot["run"]["precision"]) == (2_560, "bf16")


def test_a_second_derivative_belongs_to_its_module(run):
    model, batch = nn.Sequential(linear(), nn.Tanh()), torch.rand(4, 8, requires_grad=True)

    def penalty(output):
        return torch.autograd.grad(output.sum(), batch, create_graph=True)[0].square().sum()

    # One product for the first derivative, two for its own, and two back through the forward.
    assert one_step(run, model, batch, loss=penalty).flops("0") == (512, 5 * 512)


def test_a_change_after_an_unfollowed_first_derivative_is_never_undercounted(run):
    model, batch = nn.Sequential(linear(), nn.Tanh()), torch.rand(4, 8, requires_grad=True)
    run.start_agent()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for number in range(STEADY + 1):
        [slope] = torch.autograd.grad(model(batch).sum(), batch, create_graph=True)
        if number == STEADY:
            model(batch)
        slope.square().sum().backward()
        optimizer.step()
    assert run.finish().flops("0") in [(1024, 5 * 512), None]
