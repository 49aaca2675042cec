"""Assigns a profile's operators and GPU kernels to the segments of the step that started them."""

from __future__ import annotations

import re
from bisect import bisect_right
from typing import NamedTuple

from .flops import FORMULAS

MARKER = "dstop segment "
_OPERATOR = re.compile(r"(?!autograd::|torch::|profiler::)\w+::|cpp_|triton_")


class Event(NamedTuple):
    name: str
    start_ns: int
    time_ns: int
    on_gpu: bool
    thread: int
    #: An operator's id, or the id that a GPU kernel shares with the driver call that launched it.
    id: int
    #: For those two, the id of the operator in which the launch was made; otherwise 0.
    operator_id: int


class Kernel(NamedTuple):
    name: str
    segment: int
    start_ns: int
    time_ns: int
    #: The name of the operation with FLOPs that the kernel is a part of.
    heavy: str | None


def kernels(events: list[Event], segments: int, on_gpu: bool) -> list[Kernel]:
    """The GPU's kernels, or else the operators, of a step that has this many segments."""
    markers = sorted(
        (it.start_ns, int(it.name.removeprefix(MARKER)))
        for it in events
        if it.name.startswith(MARKER) and not it.on_gpu
    )
    starts, indices = [it for it, _ in markers], [0, *(it for _, it in markers)]
    operators = _operators(events)
    if on_gpu:
        on_host = [it for it in events if not it.on_gpu]
        launched = {it.id: it.start_ns for it in on_host if it.name.startswith("cu")}
        found = []
        for it in (it for it in events if it.on_gpu and it.name):
            operator = operators.get(it.operator_id)
            if (at_ns := launched.get(it.id, operator.start_ns if operator else None)) is not None:
                segment, heavy = (
                    indices[bisect_right(starts, at_ns)],
                    operator.heavy if operator else None,
                )
                found.append(Kernel(it.name, segment, it.start_ns, it.time_ns, heavy))
    else:
        listed = {id(it): it for it in operators.values()}.values()
        found = [it.kernel(indices[bisect_right(starts, it.start_ns)]) for it in listed]
    return sorted((it for it in found if it.segment < segments), key=lambda it: it.start_ns)


class _Operator:
    def __init__(self, event: Event) -> None:
        self.name, self.start_ns, self.time_ns = event.name, event.start_ns, event.time_ns
        short = event.name.removeprefix("aten::")
        self.heavy = short if short in FORMULAS else None

    def kernel(self, segment: int) -> Kernel:
        return Kernel(self.name, segment, self.start_ns, self.time_ns, self.heavy)


def _operators(events: list[Event]) -> dict[int, _Operator]:
    """Maps each operator's id to the one listed: the outermost, or a heavy one inside that."""
    found: dict[int, _Operator] = {}
    open_calls: dict[int, list[tuple[int, _Operator]]] = {}
    calls = (it for it in events if not (it.on_gpu or it.operator_id) and _OPERATOR.match(it.name))
    for event in sorted(calls, key=lambda it: (it.start_ns, -it.time_ns)):
        stack = open_calls.setdefault(event.thread, [])
        while stack and stack[-1][0] <= event.start_ns:
            stack.pop()
        own, outer = _Operator(event), stack[-1][1] if stack else None
        if outer is not None and (outer.heavy or not own.heavy):
            own = outer
        elif outer is not None:
            outer.time_ns -= own.time_ns
        found[event.id] = own
        stack.append((event.start_ns + event.time_ns, own))
    return found


def gaps(kernels: list[Kernel]) -> list[tuple[int, int, Kernel]]:
    """The start and length of each span in which no kernel ran, and the kernel that ended it."""
    found, busy_until = [], kernels[0].start_ns if kernels else 0
    for kernel in kernels:
        if kernel.start_ns > busy_until:
            found.append((busy_until, kernel.start_ns - busy_until, kernel))
        busy_until = max(busy_until, kernel.start_ns + kernel.time_ns)
    return found
