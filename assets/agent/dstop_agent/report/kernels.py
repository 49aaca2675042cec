"""Turns a profiled step into the protocol's `Kernels`, and its spans for a trace."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from ..model.tree import Node
from ..probes import kernel_events
from ..probes.kernel_events import Kernel
from ..probes.kernels import Recording
from ..probes.timeline import PASSES, Segment
from ..tracking.step import Step

_MOST_ROWS = 5_000
_GAPS_SENT = 16
_NO_CUPTI = "torch's profiler recorded no GPU kernel: CUPTI is missing, or another tool holds it"


def describe(
    root: Node, step: Step, recording: Recording, segments: list[Segment], kernels: list[Kernel]
) -> dict[str, Any]:
    time_ns = sum(segment.time_ns for segment in segments)
    found: dict[str, Any] = {"step": step.number, "on_gpu": recording.on_gpu, "time_ns": time_ns}
    if not kernels:
        return {
            **found,
            "unavailable": recording.unavailable or (_NO_CUPTI if recording.on_gpu else None),
        }
    rows: dict[tuple[Any, ...], dict[str, Any]] = {}
    for (node, phase, heavy), names in _by_operation(root, segments, kernels).items():
        owner = _hooked(node)
        if owner is None and (node is not None or "kernels" not in root.hooks):
            continue
        key: Any = (node or root, heavy, phase if phase in PASSES else "forward")
        flops = None if key in step.uncounted else step.flops.get(key)
        # An operation may also copy or reduce, but its longest kernel does the products.
        longest = max(names, key=lambda name: sum(names[name]))
        for name, times in names.items():
            new = {"module": owner and owner.index, "name": name, "phase": phase, "flops": None}
            row = rows.setdefault((owner, phase, name), {**new, "calls": 0, "time_ns": 0})
            row["calls"] += len(times)
            # An operator's own time includes the agent's count of it.
            row["time_ns"] += (not recording.on_gpu and step.op_ns.get(key)) or sum(times)
            if flops is not None and name == longest:
                row["flops"] = (row["flops"] or 0) + flops
    found["kernels"] = sorted(rows.values(), key=lambda row: -row["time_ns"])[:_MOST_ROWS]
    if recording.on_gpu:
        found.update(_idle(segments, kernels, time_ns))
    return found


def _by_operation(
    root: Node, segments: list[Segment], kernels: list[Kernel]
) -> dict[tuple[Node | None, str, str | None], dict[str, list[int]]]:
    found: dict[Any, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for kernel in kernels:
        segment = segments[kernel.segment]
        node = segment.node or (root if segment.phase in PASSES else None)
        found[node, segment.phase, kernel.heavy][kernel.name].append(kernel.time_ns)
    return found


def _hooked(node: Node | None) -> Node | None:
    return (
        next((it for it in reversed(node.chain) if "kernels" in it.hooks), None) if node else None
    )


def _idle(segments: list[Segment], kernels: list[Kernel], time_ns: int) -> dict[str, Any]:
    gaps, first = kernel_events.gaps(kernels), kernels[0].start_ns
    span_ns = max(it.start_ns + it.time_ns for it in kernels) - first
    # The profile has another clock than the timeline, so the first kernel anchors it.
    offset = segments[kernels[0].segment].start_ns - first
    longest = []
    for start_ns, gap_ns, kernel in sorted(gaps, key=lambda gap: -gap[1])[:_GAPS_SENT]:
        middle = start_ns + offset + gap_ns // 2
        during = next((it for it in reversed(segments) if it.start_ns <= middle), segments[0])
        place = {"phase": during.phase, "module": during.node and during.node.index}
        longest.append(
            {"start_ns": start_ns + offset, "time_ns": gap_ns, "before": kernel.name, **place}
        )
    busy_ns = span_ns - sum(gap_ns for _, gap_ns, _ in gaps)
    return {"idle_ns": max(time_ns - busy_ns, 0), "gaps": longest}


def trace(segments: list[Segment], kernels: list[Kernel]) -> list[dict[str, Any]]:
    """`TraceSpan`s for the track of kernels. The profile's times are Unix times too."""
    return [
        {
            "name": kernel.name,
            "phase": segments[kernel.segment].phase,
            "start_ns": kernel.start_ns,
            "time_ns": kernel.time_ns,
            "on_gpu": True,
        }
        for kernel in kernels
    ]
