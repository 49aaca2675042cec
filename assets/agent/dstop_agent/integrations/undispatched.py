"""Counts heavy work that the dispatcher does not show: Triton, flex attention, jagged tensors."""

from __future__ import annotations

import functools
from time import perf_counter_ns
from typing import Any

from ..probes import custom_ops, dispatch
from ..probes.flops import FORMULAS
from ..runtime import undo
from ..runtime.guard import guarded
from ..runtime.imports import after_import
from ..runtime.wrapping import around
from ..tracking.operations import Operations


def install(operations: Operations) -> None:
    has_product = functools.lru_cache(1024)(custom_ops.has_product)

    def launch(kernel: Any, *args: Any, **kwargs: Any) -> None:
        if dispatch.is_intercepting() and not kwargs.get("warmup") and has_product(kernel.fn):
            given = {k: v for k, v in kwargs.items() if k not in ("grid", "warmup")}
            operations.custom_op(f"triton::{kernel.fn.__name__}", kernel, args, given, None)

    def begin_attention(name: str, operator: Any, *args: Any, **kwargs: Any) -> Any:
        if not dispatch.is_intercepting():
            return None
        dispatch.intercept(False)  # The unfused form computes the scores twice.
        return name, args, perf_counter_ns()

    def end_attention(call: tuple[str, Any, int], result: Any) -> None:
        name, args, began = call
        dispatch.intercept(True)
        operations.heavy_op(name, FORMULAS[name], args, result, began)

    def watch_attention(module: Any) -> None:
        for name in ("flex_attention", "flex_attention_backward"):
            begin = functools.partial(begin_attention, name)
            around(type(getattr(module, name)), "__call__", begin, end_attention)

    def watch_jagged(module: Any) -> None:
        look_up = module.lookup_jagged

        @functools.wraps(look_up)
        def lookup_jagged(*args: Any, **kwargs: Any) -> Any:
            found = look_up(*args, **kwargs)
            is_seen = found is not None and dispatch.is_intercepting()
            return dispatch.reveal_inner_operations(found) if is_seen else found

        undo.replace(module, "lookup_jagged", lookup_jagged)

    after_import("torch.nested._internal.ops", guarded(watch_jagged))
    after_import("triton.runtime.jit", guarded(lambda it: around(it.JITFunction, "run", launch)))
    after_import(
        "triton.runtime.interpreter",
        guarded(lambda it: around(it.InterpretedFunction, "run", launch)),
    )
    after_import("torch._higher_order_ops.flex_attention", guarded(watch_attention))
