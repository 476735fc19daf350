"""Redraw the gallery's pictures: python docs/images/draw.py"""

from pathlib import Path

import fpipe as fp
from fpipe.programs import pictures
from fpipe.programs.lower import lower

RANKS, MICROBATCHES = 4, 8


def timeline(schedule):
    """A rank's share of the model costs 1 for each of F, I and W, and holds 1."""
    return fp.simulate(schedule, fp.Costs.uniform(schedule.stages, *[schedule.ranks / schedule.stages] * 5))


def gallery():
    """The text of each picture, by its file's name."""
    drawn = {name: build(RANKS, MICROBATCHES) for name, build in fp.schedules.BY_NAME.items()}
    drawn["sharded"] = fp.Schedule(lower(fp.schedules.interleaved(2, 4, stages_per_rank=4), sharded=True))
    drawn["recompute"] = fp.passes.recompute(fp.schedules.one_f_one_b(RANKS, RANKS), memory_limit=2)
    drawn["forest"] = fp.schedules.reorder(fp.schedules.zb_h1(RANKS, RANKS), [None, 0, 1, 2, None, 4, 4, 4, 4])
    return {f"{name}.svg": pictures.svg({name: timeline(schedule)}) for name, schedule in drawn.items()}


if __name__ == "__main__":
    for name, text in gallery().items():
        Path(__file__).with_name(name).write_text(text)
