"""What the agent and the supervisor must agree on. `Run.finish` checks each test's messages."""

import json
from pathlib import Path

import jsonschema
import pytest
import torch

from dstop_agent.health import frames
from protocol import EVENT
from support import linear, trainer


@pytest.mark.parametrize("step", [{"time": 1}, {"time_ns": 1.5}, {"samples": -1}])
def test_the_schema_refuses_what_the_supervisor_would_drop(step):
    EVENT.validate({"report": {"steps": [{"time_ns": 1, "phases": {"forward": 1}}]}})
    with pytest.raises(jsonschema.ValidationError):
        EVENT.validate({"report": {"steps": [step]}})


def test_the_agents_messages_are_seen_by_the_check(run):
    run.start_agent()
    trainer(linear(), torch.ones(1, 8))()
    run.finish()
    kinds = {next(iter(sent)) for sent, _ in run.messages.by_shape.values()}
    assert kinds >= {"started", "hello", "modules", "hooks", "report", "device", "details"}


def vectors(name):
    return json.loads((Path(__file__).parents[2] / "vectors" / name).read_text())


def test_the_kinds_of_hook_are_the_engines(run):
    from dstop_agent.model.tree import KINDS

    assert list(KINDS) == vectors("hook_kinds.json")


@pytest.mark.parametrize("file, is_users", vectors("user_files.json"))
def test_the_users_files_are_the_supervisors(file, is_users):
    assert frames.is_users(file) == is_users
