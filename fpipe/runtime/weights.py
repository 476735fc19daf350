"""A rank's parameters during one step, and the reduction of their gradients over replicas."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fpipe.core import dtensors, strides
from fpipe.core.leaves import Extent, Shard
from fpipe.core.packets import Packet
from fpipe.programs.actions import Action
from fpipe.runtime.collectives import all_reduce, buckets, complete
from fpipe.runtime.effects import Collective, Effects, Group, Wait
from fpipe.runtime.recovery import Recovery
from fpipe.vjp.sums import GradAccumulator

Uses = Mapping[int, Sequence[int]]  # for each of the rank's slots, the places of the leaves that it reads


def share_of(shape: Sequence[int], replicas: int) -> int:
    """How many elements of a sharded leaf each replica stores; the last ones may have fewer."""
    return -(-math.prod(shape) // replicas)


def shard_of(whole: Tensor, replica: int, replicas: int) -> Shard:
    size = share_of(whole.shape, replicas)
    start, stop = (min(whole.numel(), size * index) for index in (replica, replica + 1))
    return Shard({Extent(tuple(whole.shape), start, stop): whole.reshape(-1)[start:stop]})


class Resident:
    """Parameters that every replica stores whole. Slots that read one leaf add to one sum."""

    def __init__(
        self, given: Sequence[Any], trained: frozenset[int], uses: Uses, replicas: Group, recovery: Recovery
    ) -> None:
        self.sums = GradAccumulator()
        self._recovery = recovery
        self._given, self._trained, self._uses, self._replicas = given, trained, uses, replicas
        self._grads: dict[int, Tensor] = {}  # each this process's part only
        self._tickets: list[Any] = []
        self._readers = Counter(index for places in uses.values() for index in places)
        self.leaves = self._private_leaves()

    def _private_leaves(self) -> Mapping[int, Mapping[int, Any]]:
        leaves = {index: self._private(index, self._given[index]) for index in self._readers}
        return dict.fromkeys(self._uses, leaves)

    def _private(self, index: int, leaf: Any) -> Any:
        return leaf.detach().requires_grad_(index in self._trained) if isinstance(leaf, Tensor) else leaf

    def trained_leaves(self, slot: int) -> dict[int, Tensor]:
        return {index: self.leaves[slot][index] for index in self._uses[slot] if index in self._trained}

    def outliving(self, slot: int, y: Packet) -> Packet:
        """The slot's output, safe from what happens to the parameters later in the step."""
        return y

    def reduce(self, action: Action) -> Effects[None]:
        """Take the sums that the slot has finished, and post their reduction."""
        self._readers.subtract(self._uses[action.stage])
        leaves = self.leaves[action.stage]
        done = [index for index in self._uses[action.stage] if index in self._trained and not self._readers[index]]
        grads = {index: self._finished(leaves[index]) for index in done}
        if len(self._replicas) > 1:
            self._tickets += yield from all_reduce(self._replicas, grads, action, self._recovery)
        self._grads |= grads

    def _finished(self, leaf: Tensor) -> Tensor:
        return dtensors.local(self._recovery.allocate(partial(self.sums.pop, leaf)))

    def finish(self) -> Effects[dict[int, Tensor]]:
        """Wait for the reductions, and return the gradients."""
        yield from complete(self._tickets, "the reduction of gradients over replicas")
        return self._grads


class Sharded(Resident):
    """Parameters of which each replica stores a share.

    A slot's whole leaves keep their identity all step, since autograd has saved them, while their storage is freed and
    filled again.
    """

    def __init__(
        self, given: Sequence[Any], trained: frozenset[int], uses: Uses, replicas: Group, recovery: Recovery
    ) -> None:
        super().__init__(given, trained, uses, replicas, recovery)
        self._gathering: dict[int, list[tuple[Any, Tensor, dict[int, int]]]] = {}
        self._parts: list[tuple[int, Tensor]] = []

    def _private_leaves(self) -> Mapping[int, Mapping[int, Any]]:
        def unfilled(leaf: Any) -> Any:
            if isinstance(leaf, Shard):
                leaf = leaf.data.new_empty(leaf.extent.shape)
                leaf.untyped_storage().resize_(0)
            return leaf

        return {
            slot: {index: self._private(index, unfilled(self._given[index])) for index in indices}
            for slot, indices in self._uses.items()
        }

    def _shards(self, slot: int) -> dict[int, Tensor]:
        return {index: self._given[index] for index in self._uses[slot] if isinstance(self._given[index], Shard)}

    def _buckets(self, slot: int, places: Sequence[int]) -> list[dict[int, int]]:
        """For each bucket, the size of each leaf's share."""
        wholes = {index: self.leaves[slot][index] for index in places}
        return [
            {index: share_of(x.shape, len(self._replicas)) for index, x in part.items()} for part in buckets(wholes)
        ]

    def unshard(self, action: Action) -> Effects[None]:
        gathers = self._gathering[action.stage] = []
        for sizes in self._buckets(action.stage, list(self._shards(action.stage))):
            source, rows = self._recovery.allocate(partial(self._gather_buffers, action.stage, sizes))
            gathers.append(((yield Collective("all_gather", self._replicas, rows, action, source)), rows, sizes))

    def _gather_buffers(self, slot: int, sizes: Mapping[int, int]) -> tuple[Tensor, Tensor]:
        """This replica's part of a bucket, and a row for each replica's. A lone leaf is gathered where it belongs."""
        shares = [_padded(self._given[index].data.detach(), size) for index, size in sizes.items()]
        if len(sizes) == 1:
            ((index, size),) = sizes.items()
            return shares[0].contiguous(), self._rows_of(slot, index, size)
        source = torch.cat(shares)
        return source, source.new_empty(len(self._replicas), len(source))

    def _rows_of(self, slot: int, index: int, size: int) -> Tensor:
        """Give a leaf its memory back, and return that as a row for each replica's share."""
        leaf, count = self.leaves[slot][index], len(self._replicas)
        leaf.untyped_storage().resize_(count * size * leaf.itemsize)
        rows: Tensor = leaf.new_empty(0).set_(leaf.untyped_storage(), 0, (count, size), (size, 1))
        return rows

    def ready(self, action: Action) -> Effects[None]:
        """Wait for the slot's gather, and fill its leaves."""
        gathers = self._gathering.pop(action.stage)
        while gathers:
            ticket, rows, sizes = gathers.pop(0)
            yield Wait(ticket, action)
            if len(sizes) > 1 and not self._recovery.failed:
                for (index, size), part in zip(sizes.items(), rows.split(list(sizes.values()), 1), strict=True):
                    self._recovery.allocate(partial(self._rows_of, action.stage, index, size)).copy_(part)

    def reshard(self, action: Action) -> None:
        for index in self._shards(action.stage):
            self.leaves[action.stage][index].untyped_storage().resize_(0)

    def outliving(self, slot: int, y: Packet) -> Packet:
        """The slot's output, with a copy of whatever is a view of a parameter that will be freed."""
        freed = {self.leaves[slot][index].data_ptr() for index in self._shards(slot)}
        copies = [strides.copy(t) if t.untyped_storage().data_ptr() in freed else t for t in y.tensors]
        return y._replace(tensors=tuple(copies))

    def reduce(self, action: Action) -> Effects[None]:
        # One slot's whole gradients at a time are in flight.
        yield from complete(self._tickets, action)
        slot = action.stage
        for sizes in self._buckets(slot, list(self.trained_leaves(slot))):
            grads = [self._finished(self.leaves[slot][index]) for index in sizes]
            source, share = self._recovery.allocate(partial(self._scatter_buffers, grads, sizes))
            del grads
            self._parts += zip(sizes, share.split(list(sizes.values())), strict=True)
            self._tickets.append((yield Collective("reduce_scatter", self._replicas, share, action, source)))

    def _scatter_buffers(self, grads: Sequence[Tensor], sizes: Mapping[int, int]) -> tuple[Tensor, Tensor]:
        """A bucket's gradients as a row for each replica, and room for the sum of this replica's row."""
        count = len(self._replicas)
        rows = [_padded(g.view(-1), count * n).view(count, n) for g, n in zip(grads, sizes.values(), strict=True)]
        source = rows[0] if len(rows) == 1 else torch.cat(rows, 1)
        return source, source.new_empty(source.shape[1])

    def finish(self) -> Effects[dict[int, Tensor]]:
        grads = yield from super().finish()
        for index, padded in self._parts:
            part = padded[: len(self._given[index].data)]
            grads[index] = grads[index].add_(part) if index in grads else part
        return grads


def _padded(flat: Tensor, size: int) -> Tensor:
    return flat if len(flat) == size else torch.cat([flat, flat.new_zeros(size - len(flat))])
