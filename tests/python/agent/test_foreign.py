"""The job's own hooks: listed, judged and left alone."""

import functools

import torch
from torch import nn

from support import linear, trainer

BATCH = torch.ones(4, 8)


def note(*arguments):
    pass


def labelled(label):
    return lambda *arguments: note(label)


def test_every_hook_is_listed_in_firing_order_with_its_source(run):
    model = nn.Sequential(linear(), linear())
    layer = model[1]
    layer.register_full_backward_hook(note)
    layer.register_forward_hook(labelled("last"))
    layer.register_forward_hook(functools.partial(note, 1), prepend=True)
    layer.register_forward_pre_hook(note)
    layer.weight.register_hook(note)
    layer.weight.register_post_accumulate_grad_hook(note)
    layer.forward = functools.partial(nn.Linear.forward, layer)
    nn.modules.module.register_module_forward_hook(note)
    run.start_agent()
    step = trainer(model, BATCH)
    run.order(step, "detach", "all", "**")
    snapshot = run.finish()
    hooks = snapshot.hooks("foreign")
    assert [(hook["module"], hook["kind"], hook["function"]) for hook in hooks] == [
        ("", "global_forward", "note"),
        ("1", "forward_pre", "note"),
        ("1", "forward_wrapper", "Linear.forward"),
        ("1", "forward", "note"),
        ("1", "forward", "labelled.<locals>.<lambda>"),
        ("1", "backward", "note"),
        ("1", "tensor", "note"),
        ("1", "post_accumulate", "note"),
    ]
    assert hooks[0]["source"] == f"{__file__}:{note.__code__.co_firstlineno}"
    assert hooks[0]["calls"] is None and len(layer._forward_hooks) == 2
    assert not snapshot.findings("duplicate_hook") + snapshot.findings("hook_growth")


def test_a_hook_that_reached_a_shared_module_through_each_parent_is_a_duplicate(run):
    shared = nn.GELU()
    model = nn.Sequential(*(nn.Sequential(linear(), shared) for _ in range(3)))
    handles = [block[1].register_forward_hook(labelled("same")) for block in model]
    for label in ("one", "other"):
        model[0][0].register_forward_hook(labelled(label))
    run.start_agent()
    step = trainer(model, BATCH)
    (finding,) = run.until(step, lambda now: now.findings("duplicate_hook")).findings(
        "duplicate_hook"
    )
    assert finding["module"] == "0.1" and "3 times" in finding["message"]
    for handle in handles[1:]:
        handle.remove()
    run.until(step, lambda now: not now.findings("duplicate_hook"))


def test_hooks_that_keep_growing_are_found_but_passing_ones_are_not(run):
    model = nn.Sequential(linear(), linear())
    run.start_agent()
    step = trainer(model, BATCH)
    for number in range(8):
        model[0].register_forward_hook(labelled(number))
        with model[1].register_forward_hook(labelled(number)):
            step()
    (finding,) = run.finish().findings("hook_growth")
    assert finding["module"] == "0" and "from 1 to 8" in finding["message"]
