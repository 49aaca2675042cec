"""Sees the operations that torch runs, through a dispatch key that torch itself leaves unused.

A `TorchDispatchMode` would work, but it sends every operation through Python, steers some of them
to other code with other rounding, and keeps `torch.compile` from compiling. With its own key the
agent sees only the chosen operations, and only on the thread that has switched the key on.
"""

from __future__ import annotations

import functools
import re
import weakref
from collections.abc import Iterable
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any, Callable, Literal, Optional, Protocol

import torch

from ..runtime import undo
from ..runtime.guard import fail, shielded, switch
from . import custom_ops, flops

if TYPE_CHECKING:
    from .flops import Formula

_C: Any = torch._C
_KEY_NAME = "DeferredInit"
_KEY = _C._dispatch_key_parse(_KEY_NAME)
_BELOW = _C._dispatch_keyset_full_after(_KEY)
#: Dispatch keys that run the operation again, with the types and shapes that should be counted.
_RERUNNING = [
    _C._dispatch_key_parse(name)
    for name in ("AutocastCPU", "AutocastCUDA", "FuncTorchDynamicLayerBackMode")
]
_ATTENTION = "scaled_dot_product_attention"
#: A key that every call passes, whatever the thread has switched on.
_ALWAYS = "BackendSelect"
#: The operations by which a job copies a tensor in order to keep it.
_COPIES = ("aten::clone", "aten::_to_copy", "aten::cat", "aten::stack")
_NOT_ALLOCATING = re.compile("unsafe_(view|split)|Dimname|Storage|Stream")
#: The attribute of `torch._ops` that keeps the key's fallthrough registered.
_FALLTHROUGH = "_dstop_fallthrough"
_libraries: weakref.WeakSet[Any] = weakref.WeakSet()
undo.on_leaving(lambda: [it._destroy() for it in list(_libraries) if it.m is not None])

Allocations = Optional[Literal["all", "copies"]]

operator_names: Callable[[], list[str]] = _C._dispatch_get_all_op_names
intercept: Callable[[bool], None] = functools.partial(
    _C._dispatch_tls_set_dispatch_key_included, _KEY
)
is_intercepting: Callable[[], bool] = functools.partial(
    _C._dispatch_tls_is_dispatch_key_included, _KEY
)


class unseen:
    """Hides the agent's arithmetic from autograd, the job's modes and the agent's other hooks."""

    def __enter__(self) -> None:
        self._was = is_intercepting(), torch.is_grad_enabled()
        intercept(False)
        _C._set_grad_enabled(False)
        self._guards = _C.DisableTorchFunction(), _C._DisableTorchDispatch()
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)
        intercept(self._was[0])
        _C._set_grad_enabled(self._was[1])


class Observer(Protocol):
    booked: int

    def custom_op(self, name: str, target: Any, args: Any, kwargs: Any, result: Any) -> None: ...

    def heavy_op(
        self, name: str, formula: Formula, args: tuple[Any, ...], result: Any, began: int
    ) -> None: ...

    def new_tensors(self, result: Any) -> None: ...


def _let_operations_pass() -> None:
    """This is never undone: work that was queued on other threads may still carry the key."""
    if _C._dispatch_has_backend_fallback(_KEY):
        raise RuntimeError(f"another library (torchdistx?) uses the dispatch key {_KEY_NAME}")
    library = _C._dispatch_library("IMPL", "_", _KEY_NAME)
    library.fallback_fallthrough()
    setattr(torch._ops, _FALLTHROUGH, library)
    # Operators that take functions are dispatched in Python, which has a list of its own.
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_KEY)
    for operator in torch._ops._higher_order_ops.values():
        operator.fallthrough(_KEY)


class Kernels:
    """The agent's kernel registrations, which last as long as this object."""

    def __init__(self, observer: Observer) -> None:
        if not hasattr(torch._ops, _FALLTHROUGH):
            _let_operations_pass()
        self._observer = observer
        self._heavy: dict[str, Any] = {}
        self._examined: set[str] = set()
        self._allocating: Any = None
        self._seen: Allocations = None
        self._attention = _library("aten")
        self._attention.impl(_ATTENTION, _attention_kernel(), _KEY_NAME, with_keyset=True)
        self.add_heavy_ops()

    def add_heavy_ops(self) -> None:
        """Registers the heavy operations. Call it again to cover newly defined operations."""
        new = set(operator_names()) - self._examined
        self._examined |= new
        for name in new:
            short = name.partition(".")[0].removeprefix("aten::")
            formula = flops.FORMULAS.get(short)
            is_custom = not (formula or name.startswith("aten::"))
            is_heavy = formula or custom_ops.may_be_heavy(name)
            if not (is_heavy or (is_custom and _has_formula(name))) or _is_composite(name):
                continue
            space, _, rest = name.partition("::")
            library = self._heavy[name] = _library(space)
            if formula:
                kernel = self._heavy_kernel(_operator(name), short, formula, _allocates(name))
            else:
                kernel = self._custom_kernel(_operator(name), short)
            library.impl(rest, kernel, _KEY_NAME, with_keyset=True)

    def see_allocations(self, which: Allocations) -> None:
        """Adds or removes kernels for the other operations that make a tensor."""
        if which == self._seen:
            return
        if self._seen is not None:
            self._allocating._destroy()
        self._seen = which
        if which is not None:
            self._allocating = _library("aten")
            for name in operator_names() if which == "all" else _COPIES:
                if name.startswith("aten::") and name not in self._heavy and _allocates(name):
                    kernel = self._allocating_kernel(_operator(name))
                    self._allocating.impl(name.partition("::")[2], kernel, _KEY_NAME)

    def _heavy_kernel(
        self, operator: Any, name: str, formula: Formula, allocates: bool
    ) -> Callable[..., Any]:
        go_on, observer = operator._handle.redispatch_boxed, self._observer

        @shielded
        def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            if any(map(keys.has, _RERUNNING)):
                return go_on(keys & _BELOW, *args, **kwargs)
            intercept(False)
            try:
                began = perf_counter_ns()
                result = go_on(keys & _BELOW, *args, **kwargs)
                try:
                    observer.heavy_op(name, formula, args, result, began)
                    if allocates:
                        observer.new_tensors(result)
                except Exception as error:
                    fail(error)
                return result
            finally:
                intercept(switch.on)

        return kernel

    def _custom_kernel(self, operator: Any, name: str) -> Callable[..., Any]:
        """Without a formula, an operator counts for the heavy operations that it runs, if any."""
        go_on, observer = operator._handle.redispatch_boxed, self._observer

        @shielded
        def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            before = observer.booked
            intercept(custom_ops.registered_formula(operator) is None)
            try:
                result = go_on(keys & _BELOW, *args, **kwargs)
                try:
                    if observer.booked == before:
                        observer.custom_op(name, operator, args, kwargs, result)
                except Exception as error:
                    fail(error)
                return result
            finally:
                intercept(switch.on)

        return kernel

    def _allocating_kernel(self, operator: Any) -> Callable[..., Any]:
        # Unlike a redispatch, a fresh call accepts the plain numbers that stand for tensors here.
        call, observe = operator._op, self._observer.new_tensors

        @shielded
        def kernel(*args: Any, **kwargs: Any) -> Any:
            intercept(False)
            try:
                with _C.DisableTorchFunction():
                    result = call(*args, **kwargs)
                try:
                    observe(result)
                except Exception as error:
                    fail(error)
                return result
            finally:
                intercept(switch.on)

        return kernel


def watch_calls(names: Iterable[str], note: Callable[[str, Any, Any], object]) -> Any:
    """Tells `note` of each call of these operations, until the result's `_destroy` is called."""
    library = _library("aten")

    def register(name: str) -> None:
        go_on = _operator(f"aten::{name}")._handle.redispatch_boxed

        @shielded
        def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            note(name, args, kwargs)
            return go_on(keys & _BELOW, *args, **kwargs)

        library.impl(name, kernel, _KEY_NAME, with_keyset=True)

    for name in names:
        register(name)
    return library


def reveal_inner_operations(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch excludes the agent's key while a tensor subclass runs an operation in Python."""

    def revealed(*args: Any, **kwargs: Any) -> Any:
        with _C._SetExcludeDispatchKeyGuard(_KEY, False):
            return function(*args, **kwargs)

    return revealed


def watch_always(
    names: Iterable[str], begin: Callable[[str, Any], Any], end: Callable[[Any, Any], object]
) -> list[Any]:
    """Wraps operators on all threads and in compiled graphs, for as long as the result is kept."""
    below = _C._dispatch_keyset_full_after(_C._dispatch_key_parse(_ALWAYS))

    def register(name: str) -> Any:
        go_on = _operator(name)._handle.redispatch_boxed

        @shielded
        def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            token, result = begin(name, args), None
            try:
                result = go_on(keys & below, *args, **kwargs)
                return result
            finally:
                if token is not None:
                    end(token, result)

        space, _, rest = name.partition("::")
        library = _library(space)
        library.impl(rest, kernel, _ALWAYS, with_keyset=True)
        return library

    has_kernel = _C._dispatch_has_kernel_for_dispatch_key
    return [register(it) for it in names if not (_is_composite(it) or has_kernel(it, _ALWAYS))]


def _attention_kernel() -> Callable[..., Any]:
    """Notes the size of the heads as the job gave them, before torch pads them for a kernel."""
    go_on = _operator(f"aten::{_ATTENTION}")._handle.redispatch_boxed

    @shielded
    def kernel(keys: Any, query: Any, /, *args: Any, **kwargs: Any) -> Any:
        flops.attention_call.query = query
        try:
            return go_on(keys & _BELOW, query, *args, **kwargs)
        finally:
            flops.attention_call.query = None

    return kernel


def _library(space: str) -> Any:
    _libraries.add(library := torch.library.Library(space, "IMPL"))
    return library


def _operator(name: str) -> Any:
    space, _, rest = name.partition("::")
    short, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, space), short), overload or "default")


def _has_formula(name: str) -> bool:
    is_defined_in_python = name in torch._library.custom_ops.OPDEFS
    return is_defined_in_python and custom_ops.registered_formula(_operator(name)) is not None


def _is_composite(name: str) -> bool:
    """Whether the operation is made of other operations, which are then seen one by one."""
    return bool(_C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd"))


def _allocates(name: str) -> bool:
    if _is_composite(name):
        return False
    short, _, overload = name.partition(".")
    schema = _C._get_schema(short, overload)
    fresh = any("Tensor" in str(out.type) and out.alias_info is None for out in schema.returns)
    return fresh and not _NOT_ALLOCATING.search(str(schema))
