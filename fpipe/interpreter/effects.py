"""What a rank asks of its world. Peers and groups are process numbers, and labels are for messages."""

from collections.abc import Generator
from typing import Any, Literal, NamedTuple, TypeVar

from torch import Tensor

from fpipe.stages.packets import Packet

Group = tuple[int, ...]


class Open(NamedTuple):
    """Announces what follows: how many packets each (source, target) carries, and the groups that run collectives.

    It has every edge and group that this rank is part of. Answers nothing.
    """

    edges: dict[tuple[int, int], int]
    groups: frozenset[Group] = frozenset()


class Compute(NamedTuple):
    """The rank is about to compute. Answers nothing."""

    label: object


class Send(NamedTuple):
    """Posts a packet. Answers a ticket."""

    peer: int
    packet: Packet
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
    """Completes a ticket, which must happen exactly once. Answers the packet if the ticket is a receive's."""

    ticket: Any
    label: object


class Exchange(NamedTuple):
    """Swaps a small object with every process. Answers a list with one from each, with tensors on the host."""

    value: Any
    label: object


Effect = Open | Compute | Send | Recv | Collective | Wait | Exchange
T = TypeVar("T")
Effects = Generator[Effect, Any, T]
