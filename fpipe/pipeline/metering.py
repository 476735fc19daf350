"""Measures the memory of a real step, by rank and by kind."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import UntypedStorage

from fpipe.core.allocations import Allocations
from fpipe.core.leaves import Shard, has_data, local_of
from fpipe.programs.actions import Action, B, I, W
from fpipe.programs.timeline import Memory
from fpipe.runtime.grid import Member
from fpipe.runtime.layout import TreeLayout
from fpipe.worlds.world import World


@dataclass(eq=False)
class _Allocation:
    """One allocation. Its rank's computes are numbered from 1."""

    process: int
    made_by: Action | None  # None between computes
    first: int  # the first compute that it was there for
    last: int = 0  # the last one that it outlived


@dataclass
class _MeteredRank:
    computes: int = 0
    last_of_slot: dict[int, int] = field(default_factory=dict)
    peak: int = 0
    held: dict[_Allocation, int] = field(default_factory=dict)  # beside the compute with that peak

    def kind(self, block: _Allocation, sharded: bool) -> str:
        if block.made_by is None:
            if block.last < self.computes:
                return "in_flight"
            return "gradients" if block.first > 1 else "gathered" if sharded else "other"
        stage, kind, _ = block.made_by
        return "gradients" if kind in (B, I, W) and block.last >= self.last_of_slot[stage] else "activations"


class Meter:
    """Is told of each compute of a step that runs within `allocations`."""

    def __init__(self, world: World) -> None:
        self.allocations, self._world = Allocations(), world
        self._blocks: weakref.WeakKeyDictionary[UntypedStorage, _Allocation] = weakref.WeakKeyDictionary()
        self.restart()

    def restart(self) -> None:
        self._ranks: dict[Member, _MeteredRank] = defaultdict(_MeteredRank)

    @contextmanager
    def __call__(self, member: Member, action: Action) -> Iterator[None]:
        rank = self._ranks[member]
        rank.computes = rank.last_of_slot[action.stage] = rank.computes + 1
        before = self._held(member, None)
        start = self.allocations.reading()[0]
        yield
        after = self._held(member, action)
        for block in after:
            block.last = rank.computes
        if (peak := sum(before.values()) + self.allocations.reading()[1] - start) > rank.peak:
            rank.peak, rank.held = peak, max(before, after, key=lambda held: sum(held.values()))

    def _held(self, member: Member, action: Action | None) -> dict[_Allocation, int]:
        """What is new is the action's. Between computes, ranks that share a process cannot be told apart."""
        process = member.process if action or len(self._world.members) == 1 else -1
        sizes = {}
        for storage in self.allocations.storages():
            block = self._blocks.setdefault(storage, _Allocation(process, action, self._ranks[member].computes))
            if block.process == member.process:
                sizes[block] = storage.nbytes()
        return sizes

    def usage(self, leaves: Sequence[Any], layout: TreeLayout) -> tuple[Memory, ...]:
        """For each rank, the bytes of its fullest process."""
        own, sharded = [], any(isinstance(leaf, Shard) for leaf in leaves)
        for member, rank in self._ranks.items():
            held = (x for x, ranks in zip(leaves, layout.holders, strict=True) if member.rank in ranks and has_data(x))
            kinds = Counter(parameters=sum(local_of(leaf).nbytes for leaf in held))
            for block, size in rank.held.items():
                kinds[rank.kind(block, sharded)] += size
            own.append((member.rank, Memory(**kinds, temporaries=rank.peak - sum(rank.held.values()))))
        found = sorted((x for part in self._world.exchange(own) for x in part), key=lambda x: x[1].peak)
        return tuple(memory for _, memory in sorted(dict(found).items()))
