"""Rematerialisation: a segment that holds only its input, and runs its forward again for the backward."""

from collections.abc import Callable

import torch
from torch import Tensor

from fpipe.core import internals
from fpipe.core.fingerprints import differs, fingerprint, tolerance
from fpipe.core.packets import Packet
from fpipe.errors import Error
from fpipe.vjp import tape
from fpipe.vjp.segments import Backward, Forward, MicrobatchContext, Segment, States
from fpipe.vjp.sums import GradAccumulator
from fpipe.vjp.tape import Cotangents, WeightPass


def rematerialised(
    inner: Segment,
    judge: Callable[[Tensor], None],
    x: Packet,
    context: MicrobatchContext,
    states: States,
    *,
    always: bool,
) -> Forward:
    """If `always`, the second run comes with the backward. Otherwise it comes with the microbatch's R, if it has one.

    `judge` is told whether the second result differs from the first, as a tensor that may be on a device.
    """
    if context.backward is Backward.NONE or (context.reruns is None and not always):
        return inner(x, context, states)
    reruns, before = context.reruns, dict(states)
    if context.offloadable:
        x = x._replace(tensors=tuple(map(context.offloadable.keep, x.tensors)))
    context = context._replace(reruns=[], offloadable=None)  # so that nothing here refers to itself
    # The first run records a graph only to drop it. That way both runs choose the same kernels.
    y, _ = inner(x.copied(), context, states)
    seen, relative, inputs = _fingerprints(y), tolerance(tensor.dtype for tensor in y.tensors), len(x.wanted)
    waiting, pulls = [x], []

    def rerun() -> None:
        again, pull = inner(waiting.pop(), context._replace(is_second_run=True), before)
        if len(found := _fingerprints(again)) != len(seen):
            judge(torch.tensor(True, device="cpu"))
        for first, second in zip(seen, found, strict=True):
            judge(differs(first, second, relative))
        pulls.append(pull)

    def input_pass(dy: Cotangents, sums: GradAccumulator) -> tuple[Cotangents, WeightPass]:
        if all(cotangent is None for cotangent in dy):
            return (None,) * inputs, tape.nothing_left
        if waiting:
            rerun()
        pull = pulls.pop()
        assert pull is not None
        return pull(dy, sums)

    if reruns is not None and not always:
        reruns.append(rerun)
    return y, input_pass


def not_repeatable(number: int, name: str) -> Error:
    return Error(
        f"Stage {number} ({name}) has remat=True or an R, and gave another result when it ran again. It must be a pure "
        "function, and draw random numbers from the default generators only."
    )


def _fingerprints(y: Packet) -> list[Tensor]:
    with internals.without_dispatch_modes():
        return [fingerprint(y.tensors[index]) for index in y.wanted]
