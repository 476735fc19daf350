"""Runs an algorithm that needs whole leaves, such as Muon, on shards. The replicas gather one leaf at a time."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from fpipe.core.leaves import Extent
from fpipe.errors import Error
from fpipe.optim.algorithm import LeafGroup
from fpipe.runtime.effects import Close, Collective, Compute, Effects, Group, Open, Wait
from fpipe.runtime.weights import share_of
from fpipe.worlds.world import World


class ShardedLeaf(NamedTuple):
    """One leaf of a batch, with the extents of its shard and of its slots' shards."""

    path: str
    batch: LeafGroup
    position: int
    extent: Extent
    slot_extents: Mapping[str, Extent]


def update_whole(world: World, leaves: Sequence[ShardedLeaf]) -> None:
    """Do what `Algorithm.step` does. All processes call this together, also those that have no such leaf."""
    (me,), paths = world.members, [leaf.path for leaf in leaves]
    replicas = world.grid.group([me.rank], range(world.replicas), [me.tp_rank])
    with world.guard():
        said = world.exchange(paths, "the optimizer's update")
        if odd := [process for process in replicas if said[process] != paths]:
            raise Error(f"Processes {me.process} and {odd[0]} are replicas, and have gradients for different leaves.")
        if any(said):
            world.run([_update(replicas, leaves)])


def _update(replicas: Group, leaves: Sequence[ShardedLeaf]) -> Effects[None]:
    yield Open({}, frozenset([replicas] if leaves else []))
    for leaf in leaves:
        yield from _update_leaf(replicas, leaf)
    yield Close()


def _update_leaf(replicas: Group, leaf: ShardedLeaf) -> Effects[None]:
    batch, index, label = leaf.batch, leaf.position, f"the update of {leaf.path!r}"

    def gathered(part: Tensor, extent: Extent) -> Effects[Tensor]:
        padded = F.pad(part, (0, share_of(extent.shape, len(replicas)) - len(part)))
        rows = part.new_empty(len(replicas), len(padded))
        yield Wait((yield Collective("all_gather", replicas, rows, label, padded)), label)
        return rows.view(-1)[: math.prod(extent.shape)].view(extent.shape)

    value = yield from gathered(batch.params[index], leaf.extent)
    grad = yield from gathered(batch.grads[index], leaf.extent)
    slots = {name: [values[index]] for name, values in batch.slots.items()}
    for name, extent in leaf.slot_extents.items() if batch.updates else ():
        slots[name] = [(yield from gathered(slots[name][0], extent))]
    yield Compute(label)
    batch.setting.algorithm.step(batch._replace(params=[value], grads=[grad], slots=slots))
    batch.params[index].copy_(_part(value, leaf.extent))
    for name, (new,) in slots.items():
        if name in leaf.slot_extents:
            part = _part(new, leaf.slot_extents[name])
            new = batch.slots[name][index].copy_(part) if batch.updates else part.clone()
        batch.slots[name][index] = new


def _part(whole: Tensor, extent: Extent) -> Tensor:
    return whole.reshape(-1)[extent.start : extent.stop]
