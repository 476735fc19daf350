"""Microbatches with parents, and the orders in which a stage can take them."""

import operator
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from fpipe.programs.actions import ScheduleError

Parents = tuple[int | None, ...]  # for each microbatch, an earlier one or None


class Forest(NamedTuple):
    """The microbatches of one step. `work` has their times and memory, relative to each other."""

    parents: Parents
    work: tuple[float, ...]

    @staticmethod
    def flat(microbatches: int) -> "Forest":
        return Forest((None,) * microbatches, (1,) * microbatches)

    def renumbered(self, order: Sequence[int]) -> "Forest":
        """The forest of the microbatches in `order`, which has each one's parent before it."""
        number = {old: new for new, old in enumerate(order)}
        parents = tuple(None if (parent := self.parents[old]) is None else number[parent] for old in order)
        return Forest(parents, tuple(self.work[old] for old in order))

    def relative(self) -> "Forest":
        """With a mean work of 1."""
        total = sum(self.work)
        return self._replace(work=tuple(work * len(self.work) / total if total else 1 for work in self.work))


def checked_parents(parents: Iterable[int | None] | None, microbatches: int) -> Parents:
    """`parents` as a tuple of plain integers. None stands for microbatches that have no parents."""
    if parents is None:
        return (None,) * microbatches
    try:
        numbers = tuple(None if parent is None else operator.index(parent) for parent in parents)
    except TypeError:
        raise ScheduleError(f"`parents` has a number or None for each microbatch, and cannot be {parents!r}.") from None
    if len(numbers) != microbatches:
        raise ScheduleError(f"There are {microbatches} microbatches, but `parents` has {len(numbers)} entries.")
    for child, parent in enumerate(numbers):
        if parent is not None and not 0 <= parent < child:
            raise ScheduleError(
                f"The parent of microbatch {child} is {parent}. It must be an earlier microbatch, or None."
            )
    return numbers


def has_parents(parents: Parents) -> bool:
    return parents.count(None) < len(parents)


def last_descendants(parents: Parents) -> list[int]:
    """For each microbatch, the last one whose backward its own must wait for; itself if it has no children."""
    last = list(range(len(parents)))
    for child in reversed(range(len(parents))):
        if (parent := parents[child]) is not None:
            last[parent] = max(last[parent], last[child])
    return last


def backward_order(parents: Parents) -> list[int]:
    """If the forwards run as numbered, the order in which the backwards become possible."""
    last = last_descendants(parents)
    return sorted(range(len(parents)), key=lambda microbatch: (last[microbatch], -microbatch))


def least_held(forest: Forest) -> list[float]:
    """What a stage must hold after each forward, if every backward runs as soon as it can. Forwards run as numbered."""
    changes = [*forest.work, 0]
    for work, last in zip(forest.work, last_descendants(forest.parents), strict=True):
        changes[last + 1] -= work
    return list(accumulate(changes[:-1]))


def along_ancestors(parents: Parents, amounts: Sequence[float]) -> list[float]:
    """For each microbatch, the sum of its ancestors' amounts."""
    sums: list[float] = []
    for parent in parents:
        sums.append(0 if parent is None else sums[parent] + amounts[parent])
    return sums


def depth_first(forest: Forest) -> list[int]:
    """Tree after tree, with the short ones first and last, so that a pipeline fills and drains quickly."""
    children: list[list[int]] = [[] for _ in forest.parents]
    totals = list(forest.work)
    for child in reversed(range(len(totals))):
        if (parent := forest.parents[child]) is not None:
            children[parent].append(child)
            totals[parent] += totals[child]
    rising = sorted((m for m, parent in enumerate(forest.parents) if parent is None), key=totals.__getitem__)
    order, stack = [], [*rising[1::2], *reversed(rising[::2])]
    while stack:
        order.append(stack.pop())
        stack += children[order[-1]]
    return order


def whole_trees(parents: Parents, bounds: Iterable[int]) -> list[int]:
    """Each bound between microbatches, moved to the nearest end of a tree. A bound of 0 stays."""
    reach = accumulate(last_descendants(parents), max)
    ends = [microbatch + 1 for microbatch, last in enumerate(reach) if last == microbatch]
    return [min(reversed(ends), key=lambda end: abs(end - bound)) if bound else 0 for bound in bounds]
