"""The `memory` hook: follows each storage that an operation makes in a step until it is freed."""

from __future__ import annotations

import weakref
from collections import Counter
from typing import Any

from ..model import tree
from ..model.tree import Node
from ..runtime import tensors


class Memory:
    def __init__(self) -> None:
        self._live: dict[int, tuple[weakref.ref[Any], int, Node | None]] = {}
        self._level = 0
        #: The highest level since the innermost call began. `_entries` has its callers' figures.
        self._high = 0
        self._entries: list[tuple[int, int]] = []
        #: The bytes held before the step's first call: parameters, gradients, optimizer state.
        self.base: int | None = None
        self.peak = 0
        self.peak_at: dict[str, Any] | None = None
        self.rise: dict[Node, int] = {}
        #: Inclusive activation bytes by module, for the micro-batch that held most.
        self.activations: Counter[Node] = Counter()
        self.most_held = 0

    def note(self, result: Any, maker: Node | None, phase: str, micro_batch: int) -> None:
        for tensor in tensors.within(result):
            if tensors.is_dense(tensor):
                self._follow(tensor.untyped_storage(), maker if phase == "forward" else None)
        self._high = max(self._high, self._level)
        if self._level > self.peak:
            self.peak = self._level
            self.peak_at = {
                "phase": phase,
                "micro_batch": None if phase == "optimizer" else micro_batch,
                "module": maker and maker.path,
            }

    def _follow(self, storage: Any, maker: Node | None) -> None:
        key, size = storage._cdata, storage.nbytes()

        def freed(_: object) -> None:
            if self._live.pop(key, None):
                self._level -= size

        if key not in self._live:
            self._live[key] = (weakref.ref(storage, freed), size, maker)
            self._level += size

    def enter(self) -> None:
        self._entries.append((self._level, self._high))
        self._high = self._level

    def leave(self, node: Node) -> None:
        if self._entries:
            level, outer_high = self._entries.pop()
            self.rise[node] = max(self.rise.get(node, 0), self._high - level)
            self._high = max(self._high, outer_high)

    def begin_backward(self, nodes: list[Node]) -> None:
        """Records the activations that the forward pass has left, without gathered weights."""
        weights = tensors.storages(p.data for p in tree.parameters_below(nodes)[0].values())
        held: Counter[Node] = Counter()
        for key, (reference, size, maker) in list(self._live.items()):
            storage = reference()
            if maker is not None and storage is not None and key not in weights:
                for node in maker.chain:
                    held[node] += storage.nbytes()
                # Clear the owner, so that a tensor that the job keeps is not counted again.
                self._live[key] = (reference, size, None)
        if held[nodes[0]] >= self.most_held:
            self.activations, self.most_held = held, held[nodes[0]]

    def close(self) -> None:
        self._live.clear()


def held_bytes(nodes: list[Node], optimizers: list[Any]) -> dict[str, int]:
    """What this rank holds now, as the protocol's `Bytes`."""
    parameters = list(tree.parameters_below(nodes)[0].values()) if nodes else []
    grads = [p.grad for p in parameters]
    state: list[Any] = []
    for optimizer in optimizers:
        # DeepSpeed's optimizers hold the gradients; their inner optimizer holds master weights.
        fields = vars(optimizer)
        grads += tensors.within(fields.get("grad_partitions_flat_buffer"))
        grads += tensors.within(fields.get("averaged_gradients"))
        inner = fields.get("optimizer", optimizer)
        for group in getattr(inner, "param_groups", ()):
            state += group["params"]
        state += tensors.within(fields.get("fp32_partitioned_groups_flat"))
        state += tensors.within(list(getattr(inner, "state", {}).values()))
    weights = tensors.storages(parameters)
    return {
        "params": sum(weights.values()),
        "grads": sum(tensors.storages(grads).values()),
        "optimizer": sum(n for key, n in tensors.storages(state).items() if key not in weights),
    }
