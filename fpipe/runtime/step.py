"""One process's step: what it is given, and what it holds between instructions."""

from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpipe.audit.guards import changed_in_place
from fpipe.core import internals
from fpipe.core.reducers import MetricAccumulator
from fpipe.core.stage import Stage
from fpipe.core.trees import Tree, flatten
from fpipe.programs.actions import Action
from fpipe.programs.forests import has_parents
from fpipe.programs.kinds import Value
from fpipe.runtime.engines import Engines
from fpipe.runtime.grid import Member
from fpipe.runtime.layout import TreeLayout
from fpipe.runtime.program import Instruction, Program
from fpipe.runtime.recovery import Recovery
from fpipe.runtime.seeds import GivenSeeds, Seeds, Start
from fpipe.runtime.weights import Resident, Sharded
from fpipe.vjp.batches import BatchSums, with_batch_grads
from fpipe.vjp.segments import Bound


class StepContext(NamedTuple):
    """What is the same for all processes in one step."""

    start: Start | None  # None if there is no backward
    trained: frozenset[int] | None  # places; None in evaluation, but not when the forwards run only to count
    key: int
    device: torch.device
    generators: tuple[torch.Generator, ...]
    engines: Engines
    timer: Callable[[Member, Action], AbstractContextManager[Any]] | None
    gives_loss: bool = True  # False if all that the last stage returns is differentiated


class Inputs(NamedTuple):
    params: Sequence[Any]  # the leaves
    microbatches: Sequence[Tree]
    state: Sequence[Any]  # the leaves
    batch_sums: BatchSums = ()


class Step:
    def __init__(self, program: Program, context: StepContext, inputs: Inputs) -> None:
        self.program, self.context, self.inputs = program, context, inputs
        assignment = program.assignment
        self._values: dict[Value, Any] = {}
        self.recovery = Recovery(
            lambda: assignment.can_skip_computes and not context.engines.communicate(), self._values
        )
        weights = Sharded if assignment.sharded else Resident
        self.weights = self.recovery.allocate(
            lambda: weights(
                inputs.params, assignment.trained or frozenset(), program.uses, program.replicas, self.recovery
            )
        )
        seeds = Seeds if context.gives_loss else partial(GivenSeeds, program.me.replica)
        self.seeds = self.recovery.allocate(
            lambda: seeds(context.start or Start(), len(inputs.microbatches), program.replicas, context.device)
        )
        only_counts = context.start is None and context.trained is not None
        segment = (
            context.engines.forward_only
            if only_counts
            else partial(context.engines.segment, recomputes=bool(program.recomputed))
        )
        parents = has_parents(program.parents) or bool(program.inspected)
        bound = partial(bind, assignment.stages, assignment.params, trained=context.trained, loss=context.gives_loss)
        self.segments = {
            slot: segment([bound(number, self.weights.leaves[slot]) for number in numbers], parents=parents)
            for slot, numbers in program.slots.items()
        }
        if inputs.batch_sums:
            self.segments = {slot: partial(with_batch_grads, x, inputs.batch_sums) for slot, x in self.segments.items()}
        stateful = [n for numbers in program.slots.values() for n in numbers if assignment.stages[n].state is not None]
        self.states = {number: assignment.state.selections[number].take(inputs.state) for number in stateful}
        self.metrics: MetricAccumulator | None = None  # what the last stage has returned so far
        self.grads: dict[int, Tensor] = {}  # by place, once they are reduced
        self.tickets: dict[Value, Any] = {}  # Unlike the other values, they outlive a failure.
        self._versions = self._read_only_tensors()

    def read(self, instruction: Instruction, name: str) -> Any:
        """A value that the instruction reads. Nothing keeps it after its last reader."""
        value = instruction.reads[name]
        return self._values.pop(value) if value in instruction.frees else self._values[value]

    def write(self, instruction: Instruction, name: str, content: Any) -> None:
        """Keep a value if a later instruction reads it."""
        if name in instruction.writes and not self.recovery.failed:
            self._values[instruction.writes[name]] = content

    @cached_property
    def copy_stream(self) -> "torch.cuda.Stream | None":
        """For copies to the host and back."""
        return torch.cuda.Stream(self.context.device) if self.context.device.type == "cuda" else None

    def new_state(self) -> dict[int, Any]:
        """The leaves of the state that this rank's stages have returned, by place."""
        selections = self.program.assignment.state.selections
        return {
            index: leaf
            for number, state in self.states.items()
            for index, leaf in zip(selections[number].places, flatten(state)[0], strict=True)
            if index is not None
        }

    def check_unchanged(self) -> None:
        """Other ranks would not have seen a change that a stage made to a parameter or the batch."""
        for in_batch, index, tensor, version in self._versions:
            if internals.version(tensor) == version:
                continue
            if in_batch:
                path = flatten(self.inputs.microbatches)[1].paths()[index].partition(".")[2]
                what = f"the batch at {path!r}" if path else "the batch"
            else:
                what = f"the parameter {self.program.assignment.params.paths[index]!r}"
            raise changed_in_place(what)

    def _read_only_tensors(self) -> list[tuple[bool, int, Tensor, int]]:
        """Each with whether it is the batch's, its place and its version."""
        leaves = [
            (False, index, self.weights.leaves[slot][index])
            for slot, indices in self.program.uses.items()
            for index in indices
        ]
        leaves += [(True, index, leaf) for index, leaf in enumerate(flatten(self.inputs.microbatches)[0])]
        return [(in_batch, index, x, internals.version(x)) for in_batch, index, x in leaves if isinstance(x, Tensor)]


def bind(
    stages: Sequence[Stage],
    layout: TreeLayout,
    number: int,
    leaves: Mapping[int, Any],
    trained: Container[int] | None,
    loss: bool = True,
) -> Bound:
    """A stage with its parameters, from the leaves by place. `trained` is None in evaluation."""
    selection, is_last = layout.selections[number], number == len(stages) - 1
    own = tuple([leaves[index] for index in selection.used if index in (trained or ())])
    tied = tuple([leaves[index] for index in selection.used if layout.readers[index][0] < number])
    return Bound(
        number, stages[number], selection.take(leaves), own, is_last and loss and trained is not None, tied, is_last
    )
