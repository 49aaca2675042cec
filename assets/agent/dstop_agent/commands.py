"""Carries out the supervisor's commands, between steps."""

from __future__ import annotations

from typing import Any, Callable

from .model.models import Models
from .runtime import pattern
from .runtime.connection import Connection


class Commands:
    def __init__(
        self,
        connection: Connection,
        models: Models,
        kinds: list[str],
        status: dict[str, Any],
        hooks_changed: Callable[[], None],
    ) -> None:
        """`status` has the fields of the protocol's `Status` that no command changes."""
        self._status = status
        self._connection = connection
        self._models = models
        self._kinds = kinds
        self._hooks_changed = hooks_changed
        self.paused = False
        #: The last step to trace.
        self.trace_until = 0
        #: The id and the answer of each command that is answered once some step has been reported.
        self._due: list[tuple[int, int, str]] = []
        self._one_more = False

    def reported(self, step: int) -> None:
        for _, command_id, text in (due for due in self._due if due[0] <= step):
            self._reply(command_id, text)
        self._due = [due for due in self._due if due[0] > step]

    def apply(self, step: int, settle: Callable[[], None]) -> bool:
        """Applies queued commands, and blocks while paused. Returns whether there were any."""
        any_command, self._one_more = False, False
        while not self._connection.commands.empty() or (self.paused and not self._one_more):
            if self.paused and not self._one_more:
                settle()
            message = self._connection.commands.get()
            if message is None:
                self.paused = False
                break
            any_command = True
            self._carry_out(message["id"], message["command"], step)
        return any_command

    def _carry_out(self, command_id: int, command: dict[str, Any], step: int) -> None:
        verb = command["verb"]
        if verb in ("attach", "detach"):
            self._set_hooks(command_id, verb, command["kind"], command["pattern"])
        elif verb == "trace":
            self.trace_until = max(self.trace_until, step + command["steps"])
            self._due.append((step + command["steps"], command_id, "traced"))
        elif verb in ("pause", "step", "resume"):
            self.paused, self._one_more = verb != "resume", verb == "step"
            state = "paused" if self.paused else "training"
            self._connection.send({"status": {**self._status, "state": state}})
            if verb == "step":
                self._due.append((step + 1, command_id, f"paused after step {step + 1}"))
            else:
                self._reply(command_id, f"paused after step {step}" if self.paused else "resumed")
        else:
            self._refuse(command_id, f"a Python job does not offer `{verb}`")

    def _set_hooks(self, command_id: int, verb: str, kind: str, paths: str) -> None:
        kinds = self._kinds if (verb, kind) == ("detach", "all") else [kind]
        known = ", ".join(self._kinds)
        if kinds[0] not in self._kinds:
            left_alone = "; the job's own hooks are never removed" if verb == "detach" else ""
            self._refuse(
                command_id, f"`{kind}` is no kind of hook here: use one of {known}{left_alone}"
            )
        elif refusal := pattern.refusal(paths, [node.path for node in self._models.nodes]):
            self._refuse(command_id, refusal)
        else:
            count = sum(self._models.set_hooks(verb == "attach", each, paths) for each in kinds)
            self._hooks_changed()
            self._reply(command_id, f"{verb}ed {count} hook{'' if count == 1 else 's'}")

    def _reply(self, command_id: int, text: str) -> None:
        self._connection.send({"reply": {"id": command_id, "outcome": {"Ok": {"text": text}}}})

    def _refuse(self, command_id: int, message: str) -> None:
        outcome = {"Err": {"code": 2, "message": message}}
        self._connection.send({"reply": {"id": command_id, "outcome": outcome}})
