"""From a whole tree to the parts that the ranks hold, and back."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpipe.core import dtensors
from fpipe.core.leaves import Elsewhere, Extent, Shard, copied, data_of, inner_tensors, local_of, with_data
from fpipe.core.packets import Packet
from fpipe.errors import Error
from fpipe.runtime.collectives import share
from fpipe.runtime.effects import Close, Collective, Effects, Exchange, Group, Open, Recv, Send, Wait
from fpipe.runtime.weights import shard_of
from fpipe.worlds.world import World

LeafPart = tuple[int, Extent | None]  # a leaf's place, and which part of it; None for all


def keep_own(world: World, leaves: Sequence[Any], holders: Sequence[tuple[int, ...]], sharded: bool) -> list[Any]:
    """This process's part of whole leaves, in new memory. Every copy of a leaf gets the values of its first holder."""
    if world.processes == 1:
        return [_copied(leaf, world.target) for leaf in leaves]
    return world.run([_keep_own(world, leaves, holders, sharded)])[0]


def _keep_own(
    world: World, leaves: Sequence[Any], holders: Sequence[tuple[int, ...]], sharded: bool
) -> Effects[list[Any]]:
    (me,), grid = world.members, world.grid
    own, copies = list(leaves), []
    for index, (leaf, ranks) in enumerate(zip(leaves, holders, strict=True)):
        if ranks and me.rank not in ranks and leaf is not None:
            own[index] = Elsewhere()
        elif not ranks or not isinstance(leaf, Tensor):
            own[index] = _copied(leaf, world.device)
        elif sharded and inner_tensors(leaf):
            raise Error(f"sharded=True cannot cut a {type(leaf).__name__}, such as a quantised weight. Leave it off.")
        elif sharded and dtensors.is_dtensor(leaf):
            raise Error("sharded=True takes plain tensors, not DTensors. Use one of the two ways to spread a leaf.")
        else:
            part = shard_of(leaf.detach(), me.replica, grid.replicas) if sharded else leaf
            own[index] = with_data(part, _copied(data_of(part), world.device).requires_grad_(leaf.requires_grad))
            tp_ranks = [me.tp_rank] if dtensors.is_dtensor(leaf) else range(grid.tp_size)
            if len(group := grid.group(ranks, range(grid.replicas), tp_ranks)) > 1 and not leaf.is_meta:
                copies.append((group, index))
    yield from _equalise(world, sorted(copies), leaves, own)
    return own


def _equalise(world: World, copies: list[tuple[Group, int]], wholes: Sequence[Any], own: list[Any]) -> Effects[None]:
    """Fill `own` from the first of each group. One leaf at a time, so that a device holds one beyond its share."""
    moves = [
        (group, given, into, type(own[index]) is Shard)
        for group, index in copies
        for given, into in zip(_memory_of(wholes[index]), _memory_of(own[index]), strict=True)
    ]
    size = max((given.nbytes for _, given, _, _ in moves), default=0)
    scratch = torch.empty(size, dtype=torch.uint8, device=world.device)
    yield Open({}, frozenset(group for group, _ in copies), keep=False)
    for group, given, into, is_shard in moves:
        whole = scratch[: given.nbytes].view(given.dtype).view(given.shape)
        if world.process == group[0]:
            whole.copy_(given)
        yield Wait((yield Collective("broadcast", group, whole, "shard", root=group[0])), "shard")
        into.copy_(shard_of(whole, world.replica, world.replicas).data if is_shard else whole)
    yield Close()


def _memory_of(leaf: Any) -> list[Tensor]:
    """The plain tensors that hold a leaf's values."""
    parts = inner_tensors(leaf).values()
    return [x for part in parts for x in _memory_of(part)] or [local_of(data_of(leaf).detach())]


def _copied(leaf: Any, device: torch.device | None) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    return copied(leaf, None if leaf.is_meta else device).requires_grad_(leaf.requires_grad)


def gather(world: World, leaves: Sequence[Any], paths: Sequence[str], to: int | None) -> list[Any] | None:
    """Every leaf, whole: on every process's device, or on the host of the process `to` alone.

    A subclass, such as a quantised weight, travels as the plain tensors that it is made of.
    """
    if world.processes == 1:
        return _gather(world, leaves, paths, to)
    own = {index: form for index, leaf in enumerate(leaves) if (form := _form_of(leaf, paths[index]))}
    forms = {index: form for theirs in reversed(world.exchange(own, "gather")) for index, form in theirs.items()}
    parts: list[Any] = []
    names: list[str] = []
    for index, (leaf, path) in enumerate(zip(leaves, paths, strict=True)):
        size = _size(forms.get(index))
        parts += _memory_of(leaf) if index in own else [leaf] * size
        names += [path] * size
    if (wholes := _gather(world, parts, names, to)) is None:
        return None
    found = iter(wholes)
    return [_rebuilt(forms.get(index), found) for index in range(len(leaves))]


class _Form(NamedTuple):
    """A subclass without its values."""

    cls: Any
    parts: dict[str, "_Form | None"]
    arguments: tuple[Any, ...]  # of `__tensor_unflatten__`, after the parts


def _form_of(leaf: Any, path: str) -> _Form | None:
    """None for a leaf that travels as it is."""
    if not isinstance(leaf, Tensor):
        return None
    if leaf.layout is not torch.strided or leaf.is_quantized:
        raise Error(f"gather cannot send the sparse or quantized tensor {path!r}. Make it dense, or leave it out.")
    if not (parts := inner_tensors(leaf := dtensors.settled(leaf.detach()))):
        return None
    forms = {name: _form_of(part, path) for name, part in parts.items()}
    return _Form(type(leaf), forms, (leaf.__tensor_flatten__()[1], leaf.shape, leaf.stride()))


def _size(form: _Form | None) -> int:
    return sum(map(_size, form.parts.values())) if form else 1


def _rebuilt(form: _Form | None, found: Iterator[Any]) -> Any:
    if form is None:
        return next(found)
    parts = {name: _rebuilt(part, found) for name, part in form.parts.items()}
    return form.cls.__tensor_unflatten__(parts, *form.arguments)


def _gather(world: World, leaves: Sequence[Any], paths: Sequence[str], to: int | None) -> list[Any] | None:
    held = {(index, leaf.extent if type(leaf) is Shard else None): data_of(leaf) for index, leaf in enumerate(leaves)}
    held = {part: value for part, value in held.items() if type(value) is not Elsewhere}
    if world.processes == 1:
        found = {part: _plain(value, None if to is None else "cpu") for part, value in held.items()}
    elif to is None:
        offer = {part: _plain(value, None) for part, value in held.items()}
        found = world.run([share(offer, world.process, world.device, "gather", keep=False)])[0]
        del offer
    else:
        found = world.run([_deliver(held, world.process, to, paths)])[0]
        if world.process != to:
            return None
    _check_whole(list(found), paths)
    wholes = []
    for index, extents in enumerate(_extents(list(found), len(paths))):
        if None in extents:
            wholes.append(found[index, None])
        else:
            wholes.append(_joined({extent: found.pop((index, extent)) for extent in sorted(extents)}, paths[index]))
    return wholes


def _joined(shards: Mapping[Extent, Tensor], path: str) -> Tensor:
    """Shards may have dimensions in front, as from `vmap` or `jacrev`."""
    for extent, shard in shards.items():
        if shard.shape[-1:] != ((size := extent.stop - extent.start),):
            raise Error(
                f"A shard of {path!r} has shape {tuple(shard.shape)}, and stands for {size} elements of the leaf. "
                "Gather the tree before you reduce or reshape its leaves."
            )
    flat = torch.cat(list(shards.values()), -1)
    return flat.view((*flat.shape[:-1], *extent.shape))


def _deliver(held: Mapping[LeafPart, Any], me: int, to: int, paths: Sequence[str]) -> Effects[dict[LeafPart, Any]]:
    """Send each part to one process's host. All but tensors go with the list of who holds what."""
    values = {part: value for part, value in held.items() if not isinstance(value, Tensor)}
    offers = yield Exchange((list(held), values), "gather")
    senders = {part: process for process, (parts, _) in reversed(list(enumerate(offers))) for part in parts}
    senders |= dict.fromkeys(offers[to][0], to)
    _check_whole(list(senders), paths)
    found = {part: offers[sender][1][part] for part, sender in senders.items() if part in offers[sender][1]}
    tensors = sorted(senders.keys() - found.keys(), key=lambda part: (part[0], part[1] or ()))
    traffic = Counter((senders[part], to) for part in tensors if senders[part] != to)
    yield Open({edge: count for edge, count in traffic.items() if me in edge}, host_only=True)
    for part in tensors:
        sender, label = senders[part], f"the gather of {paths[part[0]]!r}"
        value = dtensors.whole(held[part].detach()) if part in held else None  # a collective
        if me == sender == to:
            found[part] = _plain(value, "cpu")
        elif me == sender:
            yield Wait((yield Send(to, Packet((value.cpu(),)), label)), label)  # type: ignore[union-attr]
        elif me == to:
            found[part] = (yield Wait((yield Recv(sender, label)), label)).tree().clone()
    yield Close()
    return found


def _plain(value: Any, device: str | None) -> Any:
    """A copy, as the other ranks' leaves are, so that an update in place leaves the whole result alone."""
    return copied(dtensors.whole(value.detach()), device) if isinstance(value, Tensor) else value


def _extents(parts: Sequence[LeafPart], count: int) -> list[list[Any]]:
    extents: list[list[Any]] = [[] for _ in range(count)]
    for index, extent in parts:
        extents[index].append(extent)
    return extents


def _check_whole(parts: Sequence[LeafPart], paths: Sequence[str]) -> None:
    for path, extents in zip(paths, _extents(parts, len(paths)), strict=True):
        if None in extents:
            continue
        if not extents or sum(e.stop - e.start for e in extents) != torch.Size(extents[0].shape).numel():
            raise Error(f"The ranks do not hold all of the leaf {path!r} between them.")
