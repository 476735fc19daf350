"""Runs a stage that has a carry. To the engines, the past is a part of its input and the carry a part of its output."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fpipe.core import dtensors, strides
from fpipe.core.carries import NO_PAST, Carry, CotangentSum, WithCarry
from fpipe.core.packets import Packet, pack
from fpipe.core.trees import Tree, flatten
from fpipe.vjp.segments import Bound, Forward, MicrobatchContext, Segment, States
from fpipe.vjp.sums import GradAccumulator
from fpipe.vjp.tape import Cotangents, WeightPass


def carrying(inner: Segment, bound: Bound, x: Packet, context: MicrobatchContext, states: States) -> Forward:
    """Run the segment of one stage, which has a carry."""
    if context.carries is None:
        return inner(x, context, states)
    past, kept = context.carries.past.get(bound.number, NO_PAST), context.carries.own
    dx, joined, targets = _joined(x, past, has_children=kept is not None)
    both, pull = inner(joined, context._replace(carries=None), states)
    activation, returned, _ = both.tree()
    sums = {id(both.tensors[index]): CotangentSum() for index in both.wanted}
    carry = past.followed_by(returned, sums)
    if kept is not None:
        holds_graph = pull is not None and not bound.stage.remat and context.reruns is None
        kept[bound.number] = carry = _compact(carry, both.tensors, bound, holds_graph=holds_graph)
    y = _unmarked(pack(activation, both), x, [past.leaves, returned]).wanting(sums)
    outputs, roots = [sums[id(y.tensors[index])] for index in y.wanted], list(sums.values())

    def input_pass(dy: Cotangents, grads: GradAccumulator) -> tuple[Cotangents, WeightPass]:
        assert pull is not None
        for total, term in zip(outputs, dy, strict=True):
            total.add(term)
        terms, weight_pass = pull([root.total() for root in roots], grads)
        for total, term in zip(targets, terms, strict=True):
            total.add(term)
        return [total.total() for total in dx], weight_pass

    return apart_from(y, [*past.leaves, *carry.leaves]), pull and input_pass


def _joined(x: Packet, past: Carry, *, has_children: bool) -> tuple[list[CotangentSum], Packet, list[CotangentSum]]:
    """A sum for each of `x.wanted`; one packet of `x` and the past; and the sum for each of that one's `wanted`."""
    dx = {id(x.tensors[index]): CotangentSum() for index in x.wanted}
    sums = dx | {id(leaf): total for leaf, total in zip(past.leaves, past.sums, strict=True) if total}
    joined = pack(WithCarry(x.tree(), past.tree(), has_children), x).wanting(sums)
    targets = [sums[id(joined.tensors[index])] for index in joined.wanted]
    return list(dx.values()), joined._replace(read_only=len(joined.tensors) - len(x.tensors)), targets


def _unmarked(y: Packet, x: Packet, carried: Tree) -> Packet:
    """`y`, in which a tensor that shares memory only with a carry is not `aliased`. A copy will part the two."""
    if not y.aliased:
        return y
    taken = {_storage(leaf) for leaf in flatten(carried)[0] if isinstance(leaf, Tensor)}
    linked = pack(y.tree(), x).aliased  # to each other, now or when they came in
    return y._replace(aliased=tuple([n for n in y.aliased if n in linked or _storage(y.tensors[n]) not in taken]))


def _compact(carry: Carry, made: Sequence[Tensor], bound: Bound, *, holds_graph: bool) -> Carry:
    """`carry`, with a copy of each tensor just `made` that is on a parameter's memory.

    Without a graph to hold the rest anyway, a part of a larger tensor is copied too, such as the keys of a fused qkv.
    """
    params = {
        _storage(leaf) for leaf in flatten(bound.params)[0] if type(leaf) is Tensor and leaf.layout is torch.strided
    }
    copies = {
        id(tensor)
        for tensor in made
        if _storage(tensor) in params
        or (not holds_graph and dtensors.local(tensor).untyped_storage().nbytes() > tensor.nbytes)
    }
    return carry._replace(leaves=[leaf.clone() if id(leaf) in copies else leaf for leaf in carry.leaves])


def apart_from(y: Packet, carried: Sequence[Any]) -> Packet:
    """The next stage may change its input in place, so that must share no memory with a carry."""
    taken = {_storage(leaf) for leaf in carried if isinstance(leaf, Tensor)}
    return y._replace(tensors=tuple([strides.copy(t) if _storage(t) in taken else t for t in y.tensors]))


def _storage(tensor: Tensor) -> int:
    return int(dtensors.local(tensor).untyped_storage().data_ptr())
