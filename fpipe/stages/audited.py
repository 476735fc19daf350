"""Runs neighbouring stages in the way that their audit has found to be right."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

from fpipe.stages import jitted, strides
from fpipe.stages.audit import Audit, Call
from fpipe.stages.containers import fresh
from fpipe.stages.packets import Packet
from fpipe.stages.pending import arrived
from fpipe.stages.segments import Backward, Bound, Recorder, Segment, States, Turn, chained, recorder
from fpipe.stages.sums import Sums
from fpipe.stages.tape import Cotangents, InputPass, Tape, WeightPass

_Forward = tuple[Packet, InputPass | None]


class Audits(NamedTuple):
    evaluation: Audit
    training: Audit


class Audited:
    """A segment, for one step, of stages that share a `jit` setting. `traced` is None if that is off."""

    def __init__(self, bounds: Sequence[Bound], audits: Audits, traced: Segment | None) -> None:
        self._bounds, self._audits, self._traced = bounds, audits, traced
        self._record = recorder(bounds)

    def __call__(self, x: Packet, turn: Turn, states: States) -> _Forward:
        audit = self._audits.evaluation if turn.backward is Backward.NONE else self._audits.training
        y, pull = self._forward(audit, Call(self._bounds, self._record, x, turn, states))
        if pull and (audit.conduct.overwrites_outputs or audit.unprobed):
            return y.copied(), partial(_on_copies, pull)
        return y, pull

    def _forward(self, audit: Audit, call: Call) -> _Forward:
        _, _, x, turn, states = call
        if self._traced and not audit.passed:
            with jitted.marked():
                audit.run(call.copied())
        if audit.conduct.draws:  # Each stage's backward has its own random numbers, so it runs on its own.
            return chained([partial(_alone, audit, *each) for each in self._each], x, turn, states)
        if self._traced and not audit.conduct.overwrites_operands:
            return self._traced(x, turn._replace(batch=fresh(turn.batch, arrived)), states)
        spare = None if audit.is_steady else call.copied()
        y, tape = audit.run(call)
        if spare and audit.conduct.draws:
            states.update(spare.states)
            return self._forward(audit, spare._replace(states=states))
        return _with_pull(audit, self._bounds[0].number, turn, y, tape)

    @cached_property
    def _each(self) -> list[tuple[int, Recorder]]:
        return [(bound.number, recorder([bound])) for bound in self._bounds]


def _alone(audit: Audit, number: int, record: Recorder, x: Packet, turn: Turn, states: States) -> _Forward:
    return _with_pull(audit, number, turn, *record(x, turn, states, None))


def _with_pull(audit: Audit, number: int, turn: Turn, y: Packet, tape: Tape | None) -> _Forward:
    """Custom code in a backward may draw random numbers, so the generators are seeded for it."""
    if tape is None or not audit.has_custom_code:
        return y, tape and tape.pull
    defer = not (audit.conduct.overwrites_operands or audit.conduct.draws or audit.unprobed)

    def pull(dy: Cotangents, sums: Sums) -> tuple[Cotangents, WeightPass]:
        turn.seed(number, "backward")
        return tape.pull(dy, sums, defer=defer)

    return y, pull


def _on_copies(pull: InputPass, dy: Cotangents, sums: Sums) -> tuple[Cotangents, WeightPass]:
    return pull([None if cotangent is None else strides.copy(cotangent) for cotangent in dy], sums)
