"""Makes a trace, and accepts it only if it does what the eager engine does, in values and in gradients."""

import gc
import math
import operator
import traceback
from functools import partial, reduce
from pathlib import Path
from typing import NamedTuple

import optree
import torch
from torch import Tensor

from fpipe.core.fingerprints import any_true
from fpipe.core.packets import Packet
from fpipe.errors import Error
from fpipe.jit.signatures import WAY_OUT, describe
from fpipe.jit.trace import Trace
from fpipe.jit.transcripts import Transcript
from fpipe.jit.watch import Watch
from fpipe.vjp.segments import Backward, Bound, MicrobatchContext, States, eager
from fpipe.vjp.sums import GradAccumulator
from fpipe.vjp.tape import Cotangents

_LIBRARIES = (*torch.__path__, *optree.__path__, str(Path(__file__).parents[1]))
_REASONS = {
    "DataDependentOutputException": "it reads a tensor's value in Python",
    "DynamicOutputShapeException": "a shape depends on a tensor's values",
    "UnsupportedOperatorException": "an operation has no fake implementation",
}
_ANOTHER_PATH = "it takes another path when it is traced"


class Unfaithful(Exception):
    """A trace would not do what the stage does. The argument says why."""


class _Results(NamedTuple):
    values: list[Tensor]  # of the output and the new state
    gradients: list[Tensor]  # of the input and the parameters


def checked_trace(bound: Bound, x: Packet, context: MicrobatchContext, states: States, mode: bool | str) -> Trace:
    """A trace of the stage for arguments like these, which stay as they are.

    The comparison is made before the trace is compiled, so Inductor's rounding plays no part in it.
    """
    expected, watch, backward = _eager_trial(bound, x, context, states)
    if _stores_a_tensor(watch):
        raise Unfaithful("it stores a tensor for later")
    trace, traced = _record(bound, x, context, states, mode)
    if traced.functions.calls != watch.functions.calls:
        raise Unfaithful(_ANOTHER_PATH)
    if not all(map(partial(_close, dtypes=trace.dtypes()), _traced_trial(trace, bound, x, context, states), expected)):
        if watch.python_in_backward and not _eager_trial(bound, x, context, states)[2].matches(backward):
            raise Error(
                f"The backward of stage {bound.number} ({bound.stage.name}) does something else in each call, so jit "
                f"cannot replay it. {WAY_OUT}"
            )
        raise Unfaithful("its trace gives other values or gradients than its Python")
    if mode is not True:
        trace.build(mode)
    return trace


def _record(
    bound: Bound, x: Packet, context: MicrobatchContext, states: States, mode: bool | str
) -> tuple[Trace, Watch]:
    watch, training = Watch(fake=True), context.backward is not Backward.NONE
    try:
        with torch.inference_mode(False):
            return Trace(watch.stage(bound, context), x, context.batch, states.get(bound.number), training, mode), watch
    except Error as error:  # the eager run had no such fault
        raise Unfaithful(_ANOTHER_PATH) from error
    except Exception as error:
        raise _untraceable(bound, error) from error


def _eager_trial(
    bound: Bound, x: Packet, context: MicrobatchContext, states: States
) -> tuple[_Results, Watch, Transcript]:
    watch, backward, states = Watch(), Transcript(), dict(states)
    y, input_pass = eager([watch.stage(bound, context)])(x.copied(), context, states)
    values, gradients = _values(y, states.get(bound.number)), []
    if input_pass is not None:
        dx, backward = watch.backward(input_pass, _cotangents(y), sums := GradAccumulator())
        gradients = _gradients(bound, x, dx, sums)
    return _Results(values, gradients), watch, backward


def _traced_trial(trace: Trace, bound: Bound, x: Packet, context: MicrobatchContext, states: States) -> _Results:
    context.seed(bound.number)
    given = [tensor for tree in (context.batch, states.get(bound.number), bound.params) for tensor in describe(tree)[1]]
    y, state, input_pass = trace([*x.tensors, *given])
    values = _values(y, state)
    if context.backward is Backward.NONE:
        return _Results(values, [])
    dx, weight_pass = input_pass(_cotangents(y), sums := GradAccumulator())
    weight_pass(sums)
    return _Results(values, _gradients(bound, x, dx, sums))


def _values(y: Packet, state: object) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in (*y.tensors, *describe(state)[1])]


def _cotangents(y: Packet) -> list[Tensor]:
    """Random, since the real ones may be zero and so hide a fault."""
    outputs = [y.tensors[index] for index in y.wanted]
    return [
        torch.randn(t.shape, dtype=t.dtype, device=t.device, generator=torch.Generator(t.device).manual_seed(index))
        for index, t in enumerate(outputs)
    ]


def _gradients(bound: Bound, x: Packet, dx: Cotangents, sums: GradAccumulator) -> list[Tensor]:
    inputs = [torch.zeros_like(x.tensors[index]) if g is None else g for index, g in zip(x.wanted, dx, strict=True)]
    return [gradient.to_dense().detach() for gradient in (*inputs, *map(sums.pop, bound.trained))]


def _stores_a_tensor(watch: Watch) -> bool:
    """Whether something that a finished call made is still alive."""
    made = watch.functions.made + watch.operations.made
    torch.clear_autocast_cache()
    if devices := {tensor.device for tensor in map(operator.call, made) if tensor is not None}:
        # A device's autograd thread lets go of a backward only after it has returned, at the latest before the next.
        with torch.inference_mode(False), torch.enable_grad():
            for device in devices:
                torch.ones((), device=device, requires_grad=True).neg().backward()
        gc.collect()
    return any(reference() is not None for reference in made)


def _close(found: list[Tensor], expected: list[Tensor], dtypes: set[torch.dtype]) -> bool:
    """Whether they agree but for the order of additions, which some kernels do not keep from run to run.

    A tensor may be off in the second half of its digits. One that should be zero, such as the gradient of a bias before
    a norm, is all rounding error, so each may also be off by the last digits of the largest.
    """
    if [(t.shape, t.device) for t in found] != [(t.shape, t.device) for t in expected]:
        return False
    inexact = [dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
    eps = max([torch.finfo(dtype).eps for dtype in inexact if dtype.itemsize > 1], default=0.0)
    faults, errors, sizes = [], [], []
    for ours, theirs in zip(map(_wide, found), map(_wide, expected), strict=True):
        finite = theirs.isfinite()
        faults.append((ours.isfinite() != finite).any())
        errors.append(_rms((ours - theirs).where(finite, 0)))
        sizes.append(_rms(theirs.where(finite, 0)))
    floor = 4 * eps * reduce(torch.maximum, sizes, torch.zeros((), device="cpu"))
    faults += [error > eps**0.5 * size + floor for error, size in zip(errors, sizes, strict=True)]
    return not any_true(faults)


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_complex() or tensor.dtype is torch.float64 else tensor.float()


def _rms(tensor: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(tensor)
    return norm / math.sqrt(max(1, tensor.numel()))


def _untraceable(bound: Bound, error: Exception) -> Error:
    frames = traceback.extract_tb(error.__traceback__)
    lines = traceback.format_list([frame for frame in frames if not frame.filename.startswith(_LIBRARIES)][-1:])
    reason = _REASONS.get(type(error).__name__, str(error).partition("\n")[0].partition(". If")[0].rstrip("."))
    part = "the backward of " if any(frame.name == "_record_backward" for frame in frames) else ""
    return Error(
        f"jit cannot trace {part}stage {bound.number} ({bound.stage.name}): {reason}.\n{''.join(lines)}{WAY_OUT}"
    )
