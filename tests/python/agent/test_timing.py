"""The phases of every step, and the choice of the steps whose modules are timed."""

import random
import time
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

from dstop_agent.tracking.sampling import Sampler, chosen_in
from support import Calls, linear, trainer

PAUSE_NS = 5_000_000
BATCH = torch.ones(4, 8)


def pause():
    time.sleep(PAUSE_NS / 1e9)


class SlowNowAndThen(IterableDataset):
    def __iter__(self):
        for number in range(1, 101):
            if number % 4 == 1:
                pause()
            yield BATCH


@pytest.mark.parametrize("hooks", ["attached", "detached"])
def test_every_step_has_its_phases_and_they_add_up(run, hooks):
    block = nn.Sequential(linear(), nn.Tanh())
    model = Calls(lambda m, x: checkpoint(m.block, x, use_reentrant=False), block=block)
    run.start_agent()
    step = trainer(model, BATCH)
    if hooks == "detached":
        run.order(step, "detach", "all", "**")
    for _ in DataLoader(SlowNowAndThen(), None):
        step()
    steps = run.finish()["steps"][-100:]
    assert len(steps) == 100
    for row in steps[1:]:
        assert set(row["phases"]) == {
            "data",
            "forward",
            "recompute",
            "backward",
            "optimizer",
            "other",
        }
        assert sum(row["phases"].values()) == row["time_ns"]
        assert 0 < row["overhead_ns"] <= row["phases"]["other"]
    assert all(row["phases"]["data"] >= 0.9 * PAUSE_NS for row in steps[4::4])


def test_starting_an_epoch_is_waiting_on_data(run):
    class SlowToStart(IterableDataset):
        def __iter__(self):
            pause()
            return iter([BATCH])

    run.start_agent()
    step = trainer(linear(), BATCH)
    for _ in range(3):
        for _ in DataLoader(SlowToStart(), None):
            step()
    assert run.finish()["steps"][-1]["phases"]["data"] >= 0.9 * PAUSE_NS


def test_the_agents_own_time_is_told_apart_from_the_jobs(run):
    run.start_agent()
    from dstop_agent.probes import flops

    flops.FORMULAS["mm"] = lambda args, result: pause() or 0
    trainer(linear(), BATCH)()
    [row] = run.finish()["steps"]
    assert row["phases"]["other"] >= row["overhead_ns"] >= 2 * PAUSE_NS


def test_too_high_an_estimate_of_the_agents_time_leaves_each_module_its_operations(run):
    run.start_agent()
    from dstop_agent.probes import host

    host.detour_ns = lambda: 10**9
    step = trainer(nn.Sequential(linear(), linear()), BATCH)
    for _ in range(3):
        step()
    times = run.finish().rows["0"]["time_ns"]
    assert times["forward"] > 0 and times["backward"] > 0


def test_a_step_that_holds_a_long_evaluation_keeps_its_phases(run):
    model = Calls(lambda m, x: m.layer(x), layer=linear())
    run.start_agent()
    from dstop_agent.probes import timeline

    timeline._SAMPLED_MARKS = 100
    step = trainer(model, BATCH)
    step()
    slow = model.layer.register_forward_hook(lambda *arguments: pause())
    with torch.no_grad():
        model(BATCH)
        slow.remove()
        for _ in range(2_000):
            model(BATCH)
    step()
    row = run.finish()["steps"][-1]
    assert row["phases"]["forward"] >= PAUSE_NS and sum(row["phases"].values()) == row["time_ns"]


@pytest.mark.parametrize("stride", [2, 8, 64])
@pytest.mark.parametrize("period", [2, 3, 4, 16, 64])
def test_samples_fall_evenly_on_every_part_of_a_cycle(stride, period):
    state = random.getstate()
    chosen = [chosen_in(block, stride) for block in range(1, 2_049)]
    assert [step // stride for step in chosen] == list(range(1, 2_049))
    places = Counter(step % period for step in chosen)
    expected = len(chosen) / period
    assert all(abs(places[place] - expected) < 4 * expected**0.5 for place in range(period))
    assert random.getstate() == state


def test_ranks_with_different_strides_share_steps():
    chosen = [{chosen_in(block, 2**k) for block in range(4_096 >> k)} for k in range(8)]
    assert all(rare < frequent for frequent, rare in zip(chosen, chosen[1:]))


@pytest.mark.parametrize(
    ("times_ms", "stride"),
    [
        pytest.param([1] * 500, 128, id="fast"),
        pytest.param([1, 1, 1, 137] * 125, 4, id="uneven"),
        pytest.param([1] * 500 + [500] * 3, 1, id="grown slow"),
        pytest.param([60_000] + [1] * 500, 128, id="after a compilation"),
    ],
)
def test_the_stride_gives_at_most_ten_samples_a_second(times_ms, stride):
    sampler = Sampler()
    for time_ms in times_ms:
        sampler.note_step(time_ms * 1_000_000)
    assert sampler.stride == stride
