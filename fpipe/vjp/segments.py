"""Runs neighbouring stages as one function with a split backward."""

import enum
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fpipe.core.carries import Carries, CarryCall
from fpipe.core.cutting import keep_mark
from fpipe.core.keys import derive, seed_all
from fpipe.core.offloading import Offloadable
from fpipe.core.packets import Packet
from fpipe.core.reducers import only_loss_differentiable
from fpipe.core.stage import Stage
from fpipe.core.trees import Tree, changed_path, flatten, fresh
from fpipe.errors import Error
from fpipe.vjp import tape
from fpipe.vjp.sums import GradAccumulator
from fpipe.vjp.tape import Cotangents, InputPass, Tape, WeightPass


class Backward(enum.Enum):
    """What will follow a forward."""

    NONE = enum.auto()
    WHOLE = enum.auto()  # B: the weight pass comes straight after the input pass
    SPLIT = enum.auto()  # I, and later W


class Bound(NamedTuple):
    """A stage with one step's parameters. The leaves in `trained` are the tensors in `params` that require grad."""

    number: int  # its place in the user's list
    stage: Stage
    params: Tree
    trained: tuple[Tensor, ...]
    gives_loss: bool
    tied: tuple[Tensor, ...] = ()  # the leaves in `params` that an earlier stage reads too
    is_last: bool = False


class WithBatch(NamedTuple):
    """The input or the output of a stage, in a microbatch that is differentiated."""

    activation: Tree
    leaves: dict[int, Tensor]  # by their place in the microbatch; stages read these instead


class MicrobatchContext(NamedTuple):
    """What a segment is given beside its input: the microbatch, the backward that follows, and its random numbers."""

    batch: Tree
    backward: Backward
    generators: tuple[torch.Generator, ...]
    stream: tuple[int, int, int]  # key, replica, microbatch
    seeds_python: bool = True  # whether `random` and `np.random` are seeded too
    carries: Carries | None = None  # if it has a parent or children
    reruns: list[Callable[[], object]] | None = None  # if an R follows: each segment adds its forward's second run
    offloadable: Offloadable | None = None  # if an OFFLOAD follows
    is_second_run: bool = False  # of a forward that is rematerialised

    def seed(self, number: int, *part: str) -> None:
        """Start the random numbers of the user's stage `number`: those of its forward, or of another `part`."""
        seed_all(self.generators, self.seed_of(number, *part), python=self.seeds_python)

    def seed_of(self, number: int, *part: str) -> int:
        return derive(*self.stream, number, *part)


# The state of stateful stages, by number. A segment replaces its own entries, and never changes their tensors.
States = dict[int, Tree]
# A forward's output, and its input pass if a backward follows.
Forward = tuple[Packet, InputPass | None]
# Takes and returns detached packets.
Segment = Callable[[Packet, MicrobatchContext, States], Forward]
# Is told which stage begins, and with what activation.
OnStageStart = Callable[[Bound, Tree], None]
# Like a segment, but it returns the tape.
RecordingSegment = Callable[[Packet, MicrobatchContext, States, OnStageStart | None], tuple[Packet, Tape | None]]
# Makes a segment of neighbours that share a `jit` setting.
Compiler = Callable[[Sequence[Bound], bool | str], Segment]


def invoke(bound: Bound, x: Tree, batch: Tree, states: States) -> Tree:
    """Call one stage's function, with containers of its own, and with a copy of its state if it has any."""
    fn, carry = bound.stage.fn, None
    if bound.stage.carry:
        fn = carry = CarryCall(fn, x)
        x = carry.activation
    x, batch, leaves = _opened(x, batch)
    params, own_batch = fresh(bound.params), fresh(batch)
    try:
        if bound.stage.state is None:
            y = fn(params, x, own_batch)
        else:
            y, states[bound.number] = _with_state(fn, params, x, own_batch, states[bound.number])
        if not bound.is_last and (path := changed_path(own_batch, batch)) is not None:
            raise Error(
                f"A stage changed the batch{path and f' at {path!r}'} in place, which stages on other ranks would not "
                "see. Change a copy, such as `batch | {...}`, and pass on in the activation what later stages need."
            )
        y = _output(bound, y, leaves)
        return carry.output(y) if carry else y
    except Exception as error:
        error.add_note(f"fpipe: raised in stage {bound.number} ({bound.stage.name}).")
        raise


def _invoke_joined(fn: Callable[..., Tree], stages: Sequence[Bound], x: Tree, batch: Tree, states: States) -> Tree:
    own = {bound.number: states[bound.number] for bound in stages if bound.stage.state is not None}
    x, batch, leaves = _opened(x, batch)
    arguments = [bound.params for bound in stages], x, batch, own
    y, own = _with_state(fn, *arguments) if own else fn(*arguments)
    states.update(own)
    return _output(stages[-1], y, leaves)


def _opened(x: Tree, batch: Tree) -> tuple[Tree, Tree, dict[int, Tensor]]:
    """The activation and the batch as a stage sees them, and the batch's leaves that are differentiated."""
    if type(x) is not WithBatch:
        return x, batch, {}
    leaves, structure = flatten(batch)
    for place, leaf in x.leaves.items():
        leaves[place] = keep_mark(leaf, leaves[place])
    return x.activation, structure.unflatten(leaves), x.leaves


def _output(bound: Bound, y: Tree, leaves: dict[int, Tensor]) -> Tree:
    y = only_loss_differentiable(y) if bound.gives_loss else y
    return WithBatch(y, leaves) if leaves else y


def _with_state(fn: Callable[..., Tree], params: Tree, x: Tree, batch: Tree, state: Tree) -> tuple[Tree, Tree]:
    before, structure = flatten(state)
    copy = structure.unflatten([leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in before])
    result = fn(params, x, batch, copy)
    if type(result) is not tuple or len(result) != 2:
        raise Error("A stage with state must return (activation, state).")
    after, found = flatten(result[1])
    if found != structure:
        raise Error(f"A stage was given the state {structure.paths()} and returned {found.paths()}.")
    # A copy again: the state may be a view of the activation, which the next stage is free to change.
    return result[0], found.unflatten([leaf.detach().clone() if isinstance(leaf, Tensor) else leaf for leaf in after])


def recorder(stages: Sequence[Bound]) -> RecordingSegment:
    """Runs the stages' Python under autograd."""
    leaves: Mapping[int, Tensor] = {id(leaf): leaf for bound in stages for leaf in bound.trained}
    plain: tape.PlainGraphs = {}
    origin = stages[0].stage.origin
    joined = origin.join([bound.stage.fn for bound in stages]) if origin else None

    def record(
        x: Packet, context: MicrobatchContext, states: States, enter: OnStageStart | None
    ) -> tuple[Packet, Tape | None]:
        def begin(activation: Tree, index: int) -> None:
            if enter:
                enter(stages[index], activation)
            context.seed(stages[index].number)

        def run(activation: Tree) -> Tree:
            if joined:
                fn = partial(joined, partial(begin, activation))
                return _invoke_joined(fn, stages, activation, context.batch, states)
            for index, bound in enumerate(stages):
                begin(activation, index)
                activation = invoke(bound, activation, context.batch, states)
            return activation

        if context.backward is Backward.NONE:
            return tape.call(run, x).detached(), None
        with torch.enable_grad(), context.offloadable.hooks() if context.offloadable else nullcontext():
            return tape.record(run, leaves, x, plain, strict=True)

    return record


def eager(stages: Sequence[Bound]) -> Segment:
    """The eager engine, without an audit."""
    record = recorder(stages)

    def segment(x: Packet, context: MicrobatchContext, states: States) -> Forward:
        y, recorded = record(x, context, states, None)
        return y, recorded and recorded.pull

    return segment


def chained(segments: Sequence[Segment], x: Packet, context: MicrobatchContext, states: States) -> Forward:
    pulls = []
    for segment in segments:
        x, pull = segment(x, context, states)
        if pull is not None:
            pulls.append(pull)

    def input_pass(dy: Cotangents, sums: GradAccumulator) -> tuple[Cotangents, WeightPass]:
        waiting = []
        while pulls:
            dy, weight_pass = pulls.pop()(dy, sums)
            if context.backward is Backward.SPLIT:
                waiting.append(weight_pass)
            else:
                weight_pass(sums)

        def weight_passes(sums: GradAccumulator) -> None:
            while waiting:
                waiting.pop()(sums)

        return dy, weight_passes

    return x, input_pass if pulls else None
