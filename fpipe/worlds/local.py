"""All ranks in one process, as a strict model of NCCL.

Nothing is buffered: a post blocks its rank until the partners post too, and transfers match in order, without tags.
Whatever runs here cannot deadlock on a transport that is more forgiving.
"""

import pickle
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fpipe.core import internals
from fpipe.core.packets import Packet
from fpipe.errors import Error
from fpipe.runtime.effects import Collective, Effects, Exchange, Group, Recv, Send, T, Wait
from fpipe.runtime.grid import Grid
from fpipe.runtime.weights import shard_of
from fpipe.worlds import wire
from fpipe.worlds.world import TIMEOUT, World

Post = Send | Recv | Collective | Exchange


@contextmanager
def local(ranks: int, *, replicas: int = 1, device: torch.device | str | None = None) -> Iterator[World]:
    """A world that is all in this process, which has every leaf and passes the batch of all replicas together.

    Args:
        ranks: The number of ranks in one pipeline.
        replicas: The number of data-parallel copies of the pipeline.
        device: Where to run. By default, the parameters stay where they are.

    >>> with local(4, replicas=2) as world:
    ...     world.size, world.replicas, world.processes
    (4, 2, 1)
    """
    if not all(isinstance(count, int) and count >= 1 for count in (ranks, replicas)):
        raise Error(f"A world needs at least one rank and one replica, not {ranks!r} and {replicas!r}.")
    world = LocalWorld(ranks, replicas, None if device is None else torch.empty(0, device=device).device)
    with world.background:
        yield world


class LocalWorld(World):
    def __init__(self, ranks: int, replicas: int, device: torch.device | None, timeout: float = TIMEOUT) -> None:
        grid = Grid(ranks, replicas, 1, tuple(range(ranks * replicas)))
        super().__init__(grid, [grid.member(process) for process in grid.processes], device, timeout)

    def share_of(self, leaves: Sequence[Any], replica: int) -> Sequence[Any]:
        return [shard_of(leaf, replica, self.replicas) if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def joined(self, shares: Sequence[Tensor], like: Any) -> Tensor:
        return torch.cat(list(shares)).view(like.shape)

    def _run(self, programs: Sequence[Effects[T]]) -> list[T]:
        return _Simulation(self.grid, programs).finish()

    def _exchange(self, value: Any, label: str) -> list[Any]:
        return [value]

    def _call(self) -> AbstractContextManager[None]:
        return nullcontext()


@dataclass(eq=False)
class _LocalTicket:
    owner: int
    label: object
    watched: list[tuple[weakref.ref[Tensor], int]]  # what must not change before the wait
    packet: Any = None
    delivery: tuple[Tensor, Tensor] | None = None  # a collective's buffer, and what the wait puts there


class _Simulation:
    def __init__(self, grid: Grid, programs: Sequence[Effects[Any]]) -> None:
        self._grid, self._programs = grid, programs
        self._answers: dict[int, Any] = dict.fromkeys(range(len(programs)))  # for the ranks that can go on
        self._blocked: dict[int, Post] = {}
        self._open: set[_LocalTicket] = set()
        self._results: dict[int, Any] = {}

    def finish(self) -> list[Any]:
        while self._answers:
            self._advance(next(iter(self._answers)))
        if self._blocked:
            raise Error(self._deadlock())
        if self._open:
            left = sorted(f"{ticket.label} on {self._grid.name(ticket.owner)}" for ticket in self._open)
            raise Error(f"Nothing waited for {', '.join(left)}.")
        return [self._results[process] for process in range(len(self._programs))]

    def _advance(self, me: int) -> None:
        try:
            effect = self._programs[me].send(self._answers.pop(me))
        except StopIteration as stop:
            self._results[me] = stop.value
            return
        if isinstance(effect, Post):
            self._blocked[me] = effect
            if not self._absent(me):
                self._meet({process: self._blocked.pop(process) for process in self._party(me)})
        else:
            self._answers[me] = self._wait(me, effect) if isinstance(effect, Wait) else None

    def _party(self, me: int) -> Group:
        post = self._blocked[me]
        if isinstance(post, Send | Recv):
            return (me, post.peer) if isinstance(post, Send) else (post.peer, me)
        return post.group if isinstance(post, Collective) else self._grid.processes

    def _absent(self, me: int) -> list[int]:
        """The partners that have not come to this rank's post."""
        party, kind = self._party(me), type(self._blocked[me])
        kinds = (Send, Recv) if kind in (Send, Recv) else (kind,)
        return [p for p in party if not isinstance(self._blocked.get(p), kinds) or self._party(p) != party]

    def _meet(self, posts: dict[int, Any]) -> None:
        first, post = next(iter(posts.items()))
        if isinstance(post, Exchange):
            said = [wire.dumps(post.value) for post in posts.values()]
            self._answers |= {process: list(map(pickle.loads, said)) for process in posts}
        elif isinstance(post, Send):
            self._issue(first, post.label, post.packet.tensors if post.packet else ())
            self._issue(post.peer, posts[post.peer].label, ()).packet = _delivered(post.packet)
        else:
            for (process, post), result in zip(posts.items(), _collect(posts), strict=True):
                if post.op != "broadcast" or process != post.root:  # so that reading too early shows
                    post.tensor.view(-1).view(torch.uint8).fill_(255)
                    delivery = post.tensor, result
                else:
                    delivery = None
                held = [tensor for tensor in (post.tensor, post.source) if tensor is not None]
                self._issue(process, post.label, held).delivery = delivery

    def _issue(self, owner: int, label: object, tensors: Sequence[Tensor]) -> _LocalTicket:
        ticket = _LocalTicket(owner, label, [(weakref.ref(tensor), internals.version(tensor)) for tensor in tensors])
        self._open.add(ticket)
        self._answers[owner] = ticket
        return ticket

    def _wait(self, me: int, effect: Wait) -> Any:
        ticket = effect.ticket
        if ticket not in self._open:
            raise Error(f"In {effect.label}, {self._grid.name(me)} waits for {ticket.label} a second time.")
        self._open.remove(ticket)
        for reference, version in ticket.watched:
            if (tensor := reference()) is not None and internals.version(tensor) != version:
                raise Error(wire.changed_in_flight(effect.label))
        if ticket.delivery:
            ticket.delivery[0].copy_(ticket.delivery[1])
        packet, ticket.packet, ticket.delivery = ticket.packet, None, None
        return packet

    def _deadlock(self) -> str:
        path = [min(self._blocked)]
        while path[-1] in self._blocked and path[-1] not in path[:-1]:
            path.append(self._absent(path[-1])[0])
        name = self._grid.name
        cycle = path[path.index(path[-1]) :] if path[-1] in self._blocked else path
        steps = [f"{name(p)} waits in {self._blocked[p].label} for {name(q)}" for p, q in pairwise(cycle)]
        return f"Deadlock: {'; '.join(steps)}{'' if path[-1] in self._blocked else ', which has finished'}."


def _delivered(packet: Packet | None) -> Packet | None:
    """A copy that has been through the wire format."""
    tensors = packet.tensors if packet else ()
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
    host, sent = wire.encode(packet, device)
    arrival = wire.make_room(host, device)
    for target, source in zip(arrival.tensors, sent, strict=True):
        target.copy_(source)
    return wire.decode(arrival, device)


def _collect(posts: dict[int, Collective]) -> list[Tensor]:
    """What a collective gives each of its members."""
    if len({(post.op, post.root, post.tensor.shape, post.tensor.dtype) for post in posts.values()}) > 1:
        found = ", ".join(f"{p.op} of {p.tensor.dtype} {tuple(p.tensor.shape)} in {p.label}" for p in posts.values())
        raise Error(f"The collectives of a group do not match: {found}.")
    first = next(iter(posts.values()))
    if first.op == "broadcast":
        return [posts[first.root].tensor.clone()] * len(posts)
    given = torch.stack([post.tensor if post.source is None else post.source for post in posts.values()])
    if first.op == "reduce_scatter":
        return list(given.sum(0))
    return [given if first.op == "all_gather" else given.sum(0)] * len(posts)
