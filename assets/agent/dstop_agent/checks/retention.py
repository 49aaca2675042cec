"""Notes the tensors that one step makes, to see some steps later which of them the job has kept."""

from __future__ import annotations

import gc
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from ..health import frames
from ..model import tree
from ..model.tree import Node
from ..runtime import tensors
from ..runtime.guard import code_of

_MOST_TENSORS = 20_000


class _InGraph:
    """Lives in an autograd node's metadata, and so exactly as long as the node."""


class Retention:
    def __init__(self, step: int) -> None:
        self.step = step
        #: By storage: a weak reference, the module and the line that made it, its shape, and
        #: whether the line is only that of a `forward`.
        self._made: dict[int, tuple[weakref.ref[Any], Node | None, Any, str, bool]] = {}
        self._graphs: list[weakref.ref[_InGraph]] = []
        self._collections = -1
        self._older: set[int] = set()

    def begin(self) -> None:
        """Call this as `step` begins. What the step before it used, such as data, is not new."""
        self._older, self._graphs = set(self._made), []

    def enter(self, node: Node, caller: Node | None, inputs: Any) -> None:
        self.note(inputs, caller)
        self.note_young(caller)

    def leave(self, node: Node, output: Any) -> None:
        self.note(output, node)
        self.note_young(node)
        made_by: Any = getattr(tensors.first_float(output), "grad_fn", None)
        if made_by is not None and len(self._graphs) < _MOST_TENSORS:
            self._graphs.append(weakref.ref(made_by.metadata.setdefault("dstop.alive", _InGraph())))

    def note_young(self, maker: Node | None) -> None:
        """Finds tensors that no watched operation made, among the collector's youngest objects."""
        count, collections, _ = gc.get_count()
        if count < _MOST_TENSORS:  # A job that has turned collection off has no young objects.
            young = gc.get_objects(0) + (
                [] if collections == self._collections else gc.get_objects(1)
            )
            self._collections = collections
            self._note([it for it in young if type(it) is torch.Tensor], maker, has_line=False)

    def note(self, value: Any, maker: Node | None) -> None:
        self._note(tensors.within(value), maker, has_line=True)

    def _note(self, found: Iterable[torch.Tensor], maker: Node | None, has_line: bool) -> None:
        for tensor in found:
            if tensors.is_dense(tensor) and len(self._made) < _MOST_TENSORS:
                storage = tensor.untyped_storage()
                known = self._made.get(storage._cdata)
                if known is None or known[0]() is None:
                    self._older.discard(storage._cdata)
                    source = frames.source(frames.here()) if has_line else _forward_of(maker)
                    entry = weakref.ref(storage), maker, source, tensors.label(tensor), not has_line
                    self._made[storage._cdata] = entry

    def survivors(self, nodes: list[Node]) -> dict[str, Any]:
        """The protocol's `Retained`. Weights and their gradients are meant to stay."""
        parameters = tree.parameters_below(nodes)[0].values()
        meant = tensors.storages([*parameters, *(parameter.grad for parameter in parameters)])
        kept: list[Any] = [
            (storage.nbytes(), *facts)
            for key, (reference, *facts) in self._made.items()
            if (storage := reference()) is not None and key not in meant and key not in self._older
        ]
        total = sum(size for size, *_ in kept)
        below: Counter[Node] = Counter()
        for size, maker, *_ in kept:
            below.update(dict.fromkeys(maker.chain if maker else (), size))
        holders = [node for node, size in below.items() if 3 * size > 2 * total]
        module = max(holders, key=lambda node: len(node.chain), default=None)
        nothing = (0, None, None, None, False)
        _, _, source, shape, is_rough = max(kept, key=lambda it: it[0], default=nothing)
        return {
            "step": self.step,
            "bytes": total,
            "tensors": len(kept),
            "module": module and module.path,
            "largest": shape,
            "source": source,
            "source_is_rough": is_rough,
            "holds_graph": any(reference() is not None for reference in self._graphs),
        }


def _forward_of(node: Node | None) -> dict[str, Any] | None:
    """The protocol's `Frame` for the start of a module's `forward`, if that is the user's own."""
    code = code_of(getattr(node and node.module(), "forward", None))
    if code is None or not frames.is_users(code.co_filename):
        return None
    return {"file": code.co_filename, "line": code.co_firstlineno, "function": code.co_name}
