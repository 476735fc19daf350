"""Finds the prefixes that rows share, where computing them once saves more than it costs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fpipe.packing.rows import Integers

_SHORTEST = 8  # A shorter prefix, such as a start token, saves less than its children pay to attend to it apart.


class Branch(NamedTuple):
    """Tokens that some neighbouring rows have in common, from where the parent branch stops."""

    rows: range  # The last one reaches `stop`. Others may end earlier.
    stop: int
    children: Sequence["Branch"] = ()


def branches(rows: Sequence[Integers], overhead: float) -> list[Branch]:
    """The roots of the tree of prefixes.

    Args:
        rows: The rows' tokens, sorted. The last is not empty.
        overhead: The fixed cost of a microbatch, in tokens.
    """
    forks: list[tuple[int, list[Branch]]] = [(0, [])]  # on the way to the current row: a depth, and what leaves there
    first = 0
    for number, row in enumerate(rows):
        common = _common_length(row, rows[number + 1]) if number + 1 < len(rows) else 0
        if common == len(row):  # The next row computes all of this one.
            continue
        finished = [Branch(range(first, number + 1), len(row))]
        first = number + 1
        while forks[-1][0] > common:
            depth, children = forks.pop()
            children += finished
            saved = (len(children) - 1) * (depth - max(common, forks[-1][0]))
            # The prefix takes a microbatch, and its children can no longer fill one up with other rows.
            pays = saved > 2 * overhead and depth >= min(_SHORTEST, overhead)
            finished = [Branch(range(children[0].rows.start, first), depth, children)] if pays else children
        if forks[-1][0] < common:
            forks.append((common, []))
        forks[-1][1].extend(finished)
    return forks[0][1]


def _common_length(a: Integers, b: Integers) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length
