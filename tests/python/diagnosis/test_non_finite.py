"""The origin of a NaN is named from the step in which it first happens, with no hook attached."""

import math
from pathlib import Path

import pytest
import torch
from torch import nn

from faults import Function, Net, names_the_cause, only_finding, sgd, train_step

BAD_STEP = 13


def train(run, act=None, batch=lambda step: None, steps=16):
    """`act` is given its input and whether the step is the bad one."""
    run.start_agent()
    model, step = Net(), 0
    if act:
        model.blocks[1].act = Function(lambda x: act(x, step == BAD_STEP))
    optimizer = sgd(model)
    for step in range(1, steps + 1):
        train_step(model, optimizer, batch(step))
    return run.finish()


def logarithm(x, is_bad):
    return torch.log(x + (0 if is_bad else 100))  # cause


def root_of_zero(x, is_bad):
    return (x * 0).sqrt() if is_bad else x  # cause


def overflow(x, is_bad):
    masked = x.masked_fill(x > 1e9, -math.inf).masked_fill(torch.arange(32) == 0, -math.inf)
    return masked.softmax(-1) + (x * (1000 if is_bad else 1)).exp()  # cause


@pytest.mark.parametrize(
    "act, direction", [(logarithm, "forward"), (overflow, "forward"), (root_of_zero, "backward")]
)
def test_the_module_the_direction_and_the_line_are_named(run, act, direction):
    finding = only_finding(train(run, act), "non_finite")
    assert (finding["module"], finding["step"]) == ("blocks.1.act", BAD_STEP)
    assert f"{direction} pass" in finding["message"] and names_the_cause(finding)


def test_a_mask_of_negative_infinity_is_healthy(run):
    assert train(run, lambda x, _: overflow(x, False))["findings"] == []


def test_a_bad_batch_is_no_modules_fault(run):
    snapshot = train(run, batch=lambda step: torch.full((4, 8), math.nan if step == 5 else 1.0))
    finding = only_finding(snapshot, "non_finite")
    assert (finding["module"], finding["step"]) == (None, 5) and "input" in finding["message"]


def test_a_bad_loss_is_no_modules_fault(run):
    run.start_agent()
    model = Net()
    (model(torch.ones(4, 8)).sum() * 0).log().backward()  # cause
    sgd(model).step()
    finding = only_finding(run.finish(), "non_finite")
    assert finding["module"] is None and "in the loss" in finding["message"]
    assert names_the_cause(finding)


def test_the_search_changes_no_state_of_the_job_and_repeats_no_write(run):
    def states():
        torch.manual_seed(0)
        calls, model = [], nn.Sequential(nn.Dropout(), nn.BatchNorm1d(8), Net())

        def act(x):
            calls.append(torch.rand(1).item())
            with open("written", "a") as file:
                file.write("x")
            return logarithm(x, len(calls) == 3)

        model[2].blocks[0].act = Function(act)
        optimizer = sgd(model)
        for _ in range(4):
            train_step(model, optimizer)
        return calls, model[1].num_batches_tracked.item(), torch.get_rng_state().tolist()

    unwatched = states()
    run.start_agent()
    assert states() == unwatched
    assert only_finding(run.finish(), "non_finite")["step"] == 3
    assert Path("written").read_text() == "x" * 8


@pytest.mark.parametrize("act", [logarithm, root_of_zero])
def test_where_no_replay_can_run_the_next_occurrence_names_the_module(run, act):
    from dstop_agent.checks.replay import Replay

    Replay.start = lambda *_: None  # As on a GPU.
    run.start_agent()
    model, step = Net(), 0
    model.blocks[1].act = Function(lambda x: act(x, step in (5, 9)))
    optimizer = sgd(model)
    for step in range(1, 12):
        model(torch.randn(16, 8)).square().mean().backward()
        if step in (5, 9):
            optimizer.zero_grad()
        optimizer.step()
        optimizer.zero_grad()
    finding = only_finding(run.finish(), "non_finite")
    assert (finding["module"], finding["step"]) == ("blocks.1.act", 5)
    assert "again in step 9" in finding["message"]


def test_the_search_changes_no_shared_memory(run):
    calls = torch.zeros(1).share_memory_()
    snapshot = train(run, lambda x, is_bad: (calls.add_(1), logarithm(x, is_bad))[1])
    assert only_finding(snapshot, "non_finite")["step"] == BAD_STEP and calls.item() == 16


def test_an_input_that_the_model_spoils_in_place_is_not_blamed(run):
    run.start_agent()
    model = nn.Sequential(Function(torch.Tensor.log_), Net())
    train_step(model, sgd(model))
    assert "input" not in only_finding(run.finish(), "non_finite")["message"]


def test_a_value_that_the_job_makes_between_two_calls_is_not_blamed_on_the_batch(run):
    run.start_agent()
    model = Net()
    hidden = model.stem(torch.randn(4, 8)).sqrt()
    model.head(hidden).sum().backward()  # cause
    sgd(model).step()
    finding = only_finding(run.finish(), "non_finite")
    assert "between modules" in finding["message"] and names_the_cause(finding)
