"""Sees when a rank waits for others: in which operation and group, and for how many bytes."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from ..model.mesh import ranks_of
from ..model.tree import Node
from ..probes import dispatch
from ..runtime import tensors
from ..runtime.guard import guarded, is_traced
from ..runtime.wrapping import around
from ..tracking.step import Collective
from ..tracking.tracker import Tracker

#: Maps a word in a method's or operator's name, less underscores, to the operation and phase.
_OPERATIONS = {
    "alltoall": ("all_to_all", "all_to_all"),
    "allgather": ("all_gather", "gather"),
    "allreduce": ("all_reduce", "reduce"),
    "reducescatter": ("reduce_scatter", "reduce"),
    "gather": ("gather", "gather"),
    "scatter": ("scatter", "gather"),
    "reduce": ("reduce", "reduce"),
    "send": ("send", "idle"),
    "recv": ("recv", "idle"),
    "broadcast": ("broadcast", "other"),
    "barrier": ("barrier", "other"),
}
_FUNCTIONAL = ("_c10d_functional::", "_dtensor::shard_dim_alltoall")
_REMEMBERED = 4096


class _Call(NamedTuple):
    collective: Collective
    phase: str
    #: The phase and the module to return to, unless the call is left untimed.
    resumed: tuple[str, Node | None] | None


class Collectives:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        #: The calls that the job has yet to wait for, by their work's id or their result's storage.
        self._unfinished: dict[int, _Call] = {}
        self._last: _Call | None = None
        self._groups: dict[str, tuple[str, tuple[int, ...]]] = {}
        self._kernels: Any = None

    def install(self) -> None:
        if not torch.distributed.is_available():
            return
        group = torch.distributed.ProcessGroup
        for name, method in list(vars(group).items()):
            if type(method).__name__ == "instancemethod" and (known := _operation(name)):
                around(group, name, functools.partial(self._begin_method, *known), self._end)
        around(torch.distributed.Work, "wait", self._begin_wait, self._end)
        # NCCL returns one work for a whole batch of sends and receives.
        around(group, "_end_coalescing", lambda *a, **k: self._last, self._remember)
        names = [it for it in dispatch.operator_names() if it.startswith(_FUNCTIONAL)]
        names = [it for it in names if _operation(it) or it.endswith("::wait_tensor")]
        self._kernels = dispatch.watch_always(names, guarded(self._begin_op), guarded(self._end))

    def describe(self, operation: str, group: Any) -> Collective:
        name: Any = group if isinstance(group, str) else group.group_name
        if name not in self._groups:
            if isinstance(group, str):
                group = torch.distributed.distributed_c10d._resolve_process_group(name)
            label = {"default_pg": "default", "undefined": name}.get(group.group_desc)
            is_registered = group in torch.distributed.distributed_c10d._world.pg_group_ranks
            ranks = ranks_of(group) if is_registered else range(group.size())
            self._groups[name] = label or group.group_desc, tuple(ranks)
        return Collective(operation, *self._groups[name])

    def _is_followed(self) -> bool:
        """Waiting for other ranks is a part of saving, of evaluating and of compiling."""
        tracker = self._tracker
        return tracker.is_ours() and tracker.phase not in ("checkpoint", "evaluation", "compile")

    def _begin_method(
        self, operation: str, phase: str, group: Any, *args: Any, **kwargs: Any
    ) -> _Call | None:
        if not self._is_followed():
            return None
        return self._begin(self.describe(operation, group), phase, args, 1)

    def _begin_op(self, name: str, args: tuple[Any, ...]) -> _Call | None:
        """Begins a functional collective, which goes to its process group without Python."""
        if not self._is_followed() or is_traced():
            return None
        if (known := _operation(name)) is None:
            call = self._unfinished.pop(_key(args[0]), None)
            return call and self._wait(call.collective, call.phase)
        group = next(
            it for it in reversed(args) if isinstance(it, str) or hasattr(it, "group_name")
        )
        collective = self.describe(known[0], group)
        whole = len(collective.ranks) if known[0] == "all_gather" else 1
        return self._begin(collective, known[1], args, whole)

    def _begin(self, collective: Collective, phase: str, args: Any, times: int) -> _Call:
        tracker, step = self._tracker, self._tracker.step
        if phase == "idle":
            tracker.splits_model = tracker.mesh.sends_in_pairs = True
        elif tracker.phase == "forward" and len(collective.ranks) > 1:
            tracker.splits_model = True
            # Statistics, as of batch norm, are vectors, and an all-to-all gives each rank its own.
            if phase in ("gather", "reduce") and any(it.dim() > 1 for it in tensors.within(args)):
                tracker.mesh.activations_group = list(collective.ranks)
        if step.is_sampled:
            size = times * max(map(_size, args), default=0)
            step.note_traffic(collective, tracker.owner or tracker.models.nodes[0], size)
        self._last = self._wait(collective, phase)
        return self._last

    def _begin_wait(self, work: Any, *args: Any, **kwargs: Any) -> _Call | None:
        call = self._unfinished.pop(id(work), None)
        return self._wait(call.collective, call.phase) if call and self._is_followed() else None

    def _wait(self, collective: Collective, phase: str) -> _Call:
        tracker = self._tracker
        # An event on a side stream would charge the collective with the compute that it overlaps.
        if tracker.devices.is_on_side_stream():
            return _Call(collective, phase, None)
        call = _Call(collective, phase, (tracker.phase, tracker.owner))
        tracker.move(phase, tracker.owner or tracker.models.nodes[0], label=collective)
        return call

    def _end(self, call: _Call, result: Any) -> None:
        if call.resumed is not None:
            self._tracker.move(*call.resumed)
        self._remember(call, result)

    def _remember(self, call: _Call, result: Any) -> None:
        if len(self._unfinished) > _REMEMBERED:
            self._unfinished.clear()
        if isinstance(result, torch.distributed.Work):
            self._unfinished[id(result)] = call
        elif call is self._last:
            self._unfinished.update((_key(tensor), call) for tensor in tensors.within(result))


def _operation(name: str) -> tuple[str, str] | None:
    plain = name.rpartition("::")[2].replace("_", "")
    return next((known for word, known in _OPERATIONS.items() if word in plain), None)


def _key(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata) if tensors.is_dense(tensor) else 0


def _size(argument: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors.within(argument))
