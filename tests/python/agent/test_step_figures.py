"""A step's loss, samples, tokens, number and rates do not depend on how the job is written."""

import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

from support import Calls, linear, trainer

LABELS = torch.tensor([0, 1, 0, 1, 0, 1, 0, 1])


def last(run, *fields):
    step = run.finish()["steps"][-1]
    return tuple(step.get(field) for field in fields)


def compiled(function):
    return torch.compile(function, backend="aot_eager")


def entropy(each, **options):
    """A cross entropy whose terms are all 2."""
    return functional.nll_loss(-each.expand(8, 2), LABELS, **options)


@pytest.mark.parametrize(
    ("spelling", "expected"),
    [
        ("each.mean()", 2),
        ("each.mean() / 4", 2),
        ("0.25 * each.mean()", 2),
        ("(each / 4).mean()", 2),
        ("each.sum() / 8", 2),
        ("each.sum() / 32", 2),
        ("each.sum() / 8 / 4", 2),
        ("each.sum() / torch.tensor(32)", 2),
        ("each.mean() / 4 + 0 * each.sum()", 2),
        ("each.expand(8, 3).sum() / 8", 6),
        ("each.expand(8, 3).sum() / 32", 6),
        ("0.1 * each.mean()", 0.2),
        ("each.sum()", 64),
        ("entropy(each)", 2),
        ("entropy(each, reduction='sum', ignore_index=1) / torch.tensor(16)", 2),
        ("entropy(each, reduction='sum', ignore_index=1) / torch.tensor(4)", 2),
        ("compiled(lambda it: it.mean() / 4)(each)", 2),
        ("compiled(lambda it: it.sum() / 32)(each)", 2),
        ("compiled(lambda it: it.sum())(each) / 8", 2),
        ("compiled(lambda it: (it / 4).mean())(each)", 2),
        ("compiled(lambda it: it.mean() * 0.25 + 0 * it.sum())(each)", 2),
        ("compiled(lambda it: it.sum() / (it > 0).sum())(each)", 2),
        ("compiled(lambda it, n: it.sum() / n)(each, torch.tensor(32))", None),
    ],
)
def test_the_loss_is_that_of_the_whole_batch(run, spelling, expected):
    run.start_agent()
    model, loss_of = nn.Sequential(linear(8, 1)), eval(f"lambda each: {spelling}")
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    # An epoch's last step may be short.
    for micro_batches in [4] * 14 + [2] * (spelling == "each.mean() / 4"):
        for _ in range(micro_batches):
            loss_of(model(torch.rand(8, 8)) * 0 + 2).backward()
        optimizer.step()
    assert {loss and round(loss, 4) for loss in run.finish().losses} == {expected}


@pytest.mark.parametrize("is_by_step", [False, True])
def test_a_masked_loss_may_be_divided_by_its_own_count_or_by_the_steps(run, is_by_step):
    run.start_agent()
    model = nn.Sequential(linear(8, 50))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for counts in [(3, 5, 7), (4, 6, 9), (9, 9, 9), (200, 300, 350), (3, 5, 7)]:
        for count in counts:
            mask = (torch.arange(400) < count).view(8, 50)
            each = model(torch.rand(8, 8)) * 0 + 2
            ((each * mask).sum() / (sum(counts) if is_by_step else mask.sum())).backward()
        optimizer.step()
    assert run.finish().losses == pytest.approx([None if is_by_step else 2, 2, 2, 2, 2])


def test_a_teacher_inside_the_trained_module_is_no_evaluation(run):
    run.start_agent()
    model = Calls(lambda m, x: m.student(x), student=linear(), teacher=linear().eval())
    step = trainer(model, batch := torch.rand(4, 8))
    for _ in range(4):
        with torch.no_grad():
            model.teacher(batch)
        step()
    snapshot = run.finish()
    assert snapshot.flops("teacher") == (512, 0) and "evaluation" not in snapshot["phases"]


@pytest.mark.parametrize(
    ("forward", "batch", "samples"),
    [
        (lambda m, x: m.rnn(x)[0], torch.rand(35, 6, 3), 6),
        (lambda m, x: m.rnn(x.transpose(0, 1))[0], torch.rand(6, 35, 3), 6),
        (lambda m, x: m.rnn(x)[0].data, nn.utils.rnn.pack_sequence([torch.rand(5, 3)] * 6), 6),
        (lambda m, x: m.conv(torch.stack(x)), [torch.rand(3, 8, 8)] * 6, None),
        (lambda m, x: m.conv(x[0]), (torch.rand(6, 3, 8, 8), torch.ones(6)), 6),
    ],
    ids=["time first", "transposed inside", "packed", "a list of images", "a pair"],
)
def test_samples_are_right_or_blank(run, forward, batch, samples):
    run.start_agent()
    trainer(Calls(forward, rnn=nn.GRU(3, 4), conv=nn.Conv2d(3, 4, 3)), batch)()
    assert last(run, "samples") == (samples,)


def test_a_closure_that_runs_again_counts_its_batch_once(run):
    run.start_agent()
    model, batch, losses = nn.Sequential(linear()), torch.rand(6, 8), []
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        losses.append(model(batch).square().mean())
        losses[-1].backward()
        return losses[-1]

    optimizer.step(closure)
    assert len(losses) > 1 and last(run, "samples", "loss") == (6, losses[0].item())


def test_samples_under_vmap_are_blank(run):
    run.start_agent()
    model = nn.Sequential(linear())
    optimizer = torch.optim.SGD(model.parameters())
    torch.vmap(model)(torch.rand(6, 5, 8)).sum().backward()
    optimizer.step()
    assert last(run, "samples") == (None,)


def test_a_gans_samples_are_blank(run):
    run.start_agent()
    maker, judge = nn.Sequential(linear()), nn.Sequential(linear(8, 1))
    optimizers = [torch.optim.SGD(model.parameters()) for model in (judge, maker)]
    for _ in range(3):
        judge(torch.rand(6, 8)).mean().backward()
        optimizers[0].step()
        judge(maker(torch.rand(6, 8))).mean().backward()
        optimizers[1].step()
    assert last(run, "samples") == (None,)


class Masked(nn.Embedding):
    def forward(self, input_ids, **others):
        return super().forward(input_ids)


@pytest.mark.parametrize(
    ("rows", "others", "expected"),
    [
        (2, {"attention_mask": torch.arange(8) < torch.tensor([[8], [3]])}, (2, 16, 5)),
        (2, {}, (2, 16, None)),
        (1, {"position_ids": torch.arange(16)[None] % 4}, (None, 16, None)),
        (1, {"cu_seq_lens_q": torch.tensor([0, 4, 9, 16])}, (3, 16, None)),
    ],
    ids=["padded", "no mask", "packed", "packed with offsets"],
)
def test_padding_and_packing(run, rows, others, expected):
    run.start_agent()
    model = Masked(16, 4)
    optimizer = torch.optim.SGD(model.parameters())
    model(input_ids=torch.arange(16).view(rows, -1), **others).sum().backward()
    optimizer.step()
    assert last(run, "samples", "tokens", "padding") == expected


def test_a_loop_with_autograd_grad_has_steps(run):
    run.start_agent()
    model = nn.Sequential(linear())
    for _ in range(5):
        loss = model(torch.rand(6, 8)).sum()
        torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
        torch.autograd.grad(loss, list(model.parameters()))
    assert last(run, "step", "samples", "loss") == (5, 6, loss.item())


def test_a_resumed_job_has_its_own_numbers_rates_and_trained_weights(run):
    model = nn.Sequential(linear(), linear(), linear())

    def adam():
        return torch.optim.Adam([{"params": model[n].weight, "lr": n} for n in (1, 2)])

    def train(optimizer, steps):
        for _ in range(steps):
            model(torch.zeros(4, 8)).sum().backward()
            optimizer.step()

    train(earlier := adam(), 7)
    run.start_agent()
    (optimizer := adam()).load_state_dict(earlier.state_dict())
    train(optimizer, 2)
    snapshot = run.finish()
    assert [step["step"] for step in snapshot["steps"]] == [8, 9] and snapshot["resumed_from"] == 7
    assert (snapshot["steps"][-1]["lr"], snapshot["steps"][-1]["lrs"]) == (1, [1, 2])
    assert (snapshot.rows[""]["params"], snapshot.rows[""]["trainable"]) == (192, 128)


@pytest.mark.parametrize("is_fused", [False, True])
def test_each_experts_tokens_are_counted(run, is_fused):
    choice = torch.tensor([0, 2, 2, 2, 0, 2])

    def route(m, x):
        if is_fused:
            return m.experts(x, choice[:, None])
        return torch.cat([m.experts[n](x[choice == n]) for n in (0, 2)])

    fused = Calls(lambda m, x, _: x @ m.weight[0], weight=torch.rand(3, 8, 8), num_experts=3)
    experts = fused if is_fused else nn.ModuleList(linear() for _ in range(3))
    run.start_agent()
    trainer(Calls(route, experts=experts), torch.rand(6, 8))()
    assert run.finish().rows["experts"]["expert_tokens"] == [2, 0, 4]


def test_the_jobs_profiler_sees_only_the_job(run):
    def names():
        model = nn.Sequential(linear(), linear())
        step = trainer(model, torch.rand(4, 8))
        with torch.profiler.profile() as profile:
            for _ in range(4):
                step()
        return {event.key: event.count for event in profile.key_averages()}

    alone = names()
    run.start_agent()
    assert names() == alone and run.finish()["step"] == 4


def test_a_model_can_recurse_as_deeply_as_without_the_agent(run):
    model = Calls(lambda m, x, n: m(x, n - 1) if n else m.layer(x), layer=linear())

    def fits(depth):
        try:
            model(torch.rand(4, 8), depth).sum().backward()
        except RecursionError:
            return False
        return True

    sys.setrecursionlimit(600)
    depths = range(200, 0, -1)
    deepest = next(depth for depth in depths if fits(depth))
    run.start_agent()
    assert all(fits(deepest) for _ in range(3)) and run.finish()["step"] == 3
