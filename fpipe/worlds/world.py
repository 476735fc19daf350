"""What every world offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from fpipe.interpreter.effects import Effects, T
from fpipe.interpreter.grid import Grid, Member


class World(ABC):
    """The ranks that run a pipeline, and its replicas.

    `size` is the number of ranks in one pipeline, and `replicas` the number of pipelines. `rank` and `replica` place
    this process among them. `process` and `processes` are torchrun's RANK and WORLD_SIZE.
    """

    def __init__(self, grid: Grid, members: Sequence[Member], device: torch.device | None) -> None:
        self.grid, self.members = grid, tuple(members)
        self.size, self.replicas = grid.ranks, grid.replicas
        self.process, self.rank, self.replica, _ = members[0]
        self.processes = len(grid.processes) // len(members)
        self.device = device or torch.get_default_device()
        self.target = device  # where parameters are moved to; None leaves them where they are

    @abstractmethod
    def run(self, programs: Sequence[Effects[T]]) -> list[T]:
        """Perform the effects of one program for each of `members`, and return their results."""

    @abstractmethod
    def exchange(self, value: Any, label: object = "an exchange") -> list[Any]:
        """Swap a small picklable object with all processes, and return one from each."""

    @abstractmethod
    def guard(self) -> AbstractContextManager[None]:
        """A block that all processes run. An exception in one of them ends it in all."""

    def __repr__(self) -> str:
        return (
            f"<World of {self.size} ranks and {self.replicas} replicas: {self.grid.name(self.process)}, {self.device}>"
        )
