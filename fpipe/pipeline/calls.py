"""A call that runs a step: what it is given, and what it returns."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpipe.core.leaves import data_of
from fpipe.core.microbatches import Microbatches
from fpipe.core.reducers import MetricAccumulator, ResultCotangents
from fpipe.core.trees import Structure, Tree
from fpipe.errors import Error
from fpipe.pipeline.metering import Meter
from fpipe.pipeline.sources import CallSources
from fpipe.programs.timeline import Timeline
from fpipe.runtime.layout import TreeLayout
from fpipe.runtime.seeds import Start

CALL, BACKWARD = "pipe(...)", "the backward of pipe(...)"  # names of calls


class Tracked(NamedTuple):
    """The places of the leaves that require grad."""

    params: frozenset[int] = frozenset()
    batch: frozenset[int] = frozenset()
    anywhere: bool = False  # whether any process has one


class MethodCall(NamedTuple):
    """A method of the pipeline, and its options."""

    name: str
    key: int | None
    count: Any = None
    loss_scale: Any = 1.0
    meter: Meter | None = None
    position: str = ""  # under vmap
    tracked: Tracked | None = None  # in a backward, what the call has found
    cotangents: ResultCotangents | None = None  # in a backward
    sources: CallSources = CallSources()
    transformed: bool = False  # whether `torch.func` differentiates by any argument of this process

    @property
    def has_backward(self) -> bool:
        return self.name not in ("apply", CALL)

    @property
    def has_loss(self) -> bool:
        """Whether the backward starts from the last stage's loss, and not from the caller's cotangents."""
        return self.name not in (CALL, BACKWARD)


class FlatTree(NamedTuple):
    leaves: list[Any]
    structure: Structure
    layout: TreeLayout


class Arguments(NamedTuple):
    """A call's arguments, checked and taken apart."""

    params: FlatTree
    state: FlatTree
    batch: Tree  # as it was given
    batches: list[Microbatches]  # one for each of this process's replicas
    start: Start
    device: torch.device


class Result(NamedTuple):
    value: Tree
    grads: Tree
    state: Tree
    timeline: Callable[[], Timeline] | None  # a call of its own, if the step was recorded
    key: int
    metrics: MetricAccumulator  # what `value` was made from
    tracked: Tracked  # the parameters of any process, and the batch's leaves of any in this replica
    batch_grads: list[tuple[Tensor, Tensor]]  # each of those leaves with its gradient
    replicas_share_a_batch: bool
    nonlinear: bool  # whether any stage's backward is not linear in its cotangent


def requiring_grad(leaves: Sequence[Any]) -> dict[int, Tensor]:
    return {place: x for place, x in enumerate(map(data_of, leaves)) if isinstance(x, Tensor) and x.requires_grad}


def integer_key(key: Any) -> int | None:
    try:
        return None if key is None else operator.index(key)
    except TypeError:
        raise Error(f"`key` must be an integer, such as the step's number, not {key!r}.") from None
