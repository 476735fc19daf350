"""Collectives over many tensors, as effects."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fpipe.core.trees import Tree, flatten
from fpipe.runtime.effects import Close, Collective, Effects, Exchange, Group, Open, Wait
from fpipe.runtime.recovery import Recovery

K = TypeVar("K", bound=Hashable)

BUCKET_BYTES = 32 << 20
ALONE_BYTES = 8 << 20  # a larger tensor is not worth copying into a bucket
_INLINE_BYTES = 64 << 10  # a larger tensor is broadcast from its device, not pickled


def buckets(tensors: Mapping[K, Tensor]) -> Iterator[dict[K, Tensor]]:
    """Groups of one dtype and a bounded size, in an order that all ranks agree on."""
    filling: dict[torch.dtype, tuple[dict[K, Tensor], int]] = {}
    for key, tensor in tensors.items():
        if tensor.nbytes >= ALONE_BYTES:
            yield {key: tensor}
            continue
        bucket, size = filling.get(tensor.dtype, ({}, 0))
        if bucket and size + tensor.nbytes > BUCKET_BYTES:
            yield bucket
            bucket, size = {}, 0
        bucket[key] = tensor
        filling[tensor.dtype] = bucket, size + tensor.nbytes
    yield from (bucket for bucket, _ in filling.values())


def all_reduce(group: Group, tensors: dict[K, Tensor], label: object, recovery: Recovery) -> Effects[list[Any]]:
    """Post the sums of `tensors` over a group, in buckets. The entries become the tensors that will hold the sums."""
    tickets = []
    for keys in [list(bucket) for bucket in buckets(tensors)]:
        flat = recovery.allocate(partial(_joined, [tensors[key] for key in keys]))
        for key, part in zip(keys, flat.split([tensors[key].numel() for key in keys]), strict=True):
            tensors[key] = part.view(tensors[key].shape)
        tickets.append((yield Collective("all_reduce", group, flat, label)))
    return tickets


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    parts = [tensor.reshape(-1) for tensor in tensors]
    return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)


def complete(tickets: list[Any], label: object) -> Effects[None]:
    while tickets:
        yield Wait(tickets.pop(0), label)


class _Broadcast(NamedTuple):
    """A large tensor that its holder will broadcast."""

    dtype: torch.dtype
    shape: torch.Size


def share(
    offer: dict[K, Tree], me: int, device: torch.device, label: str, *, keep: bool = True
) -> Effects[dict[K, Tree]]:
    """Give every process all that any of them offers. Where several offer one key, the first one's value counts.

    `keep` says whether a connection that this opens stays open.
    """
    leaves, structure = flatten(offer)
    offers = yield Exchange(structure.unflatten(_brief(leaves)), label)
    shared: dict[K, Tree] = {}
    broadcasts: list[tuple[int, Tensor]] = []
    for process, theirs in enumerate(offers):
        new = {key: value for key, value in theirs.items() if key not in shared}
        leaves, structure = flatten(new, lambda node: type(node) is _Broadcast)
        pending = [index for index, leaf in enumerate(leaves) if type(leaf) is _Broadcast]
        if process == me:  # its own values, which have not been through the host
            leaves = flatten({key: offer[key] for key in new})[0]
        leaves = [_on(device, leaf) for leaf in leaves]
        for index in pending:
            leaves[index] = leaves[index].resolve_conj().resolve_neg()
            broadcasts.append((process, leaves[index]))
        shared |= structure.unflatten(leaves)
    everyone = tuple(range(len(offers)))
    if broadcasts and len(everyone) > 1:
        yield Open({}, frozenset({everyone}), keep)
        tickets = []
        for root, tensor in broadcasts:
            tickets.append((yield Collective("broadcast", everyone, tensor, label, root=root)))
        yield from complete(tickets, label)
        yield Close()
    return shared


def _brief(leaves: Sequence[Any]) -> list[Any]:
    """The leaves as an exchange carries them: small tensors on the host, after one wait for all of them."""
    brief, devices = list(leaves), set()
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and leaf.nbytes > _INLINE_BYTES:
            brief[index] = _Broadcast(leaf.dtype, leaf.shape)
        elif isinstance(leaf, Tensor) and leaf.is_cuda:
            brief[index] = leaf.to("cpu", non_blocking=True)
            devices.add(leaf.device)
    for device in devices:
        torch.cuda.current_stream(device).synchronize()
    return brief


def _on(device: torch.device, leaf: Any) -> Any:
    """Contiguous, also on the process that offers it. Kernels round by the strides, and dropout's mask follows them."""
    if type(leaf) is _Broadcast:
        return torch.empty(leaf.shape, dtype=leaf.dtype, device=device)
    return leaf.to(device, non_blocking=device.type == "cuda").contiguous() if isinstance(leaf, Tensor) else leaf
