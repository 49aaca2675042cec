"""What the agent needs to know of tensors, however the job has sharded or wrapped them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .guard import is_capturing

_PLAIN = (Tensor, torch.nn.Parameter)
_SHORT = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u", "complex": "c"}
#: The streams on which `to_host` has queued copies since the last `events_after_copies`.
_copying: set[Any] = set()


def within(value: Any, depth: int = 3) -> Iterator[Tensor]:
    """The tensors in a call's arguments or result."""
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from within(item, depth - 1)


def first_float(value: Any) -> Tensor | None:
    """The first ordinary floating tensor in a call's arguments or result."""
    floats = (it for it in within(value) if it.is_floating_point() and it.element_size() > 1)
    return next(filter(is_dense, floats), None)


def spread(tensor: Tensor, count: int) -> Tensor:
    """A view of about `count` values at most, evenly spaced along each dimension."""
    steps = [1] * tensor.dim()
    for left, dim in enumerate(sorted(range(tensor.dim()), key=tensor.size), -tensor.dim()):
        taken = max(min(int(count ** (-1 / left)), tensor.size(dim)), 1)
        steps[dim], count = max(-(-tensor.size(dim) // taken), 1), count // taken
    return tensor.detach()[tuple(slice(None, None, step) for step in steps)]


def label(tensor: Tensor) -> str:
    """Returns a tensor's type and shape, for example `f32[2, 128, 768]`."""
    name = str(tensor.dtype).rpartition(".")[2]
    family = name.rstrip("0123456789")
    shape = "nested" if tensor.is_nested else ", ".join(map(str, tensor.shape))
    return f"{_SHORT.get(family, family)}{name[len(family) :]}[{shape}]"


def whole_size(parameter: Any) -> int:
    if isinstance(parameter, torch.nn.parameter.UninitializedParameter):
        return 0
    fields = vars(parameter)
    if "_unpadded_unsharded_size" in fields:  # FSDP's first version
        return int(parameter._unpadded_unsharded_size.numel())
    if (shape := getattr(fields.get("quant_state"), "shape", None)) is not None:
        return math.prod(shape)  # bitsandbytes packs two 4-bit weights into a byte.
    return int(fields["ds_numel"] if "ds_numel" in fields else parameter.numel())


def local(tensor: Any) -> Tensor | None:
    """This rank's share as an ordinary dense tensor, if there is one."""
    if tensor is None:
        return None
    share = getattr(tensor, "ds_tensor", None)
    tensor = share if share is not None else getattr(tensor, "_local_tensor", tensor)
    return tensor if is_dense(tensor) else None


def may_be_wrapped() -> bool:
    """Whether a transform of `torch.func` is running."""
    return torch._C._functorch.peek_interpreter_stack() is not None


def unwrapped(tensor: Tensor) -> Tensor:
    """The values inside `torch.func`'s wrappers; under `vmap`, those of the whole batch."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def is_dense(tensor: Any) -> bool:
    """Whether a tensor has its own storage and values, with no subclass code in the way."""
    return (
        type(tensor) in _PLAIN
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)
        and not tensor._is_zerotensor()
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def storages(tensors: Iterable[Any]) -> dict[int, int]:
    """Bytes by storage, so that views of one flat buffer count once."""
    found = (share.untyped_storage() for share in map(local, tensors) if share is not None)
    return {storage._cdata: storage.nbytes() for storage in found}


def to_host(tensor: Tensor) -> Tensor | None:
    """Starts a copy to the host without waiting. It is readable once the step has finished."""
    if tensor.is_cuda and not is_capturing():
        _copying.add(torch.cuda.current_stream(tensor.device))
        return tensor.detach().to("cpu", non_blocking=True)
    return tensor.detach().clone() if tensor.is_cpu else None


def events_after_copies() -> list[Any]:
    """The copies that `to_host` has made so far can be read once these events have passed."""
    return [_copying.pop().record_event() for _ in range(len(_copying))] if _copying else []
