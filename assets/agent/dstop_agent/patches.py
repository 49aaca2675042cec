"""Wraps the few entry points of torch through which every job goes.

Hooks on the modules would do for some of this, but they would be copied and pickled with the
model, steer `nn.TransformerEncoderLayer` off its fast path, and be traced by `torch.compile`.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from . import libraries
from .agent import Agent
from .health import frames
from .health.heartbeat import heartbeat
from .health.link import link
from .integrations import hosts, phases, undispatched
from .runtime import undo
from .runtime.guard import fail, guarded, is_capturing, is_profiled, set_compiler, shielded, switch
from .runtime.wrapping import around, on_creation
from .tracking.tracker import Place


def install(agent: Agent) -> None:
    _module_calls(agent)
    _backward(agent)
    _updates(agent)
    _data(agent)
    agent.replicas.install()
    agent.cuda_graphs.install(agent.wake)
    for part in agent.integrations:
        part.install()
    undispatched.install(agent.operations)
    phases.install(agent.tracker)
    libraries.install(agent)
    agent.checks.run("install")
    _process_group(agent.socket)


def _module_calls(agent: Agent) -> None:
    """Patches `Module.__call__` by hand, not with `around`, because this is the hot path."""
    tracker, replicas, call = agent.tracker, agent.replicas, torch.nn.Module.__call__

    is_torchs = getattr(call, "__name__", None) == "_wrapped_call_impl" and not hasattr(
        call, "__wrapped__"
    )
    enter_with_care, leave_with_care = guarded(agent.regions.enter), guarded(agent.regions.leave)

    @functools.wraps(call)
    def watched_call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return call(self, *args, **kwargs)
        # Doing what torch's own function does saves its frame, so a model can recurse as deeply.
        if is_torchs:
            run = self._call_impl if self._compiled_call_impl is None else self._compiled_call_impl
        else:
            run = functools.partial(call, self)
        if not (tracker.watching and switch.on):
            try:
                return run(*args, **kwargs)
            except Exception as error:
                switch.on_job_error(error)
                raise
        entered = output = None
        is_copy = tracker.step.is_replicated and "_is_replica" in self.__dict__
        follower: Any = replicas if is_copy else tracker
        compiler = set_compiler(None)
        needs_care = compiler is not None or tracker.in_region or is_profiled()
        try:
            if needs_care:
                entered = enter_with_care(follower, self, args, kwargs, compiler is not None)
            else:
                entered = follower.enter(self, args, kwargs)
        except Exception as error:
            fail(error)
        finally:
            if compiler is not None and not (entered and entered.is_uncompiled):
                set_compiler(compiler)
        try:
            output = run(*args, **kwargs)
            return output
        except Exception as error:
            switch.on_job_error(error)
            raise
        finally:
            try:
                if entered is not None and switch.on:
                    (leave_with_care if needs_care else follower.leave)(entered, output)
            except Exception as error:
                fail(error)
            finally:
                if compiler is not None:
                    set_compiler(compiler)

    undo.replace(torch.nn.Module, "__call__", shielded(watched_call))


def _backward(agent: Agent) -> None:
    def begin(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not agent.tracker.is_ours() or agent.connect() is None:
            return None
        gradients, keeps_graph, builds_graph, inputs = args[:4]
        # A functional loop takes its weights' gradients with `autograd.grad`, and so does the
        # warm-up before a CUDA graph's capture, which is no step.
        is_final = kwargs.get("accumulate_grad", False) or (
            not keeps_graph
            and any(isinstance(it, torch.nn.Parameter) for it in inputs)
            and not any(it.f_code.co_name == "make_graphed_callables" for it, _ in frames.here())
        )
        return agent.backward.begin(outputs, gradients, builds_graph, is_final)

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

    undo.on_leaving(register_optimizer_step_pre_hook(guarded(updating)).remove)
    undo.on_leaving(register_optimizer_step_post_hook(guarded(updated)).remove)

    def made_optimizer(optimizer: Any) -> None:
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

    on_creation(torch.optim.Optimizer, made_optimizer)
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
        place = tracker.hide()  # Transforms are often modules, but no part of the model.
        tracker.move("data", None)
        return place

    def end(place: Place, result: Any) -> None:
        tracker.restore(place)

    # Each epoch's `iter` starts the workers.
    around(torch.utils.data.DataLoader, "__iter__", begin, end)
    around(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", begin, end)


def _process_group(socket: str) -> None:
    """Makes a process known as a rank before it waits for the others, where it may hang."""

    def begin(*args: Any, **kwargs: Any) -> bool:
        if (rank := kwargs.get("rank", args[4] if len(args) > 4 else -1)) >= 0:
            link.send({"rank": rank})
        heartbeat.start()
        return True

    def end(token: bool, result: None) -> None:
        if torch.distributed.is_initialized():
            link.send({"rank": torch.distributed.get_rank()})
            hosts.meet(socket)

    if torch.distributed.is_available():
        around(torch.distributed, "init_process_group", begin, end)
        end(True, None)
