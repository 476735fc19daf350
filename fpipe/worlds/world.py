"""What every world offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from fpipe.core import internals
from fpipe.errors import Error
from fpipe.runtime.effects import Effects, T
from fpipe.runtime.grid import Grid, Member

TIMEOUT = 600  # seconds
_NESTED = (
    "A call is under way in this world, and another cannot begin inside it, as from a signal handler, a stage or a "
    "second thread. Let a signal handler set a flag, and act on any(world.exchange(flag)) between steps."
)


class World(ABC):
    """The ranks that run a pipeline, and its replicas.

    `size` is the number of ranks in one pipeline, and `replicas` the number of pipelines. `rank` and `replica` place
    this process among them. `process` and `processes` are torchrun's RANK and WORLD_SIZE.
    """

    def __init__(self, grid: Grid, members: Sequence[Member], device: torch.device | None, timeout: float) -> None:
        self.grid, self.members, self.timeout = grid, tuple(members), timeout
        self.size, self.replicas = grid.ranks, grid.replicas
        self.process, self.rank, self.replica, _ = members[0]
        self.processes = len(grid.processes) // len(members)
        self.own_replicas = sorted({member.replica for member in members})  # those whose batch this process passes
        self.device = device or torch.get_default_device()
        self.target = device  # where parameters are moved to; None leaves them where they are
        self.background = ExitStack()  # Closing it waits for a save that is under way, and all do that together.
        self._in_call = self._communicating = False

    @contextmanager
    def guard(self) -> Iterator[None]:
        """One call, which all processes make. An exception in one of them ends it in all."""
        if self._in_call:
            raise Error(_NESTED)
        if internals.under_transform():
            raise Error(
                "This call cannot run under a torch.func transform. Use pipe(...) or pipe.loss, which can, or make "
                "the call outside the transformed function."
            )
        try:
            self._in_call = True
            with self._call():
                yield
        finally:
            self._in_call = False

    def run(self, programs: Sequence[Effects[T]]) -> list[T]:
        """Perform the effects of one program for each of `members`, and return their results."""
        with self._communication():
            return self._run(programs)

    def exchange(self, value: Any, label: str | None = None) -> list[Any]:
        """Swap a small picklable `value` with all processes, and return one from each.

        This is a call of its own, unless a `label` names it as a part of the one under way.
        """
        if internals.under_transform() and label is None:  # which would wrap the buffers
            with internals.without_transforms():
                return self.exchange(value)
        with self.guard() if label is None else nullcontext(), self._communication():
            return self._exchange(value, label or "world.exchange")

    def share_of(self, leaves: Sequence[Any], replica: int) -> Sequence[Any]:
        """What a process of one of `own_replicas` holds of sharded parameters, given this process's."""
        return leaves

    def joined(self, shares: Sequence[Tensor], like: Any) -> Tensor:
        """The inverse of `share_of`, for the values of one leaf."""
        return shares[0]

    def commit(self) -> None:  # noqa: B027
        """Promise, straight after an exchange, to run a program next. That spares it an exchange of its own.

        All processes must call this. An exception before that program's `Close` is then final.
        """

    @contextmanager
    def _communication(self) -> Iterator[None]:
        """Part of the call that is under way, or else a call of its own."""
        if self._communicating:
            raise Error(_NESTED)
        with nullcontext() if self._in_call else self.guard():
            try:
                self._communicating = True
                yield
            finally:
                self._communicating = False

    @abstractmethod
    def _call(self) -> AbstractContextManager[None]: ...

    @abstractmethod
    def _run(self, programs: Sequence[Effects[T]]) -> list[T]: ...

    @abstractmethod
    def _exchange(self, value: Any, label: str) -> list[Any]: ...

    def __repr__(self) -> str:
        return (
            f"<World of {self.size} ranks and {self.replicas} replicas: {self.grid.name(self.process)}, {self.device}>"
        )
