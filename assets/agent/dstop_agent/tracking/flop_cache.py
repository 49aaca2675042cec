"""Skips FLOP counting while a job repeats itself, and resumes it in the step that differs.

A step is a sequence of acts: calls of a model, and backward passes. Before an act runs, it is
compared with the same act of the last counted step. At the first difference, the counts so far are
taken from that step, and the rest is counted. A job that differs in every step soon uses up the
time that this may take, and is then counted mostly in its sampled steps.
"""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass
from itertools import islice
from time import perf_counter_ns
from typing import Any

import torch
from torch import Tensor

from ..model.graph import Owners, next_number, tags
from ..model.tree import Node
from .step import Step

#: Some models choose their work by their data, which only counting can show. So this many steps are
#: counted at the start, and more after every sign of such a model.
_FIRST_STEPS = 8
_AFTER_A_SURPRISE = 256
_LONGEST = 1024
_WIDEST = 256
#: The time for counting steps that are not sampled: in reserve, and as a share of the job's.
_RESERVE_NS = 1_000_000_000
_SHARE = 0.002


@dataclass
class _Act:
    signature: object
    #: The step's counts before this act.
    counts: tuple[Any, ...]
    #: Whether the live autograd graph then carried tags, which a skipped act does not leave.
    needs_tags: bool = False
    #: For a call: how many autograd nodes it made, and which modules own them.
    made: int = 0
    owners: tuple[list[int], list[Node | None]] | None = None


class FlopCache:
    def __init__(self) -> None:
        #: The last step that was counted from its start, with its end as the last act.
        self._known: list[_Act] = []
        self._recorded: list[_Act] | None = None
        #: While counting is skipped, where autograd's counter stood at each act so far.
        self._skipped: list[int] | None = None
        self._number = 0
        self._owed = _FIRST_STEPS
        self._reserve_ns = _RESERVE_NS
        self._began_ns = perf_counter_ns()
        #: The count of tags when the live autograd graph began, or `None` until its first act.
        self._tags_before: int | None = None
        self._has_derivatives = False

    def begin_step(self, step: Step, wanted: bool, sampled: bool) -> None:
        self._recorded = self._skipped = self._tags_before = None
        self._has_derivatives = False
        if not wanted:
            self._known = []
        elif self._reserve_ns < 0 and not sampled:
            pass
        elif self._known and not (sampled or self._owed):
            self._skipped = []
        else:
            self._owed = max(self._owed - 1, 0)
            self._recorded = []
            step.counts = step.follows = True

    def call(
        self, step: Step, owners: Owners, callee: tuple[Node, object], args: Any, kwargs: Any
    ) -> None:
        """`callee` is the module, and the compiled graph that stands for it if there is one."""
        if self._recorded is not None or self._skipped is not None:
            inputs = _outline(args), kwargs and _outline(kwargs)
            self._act(step, owners, (callee, torch.is_grad_enabled(), inputs, callee[0].settings()))

    def backward(self, step: Step, owners: Owners, outputs: Any, builds_graph: bool) -> None:
        if self._recorded is not None or self._skipped is not None:
            ends = [getattr(output, "grad_fn", None) for output in outputs]
            if self._has_derivatives:  # Another thread's counter may have numbered these nodes.
                kinds: list[object] = [type(end) for end in ends]
            else:
                kinds = [end and next_number() - end._sequence_nr() for end in ends]
            self._act(step, owners, (builds_graph, kinds))
            self._has_derivatives |= builds_graph
            if not builds_graph:
                self._tags_before = None

    def stop_skipping(self, step: Step, owners: Owners, is_outermost: bool) -> None:
        """Resumes counting, for work with no signature. The next step is counted whole."""
        self._owed = max(self._owed, 1)
        if self._skipped is not None and is_outermost:
            self._act(step, owners, object())
        elif self._skipped is not None:
            self._give_up(step)

    def returned(self, step: Step, owners: Owners) -> None:
        made = next_number() - self._number
        if self._recorded:
            self._recorded[-1].made, self._recorded[-1].owners = made, owners.since(self._number)
        elif self._skipped and made != self._known[len(self._skipped) - 1].made:
            # The same inputs took another path through the model, too late for it to be counted.
            self._owed = _AFTER_A_SURPRISE
            self._give_up(step)

    def owner_of(self, number: int) -> Node | None:
        """The module that made an autograd node in a call that was not followed."""
        for start, act in zip(self._skipped or (), self._known):
            if act.owners is not None and 0 <= number - start < act.made:
                starts, owners = act.owners
                return owners[bisect_right(starts, number - start) - 1]
        return None

    def _give_up(self, step: Step) -> None:
        self._skipped, self._known = None, []
        step.is_uncountable = True

    def end_step(self, step: Step) -> None:
        began_ns, self._began_ns = self._began_ns, perf_counter_ns()
        spent_ns = step.overhead_ns if step.counts and not step.is_sampled else 0
        earned_ns = int((self._began_ns - began_ns) * _SHARE)
        self._reserve_ns = min(self._reserve_ns + earned_ns - spent_ns, _RESERVE_NS)
        if self._skipped is not None:
            step.take_counts(self._known[len(self._skipped)].counts, is_repeat=True)
        elif self._recorded is not None:
            acts, known = [*self._recorded, self._record(step, None)], self._known
            alike = [act.signature for act in acts] == [act.signature for act in known]
            if alike and acts[-1].counts != known[-1].counts:
                self._owed = _AFTER_A_SURPRISE
            self._known = [] if step.deferred else acts

    def _record(self, step: Step, signature: object) -> _Act:
        if self._tags_before is None:
            self._tags_before = tags.count
        return _Act(signature, step.copy_of_counts(), tags.count != self._tags_before)

    def _act(self, step: Step, owners: Owners, signature: object) -> None:
        self._number = next_number()
        if self._recorded is not None:
            self._recorded.append(self._record(step, signature))
            if len(self._recorded) > _LONGEST:
                self._recorded, self._known = None, []
        elif self._skipped is not None:
            expected = self._known[len(self._skipped)]
            if signature == expected.signature:
                self._skipped.append(self._number)
                return
            # Work before the first act was skipped unchecked, and may have changed with it.
            if not self._skipped and expected.counts[1]:
                self._skipped, self._known = None, []
                return
            if expected.needs_tags:
                self._give_up(step)
                return
            step.take_counts(expected.counts)
            for number, act in zip(self._skipped, self._known):
                if act.owners is not None:
                    owners.insert(number, *act.owners)
            self._skipped, self._known = None, []


def _outline(value: Any, depth: int = 3) -> object:
    """Summarises what may decide an argument's work: shapes and flags, not a tensor's values."""
    if isinstance(value, Tensor):
        # A nested tensor has no fixed shape, so its outline equals no other.
        return object() if value.is_nested else (value.shape, value.requires_grad)
    if depth and isinstance(value, (tuple, list)):
        return [_outline(item, depth - 1) for item in value[:_WIDEST]] + [len(value)]
    if depth and isinstance(value, dict):
        return {key: _outline(item, depth - 1) for key, item in islice(value.items(), _WIDEST)}
    if isinstance(value, (int, str)):
        return value
    # A batch may be any object that holds tensors.
    fields = getattr(value, "__dict__", None) if depth else None
    return _outline(fields, depth) if type(fields) is dict else type(value)
