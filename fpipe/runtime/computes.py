"""The handlers of the built-in computes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from torch import Tensor

from fpipe.core.allocations import Allocations
from fpipe.core.carries import Carries
from fpipe.core.offloading import Offloadable
from fpipe.core.packets import Packet, pack
from fpipe.core.reducers import MetricAccumulator
from fpipe.programs.actions import FETCH, OFFLOAD, Action, B, F, I, R, W
from fpipe.programs.kinds import (
    CARRY,
    DEFERRED,
    INPUT,
    INPUT_GRAD,
    OUTPUT,
    OUTPUT_GRAD,
    PAST,
    SAVED,
    WEIGHT_GRAD,
    value_of,
)
from fpipe.runtime.program import Instruction, different_forests
from fpipe.runtime.step import Step
from fpipe.vjp.segments import Backward, MicrobatchContext
from fpipe.vjp.sums import GradAccumulator
from fpipe.vjp.tape import InputPass, WeightPass

_NO_INPUT = pack(None)


class Saved(NamedTuple):
    input_pass: InputPass
    cotangents: int  # how many it takes
    allocations: Allocations | None  # only if an action of the user's reads them
    reruns: list[Callable[[], object]] | None
    offloadable: Offloadable | None


class Deferred(NamedTuple):
    weight_pass: WeightPass
    sums: GradAccumulator  # The microbatch has its own if an action of the user's reads its gradient.


def forward(step: Step, instruction: Instruction) -> None:
    slot, _, microbatch = action = instruction.action
    assert microbatch is not None
    program, context = step.program, step.context
    backward, replica = program.backwards.get((slot, microbatch), Backward.NONE), program.me.replica
    if program.replicas_differ and program.assignment.grid.tp_size == 1 and context.engines.communicate():
        raise different_forests("a stage calls collectives of its own")
    carries = None
    if PAST in instruction.reads or CARRY in instruction.writes:
        past = step.read(instruction, PAST) if PAST in instruction.reads else {}
        carries = Carries(past, {} if CARRY in instruction.writes else None)
        step.write(instruction, CARRY, carries.own)
    batch, stream = step.inputs.microbatches[microbatch], (context.key, replica, microbatch)
    reruns: list[Callable[[], object]] | None = [] if (slot, microbatch) in program.recomputed else None
    offloadable = Offloadable(step.copy_stream) if (slot, microbatch) in program.offloaded else None
    microbatch_context = MicrobatchContext(
        batch, backward, context.generators, stream, carries=carries, reruns=reruns, offloadable=offloadable
    )
    x = step.read(instruction, INPUT) if INPUT in instruction.reads else _NO_INPUT
    with Allocations() if _is_inspected(step, SAVED, action) else nullcontext() as allocations:
        y, input_pass = step.segments[slot](x, microbatch_context, step.states)
    y = step.weights.outliving(slot, y)
    step.write(instruction, OUTPUT, y)
    if input_pass is not None:
        step.write(instruction, SAVED, Saved(input_pass, len(y.wanted), allocations, reruns, offloadable))
    if slot + 1 == len(program.assignment.slots):
        metrics = MetricAccumulator.of(y.tree(), (replica, microbatch))
        step.metrics = metrics if step.metrics is None else step.metrics.merge(metrics)
        if input_pass is not None:
            step.seeds.note(microbatch, y)


def backward(step: Step, instruction: Instruction) -> None:
    _weight_gradient(step, instruction, _input_gradient(step, instruction))


def input_gradient(step: Step, instruction: Instruction) -> None:
    step.write(instruction, DEFERRED, _input_gradient(step, instruction))


def weight_gradient(step: Step, instruction: Instruction) -> None:
    _weight_gradient(step, instruction, step.read(instruction, DEFERRED))


def recompute(step: Step, instruction: Instruction) -> None:
    reruns = step.read(instruction, SAVED).reruns
    while reruns:
        reruns.pop(0)()


def offload(step: Step, instruction: Instruction) -> None:
    step.read(instruction, SAVED).offloadable.offload()


def fetch(step: Step, instruction: Instruction) -> None:
    step.read(instruction, SAVED).offloadable.fetch()


HANDLERS: Mapping[str, Callable[[Step, Instruction], None]] = {
    F: forward,
    B: backward,
    I: input_gradient,
    W: weight_gradient,
    R: recompute,
    OFFLOAD: offload,
    FETCH: fetch,
}


def _input_gradient(step: Step, instruction: Instruction) -> Deferred:
    """A packet of cotangents has those that are not zero, and its `wanted` says which they are."""
    action = instruction.action
    assert action.microbatch is not None
    input_pass, count, _, _, offloadable = step.read(instruction, SAVED)
    if offloadable:
        offloadable.wait()
    is_last = OUTPUT_GRAD not in instruction.reads
    packet = step.seeds.cotangents(action.microbatch) if is_last else step.read(instruction, OUTPUT_GRAD)
    given = dict(zip(packet.wanted, packet.tensors, strict=True))
    sums = GradAccumulator() if _is_inspected(step, WEIGHT_GRAD, action) else step.weights.sums
    dx, weight_pass = input_pass([given.get(index) for index in range(count)], sums)
    step.write(instruction, INPUT_GRAD, _packed(dx))
    return Deferred(weight_pass, sums)


def _weight_gradient(step: Step, instruction: Instruction, deferred: Deferred) -> None:
    deferred.weight_pass(deferred.sums)
    if deferred.sums is not step.weights.sums:
        leaves = step.weights.trained_leaves(instruction.action.stage)
        grads = {index: deferred.sums.pop(leaf) for index, leaf in leaves.items()}
        step.weights.sums.add(leaves.values(), grads.values())
        step.write(instruction, WEIGHT_GRAD, grads)


def _packed(cotangents: Sequence[Tensor | None]) -> Packet:
    found = {
        index: grad.to_dense() if grad.is_sparse else grad for index, grad in enumerate(cotangents) if grad is not None
    }
    return Packet(tuple(found.values()), None, tuple(found))


def _is_inspected(step: Step, name: str, action: Action) -> bool:
    return bool(step.program.inspected) and value_of(name, action) in step.program.inspected
