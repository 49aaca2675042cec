"""Decides where one step ends: after the update, and with several optimizers after the last."""

from __future__ import annotations

import weakref
from threading import get_ident
from typing import Any, Callable

from ..model.mesh import rank_and_world
from ..probes import dispatch
from ..runtime.guard import is_capturing
from .step import Step
from .tracker import Place, Tracker


class Updates:
    def __init__(self, tracker: Tracker, end_step: Callable[[], None]) -> None:
        self._tracker = tracker
        self._end_step = end_step
        self.optimizers = tracker.optimizers
        #: Without an optimizer the job updates weights by hand, and each backward is a step.
        self.has_optimizer = False
        #: In a job that was joined in mid-step: is told of each update until it returns true.
        self.is_first_boundary: Callable[[Any], bool] | None = None
        self._in_backward = False
        #: How many optimizer calls are under way, since optimizers can wrap one another.
        self._depth = 0
        self._awaits_closure = False
        self._begun = 0
        self._outermost = (0, 0)
        self._place: Place | None = None
        self._last: Callable[[], Any] = lambda: None
        self._stepped: set[int] = set()

    def begin(self, optimizer: Any, has_closure: bool = False) -> None:
        tracker, step = self._tracker, self._tracker.step
        self._begun += 1
        if tracker.passes:
            self._in_backward = True
            return
        # `GradScaler` sets this on an optimizer that checks for overflow itself.
        step.note_overflow(vars(optimizer).get("found_inf"))
        if self._outermost[0] == id(optimizer) and self._outermost[1] != step.micro_batches:
            self._depth = 0  # The last update raised an exception.
        self._depth += 1
        if self._depth > 1:
            return
        self._outermost = (id(optimizer), step.micro_batches)
        if not tracker.models.nodes and (trained := _trained(optimizer)):
            tracker.models.admit_holder_of(trained[0], step.number)
        groups = getattr(optimizer, "param_groups", ())
        step.note_rates(id(optimizer), [group.get("lr") for group in groups])
        if step.numerics is not None:
            # A fused optimizer is given scaled gradients, and divides them itself.
            step.numerics.scale_at_update = vars(optimizer).get("grad_scale")
        self._place = self.enter_phase()
        # A closure runs the job's whole step, as Lightning's does, and the update only follows it.
        self._awaits_closure = has_closure
        if has_closure:
            tracker.restore(self._place)

    def enter_phase(self) -> Place:
        """Enters the update's phase, which includes clipping."""
        tracker, step = self._tracker, self._tracker.step
        place = tracker.place()
        tracker.move("optimizer", None)
        if step.numerics is not None:
            facts = tracker.models.nodes, rank_and_world()[1], step.micro_batches > 0
            tracker.run_numerics(None, step.numerics.before_update, *facts)
        dispatch.intercept(step.memory is not None and not tracker.in_region)
        return place

    def end(self, optimizer: Any) -> None:
        tracker = self._tracker
        if tracker.passes or not self._depth:
            return
        self._depth -= 1
        if self._depth or self._place is None:
            return
        tracker.restore(self._place)
        self._outermost = (0, 0)
        if is_capturing():
            tracker.step.captured_updates.append(weakref.ref(optimizer))
        else:
            self._after_update(optimizer)

    def after_replay(self, capture: Step) -> None:
        for update in capture.captured_updates:
            if (optimizer := update and update()) is not None:
                self._after_update(optimizer)
            elif self._tracker.step.micro_batches:
                self._close()

    def _after_update(self, optimizer: Any) -> None:
        tracker, step = self._tracker, self._tracker.step
        if self.is_first_boundary is not None:
            if self.is_first_boundary(optimizer):
                self.is_first_boundary, tracker.watching = None, True
                tracker.thread = get_ident()
            return
        did_work = step.calls or step.micro_batches or step.untimed or step.regions
        if tracker.models.nodes and self._is_last(optimizer, bool(did_work)):
            self._close()

    def after_backward(self) -> None:
        if self._awaits_closure and self._depth:
            self._tracker.move("optimizer", None)
            self._tracker.step.repeats_batch = True
        self._awaits_closure = False
        if self._in_backward:
            self._close()

    def before_scaler(self, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        return (optimizer, self._begun) if self.has_optimizer else None

    def after_scaler(self, before: tuple[Any, int], result: Any) -> None:
        """Detects an overflow, after which a gradient scaler skips a non-fused optimizer."""
        optimizer, begun = before
        if begun == self._begun:
            self._tracker.step.note_overflow(1.0)
            # The scaler may have been given a wrapper around the optimizer that is known here.
            alike = (known for known in self.optimizers if _overlap(known, optimizer))
            self._after_update(
                optimizer if optimizer in self.optimizers else next(alike, optimizer)
            )

    def after_update_by_hand(self) -> None:
        if not self.has_optimizer and self._tracker.step.micro_batches:
            self._close()

    def _close(self) -> None:
        self._in_backward = False
        if is_capturing():
            self._tracker.step.captured_updates.append(None)
        else:
            step = self._tracker.step
            # Models that take turns, as a GAN's do, each see the same samples or each other's.
            if len(self.optimizers) > 1 and step.micro_batches > 1 and not step.chunks:
                step.batches.is_unknown |= len(self._tracker.models.tops) > 1
            self._stepped.clear()
            self._end_step()

    def _is_last(self, optimizer: Any, did_work: bool) -> bool:
        """Whether this optimizer ends the step. The newest does, until another steps twice."""
        last = self._last()
        is_new = optimizer not in self.optimizers
        if not did_work and last is None:
            return False  # This call only creates the optimizer's state.
        self.optimizers.add(optimizer)
        if is_new or last is None or id(optimizer) in self._stepped:
            self._last = weakref.ref(optimizer)
            if is_new and last is not None and not _overlap(optimizer, last):
                return False  # This call belongs to a step that has been counted.
        elif optimizer is not last:
            self._stepped.add(id(optimizer))
            return False
        return did_work


def _parameters(optimizer: Any) -> list[Any]:
    return [p for group in getattr(optimizer, "param_groups", ()) for p in group["params"]]


def _trained(optimizer: Any) -> list[Any]:
    return [p for p in _parameters(optimizer) if p.grad is not None]


def _overlap(one: Any, other: Any) -> bool:
    return not set(map(id, _parameters(one))).isdisjoint(map(id, _parameters(other)))
