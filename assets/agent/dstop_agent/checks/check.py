"""The moments of a step that a check can watch, and the guard that keeps checks apart."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Callable

from ..model.tree import Node
from ..runtime import guard
from ..runtime.connection import Connection
from ..tracking.step import Step
from ..tracking.tracker import Tracker


class Check:
    """A check overrides the methods that it needs. None may wait for the GPU."""

    #: The moments that the check needs only in steps with `is_checked`.
    rare_moments: tuple[str, ...] = ()

    def __init__(self, tracker: Tracker, connection: Callable[[], Connection | None]) -> None:
        self.tracker = tracker
        self._connection = connection

    def report(self, kind: str, fact: object) -> None:
        """Sends the protocol's `Fact`, which replaces the last of its kind."""
        if connection := self._connection():
            connection.send({"fact": {kind: fact}})

    def offer(self, event: object) -> None:
        """Sends an event that comes again and again, and so may be dropped."""
        if connection := self._connection():
            connection.offer(event)

    def install(self) -> None:
        """Runs right after torch has been imported."""

    def begin_step(self, step: Step) -> None: ...

    def before_call(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Runs before an outermost call of a model that records gradients."""

    def before_backward(self, outputs: Any, loss: Any) -> None:
        """`loss` is a number on a CPU, a copy that is not yet readable on a GPU, or `None`."""

    def after_backward(self) -> None: ...

    def after_update(self, optimizer: Any) -> None: ...

    def end_step(self, step: Step) -> None: ...

    def read_step(self, step: Step, row: dict[str, Any]) -> None:
        """Runs once the device has finished the step. `row` is the protocol's `Step`."""

    def on_error(self, error: Exception) -> None:
        """Runs as an error of the job passes one of the agent's wrappers."""

    def at_exit(self) -> None: ...


class Checks:
    """Runs every check at each moment. An error in one check turns off only that check."""

    def __init__(self, checks: Iterable[Check]) -> None:
        self._checks = list(checks)
        self._methods: dict[tuple[str, bool], list[Any]] = {}

    def run(self, moment: str, *args: Any, is_checked: bool = True) -> None:
        if (methods := self._methods.get((moment, is_checked))) is None:
            methods = self._methods[moment, is_checked] = [
                getattr(check, moment)
                for check in self._checks
                if moment in vars(type(check)) and (is_checked or moment not in check.rare_moments)
            ]
        for method in methods:
            try:
                method(*args)
            except Exception as error:
                self._turn_off(method.__self__, error)

    def read(self, step: Step, row: dict[str, Any]) -> None:
        """Runs what checks have put off until the step's copies from the device are readable."""
        for method, *args in step.when_read:
            try:
                method(*args)
            except Exception as error:
                self._turn_off(method.__self__, error)
        step.when_read.clear()
        self.run("read_step", step, row)

    def _turn_off(self, check: Check, error: Exception) -> None:
        if guard.is_jobs_own(error):
            guard.fail(error)
        elif check in self._checks and not guard.is_out_of_memory(error):
            self._checks.remove(check)
            self._methods = {}
            what = f"the agent turned off its check {type(check).__name__}"
            check.report("agent_off", {"reason": f"{what} after {guard.explain(error)}"})


def is_checked_step(age: int) -> bool:
    """Picks by a step's number in its process, so all ranks agree: often at first, then rarely."""
    return age < 4 or age % min(max(1 << age.bit_length() >> 4, 4), 512) == 0
