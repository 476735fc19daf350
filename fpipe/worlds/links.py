"""Performs one process's effects on its process groups.

A packet's header always goes from host to host, over gloo, with the packet's host tensors. Each of its device tensors
follows on the NCCL communicator of that edge.
"""

import pickle
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fpipe.core import internals
from fpipe.core.packets import Packet
from fpipe.runtime.effects import Close, Collective, Effect, Expect, Open, Recv, Send, TransferError, Wait
from fpipe.worlds import wire
from fpipe.worlds.alarm import Alarm
from fpipe.worlds.channel import Inlet, Outlet, Posted
from fpipe.worlds.groups import GroupKey, Groups, JobSettings
from fpipe.worlds.rendezvous import join_ring
from fpipe.worlds.waiter import Waiter

_PACKETS, _EXCHANGES = range(2)
_IMPATIENT_SECONDS = 30


class _Doing(NamedTuple):
    label: object
    waiting: bool
    peer: int | None  # the one that is waited for; None for a group
    number: int  # rises with each change


class _Ticket(NamedTuple):
    peer: int | None
    works: Sequence[tuple[Any, int]]  # with the bytes that each moves on the host
    posted: Posted | None = None  # a host buffer that is on its way
    arrival: wire.Arrival | None = None  # a header that has come, and its device tensors, which are on their way
    sent: Sequence[tuple[Tensor, int]] = ()  # device tensors that NCCL is reading, with their versions


class Links:
    def __init__(self, store: dist.Store, settings: JobSettings) -> None:
        self._settings, self._me, self._count = settings, settings.process, len(settings.grid.processes)
        self._doing = _Doing("fp.connect()", True, None, 0)
        self._on_gpu = settings.device.type == "cuda"
        self._receiving = torch.cuda.Stream(settings.device) if self._on_gpu else None
        self._transferring = False  # between an Open and its Close
        self._failure, self._timeout = "", settings.timeout  # for the call that is under way
        self._temporary: list[GroupKey] = []
        self._headers: dict[int, Tensor] = {}  # by peer: one whose tensors have found no memory yet
        self._waiter = waiter = Waiter()
        if self._on_gpu:  # or that thread would make a context on the first GPU
            waiter.call(partial(torch.cuda.set_device, settings.device))
        self._groups = groups = Groups(store, settings, waiter)
        self._host = host = GroupKey("host", tuple(range(self._count)))
        self._outlet = cache(lambda peer, purpose: Outlet(groups[host], peer, purpose))
        self._inlet = cache(lambda peer, purpose: Inlet(groups[host], peer, purpose, waiter))
        self.alarm = Alarm(join_ring(store, settings), settings, self)

    # What the alarm asks.

    def progress(self) -> int:
        return self._doing.number

    def waiting(self) -> bool:
        # A stage may wait too: in a collective of its own, or for the transfers that are queued on its device.
        return self._doing.waiting or self._transferring

    def timeout(self) -> float:
        return self._timeout

    def status(self) -> str:
        label, waiting, peer, _ = self._doing
        if not waiting:
            return f"was in {label}{self._failure}"
        whom = "the others" if peer is None else self._settings.grid.name(peer)
        return f"was waiting for {whom} in {label}{self._failure}"

    def sever(self) -> None:
        self._waiter.close()
        # torch's own groups break too where they could be waited in, unless they outlive this world and are idle.
        self._groups.sever(torchs_too=self._transferring or self._settings.owns_default_group)

    # What the world asks.

    def begin(self, label: object) -> None:
        """Note that the process begins work of its own."""
        self._doing = _Doing(label, False, None, self._doing.number + 1)

    def end_call(self) -> None:
        self._failure, self._timeout = "", self._settings.timeout
        self.begin("no call")

    def note_failure(self, summary: str | None, *, impatient: bool) -> None:
        """The step has failed. If others may wait for this process in vain, do not make them wait for long."""
        self._failure = f", after it raised {summary[:1000]}" if summary else ""
        self._timeout = min(self._timeout, _IMPATIENT_SECONDS) if impatient else self._timeout

    def perform(self, effect: Effect) -> Any:
        match effect:
            case Wait(ticket, label):
                self._begin_wait(label, ticket.peer)
                return self._wait(ticket, label)
            case Send(peer, packet, label):
                self._begin_wait(label, peer)
                return self._send(peer, packet)
            case Recv(peer, label):
                self._begin_wait(label, peer)
                return self._receive(peer)
            case Collective():
                self._begin_wait(effect.label)
                return _Ticket(None, [(self._collective(effect), _on_host(effect.tensor) * len(effect.group))])
            case Open():
                self._begin_wait("the opening of connections")
                return self._open(effect)
            case Expect(peer):
                return self._inlet(peer, _PACKETS).expect(1)
            case Close():
                self._begin_wait("the end of its transfers")
                return self._finish()

    def exchange(self, value: Any, label: str) -> list[Any]:
        """Bruck's all-gather: what each process knows doubles in every round. gloo's own is far slower."""
        self._begin_wait(label)
        self._groups.open([self._host])
        known = [value]
        while (distance := len(known)) < self._count:
            source, target = (self._me + distance) % self._count, (self._me - distance) % self._count
            self._begin_wait(label, source)
            inlet = self._inlet(source, _EXCHANGES)
            inlet.expect(1)
            works = self._outlet(target, _EXCHANGES).post(wire.frame(pickle.dumps(known[: self._count - distance])))
            known += pickle.loads(wire.header_of(inlet.take(inlet.post())))
            self._begin_wait(label, target)
            for work in works:
                self._waiter.wait(*work)
        self.begin(label)
        return [known[(process - self._me) % self._count] for process in range(self._count)]

    def close(self) -> None:
        if self.alarm.report is None:
            self._begin_wait("the closing of connections")
            with suppress(RuntimeError):  # Every call has ended, so a neighbour's failure no longer matters.
                self._groups.close()
        self.alarm.close()
        self._outlet.cache_clear()
        self._inlet.cache_clear()
        self._waiter.close()
        self._groups.abandon()
        self._waiter.join(1)

    def _begin_wait(self, label: object, peer: int | None = None) -> None:
        self._doing = _Doing(label, True, peer, self._doing.number + 1)

    def _open(self, effect: Open) -> None:
        self._transferring = True
        edges = effect.edges if self._on_gpu and not effect.host_only else ()
        keys = [GroupKey("collective", group) for group in effect.groups] + [GroupKey("edge", edge) for edge in edges]
        opened = self._groups.open(keys)
        self._temporary = [] if effect.keep else opened
        for (source, target), count in effect.edges.items():
            if source == self._me:
                self._outlet(target, _PACKETS).resize()
            else:
                self._inlet(source, _PACKETS).resize()
                self._inlet(source, _PACKETS).expect(count)

    def _finish(self) -> None:
        """A wait on NCCL only orders the stream, so the device has yet to show that the transfers succeed."""
        if self._on_gpu:
            self._waiter.call(torch.cuda.current_stream(self._settings.device).record_event().synchronize)
            self._groups.check()
        self._groups.close(self._temporary)
        if self.alarm.report is not None:
            raise RuntimeError("The transfers were aborted.")
        self._transferring = False
        self.begin("the end of a call")

    def _send(self, peer: int, packet: Packet | None) -> _Ticket:
        host, tensors = wire.encode(packet, self._settings.device)
        # The device's sends go first. Once the header has left, the peer's device waits for them.
        edge = GroupKey("edge", (self._me, peer))
        works = [(self._groups[edge].send([_bytes(tensor)], 1, 0), 0) for tensor in tensors]
        works += self._outlet(peer, _PACKETS).post(host)
        return _Ticket(peer, works, sent=[(tensor, internals.version(tensor)) for tensor in tensors])

    def _receive(self, peer: int) -> _Ticket:
        inlet = self._inlet(peer, _PACKETS)
        if self._receiving is None:
            return _Ticket(peer, (), inlet.post())
        # The header comes from the sender's host, which runs ahead of its device, so no device is synchronised.
        if peer not in self._headers:
            self._headers[peer] = inlet.take(inlet.post())
        computing, edge = torch.cuda.current_stream(self._settings.device), GroupKey("edge", (peer, self._me))
        # A receive waits for all that is queued on the stream that posts it. This stream has no computes.
        with self._receiving:
            arrival = wire.make_room(self._headers[peer], self._settings.device)
            del self._headers[peer]
            works = [(self._groups[edge].recv([_bytes(tensor)], 0, 0), 0) for tensor in arrival.tensors]
        for tensor in arrival.tensors:
            tensor.record_stream(computing)
        return _Ticket(peer, works, arrival=arrival)

    def _wait(self, ticket: _Ticket, label: object) -> Packet | None:
        for work in ticket.works:
            self._waiter.wait(*work)
        if any(internals.version(tensor) != version for tensor, version in ticket.sent):
            raise TransferError(wire.changed_in_flight(label))
        arrival, device = ticket.arrival, self._settings.device
        if ticket.posted:
            arrival = wire.make_room(self._inlet(ticket.peer, _PACKETS).take(ticket.posted), device)
        return arrival and wire.decode(arrival, device, self._settings.mesh)

    def _collective(self, effect: Collective) -> Any:
        group, tensor = self._groups[GroupKey("collective", effect.group)], effect.tensor
        if effect.op == "broadcast":
            return group.broadcast(_bytes(tensor), effect.group.index(effect.root))
        if effect.source is None:
            return group.allreduce([_real(tensor)])
        if effect.op == "all_gather":
            return internals.all_gather(group, _bytes(tensor), _bytes(effect.source))
        return internals.reduce_scatter(group, _real(tensor).view(-1), _real(effect.source).view(-1))


def _on_host(tensor: Tensor) -> int:
    """A wait on NCCL orders the calling thread's stream, and does not block."""
    return tensor.nbytes if tensor.is_cpu else 0


def _bytes(dense: Tensor) -> Tensor:
    """A tensor's memory. Not every dtype has a mapping in NCCL or gloo."""
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
