"""The norm of gradients that are spread over ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fpipe.core import dtensors, internals
from fpipe.core.leaves import Shard, data_of
from fpipe.runtime.layout import TreeLayout
from fpipe.worlds.world import World


def own_norm(world: World, leaves: Sequence[Any], layout: TreeLayout) -> Tensor:
    """The norm of the elements that this process counts. Each element of the model is counted by one process."""
    me, counted = world.members[0], []
    for leaf, holders in zip(leaves, layout.holders, strict=True):
        if not isinstance(data := data_of(leaf), Tensor):
            continue
        if dtensors.is_dtensor(data):  # a collective of the tensor-parallel processes
            data = dtensors.whole(torch.linalg.vector_norm(data.detach(), dtype=_norm_dtype(data)))
        first = holders[:1] in ((), (me.rank,)) and not me.tp_rank and (not me.replica or type(leaf) is Shard)
        if first or world.processes == 1:
            counted.append(data)
    return norm_of(counted)


def norm_of(tensors: Sequence[Tensor]) -> Tensor:
    norms: list[Tensor] = []
    with torch.no_grad():
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            alike = [tensor for tensor in tensors if tensor.dtype is dtype]
            norms += internals.norm_each(alike, _norm_dtype(alike[0]))
    norm: Tensor = torch.linalg.vector_norm(torch.stack(norms)) if norms else torch.zeros(())
    return norm


def _norm_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
