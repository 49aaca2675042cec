"""Turns what a step gathered into the protocol's rows, one for each module."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from ..model.mesh import Layout
from ..model.tree import Node
from ..probes.timeline import PASSES, Segment
from ..tracking.step import Collective, Step

_COLUMN = {name: index for index, name in enumerate(PASSES)}


def _inclusive(nodes: list[Node], own: Iterable[tuple[Node, int, int]]) -> list[list[int]]:
    """Adds up (node, column, amount) from children to parents."""
    sums = {node: [0, 0, 0] for node in nodes}
    for node, column, amount in own:
        if node in sums:
            sums[node][column] += amount
    for node in reversed(nodes):
        if node.parent:
            above, here = sums[node.parent], sums[node]
            above[0] += here[0]
            above[1] += here[1]
            above[2] += here[2]
    return list(sums.values())


def _times(nodes: list[Node], segments: list[Segment]) -> tuple[list[list[int]], set[Node]]:
    """Each module's time, and the modules for which that includes a part of a fused kernel's."""
    own: list[tuple[Node, int, int]] = []
    estimated: set[Node] = set()
    for segment in segments:
        if segment.node is None or (column := _COLUMN.get(segment.phase)) is None:
            continue
        rest_ns = segment.net_ns
        for node, share in segment.label if isinstance(segment.label, list) else ():
            own.append((node, column, part_ns := int(segment.net_ns * share)))
            estimated.update(node.chain[len(segment.node.chain) :])
            rest_ns -= part_ns
        own.append((segment.node, column, rest_ns))
    return _inclusive(nodes, own), estimated


def _lower_bounds(step: Step) -> set[Node]:
    """The modules that ran uncounted work, and all above them."""
    working = {node for node, _, _ in step.flops}
    # A linear layer that ran no product has its own kernel, in an extension that torch cannot see.
    linear = (node for node in step.calls if node.is_linear and not node.compiled)
    silent = {node for node in linear if working.isdisjoint(node.walk())}
    uncounted = {node for node, _, _ in step.uncounted}
    return {above for node in uncounted | silent for above in node.chain}


def modules(
    nodes: list[Node], step: Step, segments: list[Segment], layout: Layout
) -> list[dict[str, Any]]:
    """Returns `ModuleSample`s, without the figures that the step could not measure."""
    scripted = (node for node in nodes if node.is_scripted())
    hidden = {below for node in scripted for below in node.walk() if below is not node}
    blind = hidden | step.uncountable
    # The tensors inside a compiled graph are not seen.
    no_memory = step.in_graphs.union(*(node.chain for node in step.beside_graphs), blind)
    flops = _inclusive(nodes, ((n, _COLUMN[p], count) for (n, _, p), count in step.flops.items()))
    lower_bounds = _lower_bounds(step)
    owned = [segment for segment in segments if segment.node is not None]
    times, estimated = _times(nodes, owned)
    traffic = None
    if step.bytes_moved:
        waits = [(s.node, 1, s.time_ns) for s in owned if s.node and s.phase not in _COLUMN]
        traffic = _inclusive(nodes, [*waits, *((n, 0, b) for n, b in step.bytes_moved.items())])
    rows = []
    for node in nodes:
        row: dict[str, Any] = {"module": node.index}
        if node.hooks and step.follows and node not in hidden:
            if node in step.calls or node not in step.uncountable:
                row["calls"] = step.calls.get(node, 0)
            if step.times_modules and "time" in node.hooks and node not in step.untimed:
                row["time_ns"] = dict(zip(PASSES, times[node.index]))
                if node in estimated:
                    row["estimated"] = True
        if step.counts and "flops" in node.hooks and node not in blind:
            row["flops"] = dict(zip(PASSES, flops[node.index]))
            if node in lower_bounds:
                row["lower_bound"] = True
        if step.memory is not None and "memory" in node.hooks and node not in no_memory:
            held = step.memory.activations[node]
            row["memory"] = {"activations": held, "peak": step.memory.rise.get(node)}
        if step.numerics is not None and "numerics" in node.hooks:
            row["numerics"] = step.numerics.read(node)
        if step.experts is not None and node.holds_experts:
            ranks = _expert_ranks(node, step, layout)
            if loads := step.experts.read(node, ranks.index(layout.rank), len(ranks)):
                row["expert_tokens"] = loads
        if traffic and any(traffic[node.index]):
            row["traffic"] = dict(zip(("bytes", "blocked_ns"), traffic[node.index]))
        if len(row) > 1:
            rows.append(row)
    return rows


def _expert_ranks(node: Node, step: Step, layout: Layout) -> Sequence[int]:
    """The ranks that share out these experts: as declared, or those of their layer's all-to-all."""
    layer = next((it for it in reversed(node.chain) if not it.holds_experts), node)
    groups = [it.ranks for it in step.collectives if it.operation == "all_to_all"]
    is_exchanged = groups and layout.rank in groups[0] and step.bytes_moved.keys() & layer.walk()
    return layout.groups.get("expert") or (groups[0] if is_exchanged else [layout.rank])


def collectives(step: Step, segments: list[Segment], layout: Layout) -> list[dict[str, Any]]:
    waits: Counter[Collective] = Counter()
    for segment in segments:
        if isinstance(segment.label, Collective):
            waits[segment.label] += segment.net_ns
    return [
        {
            "operation": collective.operation,
            "group": layout.name_of(list(collective.ranks)) or collective.group,
            "ranks": len(collective.ranks),
            "calls": calls,
            "bytes": size,
            "wait_ns": waits[collective],
        }
        for collective, (calls, size) in step.collectives.items()
    ]


def details(nodes: list[Node], step: Step) -> list[dict[str, Any]]:
    """Returns `ModuleDetail`s. An unhooked module's operations go to the nearest hooked parent."""
    ops: dict[Node | None, dict[tuple[str, str], dict[str, Any]]] = {}
    on_host = step.timeline.last.gpu is None
    for key, calls in step.op_calls.items():
        node, name, phase = key
        owner = next((above for above in reversed(node.chain) if above.hooks), None)
        time = 0 if on_host and key in step.op_ns else None
        op = ops.setdefault(owner, {}).setdefault(
            (name, phase), {"name": name, "pass": phase, "calls": 0, "flops": 0, "time_ns": time}
        )
        op["calls"] += calls
        known = key not in step.uncounted and op["flops"] is not None
        op["flops"] = op["flops"] + step.flops.get(key, 0) if known else None
        if op["time_ns"] is not None:
            op["time_ns"] += step.op_ns.get(key, 0)
    shapes = step.shapes or {}
    return [
        {
            "module": node.index,
            "inputs": shapes.get(node, ([], []))[0],
            "outputs": shapes.get(node, ([], []))[1],
            "ops": list(ops.get(node, {}).values()),
        }
        for node in nodes
        if node.hooks and (node in shapes or node in ops)
    ]


def hook_costs(nodes: list[Node], step: Step, steps: int) -> dict[tuple[Node, str], dict[str, int]]:
    """`HookCost`s. A step's cost is the mean over the `steps` since the last sample.

    The root's time includes work for the whole model, so it is shared among the hooks of its kind,
    and so is that of modules that are only followed for the sake of others.
    """
    hooked: dict[str, int] = {}
    common: dict[str, int] = {}
    for node in nodes:
        for kind, spent in node.spent.items():
            hooked[kind] = hooked.get(kind, 0) + (kind in node.hooks)
            if spent and (node.parent is None or kind not in node.hooks):
                common[kind] = common.get(kind, 0) + spent
                node.spent[kind] = 0
    costs = {}
    for node in nodes:
        for kind, hook in node.hooks.items():
            spent = node.spent[kind] + common.get(kind, 0) // hooked[kind]
            node.spent[kind] = 0
            hook.cost_ns += spent
            hook.calls += node.fired if kind == "flops" else step.calls.get(node, 0)
            costs[node, kind] = {
                "calls": hook.calls,
                "cost_ns": hook.cost_ns,
                "step_cost_ns": spent // max(steps, 1),
            }
        node.fired = 0
    return costs
