"""A plan as data: it can be printed, saved and used again."""

import json
import os
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, Self

from fpipe.core.stage import Stage
from fpipe.errors import Error
from fpipe.pipeline.pipeline import Pipeline
from fpipe.programs.actions import F, R
from fpipe.programs.schedule import Schedule
from fpipe.programs.simulate import Costs, amounts, simulate
from fpipe.programs.timeline import Memory, Timeline
from fpipe.worlds.world import World

_VERSION = 2


@dataclass(frozen=True)
class Plan:
    """A cut, a placement, an order and what is recomputed, as `fp.plan` has found them.

    Args:
        stages: How many stages the model has.
        cuts: The stages at which the slots after the first begin.
        schedule: The order, with each slot's rank and the Rs.
        costs: Each slot's seconds and bytes.
        seconds: The predicted time of `value_and_grad`.
        remat: The stages that get `remat=True`.
        memory: For each rank, its bytes by kind, with their `peak`. A plan of format 1 has none.
    """

    stages: int
    cuts: tuple[int, ...]
    schedule: Schedule
    costs: Costs
    seconds: float
    remat: tuple[int, ...] = ()
    memory: tuple[Memory, ...] = ()

    def __post_init__(self) -> None:
        bounds = 0, *self.cuts, self.stages
        if not all(type(index) is int for index in bounds) or not all(a < b for a, b in pairwise(bounds)):
            raise Error(f"The cuts {self.cuts} do not divide {self.stages} stages.")
        if not len(bounds) - 1 == self.schedule.stages == self.costs.stages:
            raise Error("The cuts, the schedule and the costs differ in their number of slots.")
        if not all(type(number) is int and 0 <= number < self.stages for number in self.remat):
            raise Error(f"`remat` has {self.remat}, and the stages go from 0 to {self.stages - 1}.")
        if len(self.memory) not in (0, self.schedule.ranks):
            raise Error(f"`memory` has {len(self.memory)} entries for {self.schedule.ranks} ranks.")

    @property
    def timeline(self) -> Timeline:
        """The predicted step, for `fp.pictures`."""
        return simulate(self.schedule, self.costs)

    def pipeline(self, stages: Sequence[Stage], world: World, **options: Any) -> "PlannedPipeline":
        """A pipeline that follows this plan.

        Args:
            stages: Those that the plan was made for.
            world: Any world with the plan's number of ranks.
            **options: `frozen`, `sharded` and `jit`, as for `Pipeline`.
        """
        if len(stages) != self.stages:
            raise Error(f"The plan is for {self.stages} stages, and there are {len(stages)}.")
        stages = [replace(stage, remat=True) if n in self.remat else stage for n, stage in enumerate(stages)]
        pipe = PlannedPipeline(stages, self.schedule, world, cuts=self.cuts, costs=self.costs, **options)
        pipe.plan = self
        return pipe

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON.

        Args:
            path: The file. It is replaced whole, so every rank may call this.
        """
        fields = vars(self) | {"schedule": self.schedule.to_csv().splitlines(), "costs": asdict(self.costs)}
        fields["memory"] = [memory._asdict() for memory in self.memory]
        draft = Path(f"{os.fspath(path)}.{uuid.uuid4().hex}.tmp")
        try:
            draft.write_text(json.dumps({"fpipe_plan": _VERSION, **fields}, indent=1) + "\n")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a plan of format 1 or 2.

        Args:
            path: A file that `save` has written.
        """
        try:
            saved = json.loads(Path(path).read_bytes())
            if saved["fpipe_plan"] not in (1, _VERSION):
                raise Error(f"It has version {saved['fpipe_plan']!r}, and this fpipe reads versions 1 and {_VERSION}.")
            if saved["fpipe_plan"] == 1:
                saved |= {"remat": [], "memory": []}
            memory = tuple(Memory(*amounts("memory", Memory(**kinds))) for kinds in saved["memory"])
            schedule, costs = Schedule.from_csv("\n".join(saved["schedule"])), Costs(**saved["costs"])
            cuts, remat = tuple(saved["cuts"]), tuple(saved["remat"])
            return cls(saved["stages"], cuts, schedule, costs, float(saved["seconds"]), remat, memory)
        except (Error, KeyError, OSError, TypeError, ValueError) as error:
            cause = f"It lacks {error}." if isinstance(error, KeyError) else error
            raise Error(f"Cannot read a plan from {os.fspath(path)!r}: {cause}") from error

    def __str__(self) -> str:
        schedule, timeline = self.schedule, self.timeline
        lines = [
            f"{self.stages} stages on {schedule.ranks} ranks, {schedule.microbatches} microbatches: "
            f"{self.seconds * 1000:,.1f} ms a step, bubble {timeline.bubble:.1%}"
        ]
        slots = list(zip(schedule.placement, pairwise((0, *self.cuts, self.stages)), strict=True))
        for rank, (busy, peak) in enumerate(zip(timeline.busy, timeline.peak_memory, strict=True)):
            own = [range(*span) for home, span in slots if home == rank]
            line = f"  rank {rank}: stages {_spans(own)}; busy {busy * 1000:,.1f} ms; holds {peak / 2**20:,.2f} MiB"
            if remat := [n for n in self.remat if any(n in slot for slot in own)]:
                line += f"; remat in {_spans(_runs(remat))}"
            if (kinds := Counter(action.kind for action in schedule.actions[rank]))[R]:
                line += f"; recomputes {kinds[R]} of {kinds[F]} forwards"
            lines.append(line)
        return "\n".join([*lines, *_table(self.memory)])

    def _repr_svg_(self) -> str | None:
        return self.timeline._repr_svg_()


def _runs(numbers: Sequence[int]) -> list[list[int]]:
    """Rising numbers, in runs without gaps."""
    return [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]


def _spans(runs: Sequence[Sequence[int]]) -> str:
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _table(memory: Sequence[Memory]) -> list[str]:
    """A line for each rank, and a column for each kind that any of them has."""
    kinds = [kind for kind in (*Memory._fields, "peak") if any(getattr(own, kind) for own in memory)]
    rows = [["MiB", *(kind.replace("_", " ") for kind in kinds)]] if memory else []
    rows += [[f"rank {rank}", *(f"{getattr(own, k) / 2**20:,.2f}" for k in kinds)] for rank, own in enumerate(memory)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["".join(cell.rjust(width + 2) for cell, width in zip(row, widths, strict=True)) for row in rows]


class PlannedPipeline(Pipeline):
    """A pipeline that knows its plan."""

    plan: Plan
