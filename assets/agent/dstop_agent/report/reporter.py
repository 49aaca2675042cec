"""Tells the supervisor of finished steps, and of whatever else has changed."""

from __future__ import annotations

from collections.abc import Iterable
from time import monotonic
from typing import Any

from ..model import tree
from ..model.mesh import Mesh
from ..model.models import Models
from ..model.tree import KINDS, Node
from ..probes import kernel_events, timeline
from ..probes.foreign import Inventory
from ..runtime.connection import REPORT_EVERY_S, Connection
from ..tracking.loss import Accumulation
from ..tracking.step import Step
from . import figures, kernels

_LACKED_MEMORY = "dstop: `numerics` leaves out the figures for which the device has no memory free"


class Reporter:
    def __init__(self, connection: Connection, models: Models, mesh: Mesh, first_step: int) -> None:
        self.connection = connection
        self.inventory = Inventory()
        self._models = models
        self._mesh = mesh
        self._coords: dict[str, int] | None = None
        self._accumulation = Accumulation()
        self._modules: list[dict[str, Any]] = []
        self._hooks: list[dict[str, Any]] | None = None
        self._listed: list[tuple[Node, str] | None] = []
        self._version = 0
        self._run: dict[str, Any] = {}
        self._facts = self.inventory.facts
        #: The FLOPs and calls that were last sent. `_unsent` is a later step that differs.
        self._counted: tuple[object, object] = ({}, {})
        self._unsent: Step | None = None
        self._compared: object = None
        self._counted_at = 0.0
        self._last_sample = first_step - 1
        self._told_of_memory = False

    def run(self, **fields: Any) -> None:
        if news := {k: v for k, v in fields.items() if v is not None and self._run.get(k) != v}:
            self._run.update(news)
            self.connection.send({"run": news})

    def is_outdated(self) -> bool:
        return self._version != self._models.version

    def structure(self, optimizers: Iterable[Any], hooks_changed: bool = False) -> None:
        """Sends the tree, the inventory and its facts, each only if it has changed."""
        self._models.refresh()
        nodes = self._models.nodes
        if any(node.module() is None for node in nodes[1:] or nodes):
            return  # The job is done with its model.
        layout = self._mesh.layout
        modules = tree.describe(nodes, optimizers, layout.copies_of)
        if layout.size("pipeline") > 1:
            modules = [{**module, "stages": [layout.index("pipeline")]} for module in modules]
        if modules != self._modules:
            self._modules = modules
            self.connection.send({"modules": modules})
            self.run(model=modules[0]["type"])
        renumbered, self._version = self._version != self._models.version, self._models.version
        if self.inventory.scan(nodes, optimizers) or renumbered or hooks_changed:
            self._send_hooks(nodes)
            self._send_facts()

    def layout(self, is_final: bool) -> None:
        """Works out the rank's place among the others. A first guess sends only that place."""
        self._mesh.update(self._models.nodes)
        layout = self._mesh.layout
        if (coords := layout.coords()) != self._coords:
            self._coords = coords
            self.connection.send({"coords": coords})
        if is_final:
            axes = {
                "stages": "pipeline",
                "tensor": "tensor",
                "context": "context",
                "expert": "expert",
            }
            sizes = {
                name: layout.size(axis) for name, axis in axes.items() if axis in layout.groups
            }
            self.run(replicas=layout.replicas, **sizes)

    def _send_hooks(self, nodes: list[Node]) -> None:
        hooks: list[dict[str, Any]] = []
        self._listed = []
        for node in nodes:
            ours = [kind for kind in KINDS if kind in node.hooks]
            theirs = self.inventory.rows.get(node, [])
            hooks += [{"kind": kind, "module": node.path, "owner": "user"} for kind in ours]
            hooks += [{**row, "module": node.path} for row in theirs]
            self._listed += [(node, kind) for kind in ours]
            self._listed += [None] * len(theirs)
        if hooks != self._hooks:
            self._hooks = hooks
            self.connection.send({"hooks": hooks})

    def _send_facts(self) -> None:
        old, self._facts = self._facts, self.inventory.facts
        for kind, fact in self._facts.items():
            if fact != old[kind]:
                self.connection.send({"fact": {kind: fact}})

    def step(self, step: Step) -> dict[str, Any]:
        """Returns the protocol's `Step` that was sent."""
        segments = step.timeline.read()
        if step.deferred:
            step.settle_counts()
        step.batches.is_unknown |= self._mesh.layout.replicas is None
        accumulation = self._accumulation
        accumulation.usual = max(accumulation.usual, step.chunks or step.micro_batches)
        row = step.row(accumulation)
        self.connection.report_step(row)
        if step.numerics is not None and step.numerics.lacked_memory and not self._told_of_memory:
            self._told_of_memory = True
            self.connection.send({"log": _LACKED_MEMORY})
        if step.is_sampled and step.timeline.is_whole:
            self._sample(step, segments)
        elif step.is_uncountable:
            self._unsent = step
        elif step.counts and not (step.is_repeat and step.flops is self._compared):
            self._compared = step.flops
            same = (step.flops, step.calls) == self._counted
            self._unsent = None if same else step
        if self._unsent and monotonic() - self._counted_at >= REPORT_EVERY_S:
            self.counts()
        return row

    def counts(self) -> None:
        """Sends changed counts as a sample of their own, since few steps are timed."""
        if (step := self._unsent) is not None:
            rows = figures.modules(self._models.nodes, step, [], self._mesh.layout)
            if step.is_uncountable:
                rows = [{"module": node.index} for node in self._models.nodes]
            self._send(step, {"step": step.number, "modules": rows})

    def _send(self, step: Step, sample: dict[str, Any]) -> None:
        self.connection.report_sample(sample)
        self._compared = None
        self._counted, self._unsent, self._counted_at = (step.flops, step.calls), None, monotonic()

    def _sample(self, step: Step, segments: list[timeline.Segment]) -> None:
        nodes = self._models.nodes
        nodes[0].spent["numerics"] += step.gpu_overhead_ns()
        # Samples average one per stride, but the gaps vary, and are shorter after a command.
        gap = step.number - self._last_sample
        costs = figures.hook_costs(nodes, step, step.stride if gap < 2 * step.stride else gap)
        self._last_sample = step.number
        sample = {
            "step": step.number,
            "start_ns": step.unix_ns,
            "time_ns": sum(segment.time_ns for segment in segments),
            "phases": step.timeline.phases(),
            "spans": timeline.spans(segments),
            "modules": figures.modules(nodes, step, segments, self._mesh.layout),
            "hooks": [key and costs.get(key) for key in self._listed],
            "bytes": step.held,
        }
        if step.collectives:
            sample["collectives"] = figures.collectives(step, segments, self._mesh.layout)
        if step.memory is not None:
            step.held["activations"] = step.memory.most_held
            step.held["peak"] = (step.memory.base or 0) + step.memory.peak
            sample["peak_at"] = step.memory.peak_at
        self._send(step, sample)
        self.run(micro_batches=step.chunks or step.micro_batches or None)
        if step.shapes is not None and not self.connection.is_behind:
            self.connection.send({"details": figures.details(nodes, step)})
        spans = timeline.trace(segments, step.number, step.unix_ns) if step.is_traced else []
        if (recording := step.kernels) is not None:
            ran = kernel_events.kernels(recording.events, len(segments), recording.on_gpu)
            profile = kernels.describe(nodes[0], step, recording, segments, ran)
            self.connection.send({"kernels": profile})
            spans += kernels.trace(segments, ran) if step.is_traced else []
        if spans:
            self.connection.send({"trace": spans})
