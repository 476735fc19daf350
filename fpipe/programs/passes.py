"""Pure functions from schedules to schedules."""

from collections.abc import Iterator, Sequence

from fpipe.programs.actions import WAITS, Action, B, I, Kind, W
from fpipe.programs.kinds import BACKWARD
from fpipe.programs.lower import lower
from fpipe.programs.memory import offload, recompute
from fpipe.programs.schedule import Schedule
from fpipe.programs.simulate import Costs

__all__ = ["add_transfers", "compute_only", "forward_only", "fuse_backward", "offload", "recompute", "split_backward"]


def split_backward(schedule: Schedule) -> Schedule:
    """Each B of `schedule` as an I and then a W, so that its gradient can leave before the W."""

    def split(row: Sequence[Action]) -> Iterator[Action]:
        owed: list[Action] = []
        for action in row:
            if not (owed and action == owed[0]._replace(kind=Kind.SEND_B)):
                yield from owed
                owed = []
            if action.kind is B:
                action, owed = action._replace(kind=I), [action._replace(kind=W)]
            yield action
        yield from owed

    return schedule.with_actions(map(split, schedule.actions))


def fuse_backward(schedule: Schedule) -> Schedule:
    """Each I of `schedule` that its own W follows at once as one B, wherever that delays no send."""
    graph = schedule.graph

    def fuse(row: Sequence[Action]) -> list[Action]:
        fused = list(row[:1])
        for action in row[1:]:
            last = fused[-1]
            # Only a send that lowering places can leave between neighbours in the row.
            sends = not graph.has_transfers and graph.crosses(last.stage, last.stage + BACKWARD.step)
            if last.kind is I and action == last._replace(kind=W) and not sends:
                fused[-1] = last._replace(kind=B)
            else:
                fused.append(action)
        return fused

    return schedule.with_actions(map(fuse, schedule.actions))


def forward_only(schedule: Schedule) -> Schedule:
    """The forwards of `schedule` alone, in an order whose memory does not grow with the number of microbatches."""
    rows = lower(schedule, forward_only=True)
    return Schedule(([action for action in row if action.is_compute] for row in rows), parents=schedule.parents)


def add_transfers(schedule: Schedule, costs: Costs | None = None) -> Schedule:
    """`schedule` with its sends and receives written out, where lowering puts them under these `costs`."""
    rows = lower(schedule, costs=costs, forward_only=schedule.graph.forward_only)
    without_waits = ([action for action in row if action.kind not in WAITS] for row in rows)
    return Schedule(without_waits, schedule.kinds, parents=schedule.parents)


def compute_only(schedule: Schedule) -> Schedule:
    """`schedule` without transfers and collectives, which is the form that PyTorch loads by default."""
    return schedule.with_actions([action for action in row if action.is_compute] for row in schedule.actions)
