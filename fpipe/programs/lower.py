"""Lowering: from a schedule to the rows that the runtime runs, with every effect explicit.

Each action gets a key in one global order, by simulated time, and both ends of a transfer get the same key. A row is
that order's projection on a rank. So the earliest unfinished event can always run, even if all of them block.
"""

import heapq
import math
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from operator import itemgetter

from fpipe.programs.actions import WAITS, Action, F, Kind, Rows, ScheduleError
from fpipe.programs.graph import Graph
from fpipe.programs.schedule import Schedule
from fpipe.programs.simulate import Costs, durations, fit, run

# How many unread outputs a stage may have when there are only forwards.
_RUN_AHEAD = 2

# What comes first among events at the same time.
_TRANSFER, _COLLECTIVE, _WAIT, _COMPUTE = range(4)

# Time, one of the above, a number that breaks ties alike on all ranks, and the action.
Event = tuple[float, int, int, Action]

# A program with the start and end of each action.
Timing = tuple[Graph, list[float], list[float]]


def lower(
    schedule: Schedule,
    *,
    costs: Costs | None = None,
    scale: Sequence[float] | None = None,
    forward_only: bool = False,
    replicated: bool = False,
    sharded: bool = False,
    max_whole: int = 3,
    aligned: bool = False,
) -> Rows:
    """One flat row of actions per rank.

    A SEND and its RECV post a transfer, right after its producer or where the schedule has the SEND. A WAIT retires
    the send, about one compute after its consumer begins. With `replicated`, REDUCE_GRAD follows a stage's last
    compute. With `sharded`, UNSHARD and RESHARD also keep at most `max_whole` stages of a rank whole or in flight.

    With `aligned`, the collectives come in an order that does not depend on the schedule's, so that replicas may run
    different ones: every stage is gathered at the start, and the stages are reduced from the last to the first.
    """
    if max_whole < 1:
        raise ScheduleError(f"max_whole must be at least 1, not {max_whole}.")
    if schedule.graph.forward_only and not forward_only:
        raise ScheduleError("This schedule has only forwards, so it cannot give gradients.")
    timing = _time_forwards(schedule) if forward_only else _time(schedule, costs, scale)
    graph, _, ends = timing
    reduced_at = _reductions(graph, ends, aligned=aligned) if replicated or sharded else {}
    rows = []
    for numbers, events in _computes_and_transfers(timing):
        if replicated or sharded:
            computes = [(graph.actions[n], ends[n]) for n in numbers if graph.actions[n].is_compute]
            stages = sorted({action.stage for action, _ in computes}, reverse=True)
            collectives = [
                *((reduced_at[stage], Action(stage, Kind.REDUCE_GRAD)) for stage in stages if not forward_only),
                *(_gathers(computes, len(stages) if aligned else max_whole) if sharded else ()),
            ]
            events += ((time, _COLLECTIVE, n, action) for n, (time, action) in enumerate(collectives))
        rows.append(tuple(map(itemgetter(3), sorted(events))))
    return tuple(rows)


def idle_rows(placement: Sequence[int], *, forward_only: bool, sharded: bool) -> Rows:
    """The rows of a replica without microbatches, which only takes part in the others' `aligned` collectives."""
    rows: list[list[Action]] = [[] for _ in set(placement)]
    for stage, rank in enumerate(placement):
        rows[rank] += [Action(stage, Kind.UNSHARD)] * sharded
    for stage, rank in reversed(list(enumerate(placement))):
        rows[rank] += [Action(stage, Kind.RESHARD)] * sharded + [Action(stage, Kind.REDUCE_GRAD)] * (not forward_only)
    return tuple(map(tuple, rows))


def _time(schedule: Schedule, costs: Costs | None, scale: Sequence[float] | None) -> Timing:
    graph = schedule.graph
    if any(action.kind in WAITS for action in graph.actions):
        graph = Graph(tuple(tuple(a for a in row if a.kind not in WAITS) for row in schedule.actions), graph.kinds)
    costs, scale = fit(graph, costs, scale)
    lengths = durations(graph, costs, scale)
    # Every compute takes some time, so that time alone orders it before whatever needs it.
    least = (max(*lengths, *costs.gather) + max(map(costs.delay, range(costs.stages))) or 1) * 1e-6
    lengths = [least if t < least and a.is_compute else t for a, t in zip(graph.actions, lengths, strict=True)]
    return graph, *run(graph, lengths, costs)


def _time_forwards(schedule: Schedule) -> Timing:
    """The forwards alone, a tick each, in an order whose memory does not grow with the number of microbatches.

    A rank runs its deepest stage that is ready, and a stage pauses while its outputs pile up unread.
    """
    queues: list[deque[Action]] = [deque() for _ in range(schedule.stages)]
    for action in schedule.graph.actions:
        if action.kind is F:
            queues[action.stage].append(action)
    unread: list[set[int | None]] = [set() for _ in queues]
    rows: list[list[tuple[int, Action]]] = [[] for _ in range(schedule.ranks)]
    tick, last = 0, schedule.stages - 1
    while queues[last]:
        busy = set()
        for stage in range(last, -1, -1):  # Downstream first, so that a stage sees only what earlier ticks made.
            queue, rank = queues[stage], schedule.placement[stage]
            if rank in busy or not queue or (stage and queue[0].microbatch not in unread[stage - 1]):
                continue
            if stage < last and len(unread[stage]) >= _RUN_AHEAD and queues[stage + 1][0].microbatch in unread[stage]:
                continue
            action = queue.popleft()
            rows[rank].append((tick, action))
            busy.add(rank)
            unread[stage].add(action.microbatch)
            if stage:
                unread[stage - 1].remove(action.microbatch)
        tick += 1
    starts: list[float] = [tick for row in rows for tick, _ in row]
    graph = Graph(tuple(tuple(action for _, action in row) for row in rows), schedule.graph.kinds)
    return graph, starts, [start + 1 for start in starts]


def _computes_and_transfers(timing: Timing) -> Iterator[tuple[range, list[Event]]]:
    """For each rank, the numbers of its actions and its events."""
    graph, starts, ends = timing
    consumers = {source: n for n, source in enumerate(graph.source) if source is not None}
    slack = (sum(ends) - sum(starts)) / sum(action.is_compute for action in graph.actions)
    for first, stop in pairwise(graph.offsets):
        events: list[Event] = []
        for n in range(first, stop):
            stage, kind, microbatch = action = graph.actions[n]
            if kind in graph.kinds:
                events.append((starts[n], _COMPUTE, n, action))
            if (source := graph.source[n]) is not None:
                events.append((ends[source], _TRANSFER, source, Action(stage, graph.flow[n].receive, microbatch)))
            if n in consumers:
                flow = graph.flow[consumers[n]]
                events.append((ends[n], _TRANSFER, n, Action(stage, flow.send, microbatch)))
                # The wait stands right before a compute, where a stall holds up no transfer.
                later = bisect_left(starts, starts[consumers[n]] + slack, n + 1, stop)
                time = starts[later] if later < stop else math.inf
                events.append((time, _WAIT, n, Action(stage, flow.wait, microbatch)))
        yield range(first, stop), events


def _reductions(graph: Graph, ends: Sequence[float], *, aligned: bool) -> dict[int, float]:
    """When each stage's gradients are reduced: after its last compute and, if `aligned`, after all later stages'."""
    last = {action.stage: end for action, end in zip(graph.actions, ends, strict=True) if action.is_compute}
    stages = sorted(last, reverse=True)
    return dict(zip(stages, accumulate(map(last.__getitem__, stages), max), strict=True)) if aligned else last


def _gathers(computes: list[tuple[Action, float]], max_whole: int) -> Iterator[tuple[float, Action]]:
    """When to gather and free a rank's stages. Evicting the one needed latest gives the fewest gathers."""
    next_use: list[float] = []
    upcoming: dict[int, int] = {}
    for n, (action, _) in reversed(list(enumerate(computes))):
        next_use.append(upcoming.get(action.stage, math.inf))
        upcoming[action.stage] = n
    stays: list[tuple[int, float]] = []  # For each gather, in order of need: its stage and the end of its last use.
    whole: dict[int, tuple[float, int]] = {}  # For each whole stage: its next use and its stay.
    for ((stage, _, _), end), needed in zip(computes, reversed(next_use), strict=True):
        if stage in whole:
            stay = whole[stage][1]
            stays[stay] = stage, end
        else:
            if len(whole) == max_whole:
                del whole[max(whole, key=whole.__getitem__)]
            stay = len(stays)
            stays.append((stage, end))
        whole[stage] = needed, stay
    # Each gather starts as soon as there is room for it and its stage has been freed.
    yield from ((end, Action(stage, Kind.RESHARD)) for stage, end in stays)
    free_at, time = [0.0] * min(max_whole, len(stays)), 0.0
    freed: dict[int, float] = {}
    for stage, end in stays:
        time = max(time, heapq.heapreplace(free_at, end), freed.get(stage, 0.0))
        freed[stage] = end
        yield time, Action(stage, Kind.UNSHARD)
