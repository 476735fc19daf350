"""Notices, in every step, a change to what some stages capture, and a write that raises no version counter."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.parameter import is_lazy

from fpipe.audit.breaches import StageCall
from fpipe.audit.captures import CapturePath, Captures, general, may_change
from fpipe.audit.fills import Fills
from fpipe.audit.guards import Guard, changed_in_place, named_batch, named_parameters
from fpipe.audit.leftovers import Leftovers
from fpipe.audit.snapshots import Change, FlatDicts, Snapshot

_UNVERSIONED = frozenset({"data", "numpy", "asarray", "data_ptr", "batch_norm", "instance_norm"})
_LARGE = 1 << 20  # bytes of an array that are not worth reading in every step
_HUGE = 1 << 22  # elements of a captured tensor that are not, as in a data set


class Tripwires:
    """A change to a captured value may be harmless, as a cache's is. Only a watched call can tell, so each trips once.

    Tensors are compared by value only if the stages' code names a way around their versions. Arrays always are.
    """

    def __init__(self, leftovers: Leftovers, fills: Fills) -> None:
        self._leftovers, self._fills = leftovers, fills
        self.captured = Captures({}, [], set())
        self.guards_batch = False
        self._objects: set[int] | None = None  # the ids of what the holders held, but for tensors
        self._dicts: FlatDicts | None = None
        self._by_value = False
        self._stage = 0  # the first
        self._excused: set[CapturePath] = set()
        self._trips_left = 32  # in case a log makes a new place in every step
        # These last for one step.
        self._snapshot: Snapshot | None = None
        self._captures: Guard[CapturePath] | None = None
        self._arguments: list[Guard[str]] = []  # of the parameters, and then of each microbatch

    @property
    def is_armed(self) -> bool:
        return self._snapshot is not None

    def arm(self, call: StageCall, *, thorough: bool) -> None:
        """Before a step's first call, and before the others if this `guards_batch`. `thorough` reads large arrays."""
        if is_first := self._snapshot is None:
            self._snapshot = Snapshot(self.captured, self._dicts)
            if self._snapshot.objects() != self._objects:
                self.captured, self._stage = call.captures(), call.bounds[0].number
                self._snapshot = Snapshot(self.captured)
                self._objects, self._by_value = self._snapshot.objects(), bool(_UNVERSIONED & self.captured.names)
            self._dicts = self._snapshot.dicts
            if self._by_value:
                self._captures = Guard(dict(self.entries(_is_worth_reading)), by_norm=True)
        if thorough or self.guards_batch or self._by_value:
            if is_first:
                self._guard(named_parameters(call.bounds), thorough, by_norm=True)
            self._guard(named_batch(call.context.batch), thorough, by_norm=False)

    def note_call(self) -> None:
        """It may begin a running total, which the next watched call of any stage must know of."""
        if self._snapshot:
            self._leftovers.snapshots.add(self._snapshot)

    def compare_parameters(self) -> None:
        """After a step's first call. Gathered shards are gone when the step ends."""
        if self._arguments:
            self._arguments[0].compare()

    def check_arguments(self, *, sharded: bool) -> None:
        """Raise if a parameter or the batch has changed."""
        for guard in self._arguments:
            if not (sharded and guard.by_norm):
                guard.compare()
            for name in guard.changed():
                raise changed_in_place(name)

    def disarm(self) -> None:
        self._snapshot, self._captures, self._arguments = None, None, []

    def entries(self, is_wanted: Callable[[Any], bool]) -> Iterator[tuple[CapturePath, Any]]:
        """What the holders held when the step began, by path, unless the stages change it."""
        for holder, entries in self._snapshot.entries if self._snapshot else ():
            for key, value in entries.items():
                if is_wanted(value) and general(holder.place(key)) not in self._excused:
                    yield (*holder.path, key), value

    def excuse(self, changes: Iterable[Change]) -> None:
        """A watched call has made these changes."""
        for change in changes:
            self._excused |= {general(change.place), change.kind}

    def tripped(self) -> bool:
        """Whether a tensor or a generator has changed in a new place."""
        found = list(self._snapshot.changes()) if self._snapshot else []
        self._leftovers.note_own(found)
        self._leftovers.changed.update(change.slot for change in found)
        news = [change for change in found if change.kind not in self._excused and self._trips_left]
        changes, written = [change for change in news if any(map(may_change, change.leaves))], set[CapturePath]()
        if self._captures and self._trips_left:
            self._captures.compare()
            written = set(map(general, self._captures.changed())) - self._excused
        if written or any(change.old is change.new for change in changes):
            self._leftovers.flags.update(change.slot for change in found)
        self._leftovers.add_plain(self._stage, found, appended=True)
        if changes:
            self._fills.add(self._fills.among((self._stage, change) for change in found))
        self.excuse(changes)
        self._excused |= written
        self._trips_left -= bool(changes or written)
        return bool(changes or written)

    def _guard(self, values: Mapping[str, Any], thorough: bool, *, by_norm: bool) -> None:
        def is_guarded(value: Any) -> bool:
            return (thorough or value.nbytes < _LARGE) if type(value) is np.ndarray else self._by_value

        guarded = {name: value for name, value in values.items() if is_guarded(value)}
        self.guards_batch |= bool(guarded)
        self._arguments.append(Guard(guarded, by_norm=by_norm))


def _is_worth_reading(value: Any) -> bool:
    return isinstance(value, Tensor) and not is_lazy(value) and value.numel() <= _HUGE
