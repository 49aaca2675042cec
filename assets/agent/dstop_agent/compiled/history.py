"""Lists the graphs that Dynamo has compiled, where it had to break them, and how long that took."""

from __future__ import annotations

import re
from time import perf_counter_ns
from typing import Any

import torch

from ..health.frames import PACKAGE, is_users
from ..model.tree import Node
from ..runtime.guard import guarded
from ..runtime.imports import after_import
from ..runtime.wrapping import around

_MOST_ROWS = 256
_LONGEST_REASON = 300


class History:
    def __init__(self) -> None:
        #: The protocol's rows, by the function's place and by the break's.
        self._graphs: dict[tuple[Any, ...], dict[str, Any]] = {}
        self._breaks: dict[tuple[Any, ...], dict[str, Any]] = {}
        #: The rows of the frames that are being compiled, innermost last.
        self._open: list[dict[str, Any]] = []
        self._compile_ns = 0
        self.has_news = False

    def install(self) -> None:
        after_import("torch._dynamo.convert_frame", guarded(self._watch_frames))
        after_import("torch._dynamo.symbolic_convert", guarded(self._watch_breaks))

    def _watch_frames(self, module: Any) -> None:
        around(module, "_compile", self._begin_frame, self._end_frame)

    def _begin_frame(self, code: Any, *args: Any, **kwargs: Any) -> Any:
        # The code after a break is a function of its own, which begins at the line of the break.
        resumed = re.fullmatch(
            r"(?:torch_dynamo_resume_in_)+(.*?)(?:_at_\d+)*_at_(\d+)", code.co_name
        )
        name, line = (
            (resumed[1], int(resumed[2])) if resumed else (code.co_name, code.co_firstlineno)
        )
        function = {"file": code.co_filename, "line": line, "function": name}
        new = {
            "function": function,
            "module": None,
            "operations": 0,
            "compiles": 0,
            "compile_ns": 0,
        }
        self._open.append(self._graphs.get(key := tuple(function.values()), new))
        return key, perf_counter_ns()

    def _end_frame(self, begun: Any, result: Any) -> None:
        row, time_ns = self._open.pop(), perf_counter_ns() - begun[1]
        row["compile_ns"] += time_ns
        if row["compiles"] and len(self._graphs) < _MOST_ROWS:
            self._graphs[begun[0]] = row
        self.has_news = True

    def note_graph(self, traced: Any, caller: Node | None) -> None:
        if self._open:
            row = self._open[-1]
            row["operations"] = sum(node.op.startswith("call") for node in traced.graph.nodes)
            row["compiles"] += 1
            row["module"] = caller.path if caller and row["module"] is None else row["module"]

    def _watch_breaks(self, module: Any) -> None:
        if hasattr(module.InstructionTranslatorBase, "log_graph_break"):
            around(module.InstructionTranslatorBase, "log_graph_break", self._note_break)

    def _note_break(
        self, translator: Any, options: Any, reason: str = "", exc: Any = None, **_: Any
    ) -> None:
        if getattr(exc, "logged", False) or len(self._breaks) >= _MOST_ROWS:
            return
        stack = getattr(exc, "real_stack", None) or torch._guards.TracingContext.extract_stack()
        stack = [it for it in stack if not it.filename.startswith(PACKAGE)]
        last = next(
            iter([it for it in reversed(stack) if is_users(it.filename)] or stack[-1:]), None
        )
        source = last and {"file": last.filename, "line": last.lineno, "function": last.name}
        # A break in a loop is raised while its cause is being handled.
        causes = (getattr(it, "gb_type", None) for it in (getattr(exc, "__context__", None), exc))
        what = "; ".join(dict.fromkeys(filter(None, causes))) or reason.strip().partition("\n")[0]
        what = what[:_LONGEST_REASON]
        key = (last and last.filename, last and last.lineno)
        self._breaks.setdefault(key, {"reason": what, "source": source or None, "count": 0})[
            "count"
        ] += 1

    def note_time(self, time_ns: int) -> None:
        """Adds a step's phase `compile`, which also covers backward graphs and autotuning."""
        self._compile_ns += time_ns
        self.has_news = True

    def describe(self) -> dict[str, Any]:
        """The protocol's `Compilation`."""
        self.has_news = False
        graphs, breaks = ([dict(row) for row in it.values()] for it in (self._graphs, self._breaks))
        in_frames = sum(row["compile_ns"] for row in graphs)
        return {"graphs": graphs, "breaks": breaks, "compile_ns": max(self._compile_ns, in_frames)}
