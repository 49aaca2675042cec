"""Lists the hooks that are not ours, and finds fault with them. It never touches one."""

from __future__ import annotations

import functools
import os
import weakref
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ..model.tree import Node
from ..runtime.guard import code_of

#: In the order in which they fire.
_PLACES = {
    "forward_pre": "_forward_pre_hooks",
    "forward": "_forward_hooks",
    "backward_pre": "_backward_pre_hooks",
    "backward": "_backward_hooks",
}
_TENSOR_PLACES = {"tensor": "_backward_hooks", "post_accumulate": "_post_accumulate_grad_hooks"}
_LISTED_IN_ONE_PLACE = 64
_RISES_TO_REPORT = 3
_FINDINGS_OF_A_KIND = 8
_ZERO = os.path.join("deepspeed", "runtime", "zero", "parameter_offload.py")


class Chain(NamedTuple):
    """The hooks in one place of one module, tensor or optimizer."""

    node: Node
    kind: str
    holder: int
    hooks: list[Any]


def _inner(hook: Any) -> Any:
    """The function that does the work, under partials and decorators."""
    for _ in range(8):
        code = getattr(hook, "__code__", None)
        cells = (
            dict(zip(code.co_freevars, getattr(hook, "__closure__", None) or ())) if code else {}
        )
        decorated = cells.get("func") if code and code.co_name.startswith("wrap") else None
        if isinstance(hook, functools.partial):
            hook = hook.func
        elif type(hook).__name__ == "_WrappedHook":
            hook = hook.hook
        elif decorated is not None and callable(_content(decorated)):
            hook = _content(decorated)
        elif code and "__wrapped__" in getattr(hook, "__dict__", ()):
            hook = hook.__wrapped__
        else:
            break
    return hook


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _describe(hook: Any) -> tuple[str, str | None]:
    hook = _inner(hook)
    code = code_of(hook)
    name = getattr(hook, "__qualname__", None) or type(hook).__qualname__
    return str(name), code and f"{code.co_filename}:{code.co_firstlineno}"


def _identity(hook: Any) -> tuple[object, ...]:
    """Equal for hooks that do the same: the same code, with the same objects bound to it."""
    bound = [*getattr(hook, "args", ()), *(getattr(hook, "keywords", None) or {}).values()]
    hook = _inner(hook)
    bound += [_content(cell) for cell in getattr(hook, "__closure__", None) or ()]
    bound += getattr(hook, "__defaults__", None) or ()
    bound.append(getattr(hook, "__self__", None) if hasattr(hook, "__code__") else hook)
    by_value = (str, int, float)
    return code_of(hook), *(
        item if type(item) in by_value else id(getattr(item, "__code__", item)) for item in bound
    )


class Inventory:
    def __init__(self) -> None:
        self._tables: list[weakref.ref[Any]] = []
        self._size = 0
        self._chains: list[Chain] = []
        self._rises: dict[tuple[int, str], tuple[int, int, int]] = {}
        self._most_zero_hooks: dict[int, int] = {}
        #: By module, the protocol's `HookInfo`s.
        self.rows: dict[Node, list[dict[str, Any]]] = {}
        self.findings: list[dict[str, Any]] = []

    def may_have_changed(self) -> bool:
        """Far cheaper than a scan."""
        return self._count() != self._size

    def _count(self) -> int:
        return sum(len(table() or ()) for table in self._tables)

    def scan(self, nodes: list[Node], optimizers: Iterable[Any]) -> bool:
        """Says whether anything differs from the last scan."""
        self._tables = []
        chains = list(self._find(nodes, optimizers))
        self._size = self._count()
        # Held on, a hook would keep alive whatever it refers to, the job's model included.
        marks = [chain._replace(hooks=list(map(id, chain.hooks))) for chain in chains]
        if marks == self._chains:
            return False
        self._chains, self.rows = marks, {}
        for node, kind, _, hooks in chains:
            self.rows.setdefault(node, []).extend(
                {"kind": kind, "owner": "foreign", "function": function, "source": source}
                for function, source in map(_describe, hooks[:_LISTED_IN_ONE_PLACE])
            )
        once = list({(c.holder, c.kind): c for c in reversed(chains)}.values())[::-1]
        self.findings = [
            *list(_duplicates(once))[:_FINDINGS_OF_A_KIND],
            *list(self._growth(once))[:_FINDINGS_OF_A_KIND],
            *self._lost_zero_hooks(nodes),
        ]
        return True

    def _find(self, nodes: list[Node], optimizers: Iterable[Any]) -> Iterator[Chain]:
        root, torch_modules = nodes[0], vars(torch.nn.modules.module)
        for node in nodes:
            module = node.module()
            fields = {} if module is None else vars(module)
            for kind, field in _PLACES.items():
                if node is root:
                    yield from self._chain(root, f"global_{kind}", torch_modules[f"_global{field}"])
                if field in fields:
                    yield from self._chain(node, kind, fields[field])
                if kind == "forward_pre" and "forward" in fields and not node.compiled:
                    # Accelerate's hooks take the place of `forward` and do their work in an object.
                    wrapper = getattr(fields.get("_hf_hook"), "pre_forward", fields["forward"])
                    wrapper = getattr(wrapper, "__func__", wrapper)
                    yield Chain(node, "forward_wrapper", id(module), [wrapper])
            for parameter in node.own_parameters():
                for kind, field in _TENSOR_PLACES.items():
                    yield from self._chain(node, kind, getattr(parameter, field, None))
        for optimizer in optimizers:
            for when in ("pre", "post"):
                table = vars(optimizer).get(f"_optimizer_step_{when}_hooks")
                yield from self._chain(root, f"optimizer_{when}", table)

    def _chain(self, node: Node, kind: str, table: Any) -> Iterator[Chain]:
        if isinstance(table, OrderedDict):  # A plain dict takes no weak reference.
            self._tables.append(weakref.ref(table))
        if table:
            yield Chain(node, kind, id(table), list(table.values()))

    def _growth(self, chains: list[Chain]) -> Iterator[dict[str, Any]]:
        earlier, self._rises = self._rises, {}
        for node, kind, holder, hooks in chains:
            first, last, rises = earlier.get((holder, kind), (len(hooks), len(hooks), 0))
            if len(hooks) < last:
                first, rises = len(hooks), 0
            rises += len(hooks) > last
            self._rises[holder, kind] = (first, len(hooks), rises)
            if rises >= _RISES_TO_REPORT:
                yield _finding(
                    "hook_growth",
                    node,
                    f"the {kind} hooks of {_name(node)} keep growing, from {first} to "
                    f"{len(hooks)} so far; the newest is {_cite(hooks[-1])}",
                    "register it once, outside the loop, or call `remove()` on its handle",
                )

    def _lost_zero_hooks(self, nodes: list[Node]) -> Iterator[dict[str, Any]]:
        """Catches what the loss cannot show: weights that stay gathered, or are never gathered."""
        earlier, self._most_zero_hooks = self._most_zero_hooks, {}
        bare = []
        for node in nodes:
            count = sum(_ZERO in (row["source"] or "") for row in self.rows.get(node, ()))
            most = self._most_zero_hooks[id(node)] = max(count, earlier.get(id(node), 0))
            if count < most:
                bare.append((node, most - count))
        if bare:
            yield _finding(
                "zero_hooks_lost",
                bare[0][0],
                f"{sum(lost for _, lost in bare)} of ZeRO-3's hooks have vanished from "
                f"{len(bare)} of the modules, first from {_name(bare[0][0])}",
                "find what removes them, often a helper for generation, and have it put them back",
            )


def _duplicates(chains: list[Chain]) -> Iterator[dict[str, Any]]:
    for node, kind, _, hooks in chains:
        if len(hooks) > 1:
            identities = [_identity(hook) for hook in hooks[-1000:]]
            ((identity, times),) = Counter(identities).most_common(1)
            if times > 1:
                hook = hooks[-1000:][identities.index(identity)]
                yield _finding(
                    "duplicate_hook",
                    node,
                    f"{_cite(hook)} is registered {times} times as a {kind} hook of {_name(node)}",
                    "register it once; a module that several parents share is reached through each",
                )


def _cite(hook: Any) -> str:
    function, source = _describe(hook)
    return f"`{function}` ({source})" if source else f"`{function}`"


def _name(node: Node) -> str:
    return f"`{node.path}`" if node.path else "the model"


def _finding(kind: str, node: Node, message: str, remedy: str) -> dict[str, Any]:
    return {"kind": kind, "module": node.path, "rank": None, "message": message, "remedy": remedy}
