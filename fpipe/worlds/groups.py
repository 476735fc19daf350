"""One process's process groups: how they open, close and break.

They are built on the job's store, not through `new_group`, so that only their members take part.
"""

import os
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist

from fpipe.core import internals
from fpipe.core.keys import derive
from fpipe.runtime.effects import Group
from fpipe.runtime.grid import Grid
from fpipe.worlds.waiter import Waiter

_BLOCKS_OF_AN_EDGE = 4  # A receive holds its thread blocks while it waits, and computes cannot use them.
_CLOSING_SECONDS = 10
_UNUSED_TAG = (1 << 31) - 1
_NCCL_SETTINGS = {
    # After an error, abort the communicator and leave the process alive, to raise an exception that names the cause.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",
    # The warning is about sends that share a communicator. Here, each edge has its own.
    "TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING": "0",
}


class JobSettings(NamedTuple):
    grid: Grid
    process: int
    device: torch.device
    timeout: float
    mesh: Any
    address: str  # this process's, on the network that joins the hosts
    environment: Mapping[str, str]  # what makes gloo use that network
    owns_default_group: bool  # whether `connect` made it, and will destroy it


class GroupKey(NamedTuple):
    """Names a group. "host" has all processes, on gloo. An "edge" carries device tensors from one to another."""

    kind: Literal["host", "edge", "collective"]
    members: Group


class Groups:
    def __init__(self, store: dist.Store, settings: JobSettings, waiter: Waiter) -> None:
        self._store, self._settings, self._waiter = store, settings, waiter
        self._open: dict[GroupKey, Any] = {}
        self._openings: Counter[GroupKey] = Counter()
        self._order = partial(place_in_order, settings.grid)
        self._aborts: list[threading.Thread] = []
        self._token = torch.zeros(1, device=settings.device)  # made now, so that no opening runs out of memory

    def __getitem__(self, key: GroupKey) -> Any:
        return self._open[key]

    def open(self, keys: Iterable[GroupKey]) -> list[GroupKey]:
        """Open those that are not open yet, and return them."""
        new = sorted(set(keys) - self._open.keys(), key=self._order)
        for key in new:
            self._waiter.call(partial(self._create, key))
        return new

    def close(self, keys: Iterable[GroupKey] | None = None) -> None:
        """Shut down these groups, or all. Their other members do the same, and nothing is in flight."""
        for key in sorted(self._open if keys is None else keys, key=self._order):
            self._waiter.call(self._open[key].shutdown)
            del self._open[key]

    def check(self) -> None:
        """NCCL's watchdog aborts a communicator that has failed, and the device then goes on with unfilled buffers."""
        for key, group in self._open.items():
            if group.name() == "nccl" and (error := group.get_error()) != type(error).SUCCESS:
                raise RuntimeError(f"NCCL reports {error.name} between the processes {key.members}.")

    def sever(self, *, torchs_too: bool) -> None:
        """Break all groups, from any thread, and perhaps those of `torch.distributed` as well."""
        groups = [(group, group.name()) for group in list(self._open.values())]
        groups += [(group, dist.get_backend_config(group)) for group in internals.process_groups() if torchs_too]
        for group, backends in groups:
            if "gloo" in backends:
                _sever_gloo(group)
            if "nccl" in backends:  # Each on its own thread: aborting one waits for the kernels of the others.
                self._aborts.append(threading.Thread(target=group.abort, name="fpipe-abort", daemon=True))
                self._aborts[-1].start()

    def abandon(self) -> None:
        """Let go of severed groups. Threads that are still in torch when Python shuts down would abort the process."""
        deadline = time.monotonic() + _CLOSING_SECONDS
        for thread in self._aborts:
            thread.join(deadline - time.monotonic())
        # Dropping a gloo group waits for a collective that was cut off half-way, which may never end.
        dropping = threading.Thread(target=self._open.clear, name="fpipe-close", daemon=True)
        dropping.start()
        dropping.join(1)

    @cached_property
    def _nccl_store(self) -> dist.Store:
        """A connection of its own: an opening that never ends would hold up NCCL's other users of a shared one."""
        return self._store.clone()  # type: ignore[attr-defined, no-any-return]

    def _create(self, key: GroupKey) -> None:
        settings = self._settings
        self._openings[key] += 1
        name = f"fpipe-{key.kind}-{derive(*key.members):x}-{self._openings[key]}"
        on_gloo = key.kind == "host" or settings.device.type == "cpu"
        store = dist.PrefixStore(name, self._store if on_gloo else self._nccl_store)
        place = store, key.members.index(settings.process), len(key.members)
        # The alarm keeps the timeout. torch's own is a last resort, longer than all stages can take in turn.
        patience = timedelta(seconds=min(1e8, 60 + 4 * settings.grid.ranks * settings.timeout))
        if on_gloo:
            with environment(settings.environment), _threads_that_do_not_preempt():
                self._open[key] = dist.ProcessGroupGloo(*place, patience)
            if key.kind == "collective":  # or one member may be done and close it, while another is still connecting
                self._open[key].allreduce([self._token]).wait()
        else:
            store.set_timeout(patience)
            torch.cuda.empty_cache()  # NCCL allocates past torch's cache.
            self._open[key] = _nccl_group(place, _nccl_options(key, name, patience), settings.device)
            self._warm_up(key)

    def _warm_up(self, key: GroupKey) -> None:
        """NCCL connects two devices at their first transfer, which blocks the host."""
        group, token = self._open[key], [self._token]
        with torch.cuda.stream(torch.cuda.Stream()):
            if key.kind == "collective":
                group.allreduce(token).wait()
            else:
                (group.send(token, 1, 0) if group.rank() == 0 else group.recv(token, 0, 0)).wait()
            torch.cuda.current_stream().synchronize()


def place_in_order(grid: Grid, key: GroupKey) -> tuple[Any, ...]:
    """Opening a group blocks the host, so all processes keep one order. In it, a ring of edges takes four rounds."""
    if key.kind != "edge":
        return key.kind, key.members
    source, target = (grid.member(process).rank for process in key.members)
    ahead, behind = (target - source) % grid.ranks, (source - target) % grid.ranks
    first = source if ahead <= behind else target
    return key.kind, min(ahead, behind), first % 2, ahead <= behind, key.members


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """torch reads some settings of a group from the environment alone, as it builds the group."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _nccl_options(key: GroupKey, name: str, patience: timedelta) -> Any:
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options(is_high_priority_stream=True)
    options.group_name, options.global_ranks_in_group = name, list(key.members)  # for torch's flight recorder
    internals.set_timeout(options, patience)
    if key.kind == "edge":
        options.config.max_ctas = _BLOCKS_OF_AN_EDGE
    return options


def _nccl_group(place: tuple[dist.Store, int, int], options: Any, device: torch.device) -> Any:
    nccl: Any = dist.ProcessGroupNCCL
    with environment(_NCCL_SETTINGS):
        group = nccl(*place, options)
    group.eager_connect_single_device(device)
    return group


def _sever_gloo(group: Any) -> None:
    """gloo's `abort` does nothing, but a wait that times out closes its connection."""
    for peer in range(group.size()):
        if peer != group.rank():
            with suppress(RuntimeError):
                group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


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
