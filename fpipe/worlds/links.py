"""One process's connections, and the effects performed on them. This is the only place that uses process groups.

The groups are built on the job's store, not through `new_group`, so only their members take part, and they can be
dropped and built again after a failure.
"""

import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fpipe.interpreter.effects import Collective, Effect, Exchange, Group, Open, Recv, Send, Wait
from fpipe.interpreter.grid import Grid
from fpipe.stages.keys import derive
from fpipe.worlds import wire
from fpipe.worlds.alarm import Alarm, sever
from fpipe.worlds.channel import Inlet, Outlet, Posted
from fpipe.worlds.waiter import Waiter

_PACKETS, _EXCHANGES = range(2)


class Settings(NamedTuple):
    grid: Grid
    process: int
    device: torch.device
    timeout: float
    mesh: Any
    # Whether tensors travel on a group per edge, apart from their headers, as NCCL needs.
    apart: bool


class _Ticket(NamedTuple):
    peer: int | None
    works: Sequence[tuple[Any, int]]  # with the bytes that each moves on the host
    posted: Posted | None = None  # a host buffer that is on its way
    host: Tensor | None = None
    rest: Tensor | None = None


class Links:
    def __init__(self, store: dist.Store, settings: Settings) -> None:
        self._store, self._settings = store, settings
        self._me, self._count = settings.process, len(settings.grid.processes)
        self._groups: dict[tuple[str, Group], Any] = {}
        self.doing: tuple[object, int | None, float | None] = ("no call", None, None)  # what, for whom, waiting since
        everyone = tuple(range(self._count))
        host = self._groups["host", everyone] = self._create("host", everyone, "gloo")
        self._waiter = waiter = Waiter()
        self.leaving = False
        self._outlet = cache(lambda peer, lane: Outlet(host, peer, lane))
        self._inlet = cache(lambda peer, lane: Inlet(host, peer, lane, waiter))
        self._apart: Callable[[Tensor], bool] = wire.on_device
        if settings.apart and settings.device.type == "cpu":
            self._apart = lambda _: True
        self.alarm = Alarm(self._create("alarm", everyone, "gloo"), settings.grid.name, self.status, self._sever)

    def status(self) -> str:
        label, peer, since = self.doing
        if since is None:
            return f"was in {label}"
        return f"was waiting for {'the others' if peer is None else self._settings.grid.name(peer)} in {label}"

    def close(self) -> None:
        self.alarm.close()
        self._waiter.close()
        if self.alarm.report is None:
            for group in self._groups.values():
                group.shutdown()
            self._groups.clear()
        else:  # Dropping a group waits for a collective that was cut off half-way.
            threading.Thread(target=self._groups.clear, daemon=True).start()

    def perform(self, effect: Effect) -> Any:
        match effect:
            case Wait(ticket, label):
                self.doing = label, ticket.peer, time.monotonic()
                return self._wait(ticket)
            case Send(peer, packet, label):
                host, rest = wire.encode(packet, self._apart)
                self.doing = label, peer, time.monotonic()
                works = self._outlet(peer, _PACKETS).post(host)
                if rest is not None:
                    works.append((self._groups["edge", (self._me, peer)].send([rest], 1, 0), _on_host(rest)))
                return _Ticket(peer, works)
            case Recv(peer, label):
                self.doing = label, peer, time.monotonic()
                return self._receive(peer)
            case Collective():
                self.doing = effect.label, None, time.monotonic()
                return _Ticket(None, [(self._collective(effect), _on_host(effect.tensor) * len(effect.group))])
            case Exchange(value, label):
                return self._exchange(value, label)
            case Open(edges, groups):
                self.doing = "the opening of connections", None, time.monotonic()
                return self._open(edges, groups)

    def _receive(self, peer: int) -> _Ticket:
        inlet = self._inlet(peer, _PACKETS)
        posted = inlet.post()
        if not self._settings.apart:
            return _Ticket(peer, (), posted)
        # The header comes from the sender's host, which runs ahead of its device, so no device is synchronised.
        host = inlet.take(posted)
        if not (size := wire.sizes(host)[2]):
            return _Ticket(peer, (), None, host)
        rest = torch.empty(size, dtype=torch.uint8, device=self._settings.device)
        work = self._groups["edge", (peer, self._me)].recv([rest], 0, 0)
        return _Ticket(peer, [(work, _on_host(rest))], None, host, rest)

    def _wait(self, ticket: _Ticket) -> Any:
        for work in ticket.works:
            self._waiter.wait(*work)
        host = self._inlet(ticket.peer, _PACKETS).take(ticket.posted) if ticket.posted else ticket.host
        return None if host is None else wire.decode(host, ticket.rest, self._settings.mesh)

    def _collective(self, effect: Collective) -> Any:
        group, tensor = self._groups["group", effect.group], effect.tensor
        if effect.op == "broadcast":
            return group.broadcast(_bytes(tensor), effect.group.index(effect.root))
        if effect.source is None:
            return group.allreduce([_real(tensor)])
        if effect.op == "all_gather":
            return group.allgather([list(map(_bytes, tensor))], [_bytes(effect.source)])
        return group.reduce_scatter([_real(tensor)], [list(map(_real, effect.source))])

    def _exchange(self, value: Any, label: object) -> list[Any]:
        """Bruck's all-gather: what each process knows doubles in every round. gloo's own is far slower."""
        self._drain(label)
        known = [wire.dumps(value)]
        while (distance := len(known)) < self._count:
            source, target = (self._me + distance) % self._count, (self._me - distance) % self._count
            self.doing = label, source, time.monotonic()
            inlet = self._inlet(source, _EXCHANGES)
            inlet.expect(1)
            works = self._outlet(target, _EXCHANGES).post(wire.frame(pickle.dumps(known[: self._count - distance])))
            known += pickle.loads(wire.header_of(inlet.take(inlet.post())))
            self.doing = label, target, self.doing[2]
            for work in works:
                self._waiter.wait(*work)
        return [pickle.loads(known[(process - self._me) % self._count]) for process in range(self._count)]

    def _drain(self, label: object) -> None:
        """Let the device finish its work, in a wait that the alarm and the timeout can end."""
        if self._settings.device.type == "cuda":
            self.doing = label, None, (start := time.monotonic())
            done = torch.cuda.current_stream(self._settings.device).record_event()
            while not done.query():
                if self.alarm.report or time.monotonic() - start > self._settings.timeout:
                    raise RuntimeError("The device did not finish.")
                time.sleep(0)

    def _open(self, edges: dict[tuple[int, int], int], groups: frozenset[Group]) -> None:
        # NCCL blocks the host at a communicator's first use, so all ranks make and use theirs in one order.
        wanted = [("group", group) for group in groups] + [("edge", edge) for edge in edges if self._settings.apart]
        for kind, members in sorted(set(wanted) - set(self._groups)):
            device = self._settings.device
            group = self._create(kind, members, "nccl" if device.type == "cuda" else "gloo")
            self._groups[kind, members] = group
            token = [torch.zeros(1, device=device)]
            if kind == "group":
                group.allreduce(token).wait()
            else:
                (group.send(token, 1, 0) if group.rank() == 0 else group.recv(token, 0, 0)).wait()
            self._drain("the opening of connections")
        for (source, target), count in edges.items():
            if source == self._me:
                self._outlet(target, _PACKETS).resize()
            else:
                self._inlet(source, _PACKETS).resize()
                self._inlet(source, _PACKETS).expect(count)

    def _create(self, kind: str, members: Group, backend: str) -> Any:
        store = dist.PrefixStore(f"{kind}{derive(*members)}", self._store)
        rank, timeout = members.index(self._me), timedelta(seconds=self._settings.timeout)
        if backend == "gloo":
            with _threads_that_do_not_preempt():
                return dist.ProcessGroupGloo(store, rank, len(members), timeout)
        # NCCL's watchdog ends the process at its timeout. The alarm, which raises an error, gets to go first.
        nccl: Any = dist.ProcessGroupNCCL
        return nccl(store, rank, len(members), timeout + timedelta(seconds=30))

    def _sever(self) -> None:
        self._waiter.close()
        groups, mesh = list(self._groups.values()), self._settings.mesh
        if self._settings.grid.lanes > 1 and not self.leaving:  # a stage may be waiting in a collective of its own
            groups += [mesh.get_group(name) for name in set(mesh.mesh_dim_names) - {"pp", "dp"}]
        for group in groups:
            sever(group)


@contextmanager
def _threads_that_do_not_preempt() -> Iterator[None]:
    """Threads started in here get Linux's batch policy.

    gloo's socket thread spins on a lock that a send holds. With every core busy, it would preempt the sender and spin
    for a whole time slice.
    """
    with ExitStack() as stack:
        with suppress(AttributeError, OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _on_host(tensor: Tensor) -> int:
    """A wait on NCCL orders the calling thread's stream, and does not block."""
    return tensor.nbytes if tensor.is_cpu else 0


def _bytes(tensor: Tensor) -> Tensor:
    """Not every dtype has a mapping in NCCL or gloo."""
    return tensor.view(-1).view(torch.uint8)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
