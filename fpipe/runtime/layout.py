"""Which stages read each leaf of a tree, and which ranks hold it."""

from collections.abc import Sequence
from dataclasses import dataclass

from fpipe.core.combining import Rules
from fpipe.core.paths import Selection


@dataclass(frozen=True, eq=False)
class TreeLayout:
    """A tree's structure, resolved against the stages."""

    paths: tuple[str, ...]
    selections: tuple[Selection, ...]  # for each stage
    holders: tuple[tuple[int, ...], ...]  # the ranks of each leaf
    unnamed: tuple[int, ...]
    frozen: frozenset[int]
    description: str
    rules: Rules  # for combining the replicas' state
    readers: Sequence[Sequence[int]]  # the stages of each leaf
