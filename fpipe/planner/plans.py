"""A plan as data: it can be printed, saved and used again."""

import json
import os
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

from fpipe.core.stage import Stage
from fpipe.errors import Error
from fpipe.pipeline.pipeline import Pipeline
from fpipe.programs.schedule import Schedule
from fpipe.programs.simulate import Costs, simulate
from fpipe.worlds.world import World

_VERSION = 1


@dataclass(frozen=True)
class Plan:
    """A cut of `stages` stages, and an order. `costs` are in seconds and bytes, and `seconds` is the predicted step."""

    stages: int
    cuts: tuple[int, ...]
    schedule: Schedule
    costs: Costs
    seconds: float

    def __post_init__(self) -> None:
        bounds = 0, *self.cuts, self.stages
        if not all(type(index) is int for index in bounds) or not all(a < b for a, b in pairwise(bounds)):
            raise Error(f"The cuts {self.cuts} do not divide {self.stages} stages.")
        if not len(bounds) - 1 == self.schedule.stages == self.costs.stages:
            raise Error("The cuts, the schedule and the costs differ in their number of slots.")

    def pipeline(self, stages: Sequence[Stage], world: World, **options: Any) -> "PlannedPipeline":
        """A pipeline that follows this plan. `options` are `Pipeline`'s."""
        if len(stages) != self.stages:
            raise Error(f"The plan is for {self.stages} stages, and there are {len(stages)}.")
        pipe = PlannedPipeline(stages, self.schedule, world, cuts=self.cuts, costs=self.costs, **options)
        pipe.plan = self
        return pipe

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON. The file is replaced whole, so every rank may call this."""
        fields = vars(self) | {"schedule": self.schedule.to_csv().splitlines(), "costs": asdict(self.costs)}
        draft = Path(f"{os.fspath(path)}.{uuid.uuid4().hex}.tmp")
        try:
            draft.write_text(json.dumps({"fpipe_plan": _VERSION, **fields}, indent=1) + "\n")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            saved = json.loads(Path(path).read_bytes())
            if saved["fpipe_plan"] != _VERSION:
                raise Error(f"It has version {saved['fpipe_plan']!r}, and this fpipe reads version {_VERSION}.")
            schedule, costs = Schedule.from_csv("\n".join(saved["schedule"])), Costs(**saved["costs"])
            return cls(saved["stages"], tuple(saved["cuts"]), schedule, costs, float(saved["seconds"]))
        except (Error, KeyError, OSError, TypeError, ValueError) as error:
            cause = f"It lacks {error}." if isinstance(error, KeyError) else error
            raise Error(f"Cannot read a plan from {os.fspath(path)!r}: {cause}") from error

    def __str__(self) -> str:
        schedule, timeline = self.schedule, simulate(self.schedule, self.costs)
        lines = [
            f"{self.stages} stages on {schedule.ranks} ranks, {schedule.microbatches} microbatches: "
            f"{self.seconds * 1000:,.1f} ms a step, bubble {timeline.bubble:.1%}"
        ]
        slots = list(zip(schedule.placement, pairwise((0, *self.cuts, self.stages)), strict=True))
        for rank, (busy, peak) in enumerate(zip(timeline.busy, timeline.peak_memory, strict=True)):
            own = ", ".join(f"{a}-{b - 1}" if b - a > 1 else str(a) for home, (a, b) in slots if home == rank)
            lines.append(f"  rank {rank}: stages {own}; busy {busy * 1000:,.1f} ms; holds {peak / 2**20:,.2f} MiB")
        return "\n".join(lines)


class PlannedPipeline(Pipeline):
    """A pipeline that knows its plan."""

    plan: Plan
