"""A checked program."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from fpipe.programs.actions import COLLECTIVES, Action, B, Cell, F, I, Kind, Overlap, ScheduleError, flatten
from fpipe.programs.graph import Graph, refuse
from fpipe.programs.notation import parse, read_csv, write_csv
from fpipe.programs.simulate import run, simulate


@dataclass(frozen=True, init=False, repr=False)
class Schedule:
    """What each rank does, in order. Only a program that is complete and free of deadlock can be constructed.

    A row is a list of actions or strings, or one string with spaces between its cells:

    >>> Schedule(["0F0 0F1 0B0 0B1", "1F0 1B0 1F1 1B1"])
    <Schedule of 2 ranks, 2 stages, 2 microbatches>
    """

    rows: tuple[tuple[Cell, ...], ...]

    def __init__(self, rows: Iterable[str | Iterable[Cell | str | None]]) -> None:
        if isinstance(rows, str | dict):
            raise ScheduleError("Schedule takes a list with a row for each rank. Schedule.from_csv takes text.")
        faults: list[str] = []
        object.__setattr__(self, "rows", tuple(_read_row(rank, row, faults) for rank, row in enumerate(rows)))
        refuse(faults)
        run(self.graph, [0] * len(self.graph.actions))

    @classmethod
    def from_csv(cls, text: str) -> Self:
        """Read PyTorch's notation, with or without communication."""
        return cls(read_csv(text))

    def to_csv(self) -> str:
        return write_csv(self.rows)

    @cached_property
    def graph(self) -> Graph:
        return Graph(tuple(map(flatten, self.rows)))

    @property
    def ranks(self) -> int:
        return len(self.rows)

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
        return hash(self.rows)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.rows,)  # The cached hash would be wrong in another process.

    def __repr__(self) -> str:
        return f"<Schedule of {self.ranks} ranks, {self.stages} stages, {self.microbatches} microbatches>"

    def _repr_svg_(self) -> str | None:
        return simulate(self)._repr_svg_()


def _read_row(rank: int, row: str | Iterable[Cell | str | None], faults: list[str]) -> tuple[Cell, ...]:
    cells = []
    for position, cell in enumerate(row.replace(",", " ").split() if isinstance(row, str) else row):
        try:
            if cell is not None and cell != "":
                cells.append(cell if _is_sound(cell) else _read_cell(cell))
        except ScheduleError as error:
            faults.append(f"Rank {rank}, position {position}: {error}")
    return tuple(cells)  # type: ignore[arg-type]


def _is_sound(cell: object) -> bool:
    """Whether this is a well-formed action with a microbatch. Anything else goes through the notation."""
    if type(cell) is not Action:
        return False
    stage, kind, microbatch = cell
    typed = type(stage) is int and type(kind) is Kind and type(microbatch) is int
    return typed and stage >= 0 <= (microbatch or 0) and kind not in COLLECTIVES


def _read_cell(written: object) -> Cell:
    cell = parse(str(written))
    if isinstance(cell, Overlap) and (cell.forward.kind is not F or cell.backward.kind not in (B, I)):
        raise ScheduleError(f"{cell} must pair an F with a B or an I, in that order.")
    return cell
