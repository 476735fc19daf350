"""A list scheduler: it plays a step forward in time, and each free rank picks its next action by a policy.

A microbatch passes the `lanes`, which are every stage's F and then every stage's I. A lane takes its microbatches in
order. A W fills a gap, or runs once a forward needs its memory.
"""

import heapq
from collections import deque
from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import inf
from typing import NamedTuple

from fpipe.programs.actions import Action, B, F, I, Kind, W
from fpipe.programs.passes import fuse_backward
from fpipe.programs.schedule import Schedule
from fpipe.programs.simulate import Costs

Keys = Sequence[Sequence[float]]  # By lane and microbatch: the time at which the action is due.
ROUNDING = 1 + 1e-9


class Problem:
    """What is to be ordered. With `span`, a rank's time counts from its own first action."""

    def __init__(
        self,
        costs: Costs,
        placement: Sequence[int],
        scale: Sequence[float],
        limits: Sequence[float],
        *,
        span: bool = False,
        split: bool = True,
    ) -> None:
        self.costs, self.placement, self.scale, self.span, self.split = costs, placement, scale, span, split
        self.limits = [limit * ROUNDING for limit in limits]
        self.stages = [[s for s, rank in enumerate(placement) if rank == r] for r in range(len(limits))]
        self.ranks = [*placement, *reversed(placement)]
        self.lengths = [*costs.forward, *reversed(costs.input_grad)]
        self.delays = [costs.latency * (a != b) for a, b in pairwise(self.ranks)] + [0]
        self.offsets = [0, *accumulate(map(sum, zip(self.lengths, self.delays, strict=True)))]
        self.loads = [
            sum(costs.forward[s] + costs.input_grad[s] + costs.weight_grad[s] for s in own) for own in self.stages
        ]
        self.period = max(self.loads)
        self.footprints = [sum(costs.held_after_forward[s] for s in own) for own in self.stages]
        self.bound = max(self._idle(rank) + load * sum(scale) for rank, load in enumerate(self.loads))

    def _idle(self, rank: int) -> float:
        """A rank waits for its first F. Until its first I it can run only forwards, and only those that fit."""
        own, forward, held = self.stages[rank], self.costs.forward, self.costs.held_after_forward
        first_f, first_i = (self.offsets[lane] * min(1, *self.scale) for lane in (own[0], -2 - own[-1]))
        fitting = max(self.limits[rank] / held[s] * forward[s] if held[s] and forward[s] else inf for s in own)
        idle = max(first_f, first_i - min(fitting, sum(forward[s] for s in own) * sum(self.scale)))
        return max(0, idle - self.offsets[own[0]] * max(1, *self.scale)) if self.span else idle

    def periodic(self, stretch: float) -> Keys:
        """Keys that start a microbatch every period. At a `stretch` of 1, the fullest rank just fits its limit."""
        held, offsets = self.costs.held_after_forward, self.offsets
        needs = [sum(held[s] * (offsets[-1 - s] - offsets[s]) for s in own) for own in self.stages]
        room = min((limit / need for limit, need in zip(self.limits, needs, strict=True) if need), default=inf)
        pace = stretch * min(room * self.period, 4)
        starts = list(accumulate(self.scale[:-1], initial=0))
        return [[start * self.period + pace * offset for start in starts] for offset in offsets[:-1]]


class Policy(NamedTuple):
    """How a rank chooses while the action that is due first has not arrived."""

    window: float  # It may run an action that is due this many periods later.
    gap: float  # It waits, and runs no W, if the gap is under this share of the W and it can afford to.
    aim: float  # It can afford to end this long after the lower bound, or as late as any other rank.
    patient: bool  # While it can afford to wait, it runs ahead only with what fits the gap.
    backfill: bool  # It fills a gap with an I from outside the window.


class Outcome(NamedTuple):
    """`time` is infinite if the keys deadlock. `total`, the sum of all ranks' times, breaks ties."""

    time: float
    total: float
    starts: Keys
    rows: list[list[tuple[int, Kind, int]]]

    def schedule(self, order: Sequence[int] | None = None) -> Schedule:
        rows = ([Action(s, kind, order[m] if order else m) for s, kind, m in row] for row in self.rows)
        return fuse_backward(Schedule(rows))


def play(problem: Problem, keys: Keys, policy: Policy) -> Outcome:
    """One step, within the memory limits. With an infinite window it always ends."""
    costs, scale, limits, lengths = problem.costs, problem.scale, problem.limits, problem.lengths
    after_f, after_i, weight_grad = costs.held_after_forward, costs.held_after_input_grad, costs.weight_grad
    stages, count = costs.stages, len(limits)
    last = 2 * stages - 1
    window = policy.window * problem.period if policy.window < inf else inf
    aim = problem.bound + policy.aim
    before = [0, *accumulate(scale)]
    # Each of a rank's lanes, with the one before it on that rank. Lane -1 stands for the batch.
    lanes = [list(pairwise([-1, *own, *(last - s for s in reversed(own))])) for own in problem.stages]
    done = [0] * (last + 1) + [len(scale)]
    arrivals = [[inf if lane else 0] * len(scale) for lane in range(last + 2)]
    starts: list[list[float]] = [[] for _ in lengths]
    rows: list[list[tuple[int, Kind, int]]] = [[] for _ in limits]
    owed: list[deque[tuple[float, int, int]]] = [deque() for _ in limits]  # Each W's length, stage and microbatch.
    held, freeable, free_at, wake_at = [0.0] * count, [0.0] * count, [0.0] * count, [0.0] * count
    ends = [load * before[-1] for load in problem.loads]  # When each rank ends if it never idles again.

    def admits(rank: int, m: int, need: float) -> bool:
        """Whether a forward fits once the Ws have run, and leaves older microbatches room for their later stages."""
        own, room = problem.stages[rank], limits[rank] - need
        if held[rank] - freeable[rank] > room:
            return False
        if m <= (oldest := done[own[-1]]):
            return True
        for s in own:
            if done[s] > oldest:
                room -= after_f[s] * (before[done[s]] - before[oldest + 1])
        return problem.footprints[rank] * max(scale[oldest:m]) <= room

    events = [(0.0, rank) for rank in range(count)]
    while events:
        now, rank = heapq.heappop(events)
        if now != wake_at[rank]:
            continue
        options = []
        for earlier, lane in lanes[rank]:
            if (m := done[lane]) < done[earlier]:
                need = (after_f[lane] if lane < stages else after_i[last - lane] - after_f[last - lane]) * scale[m]
                if lane >= stages or admits(rank, m, need):
                    options.append((keys[lane][m], -lane, m, need))
        options.sort()
        chosen, cramped, soonest = False, False, inf
        spare = free_at[rank] + aim - ends[rank]  # Until when the rank can afford to idle.
        for key, lane, m, need in options:
            lane = -lane
            arrival, fits_gap = arrivals[lane][m], now + lengths[lane] * scale[m] <= soonest
            if key > options[0][0] + window:
                if not (policy.backfill and lane >= stages and arrival <= now and fits_gap and soonest < inf):
                    continue
            elif policy.patient and soonest <= spare and not fits_gap:
                continue
            tight = held[rank] + need > limits[rank]
            cramped |= tight and arrival < inf
            if arrival <= now:
                chosen = not (tight and owed[rank])
                break
            soonest = min(soonest, arrival)

        if chosen:
            stage, end = min(lane, last - lane), now + lengths[lane] * scale[m]
            kind = F if lane < stages else I if problem.split and not tight else B
            held[rank] += -after_f[stage] * scale[m] if kind is B else need
            if kind is B:
                end += weight_grad[stage] * scale[m]
            elif kind is I:
                owed[rank].append((weight_grad[stage] * scale[m], stage, m))
                freeable[rank] += after_i[stage] * scale[m]
            done[lane] += 1
            starts[lane].append(now)
            arrivals[lane + 1][m] = arrival = end + problem.delays[lane]
            if lane < last and (to := problem.ranks[lane + 1]) != rank and wake_at[to] > max(arrival, free_at[to]):
                wake_at[to] = max(arrival, free_at[to])
                heapq.heappush(events, (wake_at[to], to))
        elif owed[rank] and (cramped or soonest > spare or soonest - now >= policy.gap * owed[rank][0][0]):
            (length, stage, m), kind = owed[rank].popleft(), W
            end = now + length
            held[rank] -= after_i[stage] * scale[m]
            freeable[rank] -= after_i[stage] * scale[m]
        else:
            wake_at[rank] = soonest
            if soonest < inf:
                heapq.heappush(events, (soonest, rank))
            continue
        if rows[rank] or not problem.span:
            ends[rank] += now - free_at[rank]
            aim = max(aim, ends[rank])
        rows[rank].append((stage, kind, m))
        free_at[rank] = wake_at[rank] = end
        heapq.heappush(events, (end, rank))
    return Outcome(max(ends) if done[last] == len(scale) else inf, sum(ends), starts, rows)
