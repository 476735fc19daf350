"""Pure functions from schedules to schedules."""

from collections import deque
from collections.abc import Set

from fpipe.programs.actions import Action, F, Kind, Overlap
from fpipe.programs.schedule import Schedule

_RUN_AHEAD = 2


def without(schedule: Schedule, kinds: Set[Kind]) -> Schedule:
    return Schedule([c for c in row if isinstance(c, Overlap) or c.kind not in kinds] for row in schedule.rows)


def forward_only(schedule: Schedule) -> Schedule:
    """The forwards alone, in an order whose memory does not grow with the number of microbatches."""
    return Schedule([action for _, action in row] for row in forward_ticks(schedule))


def forward_ticks(schedule: Schedule) -> list[list[tuple[int, Action]]]:
    """Each rank's forwards with the tick at which they run. Each stage keeps its own order of microbatches.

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
    return rows
