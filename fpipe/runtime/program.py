"""One process's program: all that it does in a step, worked out once from its lowered row."""

import enum
import inspect
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fpipe.core.stage import Stage
from fpipe.errors import Error
from fpipe.programs.actions import FETCH, OFFLOAD, Action, B, F, I, Kind, R
from fpipe.programs.forests import Parents
from fpipe.programs.kinds import FLOW_OF_TRANSFER, ActionKind, Flow, Value, value_of
from fpipe.runtime.effects import Group, Open
from fpipe.runtime.grid import Grid, Member
from fpipe.runtime.layout import TreeLayout
from fpipe.vjp.segments import Backward


class Opcode(enum.Enum):
    """What an instruction does, apart from computing. The comments stand for those that are no action of the row."""

    SEND = enum.auto()
    RECEIVE = enum.auto()
    AWAIT_SEND = enum.auto()
    AWAIT_RECEIVE = enum.auto()  # before the compute that reads what was received
    UNSHARD = enum.auto()
    AWAIT_UNSHARD = enum.auto()  # before the first compute on a stage that was gathered
    RESHARD = enum.auto()
    REDUCE_GRAD = enum.auto()
    ESTIMATE_COUNT = enum.auto()  # before the first backward of the last stage
    AWAIT_REDUCTIONS = enum.auto()  # after the row
    SUM_TIED = enum.auto()  # after that


class Instruction(NamedTuple):
    op: Opcode | ActionKind  # a kind for a compute
    action: Action  # which it carries out or serves, and is named after in messages
    reads: Mapping[str, Value]
    writes: Mapping[str, Value]  # only those that a later instruction reads
    frees: frozenset[Value]  # those that it is the last to read
    peer: int = -1  # the other process of a transfer


@dataclass(frozen=True, eq=False)
class Assignment:
    """A model, assigned to the ranks: which stages and leaves each holds."""

    stages: Sequence[Stage]
    slots: Sequence[range]  # the stages in each slot
    placement: Sequence[int]  # the rank of each slot
    kinds: Mapping[str, ActionKind]
    grid: Grid
    sharded: bool
    params: TreeLayout
    state: TreeLayout
    trained: frozenset[int] | None  # the places of the leaves that get gradients; None if only forwards run

    @cached_property
    def can_skip_computes(self) -> bool:
        """Not if they wait for other processes: under tensor parallelism, or in a user's effects."""
        handlers = [kind.handler for kind in self.kinds.values()]
        return self.grid.tp_size == 1 and not any(map(inspect.isgeneratorfunction, handlers))


@dataclass(frozen=True)
class Program:
    assignment: Assignment
    me: Member
    row: Sequence[Action]
    parents: Parents
    replicas_differ: bool  # whether other replicas have other microbatches or parents, and so other rows

    @cached_property
    def slots(self) -> Mapping[int, range]:
        """The stages in each of this rank's slots."""
        slots, placement = self.assignment.slots, self.assignment.placement
        return {slot: numbers for slot, numbers in enumerate(slots) if placement[slot] == self.me.rank}

    @cached_property
    def uses(self) -> Mapping[int, Sequence[int]]:
        """The places of the leaves that each slot reads."""
        selections = self.assignment.params.selections
        return {
            slot: sorted({index for n in numbers for index in selections[n].used})
            for slot, numbers in self.slots.items()
        }

    @cached_property
    def replicas(self) -> Group:
        """The processes that run the same slots as this one."""
        grid = self.assignment.grid
        return grid.group([self.me.rank], range(grid.replicas), [self.me.tp_rank])

    @cached_property
    def ties(self) -> Mapping[Group, Sequence[int]]:
        """The trained leaves that other ranks hold too, by the processes that hold them, in the order of summing."""
        grid, holders = self.assignment.grid, self.assignment.params.holders
        ties: dict[Group, list[int]] = {}
        for index in sorted(self.assignment.trained or ()):
            if len(holders[index]) > 1 and self.me.rank in holders[index]:
                ties.setdefault(grid.group(holders[index], [self.me.replica], [self.me.tp_rank]), []).append(index)
        return dict(sorted(ties.items()))

    @cached_property
    def opening(self) -> Open:
        me = self.me.process
        edges = [(me, step.peer) for step in self.instructions if step.op is Opcode.SEND]
        edges += [(step.peer, me) for step in self.instructions if step.op is Opcode.RECEIVE]
        return Open(Counter(edges), frozenset(group for group in (self.replicas, *self.ties) if len(group) > 1))

    @cached_property
    def backwards(self) -> Mapping[tuple[int, int | None], Backward]:
        """What follows the forward of each slot and microbatch, if anything does."""
        return {(s, m): Backward.WHOLE if kind is B else Backward.SPLIT for s, kind, m in self.row if kind in (B, I)}

    @cached_property
    def recomputed(self) -> frozenset[tuple[int, int | None]]:
        """The slots and microbatches that have an R."""
        return frozenset((slot, microbatch) for slot, kind, microbatch in self.row if kind is R)

    @cached_property
    def offloaded(self) -> frozenset[tuple[int, int | None]]:
        return frozenset((slot, microbatch) for slot, kind, microbatch in self.row if kind is OFFLOAD)

    @cached_property
    def inspected(self) -> frozenset[Value]:
        """The values that actions of the user's read."""
        kinds = self.assignment.kinds
        own = [action for action in self.row if not isinstance(action.kind, Kind)]
        return frozenset(value_of(name, action, self.parents) for action in own for name in kinds[action.kind].needs)

    @cached_property
    def instructions(self) -> Sequence[Instruction]:
        instructions, needed = [], set[Value]()
        for step in reversed(list(self._unfreed())):
            writes = {name: value for name, value in step.writes.items() if value in needed}
            instructions.append(step._replace(writes=writes, frees=frozenset(step.reads.values()) - needed))
            needed.update(step.reads.values())
        return instructions[::-1]

    def _unfreed(self) -> Iterator[Instruction]:
        """The instructions, before it is known when each value dies."""
        receiving: set[Value] = set()
        gathering: set[int] = set()
        last, estimated = len(self.assignment.slots) - 1, False
        for action in self.row:
            if flow := FLOW_OF_TRANSFER.get(action.kind):
                if action.kind is flow.receive:
                    receiving.add(flow.carried(action))
                yield self._transfer(action, flow)
                continue
            kind = self.assignment.kinds.get(action.kind)
            needs = {name: value_of(name, action, self.parents) for name in kind.needs} if kind else {}
            reads = {name: value for name, value in needs.items() if 0 <= value[1] <= last and value[2] is not None}
            for value in filter(receiving.__contains__, reads.values()):
                yield _instruction(Opcode.AWAIT_RECEIVE, action, {"ticket": _ticket(value)}, {"packet": value})
            if action.stage in gathering:
                gathering.remove(action.stage)
                yield _instruction(Opcode.AWAIT_UNSHARD, action)
            elif action.kind is Kind.UNSHARD:
                gathering.add(action.stage)
            if action.stage == last and action.kind in (B, I, Kind.REDUCE_GRAD) and not estimated:
                estimated = True
                yield _instruction(Opcode.ESTIMATE_COUNT, action)
            writes = {name: value_of(name, action) for name in kind.writes} if kind else {}
            yield _instruction(kind or Opcode[action.kind], action, reads, writes)
        for action in self.row[-1:]:
            yield _instruction(Opcode.AWAIT_REDUCTIONS, action)
            yield _instruction(Opcode.SUM_TIED, action)

    def _transfer(self, action: Action, flow: Flow) -> Instruction:
        value = flow.carried(action)
        ticket = {"ticket": _ticket(value)}
        if action.kind is flow.receive:
            return _instruction(Opcode.RECEIVE, action, writes=ticket, peer=self._process_of(value[1]))
        if action.kind is flow.send:
            return _instruction(Opcode.SEND, action, {"packet": value}, ticket, self._process_of(value[1] + flow.step))
        return _instruction(Opcode.AWAIT_SEND, action, ticket)

    def describe(self, action: Action) -> str:
        """Where an action stands in the user's terms, for a message."""
        numbers, stages = self.slots[action.stage], self.assignment.stages
        first, last = (f"{number} ({stages[number].name})" for number in (numbers[0], numbers[-1]))
        where = f"stage {first}" if len(numbers) == 1 else f"stages {first} to {last}"
        what, process = _MEANINGS.get(action.kind, "handler"), self.assignment.grid.name(self.me.process)
        return f"the {what} of microbatch {action.microbatch} through {where} on {process}"

    def _process_of(self, slot: int) -> int:
        return self.assignment.grid.process(self.assignment.placement[slot], self.me.replica, self.me.tp_rank)


_MEANINGS: Mapping[str, str] = {
    F: "forward",
    B: "backward",
    I: "input gradient",
    Kind.W: "weight gradient",
    R: "second forward",
    OFFLOAD: "offload",
    FETCH: "fetch",
}


def different_forests(cause: str) -> Error:
    return Error(
        f"The replicas differ in their number of microbatches or in their parents, and {cause}, which all replicas "
        "must reach in the same order. Give them as many microbatches, with the same parents."
    )


def _instruction(
    op: Opcode | ActionKind,
    action: Action,
    reads: Mapping[str, Value] | None = None,
    writes: Mapping[str, Value] | None = None,
    peer: int = -1,
) -> Instruction:
    return Instruction(op, action, reads or {}, writes or {}, frozenset(), peer)


def _ticket(value: Value) -> Value:
    """The value that stands for another one's transfer, while that is under way."""
    return f"{value[0]} in flight", *value[1:]
