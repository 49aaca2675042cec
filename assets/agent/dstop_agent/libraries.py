"""Patches DeepSpeed and the Hugging Face Trainer, for the details that only they know."""

from __future__ import annotations

from typing import Any

from .agent import Agent
from .probes.host import rank_and_world
from .runtime.guard import guarded
from .runtime.imports import after_import
from .runtime.wrapping import around


def install(agent: Agent) -> None:
    after_import("deepspeed.runtime.engine", guarded(lambda module: _deepspeed(agent, module)))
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

    around(module.DeepSpeedEngine, "backward", backward)
    around(module.DeepSpeedEngine, "_take_model_step", begin_update, end_update)


def _trainer(agent: Agent, module: Any) -> None:
    def train_begin(handler: Any, arguments: Any, state: Any, *args: Any, **kwargs: Any) -> None:
        done = agent.steps_done()
        agent.run_info["total_steps"] = max(done + int(state.max_steps - state.global_step), 0)

    around(module.CallbackHandler, "on_train_begin", train_begin)
