"""Leaks and failed allocations, with no hook attached."""

import gc
import time
import weakref
from collections import deque

import pytest
import torch

from faults import Function, Net, names_the_cause, only_finding, sgd, train_step

BATCH = torch.ones(2048, 8)


def train(run, after_step=lambda model: None, prepare=lambda model: None):
    """Each output of `blocks.0.up` takes 1 MiB."""
    run.start_agent()
    model = Net(width=32)
    prepare(model)
    optimizer = sgd(model)
    for _ in range(300):
        train_step(model, optimizer, BATCH)
        after_step(model)
        time.sleep(0.002)
    return run.finish()


@pytest.mark.parametrize(
    "keep", [torch.Tensor.detach, lambda y: y.detach().clone(), lambda y: y.detach() * 2]
)
def test_a_hook_that_keeps_an_output_is_a_leak_of_its_module(run, keep):
    kept = []

    def prepare(model):
        model.blocks[0].up.register_forward_hook(lambda _, __, output: kept.append(keep(output)))

    snapshot = train(run, prepare=prepare)
    finding = only_finding(snapshot, "memory_growth")
    assert finding["module"] == "blocks.0.up" and "f32[2048, 128]" in finding["message"]
    assert "graph" not in finding["message"] and "runs out in" in finding["message"]
    assert snapshot["memory"][-1]["resident"] - snapshot["memory"][0]["resident"] > 200 << 20


def test_a_stored_loss_keeps_its_graph(run):
    losses = []
    snapshot = train(run, lambda model: losses.append(model(BATCH[:256]).sum()))
    assert "graph" in only_finding(snapshot, "memory_growth")["message"]


def test_a_queue_that_fills_is_healthy(run):
    kept = deque(maxlen=120)
    snapshot = train(run, lambda _: kept.append(torch.ones(1 << 18)))
    assert snapshot["findings"] == [] and snapshot["ranks"][0]["memory"]["resident"] > 120 << 20


def test_a_failed_allocation_is_reported_even_if_the_job_catches_it(run):
    run.start_agent()
    model, size = Net(), 1

    def positions(x):
        return x + torch.zeros(size, size)[0, 0]  # cause

    model.blocks[1].act = Function(positions)
    optimizer = sgd(model)
    for step in range(20):
        size = 1 << 24 if step == 15 else 1
        try:
            train_step(model, optimizer)
        except RuntimeError:
            continue
    finding = only_finding(run.finish(), "out_of_memory")
    assert (finding["module"], finding["severity"]) == ("blocks.1.act", "warning")
    assert names_the_cause(finding) and "1.00 PiB" in finding["message"]


def test_samples_of_the_stack_keep_no_tensor_alive(run):
    run.start_agent()
    model = Net()
    train_step(model, sgd(model))
    gc.disable()

    def sampled_with_a_tensor():
        tensor = torch.ones(1)
        time.sleep(1.3)
        return weakref.ref(tensor)

    reference = sampled_with_a_tensor()
    time.sleep(0.2)
    assert reference() is None
