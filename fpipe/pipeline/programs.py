"""Makes this process's programs for a step, and keeps those of the latest steps."""

import inspect
import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from fpipe.core.microbatches import EMPTY, forest_of
from fpipe.errors import Error
from fpipe.programs.actions import Rows, check_size
from fpipe.programs.forests import Forest
from fpipe.programs.lower import idle_rows, lower
from fpipe.programs.schedule import Schedule
from fpipe.programs.simulate import Costs
from fpipe.runtime.grid import Member
from fpipe.runtime.program import Assignment, Program, different_forests
from fpipe.schedules.steer import forwards, kinds_in_turn, steer

_MOST_KEPT = 32
_LEVELS = 32  # of work; steps that differ by less share an order


class Forests(NamedTuple):
    """The microbatches that each replica's order is made for."""

    by_replica: tuple[Forest, ...]
    differ: bool


class Programs:
    def __init__(self, schedule: Schedule, costs: Costs | None, members: Sequence[Member]) -> None:
        self._schedule = schedule
        self.forest_of = partial(forest_of, by_size=costs is not None)
        self.get = lru_cache(_MOST_KEPT)(partial(_programs, schedule, costs, members))

    def forests(self, said: Sequence[Mapping[int, Forest]], *, forward_only: bool) -> Forests:
        """From what each process has, by replica. Replicas with the same parents share one order."""
        schedule = self._schedule
        own_kinds = () if forward_only else schedule.kinds  # those that will run
        given = [forest for _, forest in sorted(ChainMap(*map(dict, said)).items())]
        if not any(forest.parents for forest in given):
            raise Error(EMPTY)
        check_size(schedule.stages, max(len(forest.parents) for forest in given))
        if own_kinds and any(forest.parents != schedule.parents for forest in given):
            kinds_in_turn(schedule)
        if all(forest.parents == given[0].parents for forest in given):
            work = tuple(map(sum, zip(*(forest.work for forest in given), strict=True)))
            return Forests((_rounded(given[0]._replace(work=work)),) * len(given), differ=False)
        if any(inspect.isgeneratorfunction(kind.handler) for kind in own_kinds):
            raise different_forests("an action of your own yields collectives")
        return Forests(tuple(map(_rounded, given)), differ=True)


def _rounded(forest: Forest) -> Forest:
    largest = max(forest.work, default=0) or 1
    return forest._replace(work=tuple([math.ceil(work / largest * _LEVELS) for work in forest.work]))


def _programs(
    schedule: Schedule, costs: Costs | None, members: Sequence[Member], assignment: Assignment, forests: Forests
) -> list[Program]:
    own, differ = {me: forests.by_replica[me.replica] for me in members}, forests.differ
    rows = {each: _rows(schedule, costs, assignment, each.relative(), aligned=differ) for each in set(own.values())}
    return [Program(assignment, me, rows[forest][me.rank], forest.parents, differ) for me, forest in own.items()]


def _rows(schedule: Schedule, costs: Costs | None, assignment: Assignment, forest: Forest, *, aligned: bool) -> Rows:
    forward_only, sharded = assignment.trained is None, assignment.sharded
    if not forest.parents:
        return idle_rows(schedule.placement, forward_only=forward_only, sharded=sharded)
    keep_order = any(stage.state is not None for stage in assignment.stages)
    if forward_only and forest.parents != schedule.parents:
        schedule = forwards(schedule, forest, keep_order=keep_order)
    elif not forward_only:
        schedule = steer(schedule, costs or Costs.uniform(schedule.stages), forest, keep_order=keep_order)
    # REDUCE_GRAD also marks where a slot's sums are finished, so a single replica has it too.
    return lower(
        schedule,
        costs=costs,
        scale=forest.work,
        forward_only=forward_only,
        replicated=True,
        sharded=sharded,
        aligned=aligned,
    )
