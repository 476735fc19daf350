"""Orders a step for the microbatches that it was given: any number, of any sizes, with any parents."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import inf

from fpipe.programs.actions import FETCH, OFFLOAD, Action, B, F, I, R, ScheduleError, W, check_size
from fpipe.programs.forests import Forest, along_ancestors, checked_parents, depth_first, has_parents, least_held
from fpipe.programs.kinds import INPUT_GRAD, ActionKind
from fpipe.programs.memory import ROUNDING, holding_all, is_within, relieved
from fpipe.programs.passes import split_backward
from fpipe.programs.schedule import Schedule
from fpipe.programs.simulate import Costs, amounts, simulate
from fpipe.schedules.greedy import Policy, Problem, play
from fpipe.schedules.search import built_in

_POLICY = Policy(window=inf, gap=1, aim=0, patient=True, backfill=True)


def reorder(
    schedule: Schedule,
    parents: Iterable[int | None],
    *,
    work: Sequence[float] | None = None,
    costs: Costs | None = None,
) -> Schedule:
    """The order in which a pipeline with this schedule runs other microbatches.

    Args:
        schedule: It gives the placement, the kind of backward and the memory.
        parents: For each microbatch, an earlier one or None.
        work: For each microbatch, a factor on its times and memory.
        costs: The times and sizes of the stages. Each is 1 by default.

    >>> from fpipe import schedules
    >>> reorder(schedules.one_f_one_b(1, 8), parents=[None, 0, 0]).rows
    ((0F0, 0F1, 0B1, 0F2, 0B2, 0B0),)
    """
    count = len(parents := tuple(parents))
    forest = Forest(checked_parents(parents, count), (1,) * count if work is None else amounts("work", work))
    if not count or len(forest.work) != count:
        raise ScheduleError(
            f"There are {count} parents and {len(forest.work)} entries in `work`. Give one or more of each."
        )
    check_size(schedule.stages, count)
    return steer(schedule, costs or Costs.uniform(schedule.stages), forest.relative())


def steer(schedule: Schedule, costs: Costs, forest: Forest, *, keep_order: bool = False) -> Schedule:
    """An order for the forest, with `schedule`'s placement. It splits, recomputes or offloads only if that does.

    No rank holds more than it would under `schedule` if every microbatch were the largest, plus the ancestors of one.
    If `schedule` is for these parents, the result is never slower in the simulator. With `keep_order`, each stage takes
    its forwards as numbered.
    """
    fits = schedule.parents == forest.parents
    is_even = len(set(forest.work)) == 1
    if fits and (is_even or schedule.graph.forward_only or schedule.kinds or has_parents(forest.parents)):
        return schedule
    if schedule.graph.forward_only:
        return forwards(schedule, forest, keep_order=keep_order)
    order = range(len(forest.work)) if keep_order else depth_first(forest)
    ordered, kinds = forest.renumbered(order), _kinds(schedule)
    by = next((kind for kind in (R, FETCH) if kind in kinds), None)
    limits = _limits(holding_all(schedule) if by else schedule, costs, costs.held_after_forward, ordered)
    problem = Problem(costs, schedule.placement, ordered, limits, split=I in kinds)
    trial = play(problem, problem.periodic(1), _POLICY)
    if fits and not by and trial.time * ROUNDING >= simulate(schedule, costs, scale=forest.work).makespan:
        return schedule
    candidates = [trial.schedule(forest.parents, order)]
    if is_even:  # as in gradient accumulation, where a named schedule for this number may be faster
        alike = [named for named in built_in(problem) if (I in _kinds(named)) == problem.split]
        candidates += [named for named in alike if is_within(named, limits, costs, forest.work)]
    if by:
        limits = _limits(schedule, costs, costs.held_before_recompute, ordered)
        candidates = [schedule] * fits + [relieved(each, limits, costs, forest.work, by) for each in candidates]
    found = candidates[0]
    if len(candidates) > 1:
        found = min(candidates, key=lambda each: simulate(each, costs, scale=forest.work).makespan)
    return _with_own_actions(split_backward(found) if problem.split else found, schedule) if schedule.kinds else found


def forwards(schedule: Schedule, forest: Forest, *, keep_order: bool) -> Schedule:
    """The forest's forwards alone, with `schedule`'s placement."""
    rows: list[list[Action]] = [[] for _ in range(schedule.ranks)]
    for microbatch in range(len(forest.work)) if keep_order else depth_first(forest):
        for stage, rank in enumerate(schedule.placement):
            rows[rank].append(Action(stage, F, microbatch))
    return Schedule(rows, parents=forest.parents)


def _kinds(schedule: Schedule) -> set[str]:
    return {action.kind for action in schedule.graph.actions}


def _limits(schedule: Schedule, costs: Costs, held: Sequence[float], forest: Forest) -> list[float]:
    """What each rank may hold, if an ancestor holds `held` at each stage.

    The ancestors that `schedule` was written for are in its own peak already.
    """
    largest, planned = max(forest.work), max(along_ancestors(schedule.parents, [1] * schedule.microbatches))
    ancestors = max(map(operator.sub, least_held(forest), forest.work))
    footprints = [0.0] * schedule.ranks
    for rank, size in zip(schedule.placement, held, strict=True):
        footprints[rank] += size
    return [
        max(peak - footprint * planned, footprint) * largest + footprint * ancestors
        for peak, footprint in zip(simulate(schedule, costs).peak_memory, footprints, strict=True)
    ]


def kinds_in_turn(schedule: Schedule) -> list[list[str]]:
    """For each stage, the kinds of action that every microbatch goes through: one with an I and a W, if any has."""
    written: dict[tuple[int, int | None], list[str]] = defaultdict(list)
    for stage, kind, microbatch in schedule.graph.actions:
        if kind in schedule.graph.kinds and kind not in (R, OFFLOAD, FETCH):
            written[stage, microbatch].append(kind)
    found = [written[stage, 0] for stage in range(schedule.stages)]
    for (stage, microbatch), kinds in written.items():
        if _fused(kinds) != _fused(written[stage, 0]):
            raise ScheduleError(
                f"Stage {stage} has actions of your own that differ between microbatches 0 and {microbatch}, so the "
                "schedule runs only the microbatches and parents that it was written for."
            )
        if B in found[stage]:
            found[stage] = kinds
    return found


def _fused(kinds: Sequence[str]) -> list[str]:
    return [B if kind is I else kind for kind in kinds if kind is not W]


def _with_own_actions(order: Schedule, schedule: Schedule) -> Schedule:
    """`order`, with each action of the user's straight after the built-in one that it follows in `schedule`."""
    groups = [_groups(kinds, schedule.graph.kinds) for kinds in kinds_in_turn(schedule)]
    rows = (
        [action._replace(kind=kind) for action in row for kind in groups[action.stage].get(action.kind, [action.kind])]
        for row in order.actions
    )
    return Schedule(rows, schedule.kinds, parents=order.parents)


def _groups(written: Sequence[str], table: Mapping[str, ActionKind]) -> dict[str, list[str]]:
    """What runs in the place of each built-in kind, for a microbatch whose actions are `written`.

    The stage before may use up the input's gradient at once. So its readers go with I, and so does a W before them.
    """
    kinds = [half for kind in written for half in ((I, W) if kind is B else (kind,))]
    start = kinds.index(I)
    stop = max([kinds.index(W), *(n + 1 for n, kind in enumerate(kinds) if INPUT_GRAD in table[kind].needs)])
    return {F: kinds[:start], B: _fused(kinds[start:]), I: kinds[start:stop], W: kinds[stop:]}
