"""Fits a schedule into less memory, by recomputing or offloading the activations that are needed last."""

import math
from collections.abc import Iterable, Sequence

from fpipe.programs.actions import FETCH, OFFLOAD, Action, B, F, I, R, ScheduleError, W
from fpipe.programs.schedule import Schedule
from fpipe.programs.simulate import Costs, amounts, fit, simulate

ROUNDING = 1 + 1e-9
Limit = float | Sequence[float] | None  # for all ranks, or for each
_Held = tuple[int, int]  # a stage and a microbatch


def recompute(
    schedule: Schedule, memory_limit: Limit, costs: Costs | None = None, *, scale: Sequence[float] | None = None
) -> Schedule:
    """`schedule` with an R before as few backwards as it needs to fit. Ws come sooner where that spares an R.

    An R needs nothing from another rank, so it runs while its backward waits for a gradient.

    Args:
        schedule: The order to keep.
        memory_limit: The most that a rank may hold, in the units of `costs`; or a list with a limit for each rank.
        costs: The times and sizes of the stages. Each is 1 by default.
        scale: For each microbatch, a factor on its times and memory.

    >>> recompute(Schedule(["0F0 0F1 0F2 0B0 0B1 0B2"]), 2).rows
    ((0F0, 0F1, 0F2, 0B0, 0R1, 0B1, 0B2),)
    """
    return _checked(schedule, memory_limit, costs, scale, R)


def offload(
    schedule: Schedule, memory_limit: Limit, costs: Costs | None = None, *, scale: Sequence[float] | None = None
) -> Schedule:
    """As `recompute`, with an OFFLOAD after the forward and a FETCH one compute ahead of the backward, if that fits.

    Args:
        schedule: The order to keep.
        memory_limit: The most that a rank may hold, in the units of `costs`; or a list with a limit for each rank.
        costs: The times and sizes of the stages. Each is 1 by default.
        scale: For each microbatch, a factor on its times and memory.
    """
    return _checked(schedule, memory_limit, costs, scale, FETCH)


def limits_by_rank(memory_limit: Limit, ranks: int) -> list[float]:
    given = list(memory_limit) if isinstance(memory_limit, list | tuple) else [memory_limit] * ranks
    if len(given) != ranks:
        raise ScheduleError(f"There are {ranks} ranks, but memory_limit has {len(given)} entries.")
    return [math.inf if limit in (None, math.inf) else amounts("memory_limit", [limit])[0] for limit in given]


def is_within(schedule: Schedule, limits: Sequence[float], costs: Costs, scale: Sequence[float]) -> bool:
    peaks = simulate(schedule, costs, scale=scale).peak_memory
    return all(peak <= limit * ROUNDING for peak, limit in zip(peaks, limits, strict=True))


def holding_all(schedule: Schedule) -> Schedule:
    """The computes of `schedule`, without those that save memory."""
    return schedule.with_actions(map(_holding_all, schedule.actions))


def relieved(schedule: Schedule, limits: Sequence[float], costs: Costs, scale: Sequence[float], by: str) -> Schedule:
    """`schedule`, as near to the limits as it can come. `by` is R or FETCH."""
    rows = zip(map(_holding_all, schedule.actions), limits, strict=True)
    return schedule.with_actions(_RowFitter(row, limit * ROUNDING, costs, scale, by).fitted() for row, limit in rows)


def _checked(schedule: Schedule, limit: Limit, costs: Costs | None, scale: Sequence[float] | None, by: str) -> Schedule:
    (costs, scale), limits = fit(schedule.graph, costs, scale), limits_by_rank(limit, schedule.ranks)
    found = relieved(schedule, limits, costs, scale, by)
    if not is_within(found, limits, costs, scale):
        least = simulate(relieved(schedule, [0] * len(limits), costs, scale, by), costs, scale=scale).peak_memory
        raise ScheduleError(f"This order cannot fit a memory limit of {limit}. Its ranks need at least {list(least)}.")
    return found


def _holding_all(row: Iterable[Action]) -> list[Action]:
    return [action for action in row if action.is_compute and action.kind not in (R, OFFLOAD, FETCH)]


class _RowFitter:
    """Walks along one rank's actions. When memory runs out, it decides that an earlier forward has not been held."""

    def __init__(self, row: Sequence[Action], limit: float, costs: Costs, scale: Sequence[float], by: str) -> None:
        self._row, self._free, self._costs, self._scale, self._by = row, limit, costs, scale, by
        self._needed_at = {_held(action): n for n, action in enumerate(row) if action.kind in (B, I)}
        self._kept: set[_Held] = set()  # forwards that may yet be dropped
        self._dropped: set[_Held] = set()  # and that have not been restored
        self._owed: list[_Held] = []  # Ws
        self._done: list[Action] = []

    def fitted(self) -> list[Action]:
        for action, following in zip(self._row, [*self._row[1:], None], strict=True):
            if action.kind is F:
                self._take(self._size(self._costs.held_after_forward, _held(action)))
            elif action.kind in (B, I):
                self._restore(_held(action))
            if self._by is FETCH and following and following.kind in (B, I):
                self._fetch_ahead(_held(following))
            self._run(action)
        fetched, row = set(self._done), []
        for action in self._done:
            row.append(action)
            if action.kind is F and action._replace(kind=FETCH) in fetched:
                row.append(action._replace(kind=OFFLOAD))
        return row

    def _run(self, action: Action) -> None:
        held = _held(action)
        if action.kind is F and held in self._needed_at:
            self._kept.add(held)
        elif action.kind is W:
            if held not in self._owed:
                return  # It has run sooner.
            self._owed.remove(held)
            self._free += self._size(self._costs.held_after_input_grad, held)
        elif action.kind in (B, I):
            self._free += self._size(self._costs.held_after_forward, held)
        if action.kind is I:
            deferred = self._size(self._costs.held_after_input_grad, held)
            if self._make_room(deferred):
                self._free -= deferred
                self._owed.append(held)
            else:
                action = action._replace(kind=B)
        self._done.append(action)

    def _restore(self, held: _Held) -> None:
        self._kept.discard(held)
        if held in self._dropped:
            self._dropped.remove(held)
            self._take(self._saving(held))
            self._done.append(Action(held[0], self._by, held[1]))

    def _fetch_ahead(self, held: _Held) -> None:
        if held in self._dropped and self._saving(held) <= self._free:
            self._restore(held)

    def _take(self, size: float) -> None:
        self._make_room(size)
        self._free -= size

    def _make_room(self, size: float) -> bool:
        while self._free < size and self._owed:
            self._run(Action(self._owed[0][0], W, self._owed[0][1]))
        while self._free < size and (worthwhile := [held for held in self._kept if self._saving(held) > 0]):
            latest = max(worthwhile, key=self._needed_at.__getitem__)
            self._kept.remove(latest)
            self._dropped.add(latest)
            self._free += self._saving(latest)
        return self._free >= size

    def _saving(self, held: _Held) -> float:
        left = self._size(self._costs.held_before_recompute, held) if self._by is R else 0
        return self._size(self._costs.held_after_forward, held) - left

    def _size(self, column: Sequence[float], held: _Held) -> float:
        return column[held[0]] * self._scale[held[1]]


def _held(action: Action) -> _Held:
    return action.stage, action.microbatch or 0
