"""Tells caches and counters, on which no result depends, from hidden state.

A counter changes again when its call is repeated, and no stage's result may follow it. What stays as the first call
left it must be a cache: the next call of each stage that can reach it must give the same result without it. In a
process that has left the place empty, that call must give the same result with it.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import copy_context
from functools import partial
from typing import NamedTuple

from torch import Tensor

from fpipe.audit import counts, leftovers
from fpipe.audit.backups import HeldArrays, restored
from fpipe.audit.breaches import StageCall, Watched, another_result, differs
from fpipe.audit.captures import Captures, may_change, slot
from fpipe.audit.fills import Fills
from fpipe.audit.leftovers import Leftover
from fpipe.audit.observer import Observer, storage_of
from fpipe.audit.probes import gradients, gradients_differ
from fpipe.audit.snapshots import Change, Snapshot
from fpipe.audit.spies import Spy
from fpipe.core import jitted, places
from fpipe.core.trees import Tree
from fpipe.vjp.segments import Bound

_MOST_TRIALS = 8  # calls that change new places, as a log with a name for each step does


class CacheCheck:
    """That of some neighbouring stages."""

    def __init__(self, fills: Fills) -> None:
        self.reads_count = False  # from a counter, a log or an iterator; looked for only under jit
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
        """Make calls like `first`: without what others have filled, with what is filled elsewhere, and after it."""
        if call.context.is_second_run:  # What the first run has set from this microbatch would pass for a cache.
            return
        captured, count = first.captured, self._fills.count
        own, foreign, counters = self._fills.to_try(self._fills_met, captured)
        slots = _slots(first)
        for fills in own, foreign, [x for x in counters if slot(x.node, x.leftover.key) not in slots]:
            if fills and _trial(call, first, [fill.apply for fill in fills]).differs:
                self._fills.keep()  # in case the caller goes on
                raise leftovers.depends_on(fill.leftover for fill in fills)
        if jitted.under_jit() and counts.advances_an_iterator(captured):
            self._leave_jit(call, call.bounds[0].number, "it or a later stage of its slot may advance an iterator")
        writes = _as_assignments(call, first)
        kinds = {(stage, change.kind) for stage, change in (*first.changes, *writes)}
        # jit's further calls would use up a file or a queue, which no snapshot shows.
        is_traced = jitted.under_jit() and not self.reads_count
        must_repeat = not self._has_run and (is_traced or not captured.is_whole)
        if self._trials_left and (kinds - self._kinds or must_repeat):
            self._repeat(call, first, writes)
            self._kinds |= kinds
            self._trials_left -= 1
        elif self._trials_left:
            self._trials_left -= self._fills.renew(self._fills_met, first.changes)
        self._fills_met, self._has_run = count, True

    def _repeat(self, call: StageCall, first: Watched, writes: Sequence[tuple[int, Change]]) -> None:
        trial = _trial(call, first, [], closely=True)
        if trial.differs:
            raise another_result(first.changes)
        counters = [(n, c) for n, c in first.changes if c.slot in trial.slots and _has_counted(c)]
        if counters and first.code and _gradients_move(call, first):
            raise leftovers.depends_on(Leftover.of(*each) for each in counters)
        numbers = [change for _, change in counters if change.key is not None]
        with_tensors = {id(c.holder.node) for _, c in first.changes if any(map(may_change, c.leaves))}
        logs = [log for log in trial.resized if id(log.new) not in with_tensors]  # jit notices the others itself
        if jitted.under_jit() and not self.reads_count and _looks_at(call, first, numbers, logs):
            moving = [*numbers, *logs]
            names = " or ".join(dict.fromkeys(Leftover.of(0, change._replace(new=0)).name for change in moving))
            self._leave_jit(call, moving[0].holder.path[0], f"it reads {names}, which changes with each call")
        self._fills.logs |= trial.slots
        fills = self._fills.among([*writes, *first.changes], with_flags=bool(writes))
        # A set-up that is taken back must happen again. Else its flag is out of sight, and the writes cannot be tried.
        if writes and _trial(call, first, iter([fill.apply for fill in reversed(fills)])).differs:
            fills = self._fills.among(first.changes)
        self._fills.add(fills)
        self._fills.add_counters(counters)

    def note_backward(self, call: StageCall, changes: Sequence[Change]) -> None:
        """A replay would not make these changes either, and the forward or the backward may read them."""
        counters = (change for change in changes if type(change.new) is int and change.key is not None)
        if jitted.under_jit() and (counter := next(filter(_has_counted, counters), None)):
            self._leave_jit(call, counter.holder.path[0], f"its backward counts in {Leftover.of(0, counter).name}")

    def _leave_jit(self, call: StageCall, number: Hashable, reason: str) -> None:
        bound = next((bound for bound in call.bounds if bound.number == number), call.bounds[0])
        if not self.reads_count:
            jitted.warn_eager(bound.number, bound.stage.name, reason)
        self.reads_count = True


class _Trial(NamedTuple):
    differs: bool
    slots: set[Hashable]  # that it changed
    resized: Sequence[Change] = ()  # under jit: the containers that it made longer or shorter
    failed: bool = False


def _trial(call: StageCall, first: Watched, edits: Iterable[Callable[[], None]], *, closely: bool = False) -> _Trial:
    """A call with `edits` made before each stage. Those of an iterator are made only before the first.

    A failure is no evidence: a set-up may refuse to run twice, and a log may be full.
    """

    def before_stage(bound: Bound, activation: Tree) -> None:
        for edit in edits:
            edit()
        observer.enter(bound, activation)

    _, record, x, context, states = call.copied()
    captured, observer = call.captures(), Observer(call.bounds, context, x.tensors)
    with restored(captured, first.changes):
        snapshot, arrays = Snapshot(captured), HeldArrays(captured.holders.values())
        lengths = [(each, len(each.new)) for each in _containers(captured)] if jitted.under_jit() else []
        try:
            with Spy(observer):
                y, _ = copy_context().run(record, x, context, states, before_stage)
        except Exception:
            return _Trial(False, _slots(first), failed=True)
        finally:
            observer.undo_writes()
        changes = [c for c in (*snapshot.changes(), *arrays.changes()) if not _is_idle(c)]
        resized = [container for container, length in lengths if len(container.new) != length]
        return _Trial(differs(first, y, closely=closely), {change.slot for change in changes}, resized)


def _as_assignments(call: StageCall, first: Watched) -> list[tuple[int, Change]]:
    """Each write to a captured tensor, as if that had been assigned in place of one with its earlier values.

    There are none unless all can be taken back in this way: each tensor must be small, and held in one place.
    """
    writes = []
    for storage, memory in first.written.items():
        held = [
            Change(holder, key, memory.earlier(value), value)
            for holder in first.captured.holders.values()
            for key, value in holder.entries().items()
            if isinstance(value, Tensor) and (id(value) in memory.views or storage_of(value) is storage)
        ]
        if len(held) != 1 or held[0].old is None:
            return []
        writes.append((call.bounds[-1].number, held[0]))
    return writes


def _is_idle(change: Change) -> bool:
    return leftovers.is_plain(change.new) and leftovers.equals(change.old, change.new)


def _slots(call: Watched) -> set[Hashable]:
    return {change.slot for _, change in call.changes}


def _has_counted(change: Change) -> bool:
    return counts.is_number(change.new) and not leftovers.equals(change.old, change.new)


def _containers(captured: Captures) -> list[Change]:
    """Each list, deque, set and dict, as an entry of its holder that has not changed."""
    holders = captured.holders.values()
    own = {id(x.node): Change(x, None, x.node, x.node) for x in holders if x.names is None}
    held = {id(value): Change(x, key, value, value) for x in holders for key, value in x.entries().items()}
    return [change for change in (own | held).values() if type(change.new) in counts.CONTAINERS]


def _looks_at(call: StageCall, first: Watched, counters: Sequence[Change], logs: Sequence[Change]) -> bool:
    """Whether a call does more with any of these than to count on, to add to it and to print it."""
    looks: list[str] = []
    edits = [edit for log in logs for edit in counts.spying_on(log.new, first.captured, looks)]
    edits += [partial(places.write, x.holder.node, x.key, counts.SpiedCount.of(x.new, looks)) for x in counters]
    return bool(edits) and (_trial(call, first, edits).failed or bool(looks))


def _gradients_move(call: StageCall, first: Watched) -> bool:
    """Whether two calls in a row have different backwards, as when gradient reversal warms up."""

    def run() -> list[Tensor]:
        _, record, x, context, states = call.copied()
        y, tape = record(x, context, states, None)
        return gradients(y, tape, context) if tape else []

    observer = Observer(call.bounds, call.context)
    with restored(call.captures(), first.changes):
        try:
            with Spy(observer):
                return gradients_differ(copy_context().run(run), copy_context().run(run), first.observer.dtypes)
        except Exception:  # It may refuse these cotangents.
            return False
        finally:
            observer.undo_writes()
