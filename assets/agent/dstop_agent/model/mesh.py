"""Works out how the job is split over its ranks, from the process groups that it uses."""

from __future__ import annotations

import math
import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from .tree import Node

#: Maps the usual names of a `DeviceMesh`'s dimensions to axes.
_NAMES = {
    "pipeline": re.compile("pp|pipe(line)?"),
    "tensor": re.compile("tp|tensor|model"),
    "context": re.compile("cp|context"),
    "expert": re.compile("ep|experts?"),
    "data": re.compile("(dp|fsdp|data|batch|replica|shard).*"),
}
#: The modules in which Megatron and its descendants keep their groups, and their functions.
_STATES = (
    "megatron.core.parallel_state",
    "apex.transformer.parallel_state",
    "fairscale.nn.model_parallel.initialize",
)
_GETTERS = {
    "pipeline": ("get_pipeline_model_parallel_group", "get_pipeline_parallel_group"),
    "tensor": ("get_tensor_model_parallel_group", "get_model_parallel_group"),
    "context": ("get_context_parallel_group",),
    "expert": ("get_expert_model_parallel_group",),
    "data": ("get_data_parallel_group",),
}
_SHARDED_LAYER = re.compile("(Row|Col(umn)?|Vocab)(wise)?Parallel")
_MODEL_AXES = ("pipeline", "tensor", "context")


@dataclass
class Layout:
    #: For each axis, the ranks that differ from this one only along it.
    groups: dict[str, list[int]] = field(default_factory=dict)
    rank: int = 0
    replica: int = 0
    #: The number of replicas, or `None` if the layout cannot be told.
    replicas: int | None = 1
    #: The modules whose own work every tensor-parallel rank does alike.
    repeated: set[Node] = field(default_factory=set)
    is_distributed: bool = False

    def size(self, axis: str) -> int:
        return len(self.groups.get(axis, "1"))

    def index(self, axis: str) -> int:
        return self.groups[axis].index(self.rank) if axis in self.groups else 0

    def coords(self) -> dict[str, int]:
        """The protocol's `RankCoords`. Expert-parallel ranks each have a batch, like replicas."""
        others = {axis: self.index(axis) for axis in ("tensor", "context")}
        return {"stage": self.index("pipeline"), "replica": self.replica, **others}

    def name_of(self, ranks: list[int]) -> str | None:
        return next((axis for axis, own in self.groups.items() if own == ranks), None)

    def share_of(self, flops: int, node: Node, result: Any) -> int:
        """This rank's part of an operation, so that the parts of all ranks add up to it once."""
        placements = getattr(result, "placements", None)
        if placements is None:
            return 0 if node in self.repeated and self.index("tensor") else flops
        # A distributed tensor has the shape of the whole.
        mesh = result.device_mesh
        for dim, position in enumerate(mesh.get_coordinate() or ()):
            is_split = not placements[dim].is_replicate()
            flops = (flops + position) // mesh.size(dim) if is_split else flops * (position == 0)
        return flops

    def copies_of(self, parameter: Any, node: Node) -> int:
        """How many parameters of this size, on different ranks, make up the whole one."""
        fields = vars(parameter)
        experts = self.size("expert") if fields.get("allreduce") is False else 1
        return experts * (self.size("tensor") if _is_plain_shard(parameter, node) else 1)


class Mesh:
    """What the job has shown of its groups so far, and the layout that follows."""

    def __init__(self) -> None:
        self.layout = Layout()
        #: The ranks along each axis that a library or a named mesh has declared.
        self.declared: dict[str, list[int]] = {}
        #: The ranks with which forward passes exchange activations, if they do.
        self.activations_group: list[int] | None = None
        self.sends_in_pairs = False

    def declare(self, axis: str, ranks: list[int]) -> None:
        """Of several groups for one axis, as FSDP has with experts, the largest counts."""
        if len(ranks) > len(self.declared.get(axis, ())):
            self.declared[axis] = ranks

    def declare_names(self, mesh: Any) -> None:
        for dim, name in enumerate(getattr(mesh, "mesh_dim_names", None) or ()):
            axis = axis_named(name)
            if axis not in (None, "data") and mesh.get_coordinate() is not None:
                self.declare(str(axis), _line(mesh, dim))

    def update(self, nodes: list[Node]) -> None:
        distributed = torch.distributed
        rank, world = rank_and_world()
        if distributed.is_available() and distributed.is_initialized():
            self._read_libraries()
            self._read_modules(nodes)
        groups = {axis: it for axis, it in self.declared.items() if len(it) > 1 and rank in it}
        if set(groups.get("tensor", ())) <= set(groups.get("data", ())):
            groups.pop("tensor", None)  # FSDP may shard over a dimension of any name.
        split = [groups[axis] for axis in _MODEL_AXES if axis in groups]
        replicas = world // math.prod(map(len, split))
        replica = _without(rank, split)
        if replicas > 1 and len(groups.get("data", ())) < replicas:
            is_unexplained = (self.sends_in_pairs and "pipeline" not in groups) or (
                self.activations_group is not None and "tensor" not in groups
            )
            replica = None if is_unexplained or "data" in self.declared else replica
        layout = self.layout = Layout(groups, rank, is_distributed=world > 1)
        layout.replica, layout.replicas = (rank, None) if replica is None else (replica, replicas)
        if "tensor" in groups:
            layout.repeated = _repeated(nodes, groups["tensor"])

    def _read_libraries(self) -> None:
        for state in filter(None, map(sys.modules.get, _STATES)):
            for axis, names in _GETTERS.items():
                getter = next(filter(None, (getattr(state, name, None) for name in names)), None)
                try:
                    self.declare(axis, ranks_of(getter()) if getter else [])
                except (AssertionError, AttributeError, KeyError, RuntimeError, TypeError):
                    continue  # The job has imported the library, but not made this group.

    def _read_modules(self, nodes: list[Node]) -> None:
        modules: list[Any] = [node.module() for node in nodes]
        for module in modules:
            if hasattr(type(module), "_get_fsdp_state"):
                state = vars(module._get_fsdp_state())
                for group in state.get("_fsdp_param_groups") or [state.get("_fsdp_param_group")]:
                    if group is not None:
                        self.declare("data", group.mesh_info.mesh.mesh.flatten().tolist())
            elif type(module).__name__ == "FullyShardedDataParallel":
                across = getattr(module, "_inter_node_pg", None)
                lines = [ranks_of(it) for it in (module.process_group, across) if it is not None]
                rank = torch.distributed.get_rank()
                self.declare("data", [a + b - rank for a in lines[0] for b in [*lines, [rank]][1]])
        parameters = [(p, node) for node in nodes for p in node.own_parameters()]
        meshes = {
            id(p.device_mesh): p.device_mesh for p, _ in parameters if hasattr(p, "placements")
        }
        for mesh in meshes.values():
            for dim, name in enumerate(mesh.mesh_dim_names or [""] * mesh.ndim):
                ranks = _line(mesh, dim)
                if axis_named(name) is None and not set(ranks) <= set(
                    self.declared.get("data", ())
                ):
                    self.declare("tensor", ranks)
        is_sharded = any(_is_plain_shard(*pair) for pair in parameters)
        if is_sharded and self.activations_group and "tensor" not in self.declared:
            self.declare("tensor", self.activations_group)


def rank_and_world() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    with suppress(KeyError, ValueError):
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def axis_named(name: str) -> str | None:
    return next((axis for axis, names in _NAMES.items() if names.fullmatch(name.lower())), None)


def ranks_of(group: Any) -> list[int]:
    return list(torch.distributed.get_process_group_ranks(group or torch.distributed.group.WORLD))


def _line(mesh: Any, dim: int) -> list[int]:
    """The ranks of a `DeviceMesh` that differ from this one only along `dim`."""
    place = mesh.get_coordinate()
    return list(mesh.mesh[(*place[:dim], slice(None), *place[dim + 1 :])].tolist()) if place else []


def _without(rank: int, groups: list[list[int]]) -> int | None:
    """Numbers a rank along the axes that remain. That takes groups of evenly spaced ranks."""
    for ranks in sorted(map(sorted, groups), key=lambda it: it[0] - it[1]):
        stride = ranks[1] - ranks[0]
        if ranks != list(range(ranks[0], ranks[-1] + 1, stride)):
            return None
        rank = rank // (stride * len(ranks)) * stride + rank % stride
    return rank


def _is_plain_shard(parameter: Any, node: Node) -> bool:
    """Whether an ordinary tensor is one rank's slice of a weight, in Megatron's style."""
    fields, kind = vars(parameter), type(node.module()).__name__
    if hasattr(parameter, "placements"):
        return False
    if (flag := fields.get("tensor_model_parallel", fields.get("model_parallel"))) is not None:
        return bool(flag)
    # A row-parallel layer adds its whole bias on each rank.
    return bool(_SHARDED_LAYER.search(kind)) and not ("Row" in kind and parameter.dim() == 1)


def _repeated(nodes: list[Node], ranks: list[int]) -> set[Node]:
    """A module's own products are split if its weights are, or those of a layer beside them."""
    lines: dict[tuple[int, int], list[int]] = {}

    def is_split(parameter: Any, node: Node) -> bool:
        for dim, placement in enumerate(getattr(parameter, "placements", ())):
            mesh = parameter.device_mesh
            if (key := (id(mesh), dim)) not in lines:
                lines[key] = _line(mesh, dim)
            if lines[key] == ranks and not placement.is_replicate():
                return True
        return _is_plain_shard(parameter, node)

    split = {node for node in nodes if any(is_split(p, node) for p in node.own_parameters())}
    if not split:
        return set()  # The job slices its weights in a way that leaves no mark on them.
    holders = {above for node in nodes if node.own_parameters() for above in node.chain}
    for node in nodes:
        is_inner = node.parent is not None and not node.own_parameters()
        holds_split = is_inner and not split.isdisjoint(node.children.values())
        if holds_split or (node not in holders and node.parent in split):
            split.add(node)
    return set(nodes) - split
