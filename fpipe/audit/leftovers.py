"""Refuses a stage whose result depends on what another call has left in a captured list, dict or attribute.

To leave a value is no fault, as a log does. And the stage that reads it may run in another process, where it finds an
empty list. So all processes are told of the place, and each stage that can reach it runs once with NaN there.
A plain value, such as an integer, has no NaN and may be a cache. There the stage finds what another process would.
"""

import math
import operator
import pickle
import weakref
from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fpipe.audit import captures
from fpipe.audit.arrays import NUMPY, HeldArrays
from fpipe.audit.captures import MISSING, CapturePath, Captures, Holder
from fpipe.audit.snapshots import Change, Snapshot
from fpipe.core.packets import PLAIN
from fpipe.core.trees import Structure, flatten
from fpipe.errors import Error

_PLAIN_TYPES = type(None), bool, int, float, str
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
        return np.full(self.shape, number if self.dtype.kind in "fc" else 0, self.dtype)


class Leftover(NamedTuple):
    """A place where a stage leaves a new value in each call, and the form of that value."""

    stage: int
    path: CapturePath  # of the holder
    key: Hashable
    structure: Structure
    leaves: list[Any]
    plain: tuple[Any, Any] | None = None  # a plain value as it was before the call, and after it
    is_fill: bool = False  # whether it is left only once, in place of the first of `plain`

    @staticmethod
    def of(stage: int, change: Change) -> "Leftover":
        leaves, structure = flatten(change.new)
        return Leftover(stage, change.holder.path, change.key, structure, list(map(_decoy, leaves)))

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
        self.snapshots: weakref.WeakSet[Snapshot] = weakref.WeakSet()  # of each segment, as it began this step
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
        if not all(is_plain(change.new) or change.key is None for change in new.values()):
            return  # A plain value may be the key of a cache, and must not change without it.
        for change in new.values():
            is_counter = type(change.new) is int and change.new - 1 == (0 if change.old is MISSING else change.old)
            counts = appended and type(change.new) is float if change.key is None else not is_counter
            if counts and _place(change) not in self.known and self._is_shared(change):
                self._add(stage, change, (change.old if is_plain(change.old) else MISSING, change.new))

    def add_fills(self, stage: int, changes: Sequence[Change]) -> None:
        """Note the tensors and arrays that a call has put into empty places, and the flags that say so.

        A process whose stages leave such a place empty must not read it, since it would find nothing there.
        """
        if any(isinstance(leaf, Tensor | np.ndarray) for change in changes for leaf in change.leaves):
            for change in changes:
                was_empty = change.old is MISSING or is_plain(change.old)
                if was_empty and _place(change) not in self.known and self._is_shared(change):
                    self._add(stage, change, (change.old, None), is_fill=True)

    def _add(self, stage: int, change: Change, plain: tuple[Any, Any] | None = None, *, is_fill: bool = False) -> None:
        if len(self.known) >= _MOST:
            return
        leftover = self.known[_place(change)] = Leftover.of(stage, change)._replace(plain=plain, is_fill=is_fill)
        if self._is_shared(change):
            portable = leftover._replace(path=tuple(map(_portable, leftover.path)), key=_portable(change.key))
            with suppress(pickle.PickleError, AttributeError):  # a class that only this process has
                self.news.append(pickle.dumps((tuple(map(_portable, _place(change))), portable)))

    def _is_shared(self, change: Change) -> bool:
        """Whether several stages can reach the place."""
        node, key = change.holder.node, change.key
        if not any(captured.reaches(node, key) for captured in self._captured):  # not even the one that changed it
            self._captured = [captures.find({0: fn}) for fn in self._functions.values()]
        return sum(captured.reaches(node, key) for captured in self._captured) > 1

    def learn(self, news: Sequence[bytes]) -> None:
        self._captured = []
        self._learnt = learnt = dict(map(pickle.loads, news))
        self.known, self.news = learnt | self.known, [] if news else self.news

    def within(self, captured: Captures) -> list[tuple[Any, Leftover]]:
        """Those that some code can reach, with their holders."""
        found: dict[Hashable, tuple[Any, Leftover]] = {}
        for place, leftover in self.known.items():
            node = captures.follow(self._functions, leftover.path)
            if captured.reaches(node, leftover.key) and self._applies(place, node, leftover):
                # Stages reach one entry by many paths, and its plain stand-ins would take each other for real values.
                found.setdefault((id(node), leftover.key) if leftover.plain else place, (node, leftover))
        return list(found.values())

    def _applies(self, place: CapturePath, node: Any, leftover: Leftover) -> bool:
        if leftover.is_fill and leftover.plain:
            return not node if leftover.key is None else equals(captures.entry(node, leftover.key), leftover.plain[0])
        return place in self._learnt or not _may_be_set(node, leftover)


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
        node, leftover, number = self.node, self.leftover, self.number
        value = leftover.structure.unflatten([_made(leaf, number) for leaf in leftover.leaves])
        if isinstance(node, list | deque) and (type(leftover.key) is not int or leftover.key >= len(node)):
            node.append(value)
        else:
            assign(node, leftover.key, value)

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
        assign(self._node, self._key, self._value)

    def before_backward(self) -> None:
        self.before_stage()
        assign(self._node, self._key, self._own)


StandIn = _Computed | _Plain


def stand_in(node: Any, leftover: Leftover, number: float) -> StandIn:
    """A finite `number` shifts a plain value. NaN gives what another process would have there, perhaps nothing."""
    if leftover.plain is None or leftover.key is None or leftover.is_fill:
        return _Computed(node, leftover, number)
    old, new = leftover.plain
    other = old if equals(captures.entry(node, leftover.key), new) else new
    return _Plain(node, leftover.key, other if math.isnan(number) else shifted(new, int(number)))


@contextmanager
def restored(captured: Captures) -> Iterator[None]:
    """After this block, each holder has what it had before."""
    before = [(holder, _copy(holder)) for holder in captured.holders.values()]
    arrays = HeldArrays(captured)
    try:
        yield
    finally:
        arrays.restore()
        for holder, old in before:
            new = _copy(holder)
            if isinstance(old, dict):
                for key in new | old:
                    if (value := old.get(key, MISSING)) is not new.get(key, MISSING):
                        assign(holder.node, key, value)
            elif len(old) != len(new) or any(map(operator.is_not, old, new)):
                holder.node.clear()
                holder.node.extend(old)


def _copy(holder: Holder) -> Any:
    """All of a holder's entries, also if there are many."""
    if isinstance(holder.node, list | deque):
        return list(holder.node)
    is_dict = isinstance(holder.node, dict) and holder.names is None
    return dict(dict.items(holder.node)) if is_dict else holder.entries()


def assign(node: Any, key: Any, value: Any) -> None:
    """Set an entry of a holder's node, or remove it for MISSING."""
    is_container = isinstance(node, dict | list | deque)
    if type(node) is ContextVar:  # which cannot be unset
        node.set(None if value is MISSING else value)
    elif value is MISSING:
        with suppress(KeyError, AttributeError):
            node.__delitem__(key) if is_container else delattr(node, key)
    elif is_container:
        node[key] = value
    else:  # past the guard of a frozen class
        (setattr if isinstance(node, type) else object.__setattr__)(node, key, value)


def _place(change: Change) -> CapturePath:
    return *change.holder.path, None if isinstance(change.holder.node, list | deque) else change.key


def is_plain(value: Any) -> bool:
    """Whether this is None, a number, a string or a tuple of them."""
    return all(map(is_plain, value)) if type(value) in (tuple, torch.Size) else type(value) in _PLAIN_TYPES


def equals(value: Any, plain: Any) -> bool:
    """As `==`, which it spares a tensor or an array."""
    return value is plain or (is_plain(value) and value == plain)


def _may_be_set(node: Any, leftover: Leftover) -> bool:
    """Whether the caller may have put a plain value of its own there, as over a default that a stage has filled in."""
    if leftover.plain is None or leftover.key is None:
        return False
    return not any(equals(captures.entry(node, leftover.key), plain) for plain in leftover.plain)


def shifted(value: Any, by: int) -> Any:
    """A plain value, with `by` added to each of its numbers."""
    if isinstance(value, tuple):
        return type(value)(shifted(part, by) for part in value)
    return value + by if type(value) in (int, float) else value


def _decoy(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return _Decoy(leaf.shape, leaf.dtype, leaf.device.type)
    if isinstance(leaf, NUMPY):
        return _ArrayDecoy(leaf.shape, leaf.dtype)
    return leaf if isinstance(leaf, PLAIN) else None


def _made(leaf: Any, number: float) -> Any:
    if isinstance(leaf, _Decoy | _ArrayDecoy):
        return leaf.made(number)
    return number if type(leaf) is float else leaf


def _portable(key: Hashable) -> Hashable:
    return key if all(isinstance(part, PLAIN) for part in flatten(key)[0]) else repr(key)
