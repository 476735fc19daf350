"""What each rank's device holds under a cut, and the remat and the order with which that fits."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from math import inf
from typing import NamedTuple

from fpipe.programs.actions import RECEIVES, WAITS, Action, I, R
from fpipe.programs.forests import Forest, least_held
from fpipe.programs.kinds import FLOW_OF_NAME, FLOW_OF_TRANSFER, FLOWS, Value, value_of
from fpipe.programs.lower import lower
from fpipe.programs.memory import ROUNDING, is_within, relieved
from fpipe.programs.schedule import Schedule
from fpipe.programs.simulate import Costs, simulate
from fpipe.programs.timeline import Memory
from fpipe.schedules.greedy import Problem
from fpipe.schedules.profiles import Partition, Profile, total
from fpipe.schedules.search import built_in, one_by_one, solve

MAX_WHOLE = 3  # sharded slots that a rank has gathered at once
_POSTED_AHEAD = 2  # gloo's receives from each neighbour
_MODEST = 1.5, 2.5  # depths
_NEGLIGIBLE = 0.002  # of a step
_SHARES = 1, 1, 0.8, 0.6, 0.3  # of their room, for the ranks of an order that had too much in flight
_ADVICE = (
    " Or use more ranks, smaller microbatches, sharded=True with replicas, or an optimizer that takes less, such as one"
    " with donate=True, and pass it as `optimizer=`."
)
Slots = tuple[range, ...]  # of one rank


class Room(NamedTuple):
    remat: frozenset[int]
    excess: float  # the least that a rank needs, minus its budget


@dataclass(frozen=True, eq=False)
class Budget:
    """`device` limits all of a rank's bytes, and `activations` those that it holds between actions."""

    profile: Profile
    forest: Forest
    device: float = inf
    activations: float = inf
    _rooms: dict[object, Room] = field(default_factory=dict, init=False)
    _fixed: dict[Slots, Memory] = field(default_factory=dict, init=False)

    @property
    def recomputes(self) -> bool:
        return self.device < inf

    @cached_property
    def _least_held(self) -> float:
        """How many microbatches a slot must hold at once."""
        return max(least_held(self.forest))

    def rooms(self, partition: Partition, depth: float) -> list[Room]:
        """With just enough remat to hold `depth` times as many microbatches as 1F1B. At 0, Rs do all that they can."""
        held = dict(zip(partition.slots, self._under_way(partition.placement, depth), strict=True))
        keys = [(own, tuple(map(held.__getitem__, own)) if depth else None) for own in partition.by_rank]
        self._rooms.update({key: self._room(*key) for key in keys if key not in self._rooms})
        return [self._rooms[key] for key in keys]

    def _under_way(self, placement: Sequence[int], depth: float) -> list[float]:
        """For each slot, `depth` times the microbatches that it must hold to keep all ranks busy."""
        slots, ranks, most = len(placement), max(placement) + 1, len(self.forest.work)
        return [max(self._least_held, min(depth * ranks * (1 - slot / slots), most)) for slot in range(slots)]

    def _room(self, own: Slots, held: Sequence[float] | None) -> Room:
        layers = self.profile.layers
        savings = {n: layers[n].held_after_forward - self.profile.input(n) for slot in own for n in slot}
        # The backward of the last layer comes straight after its forward.
        worthwhile = [n for n in savings if savings[n] > 0 and not layers[n].remat and n + 1 < len(layers)]
        candidates = sorted(worthwhile, key=savings.__getitem__, reverse=True) if self.recomputes else []

        @cache
        def excess(count: int, held: Sequence[float] | None = None) -> float:
            return self._excess(own, frozenset(candidates[:count]), held)

        def fewest(held: Sequence[float] | None) -> int:
            if excess(0, held) <= 0:
                return 0
            return bisect_left(range(len(candidates)), True, key=lambda count: excess(count, held) <= 0)

        least = min(excess(0), excess(len(candidates)))
        if least <= 0 and (count := fewest(held)) and excess(count) > 0:
            count = fewest(None)
        return Room(frozenset(candidates[:count] if least <= 0 else ()), least)

    def _excess(self, own: Slots, remat: frozenset[int], held: Sequence[float] | None) -> float:
        """`held` has the microbatches in each slot. None stands for as few as can be, each with an R if allowed."""
        slots = [self.profile.slot(slot, remat) for slot in own]
        whole = [slot.held_after_forward for slot in slots]
        if held:
            need = sum(size * count for size, count in zip(whole, held, strict=True))
        else:
            small = [slot.held_before_recompute for slot in slots] if self.recomputes else whole
            need = sum(small) * self._least_held + max(a - b for a, b in zip(whole, small, strict=True))
        beyond_limit = need - self.activations if need > self.activations * ROUNDING else 0
        return max(self._reserved(own, remat)._replace(activations=need).peak - self.device, beyond_limit)

    def least_by_layer(self) -> list[float]:
        """Roughly what each layer adds to the least that its rank needs."""
        sizes = [layer.held_after_forward * self._least_held for layer in self.profile.layers]
        if self.recomputes:
            sizes = [min(size, self.profile.input(n) * self._least_held) for n, size in enumerate(sizes)]
            for leaves in self.profile.leaves:
                stored = (leaves.parameters + leaves.optimizer + leaves.last_gradients) / self.profile.shares
                sizes[leaves.readers[0]] += stored + leaves.gradients
        return sizes

    def refusal(self, shortage: float) -> str:
        limits = {"device_memory": self.device, "memory_limit": self.activations}
        given = {name: limit for name, limit in limits.items() if limit < inf}
        asked = " and ".join(f"{name}={limit:.15g}" for name, limit in given.items())
        least = " and ".join(f"{limit + shortage:.15g}" for limit in given.values())
        return f"No cut fits {asked}. The least found that fits is {least}.{_ADVICE * self.recomputes}"

    def _stored(self, own: Slots) -> Memory:
        """All that does not depend on the order. A tied leaf counts on each rank, and if sharded in each slot."""
        if own not in self._fixed:
            profile, read = self.profile, self.profile.read_by(*own)
            stored, wholes = total(read), [total(profile.read_by(slot)) for slot in own]
            is_tied = any(not any(n in slot for slot in own) for leaves in read for n in leaves.readers)
            bucket = min(stored.bucketed, profile.largest_bucket) if profile.replicas > 1 or is_tied else 0
            if profile.sharded and profile.links.on_host:  # gloo gathers and scatters through a copy of its own.
                bucket = max(bucket, *(each.gradients for each in wholes))
            sums = sum(each.gradients for each in wholes)
            shared = stored.parameters, stored.optimizer, stored.update, stored.last_gradients, sums
            parameters, optimizer, update, last, reduced = (-(-size // profile.shares) for size in shared)
            gradients = last + (sums + reduced if profile.sharded else stored.gradients)
            gathered = sum(sorted(each.parameters for each in wholes)[-MAX_WHOLE:]) * profile.sharded
            is_alone = sum(map(len, own)) == len(profile.layers)
            posted = _POSTED_AHEAD * sum(sorted(self._boundaries(own))[-2:]) * (profile.links.on_host and not is_alone)
            other = profile.other + stored.copies + sum(profile.layers[n].untraced for slot in own for n in slot)
            self._fixed[own] = Memory(parameters, gradients, optimizer, other, gathered, 0, posted, bucket, update)
        return self._fixed[own]

    def _reserved(self, own: Slots, remat: frozenset[int]) -> Memory:
        """All but the activations, with what a usual order has in flight."""
        stored, boundaries = self._stored(own), self._boundaries(own)
        return stored._replace(
            in_flight=stored.in_flight + sum(boundaries) * self._least_held + 2 * max(boundaries),
            temporaries=max(stored.temporaries, *(self.profile.slot(slot, remat).temporary for slot in own)),
        )

    def _boundaries(self, own: Slots) -> list[float]:
        return [self.profile.input(layer) for slot in own for layer in (slot.start, slot.stop)]

    def problem(self, partition: Partition, costs: Costs | None = None) -> Problem:
        rest = [self._reserved(own, partition.remat)._replace(update=0).peak for own in partition.by_rank]
        limits = [min(self.device - size, self.activations) for size in rest]
        return Problem(costs or self.profile.costs(partition), partition.placement, self.forest, limits)

    def recomputing(self, problem: Problem) -> list[float]:
        """For each rank, roughly the share of its forwards that must have an R to keep all ranks busy."""
        ranks = zip(problem.limits, problem.least_recomputing(), self._needs(problem, 1), strict=True)
        return [
            (need - limit) / (need - least) if self.recomputes and need > max(limit, least) else 0
            for limit, least, need in ranks
        ]

    def order(self, partition: Partition, costs: Costs) -> Schedule:
        """The fastest order found that fits. Memory that gains next to nothing is left free."""
        problem = self.problem(partition, costs)
        runs = min(max(80_000 // (costs.stages * len(problem.scale)), 4), 400)
        fastest = self.fitting(partition, problem, runs)
        timeline = simulate(fastest, costs)
        for depth in _MODEST:
            limits = list(map(min, self._needs(problem, depth), problem.limits))
            if max(timeline.peak_memory) > max(limits):
                modest = self.fitting(partition, problem.within(limits), runs // 4)
                if simulate(modest, costs).makespan <= timeline.makespan * (1 + _NEGLIGIBLE):
                    return modest
        return fastest

    def _needs(self, problem: Problem, depth: float) -> list[float]:
        """What each rank holds with `depth` times the microbatches that keep all ranks busy."""
        held, sizes = self._under_way(problem.placement, depth), problem.costs.held_after_forward
        return [sum(sizes[slot] * held[slot] for slot in own) for own in problem.stages]

    def fitting(self, partition: Partition, problem: Problem, runs: int) -> Schedule:
        """An order that fits with all that it really has in flight."""
        costs = problem.costs
        least = problem.least_recomputing() if self.recomputes else problem.least_limits
        limits, found = problem.limits, []
        for attempt, share in enumerate(_SHARES):
            posed = problem.within([low + max(0, x - low) * share for low, x in zip(least, limits, strict=True)])
            schedule = solve(posed, runs // (4 if attempt else 1), recompute=any(self.recomputing(posed)))[1]
            usage = self.usage(partition, schedule, costs)
            if max(memory.peak for memory in usage) <= self.device:
                if not attempt:
                    return schedule
                found.append(schedule)
                break
            peaks = zip(limits, simulate(schedule, costs).peak_memory, usage, strict=True)
            limits = [min(limit, held + min(0, self.device - memory.peak)) for limit, held, memory in peaks]
        # The named schedules, and that with one microbatch under way, have little in flight.
        *named, serial = (
            relieved(each, problem.limits, costs, problem.scale, R)
            for each in (*built_in(problem), one_by_one(problem))
        )
        for each in named:
            fits = max(memory.peak for memory in self.usage(partition, each, costs)) <= self.device
            found += [each] * (fits and is_within(each, problem.limits, costs, problem.scale))
        return min([*found, serial], key=lambda each: simulate(each, costs).makespan)

    def usage(self, partition: Partition, schedule: Schedule, costs: Costs) -> list[Memory]:
        """Each rank's bytes at its fullest action, from the rows that the runtime will run."""
        temporaries = [self.profile.slot(slot, partition.remat).temporary for slot in partition.slots]
        found, rows, memory = [], lower(schedule, costs=costs), simulate(schedule, costs).memory or ()
        for own, row, held in zip(partition.by_rank, rows, memory, strict=True):
            stored = self._stored(own)
            during = [
                (
                    max(held[n : n + (2 if action.kind is I else 1)]),  # An I may leave more than it uses up.
                    stored.in_flight + in_flight,
                    max(stored.temporaries, temporaries[action.stage]),
                )
                for n, (action, in_flight) in enumerate(_in_flight(row, schedule, costs))
            ]
            activations, in_flight, temporary = max(during, key=sum)
            found.append(stored._replace(activations=activations, in_flight=in_flight, temporaries=temporary))
        return found


def _in_flight(row: Sequence[Action], schedule: Schedule, costs: Costs) -> Iterator[tuple[Action, float]]:
    """Each compute of a lowered row, and the bytes of the outputs and gradients that wait on its rank meanwhile."""
    steps = {flow.name: flow.step for flow in FLOWS}
    waiting: set[Value] = set()
    for action in row:
        if action.kind in RECEIVES | WAITS:  # A receive adds its value, and the wait for a send takes it away.
            waiting ^= {FLOW_OF_TRANSFER[action.kind].carried(action)}
        elif kind := schedule.graph.kinds.get(action.kind):
            yield action, sum(costs.output_bytes[min(stage, stage + steps[name])] for name, stage, _ in waiting)
            waiting -= {value_of(name, action) for name in kind.uses_up if name in FLOW_OF_NAME}
            read = [name for name in kind.writes if name in steps and 0 <= action.stage + steps[name] < costs.stages]
            waiting |= {value_of(name, action) for name in read}
