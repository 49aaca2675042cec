"""Joins the losses of a step's micro-batches into the loss of its whole batch.

A job may have divided each loss by the number of micro-batches, in one of many spellings, or not at
all. The last nodes of the loss's autograd graph tell which.
"""

from __future__ import annotations

import itertools
import math
import operator
from contextlib import suppress
from typing import Any, Callable, NamedTuple

from torch import Tensor

from ..model.graph import is_compiled_backward

_SUM = 2  # torch's code for `reduction="sum"`
_PASSED_OVER = ("AddBackward", "ToCopyBackward", "NegBackward", "SqueezeBackward", "CloneBackward")
_DEEPEST = 12


class Scale(NamedTuple):
    """How a loss was made from its terms. Numbers may be copies that are not yet readable."""

    #: The factors, each with its exponent: 1 or -1.
    factors: tuple[tuple[Any, int], ...] = ()
    #: If the terms were summed and not averaged, their shape.
    summed: tuple[Any, ...] | None = None
    is_known: bool = True

    def kept(self, keep: Callable[[Any], Any]) -> Scale:
        factors = tuple((keep(number), exponent) for number, exponent in self.factors)
        return Scale(factors, self.summed and tuple(map(keep, self.summed)), self.is_known)


def scale_of(
    loss: Tensor, keep: Callable[[Any], Any], compiled: tuple[int, Scale] | None = None
) -> Scale:
    """`keep` makes a tensor readable later. `compiled` is a graph's node's number and its scale."""
    node: Any = loss.grad_fn
    factors, summed, is_reduced = [], None, False
    for _ in range(_DEEPEST):
        kind, operand = type(node).__name__, 0
        # A product among the terms is a weight, and no part of the accumulation.
        if kind.startswith("DivBackward") or (kind.startswith("MulBackward") and not is_reduced):
            needed = [it is not None for it, _ in node.next_functions]
            operand = int(not needed[0])
            if sum(needed) > 1 or (operand and kind.startswith("Div")):
                break
            if (factor := keep(_saved(node, "self" if operand else "other"))) is None:
                break
            factors.append((factor, -1 if kind.startswith("Div") else 1))
        elif kind.startswith(("MeanBackward", "SumBackward")) and not is_reduced:
            shape = tuple(node._saved_self_sym_sizes)
            is_reduced, summed = bool(shape), shape if shape and kind[0] == "S" else None
        elif is_reduced or not kind.startswith(_PASSED_OVER):
            if not is_reduced and getattr(node, "_saved_reduction", None) == _SUM:
                count = keep(_saved(node, "total_weight"))
                summed = (
                    (count,) if count is not None else getattr(_saved(node, "self"), "shape", ())
                )
            elif compiled and is_compiled_backward(node) and node._sequence_nr() == compiled[0]:
                inner = compiled[1]
                summed = summed if is_reduced else inner.summed
                return Scale((*factors, *inner.factors), summed, inner.is_known)
            break
        node = node.next_functions[operand][0]
    return Scale(tuple(factors), summed)


def _saved(node: Any, name: str) -> Any:
    """A value that a node has saved, unless reading it would run the job's unpacking hook."""
    raw = getattr(node, f"_raw_saved_{name}", None)
    if raw is None or getattr(raw, "unpack_hook", None) is None:
        with suppress(RuntimeError):
            return getattr(node, f"_saved_{name}", None)
    return None


class Accumulation:
    """Joins each step's losses. What one step leaves open, the steps before it may tell."""

    def __init__(self) -> None:
        #: The number of losses in a full step.
        self.usual = 1
        #: Whether a sum's divisor is the whole step's count, and its value in the last step.
        self._counts_whole_step: bool | None = None
        self._last_factor: float | None = None

    def combine(self, losses: list[tuple[Any, float | Scale]]) -> float | None:
        """Each loss comes with its weight, or its scale."""
        scales = [scale for _, scale in losses if isinstance(scale, Scale)]
        weight = self._weight(scales, max(self.usual, len(scales))) if scales else 1
        if weight is None or not losses:
            return None
        return sum(float(it) * (weight if isinstance(own, Scale) else own) for it, own in losses)

    def _weight(self, scales: list[Scale], usual: int) -> float | None:
        count, first = len(scales), scales[0]
        if usual == 1 or (count == 1 and not first.factors):
            return 1
        if not first.is_known:
            return None
        factors = [[_power(*factor) for factor in scale.factors] for scale in scales]
        products = [math.prod(own) for own in factors]
        # The last step of an epoch may have fewer micro-batches than its losses were divided by.
        is_divided = all(
            any(_is_near(it * usual, 1) for it in (*own, product))
            for own, product in zip(factors, products)
        )
        if first.summed is None or any(scale.summed is None for scale in scales):
            return usual / count if is_divided else 1 if _is_near(sum(products), 1) else 1 / count
        if not first.factors:
            return 1
        # A sum may have been divided by its samples or by all its terms: its own, or the step's.
        sizes = [itertools.accumulate(map(float, it.summed or ()), operator.mul) for it in scales]
        shares = [sum(map(operator.mul, products, level)) for level in zip(*sizes)]
        for share in shares:
            if _is_near(share, count) or _is_near(share, 1):
                return 1 / round(share)
        if is_divided:
            return usual / count
        return self._weight_of_masked(products, max(shares, default=0) < count)

    def _weight_of_masked(self, products: list[float], exceeds_terms: bool) -> float | None:
        """For sums that a mask has thinned. The step's count is equal in all its micro-batches."""
        before, self._last_factor = self._last_factor, products[0]
        if len(set(products)) > 1:
            self._counts_whole_step = False
        elif self._counts_whole_step is None and len(products) > 1:
            if exceeds_terms or before not in (None, products[0]):
                self._counts_whole_step = True
            elif before is None:
                return None
        return 1 if self._counts_whole_step else 1 / len(products)


def _power(number: Any, exponent: int) -> float:
    value = float(number)
    return value if exponent > 0 else 1 / value if value else math.inf


def _is_near(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=1e-3)
