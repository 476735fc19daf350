"""Refuses a derivative that a stage takes through earlier stages, whose graph it has under some cuts only."""

from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from fpipe.core.trees import Tree, flatten
from fpipe.errors import Error

DIFFERENTIATE = frozenset({torch.autograd.grad, torch.autograd.backward, Tensor.backward})


def edges_of(tree: Tree) -> set[Hashable]:
    """Where the tree's tensors are in the autograd graph now. A leaf is known by its id."""
    found: set[Hashable] = set()
    for leaf in flatten(tree, lambda node: type(node) is GradientEdge)[0]:
        if type(leaf) is GradientEdge:
            found.add(_edge(leaf.node, leaf.output_nr))
        elif isinstance(leaf, Tensor) and leaf.requires_grad:
            found.add(id(leaf) if leaf.grad_fn is None else (leaf.grad_fn, leaf.output_nr))
    return found


def check(func: Callable[..., Any], args: Any, kwargs: Any, inputs: set[Hashable], shared: Collection[int]) -> None:
    """Check a call of one of `DIFFERENTIATE`.

    `inputs` has the edges of the stage's activation, and `shared` the ids of the leaves that earlier stages read too.
    """
    targets = edges_of(args[1] if func is torch.autograd.grad and len(args) > 1 else kwargs.get("inputs"))
    older = {edge for edge in targets if edge in inputs or edge in shared}
    if targets and not older:
        return
    reached = _reached(edges_of(args[0]), inputs)
    if any(reached - {edge} for edge in older) if targets else reached:
        raise Error(
            "A stage takes a derivative through an entry of its activation, whose history in earlier stages it sees "
            "under some cuts only. Put all that the derivative passes through in one stage. To hold the other entries "
            "constant, compute from `x = x.clone()` and differentiate by that, with torch.autograd.grad."
        )


def _edge(node: Any, number: int) -> Hashable:
    return id(node.variable) if type(node).__name__ == "AccumulateGrad" else (node, number)


def _reached(roots: set[Hashable], inputs: set[Hashable]) -> set[Hashable]:
    seen, stack = set(roots), list(roots)
    while stack:
        edge = stack.pop()
        if isinstance(edge, tuple) and edge not in inputs:
            behind = {_edge(node, number) for node, number in edge[0].next_functions if node is not None} - seen
            seen |= behind
            stack += behind
    return seen & inputs
