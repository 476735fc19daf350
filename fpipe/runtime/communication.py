"""The handlers of the instructions that move data. They run also after a failure, since other ranks count on them."""

from collections.abc import Callable, Mapping

from fpipe.runtime.collectives import all_reduce, complete
from fpipe.runtime.effects import Effects, Recv, Send, Wait
from fpipe.runtime.program import Instruction, Opcode
from fpipe.runtime.step import Step
from fpipe.runtime.weights import Sharded


def send(step: Step, instruction: Instruction) -> Effects[None]:
    peer, action, recovery = instruction.peer, instruction.action, step.recovery
    step.tickets[instruction.writes["ticket"]] = yield from recovery.attempt(
        Send(peer, None if recovery.failed else step.read(instruction, "packet"), action), Send(peer, None, action)
    )


def receive(step: Step, instruction: Instruction) -> Effects[None]:
    effect = Recv(instruction.peer, instruction.action)
    step.tickets[instruction.writes["ticket"]] = yield from step.recovery.attempt(effect, effect)


def await_send(step: Step, instruction: Instruction) -> Effects[None]:
    yield from step.recovery.attempt(Wait(step.tickets.pop(instruction.reads["ticket"]), instruction.action), None)


def await_receive(step: Step, instruction: Instruction) -> Effects[None]:
    wait = step.recovery.attempt(Wait(step.tickets.pop(instruction.reads["ticket"]), instruction.action), None)
    if (packet := (yield from wait)) is None:
        step.recovery.fail(None)
    step.write(instruction, "packet", packet)


def reshard(step: Step, instruction: Instruction) -> Effects[None]:
    _sharded(step).reshard(instruction.action)
    yield from ()


def _sharded(step: Step) -> Sharded:
    assert isinstance(step.weights, Sharded)
    return step.weights


def await_reductions(step: Step, _: Instruction) -> Effects[None]:
    step.grads = yield from step.weights.finish()


def sum_tied(step: Step, _: Instruction) -> Effects[None]:
    label = "the sum of tied gradients"
    for group, places in step.program.ties.items():
        tied = {index: step.grads[index] for index in places}
        yield from complete((yield from all_reduce(group, tied, label, step.recovery)), label)
        step.grads |= tied


HANDLERS: Mapping[Opcode, Callable[[Step, Instruction], Effects[None]]] = {
    Opcode.SEND: send,
    Opcode.RECEIVE: receive,
    Opcode.AWAIT_SEND: await_send,
    Opcode.AWAIT_RECEIVE: await_receive,
    Opcode.UNSHARD: lambda step, instruction: _sharded(step).unshard(instruction.action),
    Opcode.AWAIT_UNSHARD: lambda step, instruction: _sharded(step).ready(instruction.action),
    Opcode.RESHARD: reshard,
    Opcode.REDUCE_GRAD: lambda step, instruction: step.weights.reduce(instruction.action),
    Opcode.ESTIMATE_COUNT: lambda step, _: step.seeds.prepare(step.metrics, step.recovery),
    Opcode.AWAIT_REDUCTIONS: await_reductions,
    Opcode.SUM_TIED: sum_tied,
}
