"""Sums what enters and leaves each module in a step, to find the first value that is not finite.

The sums stay on the device until the step is over, so nothing waits.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ..model import graph
from ..model.tree import Node
from ..probes.dispatch import unseen
from ..runtime import tensors
from ..runtime.guard import guarded, is_capturing
from ..tracking.tracker import Tracker

_MOST_SUMS = 50_000


def total(tensor: Tensor) -> Tensor:
    """A sum that is finite if the tensor's values are, since it is taken in a wide type."""
    with unseen():
        return tensor.sum(dtype=torch.float64 if tensor.dtype is torch.float64 else torch.float32)


class ModuleSums:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        #: Where each sum's tensor was made: the protocol's `NonFinitePlace`, and the module.
        self._places: list[tuple[str, Node | None]] = []
        self._sums: list[Tensor] = []
        self._copy: Tensor | None = None

    def enter(self, node: Node, caller: Node | None, inputs: Any) -> None:
        self._add("forward" if caller else "input", caller, inputs)

    def leave(self, node: Node, output: Any) -> None:
        self._add("forward", node, output)

    def watch_backward(self, outputs: Any) -> None:
        add, owners = guarded(self._add_gradients), self._tracker.owners
        for node in graph.nodes_behind(outputs):
            node.register_hook(functools.partial(add, owners.of_node(node)))

    def _add_gradients(self, owner: Node | None, results: Any, gradients: Any) -> None:
        for result in results:
            self._add("backward", owner, result)

    def _add(self, place: str, node: Node | None, value: Any) -> None:
        tensor = tensors.first_float(value)
        if tensor is None or len(self._sums) >= _MOST_SUMS or is_capturing():
            return
        if tensor.device == self._tracker.devices.all[0]:
            with self._tracker.lock:
                self._sums.append(total(tensor).float())
                self._places.append((place, node))

    def finish(self) -> ModuleSums:
        if self._sums and len({it.device for it in self._sums}) == 1:
            with unseen():
                self._copy = tensors.to_host(torch.stack(self._sums))
        self._sums = []
        return self

    def origin(self, in_forward: bool, may_be_in_backward: bool) -> dict[str, Any] | None:
        """The fields of the protocol's `NonFinite` that say where the step's failure began."""
        sums = [] if self._copy is None else self._copy.tolist()
        found = [
            (place, node, value)
            for (place, node), value in zip(self._places, sums)
            if (place != "backward") == in_forward
        ]
        # Masks hold negative infinity on purpose, so it counts only where it leads to worse.
        first = next((n for n, it in enumerate(found) if not it[2] < math.inf), None)
        if first is None:
            return {"place": "loss"} if in_forward and found else None
        while first and found[first - 1][2] == -math.inf:
            first -= 1
        place, node, _ = found[first]
        if not (in_forward or may_be_in_backward):
            return None
        if place == "backward" and node is None:
            return {"place": "backward"}
        return {"place": place, "module": node and node.path}
