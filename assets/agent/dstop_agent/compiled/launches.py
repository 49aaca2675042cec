"""Finds the kernel launches in Inductor's generated code, and which operations each one runs.

Only the code is read, because a warm cache restores nothing else. For a sampled step its functions
get a copy of their code that reports each launch.
"""

from __future__ import annotations

import ast
import re
from collections import Counter
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Callable, NamedTuple

from .costs import Operation

_LAUNCH = re.compile(r"(extern_kernels|aten|torch\.ops)\.|cpp_|\w+\.run$")
_FUSED = re.compile(r"cpp_|triton_(poi|red|per|for)_")
_SOURCES = re.compile(r"Source Nodes: \[(.*?)\]")
_REPORT = "_dstop_launch"


class Launch(NamedTuple):
    name: str
    #: The modules whose work the kernel does, each with its estimated share of the time.
    shares: list[tuple[int, float]]
    is_recomputed: bool


class Launches:
    def __init__(self, module: ModuleType) -> None:
        self.module = module
        source = Path(str(module.__file__)).read_text()
        self._lines = source.splitlines()
        #: Each launch's name, and the graph's nodes that the comment above it lists.
        self._found: list[tuple[str, list[str]]] = []
        #: Each function that launches kernels, with the copy of its code.
        self._copies: list[tuple[Any, CodeType]] = []
        for owner, definition in _definitions(module, ast.parse(source)):
            self._instrument(definition)
            copy = compile(ast.Module([definition], []), str(module.__file__), "exec")
            code = next(it for it in copy.co_consts if isinstance(it, CodeType))
            if hasattr(function := getattr(owner, definition.name), "__code__"):
                self._copies.append((function, code))

    def swap(self, report: Callable[[int], object]) -> None:
        """Exchanges the functions' code with the copies; a second call undoes that."""
        setattr(self.module, _REPORT, report)
        for index, (function, code) in enumerate(self._copies):
            self._copies[index], function.__code__ = (function, function.__code__), code

    def _instrument(self, block: Any) -> None:
        body, last_line = [], block.lineno
        for statement in block.body:
            call = getattr(statement, "value", None)
            if hasattr(statement, "body"):
                self._instrument(statement)
            elif isinstance(call, ast.Call) and _LAUNCH.match(name := ast.unparse(call.func)):
                listed = _SOURCES.search("".join(self._lines[last_line : statement.lineno]))
                report = ast.parse(f"{_REPORT}({len(self._found)})").body[0]
                body.append(ast.increment_lineno(report, statement.lineno - 1))
                self._found.append(
                    (name.removesuffix(".run"), listed[1].split(", ") if listed else [])
                )
                last_line = statement.lineno
            body.append(statement)
        block.body = body

    def attribute(self, operations: list[Operation]) -> list[Launch]:
        """A library's kernel runs one operation. A fused one is shared by weight."""
        named: dict[str, list[int]] = {}
        for index, operation in enumerate(operations):
            named.setdefault(operation.source, []).append(index)
        listed = [[n for it in names for n in named.get(it, ())] for _, names in self._found]
        free = dict.fromkeys(n for n, it in enumerate(operations) if it.weight)
        anywhere = {n for own in listed for n in own}
        runs: list[list[int]] = [[] for _ in listed]
        for launch, (name, sources) in enumerate(self._found):
            if not _FUSED.match(name) and listed[launch]:
                # The comment also lists the producers of the inputs, before the operation itself.
                own = [n for n in named.get(sources[-1], listed[launch]) if n in free]
                heavy = [n for n in (*own, *reversed(listed[launch])) if operations[n].is_heavy]
                # A product that Inductor has joined with an addition is not listed at all.
                later = (n for n in free if n > max(listed[launch]) and n not in anywhere)
                heavy += [n for n in later if operations[n].is_heavy][:1]
                is_heavy = name.startswith(("extern", "triton"))
                runs[launch] = ((heavy if is_heavy else []) or own or listed[launch][-1:])[:1]
                free.pop(runs[launch][0], None)
        ends = _next_positions(runs, len(operations))
        for launch, (name, _) in enumerate(self._found):
            if _FUSED.match(name):
                # A C++ kernel has no comment, but its name lists its operators.
                earlier = (n for n in free if n < ends[launch])
                by_name = [n for n in earlier if f"_{operations[n].original}_" in name]
                light = [n for n in listed[launch] if not operations[n].is_heavy]
                runs[launch] = [n for n in listed[launch] if n in free] or light or by_name
                for index in runs[launch]:
                    free.pop(index, None)
        return [_launch(it[0], [operations[n] for n in run]) for it, run in zip(self._found, runs)]


def _definitions(module: ModuleType, tree: ast.Module) -> list[tuple[Any, ast.FunctionDef]]:
    scopes = [(module, tree.body)]
    scopes += [(getattr(module, it.name), it.body) for it in tree.body if type(it) is ast.ClassDef]
    functions = (
        (owner, it) for owner, body in scopes for it in body if type(it) is ast.FunctionDef
    )
    return [(owner, it) for owner, it in functions if re.fullmatch(r"call|partition_\d+", it.name)]


def _next_positions(runs: list[list[int]], end: int) -> list[int]:
    """For each launch, the place in the graph of the next launch whose operation is known."""
    found = []
    for run in reversed(runs):
        found.append(end := run[0] if run else end)
    return found[::-1]


def _launch(name: str, operations: list[Operation]) -> Launch:
    weights: Counter[int] = Counter()
    for operation in operations:
        weights[operation.module] += operation.weight
    total = sum(weights.values())
    shares = [(module, weight / total) for module, weight in weights.items() if weight]
    is_recomputed = bool(operations) and all(it.is_recomputed for it in operations)
    return Launch(name, shares or [(next(iter(weights), -1), 1.0)], is_recomputed)
