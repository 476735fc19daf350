"""The actions that a program is made of."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from fpipe.errors import Error

MAX_SIZE = 2**21
"""The most that stages times microbatches may be: 1,024 ranks of two stages with 1,024 microbatches."""


class ScheduleError(Error):
    """A program cannot be read or cannot run."""


class Kind(StrEnum):
    """What an action does. B is always the whole backward; I and W are always its input and weight halves."""

    F = "F"
    B = "B"
    I = "I"  # noqa: E741
    W = "W"
    SEND_F = "SEND_F"
    RECV_F = "RECV_F"
    SEND_B = "SEND_B"
    RECV_B = "RECV_B"
    WAIT_F = "WAIT_F"
    WAIT_B = "WAIT_B"
    UNSHARD = "UNSHARD"
    RESHARD = "RESHARD"
    REDUCE_GRAD = "REDUCE_GRAD"


F, B, I, W = Kind.F, Kind.B, Kind.I, Kind.W  # noqa: E741
COMPUTES = frozenset({F, B, I, W})
SENDS = frozenset({Kind.SEND_F, Kind.SEND_B})
RECEIVES = frozenset({Kind.RECV_F, Kind.RECV_B})
WAITS = frozenset({Kind.WAIT_F, Kind.WAIT_B})
COLLECTIVES = frozenset({Kind.UNSHARD, Kind.RESHARD, Kind.REDUCE_GRAD})


class Action(NamedTuple):
    """One step of a rank. `stage` is on the rank that runs it: `1RECV_F0` receives what `0SEND_F0` sent."""

    stage: int
    kind: Kind
    microbatch: int | None = None

    def __repr__(self) -> str:
        return f"{self.stage}{self.kind}{'' if self.microbatch is None else self.microbatch}"


class Overlap(NamedTuple):
    """DualPipeV's pair. The two run in turn, and the transfers of each overlap the other's compute."""

    forward: Action
    backward: Action

    def __repr__(self) -> str:
        return f"({self.forward};{self.backward})OVERLAP_F_B"


Cell = Action | Overlap
Rows = tuple[tuple[Action, ...], ...]


def flatten(row: Iterable[Cell]) -> tuple[Action, ...]:
    """The row with each pair replaced by its two actions."""
    return tuple(action for cell in row for action in (cell if isinstance(cell, Overlap) else (cell,)))


def check_size(stages: int, microbatches: int) -> None:
    if stages * microbatches > MAX_SIZE:
        raise ScheduleError(
            f"{stages:,} stages times {microbatches:,} microbatches is past the limit of {MAX_SIZE:,} for a schedule."
        )
