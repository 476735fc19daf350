"""Differentiates by leaves of the batch. To the engines, they are a part of the input, which each stage passes on."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from fpipe.core.packets import Packet, pack
from fpipe.core.pending import arrived
from fpipe.core.trees import flatten
from fpipe.vjp.segments import MicrobatchContext, Segment, States, WithBatch
from fpipe.vjp.sums import GradAccumulator
from fpipe.vjp.tape import Cotangents, InputPass, WeightPass

# For each microbatch, and by their place in it: the tensors to which the gradients of its leaves are added.
BatchSums = Sequence[Mapping[int, Tensor]]


def with_batch_grads(
    inner: Segment, batch_sums: BatchSums, x: Packet, context: MicrobatchContext, states: States
) -> tuple[Packet, InputPass | None]:
    if not (totals := batch_sums[context.stream[2]]):
        return inner(x, context, states)
    leaves = flatten(context.batch)[0]
    own = {place: arrived(leaves[place]).detach() for place in totals}
    joined = pack(WithBatch(x.tree(), own), x).wanting([*x.wanted_ids(), *map(id, own.values())])
    both, pull = inner(joined._replace(read_only=len(own)), context, states)
    y = pack(both.tree().activation, x).wanting(both.wanted_ids())
    inputs, outputs = (x.wanted_ids(), joined.wanted_ids()), (y.wanted_ids(), both.wanted_ids())
    targets = {id(own[place]): total for place, total in totals.items()}

    def input_pass(dy: Cotangents, sums: GradAccumulator) -> tuple[Cotangents, WeightPass]:
        assert pull is not None
        given = dict(zip(outputs[0], dy, strict=True))
        terms, weight_pass = pull([given.get(key) for key in outputs[1]], sums)
        found = dict(zip(inputs[1], terms, strict=True))
        for key, total in targets.items():
            if (term := found[key]) is not None:
                total.add_(term)
        return [found[key] for key in inputs[0]], weight_pass

    return y, pull and input_pass
