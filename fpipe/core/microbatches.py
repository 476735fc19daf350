"""Cuts a batch into microbatches."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fpipe.core.cutting import even_bounds, holds_plain_values, keep_mark, split, unshared
from fpipe.core.pending import on_demand
from fpipe.core.stage import Stage
from fpipe.core.trees import Structure, Tree, flatten, fresh
from fpipe.errors import Error
from fpipe.programs.forests import Forest, Parents, along_ancestors, checked_parents, has_parents, whole_trees
from fpipe.programs.simulate import amounts

Flat = tuple[list[Any], Structure]

EMPTY = "The batch is empty: it has no examples and no microbatches."


@dataclass(frozen=True, init=False)
class Microbatches:
    """A batch that is cut already, into any number of parts of any shapes.

    Args:
        parts: The microbatches.
        parents: For each one, the number of an earlier microbatch or None. A stage with `carry=True` gets what it
            returned for the parent. A chain is a long sequence in pieces, and a tree shares prefixes.
        work: For each one, how long it takes, in any unit. It changes only the order of the step.
    """

    parts: tuple[Tree, ...]
    parents: Parents
    work: tuple[float, ...] | None

    def __init__(
        self, parts: Iterable[Tree], parents: Iterable[int | None] | None = None, *, work: Iterable[float] | None = None
    ) -> None:
        object.__setattr__(self, "parts", tuple(parts))
        object.__setattr__(self, "parents", checked_parents(parents, len(self.parts)))
        object.__setattr__(self, "work", None if work is None else amounts("work", work))
        if self.work is not None and len(self.work) != len(self.parts):
            raise Error(f"There are {len(self.parts)} microbatches, but `work` has {len(self.work)} entries.")

    def for_stages(self, stages: Sequence[Stage]) -> "Microbatches":
        """The same batch, in a form that `stages` can run."""
        return self


def flat_batch(batch: Tree) -> Flat:
    """The leaves of a batch, cut or not, shared ones too. A column of plain values is one leaf."""
    return flatten(vars(batch) if isinstance(batch, Microbatches) else batch, holds_plain_values)


def deal(
    batch: Tree, stages: Sequence[Stage], count: int, device: torch.device | None, replicas: int = 1
) -> list[Microbatches]:
    """The batch of each of `replicas`, cut. `Microbatches` are dealt out in order, in whole trees."""
    if isinstance(batch, Microbatches):
        batch = batch.for_stages(stages)
    parts = cut(batch, count * replicas, device)
    parents, work = (batch.parents, batch.work) if isinstance(batch, Microbatches) else ((None,) * len(parts), None)
    return [
        Microbatches(
            parts[start:stop],
            [parent if parent is None else parent - start for parent in parents[start:stop]],
            work=work and work[start:stop],
        )
        for start, stop in pairwise(whole_trees(parents, even_bounds(len(parts), replicas)))
    ]


def forest_of(batch: Microbatches, *, by_size: bool) -> Forest:
    """Unless the batch says what its work is, that is taken to be equal or, if `by_size`, to go by size.

    Sizes always count where there are parents. Attention then adds up to half, with the size of the ancestors.
    """
    if batch.work is not None:
        return Forest(batch.parents, batch.work)
    if not by_size and not has_parents(batch.parents):
        return Forest.flat(len(batch.parts))
    sizes = list(map(_size, batch.parts))
    past = along_ancestors(batch.parents, sizes)
    longest = max(map(operator.add, past, sizes), default=0) or 1
    return Forest(
        batch.parents, tuple(size * (1 + before / longest / 2) for size, before in zip(sizes, past, strict=True))
    )


def _size(microbatch: Tree) -> int:
    return max((leaf.numel() for leaf in flatten(microbatch)[0] if isinstance(leaf, Tensor)), default=1)


def cut(batch: Tree, count: int, device: torch.device | None = None) -> list[Tree]:
    """The batch as `count` microbatches, or fewer if it has fewer examples, unless it is cut already.

    None of their tensors requires grad. They are on `device`, or are `Pending` and go there when they are first read.
    """
    parts = list(batch.parts) if isinstance(batch, Microbatches) else split(batch, count)
    placed: dict[int, Tensor] = {}  # a tensor that many parts hold is copied to the device once

    def place(tensor: Tensor) -> Tensor:
        if id(tensor) not in placed:
            placed[id(tensor)] = keep_mark(on_demand(tensor.detach(), device), tensor)
        return placed[id(tensor)]

    return list(fresh(unshared(tuple(parts)), place))
