"""Times the computes of a real step."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from fpipe.pipeline.metering import Meter
from fpipe.programs.actions import Action
from fpipe.programs.charts import Span
from fpipe.programs.forests import Parents
from fpipe.programs.timeline import Timeline
from fpipe.runtime.grid import Member
from fpipe.worlds.world import World


class ActionTimer:
    def __init__(self, device: torch.device, meter: Meter | None) -> None:
        self._device, self._meter = device, meter
        self.restart()

    def restart(self) -> None:
        """Call this just after an exchange, so that the clocks of all ranks start together."""
        self._origin = self._now()
        self._marks: dict[int, list[tuple[Action, Any, Any]]] = defaultdict(list)
        if self._meter:
            self._meter.restart()

    @contextmanager
    def __call__(self, member: Member, action: Action) -> Iterator[None]:
        start = self._now()
        with self._meter(member, action) if self._meter else nullcontext():
            yield
        if not member.replica and not member.tp_rank:
            self._marks[member.rank].append((action, start, self._now()))

    def timeline(self, world: World, parents: Parents) -> Timeline:
        """The first replica's step, in seconds."""
        own = {
            rank: [Span(action, self._seconds(start), self._seconds(end)) for action, start, end in marks]
            for rank, marks in self._marks.items()
        }
        rows = {rank: row for part in world.exchange(own, "record") for rank, row in part.items()}
        return Timeline([rows.get(rank, []) for rank in range(world.size)], parents=parents)

    def _now(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))

    def _seconds(self, mark: Any) -> float:
        if isinstance(mark, float):
            return float(mark - self._origin)
        mark.synchronize()
        return float(self._origin.elapsed_time(mark)) / 1000
