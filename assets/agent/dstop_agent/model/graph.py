"""Tells which module a node of the autograd graph belongs to.

Autograd numbers its nodes as it makes them, so a node belongs to the module that was running when
the counter passed its number. Backward runs them from the highest number down.

Each thread has a counter of its own. So the nodes that other threads make, for a second derivative
or in `nn.DataParallel`, carry their owner as a tag.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from typing import Any, Callable

import torch

from .tree import Node

next_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
running_node: Callable[[], Any] = torch._C._current_autograd_node

#: The sequence number of `AccumulateGrad` nodes, which only store a parameter's gradient.
_UNNUMBERED = 2**64 - 1
_KEPT = 500_000
_OWNER = "dstop.owner"


class Tags:
    """Tags stored in the metadata of autograd nodes, so that they are freed with the nodes."""

    def __init__(self) -> None:
        #: The number of tags set. Most jobs need no tags, and at zero the lookup is skipped.
        self.count = 0

    def set(self, node: Any, name: str, value: object) -> None:
        node.metadata[name] = value
        self.count += 1

    def get(self, node: Any, name: str, default: Any) -> Any:
        return node.metadata.get(name, default) if self.count and node is not None else default

    def set_owner(self, node: Any, owner: Node | None) -> None:
        self.set(node, _OWNER, owner)

    def has_owner(self, node: Any) -> bool:
        return bool(self.count) and _OWNER in node.metadata


tags = Tags()


def is_compiled_backward(node: Any) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward"


def is_numbered(node: Any) -> bool:
    return node is not None and node._sequence_nr() != _UNNUMBERED


def nodes_behind(
    outputs: Iterable[Any], stop_at: Callable[[Any], bool] | None = None
) -> Iterator[Any]:
    """The numbered nodes that a backward pass from these tensors can reach."""
    seen = {None, *(getattr(output, "grad_fn", None) for output in outputs)}
    pending = [node for node in seen if node is not None]
    while pending:
        node = pending.pop()
        if node._sequence_nr() != _UNNUMBERED and not (stop_at and stop_at(node)):
            yield node
            for earlier, _ in node.next_functions:
                if earlier not in seen:
                    seen.add(earlier)
                    pending.append(earlier)


def untagged(outputs: Iterable[Any]) -> Iterator[Any]:
    """The nodes that lead to these tensors, back to those with an owner's tag."""
    return nodes_behind(outputs, tags.has_owner)


def untagged_in_replica(outputs: Iterable[Any]) -> Iterator[Any]:
    """Like `untagged`, but also stops where `nn.DataParallel` fed a replica inputs or weights."""
    sources = ("ScatterBackward", "BroadcastBackward")
    return nodes_behind(outputs, lambda n: type(n).__name__ in sources or tags.has_owner(n))


class Owners:
    """Maps one thread's autograd sequence numbers to modules; each thread numbers its own."""

    def __init__(self) -> None:
        self._starts = [-1]
        self._owners: list[Node | None] = [None]
        self._step_start = 0
        #: The owner of the autograd nodes that were made outside every module.
        self.outside: Node | None = None
        #: By number, the calls of compiled graphs that made nodes.
        self.graph_runs: dict[int, Any] = {}

    def from_now(self, owner: Node | None) -> None:
        number = next_number()
        if number == self._starts[-1]:
            self._owners[-1] = owner
        else:
            self._starts.append(number)
            self._owners.append(owner)

    def of(self, number: int) -> Node | None:
        return self._owners[bisect_right(self._starts, number) - 1] or self.outside

    def of_node(self, node: Any) -> Node | None:
        if tags.has_owner(node):
            return node.metadata[_OWNER]  # type: ignore[no-any-return]
        return self.of(node._sequence_nr())

    def since(self, number: int) -> tuple[list[int], list[Node | None]]:
        """Returns the owners from `number` on, with their starts relative to `number`."""
        first = max(bisect_right(self._starts, number) - 1, 0)
        return [max(start - number, 0) for start in self._starts[first:]], self._owners[first:]

    def insert(self, number: int, starts: list[int], owners: list[Node | None]) -> None:
        """Inserts a result of `since` at `number`, for a call that was not tracked."""
        first = bisect_left(self._starts, number)
        last = bisect_left(self._starts, number + starts[-1])
        self._starts[first:last] = [number + start for start in starts[:-1]]
        self._owners[first:last] = owners[:-1]

    def end_step(self) -> None:
        """Forgets the step before this one; a graph may outlive one update, but rarely two."""
        self._forget(self._step_start)
        self._step_start = len(self._starts) - 1

    def limit(self) -> None:
        if len(self._starts) > _KEPT:
            self._forget(_KEPT // 2)
            self._step_start = 0

    def _forget(self, count: int) -> None:
        del self._starts[1:count], self._owners[1:count]
        if self.graph_runs and len(self._starts) > 1:
            self.graph_runs = {n: it for n, it in self.graph_runs.items() if n >= self._starts[1]}

    def handovers(self, outputs: Iterable[Any]) -> list[tuple[Any, Node | None]]:
        """The nodes at which backward from these tensors may pass to another module."""
        nodes = list(nodes_behind(outputs))
        if tags.count and any(map(tags.has_owner, nodes)):
            # The numbers of several threads do not tell in which order their nodes will run.
            return [(node, self.of_node(node)) for node in nodes]
        numbered = sorted(((n._sequence_nr(), n) for n in nodes), key=lambda pair: -pair[0])
        found: list[tuple[Any, Node | None]] = []
        for number, node in numbered:
            owner = self.of(number)
            if not found or owner is not found[-1][1]:
                found.append((node, owner))
        return found
