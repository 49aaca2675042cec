"""Counts the tokens that each expert of a mixture is given in a step."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..model.tree import Node
from ..runtime import tensors
from .dispatch import unseen

_MOST_EXPERTS = 1 << 16


class ExpertLoads:
    def __init__(self) -> None:
        #: By the module that holds the experts: the tokens of each, from one call after another.
        self._loads: dict[Node, list[Any]] = {}

    def note(self, node: Node, inputs: Any) -> None:
        given = [it for it in tensors.within(inputs) if not it.is_nested]
        if node.parent is not None and node.parent.holds_experts and _is_list(node.parent):
            experts = list(node.parent.children.values())
            rows = math.prod(given[0].shape[:-1]) if given else 0
            self._loads.setdefault(node.parent, []).append([rows * (it is node) for it in experts])
        elif node.holds_experts and (load := _load_of_fused(node, given)) is not None:
            self._loads.setdefault(node, []).append(load)

    def read(self, node: Node, position: int, ranks: int) -> list[int] | None:
        """The experts may be dealt out to `ranks` ranks, of which this one has that `position`."""
        loads = [it if isinstance(it, list) else it.tolist() for it in self._loads.get(node, ())]
        own = [max(int(sum(counts)), 0) for counts in zip(*loads)]
        if not (own and _is_list(node)):
            return own or None
        numbers = [int(name) for name in node.children if name.isdecimal()]
        # A list with gaps, or a dictionary, may have the experts' numbers among all ranks.
        if len(numbers) != len(own) or numbers == list(range(len(own))):
            numbers = [position * len(own) + index for index in range(len(own))]
        by_number = dict(zip(numbers, own))
        count = min(max(max(numbers) + 1, ranks * len(own)), _MOST_EXPERTS)
        return [by_number.get(number, 0) for number in range(count)]


def _is_list(node: Node) -> bool:
    return isinstance(node.module(), (torch.nn.ModuleList, torch.nn.ModuleDict))


def _load_of_fused(node: Node, given: list[Any]) -> Any:
    """A module with stacked weights gets each token's chosen experts, or each expert's count."""
    count = getattr(node.module(), "num_experts", None)
    routes = [it for it in given[1:] if tensors.is_dense(it)]
    if not isinstance(count, int):
        return None
    with unseen():
        for route in routes:
            if route.shape == (count,):
                return tensors.to_host(route)
            if route.dim() == 2 and route.dtype in (torch.int32, torch.int64):
                # `bincount` would wait for the GPU. An index past the last expert means none.
                chosen = route.flatten().long().clamp(0, count)
                totals = chosen.new_zeros(count + 1).scatter_add_(
                    0, chosen, torch.ones_like(chosen)
                )
                return tensors.to_host(totals[:count])
    return None
