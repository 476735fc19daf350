"""Cuts long branches into chains, and groups short ones, so that each piece is one microbatch."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fpipe.packing.prefixes import Branch

_MOST_SHRINKAGE = 4  # of a chain's pieces. Yet shorter ones would slow the kernels down.


class Piece(NamedTuple):
    """The tokens from `start` to `stop` of some branches, one in each row. Those that stop earlier are padded."""

    parent: int | None
    start: int
    stop: int
    branches: Sequence[Branch]


class TokenBudget(NamedTuple):
    """What a microbatch may hold, and what it costs. The unit of cost is a token that attends to nothing."""

    max_tokens: int
    width: int

    @property
    def overhead(self) -> float:
        """The fixed cost of a microbatch. Whoever chooses `max_tokens` makes that a small part of a full one."""
        return self.max_tokens / 16

    def cost_up_to(self, position: Any) -> Any:
        """A transformer block spends as long on attending to 5 * width keys as on the rest of a token."""
        return position + position**2 / (2 * 5 * self.width)

    def cost(self, piece: Piece) -> float:
        return float(self.overhead + len(piece.branches) * (self.cost_up_to(piece.stop) - self.cost_up_to(piece.start)))


def pieces(roots: Sequence[Branch], budget: TokenBudget) -> list[Piece]:
    """Depth first, so that each carry is soon done with."""
    result: list[Piece] = []
    waiting = _siblings(None, 0, roots, budget)[::-1]
    while waiting:
        piece = waiting.pop()
        parent = piece.parent
        for start, stop in pairwise(_bounds(piece.start, piece.stop, budget)):
            result.append(Piece(parent, start, stop, piece.branches))
            parent = len(result) - 1
        waiting += _siblings(parent, piece.stop, piece.branches[0].children, budget)[::-1]
    return result


def _siblings(parent: int | None, start: int, branches: Sequence[Branch], budget: TokenBudget) -> list[Piece]:
    """Uncut pieces for branches with one parent. A branch with children is alone, since it must not be padded."""
    leaves = sorted((branch for branch in branches if not branch.children), key=lambda branch: -branch.stop)
    groups = [[branch] for branch in branches if branch.children]
    groups += [leaves[span] for span in _groups([leaf.stop - start for leaf in leaves], budget)]
    return [Piece(parent, start, group[0].stop, group) for group in groups]


def _groups(lengths: Sequence[int], budget: TokenBudget) -> list[slice]:
    """The runs of these falling lengths that cost least in padding and overhead. A length over the limit is alone."""
    least = np.zeros(len(lengths) + 1)  # the cost from each length on
    sizes = [0] * len(lengths)  # of the run that begins there
    for first, length in reversed(list(enumerate(lengths))):
        rests = least[first + 1 :][: max(1, budget.max_tokens // length)]
        tokens = length * np.arange(1, len(rests) + 1)
        unevenness = tokens**2 / budget.max_tokens / 100  # It only breaks ties, in favour of equal runs.
        costs = budget.overhead + tokens + unevenness + rests
        least[first], sizes[first] = costs.min(), int(costs.argmin()) + 1
    bounds = [0]
    while bounds[-1] < len(lengths):
        bounds.append(bounds[-1] + sizes[bounds[-1]])
    return [slice(*pair) for pair in pairwise(bounds)]


def _bounds(start: int, stop: int, budget: TokenBudget) -> list[int]:
    """Where to cut, for the fewest pieces of equal cost that all fit. The first is the longest."""
    if stop - start <= budget.max_tokens:
        return [start, stop]
    positions = np.arange(start, stop + 1)
    each = np.diff(budget.cost_up_to(positions))
    costs = np.append(0, each.clip(max=_MOST_SHRINKAGE * each[0]).cumsum())
    count = math.ceil(costs[-1] / costs[budget.max_tokens])
    return sorted({round(bound) for bound in np.interp(np.linspace(0, costs[-1], count + 1), costs, positions)})
