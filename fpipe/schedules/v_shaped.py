"""Schedules in which rank `r` runs stage `r` on the way down and stage `2 * ranks - 1 - r` on the way up."""

from fpipe.programs.actions import F, I, W
from fpipe.programs.schedule import Schedule
from fpipe.schedules.phases import Step, check_counts, numbered


def zbv(ranks: int, microbatches: int) -> Schedule:
    """No gap on any rank when F, I and W take equally long, in 1F1B's memory (arXiv 2401.10241)."""
    check_counts(ranks, microbatches, 2)
    enough = max(microbatches, 2 * ranks - 1)

    def row(rank: int) -> list[Step]:
        f0, i0, w0, f1, i1, w1 = ((stage, kind) for stage in (rank, 2 * ranks - 1 - rank) for kind in (F, I, W))
        below = ranks - rank
        warmup = [f0] * (2 * below - 1) + [f1, f0] * rank + [f1, i1, w1] * below
        steady = [f0, i0, w0, f1, i1, w1] * (enough - ranks)
        cooldown = [i0, i1] * rank + [i0, w0] * below + [w1] * rank + [w0] * rank
        return warmup + steady + cooldown

    return Schedule(numbered(row(rank), microbatches) for rank in range(ranks))
