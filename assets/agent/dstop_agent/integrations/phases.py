"""Times saving and compiling as phases of their own."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..runtime.guard import guarded
from ..runtime.imports import after_import
from ..runtime.wrapping import around
from ..tracking.tracker import Tracker

#: By module, the functions that write a checkpoint; a method is given as `Class.method`.
_SAVING = {
    "safetensors.torch": ["save_file", "save_model"],
    "torch.distributed.checkpoint.state_dict_saver": ["save", "async_save"],
    "torch.distributed.checkpoint.state_dict": ["get_state_dict"],
    "transformers.trainer": ["Trainer._save_checkpoint", "Trainer.save_model"],
    "transformers.modeling_utils": ["PreTrainedModel.save_pretrained"],
    "accelerate.accelerator": ["Accelerator.save_state"],
    "deepspeed.runtime.engine": ["DeepSpeedEngine.save_checkpoint"],
    "lightning.pytorch.trainer.trainer": ["Trainer.save_checkpoint"],
    "pytorch_lightning.trainer.trainer": ["Trainer.save_checkpoint"],
}


def install(tracker: Tracker) -> None:
    def begin(phase: str, *args: Any, **kwargs: Any) -> Any:
        if not tracker.is_ours():
            return None
        resumed = tracker.phase, tracker.owner
        tracker.move(phase, None)
        return resumed

    def end(resumed: Any, result: Any) -> None:
        tracker.move(*resumed)

    def watch_saving(names: list[str], module: Any) -> None:
        for name in names:
            kind, _, function = name.rpartition(".")
            if hasattr(owner := getattr(module, kind, None) if kind else module, function):
                around(owner, function, functools.partial(begin, "checkpoint"), end)

    def watch_compiling(module: Any) -> None:
        """Patches the handler, since `torch.compiler.reset` would drop registered callbacks."""
        handler, open_phases = module.CompilationCallbackHandler, []

        def started(*args: Any) -> None:
            open_phases.append(begin("compile"))

        def ended(*args: Any) -> None:
            if open_phases and (resumed := open_phases.pop()) and tracker.is_ours():
                end(resumed, None)

        around(handler, "run_start_callbacks", started)
        around(handler, "run_end_callbacks", ended)

    watch_saving(["save"], torch)
    for name, functions in _SAVING.items():
        after_import(name, guarded(functools.partial(watch_saving, functions)))
    after_import("torch._dynamo.callback", guarded(watch_compiling))
