"""Collectives over many tensors, as effects."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from fpipe.interpreter.effects import Collective, Effects, Exchange, Group, Open, Wait
from fpipe.stages.trees import Tree, flatten

K = TypeVar("K", bound=Hashable)

_BUCKET_BYTES = 32 << 20
_INLINE_BYTES = 64 << 10  # a larger tensor is broadcast from its device, not pickled


def buckets(tensors: Mapping[K, Tensor]) -> Iterator[dict[K, Tensor]]:
    """Groups of one dtype and a bounded size, in an order that all ranks agree on."""
    filling: dict[torch.dtype, tuple[dict[K, Tensor], int]] = {}
    for key, tensor in tensors.items():
        bucket, size = filling.get(tensor.dtype, ({}, 0))
        if bucket and size + tensor.nbytes > _BUCKET_BYTES:
            yield bucket
            bucket, size = {}, 0
        bucket[key] = tensor
        filling[tensor.dtype] = bucket, size + tensor.nbytes
    yield from (bucket for bucket, _ in filling.values())


def post(
    op: Literal["all_reduce", "broadcast"], group: Group, tensors: dict[K, Tensor], label: object, root: int = 0
) -> Effects[list[Any]]:
    """Post a collective on buckets of `tensors`, whose entries become the tensors that will hold the result."""
    tickets = []
    for bucket in list(buckets(tensors)):
        parts = [tensor.reshape(-1) for tensor in bucket.values()]
        flat = parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)
        for (key, tensor), part in zip(bucket.items(), flat.split([part.numel() for part in parts]), strict=True):
            tensors[key] = part.view(tensor.shape)
        tickets.append((yield Collective(op, group, flat, label, root=root)))
    return tickets


def complete(tickets: list[Any], label: object) -> Effects[None]:
    while tickets:
        yield Wait(tickets.pop(0), label)


class _Pending(NamedTuple):
    """A large tensor that its holder will broadcast."""

    dtype: torch.dtype
    shape: torch.Size


def share(offer: dict[K, Tree], me: int, device: torch.device, label: object) -> Effects[dict[K, Tree]]:
    """Give every process all that any of them offers. Where several offer one key, the first one's value counts."""
    leaves, structure = flatten(offer)
    brief = [_Pending(x.dtype, x.shape) if isinstance(x, Tensor) and x.nbytes > _INLINE_BYTES else x for x in leaves]
    offers = yield Exchange(structure.unflatten(brief), label)
    everyone = tuple(range(len(offers)))
    shared: dict[K, Tree] = {}
    for process, theirs in enumerate(offers):
        if not (new := {key: value for key, value in theirs.items() if key not in shared}):
            continue
        leaves, structure = flatten(new, lambda node: type(node) is _Pending)
        pending = [at for at, leaf in enumerate(leaves) if type(leaf) is _Pending]
        if process == me:  # its own values, which have not been through the host
            leaves = flatten({key: offer[key] for key in new})[0]
        leaves = [leaf.to(device) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        if pending and len(everyone) > 1:
            yield Open({}, frozenset({everyone}))
            tickets = []
            for at in pending:
                leaf = leaves[at]
                leaves[at] = (
                    leaf.contiguous() if process == me else torch.empty(leaf.shape, dtype=leaf.dtype, device=device)
                )
                tickets.append((yield Collective("broadcast", everyone, leaves[at], label, root=process)))
            yield from complete(tickets, label)
        shared |= structure.unflatten(leaves)
    return shared
