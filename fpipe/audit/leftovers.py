"""Refuses a stage whose result depends on what another call has left in a captured list, dict or attribute.

To leave a value is no fault, as a log does. And the stage that reads it may run in another process, where it finds an
empty list. So all processes are told of the place, and each stage that can reach it runs once with NaN there.
A plain value, such as an integer, has no NaN and may be a cache. There the stage finds what another process would.
"""

import copy
import math
import pickle
import weakref
from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fpipe.audit import captures
from fpipe.audit.backups import Backup
from fpipe.audit.captures import MISSING, CapturePath, Captures
from fpipe.audit.observer import storage_of
from fpipe.audit.snapshots import Change, Snapshot
from fpipe.core import places
from fpipe.core.packets import PLAIN
from fpipe.core.trees import Structure, flatten
from fpipe.errors import Error

_PLAIN_TYPES = type(None), bool, int, float, str, np.float32, np.float64, np.int32, np.int64
_MOST = 1024  # each new one may make a step run again
_MOST_CALLS = 3  # that add places to one dict. If more do, its keys are steps or examples.
_MOST_PLAIN = 8  # calls of a stage that leave plain values in new places, as a log with a name for each step does


class _Decoy(NamedTuple):
    """Stands for a tensor that was left."""

    shape: torch.Size
    dtype: torch.dtype
    device: str

    def made(self, number: float) -> Tensor:
        return torch.full(self.shape, number if self.dtype.is_floating_point else 0, device=self.device).to(self.dtype)


class _ArrayDecoy(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any

    def made(self, number: float) -> Any:
        return np.full(self.shape, number if self.dtype.kind in "fc" else 0, self.dtype)[()]


class _Exact(NamedTuple):
    """Stands for a value with a copy. That of a tensor is its bytes, since not every dtype can be unpickled."""

    value: Any
    form: _Decoy | None = None

    @staticmethod
    def of(leaf: Any) -> "_Exact":
        if not isinstance(leaf, Tensor):
            return _Exact(leaf)
        host = torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu").copy_(leaf.detach())
        return _Exact(host.view(-1).view(torch.uint8), _decoy(leaf))

    def made(self, number: float) -> Any:
        if self.form is None:
            return copy.copy(self.value)
        return self.value.to(self.form.device, copy=True).view(self.form.dtype).view(self.form.shape)


class Leftover(NamedTuple):
    """A place where a stage leaves a new value in each call, and the form of that value."""

    stage: int
    path: CapturePath  # of the holder
    key: Hashable
    structure: Structure
    leaves: list[Any]
    plain: tuple[Any, Any] | None = None  # a plain value as it was before the call, and after it

    @staticmethod
    def of(stage: int, change: Change, *, exact: bool = False) -> "Leftover":
        leaves, structure = flatten(change.new)
        return Leftover(
            stage, change.holder.path, change.key, structure, list(map(_Exact.of if exact else _decoy, leaves))
        )

    def portable(self) -> "Leftover":
        return self._replace(path=tuple(map(_portable, self.path)), key=_portable(self.key))

    def put(self, node: Any, number: float) -> None:
        """Give a holder a value of this form, which has `number` for all of its own."""
        value = self.structure.unflatten([_made(leaf, number) for leaf in self.leaves])
        if isinstance(node, list | deque) and (type(self.key) is not int or self.key >= len(node)):
            node.append(value)
        else:
            places.write(node, self.key, value)

    @property
    def name(self) -> str:
        keys = [key for key in (*self.path, self.key) if isinstance(key, str) and not key.startswith(("_", "cell_"))]
        return ".".join(keys) or "a container"


class Leftovers:
    """Those of one pipeline that this process knows of."""

    def __init__(self, functions: Sequence[Callable[..., Any]]) -> None:
        """`functions` has those of all the pipeline's stages."""
        self._functions = dict(enumerate(functions))
        self.known: dict[CapturePath, Leftover] = {}  # by the holder's path and the key, which is None for a whole list
        self.news: list[bytes] = []  # what the other processes have yet to `learn`
        self.snapshots: weakref.WeakSet[Snapshot] = weakref.WeakSet()  # of segments that have run since `catch_up`
        # The slots of what has changed along with a write in place. Without its flag, a set-up would write again.
        self.flags: set[Hashable] = set()
        self.changed: set[tuple[Hashable, ...]] = set()  # the slots that have changed in this run of the step
        self._calls: Counter[tuple[int, CapturePath]] = Counter()  # by stage and dict: those that have added places
        self._plain: set[Hashable] = set()  # the kinds of the changes that `add_plain` has met
        self._plain_calls: Counter[int] = Counter()  # by stage: those that had new kinds
        self._learnt: Collection[CapturePath] = ()  # the places for which this step runs again
        self._captured: list[Captures] = []  # by each stage, as far as this step has needed to know
        self._own: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def note_own(self, changes: Iterable[Change]) -> None:
        """Note the tensors that stages have put where none from outside was, as they do to begin a running total."""
        for change in changes:
            if isinstance(change.new, Tensor) and (not isinstance(change.old, Tensor) or self.is_own(change.old)):
                self._own[id(change.new)] = change.new

    def catch_up(self) -> None:
        """Note those of the calls so far in this step."""
        self.note_own(change for snapshot in self.snapshots for change in snapshot.changes())
        self.snapshots.clear()

    def is_own(self, value: Any) -> bool:
        return id(value) in self._own

    def add(self, left: Sequence[tuple[int, Change]]) -> None:
        """Note what stages of this process have left in one call."""
        holders = [(stage, captures.general(change.holder.path)) for stage, change in left]
        self._calls.update(set(holders))
        for holder, (stage, change) in zip(holders, left, strict=True):
            if change.holder.names is not None or self._calls[holder] <= _MOST_CALLS:
                self._add(stage, change)

    def add_plain(self, stage: int, changes: Sequence[Change], *, appended: bool) -> None:
        """Note the plain values that were left where another stage can read them. Most are logs and counters.

        `appended` says whether a float at the end of a list counts.
        """
        changes = [change for change in changes if not (is_plain(change.new) and equals(change.old, change.new))]
        new = {(stage, change.kind): change for change in changes if (stage, change.kind) not in self._plain}
        if not new or self._plain_calls[stage] == _MOST_PLAIN:
            return
        self._plain |= new.keys()
        self._plain_calls[stage] += 1
        if not all(change.key is None or (is_plain(change.new) and is_empty(change.old)) for change in new.values()):
            return  # A plain value may be the key of a cache, and must not change without it.
        for change in new.values():
            is_counter = type(change.new) is int and change.new - 1 == (0 if change.old is MISSING else change.old)
            counts = appended and isinstance(change.new, float | np.floating) if change.key is None else not is_counter
            if counts and change.slot not in self.flags and _place(change) not in self.known and self.is_shared(change):
                self._add(stage, change, (change.old, change.new))

    def _add(self, stage: int, change: Change, plain: tuple[Any, Any] | None = None) -> None:
        if len(self.known) >= _MOST:
            return
        leftover = self.known[_place(change)] = Leftover.of(stage, change)._replace(plain=plain)
        if self.is_shared(change):
            self.tell({tuple(map(_portable, _place(change))): leftover.portable()})

    def tell(self, item: Any) -> None:
        """Have the step run again, once all processes have learnt this."""
        with suppress(pickle.PickleError, AttributeError, TypeError):  # a class that only this process has
            self.news.append(pickle.dumps(item))

    def is_shared(self, change: Change) -> bool:
        """Whether several stages can reach the place."""
        node, key = change.holder.node, change.key
        if not any(captured.reaches(node, key) for captured in self._captured):  # not even the one that changed it
            self._captured = [captures.find({0: fn}) for fn in self._functions.values()]
        return sum(captured.reaches(node, key) for captured in self._captured) > 1

    def learn(self, news: Sequence[bytes]) -> list[Any]:
        """Returns what else the other processes have told."""
        told, own = {item: pickle.loads(item) for item in news}, set(self.news)
        learnt = {place: x for each in told.values() if type(each) is dict for place, x in each.items()}
        self._captured, self._learnt, self.changed = [], learnt, set()
        self.known, self.news = learnt | self.known, [] if news else self.news
        return [each for item, each in told.items() if type(each) is not dict and item not in own]

    def backup(self, stages: Iterable[int]) -> Backup:
        """Of what these stages capture."""
        found = [captures.find({0: self._functions[stage]}) for stage in stages if stage in self._functions]
        names = set[str]().union(*(captured.names for captured in found))
        holders = {key: x._replace(names=x.names and names) for each in found for key, x in each.holders.items()}
        return Backup(holders.values(), self.is_own)

    def follow(self, leftover: Leftover) -> Any:
        """Its holder in this process, or None."""
        return captures.follow(self._functions, leftover.path)

    def within(self, captured: Captures) -> list[tuple[Any, Leftover]]:
        """Those that some code can reach, with their holders."""
        found: dict[Hashable, tuple[Any, Leftover]] = {}
        for place, leftover in self.known.items():
            node = self.follow(leftover)
            if captured.reaches(node, leftover.key) and (place in self._learnt or not _may_be_set(node, leftover)):
                # Stages reach one entry by many paths, and its plain stand-ins would take each other for real values.
                found.setdefault((id(node), leftover.key) if leftover.plain else place, (node, leftover))
        return list(found.values())


def depends_on(leftovers: Iterable[Leftover]) -> Error:
    names = list({leftover.name: f"{leftover.name} by stage {leftover.stage}" for leftover in leftovers}.values())
    where = ", or ".join(names[:3]) or "in another process"
    return Error(
        f"A stage's result depends on a value that another call left in what it captures: {where}. "
        "Other ranks would not see it, and microbatches would mix. Pass it on in the activation, or keep it as state."
    )


class _Computed(NamedTuple):
    """Stands in with a value of the leftover's form, which has this `number` for all of its own."""

    node: Any
    leftover: Leftover
    number: float

    def before_stage(self) -> None:
        self.leftover.put(self.node, self.number)

    def before_backward(self) -> None:
        self.before_stage()


class _Plain:
    """Stands in with another plain value. A backward may read a setting from its own forward."""

    def __init__(self, node: Any, key: Hashable, value: Any) -> None:
        self._node, self._key, self._value = node, key, value
        self._own: Any = value  # what a stage has last put there
        self._has_begun = False

    def before_stage(self) -> None:
        if self._has_begun and (now := captures.entry(self._node, self._key)) is not self._value:
            self._own = now
        self._has_begun = True
        places.write(self._node, self._key, self._value)

    def before_backward(self) -> None:
        self.before_stage()
        places.write(self._node, self._key, self._own)


StandIn = _Computed | _Plain


def stand_in(node: Any, leftover: Leftover, number: float) -> StandIn:
    """A finite `number` shifts a plain value. NaN gives what another process would have there, perhaps nothing."""
    if leftover.plain is None or leftover.key is None:
        return _Computed(node, leftover, number)
    old, new = leftover.plain
    other = old if equals(captures.entry(node, leftover.key), new) else new
    return _Plain(node, leftover.key, other if math.isnan(number) else shifted(new, int(number)))


def _place(change: Change) -> CapturePath:
    return *change.holder.path, None if isinstance(change.holder.node, list | deque) else change.key


def is_plain(value: Any) -> bool:
    """Whether this is None, a number, a string or a tuple of them."""
    return all(map(is_plain, value)) if type(value) in (tuple, torch.Size) else type(value) in _PLAIN_TYPES


def is_empty(value: Any) -> bool:
    """Whether a place with this value holds no tensor or other object."""
    return value is MISSING or is_plain(value)


def equals(first: Any, second: Any) -> bool:
    """As `==` for plain values, and as `is` for others."""
    return first is second or (is_plain(first) and is_plain(second) and bool(first == second))


def _may_be_set(node: Any, leftover: Leftover) -> bool:
    """Whether the caller may have put a plain value of its own there, as over a default that a stage has filled in."""
    if leftover.plain is None or leftover.key is None:
        return False
    return not any(equals(captures.entry(node, leftover.key), plain) for plain in leftover.plain)


def shifted(value: Any, by: int) -> Any:
    """A plain value, with `by` added to each of its numbers."""
    if isinstance(value, tuple):
        return type(value)(shifted(part, by) for part in value)
    return value + by if type(value) in (int, float) or isinstance(value, np.number) else value


def can_travel(leaf: Any) -> bool:
    """Whether another process can be given this value."""
    if type(leaf) in (Tensor, torch.nn.Parameter):
        return storage_of(leaf) is not None
    return not leaf.dtype.hasobject if isinstance(leaf, np.ndarray) else isinstance(leaf, PLAIN)


def _decoy(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return _Decoy(leaf.shape, leaf.dtype, leaf.device.type)
    if isinstance(leaf, np.ndarray | np.number):
        return _ArrayDecoy(leaf.shape, leaf.dtype)
    return leaf if isinstance(leaf, PLAIN) else None


def _made(leaf: Any, number: float) -> Any:
    if isinstance(leaf, _Decoy | _ArrayDecoy | _Exact):
        return leaf.made(number)
    return number if type(leaf) is float else leaf


def _portable(key: Hashable) -> Hashable:
    return key if all(isinstance(part, PLAIN) for part in flatten(key)[0]) else repr(key)
