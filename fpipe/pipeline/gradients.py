"""The gradients of what several processes hold outside the parameters, such as the batch."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from fpipe.core.microbatches import Microbatches
from fpipe.core.trees import Tree, flatten
from fpipe.errors import Error
from fpipe.runtime.collectives import all_reduce, complete
from fpipe.runtime.effects import Close, Effects, Group, Open
from fpipe.runtime.recovery import Recovery
from fpipe.vjp.batches import BatchSums
from fpipe.worlds.world import World


def zeros_for(batch: Tree, places: Collection[int], device: torch.device) -> tuple[Tree, list[tuple[Tensor, Tensor]]]:
    """The batch with zeros for its leaves at `places`; and each of those leaves, with its zeros."""
    leaves, structure = flatten(batch)
    pairs: dict[int, tuple[Tensor, Tensor]] = {}  # by id, since many microbatches may hold one tensor
    for place in sorted(places):
        if (leaf := leaves[place]).layout is not torch.strided or hasattr(leaf, "placements"):
            path = structure.paths()[place]
            raise Error(f"The batch at {path!r} requires grad, and is not a plain dense tensor. Convert or detach it.")
        if id(leaf) not in pairs:
            pairs[id(leaf)] = leaf, torch.zeros(leaf.shape, dtype=leaf.dtype, device=device)
        leaves[place] = pairs[id(leaf)][1]
    return structure.unflatten(leaves), list(pairs.values())


def views_of(zeros: Sequence[Tensor], batch: Microbatches) -> BatchSums:
    """Where the parts of `zeros` have gone in a batch that held them and has been cut."""
    storages = {tensor.untyped_storage() for tensor in zeros}

    def is_part(leaf: Any) -> bool:
        return type(leaf) is Tensor and leaf.layout is torch.strided and leaf.untyped_storage() in storages

    return [{place: leaf for place, leaf in enumerate(flatten(part)[0]) if is_part(leaf)} for part in batch.parts]


def summed(world: World, group: Group, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The sums over a group of processes, which may overwrite `tensors`. All processes make this call."""
    if world.processes == 1 or len(group) == 1:
        return list(tensors)
    return world.run([_summed(group, dict(enumerate(tensors)))])[0]


def _summed(group: Group, tensors: dict[int, Tensor]) -> Effects[list[Tensor]]:
    label = "the sum of gradients"
    yield Open({}, frozenset({group}))
    yield from complete((yield from all_reduce(group, tensors, label, Recovery(lambda: False, {}))), label)
    yield Close()
    return list(tensors.values())
