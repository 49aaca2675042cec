"""The `numerics` hook. Its sums stay on the device until the step is over, so nothing waits."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Callable

import torch
from torch import Tensor

from ..model import tree
from ..model.tree import Node
from ..runtime import tensors
from ..runtime.connection import real
from ..runtime.guard import is_out_of_memory
from .dispatch import unseen

_BINS = 16
_HISTOGRAM_SAMPLE = 4096
#: Large tensors are measured in pieces, so that temporaries stay small beside the job's tensors.
_PIECE = 1 << 22
#: Measuring an update needs a copy of the weights; this limit keeps the job from running out.
_LARGEST_COPY = 512 << 20


def _has_room(weights: list[Tensor]) -> bool:
    """Whether a copy fits twice beside what the job's allocator has reserved for its next peak."""
    needed: Counter[torch.device] = Counter()
    for weight in weights:
        needed[weight.device] += weight.nbytes
    fits = (2 * size <= _free_bytes(d) for d, size in needed.items() if d.type == "cuda")
    return sum(needed.values()) <= _LARGEST_COPY and all(fits)


def _free_bytes(gpu: torch.device) -> int:
    free, total = torch.cuda.mem_get_info(gpu)
    fraction = getattr(torch.cuda, "get_per_process_memory_fraction", lambda gpu: 1)(gpu)
    return int(min(free, fraction * total - torch.cuda.memory_reserved(gpu)))


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Yields flat pieces, without ever copying the whole of a non-contiguous tensor."""
    if tensor.numel() <= _PIECE or tensor.is_contiguous():
        yield from tensor.reshape(-1).split(_PIECE)
    else:
        for half in tensor.chunk(2, tensor.shape.index(max(tensor.shape))):
            yield from _pieces(half)


def _unscaled(values: Tensor, scale: Any) -> Tensor:
    """Undoes loss scaling. `scale` is a number, a tensor or `None`."""
    if scale is None:
        return values
    if isinstance(scale, Tensor) and not scale.is_cpu:
        scale = scale.to(values.device)
    return torch.div(values.float(), scale)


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
        self.is_partial = False

    def add(self, tensor: Tensor, scale: Any) -> None:
        for piece in _pieces(tensor.detach()):
            if (summary := tensors.to_host(_summary(_unscaled(piece, scale)))) is not None:
                self._count += len(piece)
                self._pieces.append(summary)

    def read(self) -> dict[str, Any] | None:
        if self.is_partial or not self._pieces:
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
        #: The norm of this rank's shard, by the norm's name and the parameter's id.
        self._norms: dict[str, dict[int, Tensor | None]] = {}
        self._shared_by: dict[int, int] = {}
        self._before: list[tuple[int, Tensor, Tensor]] = []
        self._without_gradient: list[tuple[int, Tensor]] = []
        self._members: dict[Node, list[int]] = {}
        #: The factor by which the job has multiplied its loss, and so every gradient.
        self.loss_scale: Any = None
        #: The loss scale, if the weights' gradients are still scaled when the update begins.
        self.scale_at_update: Any = None
        self.lacked_memory = False
        #: The smallest size that failed. A failure syncs the GPU, so it is not retried this step.
        self._too_large = math.inf

    def _attempt(self, size: int, work: Callable[..., object], *args: Any) -> bool:
        """Runs `work`, which needs room for `size` values. Returns whether there was memory."""
        if size >= self._too_large:
            return False
        try:
            with unseen():
                work(*args)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self.lacked_memory, self._too_large = True, size
            return False
        return True

    def _add(self, values: _Values, tensor: Tensor | None, scale: Any = None) -> None:
        if tensor is None or not tensors.is_dense(tensor) or tensor.element_size() < 2:
            return
        size = min(tensor.numel(), _PIECE)
        if size and not self._attempt(size, values.add, tensor, scale):
            values.is_partial = True

    def add_output(self, node: Node, output: Any) -> Tensor | None:
        """Measures and returns the first floating tensor; a scalar only if there is no other."""
        found = [t for t in tensors.within(output) if t.is_floating_point()]
        tensor = next((t for t in found if t.dim()), found[0] if found else None)
        self._add(self.outputs.setdefault(node, _Values()), tensor)
        return tensor

    def add_gradient(self, node: Node, gradient: Tensor | None) -> None:
        self._add(self.gradients.setdefault(node, _Values()), gradient, self.loss_scale)

    def before_update(self, nodes: list[Node], world: int, has_gradients: bool) -> None:
        """Measures once a step, before clipping. A closure's gradients only come later."""
        if self._members or not nodes:
            return
        below = tree.parameters_below(nodes)
        self._members = {n: list(below[n.index]) for n in nodes if "numerics" in n.hooks}
        wanted = {key: below[0][key] for keys in self._members.values() for key in keys}
        weights = {}
        for key, parameter in wanted.items():
            if (weight := tensors.local(parameter)) is not None and weight.is_floating_point():
                weights[key] = weight
                self._shared_by[key] = _copies(parameter, world)
                self._without_gradient.append((key, parameter))
        self._take_norms("weight_norm", weights.items())
        if has_gradients:
            self._take_gradients(self.scale_at_update)
        if _has_room(list(weights.values())) and not self._attempt(0, self._copy, weights, wanted):
            self._before = []

    def _copy(self, weights: dict[int, Tensor], parameters: dict[int, Any]) -> None:
        for key, weight in weights.items():
            self._before.append((key, parameters[key], weight.detach().clone()))

    def _take_norms(
        self, name: str, shares: Iterable[tuple[int, Tensor]], scale: Any = None
    ) -> None:
        """Takes the norms of all parameters or none, since a partial norm would mislead."""
        norms: dict[int, Tensor | None] = {}
        if self._attempt(0, norms.update, ((key, _norm(share, scale)) for key, share in shares)):
            self._norms[name] = norms

    def _take_gradients(self, scale: Any = None) -> None:
        if self._without_gradient:
            found = [(key, tensors.local(p.grad)) for key, p in self._without_gradient]
            self._without_gradient = []
            self._take_norms("grad_norm", [(key, g) for key, g in found if g is not None], scale)

    def after_update(self) -> None:
        self._take_gradients()
        pairs = [(key, old, tensors.local(parameter)) for key, parameter, old in self._before]
        self._before = []
        changes = (
            (key, old.sub_(new))
            for key, old, new in pairs
            if new is not None and (new.shape, new.device) == (old.shape, old.device)
        )
        self._take_norms("update_norm", changes)

    def read(self, node: Node) -> dict[str, Any]:
        row: dict[str, Any] = {
            "output": self.outputs.get(node, _Values()).read(),
            "gradient": self.gradients.get(node, _Values()).read(),
        }
        for name in ("grad_norm", "weight_norm", "update_norm"):
            terms = [
                norm.item() / self._shared_by[key] ** 0.5
                for key in self._members.get(node, ())
                if (norm := self._norms.get(name, {}).get(key)) is not None
            ]
            row[name] = real(math.hypot(*terms)) if terms else None
        return row


def _norm(tensor: Tensor, scale: Any) -> Tensor | None:
    wide = torch.float64 if tensor.dtype is torch.float64 else torch.float32
    return tensors.to_host(_unscaled(torch.linalg.vector_norm(tensor, dtype=wide), scale))


def _copies(parameter: Any, world: int) -> int:
    """Returns how many ranks hold these values, so that summed squares count them once."""
    if hasattr(parameter, "placements"):
        sizes = zip(parameter.placements, parameter.device_mesh.shape)
        return world // math.prod(size for placement, size in sizes if placement.is_shard())
    return 1 if hasattr(parameter, "ds_tensor") else world
