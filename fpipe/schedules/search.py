"""The search for an order: the list scheduler, started from the built-in schedules and tuned by hill climbing."""

import operator
from collections.abc import Iterator, Sequence
from itertools import islice, product
from math import inf
from operator import itemgetter
from random import Random
from typing import Literal, NamedTuple

from fpipe.programs.actions import Action, B, F, R, ScheduleError, W
from fpipe.programs.forests import Forest, checked_parents, has_parents, last_descendants
from fpipe.programs.memory import ROUNDING, Limit, limits_by_rank, relieved
from fpipe.programs.schedule import Schedule
from fpipe.programs.simulate import Costs, amounts, simulate
from fpipe.programs.timeline import Timeline
from fpipe.schedules import looped, v_shaped
from fpipe.schedules.greedy import Keys, PlayedStep, Policy, Problem, play
from fpipe.schedules.phases import check_counts

_EAGER = Policy(inf, 0, 0, False, False)
# Their aims, like the shares, are in units of the best time's distance from the lower bound.
_POLICIES = (
    Policy(1, 1, 0.6, True, False),
    Policy(0, 0.5, 10, True, True),
    Policy(0.25, 1, 0.6, True, True),
    Policy(0, 1, 0, False, False),
    _EAGER,
)
_SLACKS = 1.3, 1.7, 2.5, 4, inf  # how many times the limit an order holds before it is given its Rs
_SHARES = 0.5, 0.7, 0.8, 0.9, 0.95


class _Best(NamedTuple):
    trial: PlayedStep
    keys: Keys
    policy: Policy


def search(
    costs: Costs,
    placement: Sequence[int],
    microbatches: int,
    memory_limit: Limit = None,
    *,
    measure: Literal["makespan", "span"] = "makespan",
    scale: Sequence[float] | None = None,
    parents: Sequence[int | None] | None = None,
    recompute: bool = False,
    effort: float = 1,
) -> Schedule:
    """The fastest order found in which no rank holds more than `memory_limit`. Equal arguments give equal results.

    Args:
        costs: The times and sizes of the stages.
        placement: The rank of each stage.
        microbatches: How many there are. Each stage takes their forwards as numbered.
        memory_limit: The most that a rank may hold, in the units of `costs`; or a list with a limit for each rank.
        measure: The figure of the `Timeline` to minimise.
        scale: For each microbatch, a factor on its times and memory.
        parents: For each microbatch, an earlier one or None.
        recompute: Whether the order may have R actions, for the stages and microbatches where they pay.
        effort: A factor on the number of orders tried.
    """
    problem = _problem(costs, placement, microbatches, memory_limit, measure, scale, parents)
    _check_room(problem, recompute=recompute)
    runs = min(max(160_000 // (costs.stages * microbatches), 40), 600)
    return solve(problem, round(runs * amounts("effort", [effort])[0]), recompute=recompute)[1]


def solve(problem: Problem, runs: int, *, recompute: bool = False) -> tuple[float, Schedule]:
    """The best order in `runs` runs of the list scheduler or in the library, after its time.

    With `recompute`, orders that hold more are tried too, and are then given the Rs that they need.
    """
    known = [(schedule, simulate(schedule, problem.costs, scale=problem.scale)) for schedule in built_in(problem)]
    seeds, found = [_starts(problem, timeline) for _, timeline in known[:2]], []
    if all(map(operator.le, problem.least_limits, problem.limits)):
        best = _tune(problem, seeds, runs)
        found.append((best.time, best.schedule(problem.parents)))
    if recompute and min(problem.limits) < inf and not (found and found[0][0] <= problem.bound * ROUNDING):
        roomy = [*_with_more_room(problem, seeds, runs // len(_SLACKS)), *(schedule for schedule, _ in known)]
        fitted = [relieved(schedule, problem.limits, problem.costs, problem.scale, R) for schedule in roomy]
        known += [(schedule, simulate(schedule, problem.costs, scale=problem.scale)) for schedule in fitted]
    for schedule, timeline in known:
        if all(map(operator.le, timeline.peak_memory, problem.limits)):
            found.append(((timeline.span if problem.span else timeline.makespan) * ROUNDING, schedule))
    return min(found, key=itemgetter(0))


def _with_more_room(problem: Problem, seeds: list[Keys], runs: int) -> Iterator[Schedule]:
    """Orders for higher limits, and the one that holds least."""
    for slack in _SLACKS if runs else _SLACKS[2:3]:
        limits = [max(limit * slack, least) for limit, least in zip(problem.limits, problem.least_limits, strict=True)]
        yield _tune(problem.within(limits), seeds, runs).schedule(problem.parents)
    yield one_by_one(problem)


def one_by_one(problem: Problem) -> Schedule:
    """The order with a single microbatch under way, which holds least."""
    last = last_descendants(problem.parents)
    turns = [(m, F, m) for m in range(len(last))] + [(last[m], B, m) for m in problem.backward_order]
    turns.sort(key=itemgetter(0))
    rows = (
        [Action(stage, kind, m) for _, kind, m in turns for stage in (own if kind is F else reversed(own))]
        for own in problem.stages
    )
    return Schedule(rows, parents=problem.parents)


def _check_room(problem: Problem, *, recompute: bool) -> None:
    needs = problem.least_recomputing() if recompute else problem.least_limits
    if lacking := [rank for rank, limit in enumerate(problem.limits) if needs[rank] > limit]:
        rank, ancestors = max(lacking, key=needs.__getitem__), " and its ancestors" * has_parents(problem.parents)
        raise ScheduleError(
            f"No order fits a memory limit of {problem.limits[rank]:g}. The least that fits is {needs[rank]}, which "
            f"rank {rank} holds for one microbatch{ancestors}."
        )


def _problem(
    costs: Costs,
    placement: Sequence[int],
    microbatches: int,
    limit: Limit,
    measure: str,
    scale: Sequence[float] | None,
    parents: Sequence[int | None] | None,
) -> Problem:
    placement = tuple(placement)
    ranks = len(set(placement))
    if len(placement) != costs.stages:
        raise ScheduleError(f"The placement has {len(placement)} stages, but the costs are for {costs.stages}.")
    if set(placement) != set(range(ranks)) or not all(hasattr(rank, "__index__") for rank in placement):
        raise ScheduleError(f"The placement must use every rank from 0 up, with none left out, not {placement}.")
    check_counts(ranks, microbatches, -(-costs.stages // (ranks or 1)))
    if measure not in ("makespan", "span"):
        raise ScheduleError(f"measure must be 'makespan' or 'span', not {measure!r}.")
    scale = (1,) * microbatches if scale is None else amounts("scale", scale)
    if len(scale) != microbatches:
        raise ScheduleError(f"There are {microbatches} microbatches, but scale has {len(scale)} entries.")
    forest = Forest(checked_parents(parents, microbatches), scale)
    return Problem(costs, placement, forest, limits_by_rank(limit, ranks), span=measure == "span")


def built_in(problem: Problem) -> Iterator[Schedule]:
    """The library's schedules for this placement. The first two are the best to start from."""
    ranks, microbatches = len(problem.stages), len(problem.scale)
    depth = len(problem.placement) // ranks
    if has_parents(problem.parents):
        return
    if problem.placement == (*range(ranks),):
        yield from (make(ranks, microbatches) for make in (looped.zb_h2, looped.zb_h1, looped.one_f_one_b))
    elif problem.placement == (*range(ranks), *reversed(range(ranks))):
        makers = [v_shaped.zbv, v_shaped.v_half, v_shaped.v_min, v_shaped.dualpipe_v]
        yield from (make(ranks, microbatches) for make in makers)
    elif problem.placement == (*range(ranks),) * depth:
        for make in looped.interleaved_zb, looped.interleaved, looped.looped_bfs:
            yield make(ranks, microbatches, stages_per_rank=depth)


def _starts(problem: Problem, timeline: Timeline) -> Keys:
    keys = [[0.0] * len(problem.scale) for _ in problem.lengths]
    for row in timeline.rows:
        for (stage, kind, microbatch), start, _ in row:
            if kind is not W:
                keys[stage if kind is F else -1 - stage][microbatch or 0] = start
    return keys


def _tune(problem: Problem, seeds: list[Keys], runs: int) -> PlayedStep:
    """Try each policy on each seed, then a range of aims, and then random changes to the best."""
    seeds = [*seeds[:1], problem.periodic(1), *seeds[1:], problem.periodic(1.15), problem.periodic(0.6)]
    best = _Best(play(problem, seeds[0], _EAGER), seeds[0], _EAGER)

    def settings() -> Iterator[tuple[Policy, Keys]]:
        for policy, keys in islice(product(_POLICIES, seeds), runs // 2):
            yield policy._replace(aim=policy.aim * (best.trial.time - problem.bound)), keys
        for share, (policy, keys) in product(_SHARES, [(_POLICIES[0], seeds[0]), (best.policy, best.keys)]):
            yield policy._replace(aim=share * (best.trial.time - problem.bound), patient=True), keys
        random = Random(0)
        while True:
            yield _vary(problem, best, random)

    for policy, keys in islice(settings(), runs):
        if best.trial.time <= problem.bound * ROUNDING:
            break
        if (trial := play(problem, keys, policy))[:2] <= best.trial[:2]:
            best = _Best(trial, keys, policy)
    return best.trial


def _vary(problem: Problem, best: _Best, random: Random) -> tuple[Policy, Keys]:
    """Change the policy, or shift a block of hops and microbatches in time."""
    keys = random.choice([best.keys, best.trial.starts])
    if random.random() < 0.4:
        aims = [share * (best.trial.time - problem.bound) for share in (0, 10, *_SHARES)]
        pairs = zip(best.policy, [(0, 0.25, 0.5, 1, inf), (0, 0.5, 1), aims, (False, True), (False, True)], strict=True)
        return Policy._make(random.choice(among) if random.random() < 0.4 else old for old, among in pairs), keys
    hops, count = len(keys), len(problem.scale)
    turns = sorted({n * hops // 4 for n in range(5)})
    first, stop = sorted(random.sample(random.choice([turns, range(hops + 1)]), 2))
    some = range(*sorted(random.sample(range(count + 1), 2))) if random.random() < 0.3 else range(count)
    shift = random.choice([-0.8, -0.4, -0.2, 0.2, 0.4, 0.8]) * problem.period
    shifted = [[key + shift * (m in some) for m, key in enumerate(row)] for row in keys[first:stop]]
    policy = best.policy if keys is best.keys else best.policy._replace(window=random.choice([0, 0, 0.25]))
    return policy, [*keys[:first], *shifted, *keys[stop:]]
