"""What the job logs and how it was set up."""

import argparse
import dataclasses
import weakref

import torch

from support import linear, trainer

BATCH = torch.ones(4, 8)


def test_scalars_reach_the_snapshot_with_the_jobs_own_steps(run):
    from torch.utils.tensorboard import SummaryWriter

    run.start_agent()
    step, writer = trainer(linear(), BATCH), SummaryWriter("board")
    writer.add_scalar("reward", 0.1, 0)
    for number in 10, 20:
        step()
        writer.add_scalar("reward", torch.tensor(number / 4), global_step=number)
        writer.add_scalars("eval", {"f1": float("nan")})
    metrics = run.finish()["metrics"]
    assert [tuple(it.values()) for it in metrics["reward"]] == [(0, 0.1), (10, 2.5), (20, 5)]
    assert metrics["eval/f1"] == [{"step": 1, "value": "NaN"}, {"step": 2, "value": "NaN"}]


@dataclasses.dataclass
class TrainConfig:
    betas: tuple = (0.9, 0.99)
    dtype: torch.dtype = torch.bfloat16


def test_arguments_are_found_without_their_secrets_and_keep_no_tensor_alive(run):
    # pytest makes a function that asserts call `locals()`, and the agent leaves such frames alone.
    def job():
        arguments = argparse.Namespace(lr=1e-3, hub_token="t" * 12, data=BATCH)
        config, large = TrainConfig(), torch.ones(3)
        trainer(linear(), BATCH)()
        reference = weakref.ref(large)
        del large
        return reference() is None and arguments and config

    run.start_agent()
    assert job()
    assert run.finish()["config"] == {
        "arguments": {"lr": 1e-3, "hub_token": "[redacted]", "data": "(Tensor)"},
        "TrainConfig": {"betas": [0.9, 0.99], "dtype": "torch.bfloat16"},
    }


def test_a_dict_of_locals_that_the_job_keeps_stays_as_it_was(run):
    def with_locals(lr):
        config = locals()
        (step := trainer(linear(), BATCH))()
        return config if step else None

    def with_vars(lr):
        config = vars()
        return config if with_locals(lr) == {"lr": lr} else None

    run.start_agent()
    assert with_vars(0.1) == {"lr": 0.1, "with_locals": with_locals}


def test_saves_and_changes_of_hooks_are_milestones(run):
    run.start_agent()
    step = trainer(model := linear(), BATCH)
    for number in range(1, 6):
        step()
        if number == 3:
            torch.save(model.state_dict(), "weights.pt")
    run.order(step, "attach", "memory", "**")
    step()
    save, change = run.finish()["milestones"]
    assert save == {"step": 3, "kind": "save"} and change["kind"] == "hook_change"
