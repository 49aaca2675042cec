"""Follows non-finite values through a model's operations, back to the one that made them."""

from __future__ import annotations

import functools
import math
from bisect import bisect_right
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..health import frames
from ..model import graph
from ..model.models import Models
from ..runtime import tensors


class OriginTracer(TorchFunctionMode):
    """An origin is a dictionary with fields of the protocol's `NonFinite`."""

    def __init__(self, models: Models) -> None:
        super().__init__()
        self._models = models
        #: The non-finite tensors by id, each kept alive beside its origin.
        self._tainted: dict[int, tuple[Tensor, dict[str, Any]]] = {}
        #: For each operation that made autograd nodes: the first one's number, and the operation.
        self._numbers: list[int] = []
        self._operations: list[dict[str, Any]] = []

    def call(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], line: Any) -> Any:
        """`line` is that of the job's own call, if the job has computed an input."""
        for tensor in _floats([args, kwargs]):
            if not (tensor < math.inf).all():  # A mask holds negative infinity on purpose.
                origin = (
                    {"place": "forward", "source": line} if tensor.grad_fn else {"place": "input"}
                )
                self._tainted[id(tensor)] = (tensor, origin)
        with self, torch.enable_grad():
            return model(*args, **kwargs)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, number = getattr(function, "__name__", ""), graph.next_number()
        # Inputs are read first, since an operation may overwrite them.
        bad = [tensor for tensor in _floats([args, kwargs]) if not _is_finite(tensor)]
        had_nan = any(tensor.isnan().any() for tensor in bad)
        result = function(*args, **(kwargs or {}))
        if graph.next_number() != number:
            self._numbers.append(number)
            self._operations.append(self._here("backward", name))
        scalars = [it for it in (*args, *(kwargs or {}).values()) if isinstance(it, float)]
        takes_constant = bool(bad) or not all(map(math.isfinite, scalars))
        for tensor in _floats(args[0] if name == "__setitem__" else result):
            if _is_finite(tensor) or "empty" in name:
                self._tainted.pop(id(tensor), None)
            elif origin := self.of_values(bad):
                self._tainted[id(tensor)] = (tensor, origin)
            elif any(isinstance(it, torch.nn.Parameter) for it in bad) or had_nan:
                self._tainted[id(tensor)] = (tensor, self._here("weights", name))
            elif not takes_constant or tensor.isnan().any():
                self._tainted[id(tensor)] = (tensor, self._here("forward", name))
        return result

    def _here(self, place: str, operation: str) -> dict[str, Any]:
        stack = frames.here()
        node = self._models.node_on(stack)
        # The frames above the replay are those of the job's call of `backward`.
        first = max(n for n, (frame, _) in enumerate(stack) if frame.f_code is self.call.__code__)
        source = frames.source(stack[first:])
        return {
            "place": place,
            "module": node and node.path,
            "operation": operation,
            "source": source,
        }

    def of_values(self, value: Any) -> dict[str, Any]:
        found = (self._tainted.get(id(tensor)) for tensor in tensors.within(value))
        return next((entry[1] for entry in found if entry), {})

    def of_gradients(self, output: Any) -> dict[str, Any]:
        """The loss cannot be run again, so the backward pass starts from random gradients."""
        ends = [tensor for tensor in _floats(output) if tensor.requires_grad]
        found: list[int] = []

        def check(number: int, results: Any, gradients: Any) -> None:
            if not all(map(_is_finite, _floats(results))):
                found.append(number)
                raise StopIteration

        for node in graph.nodes_behind(ends):
            node.register_hook(functools.partial(check, node._sequence_nr()))
        leaves = [
            p for node in self._models.nodes for p in node.own_parameters() if p.requires_grad
        ]
        with suppress(StopIteration, RuntimeError):
            # Unlike `backward`, this leaves out DDP's hooks, which would wait for other ranks.
            torch.autograd.grad(ends, leaves, list(map(torch.randn_like, ends)), allow_unused=True)
        place = bisect_right(self._numbers, found[0]) if found else 0
        return self._operations[place - 1] if place else {}


def _floats(value: Any) -> list[Tensor]:
    return [it for it in tensors.within(value) if tensors.is_dense(it) and it.is_floating_point()]


def _is_finite(tensor: Tensor) -> bool:
    return bool(tensor.detach().isfinite().all())
