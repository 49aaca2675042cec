"""FLOPs of torch's heavy operations, by the conventions of docs/hooks.md.

Formulas read only shapes, and convert none to `int`, so they also work on a graph's symbolic ones.
"""

from __future__ import annotations

import math
import threading
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

import torch

from ..model.graph import running_node, tags

if TYPE_CHECKING:
    #: Computes FLOPs from an operation's arguments and result. It gives a number, a `Deferred`,
    #: `None` if unknown, or a number for each child of the module that the operation stands for.
    Formula = Callable[[tuple[Any, ...], Any], Any]

_HEAD_PADDING = "dstop.head_padding"


class Deferred(NamedTuple):
    """A count that depends on values on the device, which can be read only after the step."""

    tensors: list[Any]
    #: Gets each tensor as a list.
    count: Callable[..., int]


class _AttentionCall(threading.local):
    #: The query of the `scaled_dot_product_attention` call under way in this thread.
    query: Any = None


attention_call = _AttentionCall()


def _stored(tensor: Any) -> Any:
    """The number of values that a dense or sparse tensor holds."""
    if tensor.layout is torch.strided or "sparse" not in str(tensor.layout):
        return tensor.numel()
    return (tensor._values() if tensor.is_sparse else tensor.values()).numel()


def _product(first: int) -> Formula:
    """Returns the formula for a (batched) product of the arguments `first` and `first + 1`."""

    def formula(args: tuple[Any, ...], result: Any) -> Any:
        left, right = args[first], args[first + 1]
        if left.is_nested or right.is_nested:
            return _nested_product(left, right)
        if right.layout is torch.strided:
            return 2 * _stored(left) * right.shape[-1]
        return 2 * _stored(right) * left.shape[-2] if left.layout is torch.strided else None

    return formula


def _nested_product(left: Any, right: Any) -> int | None:
    if not (left.is_nested and right.is_nested and left.layout is right.layout is torch.strided):
        return None
    pairs = zip(left._nested_tensor_size().tolist(), right._nested_tensor_size().tolist())
    return sum(2 * math.prod(one) * other[-1] for one, other in pairs)


def _with_vector(first: int) -> Formula:
    return lambda args, result: 2 * _stored(args[first])


def _outer(args: tuple[Any, ...], result: Any) -> Any:
    return 2 * result.numel()


def _linear(args: tuple[Any, ...], result: Any) -> Any:
    """FLOPs of a product with packed weights, whose shape only the input and the result show."""
    return 2 * args[0].numel() * result.shape[-1]


def _grouped(args: tuple[Any, ...], result: Any) -> Any:
    """FLOPs of a grouped product (experts). A 2-D operand holds all groups side by side."""
    left, right = args[:2]
    rows = left.shape[-2] if right.dim() == 2 else math.prod(left.shape[:-1])
    return 2 * rows * left.shape[-1] * right.shape[-1]


def _sliding(image: Any, weight: Any, output: Any, transposed: bool) -> Any:
    places = image if transposed else output
    return 2 * places.shape[0] * math.prod(places.shape[2:]) * weight.numel()


def _convolution(args: tuple[Any, ...], result: Any) -> Any:
    return _sliding(args[0], args[1], result, transposed=args[6])


def _convolution_backward(args: tuple[Any, ...], result: Any) -> Any:
    return (args[10][0] + args[10][1]) * _sliding(args[1], args[2], args[0], transposed=args[7])


def _quantised_convolution(args: tuple[Any, ...], result: Any) -> Any:
    packed = args[1]
    return _sliding(args[0], packed.weight(), result, packed.transpose())


def _attention(args: tuple[Any, ...], result: Any) -> Any:
    """FLOPs of attention, without flash attention's padding of heads to a multiple of 8."""
    query, asked = args[0], attention_call.query
    if query.is_nested:
        return None
    padding = 0 if asked is None else query.shape[-1] - asked.shape[-1]
    if padding and result[0].grad_fn is not None:
        tags.set(result[0].grad_fn, _HEAD_PADDING, padding)
    return attention_products(query, args[1], args[2], padding)


def _attention_backward(args: tuple[Any, ...], result: Any) -> Any:
    if args[1].is_nested:
        return None
    padding = tags.get(running_node(), _HEAD_PADDING, 0)
    return 2 * attention_products(args[1], args[2], args[3], padding)


def attention_products(query: Any, key: Any, value: Any, padding: int = 0) -> Any:
    *rows, depth = query.shape
    return 2 * math.prod(rows) * key.shape[-2] * (depth + value.shape[-1] - 2 * padding)


def _packed_attention(first: int, offsets: int | None, heads_first: bool = False) -> Formula:
    """Returns the formula for attention whose tensors end in heads and depth, unless `heads_first`.

    The query is the argument `first`, which is 1 in backward. If the arguments from `offsets` on
    are given, they tell where each sequence begins among the queries and the keys.
    """

    def formula(args: tuple[Any, ...], result: Any) -> Any:
        query, key, value = args[first : first + 3]
        per_pair = (1 + first) * 2 * (query.shape[-1] + value.shape[-1])
        bounds = [] if offsets is None else args[offsets : offsets + 2]
        if not bounds or bounds[0] is None or bounds[0].numel() == 0:
            return per_pair * math.prod(query.shape[:-1]) * key.shape[-2 if heads_first else 1]
        per_pair *= query.shape[-2]

        def count(queries: list[int], keys: list[int]) -> int:
            spans = zip(queries, queries[1:], keys, keys[1:])
            return int(per_pair * sum((b - a) * (d - c) for a, b, c, d in spans))

        return Deferred(list(bounds), count)

    return formula


def _lengths(sequences: Any) -> list[Any]:
    """The length of each sequence of a batch-first batch."""
    if sequences.is_nested:
        return [size[0] for size in sequences._nested_tensor_size().tolist()]
    return [sequences.shape[-2]] * math.prod(sequences.shape[:-2])


def _multi_head_attention(args: tuple[Any, ...], result: Any) -> Any:
    queries, keys, width = _lengths(args[0]), _lengths(args[1]), args[3]
    return sum(4 * width * (width * (q + k) + q * k) for q, k in zip(queries, keys))


def _encoder_layer(args: tuple[Any, ...], result: Any) -> dict[str, Any]:
    """The fast path of `nn.TransformerEncoderLayer`, which calls none of its children."""
    tokens = sum(_lengths(args[0]))
    return {
        "self_attn": _multi_head_attention((args[0], args[0], None, args[1]), None),
        "linear1": 2 * tokens * args[14].numel(),
        "linear2": 2 * tokens * args[16].numel(),
    }


def _lstm(times: int) -> Formula:
    """Returns the formula for one LSTM layer and direction. Fused backward gives all gradients."""

    def formula(args: tuple[Any, ...], result: Any) -> Any:
        return times * 2 * math.prod(args[0].shape[:-1]) * (args[1].numel() + args[2].numel())

    return formula


def _rnn(args: tuple[Any, ...], result: Any) -> Any:
    """FLOPs of all layers of cuDNN's RNN, in which each position passes each weight matrix."""
    return 2 * math.prod(args[0].shape[:-1]) * sum(w.numel() for w in args[1] if w.dim() == 2)


def _rnn_backward(args: tuple[Any, ...], result: Any) -> Any:
    """The inputs' gradients are always computed, and the weights' if the last flag asks."""
    return (1 + args[-1][3]) * _rnn(args, result)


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
    _lstm_mps lstm_mps_backward _trilinear _cdist_forward _cdist_backward conv_tbc
    _fft_c2c _fft_c2r _fft_r2c _sparse_sparse_matmul sparse_sampled_addmm _cslt_sparse_mm
    _sparse_mm_reduce_impl _sparse_mm_reduce_impl_backward hspmm sspaddmm
    _sparse_semi_structured_mm _sparse_semi_structured_addmm quantized_lstm quantized_gru
    _linalg_svd _linalg_eigh _linalg_solve_ex linalg_qr linalg_inv_ex linalg_cholesky_ex
    linalg_solve_triangular linalg_matrix_exp
"""

_WITH_PACKED_WEIGHTS = """
    _weight_int4pack_mm _weight_int4pack_mm_for_cpu _weight_int8pack_mm _dyn_quant_matmul_4bit
    quantized::linear quantized::linear_relu quantized::linear_dynamic
    quantized::linear_relu_dynamic quantized::linear_dynamic_fp16
    quantized::linear_relu_dynamic_fp16 bitsandbytes::gemv_4bit bitsandbytes::gemm_4bit
    bitsandbytes::int8_linear_matmul bitsandbytes::int8_scaled_mm
"""

#: Formulas by name, for all overloads; `aten::` is left out. Only the outermost operation counts.
FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(["mm", "bmm", "_int_mm", "_scaled_mm", "_scaled_mm_v2"], _product(0)),
    **dict.fromkeys(["addmm", "addmm_", "_addmm_activation", "_sparse_addmm"], _product(1)),
    **dict.fromkeys(["baddbmm", "baddbmm_", "addbmm", "addbmm_"], _product(1)),
    **dict.fromkeys(["mv", "dot", "vdot"], _with_vector(0)),
    **dict.fromkeys(["addmv", "addmv_"], _with_vector(1)),
    **dict.fromkeys(["addr", "addr_"], _outer),
    **dict.fromkeys(["_grouped_mm", "_scaled_grouped_mm"], _grouped),
    **dict.fromkeys(_WITH_PACKED_WEIGHTS.split(), _linear),
    **dict.fromkeys(["convolution", "_convolution"], _convolution),
    "convolution_backward": _convolution_backward,
    **{f"quantized::conv{n}d{r}": _quantised_convolution for n in "123" for r in ("", "_relu")},
    "mkldnn_rnn_layer": _lstm(1),
    "mkldnn_rnn_layer_backward": _lstm(2),
    **dict.fromkeys(["_cudnn_rnn", "miopen_rnn"], _rnn),
    **dict.fromkeys(["_cudnn_rnn_backward", "miopen_rnn_backward"], _rnn_backward),
    "_scaled_dot_product_attention_math_for_mps": _attention,
    **dict.fromkeys(_FUSED_ATTENTION, _attention),
    **{f"{name}_backward": _attention_backward for name in _FUSED_ATTENTION},
    "flex_attention": lambda args, result: attention_products(*args[:3]),
    "flex_attention_backward": lambda args, result: 2 * attention_products(*args[:3]),
    "_flash_attention_forward": _packed_attention(0, 3),
    "_flash_attention_backward": _packed_attention(1, 6),
    "_efficient_attention_forward": _packed_attention(0, 4),
    "_efficient_attention_backward": _packed_attention(1, 6),
    "_cudnn_attention_forward": _packed_attention(0, 4, heads_first=True),
    "_cudnn_attention_backward": _packed_attention(1, 9, heads_first=True),
    "flash_attn::_flash_attn_forward": _packed_attention(0, None),
    "flash_attn::_flash_attn_backward": _packed_attention(1, None),
    "flash_attn::_flash_attn_varlen_forward": _packed_attention(0, 3),
    "flash_attn::_flash_attn_varlen_backward": _packed_attention(1, 9),
    "_native_multi_head_attention": _multi_head_attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
    **dict.fromkeys(_WITHOUT_FORMULA.split(), uncounted),
}
