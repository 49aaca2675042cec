"""The agent's lifecycle: it starts at the first model call, and does its work between steps."""

from __future__ import annotations

import sys
from collections import deque
from contextlib import suppress
from threading import get_ident
from time import monotonic, perf_counter_ns, sleep, time_ns
from typing import Any

import torch

from .checks.all import ALL_CHECKS
from .checks.check import Checks, is_checked_step
from .commands import Commands
from .compiled.backends import Backends
from .compiled.history import History
from .compiled.regions import Regions
from .compiled.runs import Runs
from .health.endings import endings
from .health.heartbeat import heartbeat
from .integrations.collectives import Collectives
from .integrations.cuda_graphs import CudaGraphs
from .integrations.data_parallel import Replicas
from .integrations.parallel import Parallel
from .integrations.resuming import Resumption
from .integrations.scalars import Scalars
from .model.mesh import rank_and_world
from .model.models import Models
from .model.tree import KINDS, Node
from .probes import dispatch, host, memory
from .probes.experts import ExpertLoads
from .probes.kernels import Profiler
from .probes.numerics import Numerics
from .probes.timeline import Mark, Timeline
from .report import settings
from .report.position import Position
from .report.reporter import Reporter
from .runtime import tensors, undo
from .runtime.connection import Connection
from .runtime.guard import guarded, is_out_of_memory, may_query_events, switch
from .runtime.wrapping import existing
from .tracking.backward import Backward
from .tracking.operations import Operations
from .tracking.sampling import Sampler
from .tracking.step import Step
from .tracking.tracker import Tracker
from .tracking.updates import Updates

#: For this many steps, changed job hooks are rescanned at once; later, only at the next sample.
_CLOSE_WATCH = 16
_DEVICE_TIMEOUT_S = 5
#: The frames that the agent may add below the job's deepest, by which it raises Python's limit.
_OWN_FRAMES = 40


class Agent:
    def __init__(self, socket: str) -> None:
        self.socket = socket
        self.models = Models()
        self.tracker = Tracker(self.models, self._before_call)
        self.operations = Operations(self.tracker)
        self.backward = Backward(self.tracker, self.operations, self._before_backward)
        self.updates = Updates(self.tracker, self._end_step)
        #: What libraries have reported about the run, as fields of the protocol's `RunInfo`.
        self.run_info: dict[str, Any] = {}
        self._sampler = Sampler()
        self.replicas = Replicas(self.tracker)
        self.cuda_graphs = CudaGraphs(self.tracker, self.updates, self._sampler.restart)
        self.regions, self.resumption = Regions(self.tracker), Resumption()
        self._history, self._profiler = History(), Profiler()
        self.tracker.on_long_phase = lambda it: self._profiler.stop(f"the step had a phase of {it}")
        collectives, self._scalars = Collectives(self.tracker), Scalars(self.steps_done)
        #: The parts that patch torch by themselves.
        self.integrations: list[Any] = [
            *(self.regions, self.resumption, self._history, self._profiler, collectives),
            self._scalars,
            Backends(self.tracker, Runs(self.tracker, self.operations), self._history),
            Parallel(self.tracker, self.backward, collectives),
        ]
        self._devices = self.tracker.devices
        self._kernels: dispatch.Kernels | None = None
        #: The devices and the precision that were last sent to the supervisor.
        self._described: list[torch.device] = []
        self._precision: str | None = None
        self._peers: tuple[Reporter, Commands] | None = None
        #: Finished steps whose figures the device has yet to deliver.
        self._unread: deque[Step] = deque()
        self._first_step = 1
        self._resumed_from: int | None = None
        self._plain_overhead_ns = 0
        self.checks = Checks(check(self.tracker, self._connection) for check in ALL_CHECKS)
        self._position = Position(self.tracker, self._unread_marks)
        heartbeat.locate, heartbeat.describe = self._position.locate, self._position.describe
        endings.locate = self._locate_last_error
        switch.when_off, switch.on_job_error = self._turned_off, guarded(self._job_raised)
        undo.in_forked_child(self._forked)

    def join(self, is_in_mid_step: bool, in_region: bool) -> None:
        """Starts in a running job. The rest of a step that is under way is not followed."""
        self.tracker.in_region = self.regions.came_inside = in_region
        optimizers = existing.of(torch.optim.Optimizer)
        updates_in_backward = any(
            getattr(parameter, "_post_accumulate_grad_hooks", None)
            for optimizer in optimizers
            for group in getattr(optimizer, "param_groups", ())
            for parameter in group["params"][:1]
        )
        if is_in_mid_step and optimizers and not (updates_in_backward and len(optimizers) > 1):
            self.tracker.watching = False
            self.updates.is_first_boundary = self.resumption.learn_after_update
        elif optimizers:
            self.resumption.note_optimizer(optimizers[-1])

    def check(self, moment: str, *args: Any) -> None:
        """Runs the checks, which must add nothing to a CUDA graph."""
        tracker, began = self.tracker, perf_counter_ns()
        if not tracker.step.is_capture:
            self.checks.run(moment, *args, is_checked=tracker.step.is_checked)
            root = self.models.nodes[0] if self.models.nodes else None
            tracker.charge(root, tracker.overhead_kind, began)

    def _before_backward(self, outputs: Any, loss: Any) -> None:
        if not self.tracker.step.is_capture:
            self.checks.run("before_backward", outputs, loss)

    def _connection(self) -> Connection | None:
        return self._peers[0].connection if self._peers else None

    def _unread_marks(self) -> list[Mark]:
        steps = [*self._unread.copy(), self.tracker.step]
        return [
            mark for step in steps if not step.is_capture for mark in step.timeline.unread_marks()
        ]

    def _job_raised(self, error: Exception) -> None:
        if not isinstance(error, StopIteration) and (
            not self.tracker.thread or self.tracker.is_ours()
        ):
            self._position.note_error(error)
            self.checks.run("on_error", error)

    def _locate_last_error(self, error: BaseException, stack: Any) -> dict[str, Any]:
        self.checks.run("on_error", error)
        return {**self._position.of_error(error, stack), "out_of_memory": is_out_of_memory(error)}

    def _before_call(self, node: Node, args: Any, kwargs: dict[str, Any], is_graph: bool) -> None:
        self.wake()
        self._profiler.stop_if_overdue()
        self.updates.after_update_by_hand()
        if torch.is_grad_enabled():
            self.tracker.end_evaluation()
            if not is_graph:  # A graph's arguments are not those of its model.
                self.check("before_call", node, args, kwargs)
        step = self.tracker.step
        if step.memory is not None and step.memory.base is None:
            step.memory.base = sum(self._held().values())

    def wake(self) -> None:
        if self._kernels is not None:
            return
        self._first_step = self.steps_done() + 1
        if self._first_step > host.steps_done_before(self.socket) + 1:
            self._resumed_from = self._first_step - 1
        self._kernels = dispatch.Kernels(self.operations)
        sys.setrecursionlimit(sys.getrecursionlimit() + _OWN_FRAMES)
        undo.on_leaving(lambda: sys.setrecursionlimit(sys.getrecursionlimit() - _OWN_FRAMES))
        heartbeat.start()
        self._devices.update()
        self._begin_step(self._first_step)
        leave = guarded(self._at_exit)
        undo.at_exit(leave)
        if "multiprocessing.util" in sys.modules:  # Its forked children skip `atexit`.
            finalizer = sys.modules["multiprocessing.util"].Finalize(None, leave, exitpriority=0)
            undo.on_leaving(finalizer.cancel)

    def connect(self) -> tuple[Reporter, Commands] | None:
        """Connects after the first backward pass; only then is the process's rank certain."""
        if self._peers is None:
            kinds = list(KINDS)
            if self._devices.all[0].type not in ("cpu", "cuda"):
                kinds.remove("time")
                self.models.set_hooks(False, "time", "**")
            hello = host.hello(kinds)
            try:
                connection = Connection(self.socket, hello)
            except OSError:
                switch.turn_off()
                return None
            undo.on_leaving(connection.disown)
            status = {"resumed_from": self._resumed_from}
            connection.send({"status": {**status, "state": "training"}})
            reporter = Reporter(connection, self.models, self.tracker.mesh, self._first_step)
            commands = Commands(connection, self.models, kinds, status, self._hooks_changed)
            self._peers = reporter, commands
            reporter.layout(is_final=False)
            reporter.structure(self.updates.optimizers)
        return self._peers

    def steps_done(self) -> int:
        if self._kernels is None:
            return max(host.steps_done_before(self.socket), self.resumption.steps())
        return self.tracker.step.number - 1

    def _held(self) -> dict[str, int]:
        return memory.held_bytes(self.models.nodes, list(self.updates.optimizers))

    def _hooks_changed(self) -> None:
        if self._peers is not None:
            self._peers[0].structure(self.updates.optimizers, hooks_changed=True)

    def _begin_step(self, number: int, after: Mark | None = None) -> None:
        tracker, kinds = self.tracker, self.models.kinds
        sampled, detailed = self._sampler.choose(number)
        traced = self._peers is not None and number <= self._peers[1].trace_until
        sampled |= traced
        step = tracker.step = Step(number, Timeline(self._devices, sampled, after))
        # The step begins at the last one's end, or else their spans would overlap in a trace.
        step.unix_ns = time_ns() - (perf_counter_ns() - step.timeline.last.host_ns)
        step.is_sampled, step.is_traced = sampled, traced
        step.is_checked = is_checked_step(number - self._first_step + 1)
        if tracker.open_region is not None:
            step.regions.append(tracker.open_region)
        tracker.flop_cache.begin_step(step, "flops" in kinds, sampled)
        if sampled:
            step.follows, step.stride = bool(kinds), self._sampler.stride
            step.times_modules = "time" in kinds
            # Following tensors calls each operation a second time, which a profile would show.
            is_free = "memory" in kinds and not self._profiler.is_used_by_job
            step.memory = memory.Memory() if is_free else None
            step.experts = ExpertLoads()
            step.numerics = Numerics() if "numerics" in kinds else None
            step.shapes = {} if detailed and kinds else None
            if "kernels" in kinds and (detailed or traced):
                self._profile(step)
            if detailed and self._kernels is not None:
                self._kernels.add_heavy_ops()
        tracker.overhead_kind = next((kind for kind in KINDS if kind in kinds), "flops")
        self.checks.run("begin_step", step)
        copies = step.on_new_tensors is not None
        if self._kernels is not None:
            self._kernels.see_allocations(
                "all" if "memory" in kinds else "copies" if copies else None
            )
        tracker.update_interception()

    def _profile(self, step: Step) -> None:
        step.kernels = self._profiler.start(self._devices.gpu is not None)
        if step.kernels is not None and step.kernels.unavailable is None:
            step.timeline.on_mark, step.times_modules, step.memory = step.kernels.mark, True, None

    def _end_step(self) -> None:
        tracker = self.tracker
        tracker.thread = get_ident()
        self.wake()
        step, peers = tracker.step, self.connect()
        if peers is None or peers[0].connection.lost:
            switch.turn_off()
            return
        reporter, commands = peers
        self._close(step)
        end = step.timeline.last
        age = step.number - self._first_step
        if age < 2 or reporter.is_outdated():
            reporter.layout(is_final=True)
        new_hooks = age < _CLOSE_WATCH and reporter.inventory.may_have_changed()
        new_work = step.counts and self._sampler.note_work(
            None if step.is_repeat else sum(step.flops.values())
        )
        if step.is_sampled or new_hooks or new_work or reporter.is_outdated():
            reporter.structure(self.updates.optimizers)
            reporter.run(**self.run_info)
        step.reporting_ns = perf_counter_ns() - end.host_ns
        self._report(wait=False)
        overhead_kind = "time" if step.times_modules else tracker.overhead_kind
        self.models.nodes[0].spent[overhead_kind] += perf_counter_ns() - end.host_ns
        # The agent's own work counts toward the next step, but one-off work and pauses do not.
        one_off = commands.apply(step.number, lambda: self._report(wait=True))
        if one_off:
            self._sampler.restart()
        if not age:
            self._after_first_step(reporter)
        if step.shapes is not None or self._devices.all is not self._described:
            one_off |= self._describe_devices(step, reporter)
        self._begin_step(step.number + 1, None if one_off else end)
        self._profiler.allow_next()

    def _close(self, step: Step) -> None:
        tracker = self.tracker
        if step.numerics is not None:
            tracker.run_numerics(None, step.numerics.after_update)
        if step.memory is not None:
            step.memory.close()
        dispatch.intercept(False)
        for node in step.calls:
            for above in () if node.ever_called else node.chain:
                above.ever_called = True
        self.check("end_step", step)
        tracker.phase, tracker.owner, tracker.is_evaluating = "other", None, False
        step.timeline.mark("other", None, 0, step.overhead_ns)
        step.copies_done = tensors.events_after_copies()
        tracker.owners.end_step()
        tracker.flop_cache.end_step(step)
        if step.is_sampled:
            step.held = self._held()
            self._devices.update()
            step.untimed |= self._devices.on_other_gpus
        self._unread.append(step)

    def _after_first_step(self, reporter: Reporter) -> None:
        """Runs the one-off checks that have to wait until the job is under way."""
        self.tracker.dispatch_overhead_ns = host.dispatch_overhead_ns()
        self.run_info.setdefault("sharding", self.models.sharding())
        reporter.run(**self.run_info)
        if rank_and_world()[0] == 0:
            with suppress(Exception):  # The job's own objects may do anything when they are read.
                reporter.run(config=settings.find())

    def _describe_devices(self, step: Step, reporter: Reporter) -> bool:
        """Reports a change of the devices or the precision. Returns whether there was one."""
        devices, dtype = self._devices, step.main_type()
        moved = devices.all != self._described
        if dtype is None and not moved:
            return False
        precision = devices.precision(dtype, step.convolution_share())
        if precision == self._precision and not moved:
            return False
        if moved and self._described:
            self._sampler.restart()
        self._described, self._precision = devices.all, precision
        reporter.run(precision=precision)
        reporter.connection.send({"placement": host.placement(devices.all[0])})
        reporter.connection.send({"device": devices.describe(dtype)})
        return True

    def _report(self, wait: bool) -> None:
        """Reports finished steps. With `wait` (a paused or ended job), waits for the device."""
        if self._peers is None or not may_query_events():
            return
        deadline = monotonic() + _DEVICE_TIMEOUT_S
        while self._unread:
            if self._unread[0].is_readable():
                self._report_step(self._unread.popleft(), *self._peers)
                deadline = monotonic() + _DEVICE_TIMEOUT_S
            elif wait and monotonic() < deadline:
                sleep(0.005)
            else:
                break
        if self._scalars.unsent:
            self._scalars.send(self._peers[0].connection, at_once=wait)
        if wait:
            self._peers[0].counts()

    def _report_step(self, step: Step, reporter: Reporter, commands: Commands) -> None:
        began = perf_counter_ns()
        if step.kernels is not None:
            self._profiler.finish(step.kernels)
        self.checks.read(step, row := reporter.step(step))
        if "compile" in row["phases"]:
            self._history.note_time(row["phases"]["compile"])
        if self._history.has_news and not reporter.connection.is_behind:
            reporter.connection.send({"compilation": self._history.describe()})
        commands.reported(step.number)
        if step.kernels is not None:
            self.models.nodes[0].spent["kernels"] += perf_counter_ns() - began
        elif step.is_sampled:
            cost = max(step.overhead_ns - self._plain_overhead_ns, 0) + step.gpu_overhead_ns()
            cost += step.reporting_ns + perf_counter_ns() - began
            kinds = self.models.kinds
            self._sampler.note_sample(cost, heavy="memory" in kinds or "numerics" in kinds)
        else:
            self._plain_overhead_ns = step.overhead_ns
        if step.number > self._first_step:  # The first step is a warm-up.
            self._sampler.note_step(row["time_ns"])

    def _at_exit(self) -> None:
        self.updates.after_update_by_hand()
        if self._peers is not None:
            self._report(wait=True)
            self.checks.run("at_exit")
            if hasattr(sys, "last_value"):  # The job crashed, perhaps because a hook was lost.
                self._peers[0].structure(self.updates.optimizers)
        switch.turn_off()

    def _turned_off(self, reason: str | None) -> None:
        dispatch.intercept(False)
        self.tracker.step = Step(self.tracker.step.number, self.tracker.step.timeline)
        self._unread.clear()
        with suppress(Exception):
            self._profiler.stop("the agent is off")
            if self._kernels is not None:
                self._kernels.see_allocations(None)
        if self._peers is None:
            return
        connection = self._peers[0].connection
        if reason is not None:
            connection.send({"fact": {"agent_off": {"reason": reason}}})
        connection.close(wait=reason is None)

    def _forked(self) -> None:
        """A child forked during training is a worker; a child forked earlier may be a rank."""
        if self._kernels is not None:
            switch.on = False
            self._profiler.disown()
            dispatch.intercept(False)
            if self._peers is not None:
                self._peers[0].connection.disown()
