"""The actions that a program is made of."""

from enum import StrEnum
from typing import NamedTuple

from fpipe.errors import Error

MAX_SIZE = 2**21
"""The most that stages times microbatches may be: 1,024 ranks of two stages with 1,024 microbatches."""


class ScheduleError(Error):
    """A program cannot be read or cannot run."""


class Kind(StrEnum):
    """The built-in kinds of action. B is always the whole backward; I and W are always its input and weight halves."""

    F = "F"
    B = "B"
    I = "I"  # noqa: E741
    W = "W"
    R = "R"  # the forward again, so that F need hold only its input
    OFFLOAD = "OFFLOAD"  # what F holds goes to the host
    FETCH = "FETCH"  # and comes back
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
R, OFFLOAD, FETCH = Kind.R, Kind.OFFLOAD, Kind.FETCH
SENDS = frozenset({Kind.SEND_F, Kind.SEND_B})
RECEIVES = frozenset({Kind.RECV_F, Kind.RECV_B})
WAITS = frozenset({Kind.WAIT_F, Kind.WAIT_B})
COLLECTIVES = frozenset({Kind.UNSHARD, Kind.RESHARD, Kind.REDUCE_GRAD})
_COMMUNICATION = SENDS | RECEIVES | WAITS | COLLECTIVES


class Action(NamedTuple):
    """One step of a rank. `stage` is on the rank that runs it: `1RECV_F0` receives what `0SEND_F0` sent."""

    stage: int
    kind: str  # a `Kind`, or the name of a kind of the user's
    microbatch: int | None = None

    @property
    def is_compute(self) -> bool:
        """Whether it takes the rank's time: anything but a transfer or a collective."""
        return self.kind not in _COMMUNICATION

    def __repr__(self) -> str:
        return f"{self.stage}{self.kind}{'' if self.microbatch is None else self.microbatch}"


class Overlap(NamedTuple):
    """PyTorch's way to write two actions in one cell. It is notation only: they run in turn, as any two do."""

    forward: Action
    backward: Action

    def __repr__(self) -> str:
        return f"({self.forward};{self.backward})OVERLAP_F_B"


Cell = Action | Overlap
Rows = tuple[tuple[Action, ...], ...]


def check_size(stages: int, microbatches: int) -> None:
    if stages * microbatches > MAX_SIZE:
        raise ScheduleError(
            f"{stages:,} stages times {microbatches:,} microbatches is past the limit of {MAX_SIZE:,} for a schedule."
        )
