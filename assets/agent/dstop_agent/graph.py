"""Tells which module a node of the autograd graph belongs to.

Autograd numbers its nodes as it makes them, so a node belongs to the module that was running when
the counter passed its number. Backward runs them from the highest number down.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from typing import Any, Callable

import torch

from .tree import Node

next_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
running_node: Callable[[], Any] = torch._C._current_autograd_node

#: That of the nodes that only store a parameter's gradient.
_UNNUMBERED = 2**64 - 1
_KEPT = 500_000


class Owners:
    """Each thread counts for itself, so recomputation, which may run on another, has its own."""

    def __init__(self) -> None:
        self._starts = [-1]
        self._owners: list[Node | None] = [None]
        self._step_start = 0
        #: Owns the nodes that were made outside every module.
        self.outside: Node | None = None

    def from_now(self, owner: Node | None) -> None:
        number = next_number()
        if number == self._starts[-1]:
            self._owners[-1] = owner
        else:
            self._starts.append(number)
            self._owners.append(owner)

    def of(self, number: int) -> Node | None:
        return self._owners[bisect_right(self._starts, number) - 1] or self.outside

    def since(self, number: int) -> tuple[list[int], list[Node | None]]:
        """The owners from that number on, with their starts counted from it."""
        first = max(bisect_right(self._starts, number) - 1, 0)
        return [max(start - number, 0) for start in self._starts[first:]], self._owners[first:]

    def insert(self, number: int, starts: list[int], owners: list[Node | None]) -> None:
        """Puts what `since` gave in the place of a call that was not followed."""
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

    def handovers(self, outputs: Iterable[Any]) -> list[tuple[Any, Node | None]]:
        """The nodes at which backward from these tensors passes to another module, in order."""
        pending = [getattr(output, "grad_fn", None) for output in outputs]
        seen = {None, *pending}
        numbered = []
        while pending:
            node = pending.pop()
            if node is not None and (number := node._sequence_nr()) != _UNNUMBERED:
                numbered.append((number, node))
                for earlier, _ in node.next_functions:
                    if earlier not in seen:
                        seen.add(earlier)
                        pending.append(earlier)
        numbered.sort(key=lambda pair: -pair[0])
        found: list[tuple[Any, Node | None]] = []
        for number, node in numbered:
            owner = self.of(number)
            if not found or owner is not found[-1][1]:
                found.append((node, owner))
        return found
