"""Reorders one step for microbatches of different sizes."""

from collections.abc import Sequence
from math import inf

from fpipe.programs.actions import I
from fpipe.programs.schedule import Schedule
from fpipe.programs.simulate import Costs, simulate
from fpipe.schedules.greedy import ROUNDING, Policy, Problem, play

_POLICY = Policy(window=inf, gap=1, aim=0, patient=True, backfill=True)


def steer(
    schedule: Schedule, costs: Costs, sizes: Sequence[float], *, keep_order: bool = False
) -> tuple[Schedule, tuple[float, ...]]:
    """An order for microbatches of these sizes, and each one's size relative to the mean.

    It is never slower than `schedule` in the simulator, and no rank holds more than it would under `schedule` if every
    microbatch were the largest. Backwards are split only if `schedule` splits any. With `keep_order`, each stage takes
    the microbatches as numbered. A schedule with kinds of the user's stays as it is.
    """
    total = sum(sizes)
    scale = tuple(size * len(sizes) / total if total else 1 for size in sizes)
    plain = simulate(schedule, costs, scale=scale).makespan
    if schedule.graph.forward_only or schedule.kinds:
        return schedule, scale
    # Short ones first and last, so that the pipeline fills and drains quickly, and neighbours are alike.
    rising = sorted(range(len(scale)), key=scale.__getitem__)
    order = range(len(scale)) if keep_order else [*rising[::2], *reversed(rising[1::2])]
    limits = [peak * max(scale) for peak in simulate(schedule, costs).peak_memory]
    split = any(action.kind is I for action in schedule.graph.actions)
    problem = Problem(costs, schedule.placement, [scale[m] for m in order], limits, split=split)
    trial = play(problem, problem.periodic(1), _POLICY)
    return trial.schedule(order) if trial.time * ROUNDING < plain else schedule, scale
