"""Tells caches and counters, on which no result depends, from hidden state.

A counter changes again when its call is repeated, and the result must not. What stays as the first call left it must
be a cache: the next call of each stage that can reach it must give the same result without it.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from contextvars import copy_context
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from torch import Tensor

from fpipe.audit import captures, leftovers
from fpipe.audit.breaches import StageCall, Watched, another_result, differs
from fpipe.audit.leftovers import Leftover, Leftovers
from fpipe.audit.observer import Observer
from fpipe.audit.snapshots import Change, Snapshot
from fpipe.audit.spies import Spy
from fpipe.core import internals
from fpipe.core.trees import Tree
from fpipe.vjp.segments import Bound

_MOST_TRIALS = 8  # calls that change new places, as a log with a name for each step does


class Fill(NamedTuple):
    """An assignment that a call has made once."""

    stage: int
    change: Change
    versions: list[int]  # of its tensors
    length: int  # of a list, before the call appended to it

    @property
    def is_intact(self) -> bool:
        """Whether it is as the call left it."""
        holder, key, _, new = self.change
        if key is None:
            return bool(holder.node) and holder.node[-1] is new
        now = captures.entry(holder.node, key)
        is_same = leftovers.equals(now, new) if leftovers.is_plain(new) else now is new
        return is_same and _versions(self.change) == self.versions

    def undo(self) -> None:
        holder, key, old, _ = self.change
        if key is not None:
            leftovers.assign(holder.node, key, old)
        while key is None and len(holder.node) > self.length:
            holder.node.pop()


class Fills:
    """Those of one pipeline in this process. Each is kept for its own step and the next, in which it is tried."""

    def __init__(self, known: Leftovers) -> None:
        self.count = 0  # of all so far
        self._known = known
        self._latest: dict[int, Fill] = {}  # by number
        self._earlier: dict[int, Fill] = {}

    def begin_step(self) -> None:
        self._earlier, self._latest = self._latest, {}

    def add(self, stage: int, changes: Iterable[Change]) -> None:
        assigned = [change for change in changes if change.old is not change.new]
        self._known.add_fills(stage, assigned)
        appended = Counter(change.slot for change in assigned if change.key is None)
        for change in assigned:
            length = len(change.holder.node) - appended[change.slot] if change.key is None else 0
            self._latest[self.count] = Fill(stage, change, _versions(change), length)
            self.count += 1

    def keep(self) -> None:
        """Keep all for one more step."""
        self._latest |= self._earlier

    def since(self, count: int) -> list[Fill]:
        return [fill for number, fill in (self._earlier | self._latest).items() if number >= count and fill.is_intact]


class CacheCheck:
    """That of some neighbouring stages."""

    def __init__(self, fills: Fills) -> None:
        self._fills = fills
        self._fills_met = 0
        self._kinds: set[Hashable] = set()  # of the changes that have been tried
        self._trials_left = _MOST_TRIALS
        self._has_run = False

    @property
    def is_due(self) -> bool:
        return self._fills_met != self._fills.count

    def skip(self) -> None:
        """For stages that cannot run again on their own."""
        self._fills_met = self._fills.count

    def run(self, call: StageCall, first: Watched) -> None:
        """Make calls like `first`: without what others have filled, and after its own changes."""
        captured, count = first.captured, self._fills.count
        fills = [f for f in self._fills.since(self._fills_met) if captured.reaches(f.change.holder.node, f.change.key)]
        if fills and _trial(call, first, fills).differs:
            self._fills.keep()  # in case the caller goes on
            raise leftovers.depends_on(Leftover.of(fill.stage, fill.change) for fill in fills)
        kinds = {(stage, change.kind) for stage, change in first.changes}
        if self._trials_left and (kinds - self._kinds or not (captured.is_whole or self._has_run)):
            trial = _trial(call, first, [])
            if trial.differs:
                raise another_result(first.changes)
            for stage, changes in groupby(first.changes, itemgetter(0)):
                self._fills.add(stage, [change for _, change in changes if change.slot not in trial.slots])
            self._kinds |= kinds
            self._trials_left -= 1
        self._fills_met, self._has_run = count, True


class _Trial(NamedTuple):
    differs: bool
    slots: set[Hashable]  # that it changed


def _trial(call: StageCall, first: Watched, undone: Sequence[Fill]) -> _Trial:
    """A failure is no evidence: a set-up may refuse to run twice, and a log may be full."""

    def before_stage(bound: Bound, activation: Tree) -> None:
        for fill in reversed(undone):
            fill.undo()
        observer.enter(bound, activation)

    _, record, x, context, states = call.copied()
    captured, observer = call.captures(), Observer(call.bounds, context)
    with leftovers.restored(captured):
        snapshot = Snapshot(captured)
        try:
            with Spy(observer):
                y, _ = copy_context().run(record, x, context, states, before_stage)
        except Exception:
            return _Trial(False, {change.slot for _, change in first.changes})
        finally:
            observer.undo_writes()
        return _Trial(differs(first, y), {change.slot for change in snapshot.changes()})


def _versions(change: Change) -> list[int]:
    return [internals.version(leaf) for leaf in change.leaves if isinstance(leaf, Tensor)]
