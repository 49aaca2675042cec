"""Patches DeepSpeed and the Hugging Face Trainer, for the details that only they know."""

from __future__ import annotations

from typing import Any

import torch

from .agent import Agent
from .model.mesh import rank_and_world, ranks_of
from .runtime import undo
from .runtime.guard import guarded
from .runtime.imports import after_import
from .runtime.wrapping import around, existing, on_creation


def install(agent: Agent) -> None:
    after_import("deepspeed.runtime.engine", guarded(lambda module: _deepspeed(agent, module)))
    after_import("deepspeed.runtime.pipe.engine", guarded(lambda module: _pipeline(agent, module)))
    after_import("transformers.trainer_callback", guarded(lambda module: _trainer(agent, module)))


def _deepspeed(agent: Agent, module: Any) -> None:
    """Patches DeepSpeed's engine, which scales the loss and may skip or repeat optimizer steps."""
    updates = agent.updates

    def backward(engine: Any, loss: Any, *args: Any, **kwargs: Any) -> None:
        updates.has_optimizer = True
        agent.tracker.scales_loss = bool(engine.fp16_enabled())
        agent.models.is_data_parallel = (
            engine.dp_world_size == engine.world_size == rank_and_world()[1]
        )
        if (numerics := agent.tracker.step.numerics) is not None and engine.fp16_enabled():
            numerics.loss_scale = getattr(engine.optimizer, "loss_scale", None)
        divides = kwargs.get("scale_wrt_gas", True)
        agent.backward.announced = (
            loss,
            1 / engine.gradient_accumulation_steps() if divides else 1,
        )

    def begin_update(engine: Any, *args: Any, **kwargs: Any) -> Any:
        updates.begin(engine.optimizer)
        return engine

    def end_update(engine: Any, result: Any) -> None:
        stage = int(engine.zero_optimization_stage())
        agent.run_info["sharding"] = f"ZeRO-{stage}"
        step = agent.tracker.step
        step.skipped = bool(getattr(engine.optimizer, "overflow", False))
        step.note_norm(engine.get_global_grad_norm())
        updates.end(engine.optimizer)

    def made(engine: Any) -> None:
        if (group := vars(engine).get("data_parallel_group")) is not None:
            agent.tracker.mesh.declare("data", ranks_of(group))

    def loaded(engine: Any, result: Any) -> None:
        agent.resumption.announced = int(engine.global_steps)

    on_creation(module.DeepSpeedEngine, made)
    around(module.DeepSpeedEngine, "load_checkpoint", lambda engine, *a, **k: engine, loaded)
    around(module.DeepSpeedEngine, "backward", backward)
    around(module.DeepSpeedEngine, "_take_model_step", begin_update, end_update)


def _pipeline(agent: Agent, module: Any) -> None:
    """DeepSpeed's schedule takes the micro-batches in order, so counting gives their numbers."""
    tracker, engine_class = agent.tracker, module.PipelineEngine

    def made(engine: Any) -> None:
        if (grid := vars(engine).get("grid")) is not None:
            tracker.mesh.declared["pipeline"] = list(grid.pp_group)
            tracker.mesh.declare("tensor", list(grid.slice_group))
            agent.updates.has_optimizer = tracker.models.is_pipelined = True

    def forward(engine: Any, buffer_id: int) -> None:
        if torch.is_grad_enabled():
            tracker.next_chunk = (tracker.step.chunks, engine.is_first_stage())

    def backward(engine: Any, buffer_id: int) -> None:
        tracker.step.chunk, agent.backward.announced = tracker.step.micro_batches, (None, None)

    on_creation(engine_class, made)
    # The schedule calls these through a table, which holds the functions themselves.
    table = dict(engine_class._INSTRUCTION_MAP)
    undo.replace(engine_class, "_INSTRUCTION_MAP", table)
    for name, before in (("_exec_forward_pass", forward), ("_exec_backward_pass", backward)):
        original = getattr(engine_class, name)
        around(engine_class, name, before)
        table.update({key: getattr(engine_class, name) for key in table if table[key] is original})


def _trainer(agent: Agent, module: Any) -> None:
    def train_begin(handler: Any, arguments: Any, state: Any, *args: Any, **kwargs: Any) -> None:
        agent.resumption.announced, agent.backward.sums_losses = int(state.global_step), True
        done = agent.steps_done()
        agent.run_info["total_steps"] = max(done + int(state.max_steps - state.global_step), 0)

    around(module.CallbackHandler, "on_train_begin", train_begin)
    for state in existing.of(module.TrainerState):
        if 0 < state.global_step < state.max_steps or (state.max_steps and state.epoch == 0):
            agent.backward.sums_losses, agent.run_info["total_steps"] = True, int(state.max_steps)
            agent.resumption.trainer_state = state
