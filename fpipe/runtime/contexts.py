"""Runs an action of a kind that the user has declared."""

import inspect
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fpipe.core.trees import Tree
from fpipe.errors import Error
from fpipe.programs.actions import Action
from fpipe.programs.kinds import CARRY, DEFERRED, INPUT_GRAD, OUTPUT, SAVED, WEIGHT_GRAD, ActionKind
from fpipe.runtime.effects import Collective, Effects, Group, Wait
from fpipe.runtime.program import Instruction
from fpipe.runtime.step import Step


@dataclass(frozen=True)
class ActionContext:
    """What the handler of an `ActionKind` is given. The tensors are the step's own, so change none but `grads`.

    Attributes:
        action: Its stage, kind and microbatch. The stage is a slot of the schedule.
        values: By name, what the kind reads or uses up.
        params: The slot's parameters, whole, by path.
        grads: By path, the sums of the gradients that this rank has taken so far.
        batch: The microbatch.
        replica: This process's replica.
        replicas: The processes that run the same action, as a group for `fp.effects.Collective`.
    """

    action: Action
    values: Mapping[str, Any]
    params: Mapping[str, Any]
    grads: Mapping[str, Tensor]
    batch: Tree
    replica: int
    replicas: Group

    def all_reduce(self, tensor: Tensor) -> Effects[Tensor]:
        """The sum of `tensor` over the replicas, as in `total = yield from context.all_reduce(tensor)`."""
        total = tensor.detach().flatten().clone()
        yield Wait((yield Collective("all_reduce", self.replicas, total, self.action)), self.action)
        return total.view(tensor.shape)


def run_handler(step: Step, instruction: Instruction, kind: ActionKind) -> Effects[None]:
    if kind.handler is None:
        raise Error(f"The kind {kind.name} has no handler, so it can only be simulated.")
    context = _context(step, instruction)
    result = kind.handler(context)
    if isinstance(result, Generator):
        if not inspect.isgeneratorfunction(kind.handler):
            raise Error(f"The handler of {kind.name} returns a generator. Let it `yield from` that instead.")
        result = yield from _checked(result, context.replicas)
    written = result if isinstance(result, Mapping) else {}
    if set(written) != set(kind.writes):
        raise Error(f"The handler of {kind.name} must return a dict with the keys {list(kind.writes)}, not {result!r}.")
    for name, content in written.items():
        step.write(instruction, name, content)


def _context(step: Step, instruction: Instruction) -> ActionContext:
    program, weights, action = step.program, step.weights, instruction.action
    paths, leaves = program.assignment.params.paths, weights.leaves[action.stage]
    params = {paths[index]: _detached(leaves[index]) for index in program.uses[action.stage]}
    grads = {paths[index]: weights.sums.total(leaf) for index, leaf in weights.trained_leaves(action.stage).items()}
    values = {name: _shown(name, step.read(instruction, name), paths) for name in instruction.reads}
    batch = step.inputs.microbatches[action.microbatch or 0]
    return ActionContext(action, values, params, grads, batch, program.me.replica, program.replicas)


def _shown(name: str, content: Any, paths: tuple[str, ...]) -> Any:
    """A value as the user sees it."""
    if name == OUTPUT:
        return content.tree()
    if name == CARRY:
        return {number: carry.tree() for number, carry in content.items()}
    if name == SAVED:
        return content.allocations.tensors()
    if name == INPUT_GRAD:
        return content.tensors
    if name == WEIGHT_GRAD:
        return {paths[index]: grad for index, grad in content.items()}
    return None if name == DEFERRED else content


def _checked(effects: Effects[Any], replicas: Group) -> Effects[Any]:
    """Only the replicas are at the same place in their rows, so any other partner could deadlock."""
    answer, unwaited = None, 0
    while True:
        try:
            effect = effects.send(answer)
        except StopIteration as stop:
            if unwaited:
                raise Error("A handler must yield a Wait for each Collective before it returns.") from None
            return stop.value
        if type(effect) is not Wait and not (type(effect) is Collective and effect.group == replicas):
            raise Error(f"A handler may yield a Collective over `context.replicas` and its Wait, not {effect!r}.")
        unwaited += -1 if type(effect) is Wait else 1
        if len(replicas) > 1:
            answer = yield effect
        elif type(effect) is Collective and effect.source is not None:  # A lone replica has no group.
            effect.tensor.view(-1).copy_(effect.source.view(-1))


def _detached(leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, Tensor) else leaf
