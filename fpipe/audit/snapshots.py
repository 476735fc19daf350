"""Tells what has changed among the things that stages capture.

A module has thousands of entries in small dicts, and every step looks at them. So they are read as one flat list.
"""

import operator
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import compress, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpipe.audit.captures import ATOMS, CHANGEABLE, CapturePath, Captures, Holder, general, slot
from fpipe.core import internals, keys
from fpipe.core.places import MISSING
from fpipe.core.trees import flatten

Entries = list[tuple[Holder, dict[Hashable, Any]]]


class Change(NamedTuple):
    """An entry that was assigned, changed in place or drawn from."""

    holder: Holder
    key: Hashable  # None for an entry that was appended to a list
    old: Any  # perhaps MISSING
    new: Any

    @property
    def place(self) -> CapturePath:
        return self.holder.place(self.key)

    @property
    def kind(self) -> CapturePath:
        """As `place`, but all keys that are added to one dict count as one, and so do all numbers."""
        return general(self.holder.path if self.old is MISSING and self.holder.names is None else self.place)

    @property
    def leaves(self) -> list[Any]:
        """Those of the new value."""
        with suppress(RecursionError):
            return flatten(self.new)[0]
        return []

    @property
    def slot(self) -> tuple[Hashable, ...]:
        return slot(self.holder.node, self.key)


class FlatDicts:
    """The keys of the holders that are dicts or classes. It serves for as long as none gains or loses a key."""

    def __init__(self, entries: Entries, others: list[Holder]) -> None:
        self.keys, self.others = [(holder, list(own)) for holder, own in entries], others
        self._views = [vars(x.node) if isinstance(x.node, type) else dict.keys(x.node) for x, _ in self.keys]
        self._sizes = list(map(len, self._views))
        self._getters = [_getter(holder.node) for holder, own in self.keys for _ in own]
        self._keys = [key for _, own in self.keys for key in own]
        # Only the end of a long dict is read, so it may lose an early key unseen, and gain one at the same size.
        self._ends = [(x.node, own[0]) for x, own in self.keys if x.names is None and len(own) < dict.__len__(x.node)]

    def read(self) -> list[Any] | None:
        """The values, or None if the keys are no longer these."""
        if list(map(len, self._views)) != self._sizes:
            return None
        if any(next(reversed(dict.keys(node)), MISSING) is not last for node, last in self._ends):
            return None
        values = list(map(operator.call, self._getters, self._keys, repeat(MISSING)))
        return None if any(map(operator.is_, values, repeat(MISSING))) else values


class Snapshot:
    """What the holders hold at some time. The `dicts` of an earlier snapshot of the same captures save time."""

    def __init__(self, captures: Captures, dicts: FlatDicts | None = None) -> None:
        if dicts is None or (values := dicts.read()) is None:
            dicts, values = _flattened(captures)
        self.dicts, self._values = dicts, values
        self._others = [(holder, holder.entries()) for holder in dicts.others]
        self._all = values + [value for _, held in self._others for value in held.values()]
        self._stamps = [(value, _stamp(value)) for value in self._of_kinds(lambda kind: issubclass(kind, CHANGEABLE))]

    @cached_property
    def entries(self) -> Entries:
        values = iter(self._values)
        return [(holder, dict(zip(own, values, strict=False))) for holder, own in self.dicts.keys] + self._others

    def objects(self) -> set[int]:
        """The ids of the values that may lead to other captures."""
        return set(map(id, self._of_kinds(lambda kind: not issubclass(kind, (Tensor, *ATOMS)))))

    def changes(self) -> Iterator[Change]:
        written = {id(value) for value, stamp in self._stamps if _stamp(value) != stamp}
        now = self.dicts.read()
        dicts_are_same = not written and now is not None and all(map(operator.is_, now, self._values))
        for holder, before in self._others if dicts_are_same else self.entries:
            for key, value in holder.entries().items():
                if (old := before.get(key, MISSING)) is not value or id(value) in written:
                    is_appended = key not in before and isinstance(holder.node, list | deque)
                    yield Change(holder, None if is_appended else key, old, value)

    def _of_kinds(self, is_wanted: Callable[[type], bool]) -> Iterator[Any]:
        wanted = set(filter(is_wanted, set(map(type, self._all))))
        return compress(self._all, map(wanted.__contains__, map(type, self._all)))


def _flattened(captures: Captures) -> tuple[FlatDicts, list[Any]]:
    """Keys and values are read together: another thread may remove a key, and one that has changed is not found."""
    holders = captures.holders.values()
    entries = [(x, x.entries()) for x in holders if issubclass(type(x.node), (dict, type))]
    others = [x for x in holders if not issubclass(type(x.node), (dict, type))]
    return FlatDicts(entries, others), [value for _, own in entries for value in own.values()]


def _getter(node: Any) -> Callable[[Any, Any], Any]:
    """A subclass's own `get` may do anything."""
    return vars(node).get if isinstance(node, type) else partial(dict.get, node)


def _stamp(value: Any) -> Any:
    """A value that a write to a tensor, a backward into a parameter or a draw from a generator changes."""
    if type(value) is torch.nn.Parameter and (grad := value.grad) is not None:
        return internals.version(value), id(grad), internals.version(grad)
    return internals.version(value) if issubclass(type(value), Tensor) else keys.states_of([value])
