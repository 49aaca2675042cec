"""Counts a step's samples, tokens and padding from its models' inputs, where these can be told."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..model.tree import Node
from ..probes.dispatch import unseen
from ..runtime import tensors
from ..runtime.guard import is_capturing

_OFFSETS = ("cu_seq_lens_q", "cu_seqlens_q", "cu_seqlens")


class Batches:
    def __init__(self) -> None:
        #: For each batch: its model, and its samples, or the shape that they are a dimension of.
        self._sizes: list[tuple[Node, Any]] = []
        self._tokens: int | None = None
        #: For each attention mask: its size, and a host copy of its count of real tokens.
        self._masks: list[tuple[int, Any]] = []
        #: Whether the step's calls cannot be told apart as batches, as a GAN's cannot.
        self.is_unknown = False

    def add(self, model: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        fields = args[0] if args and isinstance(args[0], dict) else kwargs
        first = fields.get("input_ids")
        if first is None and args and isinstance(args[0], Tensor):
            first = args[0]
        elif first is None:
            first = next((it for it in (*args, *kwargs.values()) if _holds_tensor(it)), None)
        batch = first if isinstance(first, Tensor) else next(tensors.within(first), None)
        if batch is None:
            self._sizes.append((model, None))
            return
        self._sizes.append((model, _samples(first, batch, fields)))
        is_sequences = batch.dim() == 2 or isinstance(first, PackedSequence)
        if is_sequences and not (batch.is_floating_point() or _is_mapped(batch)):
            self._tokens = (self._tokens or 0) + batch.numel()
            mask: Any = fields.get("attention_mask")
            if tensors.is_dense(mask) and not batch.is_nested and mask.shape == batch.shape:
                self._add_mask(mask)

    def _add_mask(self, mask: Tensor) -> None:
        if is_capturing():
            return
        with unseen():
            # A floating mask may be an additive one, which is 0 at real tokens and else negative.
            real = mask.eq(mask.max()) if mask.is_floating_point() else mask
            if (copy := tensors.to_host(torch.count_nonzero(real))) is not None:
                self._masks.append((mask.numel(), copy))

    def note_time_first(self, inputs: Any) -> None:
        """Learns the batch's dimension from the input of a layer that has `batch_first=False`."""
        model, shape = self._sizes[-1] if self._sizes else (None, None)
        inner = next(tensors.within(inputs), None)
        if model is None or not isinstance(shape, tuple) or inner is None or inner.is_nested:
            return
        if model.batch_dim is None and inner.dim() == 3 and len(set(shape[:2])) == 2:
            model.batch_dim = int(shape[1] == inner.shape[1])

    def extend(self, other: Batches) -> None:
        self._sizes += other._sizes
        if other._tokens is not None:
            self._tokens = (self._tokens or 0) + other._tokens

    def figures(self) -> dict[str, int | None]:
        """Fields of the protocol's `Step`, once the step's copies can be read."""
        if self.is_unknown:
            return {}
        counts = [
            size[min(model.batch_dim or 0, len(size) - 1)] if isinstance(size, tuple) else size
            for model, size in self._sizes
        ]
        samples = sum(counts) if counts and None not in counts else None
        figures = {"samples": samples, "tokens": self._tokens}
        if self._masks:
            figures["padding"] = sum(max(size - int(real), 0) for size, real in self._masks)
        return figures


def _holds_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) or next(tensors.within(value), None) is not None


def _is_mapped(tensor: Tensor) -> bool:
    """Whether `vmap` may be hiding the batch's dimension."""
    return bool(torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def _samples(first: Any, batch: Tensor, fields: dict[str, Any]) -> Any:
    """`first` is the model's first input, and `batch` the first tensor in that."""
    if isinstance(first, PackedSequence):
        return int(first.batch_sizes[0])
    if batch.is_nested:
        return batch.size(0)
    if _is_mapped(batch) or batch.dim() < (2 if batch.is_floating_point() else 1):
        return None
    if isinstance(first, (list, tuple)):
        # The items may be one sample each, as a detector's images are, or views of one batch.
        items = list(tensors.within(first))
        is_one_batch = len({it.shape[:1] for it in items}) == 1
        if not is_one_batch or all(it.dim() == 3 and it.is_floating_point() for it in items):
            return None
    if fields and batch.shape[0] == 1:  # Sequences may be packed into one row.
        for name in _OFFSETS:
            if isinstance(offsets := fields.get(name), Tensor):
                return len(offsets) - 1
        if fields.get("position_ids") is not None and fields.get("attention_mask") is None:
            return None
    return tuple(batch.shape)
