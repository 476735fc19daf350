"""A list scheduler: it plays a step forward in time, and each free rank picks its next action by a policy.

A microbatch makes *hops*, which are every stage's F and then every stage's I. An F hop takes the microbatches as
numbered, and an I hop in the order in which their backwards become possible. A W fills a gap, or runs once a forward
needs its memory.
"""

import heapq
import operator
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from math import inf
from typing import NamedTuple

from fpipe.programs.actions import Action, B, F, I, Kind, W
from fpipe.programs.forests import Forest, Parents, backward_order, last_descendants, least_held
from fpipe.programs.memory import ROUNDING
from fpipe.programs.passes import fuse_backward
from fpipe.programs.schedule import Schedule
from fpipe.programs.simulate import Costs

Keys = Sequence[Sequence[float]]  # By hop and microbatch: the time at which the action is due.


class Problem:
    """What is to be ordered. With `span`, a rank's time counts from its own first action."""

    def __init__(
        self,
        costs: Costs,
        placement: Sequence[int],
        forest: Forest,
        limits: Sequence[float],
        *,
        span: bool = False,
        split: bool = True,
    ) -> None:
        self.costs, self.placement, self.span, self.split = costs, placement, span, split
        self.forest, (self.parents, self.scale) = forest, forest
        self.backward_order, self.least_held = backward_order(forest.parents), least_held(forest)
        self.limits = [limit * ROUNDING for limit in limits]
        self.stages = [[s for s, rank in enumerate(placement) if rank == r] for r in range(len(limits))]
        self.ranks = [*placement, *reversed(placement)]
        self.lengths = [*costs.forward, *reversed(costs.input_grad)]
        delays = [costs.delay(stage) * (a != b) for stage, (a, b) in enumerate(pairwise(placement))]
        self.delays = [*delays, 0, *reversed(delays), 0]
        self.offsets = [0, *accumulate(map(sum, zip(self.lengths, self.delays, strict=True)))]
        self.loads = [
            sum(costs.forward[s] + costs.input_grad[s] + costs.weight_grad[s] for s in own) for own in self.stages
        ]
        self.period = max(self.loads)
        self.footprints = [sum(costs.held_after_forward[s] for s in own) for own in self.stages]
        self.least_limits = [footprint * max(self.least_held) for footprint in self.footprints]
        self.bound = max(self._idle(rank) + load * sum(self.scale) for rank, load in enumerate(self.loads))

    def within(self, limits: Sequence[float]) -> "Problem":
        return Problem(self.costs, self.placement, self.forest, limits, span=self.span, split=self.split)

    def least_recomputing(self) -> list[float]:
        """For each rank, a limit that is enough if it recomputes everything."""
        whole, inputs = self.costs.held_after_forward, self.costs.held_before_recompute
        return [
            sum(min(inputs[s], whole[s]) for s in own) * max(self.least_held)
            + max(0, *(whole[s] - inputs[s] for s in own)) * max(self.scale)
            for own in self.stages
        ]

    def _idle(self, rank: int) -> float:
        """A rank waits for its first F. Until its first I it can run only forwards, and only those that fit."""
        own, forward, held = self.stages[rank], self.costs.forward, self.costs.held_after_forward
        first_f, first_i = (self.offsets[hop] * min(1, *self.scale) for hop in (own[0], -2 - own[-1]))
        fitting = max(self.limits[rank] / held[s] * forward[s] if held[s] and forward[s] else inf for s in own)
        idle = max(first_f, first_i - min(fitting, sum(forward[s] for s in own) * sum(self.scale)))
        return max(0, idle - self.offsets[own[0]] * max(1, *self.scale)) if self.span else idle

    def periodic(self, stretch: float) -> Keys:
        """Keys that start a microbatch every period. At a `stretch` of 1, the fullest rank just fits its limit."""
        held, offsets = self.costs.held_after_forward, self.offsets
        needs = [sum(held[s] * (offsets[-1 - s] - offsets[s]) for s in own) for own in self.stages]
        ancestors = max(map(operator.sub, self.least_held, self.scale))
        limits = [limit - footprint * ancestors for limit, footprint in zip(self.limits, self.footprints, strict=True)]
        room = min((limit / need for limit, need in zip(limits, needs, strict=True) if need), default=inf)
        pace = stretch * min(room * self.period, 4)
        starts = list(accumulate(self.scale[:-1], initial=0))
        # A backward is due with the forward of its last descendant, or after the backward before it.
        turns, last, free = starts.copy(), last_descendants(self.parents), 0.0
        for m in self.backward_order:
            turns[m] = max(free, starts[last[m]])
            free = turns[m] + self.scale[m]
        return [
            [start * self.period + pace * offset for start in (starts if hop < self.costs.stages else turns)]
            for hop, offset in enumerate(offsets[:-1])
        ]


class Policy(NamedTuple):
    """How a rank chooses while the action that is due first has not arrived."""

    window: float  # It may run an action that is due this many periods later.
    gap: float  # It waits, and runs no W, if the gap is under this share of the W and it can afford to.
    aim: float  # It can afford to end this long after the lower bound, or as late as any other rank.
    patient: bool  # While it can afford to wait, it runs ahead only with what fits the gap.
    backfill: bool  # It fills a gap with an I from outside the window.


class PlayedStep(NamedTuple):
    """`time` is infinite if the keys deadlock. `total`, the sum of all ranks' times, breaks ties."""

    time: float
    total: float
    starts: Keys
    rows: list[list[tuple[int, Kind, int]]]

    def schedule(self, parents: Parents, order: Sequence[int] | None = None) -> Schedule:
        """`order` has each microbatch's number in the result, whose parents these are."""
        rows = ([Action(s, kind, order[m] if order else m) for s, kind, m in row] for row in self.rows)
        return fuse_backward(Schedule(rows, parents=parents))


def play(problem: Problem, keys: Keys, policy: Policy) -> PlayedStep:
    """One step, within the memory limits. With an infinite window it always ends."""
    game = _Game(problem, keys, policy)
    while game.wake_ups:
        now, number = heapq.heappop(game.wake_ups)
        if now == (rank := game.ranks[number]).wake_at:
            game.act(rank, now)
    ends = [rank.end for rank in game.ranks]
    finished = game.done[len(problem.lengths) - 1] == len(problem.scale)
    return PlayedStep(max(ends) if finished else inf, sum(ends), game.starts, [rank.row for rank in game.ranks])


@dataclass(slots=True)
class _PlayingRank:
    number: int
    hops: list[tuple[int, int]]  # each of its hops, after its own one before that; -1 stands for the batch
    limit: float
    end: float  # when it ends if it never idles again
    held: float = 0
    freeable: float = 0  # the part of `held` that the owed Ws would free
    free_at: float = 0
    wake_at: float = 0
    owed: deque[tuple[float, int, int]] = field(default_factory=deque)  # each W's length, stage and microbatch
    row: list[tuple[int, Kind, int]] = field(default_factory=list)


# An F or I that a rank could run next: its key, its hop negated, its microbatch and the memory that it adds.
_Option = tuple[float, int, int, float]


class _Game:
    """A step, part-way played."""

    def __init__(self, problem: Problem, keys: Keys, policy: Policy) -> None:
        self._problem, self._keys, self._policy = problem, keys, policy
        self._costs, self._scale, self._stages = problem.costs, problem.scale, problem.costs.stages
        self._last = last = 2 * self._stages - 1
        self._window = policy.window * problem.period if policy.window < inf else inf
        self._aim = problem.bound + policy.aim
        self._before = [0, *accumulate(problem.scale)]  # the size of all earlier microbatches
        self._arrivals = [[inf if hop else 0] * len(problem.scale) for hop in range(last + 2)]
        self.done = [0] * (last + 1) + [len(problem.scale)]  # how many microbatches each hop has taken
        self.starts = [[0.0] * len(problem.scale) for _ in problem.lengths]
        self.ranks = [
            _PlayingRank(
                number, list(pairwise([-1, *own, *(last - s for s in reversed(own))])), limit, load * self._before[-1]
            )
            for number, (own, limit, load) in enumerate(zip(problem.stages, problem.limits, problem.loads, strict=True))
        ]
        self.wake_ups = [(0.0, rank.number) for rank in self.ranks]

    def act(self, rank: _PlayingRank, now: float) -> None:
        """Let a free rank run an F or I, else a W, or else sleep."""
        spare = rank.free_at + self._aim - rank.end  # Until when the rank can afford to idle.
        option, cramped, soonest = self._choose(rank, now, spare)
        if option:
            end = self._run_hop(rank, now, option)
        elif rank.owed and (cramped or soonest > spare or soonest - now >= self._policy.gap * rank.owed[0][0]):
            end = self._run_weight_gradient(rank, now)
        else:
            self._wake(rank, soonest)
            return
        if len(rank.row) > 1 or not self._problem.span:
            rank.end += now - rank.free_at
            self._aim = max(self._aim, rank.end)
        rank.free_at = end
        self._wake(rank, end)

    def _wake(self, rank: _PlayingRank, time: float) -> None:
        rank.wake_at = time
        if time < inf:
            heapq.heappush(self.wake_ups, (time, rank.number))

    def _choose(self, rank: _PlayingRank, now: float, spare: float) -> tuple[_Option | None, bool, float]:
        """The option to run now, whether one lacks memory, and when the first of those that have not arrived will."""
        policy, options = self._policy, self._options(rank)
        cramped, soonest = False, inf
        for option in options:
            key, negated, m, need = option
            hop = -negated
            arrival, fits_gap = self._arrivals[hop][m], now + self._problem.lengths[hop] * self._scale[m] <= soonest
            if key > options[0][0] + self._window:
                if not (policy.backfill and hop >= self._stages and arrival <= now and fits_gap and soonest < inf):
                    continue
            elif policy.patient and soonest <= spare and not fits_gap:
                continue
            tight = rank.held + need > rank.limit
            cramped |= tight and arrival < inf
            if arrival <= now:
                return None if tight and rank.owed else option, cramped, soonest
            soonest = min(soonest, arrival)
        return None, cramped, soonest

    def _options(self, rank: _PlayingRank) -> list[_Option]:
        """The next microbatch of each of the rank's hops, in the order in which they are due."""
        after_f, after_i, done = self._costs.held_after_forward, self._costs.held_after_input_grad, self.done
        options = []
        for earlier, hop in rank.hops:
            if done[hop] == done[earlier]:
                continue
            is_forward, stage = hop < self._stages, self._last - hop
            m = done[hop] if is_forward else self._problem.backward_order[done[hop]]
            if earlier >= self._stages or m < done[earlier]:
                need = (after_f[hop] if is_forward else after_i[stage] - after_f[stage]) * self._scale[m]
                if not is_forward or self._admits(rank, m, need):
                    options.append((self._keys[hop][m], -hop, m, need))
        options.sort()
        return options

    def _admits(self, rank: _PlayingRank, m: int, need: float) -> bool:
        """Whether a forward fits once the Ws have run, and leaves older microbatches room for their later stages."""
        own, room, done = self._problem.stages[rank.number], rank.limit - need, self.done
        if rank.held - rank.freeable > room:
            return False
        most, held = -inf, self._costs.held_after_forward
        for older in range(done[own[-1]], m):
            if (least := self._problem.least_held[older]) > most:  # Otherwise one before it needs more room.
                most, since = least, self._before[older + 1]
                later = sum(held[s] * (self._before[done[s]] - since) for s in own if done[s] > older)
                if self._problem.footprints[rank.number] * least + later > room:
                    return False
        return True

    def _run_hop(self, rank: _PlayingRank, now: float, option: _Option) -> float:
        """Run an F or I, or a B if there is no room to defer the W. Returns when it ends."""
        problem, costs, (_, negated, m, need) = self._problem, self._costs, option
        hop, size = -negated, self._scale[m]
        stage, end = min(hop, self._last - hop), now + problem.lengths[hop] * size
        kind = F if hop < self._stages else I if problem.split and rank.held + need <= rank.limit else B
        rank.held += -costs.held_after_forward[stage] * size if kind is B else need
        if kind is B:
            end += costs.weight_grad[stage] * size
        elif kind is I:
            rank.owed.append((costs.weight_grad[stage] * size, stage, m))
            rank.freeable += costs.held_after_input_grad[stage] * size
        rank.row.append((stage, kind, m))
        self.done[hop] += 1
        self.starts[hop][m] = now
        self._arrivals[hop + 1][m] = arrival = end + problem.delays[hop]
        if hop < self._last and (other := self.ranks[problem.ranks[hop + 1]]) is not rank:
            ready = max(arrival, other.free_at)
            if ready < other.wake_at:
                self._wake(other, ready)
        return end

    def _run_weight_gradient(self, rank: _PlayingRank, now: float) -> float:
        length, stage, m = rank.owed.popleft()
        freed = self._costs.held_after_input_grad[stage] * self._scale[m]
        rank.held -= freed
        rank.freeable -= freed
        rank.row.append((stage, W, m))
        return now + length
