"""Jobs that run on and learn wrongly, each beside a healthy twin."""

import pytest
import torch
from torch import nn

from faults import Function, Net, names_the_cause, only_finding, sgd, train_step


def train(run, model, optimizer, steps=120):
    run.start_agent()
    for _ in range(steps):
        train_step(model, optimizer)
    return run.finish()


def test_a_module_that_came_after_the_optimizer_is_not_updated(run):
    model = Net()
    optimizer = sgd(model)
    model.blocks[1] = Net().blocks[0]
    finding = only_finding(train(run, model, optimizer), "not_updated")
    assert (finding["module"], finding["rank"]) == ("blocks.1", 0)


def test_parameters_that_are_updated_by_hand_or_seldom_are_healthy(run):
    run.start_agent()
    model = Net()
    often, seldom = sgd(model.blocks), sgd(model.stem)
    for step in range(120):
        train_step(model, often)
        for parameter in model.head.parameters():
            parameter.data -= 1e-2 * parameter.grad
        model.head.zero_grad()
        if step % 50 == 49:
            seldom.step()
            seldom.zero_grad()
    assert run.finish()["findings"] == []


def test_a_detach_cuts_off_all_before_it(run):
    model = Net()
    model.blocks.insert(1, Function(torch.Tensor.detach))
    snapshot = train(run, model, sgd(model))
    assert [(it["kind"], it["module"]) for it in snapshot["findings"]] == [
        ("no_gradient", "stem"),
        ("no_gradient", "blocks.0"),
    ]


def test_idle_experts_and_a_head_that_is_used_once_are_healthy(run):
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.routes, self.rare = nn.ModuleList([Net(), Net(), Net()]), Net()
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            return self.rare(x) if self.calls == 37 else self.routes[self.calls % 2](x)

    model = Routed()
    assert train(run, model, sgd(model), steps=150)["findings"] == []


@pytest.mark.parametrize("clearing", ["never", "zero_grad", "zero_", "data"])
def test_gradients_are_stale_only_if_nothing_clears_them(run, clearing):
    run.start_agent()
    model = Net()
    optimizer = sgd(model)
    for _ in range(30):
        for _ in range(2):
            model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()  # cause
        if clearing.startswith("zero"):
            optimizer.zero_grad(set_to_none=clearing == "zero_grad")
        for parameter in model.parameters() if clearing == "data" else ():
            parameter.grad.data.zero_()
    if clearing == "never":
        assert names_the_cause(only_finding(run.finish(), "stale_gradients"))
    else:
        assert run.finish()["findings"] == []


def test_a_gan_is_healthy(run):
    run.start_agent()
    maker, critic = nn.Sequential(Net(), nn.Linear(1, 8)), Net()
    of_maker, of_critic = sgd(maker), sgd(critic)
    for _ in range(120):
        fake = maker(torch.randn(4, 8))
        of_critic.zero_grad()
        (critic(fake.detach()) - critic(torch.randn(4, 8))).tanh().mean().backward()
        of_critic.step()
        critic.eval()
        of_maker.zero_grad()
        (-critic(fake)).tanh().mean().backward()
        of_maker.step()
        critic.train()
    assert run.finish()["findings"] == []


@pytest.mark.parametrize("goes_back", [False, True])
def test_training_on_after_an_evaluation_needs_train(run, goes_back):
    run.start_agent()
    model = Net()
    optimizer = sgd(model)
    for step in range(1, 60):
        train_step(model, optimizer)
        if step == 20:
            model.eval()  # cause
            with torch.no_grad():
                model(torch.ones(1, 8))
            model.train() if goes_back else None
    snapshot = run.finish()
    assert snapshot["steps"][20]["phases"]["evaluation"] > 0
    if goes_back:
        assert snapshot["findings"] == []
    else:
        finding = only_finding(snapshot, "eval_mode")
        assert names_the_cause(finding) and finding["step"] == 21


@pytest.mark.parametrize("frozen", ["backbone", "batch norm"])
def test_frozen_parts_in_evaluation_mode_are_healthy(run, frozen):
    model = Net()
    if frozen == "backbone":
        model.requires_grad_(False).eval()
        model.head.requires_grad_(True)
    else:
        model.blocks[0].norm = nn.BatchNorm1d(8).eval()
    assert train(run, model, sgd(model))["findings"] == []
