"""The assignments that calls have made once, as to fill a cache, in this process and in the others."""

import zlib
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from fpipe.audit import captures, leftovers
from fpipe.audit.captures import Captures
from fpipe.audit.leftovers import Leftover, Leftovers
from fpipe.audit.snapshots import Change
from fpipe.core import internals, places
from fpipe.core.packets import PLAIN

_MOST_BYTES = 1 << 20  # of values that a process tells the others. Beyond that, they learn only shapes.
_READ = 1 << 20  # elements of an array, which may be a data set


class _Own(NamedTuple):
    """One that this process has made. `apply` takes it back."""

    stage: int
    change: Change
    length: int  # of a list, before this entry
    stamps: list[int]  # of its tensors and arrays

    @property
    def leftover(self) -> Leftover:
        return Leftover.of(self.stage, self.change)

    @property
    def is_intact(self) -> bool:
        """Whether it is as the call left it."""
        holder, key, _, new = self.change
        now = captures.entry(holder.node, self.length if key is None else key)
        return leftovers.equals(now, new) and _stamps(self.change) == self.stamps

    @property
    def is_data(self) -> bool:
        """Another object may have opened a file or started a thread, which a trial would do again."""
        return all(isinstance(leaf, (Tensor, nn.Module, *PLAIN)) for leaf in self.change.leaves)

    def apply(self) -> None:
        holder, key, old, _ = self.change
        if key is None:
            _shorten(holder.node, self.length)
        elif type(old) is Tensor:  # The trial may write to it.
            places.write(holder.node, key, old.clone())
        else:
            places.write(holder.node, key, old.copy() if type(old) is np.ndarray else old)


class _Foreign(NamedTuple):
    """One that another process has made. `apply` makes it here."""

    leftover: Leftover
    length: int  # of a list, before this entry
    was_empty: bool
    old: Any  # if it was empty: MISSING or a plain value
    node: Any = None  # in this process

    @property
    def is_empty(self) -> bool:
        if self.leftover.key is None:
            return len(self.node) <= self.length
        return self.was_empty and leftovers.equals(captures.entry(self.node, self.leftover.key), self.old)

    def apply(self) -> None:
        if self.leftover.key is None:
            _shorten(self.node, self.length)
        if self.leftover.key is not None or len(self.node) == self.length:
            self.leftover.put(self.node, np.nan)


class _Report(NamedTuple):
    """What one call has filled in another process."""

    fills: list[_Foreign]
    is_exact: bool  # whether they have their values, or stand-ins


class _Count(NamedTuple):
    """A counter that several stages can reach, in any process. `apply` counts on."""

    leftover: Leftover
    step: int
    node: Any = None  # in this process

    def apply(self) -> None:
        if type(now := captures.entry(self.node, self.leftover.key)) is int:
            places.write(self.node, self.leftover.key, now + self.step)


_News = list[_Own] | _Report | _Count


class Fills:
    """Those of one pipeline, by call: a table and the length that it is for make sense only together.

    Each is kept for its own step and the next, in which it is tried.
    """

    def __init__(self, known: Leftovers) -> None:
        self.count = 0  # of the calls so far
        self.logs: set[Hashable] = set()  # the slots that a call has changed again when it was repeated
        self._known, self._bytes_left = known, _MOST_BYTES
        self._latest: dict[int, _News] = {}  # by number
        self._earlier: dict[int, _News] = {}

    def begin_step(self) -> None:
        self._earlier, self._latest = self._latest, {}

    def add(self, fills: list[_Own]) -> None:
        """Note what one call has filled."""
        if fills:
            self.learn([fills])
        if any(fill.stamps for fill in fills):
            self._report([fill for fill in fills if self._known.is_shared(fill.change)])

    def add_counters(self, changes: Iterable[tuple[int, Change]]) -> None:
        for stage, change in changes:
            if type(change.old) is type(change.new) is int and self._known.is_shared(change):
                count = _Count(Leftover.of(stage, change).portable(), change.new - change.old)
                self.learn([count])
                self._known.tell(count)

    def renew(self, count: int, changes: Sequence[tuple[int, Change]]) -> bool:
        """Have those tried later that a call has replaced before their trial, as a running maximum may be."""
        slots = {change.slot for _, change in changes if not leftovers.equals(change.old, change.new)}
        earlier = [x for x in self._since(count) if type(x) is list and any(f.change.slot in slots for f in x)]
        if earlier and (fills := self.among([*((f.stage, f.change) for x in earlier for f in x), *changes])):
            self.learn([fills])
        return bool(earlier)

    def learn(self, news: Sequence[_News]) -> None:
        self._latest |= enumerate(news, self.count)
        self.count += len(news)

    def keep(self) -> None:
        """Keep all for one more step."""
        self._latest |= self._earlier

    def to_try(self, count: int, captured: Captures) -> tuple[list[_Own], list[_Foreign], list[_Count]]:
        """Those from this number on that some code can reach, in the order in which to apply them."""
        own: list[_Own] = []
        foreign: list[_Foreign] = []
        counts: list[_Count] = []
        for each in self._since(count):
            if isinstance(each, _Report):
                foreign += self._missed(each, captured)
            elif isinstance(each, _Count):
                node = self._known.follow(each.leftover)
                counts += [each._replace(node=node)] if captured.reaches(node, each.leftover.key) else []
            else:
                reached = [fill for fill in each if captured.reaches(fill.change.holder.node, fill.change.key)]
                own += reached if all(fill.is_intact and fill.is_data for fill in reached) else []
        return own[::-1], foreign, counts

    def among(self, changes: Iterable[tuple[int, Change]], *, with_flags: bool = False) -> list[_Own]:
        """The fills among a call's changes, which come with their stages. Several in one place count as one."""
        merged: dict[Hashable, tuple[int, Change]] = {}
        for index, (stage, change) in enumerate(changes):
            if change.slot not in self.logs and (with_flags or change.slot not in self._known.flags):
                place = index if change.key is None else (id(change.holder.node), change.key)
                merged[place] = stage, change._replace(old=merged.get(place, (stage, change))[1].old)
        assigned = [
            (stage, change) for stage, change in merged.values() if not leftovers.equals(change.old, change.new)
        ]
        to_come, fills = Counter(change.slot for _, change in assigned if change.key is None), []
        for stage, change in assigned:
            length = len(change.holder.node) - to_come[change.slot] if change.key is None else 0
            to_come[change.slot] -= change.key is None
            fills.append(_Own(stage, change, length, _stamps(change)))
        return fills

    def _since(self, count: int) -> list[_News]:
        return [each for number, each in (self._earlier | self._latest).items() if number >= count]

    def _report(self, fills: Sequence[_Own]) -> None:
        if not any(leftovers.is_empty(fill.change.old) for fill in fills):
            return
        leaves = [leaf for fill in fills for leaf in fill.change.leaves]
        size = sum(getattr(leaf, "nbytes", 0) for leaf in leaves if leftovers.can_travel(leaf))
        is_exact = size <= self._bytes_left and all(map(leftovers.can_travel, leaves))
        self._bytes_left -= size * is_exact
        told = [
            _Foreign(Leftover.of(stage, c, exact=is_exact).portable(), length, empty, c.old if empty else None)
            for stage, c, length, _ in fills
            for empty in [leftovers.is_empty(c.old)]
        ]
        self._known.tell(_Report(told, is_exact))

    def _missed(self, report: _Report, captured: Captures) -> list[_Foreign]:
        """Stand-ins must not replace a cache that this process has filled too."""
        found = [fill._replace(node=self._known.follow(fill.leftover)) for fill in report.fills]
        fills = [fill for fill in found if captured.reaches(fill.node, fill.leftover.key)]
        empty = [fill.is_empty for fill in fills if fill.was_empty]
        return fills if any(empty) and (report.is_exact or all(empty)) else []


def _shorten(items: Any, length: int) -> None:
    while len(items) > length:
        items.pop()


def _stamps(change: Change) -> list[int]:
    leaves = [leaf for leaf in change.leaves if isinstance(leaf, Tensor | np.ndarray)]
    return [
        internals.version(leaf) if isinstance(leaf, Tensor) else zlib.crc32(leaf.flat[:_READ].tobytes())
        for leaf in leaves
    ]
