"""Tells which operators and Triton kernels without a formula of dstop's may hide heavy work."""

from __future__ import annotations

import re
import sys
from typing import Any

import torch

_C: Any = torch._C
_BUILT_IN = frozenset(_C._dispatch_get_all_op_names())
_HEAVY = re.compile(
    r"linear|conv\d|convolution|conv_|mm$|matmul|gemm|lstm|gru|attn|attention|scan|mlp|ffn|fused_moe"
)
#: Such an operator only rearranges the weights of a heavy one.
_PACKS = re.compile(r"(pre|un|re)pack(?!ed)|pack(_|$)")
#: Names of work that counts as 0 by the conventions, and of torch's own helpers that load later.
_LIGHT = re.compile(
    r"^quantized_decomposed|::.*(norm|rope|rotary|glu|gelu|silu|relu|softmax|dropout|quant|cross_entropy|embedding|adam"
    r"|nms|roi_|permute)|^(_?c10d|_dtensor|fsdp|inductor|\w*prims|streams|export|device_mesh)"
)
#: These run other operations on most devices, which are then counted one by one.
_OF_NESTED_TENSORS = ("aten::linear_backward", "aten::matmul_backward")


def may_be_heavy(name: str) -> bool:
    """`name` is an operator's full name, such as `aten::mm.out`."""
    short = name.partition(".")[0]
    if short.startswith("aten::"):
        return short in _OF_NESTED_TENSORS
    if _PACKS.search(short):
        return False
    if names_heavy_work(short):
        return True
    is_torchs = name in _BUILT_IN and name not in torch._library.custom_ops.OPDEFS
    return not (is_torchs or _LIGHT.search(short))


def names_heavy_work(name: str) -> bool:
    return _HEAVY.search(name) is not None


def registered_formula(target: Any) -> Any:
    """The formula that a library has given torch for an operator or a Triton kernel, if any."""
    registry = getattr(sys.modules.get("torch.utils.flop_counter"), "flop_registry", {})
    return registry.get(getattr(target, "overloadpacket", target))


def apply(formula: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
    """Runs a library's formula, whose errors only leave the operation uncounted."""
    try:
        return formula(*args, **kwargs, out_val=result)
    except Exception:
        return None


def has_product(kernel: Any, depth: int = 4) -> bool:
    """Whether a Triton kernel, or one that it calls, multiplies matrices."""
    while hasattr(kernel, "fn"):
        kernel = kernel.fn
    if not hasattr(kernel, "__code__"):
        return True
    names = kernel.__code__.co_names
    called = (kernel.__globals__.get(name) for name in names if depth)
    kernels = (it for it in called if type(it).__module__.startswith("triton.runtime"))
    return not {"dot", "dot_scaled"}.isdisjoint(names) or any(
        has_product(it, depth - 1) for it in kernels
    )
