"""The search for where to cut a model, where to place the parts, and which layers get `remat`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, groupby, permutations
from math import inf
from typing import NamedTuple

from fpipe.programs.actions import ScheduleError
from fpipe.programs.simulate import simulate
from fpipe.schedules.budgets import MAX_WHOLE, Budget
from fpipe.schedules.fitting import tightest
from fpipe.schedules.profiles import Bounds, Partition, Profile
from fpipe.schedules.search import solve

_DEPTHS = 0, 0.6, 1, 1.5  # see `Budget.rooms`
_MOST_SLOTS = 4  # on a rank
_SLOT_PRICE = 0.01  # the share of a step that each slot of a rank, beyond two, must save
_SIMULATED_FORWARDS = 20_000
_TAKERS = 8  # A layer is offered to this many of the emptiest ranks.


class _UnitCut(NamedTuple):
    """Like a `Partition`, but of units: all calls of a layer are one unit."""

    bounds: Bounds
    placement: tuple[int, ...]
    depth: float = 0


class _Estimate(NamedTuple):
    """Lower is better, field by field."""

    shortage: float  # of memory, on the fullest rank
    bound: float
    unevenness: float
    cut: _UnitCut
    by_load: tuple[int, ...]  # the ranks, from the emptiest
    partition: Partition


def arrange(budget: Budget, ranks: int) -> Partition:
    """The partition with the shortest step found: a slot for each rank, two in a V, or several in a loop."""
    search = _Search(budget, units(budget.profile, ranks), ranks)
    firsts = search.first_cuts([sum(layer[:3]) for layer in budget.profile.layers])
    starts = _distinct([search.estimate(cut._replace(depth=depth)) for cut in firsts for depth in search.depths])
    starts = _distinct([*starts, *map(search.descend, starts)])
    if min(starts).shortage:
        leanest = search.leanest()
        if shortage := search.estimate(leanest).shortage:
            raise ScheduleError(budget.refusal(shortage))
        starts = _distinct([search.descend(search.estimate(leanest._replace(depth=depth))) for depth in search.depths])
    return search.fastest(starts)


def units(profile: Profile, ranks: int) -> list[int]:
    """Each layer's unit. If the model is called several times, a layer's later calls are in the unit of its first."""
    found: list[int] = []
    calls: list[int] = []  # of each unit
    for layer in range(len(profile.layers)):
        read = profile.read_by(range(layer, layer + 1))
        shared = [0.0] * len(calls)
        for leaves in read:
            if leaves.readers[0] < layer:
                shared[found[leaves.readers[0]]] += leaves.parameters
        if layer and not read:
            found.append(found[-1])
        elif 2 * max(shared, default=0) > sum(leaves.parameters for leaves in read):
            found.append(shared.index(max(shared)))
            calls[found[-1]] += 1
        else:
            found.append(len(calls))
            calls.append(1)
    # Only the two ends may be called once. A tied head, or one block that makes all layers, is something else.
    once = calls.count(1)
    is_repeated = once <= 2 and len(calls) - once >= max(2, once + 1) and 2 * max(calls) <= sum(calls)
    return found if is_repeated and len(calls) >= ranks else list(range(len(found)))


class _Search:
    def __init__(self, budget: Budget, units: Sequence[int], ranks: int) -> None:
        self._budget, self._units, self._ranks, self._count = budget, units, ranks, max(units) + 1
        self.depths = _DEPTHS if budget.recomputes else _DEPTHS[:1]

    def _placements(self, most_slots: int) -> list[tuple[int, ...]]:
        down, calls = tuple(range(self._ranks)), round(len(self._units) / self._count)
        most_slots = min(most_slots, MAX_WHOLE if self._budget.profile.sharded else most_slots) // calls
        more = [down + down[::-1], *(down * slots for slots in range(2, most_slots + 1))]
        return [down, *(p for p in more if self._ranks > 1 and len(p) <= min(self._count, most_slots * self._ranks))]

    def _by_unit(self, amounts: Sequence[float]) -> list[float]:
        sums = [0.0] * self._count
        for unit, amount in zip(self._units, amounts, strict=True):
            sums[unit] += amount
        return sums

    def first_cuts(self, times: Sequence[float]) -> list[_UnitCut]:
        """Into equal numbers of units, and into equal times."""
        placements, times = self._placements(_MOST_SLOTS if self._budget.recomputes else 2), self._by_unit(times)
        return [
            _UnitCut(bounds, p) for p in placements for bounds in (_even(self._count, len(p)), _level(times, len(p)))
        ]

    def leanest(self) -> _UnitCut:
        """The cut that needs least memory. It depends on no time and no limit, so a second call finds it again."""
        nothing = {"device": 0, "activations": inf} if self._budget.device < inf else {"activations": 0}
        search = _Search(replace(self._budget, **nothing), self._units, self._ranks)
        sizes, placements = self._by_unit(self._budget.least_by_layer()), self._placements(2)
        cuts = [_UnitCut(bounds, p) for p in placements for bounds in (tightest(sizes, p), _even(self._count, len(p)))]
        return min(search.descend(search.estimate(cut)) for cut in cuts).cut

    def estimate(self, cut: _UnitCut) -> _Estimate:
        slot_of = [slot for slot in range(len(cut.placement)) for _ in range(*cut.bounds[slot : slot + 2])]
        runs = [(slot, len(list(run))) for slot, run in groupby(slot_of[unit] for unit in self._units)]
        partition = Partition((0, *accumulate(size for _, size in runs)), tuple(cut.placement[s] for s, _ in runs))
        rooms = self._budget.rooms(partition, cut.depth)
        partition = partition._replace(remat=frozenset().union(*(room.remat for room in rooms)))
        weights, bound = [room.excess for room in rooms], 0.0
        if not (shortage := max(0, *weights)):
            problem = self._budget.problem(partition)
            ranks = zip(problem.loads, self._budget.recomputing(problem), problem.stages, strict=True)
            weights = [load + share * sum(problem.costs.forward[slot] for slot in own) for load, share, own in ranks]
            bound = max(problem.bound, max(weights) * sum(problem.scale))
            bound += problem.costs.gather[0] + problem.costs.reduce[0] + problem.costs.tied_sum
        by_load = tuple(sorted(range(self._ranks), key=weights.__getitem__))
        return _Estimate(shortage, bound, sum(max(0, x) ** 2 for x in weights), cut, by_load, partition)

    def descend(self, best: _Estimate) -> _Estimate:
        while (step := min(map(self.estimate, _moves(best, nearby=False)), default=best))[:3] < best[:3]:
            best = step
        return best

    def fastest(self, starts: Sequence[_Estimate]) -> Partition:
        """The bound knows little of waiting for memory or for other ranks. So simulate, and go on from the fastest."""
        times: dict[Partition, float] = {}
        unexplored: list[_Estimate] = []
        affordable = _SIMULATED_FORWARDS // (self._ranks * len(self._budget.forest.work))
        candidates, most = starts, max(3, min(len(starts), affordable) + min(affordable // 5, 40))
        while True:
            for e in sorted(candidates):
                is_new = not e.shortage and e.partition not in times and len(times) < most
                if is_new and e.bound * self._price(e) < min(times.values(), default=inf):
                    times[e.partition] = self._time(e.partition, roughly=affordable < 20) * self._price(e)
                    unexplored.append(e)
            if len(times) == most or not unexplored or affordable < 5:
                return min(times, key=times.__getitem__)
            unexplored.remove(fastest := min(unexplored, key=lambda e: times[e.partition]))
            candidates = list(map(self.estimate, _moves(fastest, nearby=True)))

    def _price(self, estimate: _Estimate) -> float:
        return 1 + _SLOT_PRICE * max(0, len(estimate.partition.placement) / self._ranks - 2)

    def _time(self, partition: Partition, *, roughly: bool) -> float:
        budget, problem = self._budget, self._budget.problem(partition)
        if roughly:
            schedule = solve(problem, 2, recompute=any(budget.recomputing(problem)))[1]
        else:
            schedule = budget.fitting(partition, problem, 8)
        return simulate(schedule, problem.costs).end or 0


def _distinct(estimates: Sequence[_Estimate]) -> list[_Estimate]:
    return list({estimate.partition: estimate for estimate in estimates}.values())


def _even(count: int, slots: int) -> Bounds:
    return tuple(slot * (count // slots) + min(slot, count % slots) for slot in range(slots + 1))


def _level(times: Sequence[float], slots: int) -> Bounds:
    count, totals, bounds = len(times), [0, *accumulate(times)], [0]
    for left in range(slots - 1, 0, -1):
        target = totals[bounds[-1]] + (totals[-1] - totals[bounds[-1]]) / (left + 1)
        bounds.append(min((abs(totals[index] - target), index) for index in range(bounds[-1] + 1, count - left + 1))[1])
    return *bounds, count


def _moves(origin: _Estimate, *, nearby: bool) -> Iterator[_UnitCut]:
    """The cuts in which a slot of the fullest rank gives a unit to another or, if `nearby`, any to a neighbour."""
    bounds, placement, depth = origin.cut
    for giver, taker in permutations(range(len(placement)), 2):
        is_neighbour, is_fullest = abs(giver - taker) == 1, placement[giver] == origin.by_load[-1]
        wanted = (is_fullest or nearby) if is_neighbour else is_fullest and placement[taker] in origin.by_load[:_TAKERS]
        if wanted and bounds[giver + 1] - bounds[giver] > 1:
            yield _UnitCut(tuple(index + (taker < n) - (giver < n) for n, index in enumerate(bounds)), placement, depth)
