"""Follows a step as it runs: which module and phase each moment and each operation belongs to.

This is the hot path. Everything that can wait for the end of the step is in `report`.
"""

from __future__ import annotations

import functools
import threading
import weakref
from threading import get_ident
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ..model.graph import Owners, running_node
from ..model.mesh import Mesh
from ..model.models import Models
from ..model.tree import Node, common_ancestor
from ..probes import dispatch
from ..probes.devices import Devices
from ..probes.numerics import Numerics
from ..probes.timeline import OVERHEAD, Timeline
from ..runtime import tensors
from ..runtime.guard import guarded, is_capturing, is_traced
from .flop_cache import FlopCache
from .loss import Scale
from .step import Step

if TYPE_CHECKING:
    from ..health.frames import Stack

_PYTHON_BACKWARD = torch.autograd.function.BackwardCFunction.apply.__code__
_SHAPES_SHOWN = 8
#: The phases that are `evaluation` while one lasts, and what each is otherwise.
_OUTSIDE = {"other": "other", "data": "data", "evaluation": "other"}
_LONG_PHASES = frozenset(("evaluation", "checkpoint", "compile"))
_running_graph: Callable[[], int] = torch._C._current_graph_task_id


class Place(NamedTuple):
    """What to restore at the end of an outermost call, a backward pass or a compiled region."""

    node: Node | None
    here: Node | None
    phase: str
    owner: Node | None
    watching: bool
    in_region: bool


class _Replica(threading.local):
    #: The innermost module of an `nn.DataParallel` copy that this thread is calling.
    node: Node | None = None


class Tracker:
    def __init__(self, models: Models, before_call: Callable[..., None]) -> None:
        self.models = models
        self.devices = Devices(models)
        self.step = Step(1, Timeline(self.devices, is_sampled=False))
        self.replica = _Replica()
        #: Guards the step's counts while several GPUs' threads add to them.
        self.lock = threading.RLock()
        #: False inside code that is not tracked, so that calls there cost next to nothing.
        self.watching = True
        #: Whether Dynamo may check its guards at any call. They would notice the dispatch key.
        self.in_region = False
        #: The span of autograd's numbers of the outermost compiled region that is running.
        self.open_region: list[float] | None = None
        self.thread = 0
        #: The innermost module being called.
        self.here: Node | None = None
        #: The phase that the present moment is charged to.
        self.phase = "other"
        self.owner: Node | None = None
        #: Counts the calls, passes, batches and updates begun, to tell a stall from slow work.
        self.progress = 0
        #: Whether the time outside the model belongs to an evaluation.
        self.is_evaluating = False
        #: Whether the job scales its loss, and so expects gradients to overflow now and then.
        self.scales_loss = False
        #: Whether ranks talk inside modules or in pairs, as those that split a model do.
        self.splits_model = False
        self.mesh = Mesh()
        #: From a pipeline: the micro-batch of the next call, and whether its input is the batch.
        self.next_chunk: tuple[int, bool] | None = None
        #: The autograd number of the last compiled graph that made a loss, and how it made it.
        self.compiled_loss = (-1, Scale())
        #: Is told when the training thread begins to evaluate, to save or to compile.
        self.on_long_phase: Callable[[str], None] = lambda phase: None
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        #: The kind of hook that is charged with the overhead of tracking calls in this step.
        self.overhead_kind = "flops"
        self.owners = Owners()
        self.flop_cache = FlopCache()
        #: For each backward pass under way: whose nodes it runs, and whether it builds a graph.
        self.passes: list[tuple[Owners, bool]] = []
        #: The cost of an operation's dispatch into Python and back, which the agent cannot time.
        self.dispatch_overhead_ns = 0
        self._charged_until = 0
        self._before_call = before_call
        self._on_gradient = guarded(self._gradient_arrived)

    def is_ours(self) -> bool:
        """Whether this is the training thread, or one of autograd's working for it."""
        return get_ident() == self.thread or (bool(self.passes) and _running_graph() != -1)

    def is_only_recording(self) -> bool:
        """Whether the job's code runs to be traced, or in a capture whose start was not seen."""
        return is_traced() or (is_capturing() and not self.step.is_capture)

    def is_on_timed_device(self) -> bool:
        """Whether this thread may mark the timeline. Among replicas' threads, only one may."""
        gpu = self.devices.gpu
        return (
            not self.step.is_replicated or gpu is None or gpu.index == torch.cuda.current_device()
        )

    def move(self, phase: str, owner: Node | None, busy_since: int = 0, label: Any = None) -> None:
        """Starts a segment. `busy_since` is the start of agent work that is not yet charged."""
        step = self.step
        if phase in _OUTSIDE:
            phase = "evaluation" if self.is_evaluating else _OUTSIDE[phase]
        if phase != self.phase or (step.is_sampled and step.timeline.is_whole):
            overhead_ns = step.overhead_ns + (busy_since and perf_counter_ns() - busy_since)
            batch = step.micro_batches if step.chunk is None else step.chunk
            step.timeline.mark(phase, owner, batch, overhead_ns, label)
            if phase in _LONG_PHASES and not self.passes and get_ident() == self.thread:
                self.on_long_phase(phase)
        self.phase, self.owner = phase, owner

    def end_evaluation(self) -> None:
        if self.is_evaluating and self.is_ours():
            self.is_evaluating = False
            self.move(self.phase, self.owner)

    def charge(self, node: Node | None, kind: str, since: int) -> int:
        """Records the agent's own time since `since` as overhead."""
        now = self._charged_until = perf_counter_ns()
        self.step.overhead_ns += now - since
        if node is not None:
            node.spent[kind] += now - since
        return now

    def dispatch_overhead_before(self, moment: int, share: float = 1) -> int:
        """Estimates the time that a call into Python took, capped at what has really passed."""
        return max(min(int(self.dispatch_overhead_ns * share), moment - self._charged_until), 0)

    def run_numerics(self, node: Node | None, work: Callable[..., object], *args: Any) -> None:
        """Runs numerics outside the job's times. Without a node, all hooks share the cost."""
        if is_capturing():
            return
        began, step = perf_counter_ns(), self.step
        on_gpu = self.devices.gpu is not None and self.is_on_timed_device()
        place = self.phase, self.owner, step.micro_batches, step.overhead_ns
        if on_gpu:
            step.timeline.mark(*place, OVERHEAD)
        work(*args)
        if on_gpu:
            step.timeline.mark(*place)
        self.charge(node or self.models.nodes[0], "numerics", began)

    def place(self, node: Node | None = None) -> Place:
        self.progress += 1
        return Place(node, self.here, self.phase, self.owner, self.watching, self.in_region)

    def restore(self, place: Place, busy_since: int = 0) -> None:
        self.here, self.watching = place.here, place.watching
        self.owners.from_now(place.here)
        self.set_region(place.in_region)
        self.move(place.phase, place.owner, busy_since)

    def set_region(self, in_region: bool) -> None:
        self.in_region = in_region
        self.update_interception()

    def update_interception(self) -> None:
        step = self.step
        is_hidden = self.in_region or (step.follows and not self.watching)
        dispatch.intercept(not is_hidden and step.sees_operations)

    def hide(self) -> Place:
        """Stops following calls and operations, until the result is restored."""
        place, self.watching = self.place(), False
        dispatch.intercept(False)
        return place

    def enter(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns what `leave` needs, or `None` if there is nothing to undo."""
        caller = self.here
        if caller is None:
            return self._enter_model(module, args, kwargs)
        if get_ident() != self.thread and not self.is_ours():
            return None
        began = perf_counter_ns()
        nodes = caller.callees.get(id(module))
        if not nodes or nodes[0].module() is not module:
            nodes = self.models.candidates(module, caller)
            if not nodes:
                return None
            caller.callees[id(module)] = nodes
        node = nodes[0] if len(nodes) == 1 else self._next_of(nodes)
        self._begin(node, self.phase, args, kwargs, began)
        return node, caller

    def leave(self, entered: Any, output: Any) -> None:
        began = perf_counter_ns()
        node, caller = entered[0], entered[1]
        if len(entered) > 2:
            if node is None:
                self.restore(entered)
                return
            self.restore(entered, began)
            if not self.passes:
                self.flop_cache.returned(self.step, self.owners)
        else:
            self.here = caller
            self.owners.from_now(caller)
            self.move(self.phase, caller, began)
        step = self.step
        if step.observers and not self.passes:
            for observer in step.observers:
                observer.leave(node, output)
        if step.shapes is not None or step.is_sampled:
            began = began if self.passes else self.inspect(node, output, began)
        self.charge(node, self.overhead_kind, began)

    def _next_of(self, nodes: list[Node]) -> Node:
        """Picks the least-called node, so that a module's names in one parent take turns."""
        calls = self.step.recalls if self.passes else self.step.calls
        return min(nodes, key=lambda node: calls.get(node, 0))

    def _begin(
        self, node: Node, phase: str, args: tuple[Any, ...], kwargs: dict[str, Any], began: int
    ) -> None:
        step = self.step
        if step.observers and not self.passes:
            for observer in step.observers:
                observer.enter(node, self.here, [args, kwargs])
        self.here = node
        self.owners.from_now(node)
        self.move(phase, node, began)
        if phase == "recompute":
            node.fired += 1
            step.recalls[node] += 1
        else:
            self.note_call(node, args, kwargs)
        self.charge(node, self.overhead_kind, began)

    def note_call(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        step = self.step
        node.fired += 1
        step.calls[node] += 1
        if node.role is not None:
            step.note_special_call(node, [args, kwargs])
        if step.shapes is not None and node not in step.shapes:
            step.shapes[node] = (_labels([args, kwargs]), [])
        if step.memory is not None:
            step.memory.enter()

    def _enter_model(
        self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Place | None:
        if self.thread and not self.is_ours():
            return None
        model = self.models.unwrap(module)
        # A compiled model may never be seen to be called itself, so its wrapper stands for it.
        if model is not module and type(module).__name__ != "OptimizedModule":
            return None
        return self.enter_outermost([model], args, kwargs)

    def enter_outermost(
        self,
        called: list[Module],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        graph: object = None,
    ) -> Place | None:
        """Begins a call of a model, or of a compiled `graph` that holds several modules."""
        caller = self.backward_owner() if self.passes else None
        found = [self.models.candidates(model, caller) for model in called]
        ignored = self.is_only_recording() or torch.utils.data.get_worker_info() is not None
        if not all(found):
            new = [it for it, nodes in zip(called, found) if not nodes and _has_weights(it)]
            if not (new or any(found)):
                return None
            if not ignored and self.models.admit(new, args, self.step.number):
                found = [self.models.candidates(model, caller) for model in called]
                self.thread = self.thread or get_ident()
        if self.thread and not (ignored or self.passes) and all(map(_is_evaluation, called, found)):
            self.is_evaluating = ignored = True
            self.move("evaluation", None)
        if ignored or not any(found):
            self.owners.limit()
            # Before training begins any thread gets here, and may find another's call under way.
            return self.hide()._replace(watching=True)
        if not self.passes:
            self._before_call(next(filter(None, found))[0], args, kwargs, graph is not None)
        began, step = perf_counter_ns(), self.step
        nodes = [self._next_of(nodes) for nodes in found if nodes]
        node = nodes[0] if len(nodes) == 1 else common_ancestor(nodes)
        place = self.place(node)
        if not self.passes:
            for each in nodes:
                each.is_trained |= torch.is_grad_enabled()
                self.models.note_call(each, step.number)
            self.devices.note_call(node)
            self.owners.limit()
            self.flop_cache.call(step, self.owners, (node, graph), args, kwargs)
            chunk, self.next_chunk = self.next_chunk, None
            step.note_batch(node, args, kwargs, chunk)
        self.watching = step.follows
        self.update_interception()
        self._begin(node, "recompute" if self.passes else "forward", args, kwargs, began)
        return place

    def inspect(self, node: Node, output: Any, began: int) -> int:
        """Does the extra measuring that sampled steps do at the end of a forward call."""
        step = self.step
        if step.shapes is not None and node in step.shapes and not step.shapes[node][1]:
            step.shapes[node][1].extend(_labels(output))
        if step.memory is not None:
            step.memory.leave(node)
        if step.numerics is not None and "numerics" in node.hooks:
            self.charge(node, self.overhead_kind, began)
            self.run_numerics(node, self._measure_output, step.numerics, node, output)
            return perf_counter_ns()
        return began

    def _measure_output(self, numerics: Numerics, node: Node, output: Any) -> None:
        tensor = numerics.add_output(node, output)
        # A hook on a leaf, such as a parameter that a module returns, would outlive the step.
        if tensor is not None and tensor.grad_fn is not None and tensors.is_dense(tensor):
            tensor.register_hook(functools.partial(self._on_gradient, node))

    def _gradient_arrived(self, node: Node, gradient: Tensor | None) -> None:
        if (numerics := self.step.numerics) is not None:
            with self.lock:
                self.run_numerics(node, numerics.add_gradient, node, gradient)

    def backward_owner(self) -> Node | None:
        running = running_node()
        return None if running is None else self.passes[-1][0].of_node(running)

    def locate_stack(self, stack: Stack) -> dict[str, Any]:
        """The step, the phase and the module of the training thread, which has this stack."""
        node = self.models.node_on(stack)
        if node is None and self.passes:
            node = self.owner if self.step.times_modules else None
            # A backward function in Python is called with its own autograd node.
            for frame, _ in stack:
                if frame.f_code is _PYTHON_BACKWARD:
                    running = frame.f_locals["self"]
                    node = self.flop_cache.owner_of(running._sequence_nr())
                    node = node or self.passes[-1][0].of_node(running)
        return {"step": self.step.number, "phase": self.phase, "module": node and node.path}

    def locate(self) -> tuple[Node | None, str]:
        """The module and the pass of the operation that is running."""
        if self.step.is_replicated and self.replica.node is not None:
            return self.replica.node, "recompute" if self.passes else "forward"
        if self.here is not None or not self.passes:
            return self.here, self.phase
        running = running_node()
        if running is None:
            return None, "backward"
        owners, builds_graph = self.passes[-1]
        # Only recomputation records gradients inside a backward pass that builds no graph.
        recomputes = torch.is_grad_enabled() and not builds_graph
        return owners.of_node(running), "recompute" if recomputes else "backward"


def _has_weights(model: Module) -> bool:
    return next(model.parameters(), None) is not None


def _is_evaluation(model: Module, nodes: list[Node]) -> bool:
    """A teacher or a frozen encoder runs in the same way, but in every step and never trained."""
    if model.training or torch.is_grad_enabled():
        return False
    # One that is a part of the trained model is in another mode than that.
    trained = (above.module() for above in nodes[0].chain if above.is_trained) if nodes else ()
    return not nodes or any(it is not None and not it.training for it in trained)


def _labels(value: Any) -> list[str]:
    return [tensors.label(t) for t, _ in zip(tensors.within(value), range(_SHAPES_SHOWN))]
