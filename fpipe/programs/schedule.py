"""A checked program."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Self

from fpipe.programs.actions import COLLECTIVES, Action, B, Cell, F, I, Kind, Overlap, Rows, ScheduleError
from fpipe.programs.forests import Parents
from fpipe.programs.graph import Graph, refuse
from fpipe.programs.kinds import ActionKind, table
from fpipe.programs.notation import parse, read_csv, read_parents, write_csv
from fpipe.programs.simulate import run, simulate

WrittenRow = str | Iterable[Cell | str | None]


@dataclass(frozen=True, init=False, repr=False)
class Schedule:
    """What each rank does, in order. Only a program that is complete and free of deadlock can be constructed.

    Args:
        rows: One for each rank: a list of actions or strings, or one string with spaces between its cells.
        kinds: The `ActionKind`s of your own that the rows use.
        parents: For each microbatch, an earlier one or None. A stage must run a parent's F before its children's, and
            its backward after theirs. A batch with just these parents runs in this order.

    >>> Schedule(["0F0 0F1 0B0 0B1", "1F0 1B0 1F1 1B1"])
    <Schedule of 2 ranks, 2 stages, 2 microbatches>
    """

    actions: Rows  # for each rank
    kinds: tuple[ActionKind, ...]
    paired: frozenset[Action]  # the forwards that share a cell with the backward after them
    parents: Parents
    graph: Graph = field(compare=False)

    def __init__(
        self,
        rows: Iterable[WrittenRow],
        kinds: Iterable[ActionKind] = (),
        *,
        parents: Iterable[int | None] | None = None,
    ) -> None:
        if isinstance(rows, str | dict):
            raise ScheduleError("Schedule takes a list with a row for each rank. Schedule.from_csv takes text.")
        object.__setattr__(self, "kinds", tuple(kinds))
        faults: list[str] = []
        own = _names(self.kinds)
        cells = [_read_row(rank, row, own, faults) for rank, row in enumerate(rows)]
        refuse(faults)
        object.__setattr__(self, "actions", tuple(tuple(_unpaired(row)) for row in cells))
        object.__setattr__(self, "paired", frozenset(c.forward for row in cells for c in row if type(c) is Overlap))
        object.__setattr__(self, "graph", Graph(self.actions, table(self.kinds), parents))
        object.__setattr__(self, "parents", self.graph.parents)
        run(self.graph, [0] * len(self.graph.actions))

    @classmethod
    def from_csv(cls, text: str, kinds: Sequence[ActionKind] = ()) -> Self:
        """Read `text` in PyTorch's notation, with or without communication, and with these `kinds` of your own."""
        return cls(read_csv(text, _names(kinds)), kinds, parents=read_parents(text))

    def to_csv(self) -> str:
        """The schedule in PyTorch's notation, with a line for each rank. Parents go into a comment."""
        return write_csv(self.rows, self.parents)

    @cached_property
    def rows(self) -> tuple[tuple[Cell, ...], ...]:
        """The cells of each rank, as written."""
        return tuple(map(tuple, self._cells(self.actions)))

    def with_actions(self, rows: Iterable[Iterable[Action]]) -> Self:
        """A schedule with these `rows` of actions, and this one's kinds and parents."""
        return type(self)(self._cells(rows), self.kinds, parents=self.parents)

    def _cells(self, rows: Iterable[Iterable[Action]]) -> Iterator[list[Cell]]:
        for row in rows:
            cells: list[Any] = []
            for action in row:
                pairs = cells and cells[-1] in self.paired and action.kind in (B, I)
                cells.append(Overlap(cells.pop(), action) if pairs else action)
            yield cells

    @property
    def ranks(self) -> int:
        return len(self.actions)

    @property
    def stages(self) -> int:
        return self.graph.stages

    @property
    def microbatches(self) -> int:
        return self.graph.microbatches

    @cached_property
    def placement(self) -> tuple[int, ...]:
        """The rank of each stage."""
        return tuple(self.graph.home[stage] for stage in range(self.stages))

    @cached_property
    def _hash(self) -> int:
        return hash(self.actions)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        # The cached hash would be wrong in another process.
        return partial(type(self), parents=self.parents), (self.rows, self.kinds)

    def __repr__(self) -> str:
        return f"<Schedule of {self.ranks} ranks, {self.stages} stages, {self.microbatches} microbatches>"

    def _repr_svg_(self) -> str | None:
        return simulate(self)._repr_svg_()


def _names(kinds: Iterable[ActionKind]) -> set[str]:
    return {name for name in table(kinds) if not isinstance(name, Kind)}


def _unpaired(row: Iterable[Cell]) -> Iterator[Action]:
    return (action for cell in row for action in (cell if isinstance(cell, Overlap) else (cell,)))


def _read_row(rank: int, row: WrittenRow, own: Collection[str], faults: list[str]) -> tuple[Cell, ...]:
    cells = []
    for position, cell in enumerate(row.replace(",", " ").split() if isinstance(row, str) else row):
        try:
            if cell is not None and cell != "":
                cells.append(cell if _is_sound(cell) else _read_cell(cell, own))
        except ScheduleError as error:
            faults.append(f"Rank {rank}, position {position}: {error}")
    return tuple(cells)  # type: ignore[arg-type]


def _is_sound(cell: object) -> bool:
    """Whether this is a well-formed action with a microbatch. Anything else goes through the notation."""
    if type(cell) is not Action:
        return False
    stage, kind, microbatch = cell
    if type(stage) is not int or type(kind) is not Kind or type(microbatch) is not int:
        return False
    return stage >= 0 and microbatch >= 0 and kind not in COLLECTIVES


def _read_cell(written: object, own: Collection[str]) -> Cell:
    cell = parse(str(written), own)
    if isinstance(cell, Overlap) and (cell.forward.kind is not F or cell.backward.kind not in (B, I)):
        raise ScheduleError(f"{cell} must pair an F with a B or an I, in that order.")
    return cell
