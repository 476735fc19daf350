"""Whole-model operations on trees that are spread over ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fpipe.errors import Error
from fpipe.interpreter.collectives import complete, post, share
from fpipe.interpreter.effects import Effects, Group, Open
from fpipe.interpreter.weights import shard_of
from fpipe.pipeline.layout import Layout
from fpipe.stages import dtensors, internals
from fpipe.stages.trees import Elsewhere, Extent, Shard, data_of, with_data
from fpipe.worlds.world import World


def keep_own(world: World, leaves: Sequence[Any], holders: Sequence[tuple[int, ...]], sharded: bool) -> list[Any]:
    """This process's part of whole leaves. Every copy of a leaf gets the values of its first holder."""
    if world.processes == 1:
        return [_moved(leaf, world.target) for leaf in leaves]
    return world.run([_keep_own(world, list(leaves), holders, sharded)])[0]


def _keep_own(world: World, leaves: list[Any], holders: Sequence[tuple[int, ...]], sharded: bool) -> Effects[list[Any]]:
    (me,), grid = world.members, world.grid
    copies: dict[Group, list[int]] = {}
    for at, (leaf, ranks) in enumerate(zip(leaves, holders, strict=True)):
        if ranks and me.rank not in ranks and leaf is not None:
            leaves[at] = Elsewhere()
        elif not ranks or not isinstance(leaf, Tensor):
            leaves[at] = _moved(leaf, world.device)
        elif sharded and dtensors.is_dtensor(leaf):
            raise Error("sharded=True takes plain tensors, not DTensors. Use one of the two ways to spread a leaf.")
        else:
            lanes = [me.lane] if dtensors.is_dtensor(leaf) else range(grid.lanes)
            copies.setdefault(grid.group(ranks, range(grid.replicas), lanes), []).append(at)
    yield Open({}, frozenset(group for group in copies if len(group) > 1))
    for group, places in sorted(copies.items()):
        for at in places:  # one at a time, so that a device never holds more than one leaf beyond its share
            leaf = _moved(leaves[at], world.device)
            if len(group) > 1 and not leaf.is_meta:
                copy = {at: dtensors.local(leaf.detach()).clone(memory_format=torch.contiguous_format)}
                yield from complete((yield from post("broadcast", group, copy, "shard", group[0])), "shard")
                same = torch.empty_like(dtensors.local(leaf.detach())).copy_(copy[at])
                leaf = dtensors.from_local(same, leaf).requires_grad_(leaf.requires_grad)
            if sharded:
                part = shard_of(leaf.detach(), me.replica, grid.replicas)
                leaf = with_data(part, part.data.clone().requires_grad_(leaf.requires_grad))
            leaves[at] = leaf
    return leaves


def _moved(leaf: Any, device: torch.device | None) -> Any:
    if device is None or not isinstance(leaf, Tensor) or leaf.is_meta or leaf.device == device:
        return leaf
    return leaf.detach().to(device).requires_grad_(leaf.requires_grad)


def gather(world: World, leaves: Sequence[Any], paths: Sequence[str]) -> list[Any]:
    """Every leaf, whole, on every process."""
    if world.processes == 1:
        found: dict[tuple[int, Extent | None], Any] = _offer(leaves)
    else:
        found = world.run([share(_offer(leaves), world.process, world.device, "gather")])[0]
    pieces: list[dict[Any, Any]] = [{} for _ in leaves]
    for (at, extent), piece in found.items():
        pieces[at][extent] = piece
    found.clear()
    wholes = []
    for path, parts in zip(paths, pieces, strict=True):
        if None in parts:
            wholes.append(parts[None])
        elif parts and sum(map(len, parts.values())) == torch.Size(min(parts).shape).numel():
            wholes.append(torch.cat([parts[extent] for extent in sorted(parts)]).view(min(parts).shape))
        else:
            raise Error(f"The ranks do not hold all of the leaf {path!r} between them.")
        parts.clear()
    return wholes


def _offer(leaves: Sequence[Any]) -> dict[tuple[int, Extent | None], Any]:
    def plain(leaf: Any) -> Any:
        """A copy, as the other ranks' leaves are, so that an update in place leaves the whole result alone."""
        return dtensors.whole(leaf.detach()).clone() if isinstance(leaf, Tensor) else leaf

    held = [(at, leaf) for at, leaf in enumerate(leaves) if type(leaf) is not Elsewhere]
    return {(at, leaf.extent if type(leaf) is Shard else None): plain(data_of(leaf)) for at, leaf in held}


def own_norm(world: World, leaves: Sequence[Any], layout: Layout) -> Tensor:
    """The norm of the elements that this process counts. Each element of the model is counted by one process."""
    me, counted = world.members[0], []
    for leaf, holders in zip(leaves, layout.holders, strict=True):
        if not isinstance(data := data_of(leaf), Tensor):
            continue
        if dtensors.is_dtensor(data):  # all lanes take part in this
            data = dtensors.whole(torch.linalg.vector_norm(data.detach(), dtype=_norm_dtype(data)))
        first = holders[:1] in ((), (me.rank,)) and not me.lane and (not me.replica or type(leaf) is Shard)
        if first or world.processes == 1:
            counted.append(data)
    norms: list[Tensor] = []
    with torch.no_grad():
        for dtype in dict.fromkeys(tensor.dtype for tensor in counted):
            alike = [tensor for tensor in counted if tensor.dtype is dtype]
            norms += internals.norm_each(alike, _norm_dtype(alike[0]))
    norm: Tensor = torch.linalg.vector_norm(torch.stack(norms)) if norms else torch.zeros(())
    return norm


def _norm_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
