"""Takes checksums of weights and batches, which the supervisor compares between replicas.

Every rank takes them at the same steps, so the job needs no collective for this.
"""

from __future__ import annotations

import math
import weakref
import zlib
from typing import Any

import torch

from ..model.mesh import rank_and_world
from ..model.tree import Node
from ..probes.dispatch import unseen
from ..runtime import tensors
from ..runtime.connection import real
from ..runtime.guard import guarded
from ..runtime.imports import after_import
from ..runtime.wrapping import around, existing, on_creation
from ..tracking.step import Step
from .check import Check

_PARAMETERS = 64
_VALUES_OF_A_PARAMETER = 16
_INPUTS = 8
_VALUES_OF_AN_INPUT = 512


class ReplicaChecksums(Check):
    rare_moments = ("before_call", "end_step")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._ddp: weakref.WeakSet[Any] = weakref.WeakSet()
        self._inputs: list[Any] = []
        #: Ranks that were joined late may have begun to count at different steps.
        self._has_uneven_steps = existing.is_late
        self._has_begun = False

    def install(self) -> None:
        if torch.distributed.is_available():
            on_creation(torch.nn.parallel.DistributedDataParallel, self._ddp.add)
            after_import("torch.distributed.algorithms.join", guarded(self._watch_join))

    def _watch_join(self, module: Any) -> None:
        """Under `Join` a rank that runs out of data stops counting steps, so numbers disagree."""
        around(module.Join, "__enter__", lambda _: setattr(self, "_has_uneven_steps", True))

    def before_call(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        step = self.tracker.step
        if rank_and_world()[1] == 1:
            return
        if not self._has_begun:
            self._has_begun = True
            step.when_read.append((self._send, 0, self._weights(), []))
        for tensor in tensors.within([args, kwargs]):
            if len(self._inputs) < _INPUTS and tensors.is_dense(tensor):
                self._inputs.append(_copy(tensor, _VALUES_OF_AN_INPUT))

    def end_step(self, step: Step) -> None:
        if rank_and_world()[1] > 1:
            step.when_read.append((self._send, step.number, self._weights(), self._inputs))
            self._inputs = []

    def _weights(self) -> list[Any]:
        """Copies some values of the parameters that every replica should hold alike."""
        models, parameters = self.tracker.models, []
        for ddp in sorted(self._ddp, key=lambda it: len(it._module_parameters)):
            parameters += ddp._module_parameters
        if not self._ddp and models.sharding() is None:
            parameters = [p for node in models.nodes for p in node.own_parameters()]
        dense = [p for p in parameters if p.requires_grad and tensors.is_dense(p)]
        chosen = dense[:: -(len(dense) // _PARAMETERS + 1)]
        return [_copy(p, _VALUES_OF_A_PARAMETER) for p in chosen if p.is_floating_point()]

    def _first_replica(self) -> int | None:
        """The lowest rank among this rank's replicas, or `None` if they cannot be told."""
        distributed, models = torch.distributed, self.tracker.models
        if self._has_uneven_steps or not (
            distributed.is_available() and distributed.is_initialized()
        ):
            return None
        if self._ddp:
            firsts = {
                min(distributed.get_process_group_ranks(it.process_group)) for it in self._ddp
            }
            return firsts.pop() if len(firsts) == 1 else None
        if models.is_data_parallel is not None:
            return 0 if models.is_data_parallel else None
        # Other kinds of parallelism make groups, talk inside modules, or distribute the tensors.
        parameters = (p for node in models.nodes for p in node.own_parameters())
        is_whole = not self.tracker.splits_model and all(map(tensors.is_dense, parameters))
        has_one_group = len(distributed.distributed_c10d._world.pg_map) == 1
        return 0 if has_one_group and (is_whole or models.sharding()) else None

    def _send(self, number: int, weights: list[Any], inputs: list[Any]) -> None:
        first = self._first_replica()
        values = [
            value for copy in weights if copy is not None for value in copy.flatten().tolist()
        ]
        is_finite = bool(values) and all(map(math.isfinite, values))
        batch = repr([copy.tolist() for copy in inputs if copy is not None])
        checksum = {
            "step": number,
            "first_replica": first,
            "has_ddp": bool(self._ddp),
            "weights": [real(sum(values)), real(sum(map(abs, values)))] if is_finite else None,
            "batch": zlib.crc32(batch.encode()) if batch != "[]" else None,
        }
        self.offer({"checksum": checksum})


def _copy(tensor: Any, count: int) -> Any:
    with unseen():
        return tensors.to_host(tensors.spread(tensor, count))
