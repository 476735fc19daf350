"""Which process is which."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from fpipe.runtime.effects import Group


class Member(NamedTuple):
    """A process's place. Those that share one stage through tensor parallelism differ in `tp_rank`."""

    process: int
    rank: int
    replica: int
    tp_rank: int


@dataclass(frozen=True)
class Grid:
    """`processes` is in row-major order over (rank, replica, tp_rank)."""

    ranks: int
    replicas: int
    tp_size: int
    processes: tuple[int, ...]

    def process(self, rank: int, replica: int, tp_rank: int) -> int:
        return self.processes[(rank * self.replicas + replica) * self.tp_size + tp_rank]

    def member(self, process: int) -> Member:
        rest, tp_rank = divmod(self.processes.index(process), self.tp_size)
        return Member(process, *divmod(rest, self.replicas), tp_rank)

    def group(self, ranks: Iterable[int], replicas: Iterable[int], tp_ranks: Iterable[int]) -> Group:
        return tuple(self.process(*place) for place in product(ranks, replicas, tp_ranks))

    def name(self, process: int) -> str:
        """What messages call a process."""
        if len(self.processes) == self.ranks and self.processes[process] == process:
            return f"rank {process}"
        _, rank, replica, _ = self.member(process)
        return f"rank {rank} of replica {replica} (process {process})"
