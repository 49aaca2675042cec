"""Counts how often `torch.compile` compiles a function again, and notes the guard that failed."""

from __future__ import annotations

import re
import sys
from typing import Any

from ..runtime.guard import guarded
from ..runtime.imports import after_import
from ..runtime.wrapping import around
from ..tracking.step import Step
from .check import Check

_FUNCTIONS_SENT = 8
_LONGEST_GUARD = 500
#: torch writes a reason as `0/3: GUARD  # CODE  # FILE:LINE in FUNCTION`, with a shortened path.
_PLACE = re.compile(r"# (\S+\.py):(\d+) in (\S+)")


class Recompiles(Check):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        #: The protocol's `Recompiled`, by the function's file and line.
        self._functions: dict[tuple[str, int], dict[str, Any]] = {}
        #: The functions that were compiled again in the step under way.
        self._in_step: list[dict[str, Any]] = []

    def install(self) -> None:
        after_import("torch._dynamo.convert_frame", guarded(self._watch))

    def _watch(self, module: Any) -> None:
        def begin(entry: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
            return None if kwargs.get("skip_logging") else frame.f_code

        if hasattr(module, name := "get_and_maybe_log_recompilation_reasons"):
            around(module, name, begin, self._note)

    def _note(self, code: Any, reasons: list[str] | None) -> None:
        file, line, number = code.co_filename, code.co_firstlineno, self.tracker.step.number
        source = {"file": file, "line": line, "function": code.co_name}
        new = {"function": source, "first_step": number, "steps": 0, "time_ns": 0}
        function = self._functions.setdefault((file, line), new)
        function["guard"], function["guard_source"] = (
            _parse(reasons[0]) if reasons else (None, None)
        )
        function["last_step"] = number
        # Layers that share code compile one after another in a single step, which counts once.
        if not any(known is function for known in self._in_step):
            function["steps"] += 1
            self._in_step.append(function)

    def end_step(self, step: Step) -> None:
        if self._in_step:
            step.results[self], self._in_step = self._in_step, []

    def read_step(self, step: Step, row: dict[str, Any]) -> None:
        if functions := step.results.get(self):
            for function in functions:
                function["time_ns"] += row["phases"].get("compile", 0) // len(functions)
            worst = sorted(self._functions.values(), key=lambda function: -function["steps"])
            self.report("recompiles", [dict(function) for function in worst[:_FUNCTIONS_SENT]])


def _parse(reason: str) -> tuple[str, dict[str, Any] | None]:
    """Splits a reason into its guard and the protocol's `Frame` of the line that made the guard."""
    guard = re.sub(r"^[\d/_]+: ", "", reason.splitlines()[0].partition("  # ")[0]).strip()
    guard = re.sub(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", r".\1", guard)
    if (place := _PLACE.search(reason)) is None:
        return guard[:_LONGEST_GUARD], None
    files = (
        getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())
    )
    file = next((it for it in files if isinstance(it, str) and it.endswith(place[1])), place[1])
    return guard[:_LONGEST_GUARD], {"file": file, "line": int(place[2]), "function": place[3]}
