"""Finding the model and the end of a step in loops of many shapes."""

import copy
import gc
import multiprocessing
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

from support import Calls, linear, trainer, wait_for

BATCH = torch.ones(4, 8)


def sgd(*models):
    return torch.optim.SGD([p for model in models for p in model.parameters()], lr=0.01)


def test_a_model_is_found_from_its_parts(run):
    model = nn.ModuleDict({"body": nn.Sequential(linear()), "head": linear()})
    criterion = nn.MSELoss()
    run.start_agent()
    optimizer = sgd(model)
    criterion(model["head"](model["body"].forward(BATCH)), BATCH).backward()
    optimizer.step()
    snapshot = run.finish()
    assert list(snapshot.rows) == [path for path, _ in model.named_modules()]
    assert snapshot.flops("body") == (512, 512) and snapshot.flops() == (1024, 1536)


def test_a_scripted_model_is_counted_as_a_whole(run):
    model = torch.jit.script(nn.Sequential(linear(), linear()))
    run.start_agent()
    trainer(model, BATCH)()
    snapshot = run.finish()
    assert sum(snapshot.flops()) == 2_560 and snapshot.flops("0") is None


def test_loss_norm_and_rate_are_those_of_the_job(run):
    model = linear()
    run.start_agent()
    optimizer, expected = sgd(model), []
    for _ in range(3):
        losses = [model(torch.rand(4, 8)).square().mean() for _ in range(2)]
        for loss in losses:
            loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        expected.append((pytest.approx(sum(losses).item() / 2), pytest.approx(norm.item()), 0.01))
    assert [(s["loss"], s["grad_norm"], s["lr"]) for s in run.finish()["steps"]] == expected


def test_two_optimizers_over_one_model_make_one_step(run):
    model = nn.Sequential(linear(), linear())
    run.start_agent()
    optimizers = [sgd(model[0]), sgd(model[1])]
    for _ in range(5):
        model(BATCH).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
    snapshot = run.finish()
    assert (snapshot["step"], sum(snapshot.flops())) == (5, 2_560)


def test_two_models_stand_side_by_side(run):
    generator, critic = nn.Sequential(linear()), linear(8, 1)
    run.start_agent()
    for_generator, for_critic = sgd(generator), sgd(critic)
    for _ in range(5):
        fake = generator(BATCH)
        critic(fake.detach()).sum().backward()
        for_critic.step()
        critic(fake).sum().backward()
        for_generator.step()
    snapshot = run.finish()
    assert list(snapshot.rows) == ["", "Sequential", "Sequential.0", "Linear"]
    assert (snapshot["step"], snapshot.rows[""]["params"]) == (5, 72)
    assert snapshot.flops("Sequential") == (512, 512) and snapshot.flops("Linear") == (128, 192)


@pytest.mark.parametrize(("every", "paths"), [(1, ["", "Linear", "Linear_2"]), (3, [""])])
def test_a_teacher_joins_the_tree_but_a_copy_for_evaluation_does_not(run, every, paths):
    model = linear()
    other = copy.deepcopy(model)
    run.start_agent()
    step = trainer(model, BATCH)
    for number in range(8):
        if number % every == 0:
            with torch.no_grad():
                other(BATCH)
        step()
    assert list(run.finish().rows) == paths


def test_a_loop_with_no_optimizer_steps_at_each_backward(run):
    model = linear()
    run.start_agent()
    for _ in range(4):
        model(BATCH).sum().backward()
        model.weight.data -= 0.01 * model.weight.grad
    snapshot = run.finish()
    assert (snapshot["step"], snapshot.flops()) == (4, (512, 512))


def test_optimizers_that_step_inside_backward_make_one_step(run):
    model = nn.Sequential(linear(), linear())
    run.start_agent()
    optimizers = {p: torch.optim.SGD([p], lr=0.01) for p in model.parameters()}
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: optimizers[p].step())
    for _ in range(4):
        model(BATCH).sum().backward()
    assert run.finish()["step"] == 4


def test_an_optimizer_with_a_closure_makes_one_step(run):
    model = linear()
    run.start_agent()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, lr=1e-3)

    def closure():
        optimizer.zero_grad()
        loss = model(BATCH).square().mean()
        loss.backward()
        return loss

    for _ in range(2):
        optimizer.step(closure)
    snapshot = run.finish()
    assert (snapshot["step"], snapshot.flops()) == (2, (1536, 1536))


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_neither_scales_the_loss_nor_hides_a_skipped_step(run, fused):
    model = linear()
    run.start_agent()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler, losses = torch.amp.GradScaler("cpu"), []
    for batch in (BATCH, BATCH * torch.nan, BATCH):
        optimizer.zero_grad()
        losses.append(model(batch).square().mean())
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    snapshot = run.finish()
    assert snapshot.losses == [losses[0].item(), "NaN", losses[2].item()]
    assert [step["skipped"] for step in snapshot["steps"]] == [False, True, False]


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_is_marked_if_the_scaler_drops_any_of_its_updates(run, fused):
    model = nn.Sequential(linear(), linear())
    run.start_agent()
    optimizers = [torch.optim.AdamW(layer.parameters(), fused=fused) for layer in model]
    scaler, overflowing = torch.amp.GradScaler("cpu"), [[0, 1], [], [0], [], [1], [], [0, 1], []]
    for layers in overflowing:
        model.zero_grad()
        scaler.scale(model(BATCH).mean()).backward()
        for layer in layers:
            model[layer].weight.grad[0, 0] = torch.inf
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
    assert [step["skipped"] for step in run.finish()["steps"]] == list(map(bool, overflowing))


@pytest.mark.parametrize("fused", [False, True])
def test_numerics_are_those_of_the_unscaled_gradients(run, fused):
    model = linear()
    run.start_agent()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=fused)
    scaler = torch.amp.GradScaler("cpu")

    def step():
        optimizer.zero_grad()
        scaler.scale(model(BATCH).mean()).backward()
        scaler.step(optimizer)
        scaler.update()

    run.order(step, "attach", "numerics", "**")
    step()
    numerics = run.finish().rows[""]["numerics"]
    assert numerics["grad_norm"] == pytest.approx(model.weight.grad.norm().item())
    assert numerics["gradient"]["max_abs"] == pytest.approx(1 / model(BATCH).numel())


def test_the_tree_follows_a_model_that_changes(run):
    model = Calls(lambda m, x: m.layer(x), layer=linear())
    run.start_agent()
    optimizer = sgd(model)
    for number in range(6):
        if number == 5:
            model.layer = nn.Sequential(model.layer, nn.LazyLinear(2, bias=False))
        model(BATCH).sum().backward()
        optimizer.step()
    snapshot = run.finish()
    assert list(snapshot.rows) == ["", "layer", "layer.0", "layer.1"]
    assert snapshot.flops("layer.1") == (128, 256) and snapshot.rows[""]["params"] == 80


def test_a_model_that_the_job_drops_is_freed_and_its_successor_shown(run):
    run.start_agent()
    model = nn.Sequential(linear())
    model.register_forward_hook(lambda *arguments, itself=model: None)
    trainer(model, BATCH)()
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None
    step = trainer(linear(8, 2), BATCH)
    step()
    snapshot = run.finish()
    assert (snapshot["step"], list(snapshot.rows), snapshot.flops()) == (2, [""], (128, 128))


def test_a_frozen_model_that_gradients_pass_through_is_watched(run):
    model, image = linear().requires_grad_(False), BATCH.clone().requires_grad_()
    run.start_agent()
    optimizer = torch.optim.SGD([image], lr=0.1)
    model(image).sum().backward()
    optimizer.step()
    assert run.finish().flops() == (512, 512)


def test_processes_that_train_one_after_another_make_one_run(run):
    def train(outputs):
        step = trainer(linear(8, outputs), BATCH)
        for _ in range(3):
            step()

    run.start_agent()
    for outputs in (8, 2):
        process = multiprocessing.get_context("fork").Process(target=train, args=[outputs])
        process.start()
        process.join()
        wait_for(Path(run.socket).with_name("steps-done").exists)
    snapshot = run.finish()
    assert (len(snapshot["steps"]), snapshot["step"], snapshot.flops()) == (6, 6, (128, 128))
