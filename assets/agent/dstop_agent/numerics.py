"""The `numerics` hook. Its sums stay on the device until the step is over, so nothing waits."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from . import dispatch, tensors, tree
from .link import real
from .tree import Node

_BINS = 16
_HISTOGRAM_SAMPLE = 4096
#: Large tensors go in pieces, so that the temporaries stay small beside the job's own.
_PIECE = 1 << 22
#: The size of an update takes a copy of the weights, which must not cost the job its memory.
_LARGEST_COPY = 512 << 20


@contextmanager
def _unseen() -> Iterator[None]:
    """Hides the agent's arithmetic from autograd, the job's modes and the agent's other hooks."""
    was = dispatch.is_intercepting()
    dispatch.intercept(False)
    try:
        with torch.no_grad(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            yield
    finally:
        dispatch.intercept(was)


def _summary(values: Tensor) -> Tensor:
    """Finite count, zeros, largest magnitude, scaled mean and variance, and the histogram."""
    finite = values.isfinite()
    count = finite.sum()
    clean = torch.where(finite, values, 0)
    clean = clean if clean.dtype is torch.float64 else clean.float()
    magnitudes = clean.abs()
    largest = magnitudes.max()
    scaled = clean.div_(largest.clamp_min(1e-30))  # so that squares cannot overflow
    mean = scaled.sum() / count.clamp_min(1)
    variance = scaled.sub_(mean).mul_(finite).square_().sum() / count.clamp_min(1)
    sample = magnitudes[:: max(len(values) // _HISTOGRAM_SAMPLE, 1) | 1]
    bins = ((sample.log2() + 24) / 2).floor().clamp(0, _BINS - 1).masked_fill(sample == 0, -1)
    histogram = (bins[:, None] == torch.arange(_BINS, device=values.device)).sum(0)
    head = [count, (values == 0).sum(), largest, mean, variance]
    return torch.cat([torch.stack([part.double() for part in head]), histogram.double()])


class _Values:
    """The distribution of every tensor added."""

    def __init__(self) -> None:
        self._count = 0
        self._pieces: list[Tensor] = []

    def add(self, tensor: Tensor | None) -> None:
        if tensor is None or not tensors.is_dense(tensor) or tensor.element_size() < 2:
            return
        with _unseen():
            for piece in tensor.detach().reshape(-1).split(_PIECE) if tensor.numel() else ():
                if (summary := tensors.to_host(_summary(piece))) is not None:
                    self._count += len(piece)
                    self._pieces.append(summary)

    def read(self) -> dict[str, Any] | None:
        if not self._pieces:
            return None
        rows = [piece.tolist() for piece in self._pieces]
        finite = sum(row[0] for row in rows)
        mean = sum(n * top * scaled for n, _, top, scaled, *_ in rows) / max(finite, 1)
        spread = math.hypot(
            *(
                math.sqrt(n / max(finite, 1)) * math.hypot(top * var**0.5, top * scaled - mean)
                for n, _, top, scaled, var, *_ in rows
            )
        )
        return {
            "count": self._count,
            "mean": real(mean),
            "std": real(spread),
            "max_abs": real(max(row[2] for row in rows)),
            "zeros": int(sum(row[1] for row in rows)),
            "non_finite": self._count - int(finite),
            "histogram": [int(sum(column)) for column in zip(*(row[5:] for row in rows))],
        }


class Numerics:
    def __init__(self) -> None:
        self.outputs: dict[Node, _Values] = {}
        self.gradients: dict[Node, _Values] = {}
        #: By parameter: each norm of this rank's share.
        self._norms: dict[int, dict[str, Tensor | None]] = {}
        self._shared_by: dict[int, int] = {}
        self._before: list[tuple[int, Tensor, Tensor]] = []
        self._without_gradient: list[tuple[int, Tensor]] = []
        self._members: dict[Node, list[int]] = {}

    def add_output(self, node: Node, output: Any) -> Tensor | None:
        """Returns the tensor measured: the first floating one, and the loss only if alone."""
        found = [t for t in tensors.within(output) if t.is_floating_point()]
        tensor = next((t for t in found if t.dim()), found[0] if found else None)
        self.outputs.setdefault(node, _Values()).add(tensor)
        return tensor

    def add_gradient(self, node: Node, gradient: Tensor | None) -> None:
        self.gradients.setdefault(node, _Values()).add(gradient)

    def first_non_finite(self) -> Node | None:
        summaries = ((node, values.read()) for node, values in self.outputs.items())
        return next((node for node, seen in summaries if seen and seen["non_finite"]), None)

    def before_update(self, nodes: list[Node], world: int, has_gradients: bool) -> None:
        """Call it ahead of clipping; it acts once a step. A closure's gradients come later."""
        if self._members or not nodes:
            return
        below = tree.parameters_below(nodes)
        self._members = {n: list(below[n.index]) for n in nodes if "numerics" in n.hooks}
        wanted = {key: below[0][key] for keys in self._members.values() for key in keys}
        shares = {key: tensors.local(parameter) for key, parameter in wanted.items()}
        can_copy = sum(t.nbytes for t in shares.values() if t is not None) <= _LARGEST_COPY
        with _unseen():
            for key, parameter in wanted.items():
                if (weight := shares[key]) is None or not weight.is_floating_point():
                    continue
                self._shared_by[key] = _copies(parameter, world)
                self._norms[key] = {"weight_norm": _norm(weight)}
                self._without_gradient.append((key, parameter))
                if can_copy:
                    self._before.append((key, parameter, weight.detach().clone()))
        if has_gradients:
            self._take_gradients()

    def _take_gradients(self) -> None:
        with _unseen():
            for key, parameter in self._without_gradient:
                if (gradient := tensors.local(parameter.grad)) is not None:
                    self._norms[key]["grad_norm"] = _norm(gradient)
        self._without_gradient = []

    def after_update(self) -> None:
        self._take_gradients()
        with _unseen():
            for key, parameter, before in self._before:
                after = tensors.local(parameter)
                if after is not None and after.shape == before.shape:
                    self._norms[key]["update_norm"] = _norm(before.sub_(after))
        self._before = []

    def read(self, node: Node) -> dict[str, Any]:
        row: dict[str, Any] = {
            "output": self.outputs.get(node, _Values()).read(),
            "gradient": self.gradients.get(node, _Values()).read(),
        }
        for name in ("grad_norm", "weight_norm", "update_norm"):
            terms = [
                norm.item() / self._shared_by[key] ** 0.5
                for key in self._members.get(node, ())
                if (norm := self._norms.get(key, {}).get(name)) is not None
            ]
            row[name] = real(math.hypot(*terms)) if terms else None
        return row


def _norm(tensor: Tensor) -> Tensor | None:
    wide = torch.float64 if tensor.dtype is torch.float64 else torch.float32
    return tensors.to_host(torch.linalg.vector_norm(tensor, dtype=wide))


def _copies(parameter: Any, world: int) -> int:
    """How many ranks hold these same values. Their squares are summed, so each gives a share."""
    if hasattr(parameter, "placements"):
        sizes = zip(parameter.placements, parameter.device_mesh.shape)
        return world // math.prod(size for placement, size in sizes if placement.is_shard())
    return 1 if hasattr(parameter, "ds_tensor") else world
