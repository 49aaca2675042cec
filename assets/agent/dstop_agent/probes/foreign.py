"""Lists the job's own hooks and counts their faults, without ever changing a hook."""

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

#: The places of a module's hooks and the attributes that hold them, in firing order.
_PLACES = {
    "forward_pre": "_forward_pre_hooks",
    "forward": "_forward_hooks",
    "backward_pre": "_backward_pre_hooks",
    "backward": "_backward_hooks",
}
_TENSOR_PLACES = {"tensor": "_backward_hooks", "post_accumulate": "_post_accumulate_grad_hooks"}
_LISTED_IN_ONE_PLACE = 64
_RISES_TO_REPORT = 3
_PLACES_TO_REPORT = 8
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


def _row(kind: str, hook: Any) -> dict[str, Any]:
    hook = _inner(hook)
    code = code_of(hook)
    name = getattr(hook, "__qualname__", None) or type(hook).__qualname__
    source = code and f"{code.co_filename}:{code.co_firstlineno}"
    return {"kind": kind, "owner": "foreign", "function": str(name), "source": source}


def _identity(hook: Any) -> tuple[object, ...]:
    """Returns a key that is equal for hooks with the same code and the same bound objects."""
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
        #: The protocol's `HookInfo`s for each module.
        self.rows: dict[Node, list[dict[str, Any]]] = {}
        #: The protocol's `Fact`s, by kind.
        self.facts = self._gather_facts([], [])

    def may_have_changed(self) -> bool:
        """Whether the hooks may have changed. This check is far cheaper than a scan."""
        return self._count() != self._size

    def _count(self) -> int:
        return sum(len(table() or ()) for table in self._tables)

    def scan(self, nodes: list[Node], optimizers: Iterable[Any]) -> bool:
        """Lists the hooks again. Returns whether anything differs from the last scan."""
        self._tables = []
        chains = list(self._find(nodes, optimizers))
        self._size = self._count()
        # Keep ids only: a hook would keep alive whatever it refers to, the job's model included.
        marks = [chain._replace(hooks=list(map(id, chain.hooks))) for chain in chains]
        if marks == self._chains:
            return False
        self._chains, self.rows = marks, {}
        for node, kind, _, hooks in chains:
            self.rows.setdefault(node, []).extend(
                _row(kind, hook) for hook in hooks[:_LISTED_IN_ONE_PLACE]
            )
        once = list({(c.holder, c.kind): c for c in reversed(chains)}.values())[::-1]
        self.facts = self._gather_facts(once, nodes)
        return True

    def _gather_facts(self, chains: list[Chain], nodes: list[Node]) -> dict[str, Any]:
        return {
            "duplicate_hooks": list(_duplicates(chains))[:_PLACES_TO_REPORT],
            "growing_hooks": list(self._growth(chains))[:_PLACES_TO_REPORT],
            "lost_zero_hooks": self._lost_zero_hooks(nodes),
        }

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
                yield {**_counted(node, kind, hooks[-1], len(hooks)), "first_count": first}

    def _lost_zero_hooks(self, nodes: list[Node]) -> dict[str, Any]:
        """Detects lost ZeRO-3 hooks, which leave weights gathered, or never gather them."""
        earlier, self._most_zero_hooks = self._most_zero_hooks, {}
        lost = {}
        for node in nodes:
            count = sum(_ZERO in (row["source"] or "") for row in self.rows.get(node, ()))
            most = self._most_zero_hooks[id(node)] = max(count, earlier.get(id(node), 0))
            if count < most:
                lost[node.path] = most - count
        first = next(iter(lost), None)
        return {"hooks": sum(lost.values()), "modules": len(lost), "first_module": first}


def _duplicates(chains: list[Chain]) -> Iterator[dict[str, Any]]:
    for node, kind, _, hooks in chains:
        if len(hooks) > 1:
            identities = [_identity(hook) for hook in hooks[-1000:]]
            ((identity, times),) = Counter(identities).most_common(1)
            if times > 1:
                yield _counted(node, kind, hooks[-1000:][identities.index(identity)], times)


def _counted(node: Node, kind: str, hook: Any, count: int) -> dict[str, Any]:
    return {"hook": {**_row(kind, hook), "module": node.path}, "count": count}
