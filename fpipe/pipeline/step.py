"""One rank's whole step: its row, then the sums over tied leaves, then the exchange of results."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpipe.errors import Error
from fpipe.interpreter.collectives import all_reduce, complete, share
from fpipe.interpreter.effects import Close, Effects, Open
from fpipe.interpreter.grid import Grid, Member
from fpipe.interpreter.loop import Task, interpret
from fpipe.interpreter.recovery import Recovery
from fpipe.interpreter.seeds import Seeds, Start, correction
from fpipe.interpreter.weights import Resident, Sharded
from fpipe.pipeline.layout import Layout
from fpipe.programs.actions import RECEIVES, SENDS, Action, Kind, Rows
from fpipe.stages import internals
from fpipe.stages.engines import Engines
from fpipe.stages.reducers import Tally
from fpipe.stages.segments import Bound
from fpipe.stages.split import differentiable
from fpipe.stages.stage import Stage
from fpipe.stages.trees import Tree, data_of, flatten

Timer = Callable[[Member, Action], AbstractContextManager[Any]]
_END = "the end of the step"


class Program(NamedTuple):
    """Lowered rows, with the number of packets from each rank to each other."""

    rows: Rows
    traffic: Mapping[tuple[int, int], int]

    @staticmethod
    def of(rows: Rows, placement: Sequence[int]) -> "Program":
        sends = [(rank, a) for rank, row in enumerate(rows) for a in row if a.kind in SENDS]
        assert len(sends) == sum(a.kind in RECEIVES for row in rows for a in row)
        edges = Counter((rank, placement[a.stage + (1 if a.kind is Kind.SEND_F else -1)]) for rank, a in sends)
        return Program(rows, edges)


class Step(NamedTuple):
    """What is the same for all ranks in one call."""

    stages: Sequence[Stage]
    slots: Sequence[range]  # the stages in each slot
    placement: Sequence[int]
    program: Program
    grid: Grid
    layout: Layout
    state_layout: Layout
    start: Start | None  # None if there is no backward
    sharded: bool
    key: int
    device: torch.device
    generators: tuple[torch.Generator, ...]
    engines: Engines
    timer: Timer | None


class Outcome(NamedTuple):
    tally: Tally
    grads: dict[int, Tensor]  # by place: this process's part, in the dtype of the sums
    state: dict[int, Any]
    counts: tuple[float, ...] = ()  # of each Mean in the loss
    estimate: float = 0  # what stood for 1 / count
    nonlinear: bool = False  # whether any stage's backward is not linear in its cotangent
    saw_nan: bool = False  # whether any microbatch's total was NaN


def run(
    step: Step, me: Member, leaves: Sequence[Any], batches: Sequence[Tree], state: Sequence[Any]
) -> Effects[Outcome]:
    grid, layout = step.grid, step.layout
    slots = {slot: numbers for slot, numbers in enumerate(step.slots) if step.placement[slot] == me.rank}
    uses = {slot: sorted({at for n in numbers for at in layout.selections[n].used}) for slot, numbers in slots.items()}
    mine = sorted({at for places in uses.values() for at in places})
    trained = frozenset(
        at for at in mine if step.start and at not in layout.frozen and differentiable(data_of(leaves[at]))
    )
    replicas = grid.group([me.rank], range(grid.replicas), [me.lane])
    ties: dict[tuple[int, ...], list[int]] = {}
    for at in mine:
        if len(layout.holders[at]) > 1 and at in trained:
            ties.setdefault(grid.group(layout.holders[at], [me.replica], [me.lane]), []).append(at)

    def process(rank: int) -> int:
        return grid.process(rank, me.replica, me.lane)

    edges = {(process(a), process(b)): count for (a, b), count in step.program.traffic.items() if me.rank in (a, b)}
    # Lanes wait for each other inside their stages, so one of them cannot skip its computes.
    recovery = Recovery(possible=grid.lanes == 1)
    weights = (Sharded if step.sharded else Resident)(leaves, trained, uses, replicas, recovery)
    segments = {
        slot: step.engines.segment([_bind(step, n, weights.leaves[slot], trained) for n in numbers])
        for slot, numbers in slots.items()
    }
    kept = {n: step.state_layout.selections[n] for ns in slots.values() for n in ns if step.stages[n].state is not None}
    states = {number: selection.take(state) for number, selection in kept.items()}
    unchanged = _watch(layout, [(at, weights.leaves[slot][at]) for slot in slots for at in uses[slot]], batches)
    timer, seeds = step.timer, Seeds(step.start or Start(), len(batches), replicas, step.device)
    task = Task(
        step.program.rows[me.rank],
        [process(rank) for rank in step.placement],
        segments,
        batches,
        step.generators,
        step.key,
        me.replica,
        seeds,
        lambda slot: f"{_describe(step.stages, step.slots[slot])} on {grid.name(me.process)}",
        timer and (lambda action: timer(me, action)),
    )
    yield Open(edges, frozenset(group for group in (replicas, *ties) if len(group) > 1))
    tally = yield from interpret(task, weights, states, recovery)
    grads = yield from weights.finish()
    for group, places in sorted(ties.items()):
        tied, label = {at: grads[at] for at in places}, "the sum of tied gradients"
        yield from complete((yield from all_reduce(group, tied, label, recovery)), label)
        grads |= tied
    yield Close()
    yield from recovery.raise_failure(_END)
    unchanged()
    step.engines.finish()

    new_state = {
        at: leaf
        for number, selection in kept.items()
        for at, leaf in zip(selection.places, flatten(states[number])[0], strict=True)
        if at is not None
    }
    # Every rank takes part, also so that none returns from a step that fails on another.
    offer: dict[Any, Any] = {} if tally is None or me.lane else {me.replica: tally, "estimate": seeds.estimate}
    if offer:
        offer[me.replica, "NaN"] = seeds.saw_nan()
    if step.engines.nonlinear:
        offer["nonlinear"] = True
    if grid.replicas > 1 and new_state:
        offer[me.process, "state"] = step.state_layout.rules.offer(me.replica, state, new_state)
    shared = yield from share(offer, me.process, step.device, _END)
    total = reduce(Tally.merge, (shared[replica] for replica in range(grid.replicas)))
    if grid.replicas > 1:
        chains = [grid.group(range(grid.ranks), [replica], [me.lane]) for replica in range(grid.replicas)]
        offers = [{at: x for p in chain for at, x in shared.get((p, "state"), {}).items()} for chain in chains]
        new_state = step.state_layout.rules.combine(offers, new_state)
    if step.start is None:
        return Outcome(total, grads, new_state)
    counts, estimate = tuple(map(float, total.counts())), float(shared["estimate"])
    if grads and (factor := correction(step.start, estimate, counts)) != 1:
        internals.scale_each(list(grads.values()), factor)
    saw_nan = any(shared[replica, "NaN"] for replica in range(grid.replicas))
    return Outcome(total, grads, new_state, counts, estimate, "nonlinear" in shared, saw_nan)


def _bind(step: Step, number: int, leaves: Mapping[int, Any], trained: frozenset[int]) -> Bound:
    selection = step.layout.selections[number]
    own = tuple([leaves[at] for at in selection.used if at in trained])
    tied = tuple([leaves[at] for at in selection.used if step.layout.readers[at][0] < number])
    gives_loss = step.start is not None and number == len(step.stages) - 1
    return Bound(number, step.stages[number], selection.take(leaves), own, gives_loss, tied)


def _watch(layout: Layout, leaves: list[tuple[int, Any]], batches: Sequence[Tree]) -> Callable[[], None]:
    """A check that no stage has changed a parameter or the batch, which other ranks would not have seen."""
    parts, structure = flatten(batches)
    watched = [(False, *entry) for entry in leaves] + [(True, *entry) for entry in enumerate(parts)]
    versions = [(in_batch, at, x, internals.version(x)) for in_batch, at, x in watched if isinstance(x, Tensor)]

    def check() -> None:
        for in_batch, at, tensor, version in versions:
            if internals.version(tensor) != version:
                path = structure.paths()[at].partition(".")[2] if in_batch else layout.paths[at]
                what = f"the batch{path and f' at {path!r}'}" if in_batch else f"the parameter {path!r}"
                raise Error(f"A stage changed {what} in place. Change a clone, or pass what should change as state.")

    return check


def _describe(stages: Sequence[Stage], numbers: range) -> str:
    first, last = (f"{number} ({stages[number].name})" for number in (numbers[0], numbers[-1]))
    return f"stage {first}" if len(numbers) == 1 else f"stages {first} to {last}"
