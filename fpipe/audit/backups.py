"""Takes back what an extra run does to the things that stages capture."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import numpy as np
from torch import Tensor

from fpipe.audit.captures import Captures, Holder, slot
from fpipe.audit.snapshots import Change
from fpipe.core import internals, places

_MOST_BYTES = 1 << 26  # of arrays, which may be a data set, and likewise of running totals


class HeldArrays:
    """What NumPy arrays hold at some time, beginning with the smallest. They have no versions."""

    def __init__(self, holders: Iterable[Holder]) -> None:
        entries = [(holder, *entry) for holder in holders for entry in holder.entries().items()]
        found = [(array, *entry) for entry in entries for array in _within(entry[-1]) if _may_be_written(array)]
        self._held = [(x[0].copy(), *x) for x in _affordable(found, lambda each: each[0].nbytes)]

    def changes(self) -> list[Change]:
        """Each write, as if the array had been assigned in place of one with its earlier values."""
        return [
            Change(holder, key, copy if value is array else value, value)
            for copy, array, holder, key, value in self._written()
        ]

    def restore(self) -> None:
        for copy, array, *_ in self._written():
            array[...] = copy

    def _written(self) -> list[tuple[Any, ...]]:
        return [(old, new, *at) for old, new, *at in self._held if old.shape == new.shape and not _alike(old, new)]


class Backup:
    """What some holders have now, with the contents of their arrays and sets, and of tensors that are totals."""

    def __init__(self, holders: Iterable[Holder], is_total: Callable[[Any], bool] = lambda _: False) -> None:
        self._held = [(holder, _read(holder)) for holder in holders]
        self._arrays = HeldArrays(holder for holder, _ in self._held)
        values = [value for holder, _ in self._held for value in holder.entries().values()]
        sets = {id(value): Holder(value, ()) for value in values if type(value) is set}
        self._held += [(holder, _read(holder)) for holder in sets.values()]
        held = {id(holder.node) for holder, _ in self._held}
        self._lengths = [(x, len(x)) for x in values if type(x) is list and id(x) not in held]  # of lists of tokens
        totals = _affordable(filter(is_total, values), lambda total: total.numel() * total.itemsize)
        self._totals: list[tuple[Tensor, int, Tensor]] = [(x, internals.version(x), x.detach().clone()) for x in totals]

    def restore(self, only: set[tuple[Hashable, ...]] | None = None) -> None:
        """With `only`, a holder's entries are set back only in these slots, and where they are new beside them."""
        nodes = {node for node, *_ in only or ()}
        self._arrays.restore()
        for items, length in self._lengths:
            del items[length:]
        for total, version, copy in self._totals:
            if internals.version(total) != version and total.shape == copy.shape:
                total.data.copy_(copy)
        for holder, before in self._held:
            for key, old in places.differences(_read(holder), before):
                is_new = old is places.MISSING and id(holder.node) in nodes
                if only is None or is_new or type(holder.node) is set or slot(holder.node, key) in only:
                    places.write(holder.node, key, old)


@contextmanager
def restored(captured: Captures, changes: Iterable[tuple[int, Change]] = ()) -> Iterator[None]:
    """After this block, each holder has what it had before. The tensors in a call's `changes` may be totals."""
    totals = {id(change.new) for _, change in changes if type(change.new) is Tensor}
    backup = Backup(captured.holders.values(), lambda value: id(value) in totals)
    try:
        yield
    finally:
        backup.restore()


def _affordable(items: Iterable[Any], size: Callable[[Any], int]) -> list[Any]:
    """The smallest, as long as their bytes are worth a copy."""
    ordered = sorted(items, key=size)
    return [item for item, total in zip(ordered, accumulate(map(size, ordered)), strict=True) if total <= _MOST_BYTES]


def _read(holder: Holder) -> dict[Any, Any]:
    """All of a holder's entries, also if there are many."""
    is_whole = holder.names is None and issubclass(type(holder.node), (dict, list, deque, set))
    return places.read(holder.node) if is_whole else holder.entries()


def _within(value: Any) -> Iterable[Any]:
    return tuple.__iter__(value) if issubclass(type(value), tuple) else [value]


def _may_be_written(value: Any) -> bool:
    return type(value) in (np.ndarray, np.memmap) and value.flags.writeable and not value.dtype.hasobject


def _alike(first: Any, second: Any) -> bool:
    return bool(first.tobytes() == second.tobytes())
