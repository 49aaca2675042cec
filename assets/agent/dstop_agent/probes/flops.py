"""FLOPs of torch's heavy operations, by the conventions of docs/hooks.md."""

from __future__ import annotations

import math
import threading
from typing import TYPE_CHECKING, Any, Callable

from ..model.graph import running_node, tags

if TYPE_CHECKING:
    #: Computes FLOPs from an operation's arguments and result; `None` where the shapes do not tell.
    Formula = Callable[[tuple[Any, ...], Any], int | None]

_HEAD_PADDING = "dstop.head_padding"


class _AttentionCall(threading.local):
    #: The query of the `scaled_dot_product_attention` call under way in this thread.
    query: Any = None


attention_call = _AttentionCall()


def _product(first: int) -> Formula:
    """Returns the formula for a (batched) product of the arguments `first` and `first + 1`."""

    def formula(args: tuple[Any, ...], result: Any) -> int | None:
        left, right = args[first], args[first + 1]
        if left.layout is not right.layout or left.is_sparse or left.is_nested:
            return None
        return int(2 * left.numel() * right.shape[-1])

    return formula


def _with_vector(first: int) -> Formula:
    return lambda args, result: None if args[first].is_sparse else int(2 * args[first].numel())


def _outer(args: tuple[Any, ...], result: Any) -> int:
    return int(2 * result.numel())


def _grouped(args: tuple[Any, ...], result: Any) -> int:
    """FLOPs of a grouped product (experts). A 2-D operand holds all groups side by side."""
    left, right = args[:2]
    rows = left.shape[-2] if right.dim() == 2 else left.numel() // max(left.shape[-1], 1)
    return int(2 * rows * left.shape[-1] * right.shape[-1])


def _sliding(image: Any, weight: Any, output: Any, transposed: bool) -> int:
    places = image if transposed else output
    return int(2 * places.shape[0] * math.prod(places.shape[2:]) * weight.numel())


def _convolution(args: tuple[Any, ...], result: Any) -> int:
    return _sliding(args[0], args[1], result, transposed=args[6])


def _convolution_backward(args: tuple[Any, ...], result: Any) -> int:
    gradients = int(args[10][0] + args[10][1])
    return gradients * _sliding(args[1], args[2], args[0], transposed=args[7])


def _attention(args: tuple[Any, ...], result: Any) -> int | None:
    """FLOPs of attention, without flash attention's padding of heads to a multiple of 8."""
    query, asked = args[0], attention_call.query
    if query.is_nested:
        return None
    padding = 0 if asked is None else query.shape[-1] - asked.shape[-1]
    if padding and result[0].grad_fn is not None:
        tags.set(result[0].grad_fn, _HEAD_PADDING, padding)
    return _attention_products(query, args[1], args[2], padding)


def _attention_backward(args: tuple[Any, ...], result: Any) -> int | None:
    if args[1].is_nested:
        return None
    padding = tags.get(running_node(), _HEAD_PADDING, 0)
    return 2 * _attention_products(args[1], args[2], args[3], padding)


def _attention_products(query: Any, key: Any, value: Any, padding: int) -> int:
    *rows, depth = query.shape
    return int(2 * math.prod(rows) * key.shape[-2] * (depth + value.shape[-1] - 2 * padding))


def _lstm(times: int) -> Formula:
    """Returns the formula for one LSTM layer and direction. Fused backward gives all gradients."""

    def formula(args: tuple[Any, ...], result: Any) -> int:
        rows = math.prod(args[0].shape[:-1])
        return int(times * 2 * rows * (args[1].numel() + args[2].numel()))

    return formula


def uncounted(args: tuple[Any, ...], result: Any) -> None:
    return None


_FUSED_ATTENTION = [
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_fused_attention_overrideable",
]

_WITHOUT_FORMULA = """
    _cudnn_rnn _cudnn_rnn_backward miopen_rnn miopen_rnn_backward _lstm_mps lstm_mps_backward
    _flash_attention_forward _flash_attention_backward _native_multi_head_attention
    _efficient_attention_forward _efficient_attention_backward _transformer_encoder_layer_fwd
    _cudnn_attention_forward _cudnn_attention_backward linear_backward matmul_backward
    _trilinear _cdist_forward _cdist_backward conv_tbc _fft_c2c _fft_c2r _fft_r2c
    _sparse_addmm _sparse_sparse_matmul _cslt_sparse_mm _weight_int4pack_mm _weight_int8pack_mm
    _linalg_svd _linalg_eigh _linalg_solve_ex linalg_qr linalg_inv_ex linalg_cholesky_ex
    linalg_solve_triangular linalg_matrix_exp
"""

#: Formulas by `aten` name, for all overloads. Among nested operations only the outermost counts.
FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(["mm", "bmm", "_int_mm", "_scaled_mm", "_scaled_mm_v2"], _product(0)),
    **dict.fromkeys(["addmm", "addmm_", "_addmm_activation"], _product(1)),
    **dict.fromkeys(["baddbmm", "baddbmm_", "addbmm", "addbmm_"], _product(1)),
    **dict.fromkeys(["mv", "dot", "vdot"], _with_vector(0)),
    **dict.fromkeys(["addmv", "addmv_"], _with_vector(1)),
    **dict.fromkeys(["addr", "addr_"], _outer),
    **dict.fromkeys(["_grouped_mm", "_scaled_grouped_mm"], _grouped),
    **dict.fromkeys(["convolution", "_convolution"], _convolution),
    "convolution_backward": _convolution_backward,
    "mkldnn_rnn_layer": _lstm(1),
    "mkldnn_rnn_layer_backward": _lstm(2),
    "_scaled_dot_product_attention_math_for_mps": _attention,
    **dict.fromkeys(_FUSED_ATTENTION, _attention),
    **{f"{name}_backward": _attention_backward for name in _FUSED_ATTENTION},
    **dict.fromkeys(_WITHOUT_FORMULA.split(), uncounted),
}


def local_share(flops: int, result: Any) -> int:
    """A distributed tensor has the whole tensor's shape, but a rank computes only its shard."""
    for dimension, placement in enumerate(getattr(result, "placements", ())):
        if not placement.is_replicate():
            flops //= result.device_mesh.size(dimension)
    return flops
