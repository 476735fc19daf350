"""Cuts a batch into microbatches."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fpipe.core.cutting import holds_plain_values, keep_mark, split, unshared
from fpipe.core.pending import on_demand
from fpipe.core.trees import Structure, Tree, flatten, fresh
from fpipe.errors import Error
from fpipe.programs.forests import Parents, checked_parents
from fpipe.programs.simulate import amounts

Flat = tuple[list[Any], Structure]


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


def flat_batch(batch: Tree) -> Flat:
    """The leaves of a batch, cut or not, shared ones too. A column of plain values is one leaf."""
    return flatten(batch.parts if isinstance(batch, Microbatches) else batch, holds_plain_values)


def cut(batch: Tree, count: int, device: torch.device | None = None, replicas: int = 1) -> list[Tree]:
    """The batch as `count` microbatches for each of `replicas`. None of them requires grad.

    Their tensors are on `device`, or are `Pending` and go there when they are first read.
    """
    count *= replicas
    if isinstance(batch, Microbatches) and len(batch.parts) != count:
        raise Error(f"The batch has {len(batch.parts)} microbatches, and {count} are needed.")
    parts = list(batch.parts) if isinstance(batch, Microbatches) else split(batch, count)
    placed: dict[int, Tensor] = {}  # a tensor that many parts hold is copied to the device once

    def place(tensor: Tensor) -> Tensor:
        if id(tensor) not in placed:
            placed[id(tensor)] = keep_mark(on_demand(tensor.detach(), device), tensor)
        return placed[id(tensor)]

    return list(fresh(unshared(tuple(parts)), place))
