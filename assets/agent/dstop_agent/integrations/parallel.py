"""Learns the job's groups from torch's parallel wrappers, and follows DDP and pipeline stages."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from ..model.graph import nodes_behind
from ..model.mesh import ranks_of
from ..runtime.guard import guarded
from ..runtime.imports import after_import
from ..runtime.wrapping import around, on_creation
from ..tracking.backward import Backward
from ..tracking.step import Collective
from ..tracking.tracker import Place, Tracker
from .collectives import Collectives


class Parallel:
    def __init__(self, tracker: Tracker, backward: Backward, collectives: Collectives) -> None:
        self._tracker = tracker
        self._backward = backward
        self._collectives = collectives
        self._ddp: weakref.WeakSet[Any] = weakref.WeakSet()
        backward.begin_reduction = self._begin_reduction

    def install(self) -> None:
        if not torch.distributed.is_available():
            return
        on_creation(torch.nn.parallel.DistributedDataParallel, self._made_ddp)
        after_import("torch.distributed.device_mesh", guarded(self._watch_meshes))
        after_import("torch.distributed.pipelining.stage", guarded(self._watch_stages))

    def _made_ddp(self, ddp: Any) -> None:
        if (group := vars(ddp).get("process_group")) is not None:
            self._tracker.mesh.declare("data", ranks_of(group))
            self._ddp.add(ddp)

    def _begin_reduction(self, outputs: Any) -> Collective | None:
        """Books the all-reduces of DDP, which start from C++, as one of all its gradients."""
        if not self._ddp:
            return None
        tracker, found = self._tracker, None
        # DDP sets this in each forward pass after which it will reduce.
        syncing = [ddp for ddp in self._ddp if ddp.require_forward_param_sync]
        if len(syncing) > 1 and tracker.step.is_sampled:
            ends = (it for node in nodes_behind(outputs) for it, _ in node.next_functions)
            reached = {id(getattr(it, "variable", None)) for it in ends}
            syncing = [it for it in syncing if reached.intersection(map(id, it._module_parameters))]
        for ddp in syncing:
            found = self._collectives.describe("all_reduce", ddp.process_group)
            # A communication hook in Python makes calls of its own, which are seen.
            if tracker.step.is_sampled and not getattr(ddp, "_comm_hooks", None):
                trained = (p for p in ddp._module_parameters if p.requires_grad)
                size = sum(p.numel() * p.element_size() for p in trained)
                tracker.step.note_traffic(found, tracker.models.nodes[0], size)
        return found

    def _watch_meshes(self, module: Any) -> None:
        def made(mesh: Any) -> None:
            if getattr(mesh, "_dim_group_names", None) or getattr(mesh, "_dim_group_infos", None):
                self._tracker.mesh.declare_names(mesh)

        on_creation(module.DeviceMesh, made)

    def _watch_stages(self, module: Any) -> None:
        tracker, base = self._tracker, module._PipelineStageBase

        def made(stage: Any) -> None:
            if hasattr(stage, "group_rank"):
                tracker.mesh.declared["pipeline"] = ranks_of(stage.group)
                tracker.models.is_pipelined = True

        def forward(stage: Any, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> None:
            tracker.next_chunk = (fwd_chunk_id, stage.is_first)

        def backward(stage: Any, bwd_chunk_id: int, loss: Any = None, *a: Any, **k: Any) -> None:
            tracker.step.chunk = bwd_chunk_id
            if stage.has_backward:
                self._backward.announced = (loss, None)

        def weights(stage: Any, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> None:
            tracker.step.chunk = bwd_chunk_id

        def hide(*args: Any, **kwargs: Any) -> Place:
            """A stage runs its model once only to learn the shapes."""
            return tracker.hide()

        on_creation(base, made)
        around(base, "forward_one_chunk", forward)
        around(base, "backward_one_chunk", backward)
        if hasattr(base, "backward_weight_one_chunk"):
            around(base, "backward_weight_one_chunk", weights)
        if hasattr(stage := getattr(module, "PipelineStage", None), "_shape_inference"):
            around(stage, "_shape_inference", hide, lambda place, _: tracker.restore(place))
