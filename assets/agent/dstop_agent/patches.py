"""Wraps the few entry points of torch through which every job goes.

Hooks on the modules would do for some of this, but they would be copied and pickled with the
model, steer `nn.TransformerEncoderLayer` off its fast path, and be traced by `torch.compile`.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from . import libraries
from .agent import Agent
from .health.heartbeat import heartbeat
from .health.link import link
from .integrations import collectives, phases
from .runtime.guard import fail, guarded, is_capturing, shield_from, shielded, switch
from .runtime.imports import after_import
from .runtime.wrapping import around
from .tracking.tracker import Place


def install(agent: Agent) -> None:
    _module_calls(agent)
    _backward(agent)
    _updates(agent)
    _data(agent)
    agent.replicas.install()
    agent.cuda_graphs.install(agent.wake)
    collectives.install(agent.tracker)
    phases.install(agent.tracker)
    libraries.install(agent)
    agent.checks.run("install")
    _process_group()
    after_import("torch._dynamo.eval_frame", guarded(lambda module: _compiled(agent, module)))


def _module_calls(agent: Agent) -> None:
    """Patches `Module.__call__` by hand, not with `around`, because this is the hot path."""
    tracker, replicas, call = agent.tracker, agent.replicas, torch.nn.Module.__call__

    @functools.wraps(call)
    def watched_call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return call(self, *args, **kwargs)
        if not (tracker.watching and switch.on):
            try:
                return call(self, *args, **kwargs)
            except Exception as error:
                switch.on_job_error(error)
                raise
        entered = output = None
        is_copy = tracker.step.is_replicated and "_is_replica" in self.__dict__
        follower: Any = replicas if is_copy else tracker
        try:
            entered = follower.enter(self, args, kwargs)
        except Exception as error:
            fail(error)
        try:
            output = call(self, *args, **kwargs)
            return output
        except Exception as error:
            switch.on_job_error(error)
            raise
        finally:
            try:
                if entered is not None and switch.on:
                    follower.leave(entered, output)
            except Exception as error:
                fail(error)

    torch.nn.Module.__call__ = shielded(watched_call)  # type: ignore[method-assign]


def _backward(agent: Agent) -> None:
    def begin(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not agent.tracker.is_ours() or agent.connect() is None:
            return None
        gradients, _, builds_graph = args[:3]
        accumulates = kwargs.get("accumulate_grad", False)
        return agent.backward.begin(outputs, gradients, builds_graph, accumulates)

    def end(running: Any, result: Any) -> None:
        agent.backward.end(running)
        if running.ends_micro_batch:
            agent.check("after_backward")
            agent.updates.after_backward()

    around(torch.autograd, "_engine_run_backward", begin, end)


def _updates(agent: Agent) -> None:
    tracker, updates = agent.tracker, agent.updates

    def updating(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        updates.begin(optimizer, any(map(callable, [*args[1:], kwargs.get("closure")])))

    def updated(optimizer: Any, *arguments: Any) -> None:
        if tracker.is_ours() and not (tracker.passes or is_capturing()):
            agent.check("after_update", optimizer)
        updates.end(optimizer)

    register_optimizer_step_pre_hook(guarded(updating))
    register_optimizer_step_post_hook(guarded(updated))

    def made_optimizer(*args: Any, **kwargs: Any) -> None:
        updates.has_optimizer = True

    def begin_clipping(*args: Any, **kwargs: Any) -> Place | None:
        return updates.enter_phase() if tracker.is_ours() else None

    def end_clipping(place: Place, norm: Any) -> None:
        tracker.restore(place)
        tracker.step.note_norm(norm)

    def scaling(scaler: Any, outputs: Any) -> None:
        tracker.scales_loss |= scaler.is_enabled()
        if agent.backward.announced is None and tracker.is_ours():
            agent.backward.announced = (outputs, None)
        if tracker.step.numerics is not None and scaler.is_enabled():
            # Reading the scale with `get_scale` would wait for the GPU.
            scale = scaler._scale
            tracker.step.numerics.loss_scale = scaler._init_scale if scale is None else scale

    around(torch.optim.Optimizer, "__init__", made_optimizer)
    for name in ("clip_grad_norm_", "get_total_norm"):
        if hasattr(torch.nn.utils, name):
            around(torch.nn.utils, name, begin_clipping, end_clipping)
    around(torch.amp.GradScaler, "scale", scaling)
    around(torch.amp.GradScaler, "step", updates.before_scaler, updates.after_scaler)


def _data(agent: Agent) -> None:
    tracker = agent.tracker

    def begin(loader: Any) -> Place | None:
        if not tracker.is_ours():
            return None
        place = tracker.place()
        tracker.watching = False  # Transforms are often modules, but no part of the model.
        tracker.move("data", None)
        return place

    def end(place: Place, result: Any) -> None:
        tracker.restore(place)

    # Each epoch's `iter` starts the workers.
    around(torch.utils.data.DataLoader, "__iter__", begin, end)
    around(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", begin, end)


def _process_group() -> None:
    """Makes a process known as a rank before it waits for the others, where it may hang."""

    def begin(*args: Any, **kwargs: Any) -> bool:
        if (rank := kwargs.get("rank", args[4] if len(args) > 4 else -1)) >= 0:
            link.send({"rank": rank})
        heartbeat.start()
        return True

    def end(token: bool, result: None) -> None:
        if torch.distributed.is_initialized():
            link.send({"rank": torch.distributed.get_rank()})

    if torch.distributed.is_available():
        around(torch.distributed, "init_process_group", begin, end)


def _compiled(agent: Agent, eval_frame: Any) -> None:
    """Makes every compiled function notify the tracker on entry and exit."""
    shield_from(eval_frame)
    enter, restore = guarded(agent.tracker.enter_compiled), guarded(agent.tracker.restore)

    @shielded
    def step_aside() -> Callable[[], object]:
        place = enter()
        return tuple if place is None else functools.partial(restore, place)

    def add_hook(context: Any, result: Any) -> None:
        context.enter_exit_hooks.append(step_aside)

    around(eval_frame.OptimizeContext, "__init__", lambda context, *a, **k: context, add_hook)
