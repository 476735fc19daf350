"""Notices, in every step, a change to the tensors and generators that some stages capture."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from fpipe.audit.breaches import StageCall
from fpipe.audit.captures import Captures, Change, Path, Snapshot, may_change
from fpipe.audit.guards import Guard


class Tripwires:
    """A change may be harmless, as a cache's or a log's is. Only a watched call can tell, so each place trips once."""

    def __init__(self) -> None:
        self._captured = Captures({}, [], set())
        self._objects: set[int] | None = None  # the ids of what the holders held, but for tensors
        self._excused: set[Path] = set()
        self._trips_left = 32  # in case a log makes a new place in every step
        self._snapshot: Snapshot | None = None
        self._guard: Guard[Path] | None = None

    @property
    def is_armed(self) -> bool:
        return self._snapshot is not None

    @property
    def names(self) -> set[str]:
        """Those that the stages' code uses."""
        return self._captured.names

    def arm(self, call: StageCall, unversioned: frozenset[str]) -> None:
        """Before a step's first call. Values are compared too if the code has one of the `unversioned` names."""
        snapshot = Snapshot(self._captured)
        if _objects(snapshot) != self._objects:
            self._captured = call.captures()
            snapshot = Snapshot(self._captured)
        self._snapshot, self._objects = snapshot, _objects(snapshot)
        if not unversioned.isdisjoint(self.names):
            self._guard = Guard({path: x for path, x in self.entries() if isinstance(x, Tensor)}, by_norm=True)

    def disarm(self) -> None:
        self._snapshot = self._guard = None

    def entries(self) -> Iterator[tuple[Path, Any]]:
        """What the holders held when the step began, by path, unless the stages change it."""
        for holder, entries in self._snapshot.entries if self._snapshot else ():
            for key, value in entries.items():
                if _general(holder.place(key)) not in self._excused:
                    yield (*holder.path, key), value

    def excuse(self, changes: Iterable[Change]) -> None:
        """A watched call has made these changes."""
        for change in changes:
            self._excused |= {_general(change.place), _kind(change)}

    def tripped(self) -> bool:
        """Whether there has been a change in a new place."""
        if self._snapshot is None or not self._trips_left:
            return False
        news = [change for change in self._snapshot.changes() if _kind(change) not in self._excused]
        changes, written = [change for change in news if any(map(may_change, change.leaves))], set[Path]()
        if self._guard:
            self._guard.compare()
            written = set(map(_general, self._guard.changed())) - self._excused
        self.excuse(changes)
        self._excused |= written
        self._trips_left -= bool(changes or written)
        return bool(changes or written)


def _objects(snapshot: Snapshot) -> set[int]:
    return {key for key, value in snapshot.objects.items() if not issubclass(type(value), Tensor)}


def _kind(change: Change) -> Path:
    """All keys that are added to one dict count as one place."""
    return _general(change.holder.path if change.old is None and change.holder.names is None else change.place)


def _general(place: Path) -> Path:
    """A number in a path may be that of a step, as in `history[-1]`."""
    return tuple(key for key in place if type(key) is not int)
