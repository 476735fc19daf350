"""The norm of gradients that are spread over ranks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fpipe.core import dtensors, internals
from fpipe.core.leaves import Shard, data_of, differentiable
from fpipe.errors import Error
from fpipe.pipeline.agreement import agree, describe_tree
from fpipe.worlds.world import World

_TOLERANCE = 1e-3  # of the whole norm, for copies of a gradient that kernels have rounded differently


class _Said(NamedTuple):
    """The norms of what one process holds."""

    parts: NDArray[np.int64]  # a leaf's place times the number of replicas, plus the replica if it is a shard
    norms: NDArray[np.floating[Any]]


def global_norm(world: World, leaves: Sequence[Any], paths: Sequence[str]) -> Tensor:
    """A leaf or shard that several processes hold counts once."""
    held = {
        place * world.replicas + (world.replica if type(leaf) is Shard else 0): _plain(data_of(leaf))
        for place, leaf in enumerate(leaves)
        if differentiable(data_of(leaf))
    }
    if world.processes == 1:
        return norm_of(list(held.values())).to(world.target)
    parts = sorted(held, key=lambda part: str(held[part].dtype))
    own = _Said(np.array(parts, np.int64), _norms([held[part] for part in parts]).cpu().numpy())
    said = agree(world, "global_norm", {"tree": describe_tree(paths)}, own, paths)
    found = _Said(*map(np.concatenate, zip(*said, strict=True)))
    largest = np.zeros(len(leaves) * world.replicas)
    with np.errstate(all="ignore"):
        np.maximum.at(largest, found.parts, found.norms)
        norm = np.sqrt(np.square(largest).sum())
        odd = found.parts[largest[found.parts] - found.norms > _TOLERANCE * norm]
    if len(odd):
        raise Error(
            f"Several processes have the leaf {paths[odd[0] // world.replicas]!r}, with different values, so the tree "
            "has no one norm. Pass a tree like the parameters, not a list of this rank's leaves, and pass the weights "
            "before a pipeline through pipe.replicated."
        )
    return torch.from_numpy(np.array(norm, found.norms.dtype)).to(world.device)


def norm_of(tensors: Sequence[Tensor]) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(_norms(tensors))
    return norm


def _norms(tensors: Sequence[Tensor]) -> Tensor:
    """That of each tensor, grouped by dtype."""
    norms: list[Tensor] = []
    with torch.no_grad():
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            alike = [tensor for tensor in tensors if tensor.dtype is dtype]
            norms += internals.norm_each(alike, _norm_dtype(alike[0]))
    return torch.stack(norms) if norms else torch.zeros(0, dtype=torch.float32)


def _plain(tensor: Tensor) -> Tensor:
    """A plain tensor with the same norm. For a DTensor, that takes a collective of the tensor-parallel processes."""
    if tensor.is_sparse:
        return tensor.detach().coalesce().values()
    if not dtensors.is_dtensor(tensor):
        return tensor
    norm: Tensor = dtensors.whole(torch.linalg.vector_norm(tensor.detach(), dtype=_norm_dtype(tensor)))
    return norm


def _norm_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
