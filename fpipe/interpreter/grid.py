"""Which process is which."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from fpipe.interpreter.effects import Group


class Member(NamedTuple):
    """A process's place. Lanes are the processes that share one stage through tensor parallelism."""

    process: int
    rank: int
    replica: int
    lane: int


@dataclass(frozen=True)
class Grid:
    """`processes` is in row-major order over (rank, replica, lane)."""

    ranks: int
    replicas: int
    lanes: int
    processes: tuple[int, ...]

    def process(self, rank: int, replica: int, lane: int) -> int:
        return self.processes[(rank * self.replicas + replica) * self.lanes + lane]

    def member(self, process: int) -> Member:
        rest, lane = divmod(self.processes.index(process), self.lanes)
        return Member(process, *divmod(rest, self.replicas), lane)

    def group(self, ranks: Iterable[int], replicas: Iterable[int], lanes: Iterable[int]) -> Group:
        return tuple(self.process(*place) for place in product(ranks, replicas, lanes))

    def name(self, process: int) -> str:
        """What messages call a process."""
        if len(self.processes) == self.ranks and self.processes[process] == process:
            return f"rank {process}"
        _, rank, replica, _ = self.member(process)
        return f"rank {rank} of replica {replica} (process {process})"
