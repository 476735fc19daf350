"""Decides what a trace computes when, and what it holds from one pass to the next."""

from collections.abc import Collection, Iterable, Sequence

import torch

from fpipe.errors import Error
from fpipe.jit.graph import Op, TracedTensor, aten
from fpipe.jit.signatures import WAY_OUT

# Beside the pointwise operations, these cost about one read of their inputs.
_CHEAP = (
    *(aten.native_layer_norm, aten.native_group_norm, aten._fused_rms_norm, aten._softmax, aten._log_softmax),
    *(aten._to_copy, aten.cat, aten.stack, aten.glu, aten.embedding, aten.tril, aten.triu, aten.constant_pad_nd),
    *(aten.leaky_relu, aten.hardswish, aten.arange, aten.ones, aten.zeros, aten.full, aten.repeat),
)
# Below this many bytes, holding a value costs next to nothing and a call to recompute it is noticed.
_WORTH_RECOMPUTING = 1 << 16


def prune(ops: Sequence[Op], results: Iterable[TracedTensor | None]) -> tuple[list[Op], list[TracedTensor]]:
    """The operations that the results and effects need, and the values that must be there beforehand."""
    wanted = dict.fromkeys(filter(None, results))
    kept = []
    for op in reversed(ops):
        if op.effect or any(value in wanted for value in op.makes):
            kept.append(op)
            for value in op.makes:
                wanted.pop(value, None)
            wanted |= dict.fromkeys(op.reads)
    return kept[::-1], list(wanted)


def hold(forward: Sequence[Op], needed: Collection[TracedTensor], free: Iterable[TracedTensor]) -> list[TracedTensor]:
    """The roots to keep after the forward, from which cheap operations give all that is `needed`.

    `free` values, such as parameters, stay in memory anyway.
    """
    roots = {value.root for value in needed}
    plans: dict[TracedTensor, dict[TracedTensor, None]] = {value: {value: None} for value in free}
    paid = set(plans)

    def cost(values: Iterable[TracedTensor]) -> int:
        return sum(_bytes(value) for value in values if value not in paid)

    def plan(root: TracedTensor) -> dict[TracedTensor, None]:
        return plans.get(root, {root: None})

    paid |= {root for root in roots if root.op is None}
    for op in forward:
        sources = {source: None for value in op.reads for source in plan(value.root)} if _repeatable(op) else None
        for value in op.makes:
            if value.root is value:
                large = _bytes(value) >= _WORTH_RECOMPUTING
                if sources is not None and large and not value.writes and cost(sources) < _bytes(value):
                    plans[value] = sources
                if value in roots:
                    paid.update(plan(value))
    return list({source: None for value in needed for source in plan(value.root)})


def with_recomputation(
    ops: Sequence[Op], results: Iterable[TracedTensor | None], given: Iterable[TracedTensor]
) -> list[Op]:
    """`ops`, with each forward value that is not `given` made again just before its first use."""
    ready, ordered = set(given), []
    stack = [Op(None, list(results)), *reversed(ops)]
    while stack:
        op = stack[-1]
        if missing := next((value for value in op.reads if value not in ready), None):
            if missing.op is None or not (missing.root is not missing or _repeatable(missing.op)):
                raise Error(f"A traced stage's backward reads other values when some cotangents differ. {WAY_OUT}")
            stack.append(missing.op)
        else:
            ordered.append(stack.pop())
            ready.update(op.makes)
    return ordered[:-1]


def _bytes(value: TracedTensor) -> int:
    return int(value.like.shape.numel() * value.like.dtype.itemsize) if value.like else 0


def _repeatable(op: Op) -> bool:
    """Whether it is cheap, and nothing has since changed what it read."""
    if op.effect or not hasattr(op.target, "tags"):
        return False
    cheap = op.target.overloadpacket in _CHEAP or (
        torch.Tag.pointwise in op.target.tags and op.target.namespace == "aten"
    )
    return cheap and op.writes_seen == [value.root.writes for value in op.reads]
