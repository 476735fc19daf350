"""One process's part in `pipe.iterate`: microbatches go round the stages until each has ended.

Time passes in ticks. In one tick each *visit*, a run of stages on one rank, works on one microbatch, and then all hand
on in one global order. None takes a microbatch's place once it has ended, and crosses each edge once. So no rank needs
to know more than its predecessor has told it. A rank that has failed ends every microbatch that comes to it.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import count, groupby, product
from typing import Any, NamedTuple

import torch

from fpipe.audit.guards import changed_in_place
from fpipe.core import internals, keys
from fpipe.core.packets import Packet, pack
from fpipe.core.trees import Tree, flatten, fresh
from fpipe.errors import Error
from fpipe.programs.actions import Action, Kind
from fpipe.runtime.collectives import share
from fpipe.runtime.effects import RECOVERABLE, Close, Compute, Effects, Expect, Failed, Open, Recv, Send, Wait
from fpipe.runtime.grid import Member
from fpipe.runtime.program import Assignment
from fpipe.runtime.recovery import Recovery
from fpipe.runtime.step import Inputs, bind
from fpipe.runtime.weights import Resident, Sharded
from fpipe.vjp.carrying import apart_from
from fpipe.vjp.segments import Bound

_END = "the end of iterate"
_Stop = tuple[int, int]  # a visit and a microbatch


class Iteration(NamedTuple):
    """What is the same for all processes in one call."""

    assignment: Assignment
    rounds: int
    key: int
    device: torch.device
    generators: tuple[torch.Generator, ...]


def hops(placement: Sequence[int]) -> int:
    """How often a microbatch changes rank in one round. That many microbatches keep all ranks busy."""
    return sum(rank != placement[slot - 1] for slot, rank in enumerate(placement))


class Ring:
    def __init__(self, iteration: Iteration, me: Member, inputs: Inputs) -> None:
        self._iteration, self._me, self._inputs = iteration, me, inputs
        assignment = iteration.assignment
        ranks = [rank for rank, slot in zip(assignment.placement, assignment.slots, strict=True) for _ in slot]
        self._visits = [list(numbers) for _, numbers in groupby(range(len(ranks)), ranks.__getitem__)]
        self._processes = [assignment.grid.process(ranks[own[0]], me.replica, me.tp_rank) for own in self._visits]
        self._own = [visit for visit, process in enumerate(self._processes) if process == me.process]
        self._receiving = set(
            product(self._own, range(len(inputs.microbatches)))
        )  # the stops that None has not reached
        self._sending = set(self._receiving)  # and those that it has not left
        self._arrived: dict[_Stop, Packet | None] = {}
        self._receives: dict[_Stop, Any] = {}  # tickets
        self._sends: dict[_Stop, Any] = {}
        self._carries: dict[_Stop, dict[int, Tree]] = {}
        self._outputs: dict[tuple[int, int], list[Tree]] = {}  # by replica and microbatch
        self._recovery = Recovery(lambda: assignment.grid.tp_size == 1, {})

    def run(self) -> Effects[dict[tuple[int, int], list[Tree]]]:
        """The outputs of each round, by replica and microbatch."""
        assignment, me = self._iteration.assignment, self._me
        if 0 in self._own:
            self._arrived = {(0, m): pack((None, x)).copied() for m, x in enumerate(self._inputs.microbatches)}
        leaves = yield from self._open()
        versions = {index: internals.version(x) for index, x in leaves.items() if isinstance(x, torch.Tensor)}
        stages = {
            v: [bind(assignment.stages, assignment.params, n, leaves, None) for n in self._visits[v]] for v in self._own
        }
        period = max(hops(assignment.placement), len(self._inputs.microbatches))
        for tick in count():
            if not self._receiving:
                break
            # The last visit comes first, since the first one may need its result in the same tick.
            due = [(v, *divmod(tick - v, period)) for v in reversed(range(len(self._visits))) if v <= tick]
            results = {}
            for visit, round_, microbatch in due:
                if (stop := (visit, microbatch)) in self._receiving:
                    x = yield from self._take(stop)
                    if stop in self._sending:
                        results[stop] = yield from self._compute(stop, stages[visit], round_, x)
                        if self._process(visit + 1) == me.process:
                            self._arrived[self._after(stop)] = results.pop(stop)
            for visit, _, microbatch in due:
                yield from self._hand_on((visit, microbatch), results)
        for stop in list(self._sends):
            yield from self._await_send(stop)
        yield Close()
        yield from self._recovery.raise_failure(_END)
        for index, version in versions.items():
            if internals.version(leaves[index]) != version:
                raise changed_in_place(f"the parameter {assignment.params.paths[index]!r}")
        return (yield from share({} if me.tp_rank else self._outputs, me.process, self._iteration.device, _END))

    def _open(self) -> Effects[dict[int, Any]]:
        """Open the connections, and return this rank's leaves by place. Sharded ones are gathered once."""
        assignment, me = self._iteration.assignment, self._me
        replicas = assignment.grid.group([me.rank], range(assignment.grid.replicas), [me.tp_rank])
        uses = {0: [index for index, ranks in enumerate(assignment.params.holders) if me.rank in ranks]}
        kind = Sharded if assignment.sharded else Resident
        weights = kind(self._inputs.params, frozenset(), uses, replicas, self._recovery)
        edges = [(self._process(visit), self._process(visit + 1)) for visit in range(len(self._visits))]
        own = [edge for edge in edges if edge.count(me.process) == 1] * len(self._inputs.microbatches)
        yield Open(Counter(own), frozenset([replicas] if assignment.sharded else []))
        if isinstance(weights, Sharded):
            yield from weights.unshard(Action(0, Kind.UNSHARD))
            yield from weights.ready(Action(0, Kind.UNSHARD))
        return dict(weights.leaves[0])

    def _take(self, stop: _Stop) -> Effects[Packet | None]:
        """A visit's input. By now the visit's last packet of this microbatch has arrived, too."""
        is_remote, packet = stop in self._receives, self._arrived.pop(stop, None)
        try:
            if is_remote:
                packet = yield Wait(self._receives.pop(stop), self._label(stop))
            if packet is None:
                self._receiving.remove(stop)
        except RECOVERABLE as error:
            yield from self._fail(error)
        if is_remote and stop in self._receiving:
            yield Expect(self._process(stop[0] - 1))
        yield from self._await_send(stop)
        return packet

    def _compute(self, stop: _Stop, stages: Sequence[Bound], round_: int, x: Packet | None) -> Effects[Packet | None]:
        y = None
        if x is not None and not self._recovery.failed:
            yield Compute(self._label(stop))
            try:
                y = self._forward(stop, stages, round_, x)
            except Exception as error:
                name = self._iteration.assignment.grid.name(self._me.process)
                error.add_note(f"fpipe: raised in round {round_} of {self._label(stop)} on {name}.")
                yield from self._fail(error)
        if y is None:
            self._sending.remove(stop)
            self._carries.pop(stop, None)
        return y

    def _forward(self, stop: _Stop, stages: Sequence[Bound], round_: int, packet: Packet) -> Packet | None:
        """The microbatch travels with the activation."""
        (x, batch), carries, iteration = packet.tree(), self._carries.setdefault(stop, {}), self._iteration
        stream = self._me.replica, stop[1]
        for bound in stages:
            keys.seed_all(iteration.generators, keys.derive(iteration.key, *stream, bound.number, round_))
            x = _call(bound, x, batch, carries)
        if not stages[-1].is_last:
            return pack((x, batch))
        if type(x) is not tuple or len(x) != 2:
            raise Error("In pipe.iterate, the last stage must return (output, next microbatch), or (output, None).")
        self._outputs.setdefault(stream, []).append(pack(x[0]).copied().tree())
        return None if x[1] is None or round_ + 1 == iteration.rounds else pack((None, x[1]))

    def _hand_on(self, stop: _Stop, results: dict[_Stop, Packet | None]) -> Effects[None]:
        """This process's end of the transfer that leaves `stop`, if it has one."""
        source, target, label = self._process(stop[0]), self._process(stop[0] + 1), self._label(stop)
        if stop in results:
            try:
                self._sends[stop] = yield Send(target, results.pop(stop), label)
            except RECOVERABLE as error:
                yield from self._fail(error)
                self._sending.discard(stop)
                self._sends[stop] = yield Send(target, None, label)
        elif source != target and self._after(stop) in self._receiving:
            self._receives[self._after(stop)] = yield from self._recovery.attempt(*[Recv(source, label)] * 2)

    def _await_send(self, stop: _Stop) -> Effects[None]:
        if stop in self._sends:
            yield from self._recovery.attempt(Wait(self._sends.pop(stop), self._label(stop)), None)

    def _fail(self, error: Exception) -> Effects[None]:
        self._recovery.fail(error)
        self._carries.clear()
        yield Failed(self._recovery.error, self._iteration.assignment.grid.replicas > 1)

    def _process(self, visit: int) -> int:
        return self._processes[visit % len(self._visits)]

    def _after(self, stop: _Stop) -> _Stop:
        return (stop[0] + 1) % len(self._visits), stop[1]

    def _label(self, stop: _Stop) -> str:
        numbers = self._visits[stop[0]]
        return f"microbatch {stop[1]} through stages {numbers[0]} to {numbers[-1]}"


def _call(bound: Bound, x: Tree, batch: Tree, carries: dict[int, Tree]) -> Tree:
    """Call a stage. Its past has no other reader, so the stage may change that in place."""
    arguments = fresh(bound.params), x, fresh(batch)
    try:
        if not bound.stage.carry:
            return bound.stage.fn(*arguments)
        result = bound.stage.fn(*arguments, carries.pop(bound.number, None))
        if type(result) is not tuple or len(result) != 2:
            raise Error("A stage with carry=True must return (activation, carry).")
        y, carries[bound.number] = result
        return apart_from(pack(y), flatten(result[1])[0]).tree()
    except Exception as error:
        error.add_note(f"fpipe: raised in stage {bound.number} ({bound.stage.name}).")
        raise
