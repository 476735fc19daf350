"""What the schedules share: a rank's row is written as steps without microbatches, and numbered here."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import count

from fpipe.programs.actions import Action, B, Cell, I, Kind, Overlap, ScheduleError, W, check_size

Unnumbered = tuple[int, Kind]


def check_counts(ranks: int, microbatches: int, stages_per_rank: int = 1) -> None:
    for name, value in {"ranks": ranks, "microbatches": microbatches, "stages_per_rank": stages_per_rank}.items():
        if not hasattr(value, "__index__") or value < 1:
            raise ScheduleError(f"{name} must be a whole number from 1 up, not {value!r}.")
    check_size(ranks * stages_per_rank, microbatches)


def numbered(steps: Iterable[Unnumbered | list[Unnumbered]], microbatches: int) -> list[Cell]:
    """Give each step its stage's next microbatch, and drop those past the last. A list of two steps is a pair."""
    counters: dict[Unnumbered, count[int]] = defaultdict(count)
    row: list[Cell] = []
    for step in steps:
        actions = []
        for stage, kind in step if isinstance(step, list) else (step,):
            if kind is B:
                next(counters[stage, W])
            if (microbatch := next(counters[stage, I if kind is B else kind])) < microbatches:
                actions.append(Action(stage, kind, microbatch))
        row += [Overlap(*actions)] if len(actions) == 2 else actions
    return row
