"""The search for where to cut a model, and where to place the parts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise, permutations
from math import inf
from typing import NamedTuple

from fpipe.programs.actions import ScheduleError
from fpipe.programs.forests import Forest, least_held
from fpipe.programs.memory import ROUNDING
from fpipe.programs.simulate import Costs
from fpipe.schedules.fitting import tightest
from fpipe.schedules.greedy import Problem
from fpipe.schedules.search import solve

Bounds = tuple[int, ...]  # Where each slot begins, and where the last one ends.


class Partition(NamedTuple):
    """Slot `n` has the layers from `bounds[n]` to `bounds[n + 1]`, and runs on rank `placement[n]`."""

    bounds: Bounds
    placement: tuple[int, ...]


@dataclass(frozen=True)
class Profile:
    """What a model's layers cost.

    `transfers` has the time for each layer's output to reach another rank. If they are `blocking`, both ranks spend
    that time. Each of the `ties` has the layers that share some leaves, and the time to sum their gradients over ranks.
    """

    layers: Costs
    transfers: Sequence[float]
    blocking: bool = False
    ties: Sequence[tuple[Sequence[int], float]] = ()

    @cached_property
    def _totals(self) -> list[list[float]]:
        c = self.layers
        columns = c.forward, c.input_grad, c.weight_grad, c.held_after_forward, c.held_after_input_grad
        return [[0, *accumulate(column)] for column in columns]

    def columns(self, layout: Partition) -> list[list[float]]:
        """The lists of `Costs` for the slots, before transfers."""
        return [[total[stop] - total[start] for start, stop in pairwise(layout.bounds)] for total in self._totals]

    def costs(self, layout: Partition, columns: list[list[float]] | None = None) -> Costs:
        forward, input_grad, weight_grad, after_forward, after_input_grad = map(list, columns or self.columns(layout))
        latency = 0.0
        for slot, (rank, following) in enumerate(pairwise(layout.placement)):
            if rank != following:
                time = self.transfers[layout.bounds[slot + 1] - 1]
                latency = max(latency, time)
                for column in (forward, input_grad) if self.blocking else ():
                    column[slot] += time
                    column[slot + 1] += time
        return Costs(forward, input_grad, weight_grad, after_forward, after_input_grad, latency)

    def after(self, layout: Partition) -> float:
        """The time after the last compute that goes to tied leaves."""
        homes = [
            rank for rank, span in zip(layout.placement, pairwise(layout.bounds), strict=True) for _ in range(*span)
        ]
        return sum(time for layers, time in self.ties if len({homes[layer] for layer in layers}) > 1)


class _Estimate(NamedTuple):
    """Lower is better, field by field."""

    memory: float  # The least limit that fits, or the limit itself if that is more.
    bound: float
    unevenness: float
    layout: Partition
    fullest: int


def arrange(profile: Profile, ranks: int, forest: Forest, memory_limit: float = inf) -> Partition:
    """The cut and placement with the shortest step found: a slot per rank, or two in a V or a loop."""

    def problem(layout: Partition) -> Problem:
        return Problem(profile.costs(layout), layout.placement, forest, [memory_limit] * ranks)

    def estimate(layout: Partition) -> _Estimate:
        posed = problem(layout)
        fits = max(posed.least_limits) <= memory_limit * ROUNDING
        weights = posed.loads if fits else posed.least_limits
        memory, bound = memory_limit if fits else max(posed.least_limits), posed.bound + profile.after(layout)
        unevenness = sum(weight**2 for weight in weights)
        return _Estimate(memory, bound * fits, unevenness, layout, weights.index(max(weights)))

    def descend(best: _Estimate) -> _Estimate:
        while (step := min(map(estimate, _moves(best, nearby=False)), default=best))[:3] < best[:3]:
            best = step
        return best

    down = tuple(range(ranks))
    placements = [down] if ranks == 1 or profile.layers.stages < 2 * ranks else [down, down + down[::-1], down + down]
    starts = [estimate(Partition(bounds, p)) for p in placements for bounds in _first_cuts(profile.layers, len(p))]
    starts += map(descend, starts[:])
    if (least := min(starts).memory) > memory_limit:  # Descent can end in a local minimum, so search all cuts.
        held = [layer * max(least_held(forest)) for layer in profile.layers.held_after_forward]
        found = [(tightest(held, p, least), p) for p in placements]
        starts += [descend(estimate(Partition(bounds, p))) for bounds, p in found if bounds]
    if (least := min(starts).memory) > memory_limit:
        raise ScheduleError(f"No cut fits a memory limit of {memory_limit}. The least found that fits is {least}.")

    # The bound knows nothing of waiting for memory or for other ranks. So simulate, and go on from the fastest.
    times: dict[_Estimate, float] = {}
    explored: set[_Estimate] = set()
    candidates, budget = starts, len(starts) + min(4_000 // (ranks * len(forest.work)), 80)
    while True:
        for e in sorted(candidates):
            if e.memory <= memory_limit and e not in times and e.bound < min(times.values(), default=inf):
                times[e] = solve(problem(e.layout), 8)[0] + profile.after(e.layout)
                if len(times) == budget:
                    break
        if len(times) == budget or len(times) == len(explored):
            return min(times, key=times.__getitem__).layout
        explored.add(fastest := min((e for e in times if e not in explored), key=times.__getitem__))
        candidates = [estimate(layout) for layout in _moves(fastest, nearby=True)]


def _first_cuts(layers: Costs, slots: int) -> Iterator[Bounds]:
    """Cuts into equal numbers of layers, and into equal times."""
    count = layers.stages
    yield tuple(slot * (count // slots) + min(slot, count % slots) for slot in range(slots + 1))
    times = [0, *accumulate(map(sum, zip(layers.forward, layers.input_grad, layers.weight_grad, strict=True)))]
    bounds = [0]
    for left in range(slots - 1, 0, -1):
        target = times[bounds[-1]] + (times[-1] - times[bounds[-1]]) / (left + 1)
        bounds.append(min((abs(times[index] - target), index) for index in range(bounds[-1] + 1, count - left + 1))[1])
    yield (*bounds, count)


def _moves(origin: _Estimate, *, nearby: bool) -> Iterator[Partition]:
    """The layouts in which a slot of the fullest rank gives a layer to any slot or, if `nearby`, any to a neighbour."""
    bounds, placement = origin.layout
    for giver, taker in permutations(range(len(placement)), 2):
        wanted = placement[giver] == origin.fullest or (nearby and abs(giver - taker) == 1)
        if wanted and bounds[giver + 1] - bounds[giver] > 1:
            yield Partition(tuple(index + (taker < n) - (giver < n) for n, index in enumerate(bounds)), placement)
