"""Runs neighbouring stages in the way that their audit has found to be right."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import NamedTuple

import torch

from fpipe.audit.audit import Audit
from fpipe.audit.breaches import StageCall
from fpipe.audit.spies import Spy
from fpipe.core import internals, jitted, strides
from fpipe.core.packets import Packet
from fpipe.core.pending import arrived, has_arrived, may_be_pending
from fpipe.core.trees import fresh
from fpipe.vjp.segments import (
    Backward,
    Bound,
    Forward,
    MicrobatchContext,
    RecordingSegment,
    Segment,
    States,
    chained,
    recorder,
)
from fpipe.vjp.sums import GradAccumulator
from fpipe.vjp.tape import Cotangents, InputPass, Tape, WeightPass

_UNCHECKED = nullcontext()


class Audits(NamedTuple):
    evaluation: Audit
    training: Audit


class Audited:
    """A segment, for one step, of stages that share a `jit` setting. `traced` is None if that is off."""

    def __init__(self, bounds: Sequence[Bound], audits: Audits, traced: Segment | None) -> None:
        self.bounds, self._audits, self._traced = bounds, audits, traced
        self._record = recorder(bounds)
        self._is_first_step = not audits.training.passed

    def __call__(self, x: Packet, context: MicrobatchContext, states: States) -> Forward:
        audit = self._audits.evaluation if context.backward is Backward.NONE else self._audits.training
        call, start = StageCall(self.bounds, self._record, x, context, states), internals.nodes_made()
        with audit.checking(call) if audit.needs_checking else _UNCHECKED:
            y, pull = self._forward(audit, call)
        pull = pull and audit.notes.checking(pull)
        if pull and audit.has_custom_code and internals.nodes_made() != start:  # A trace runs none of that code.
            pull = partial(_trailed, audit, pull)
        if pull and audit.conduct.overwrites_outputs:
            return y.copied(), partial(_on_copies, pull)
        return y, pull

    def _forward(self, audit: Audit, call: StageCall) -> Forward:
        _, _, x, context, states = call
        is_unwatchable = (self._traced and not audit.reads_count) or audit.conduct.draws
        if audit.is_due_with_partners or (is_unwatchable and audit.is_due and audit.may_run_again):
            aside, was_known = call.copied(), audit.reads_count
            y, tape = _audit_aside(audit, aside, traced=bool(self._traced))
            if audit.reads_count and not (was_known or audit.conduct.draws):  # Another call would count too.
                states.update(aside.states)
                return _with_pull(audit, self.bounds[0].number, context, y, tape)
        if audit.conduct.draws:  # Each stage's backward has its own random numbers, so it runs on its own.
            return chained([partial(_alone, audit, *each) for each in self._each], x, context, states)
        if self._traced and not (audit.conduct.overwrites_operands or audit.reads_count):
            return self._replay(self._traced, audit, call)
        y, tape = audit.run(call)
        return _with_pull(audit, self.bounds[0].number, context, y, tape)

    def _replay(self, traced: Segment, audit: Audit, call: StageCall) -> Forward:
        """A trace makes no autograd nodes. A new number of them means that the stage's Python has changed."""
        before, start = dict(call.states), internals.nodes_made()
        context = call.context
        if may_be_pending(context.generators):
            context = context._replace(
                batch=fresh(context.batch, lambda leaf: arrived(leaf) if has_arrived(leaf) else leaf)
            )
        result = traced(call.x, context, call.states)
        if (nodes := internals.nodes_made() - start) in audit.sizes_under_jit:
            return result
        audit.sizes_under_jit.add(nodes)
        if self._is_first_step or not nodes:
            return result
        conduct = audit.conduct
        _audit_aside(audit, call._replace(states=before).copied(), traced=True)
        if audit.conduct == conduct:
            return result
        call.states.update(before)
        return self._forward(audit, call)

    @cached_property
    def _each(self) -> list[tuple[int, RecordingSegment]]:
        return [(bound.number, recorder([bound])) for bound in self.bounds]


def trained_addresses(segments: Iterable[Audited]) -> set[int]:
    leaves = [leaf for segment in segments for bound in segment.bounds for leaf in bound.trained]
    return {leaf.data_ptr() for leaf in leaves if type(leaf) is torch.Tensor} - {0}  # which freed memory has


def _audit_aside(audit: Audit, call: StageCall, *, traced: bool) -> tuple[Packet, Tape | None]:
    """Audit a copy of a call, which cannot be watched in the way that it runs."""
    with jitted.marked(traced), torch.compiler.set_stance("force_eager") if traced else nullcontext():
        return audit.watch(call, aside=True)


def _alone(
    audit: Audit, number: int, record: RecordingSegment, x: Packet, context: MicrobatchContext, states: States
) -> Forward:
    return _with_pull(audit, number, context, *record(x, context, states, None))


def _with_pull(audit: Audit, number: int, context: MicrobatchContext, y: Packet, tape: Tape | None) -> Forward:
    """Custom code in a backward may draw random numbers, so the generators are seeded for it."""
    if tape is None:
        return y, None
    defer = context.backward is Backward.SPLIT
    if not audit.has_custom_code:
        return y, partial(tape.pull, defer=defer)
    defer &= not (audit.conduct.overwrites_operands or audit.conduct.draws)

    def pull(dy: Cotangents, sums: GradAccumulator) -> tuple[Cotangents, WeightPass]:
        context.seed(number, "backward")
        return tape.pull(dy, sums, defer=defer)

    return y, pull


def _trailed(audit: Audit, pull: InputPass, dy: Cotangents, sums: GradAccumulator) -> tuple[Cotangents, WeightPass]:
    with Spy(audit.trail):
        return pull(dy, sums)


def _on_copies(pull: InputPass, dy: Cotangents, sums: GradAccumulator) -> tuple[Cotangents, WeightPass]:
    return pull([None if cotangent is None else strides.copy(cotangent) for cotangent in dy], sums)
