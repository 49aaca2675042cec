"""Books each operation that the dispatcher shows to the module and the pass that ran it."""

from __future__ import annotations

import math
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ..model import graph
from ..model.tree import Node
from ..probes import custom_ops
from ..probes.flops import Deferred
from ..probes.timeline import PASSES
from ..runtime import tensors
from ..runtime.guard import is_traced
from .tracker import Tracker

if TYPE_CHECKING:
    from ..probes.flops import Formula

#: For autograd's nodes of plain products: the operation, and the name of its left factor.
_PRODUCTS = {"MmBackward0": ("mm", "self"), "AddmmBackward0": ("addmm", "mat1")}
_OTHER_HEAVY_NODES = (
    *("Bmm", "Baddbmm", "Addbmm", "GroupedMm", "Mv", "Addmv", "Addr", "Dot", "Trilinear"),
    *("Convolution", "CudnnRnn", "MkldnnRnn", "ScaledDotProduct", "Flex", "FlashAttention"),
)


class Operations:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        #: Counts the operations booked, to tell whether a custom operator has run any.
        self.booked = 0

    def place(self) -> tuple[Node, str] | None:
        """The module and the pass to book work to now. Work outside every module is the root's."""
        tracker = self._tracker
        if not (tracker.step.counts and tracker.models.nodes):
            return None
        node, phase = tracker.locate()
        if node is not None:
            return node, phase if phase in PASSES else "forward"
        if phase == "other" and tracker.watching and not is_traced():
            phase = "forward"
        elif phase not in PASSES or not graph.is_numbered(graph.running_node()):
            return None  # An optimizer's or a gradient hook's products are not the model's.
        return tracker.step.outside or tracker.models.nodes[0], phase

    def heavy_op(
        self, name: str, formula: Formula, args: tuple[Any, ...], result: Any, began: int
    ) -> None:
        ended, tracker = perf_counter_ns(), self._tracker
        if (place := self.place()) is None:
            return
        (node, phase), step = place, tracker.step
        count = formula(args, result)
        if step.regions:
            made = getattr(next(tensors.within(result), None), "grad_fn", None)
            step.counted_nodes.add(made and made._sequence_nr())
        # The first argument may be an accumulator of a wider type.
        factor = args[1] if len(args) > 1 and isinstance(args[1], Tensor) else args[0]
        parts = count if type(count) is dict else {"": count}
        with tracker.lock:
            for child, part in parts.items():
                key = (node.children.get(child, node), name, phase)
                self.book(key, part, getattr(factor, "dtype", None), result)
                if step.shapes is not None and len(parts) == 1:
                    step.op_ns[key] += ended - began
            tracker.charge(node, "flops", ended - tracker.dispatch_overhead_before(began))

    def book(
        self,
        key: tuple[Node, str, str],
        count: Any,
        dtype: Any = None,
        result: Any = None,
        calls: int = 1,
    ) -> None:
        step, layout = self._tracker.step, self._tracker.mesh.layout
        self.booked += 1
        if type(count) is Deferred:
            copies = [tensors.to_host(it) for it in count.tensors if isinstance(it, Tensor)]
            if len(copies) == len(count.tensors) and not any(it is None for it in copies):
                step.deferred.append((key, Deferred(copies, count.count)))
                count = 0
        if not isinstance(count, int):
            step.uncounted.add(key)
        else:
            if layout.is_distributed:
                count = layout.share_of(count, key[0], next(tensors.within(result), None))
            step.flops[key] += count
            if step.shapes is not None and dtype is not None:
                step.flops_by_type[dtype] += count
        if step.shapes is not None:
            step.op_calls[key] += calls

    def custom_op(self, name: str, target: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Books an operator or a Triton kernel in which no other operation was seen."""
        formula = custom_ops.registered_formula(target)
        count = formula and custom_ops.apply(formula, args, kwargs, result)
        self.heavy_op(name, lambda *_: count, args or (None,), result, perf_counter_ns())

    def new_tensors(self, result: Any) -> None:
        tracker, step = self._tracker, self._tracker.step
        if step.on_new_tensors is not None:
            step.on_new_tensors(result, tracker.locate()[0])
        if step.memory is not None:
            began = perf_counter_ns()
            node, phase = tracker.locate()
            step.memory.note(result, node, phase, step.micro_batches)
            tracker.charge(node, "memory", began - tracker.dispatch_overhead_before(began))

    def book_unseen(self, outputs: Any, sees_backward: bool) -> None:
        """Books, from the autograd graph, what ran eagerly between the graphs of a compiled region.

        The dispatcher cannot show that work, since Dynamo's guards would notice the agent's key.
        """
        tracker, step = self._tracker, self._tracker.step
        for made in graph.nodes_behind(outputs):
            kind, number = type(made).__name__, made._sequence_nr()
            is_heavy = kind in _PRODUCTS or kind.startswith(_OTHER_HEAVY_NODES)
            if not (is_heavy or _is_heavy_function(made)):
                continue
            node = tracker.owners.of_node(made) or tracker.models.nodes[0]
            name, count = kind.rpartition("Backward")[0].lower(), None
            if kind in _PRODUCTS:
                name, left = _PRODUCTS[kind]
                sizes = getattr(made, f"_saved_{left}_sym_sizes")
                count = 2 * math.prod(sizes) * made._saved_mat2_sym_sizes[-1]
            in_region = any(start <= number < end for start, end in step.regions)
            if in_region and number not in step.counted_nodes:
                step.counted_nodes.add(number)
                self.book((node, name, "forward"), count)
            if not sees_backward:
                gradients = sum(it is not None for it, _ in made.next_functions[-2:])
                self.book((node, "mm" if count else name, "backward"), count and count * gradients)


def _is_heavy_function(made: Any) -> bool:
    """An `autograd.Function` or a custom operator is opaque, so only its name can tell."""
    name = type(made).__name__.rpartition("Backward")[0].lower()
    return isinstance(made, BackwardCFunction) and custom_ops.names_heavy_work(name)
