"""What a rank asks of its world. Peers and groups are process numbers, and labels are for messages."""

from collections.abc import Generator
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from fpipe.core.packets import Packet
from fpipe.errors import Error

Group = tuple[int, ...]


class TransferError(Error):
    """A value cannot be sent, or cannot be rebuilt where it arrives."""


# A world throws these into the program, which can go on: the effect was not posted or, if it is a Wait, is complete.
RECOVERABLE = torch.OutOfMemoryError, TransferError


class Open(NamedTuple):
    """Announces what follows: how many packets each (source, target) carries, and the groups that run collectives.

    All processes yield it together, each with the edges and groups that it is part of. Until `Close`, the others count
    on this process, so an exception that leaves its program ends the job. Answers nothing.
    """

    edges: dict[tuple[int, int], int]
    groups: frozenset[Group] = frozenset()
    keep: bool = True  # whether new connections stay open for later calls
    host_only: bool = False  # whether the packets have no device tensors


class Expect(NamedTuple):
    """Announces one more packet from the peer than `Open` has. Answers nothing."""

    peer: int


class Close(NamedTuple):
    """Ends the transfers that `Open` announced, on the device too. Answers nothing."""


class Compute(NamedTuple):
    """The rank is about to compute. Answers nothing."""

    label: object


class Failed(NamedTuple):
    """The rank has given up the step, and will only finish its transfers. Answers nothing."""

    error: Exception | None  # None if it began on another rank
    may_block_others: bool  # The stages that it skips may have collectives of their own, which others wait in.


class Send(NamedTuple):
    """Posts a packet, or None to say that the step has failed. Answers a ticket."""

    peer: int
    packet: Packet | None
    label: object


class Recv(NamedTuple):
    """Posts the receive for the peer's next packet. Answers a ticket."""

    peer: int
    label: object


class Collective(NamedTuple):
    """Posts a collective that fills `tensor`. Answers a ticket.

    A broadcast comes from the process `root`. An all-gather fills a row per member, each from its `source`, and a
    reduce-scatter sums this member's row of every `source`.
    """

    op: Literal["all_reduce", "all_gather", "reduce_scatter", "broadcast"]
    group: Group
    tensor: Tensor
    label: object
    source: Tensor | None = None
    root: int = 0


class Wait(NamedTuple):
    """Completes a ticket, which must happen exactly once. Answers what was sent if the ticket is a receive's."""

    ticket: Any
    label: object


class Exchange(NamedTuple):
    """Swaps a small object with every process. Answers a list with one from each, with tensors on the host."""

    value: Any
    label: str  # the same on all processes


Effect = Open | Expect | Close | Compute | Failed | Send | Recv | Collective | Wait | Exchange
T = TypeVar("T")
Effects = Generator[Effect, Any, T]
