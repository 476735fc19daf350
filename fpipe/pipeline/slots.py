"""Fits the user's stages to a schedule's slots."""

from collections.abc import Sequence
from itertools import pairwise

from fpipe.core.cutting import even_bounds
from fpipe.core.stage import Stage
from fpipe.errors import Error
from fpipe.programs.actions import F
from fpipe.programs.schedule import Schedule
from fpipe.worlds.world import World


def fit(stages: Sequence[Stage], schedule: Schedule, world: World, cuts: Sequence[int] | None) -> list[range]:
    """The stages of each slot."""
    for number, stage in enumerate(stages):
        if not isinstance(stage, Stage):
            raise Error(f"Stage {number} is a {type(stage).__name__}. Wrap each function as fp.Stage(fn, params).")
    if not isinstance(schedule, Schedule):
        raise Error(f"Expected a schedule, such as fp.schedules.zbv(world.size, 8), not {schedule!r}.")
    if not isinstance(world, World):
        raise Error(f"Expected a world, as in `with fp.connect() as world:`, not {world!r}.")
    if schedule.ranks != world.size:
        raise Error(f"The schedule is for {schedule.ranks} ranks, and a pipeline in this world has {world.size}.")
    if len(stages) < schedule.stages:
        raise Error(
            f"The schedule has {schedule.stages} slots, and there are only {len(stages)} stages to fill them. Split "
            "the model further, or use fewer ranks or a schedule with fewer stages per rank."
        )
    bounds = even_bounds(len(stages), schedule.stages) if cuts is None else [0, *cuts, len(stages)]
    slots = [range(*span) for span in pairwise(bounds)]
    if len(slots) != schedule.stages or not all(slots):
        raise Error(f"`cuts` must be {schedule.stages - 1} rising numbers from 1 to {len(stages) - 1}, not {cuts}.")
    for slot, numbers in enumerate(slots):
        if any(stages[number].state is not None for number in numbers):
            row = schedule.actions[schedule.placement[slot]]
            order = [action.microbatch for action in row if action.stage == slot and action.kind is F]
            if order != list(range(len(order))):
                raise Error(f"Slot {slot} has state, so its forwards must run in microbatch order, not as {order}.")
    return slots
