"""The agent's life: it wakes at the first model call, and does its work between steps."""

from __future__ import annotations

import atexit
import os
import sys
from collections import deque
from contextlib import suppress
from threading import get_ident
from time import monotonic, perf_counter_ns, sleep
from typing import Any

import torch

from . import dispatch, figures, host, memory, timeline
from .backward import Backward
from .guard import guarded, is_capturing, switch
from .link import Link
from .models import Models
from .numerics import Numerics
from .orders import Orders
from .pace import Pace
from .report import Reporter
from .step import Step
from .tracker import Tracker
from .tree import KINDS
from .updates import Updates

#: For so many steps a change of the job's hooks is looked into at once; later, at the next sample.
_CLOSE_WATCH = 16
_DEVICE_PATIENCE_S = 5


class Agent:
    def __init__(self, socket: str) -> None:
        self._socket = socket
        self.models = Models()
        self.tracker = Tracker(self.models, self._before_call)
        self.backward = Backward(self.tracker)
        self.updates = Updates(self.tracker, self._end_step)
        #: What libraries have told of the run, as fields of the protocol's `RunInfo`.
        self.run_info: dict[str, Any] = {}
        self._pace = Pace()
        self._kernels: dispatch.Kernels | None = None
        self._device = torch.device("cpu")
        self._peers: tuple[Reporter, Orders] | None = None
        #: Finished steps whose figures the device has yet to deliver.
        self._unread: deque[Step] = deque()
        self._first_step = 1
        self._plain_overhead_ns = 0
        switch.when_off = self._turned_off
        os.register_at_fork(after_in_child=self._forked)

    def _before_call(self) -> None:
        if self._kernels is None:
            self._wake()
        self.updates.after_update_by_hand()
        step = self.tracker.step
        if step.memory is not None and step.memory.base is None:
            step.memory.base = sum(self._held().values())

    def _wake(self) -> None:
        self._kernels = dispatch.Kernels(self.tracker)
        self._device = host.device_of(self.models.nodes)
        if self._device.type not in ("cpu", "cuda"):
            self.models.set_hooks(False, "time", "**")
        self._first_step = host.steps_done_before(self._socket) + 1
        self._begin_step(self._first_step)
        leave = guarded(self._leave)
        atexit.register(leave)
        if "multiprocessing.util" in sys.modules:  # whose forked children skip `atexit`
            sys.modules["multiprocessing.util"].Finalize(None, leave, exitpriority=0)

    def connect(self) -> tuple[Reporter, Orders] | None:
        """Waits for the first backward pass: only then is this a rank, and its number certain."""
        if self._peers is None:
            kinds = [k for k in KINDS if k != "time" or self._device.type in ("cpu", "cuda")]
            hello = host.hello(kinds)
            try:
                link = Link(self._socket, hello, self._activity)
            except OSError:
                switch.turn_off()
                return None
            reporter = Reporter(link, self.models, self._first_step)
            self._peers = reporter, Orders(link, self.models, kinds, self._hooks_changed)
            reporter.structure(self.updates.optimizers)
            reporter.run(replicas=hello["world"])
            link.send({"status": {"state": "training"}})
        return self._peers

    def steps_done(self) -> int:
        if self._kernels is None:
            return host.steps_done_before(self._socket)
        return self.tracker.step.number - 1

    def _activity(self) -> dict[str, Any]:
        """Runs on the link's thread."""
        tracker = self.tracker
        node = tracker.here
        return {
            "step": tracker.step.number,
            "module": node and node.path,
            "waiting": tracker.waiting,
        }

    def _held(self) -> dict[str, int]:
        return memory.held_bytes(self.models.nodes, list(self.updates.optimizers))

    def _hooks_changed(self) -> None:
        if self._peers is not None:
            self._peers[0].structure(self.updates.optimizers, hooks_changed=True)

    def _begin_step(self, number: int, began: int | None = None) -> None:
        tracker, kinds = self.tracker, self.models.kinds
        sampled, detailed = self._pace.choose(number)
        step = tracker.step = Step(number, began)
        step.is_traced = self._peers is not None and number <= self._peers[1].trace_until
        tracker.routine.begin_step(step, "flops" in kinds, sampled or step.is_traced)
        if sampled or step.is_traced:
            step.follows, step.stride = bool(kinds), self._pace.stride
            step.times_modules = "time" in kinds
            step.timeline = timeline.Timeline(self._device)
            step.memory = memory.Memory() if "memory" in kinds else None
            step.numerics = Numerics() if "numerics" in kinds else None
            step.shapes = {} if detailed and kinds else None
        if self._kernels is not None:
            self._kernels.see_allocations("memory" in kinds)
        tracker.payer = next((kind for kind in KINDS if kind in kinds), "flops")
        tracker.move("other", None)

    def _end_step(self) -> None:
        tracker = self.tracker
        tracker.thread = get_ident()
        if self._kernels is None:
            self._wake()
        step, peers = tracker.step, self.connect()
        if peers is None or peers[0].link.lost:
            switch.turn_off()
            return
        reporter, orders = peers
        self._close(step)
        began = step.began + step.time_ns
        regions = figures.mark_compiled(self.models.nodes, step, tracker.compiled_outside)
        tracker.compiled_outside = False
        age = step.number - self._first_step
        new_hooks = age < _CLOSE_WATCH and reporter.inventory.may_have_changed()
        new_work = step.counts and self._pace.note_work(sum(step.flops.values()))
        if step.timeline is not None or regions or new_hooks or new_work or reporter.is_outdated():
            reporter.structure(self.updates.optimizers)
            reporter.run(**self.run_info)
        self._report(wait=False)
        self._set_pace(step, perf_counter_ns() - began)
        # The agent's own work counts toward the next step, but one-off work and pauses do not.
        fresh = orders.obey(step.number, lambda: self._report(wait=True))
        if fresh:
            self._pace.restart()
        if not age:
            self._introduce(step, reporter)
        self._begin_step(step.number + 1, None if fresh or not age else began)

    def _close(self, step: Step) -> None:
        tracker = self.tracker
        if step.numerics is not None:
            tracker.measure("numerics", step.numerics.after_update)
        if step.memory is not None:
            step.memory.close()
        tracker.move("other", None)
        step.time_ns = perf_counter_ns() - step.began
        tracker.owners.end_step()
        tracker.routine.end_step(step)
        if step.timeline is not None:
            step.held = self._held()
        if self._device.type == "cuda":
            step.finished = timeline.cuda_event(self._device)
        self._unread.append(step)

    def _set_pace(self, step: Step, reporting_ns: int) -> None:
        self._pace.note_step(step.time_ns)
        kinds = self.models.kinds
        payer = "time" if step.times_modules else self.tracker.payer
        self.models.nodes[0].spent[payer] += reporting_ns
        if step.timeline is None:
            self._plain_overhead_ns = step.overhead_ns
        else:
            extra = max(step.overhead_ns - self._plain_overhead_ns, 0) + reporting_ns
            self._pace.note_sample(extra, heavy="memory" in kinds or "numerics" in kinds)

    def _introduce(self, step: Step, reporter: Reporter) -> None:
        """What is best found out once the job is under way."""
        self.tracker.step = Step(step.number + 1)
        self.tracker.detour_ns = host.detour_ns()
        if self._kernels is not None:
            self._kernels.add_heavy_ops()
        reporter.run(precision=host.precision(self._device, step.main_type()))
        reporter.link.send({"device": host.describe(self._device, step.main_type())})
        self.run_info.setdefault("sharding", host.sharding(self.models.nodes, self.models.wrappers))
        reporter.run(**self.run_info)

    def _report(self, wait: bool) -> None:
        """Waiting for the device is for when the job is paused or over, and even then is brief."""
        if self._peers is None or is_capturing():
            return
        reporter, orders = self._peers
        deadline = monotonic() + _DEVICE_PATIENCE_S
        while self._unread:
            if self._unread[0].is_readable():
                step = self._unread.popleft()
                reporter.step(step)
                orders.reported(step.number)
            elif wait and monotonic() < deadline:
                sleep(0.005)
            else:
                break
        if wait:
            reporter.counts()

    def _leave(self) -> None:
        self.updates.after_update_by_hand()
        if self._peers is not None:
            self._report(wait=True)
            if hasattr(sys, "last_value"):  # The job crashed, perhaps for want of a hook.
                self._peers[0].structure(self.updates.optimizers)
        switch.turn_off()

    def _turned_off(self, reason: str | None) -> None:
        dispatch.intercept(False)
        self.tracker.step = Step(self.tracker.step.number)
        self._unread.clear()
        with suppress(Exception):
            if self._kernels is not None:
                self._kernels.see_allocations(False)
        if self._peers is None:
            return
        link = self._peers[0].link
        if reason is not None:
            finding = {
                "kind": "agent_off",
                "rank": host.rank_and_world()[0],
                "message": reason,
                "remedy": "the job goes on unwatched; please report this, with torch's version",
            }
            link.send({"finding": finding})
        link.close(wait=reason is None)

    def _forked(self) -> None:
        """A child of a process that trains is a worker. One made earlier may be a rank."""
        if self._kernels is not None:
            switch.on = False
            dispatch.intercept(False)
            if self._peers is not None:
                self._peers[0].link.disown()
