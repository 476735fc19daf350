"""Checks that the ranks of a replica were given the same batch.

A large batch on the host of a GPU is only sampled before the step. After the step, the tensors that several ranks have
read are compared whole. So images that only the first rank reads hold up nobody.
"""

import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fpipe.core import dtensors
from fpipe.core.microbatches import flat_batch
from fpipe.core.packets import PLAIN
from fpipe.core.pending import has_arrived
from fpipe.core.trees import Tree, flatten
from fpipe.errors import Error
from fpipe.pipeline.agreement import SAME_BATCH, digest
from fpipe.worlds.world import World

_BLOCK = 1024  # bytes
_COSTLY_BYTES = 4 << 20


def is_costly(batch: Tree, device: torch.device) -> bool:
    """Whether a checksum of the whole batch would keep the device waiting."""
    if device.type == "cpu":
        return False
    return sum(leaf.nbytes for leaf in flat_batch(batch)[0] if _is_on_host(leaf)) >= _COSTLY_BYTES


def check_what_was_read(world: World, microbatches: Sequence[Tree]) -> None:
    """Raise on every rank if two processes of a replica have read different values from their hosts."""
    leaves, structure = flatten(microbatches)
    read = [(world.replica, index) for index, leaf in enumerate(leaves) if has_arrived(leaf)]
    readers = Counter(place for theirs in world.exchange(read, "the check of the batch") for place in theirs)
    if max(readers.values(), default=0) < 2:
        return
    own = {place: describe_batch(leaves[place[1]].host) for place in read if readers[place] > 1}
    first: dict[tuple[int, int], tuple[int, str]] = {}
    for process, theirs in enumerate(world.exchange(own, "the check of the batch")):
        for (replica, index), checksum in theirs.items():
            other, expected = first.setdefault((replica, index), (process, checksum))
            if checksum != expected:
                where = f" at {structure.paths()[index]!r} of the microbatches" if replica == world.replica else ""
                names = f"{world.grid.name(other)} and {world.grid.name(process)}"
                raise Error(f"The ranks disagree on the batch: {names} have different values{where}.{SAME_BATCH}")


def describe_batch(batch: Tree, *, sampled: bool = False) -> str:
    """A checksum of every value in the batch, or, if `sampled`, of some in each host tensor."""
    leaves, _ = flat_batch(batch)
    arrays = [leaf for leaf in leaves if isinstance(leaf, Tensor | np.ndarray)]
    folded = [_folded(_sample(leaf) if sampled and _is_on_host(leaf) else leaf) for leaf in arrays]
    # Tensors on a device cost one transfer between them.
    remote = [part for part in folded if not part.is_cpu]
    fetched = iter(torch.cat(remote).cpu().split([len(part) for part in remote]) if remote else ())
    checksum = 0
    for part in folded:
        checksum = zlib.crc32((part if part.is_cpu else next(fetched)).numpy().data, checksum)
    shapes = [tuple(leaf.shape) for leaf in arrays]
    plain = [leaf for leaf in leaves if isinstance(leaf, (*PLAIN, list, tuple)) and not isinstance(leaf, torch.device)]
    return f"shapes {str(shapes[:3])[1:-1]}{', ...' * (len(shapes) > 3)}, {digest((checksum, shapes, plain))}"


def _folded(leaf: Any) -> Tensor:
    """A leaf's bytes or, if it has many, the sums along both sides of a matrix of them, which reordering changes."""
    if isinstance(leaf, np.ndarray):
        return torch.tensor([0 if leaf.dtype == object else zlib.crc32(leaf.tobytes())], device="cpu").view(torch.uint8)
    if dtensors.is_dtensor(leaf) or leaf.layout is not torch.strided or not leaf.numel():
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    flat = leaf.detach().resolve_conj().resolve_neg().reshape(-1)
    data: Tensor = (flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)).view(
        torch.uint8
    )
    if len(data) < 64 * _BLOCK:
        return data
    whole = len(data) // _BLOCK * _BLOCK
    blocks = (data.clone() if data.storage_offset() % 8 else data)[:whole].view(torch.int64).view(-1, _BLOCK // 8)
    return torch.cat([blocks.sum(0).view(torch.uint8), blocks.sum(1).view(torch.uint8), data[whole:]])


def _is_on_host(leaf: Any) -> bool:
    return type(leaf) is Tensor and leaf.is_cpu and leaf.layout is torch.strided


def _sample(leaf: Any) -> Any:
    """A few values of each of up to a thousand examples."""
    return leaf[tuple(slice(None, None, size // (3 if dim else 1000) + 1) for dim, size in enumerate(leaf.shape))]
