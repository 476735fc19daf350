"""The carry: what a stage hands from a microbatch to its children."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fpipe.core import internals
from fpipe.core.leaves import wide
from fpipe.core.trees import Structure, Tree, flatten, tree_map
from fpipe.errors import Error


class WithCarry(NamedTuple):
    """The input or the output of a stage with `carry=True`, in a microbatch that has a parent or children."""

    activation: Tree
    carry: Tree  # in an input, the past
    has_children: bool


class Inherited(NamedTuple):
    """Stands, in a carry, for a leaf of the past that the stage has passed on as it was."""

    place: int


@dataclass(eq=False, slots=True)
class CotangentSum:
    """The gradient of one tensor of a carry, summed over the descendants whose backward has run."""

    _sum: Tensor | None = None  # of several terms, in at least 32 bits
    _dtype: torch.dtype | None = None  # of the terms

    def add(self, term: Tensor | None) -> None:
        if term is not None:
            self._sum = term if self._sum is None else self._sum.to(wide(term.dtype)) + term
            self._dtype = term.dtype

    def total(self) -> Tensor | None:
        """The finished sum, or None for zero."""
        if self._sum is not None:
            self._sum = self._sum.to(self._dtype)
        return self._sum


class Carry(NamedTuple):
    """A stage's carry, flat. A leaf that is differentiated has a sum, which outlives the leaf."""

    leaves: Sequence[Any]
    sums: Sequence[CotangentSum | None]
    structure: Structure

    def tree(self) -> Tree:
        return self.structure.unflatten(self.leaves)

    def followed_by(self, tree: Tree, sums: Mapping[int, CotangentSum]) -> "Carry":
        """The carry of a child that returned `tree`. `sums` has those of its new tensors, by id."""
        leaves, structure = flatten(tree, lambda node: type(node) is Inherited)
        return Carry(
            [self.leaves[leaf.place] if type(leaf) is Inherited else leaf for leaf in leaves],
            [self.sums[leaf.place] if type(leaf) is Inherited else sums.get(id(leaf)) for leaf in leaves],
            structure,
        )


NO_PAST = Carry([None], [None], flatten(None)[1])


class Carries(NamedTuple):
    """By stage: what the parent has left for a microbatch, and what that leaves; None if it has no children."""

    past: dict[int, Carry]
    own: dict[int, Carry] | None


class CarryCall:
    """One call of a stage that has a carry. It is called like the function of a stage that has none."""

    def __init__(self, fn: Callable[..., Any], x: Tree) -> None:
        self._fn, self._is_alone = fn, type(x) is not WithCarry
        given: WithCarry = WithCarry(x, None, has_children=False) if self._is_alone else x
        self.activation, self._past, self._has_children = given
        self._carry = None

    def __call__(self, params: Tree, x: Tree, batch: Tree, *state: Tree) -> Tree:
        leaves, structure = flatten(self._past)
        tensors = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        versions = list(map(internals.version, tensors.values()))
        # An array has no version counter to show a change, so each call gets its own.
        past = structure.unflatten([leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in leaves])
        result = self._fn(params, x, batch, *state, past)
        if type(result) is not tuple or len(result) != 2 + len(state):
            raise Error(f"A stage with carry=True must return (activation, {'state, ' * len(state)}carry).")
        if list(map(internals.version, tensors.values())) != versions:
            raise Error("A stage changed its past in place, which the parent and other children need. Change a clone.")
        if self._has_children:  # The gradient of what is passed on goes straight to the ancestor that made it.
            marks = {id(tensor): Inherited(place) for place, tensor in tensors.items()}
            self._carry = tree_map(lambda leaf: marks.get(id(leaf), leaf), result[-1])
        return result[:-1] if state else result[0]

    def output(self, y: Tree) -> Tree:
        return y if self._is_alone else WithCarry(y, self._carry, self._has_children)
