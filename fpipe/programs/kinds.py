"""What each kind of action reads and writes. The checker, the simulator, lowering and the runtime all go by this."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from fpipe.programs.actions import FETCH, OFFLOAD, Action, B, F, I, Kind, R, ScheduleError, W
from fpipe.programs.forests import Parents

# The values of one stage and microbatch.
OUTPUT = "output"  # what the stage returns
SAVED = "saved"  # the activations that its backward needs
INPUT_GRAD = "input_grad"  # the gradient of its input
DEFERRED = "deferred"  # what I leaves for W
WEIGHT_GRAD = "weight_grad"  # the gradient of its parameters
ON_HOST = "on_host"  # the activations that OFFLOAD has moved
CARRY = "carry"  # what the stage hands to the microbatch's children
# The parent's carry.
PAST = "past"
# A neighbour's values, by the names that they have here.
INPUT = "input"
OUTPUT_GRAD = "output_grad"

Value = tuple[str, int, int | None]  # a name, the stage that writes it, and the microbatch


class Flow(NamedTuple):
    """How a value passes to a neighbouring stage, and the actions that move it if that is on another rank."""

    name: str
    name_there: str
    step: int  # from the writer's stage to the reader's
    send: Kind
    receive: Kind
    wait: Kind

    def carried(self, transfer: Action) -> Value:
        """The value that a send, a receive or a wait is about."""
        stage, kind, microbatch = transfer
        return self.name, stage - self.step if kind is self.receive else stage, microbatch


FORWARD = Flow(OUTPUT, INPUT, +1, Kind.SEND_F, Kind.RECV_F, Kind.WAIT_F)
BACKWARD = Flow(INPUT_GRAD, OUTPUT_GRAD, -1, Kind.SEND_B, Kind.RECV_B, Kind.WAIT_B)
FLOWS = FORWARD, BACKWARD
FLOW_OF_TRANSFER: Mapping[str, Flow] = {kind: flow for flow in FLOWS for kind in (flow.send, flow.receive, flow.wait)}
FLOW_OF_NAME = {flow.name_there: flow for flow in FLOWS}


@dataclass(frozen=True)
class ActionKind:
    """A kind of action that a rank computes, for one stage and microbatch.

    Args:
        name: Capital letters and underscores. The action of stage 2 and microbatch 3 is written `2NAME3`.
        handler: A function of an `ActionContext`. It returns a dict of what the action writes, or None. If it is a
            generator, it may yield effects.
        reads: The names of the values that it needs.
        uses_up: The names of those that it needs, and that no later action can read.
        writes: The names of the values that it makes.
        cost: Its time in the simulator, or a function of the `Costs` and the stage that gives it.

    >>> from fpipe import Schedule, simulate
    >>> log = ActionKind("LOG", print, reads=["weight_grad"], cost=0.5)
    >>> simulate(Schedule(["0F0 0B0 0LOG0"], kinds=[log])).makespan
    3.5
    """

    name: str
    handler: Callable[[Any], Any] | None = None
    _: KW_ONLY
    reads: Sequence[str] = ()
    uses_up: Sequence[str] = ()
    writes: Sequence[str] = ()
    cost: float | Callable[[Any, int], float] = 0

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch("[A-Z][A-Z_]*", self.name):
            raise ScheduleError(f"The name of a kind has capital letters and underscores, and {self.name!r} has not.")
        for field in ("reads", "uses_up", "writes"):
            names = getattr(self, field)
            object.__setattr__(self, field, (names,) if isinstance(names, str) else tuple(names))
        if not callable(self.cost) and not (isinstance(self.cost, int | float) and 0 <= self.cost < float("inf")):
            raise ScheduleError(f"The cost of {self.name} must be a number from 0 up or a function, not {self.cost!r}.")

    @property
    def needs(self) -> tuple[str, ...]:
        return *self.reads, *self.uses_up


def _whole_backward(costs: Any, stage: int) -> Any:
    return costs.input_grad[stage] + costs.weight_grad[stage]


# Their handlers need torch, and are in the runtime.
BUILT_IN = (
    ActionKind(
        F, reads=[PAST], uses_up=[INPUT], writes=[OUTPUT, SAVED, CARRY], cost=lambda costs, stage: costs.forward[stage]
    ),
    ActionKind(B, uses_up=[SAVED, OUTPUT_GRAD], writes=[INPUT_GRAD, WEIGHT_GRAD], cost=_whole_backward),
    ActionKind(
        I,
        uses_up=[SAVED, OUTPUT_GRAD],
        writes=[INPUT_GRAD, DEFERRED],
        cost=lambda costs, stage: costs.input_grad[stage],
    ),
    ActionKind(W, uses_up=[DEFERRED], writes=[WEIGHT_GRAD], cost=lambda costs, stage: costs.weight_grad[stage]),
    ActionKind(R, reads=[SAVED], cost=lambda costs, stage: costs.forward[stage]),
    ActionKind(OFFLOAD, reads=[SAVED], writes=[ON_HOST]),
    ActionKind(FETCH, reads=[SAVED], uses_up=[ON_HOST]),
)
_BUILT_IN_VALUES = frozenset(name for kind in BUILT_IN for name in (*kind.needs, *kind.writes))


def value_of(name: str, action: Action, parents: Parents = ()) -> Value:
    """The value that an action means by a name. The past of a microbatch without a parent is that of None."""
    if name == PAST:
        return CARRY, action.stage, parents[action.microbatch or 0]
    if flow := FLOW_OF_NAME.get(name):
        return flow.name, action.stage - flow.step, action.microbatch
    return name, action.stage, action.microbatch


def table(declared: Iterable[ActionKind]) -> dict[str, ActionKind]:
    """The built-in kinds and the user's, by name."""
    kinds = {kind.name: kind for kind in BUILT_IN}
    written = {name for kind in BUILT_IN for name in kind.writes} - {ON_HOST}
    for kind in declared:
        if not isinstance(kind, ActionKind):
            raise ScheduleError(f"`kinds` takes fp.ActionKind objects, not {kind!r}.")
        if kind.name in kinds or kind.name in Kind.__members__:
            raise ScheduleError(f"There is a kind called {kind.name} already.")
        if taken := (_BUILT_IN_VALUES | written).intersection(kind.writes):
            raise ScheduleError(f"{kind.name} writes {min(taken)!r}, which another kind does. Choose another name.")
        if taken := _BUILT_IN_VALUES.intersection(kind.uses_up):
            raise ScheduleError(
                f"{kind.name} uses up {min(taken)!r}, which the built-in actions need. Read it instead."
            )
        kinds[kind.name] = kind
        written.update(kind.writes)
    for kind in list(kinds.values())[len(BUILT_IN) :]:
        if unknown := set(kind.needs) - written:
            raise ScheduleError(f"{kind.name} needs {min(unknown)!r}. The values of a stage are {sorted(written)}.")
    return kinds
