"""Microbatches with parents."""

import operator
from collections.abc import Iterable

from fpipe.programs.actions import ScheduleError

Parents = tuple[int | None, ...]  # for each microbatch, an earlier one or None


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
                f"The parent of microbatch {child} is {parent}. It must be an earlier microbatch, or None for no parent."
            )
    return numbers
