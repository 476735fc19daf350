"""Pure functions from schedules to schedules."""

from collections.abc import Iterable, Iterator, Set

from fpipe.programs.actions import COMPUTES, WAITS, Action, B, Cell, I, Kind, Overlap, W, flatten
from fpipe.programs.lower import lower
from fpipe.programs.schedule import Schedule
from fpipe.programs.simulate import Costs


def split_backward(schedule: Schedule) -> Schedule:
    """Each B as an I and then a W, so that its gradient can leave before the W."""

    def split(row: tuple[Cell, ...]) -> Iterator[Cell]:
        owed: list[Action] = []
        for cell in row:
            if not (owed and cell == owed[0]._replace(kind=Kind.SEND_B)):
                yield from owed
                owed = []
            if (last := flatten([cell])[-1]).kind is B:
                cell, owed = _with_last_kind(cell, I), [last._replace(kind=W)]
            yield cell
        yield from owed

    return Schedule(map(split, schedule.rows))


def fuse_backward(schedule: Schedule) -> Schedule:
    """Each I that its own W follows at once as one B, wherever that delays no send."""

    def fuse(row: tuple[Cell, ...]) -> list[Cell]:
        fused = list(row[:1])
        for cell in row[1:]:
            last = flatten(fused[-1:])[-1]
            # Only a send that lowering places can leave between neighbours in the row.
            sends = not schedule.graph.has_transfers and schedule.graph.crosses(last.stage, last.stage - 1)
            if last.kind is I and cell == last._replace(kind=W) and not sends:
                fused[-1] = _with_last_kind(fused[-1], B)
            else:
                fused.append(cell)
        return fused

    return Schedule(map(fuse, schedule.rows))


def forward_only(schedule: Schedule) -> Schedule:
    """The forwards alone, in an order whose memory does not grow with the number of microbatches."""
    return _keep(lower(schedule, forward_only=True), COMPUTES)


def add_transfers(schedule: Schedule, costs: Costs | None = None) -> Schedule:
    """The schedule with its sends and receives written out, where lowering puts them."""
    return _keep(lower(schedule, costs=costs, forward_only=schedule.graph.forward_only), set(Kind) - WAITS)


def compute_only(schedule: Schedule) -> Schedule:
    """The schedule without transfers and collectives, which is the form that PyTorch loads by default."""
    return _keep(schedule.rows, COMPUTES)


def _keep(rows: Iterable[Iterable[Cell]], kinds: Set[Kind]) -> Schedule:
    return Schedule([cell for cell in row if isinstance(cell, Overlap) or cell.kind in kinds] for row in rows)


def _with_last_kind(cell: Cell, kind: Kind) -> Cell:
    if isinstance(cell, Overlap):
        return Overlap(cell.forward, cell.backward._replace(kind=kind))
    return cell._replace(kind=kind)
