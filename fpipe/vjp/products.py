"""Finds, in an autograd graph, the weight gradients that can wait for W, and computes them.

A product can wait if its weight operand is made from parameters alone and the input pass needs none of those
parameters. The engine then skips that operand, so each use of a parameter counts once: in I or in W.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from fpipe.core import dtensors
from fpipe.vjp.sums import GradAccumulator

Node = Any

# For each linear map: the operands that may be the weight, likeliest first, and the saved tensor that each one meets.
_OPERANDS: Mapping[str, tuple[tuple[int, str], ...]] = {
    "AddmmBackward0": ((2, "mat1"), (1, "mat2")),
    "MmBackward0": ((1, "self"), (0, "mat2")),
    "BmmBackward0": ((1, "self"), (0, "mat2")),
    "ConvolutionBackward0": ((1, "input"),),
    "EmbeddingBackward0": ((0, "indices"),),
}
_REENTRANT = "CheckpointFunctionBackward"
_LONGEST_TRANSFORM = 48  # nodes between a weight operand and its parameters


class DeferrableProduct(NamedTuple):
    """A linear map whose weight gradient can wait."""

    node: Node
    operand: int
    saved: str
    leaves: tuple[Tensor, ...]
    transposed: bool | None  # None unless the operand is a leaf, or its cast or transpose


class GraphSurvey(NamedTuple):
    candidates: list[DeferrableProduct]
    early: list[Tensor]  # leaves whose gradients are taken during I
    foreign: list[Tensor]  # leaves that require grad and are not the stage's
    reaches_input: bool
    reentrant: bool
    nodes: set[Node]  # all that the input pass runs


def survey(roots: Iterable[Node], entry: Node, leaves: Mapping[int, Tensor]) -> GraphSurvey:
    """Walk the graph once. `entry` is the inputs' node."""
    seen = {None, *roots}
    stack = [node for node in seen if node is not None]
    candidates, early, foreign, reentrant = [], {}, [], False
    while stack:
        node = stack.pop()
        name = type(node).__name__
        if name == "AccumulateGrad":
            if (key := id(node.variable)) in leaves:
                early[key] = leaves[key]
            else:
                foreign.append(node.variable)
            continue
        edges = node.next_functions
        if name in _OPERANDS:
            if candidate := _candidate(node, name, edges, entry, leaves):
                candidates.append(candidate)
                edges = edges[: candidate.operand] + edges[candidate.operand + 1 :]
        elif node is entry:
            continue
        elif name == _REENTRANT:
            reentrant = True
        for child, _ in edges:
            if child not in seen:
                seen.add(child)
                stack.append(child)
    seen.remove(None)
    return GraphSurvey(*settle(candidates, early), foreign, entry in seen, reentrant, seen)


def settle(
    candidates: list[DeferrableProduct], early: dict[int, Tensor]
) -> tuple[list[DeferrableProduct], list[Tensor]]:
    """Give up the candidates that share a leaf with the input pass, since the engine will compute those anyway."""
    while clashes := [candidate for candidate in candidates for leaf in candidate.leaves if id(leaf) in early]:
        early |= {id(leaf): leaf for candidate in clashes for leaf in candidate.leaves}
        nodes = {candidate.node for candidate in clashes}
        candidates = [candidate for candidate in candidates if candidate.node not in nodes]
    return candidates, list(early.values())


def _candidate(
    node: Node, name: str, edges: Any, entry: Node, leaves: Mapping[int, Tensor]
) -> DeferrableProduct | None:
    for operand, saved in _OPERANDS[name]:
        top = edges[operand][0]
        # Nothing would keep a Python function's node alive until W.
        if top is None or isinstance(top, BackwardCFunction):
            continue
        found, transposed = _sources(top, entry, leaves)
        if not found:
            continue
        # Reading a tensor that a checkpoint saved would run its region again.
        if getattr(node, "_raw_saved_" + saved).unpack_hook is not None:
            return None
        if saved == "indices" and (transposed is not False or node._saved_scale_grad_by_freq):
            return None
        if saved in ("indices", "input") and dtensors.is_dtensor(found[0]):
            return None
        return DeferrableProduct(node, operand, saved, found, transposed)
    return None


def _sources(node: Node, entry: Node, leaves: Mapping[int, Tensor]) -> tuple[tuple[Tensor, ...], bool | None]:
    """The leaves that an operand is made from, or none if it is an activation."""
    transposed = False
    while (name := type(node).__name__) in ("TBackward0", "ToCopyBackward0"):
        transposed ^= name == "TBackward0"
        node = node.next_functions[0][0]
    if name == "AccumulateGrad":
        leaf = node.variable
        return ((leaf,) if id(leaf) in leaves else ()), transposed
    order = [node]
    found = []
    for node in order:
        name = type(node).__name__
        if node is entry or name in _OPERANDS or name == _REENTRANT or len(order) > _LONGEST_TRANSFORM:
            return (), None
        if name == "AccumulateGrad":
            if id(node.variable) not in leaves:
                return (), None
            found.append(node.variable)
        for child, _ in node.next_functions:
            if child is not None and child not in order:
                order.append(child)
    return tuple(found), None


class Product(NamedTuple):
    """What W needs of a product. It refers to no node that leads to an activation."""

    other: Tensor
    # Takes the other operand and the cotangent. It adds to a sum, or returns the weight operand's cotangent.
    compute: Callable[[Tensor, Tensor, GradAccumulator], Tensor | None]
    edge: GradientEdge | None
    leaves: tuple[Tensor, ...]


def product(candidate: DeferrableProduct, hooked: bool) -> Product:
    """Read the saved values, before the input pass frees them. With `hooked`, gradients go through the engine."""
    node, leaf = candidate.node, candidate.leaves[0]
    other = getattr(node, "_saved_" + candidate.saved).detach()
    direct = candidate.transposed is not None and not hooked and not other.is_complex() and other.device == leaf.device
    if candidate.saved == "indices":
        compute = _embedding(leaf, node._saved_padding_idx, direct)
    elif candidate.saved == "input":
        direct = direct and not candidate.transposed
        compute = _convolution(node, leaf if direct else None)
    else:
        direct = direct and other.ndim == 2
        alpha = node._saved_alpha if type(node).__name__ == "AddmmBackward0" else 1
        compute = _matrix(leaf if direct else None, candidate.saved == "mat2", bool(candidate.transposed), alpha)
    return Product(
        other, compute, None if direct else GradientEdge(*node.next_functions[candidate.operand]), candidate.leaves
    )


def _matrix(leaf: Tensor | None, on_left: bool, transposed: bool, alpha: complex) -> Callable[..., Tensor | None]:
    def compute(other: Tensor, cotangent: Tensor, sums: GradAccumulator) -> Tensor | None:
        if alpha != 1:
            cotangent = cotangent * alpha.conjugate()
        if leaf is None:
            return cotangent @ other.mH if on_left else other.mH @ cotangent
        first, second = (other, cotangent) if on_left == transposed else (cotangent, other)
        if on_left:
            sums.add_product(leaf, first, second.t())
        else:
            sums.add_product(leaf, first.t(), second)
        return None

    return compute


def _convolution(node: Node, leaf: Tensor | None) -> Callable[..., Tensor | None]:
    weight = node._saved_weight.detach()
    names = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
    options = [getattr(node, "_saved_" + name) for name in names]

    def compute(x: Tensor, cotangent: Tensor, sums: GradAccumulator) -> Tensor | None:
        grad: Tensor = torch.ops.aten.convolution_backward(cotangent, x, weight, None, *options, (False, True, False))[
            1
        ]
        if leaf is None:
            return grad
        sums.add((leaf,), (grad,), owned=True)
        return None

    return compute


def _embedding(leaf: Tensor, padding: int, direct: bool) -> Callable[..., Tensor | None]:
    def compute(indices: Tensor, cotangent: Tensor, sums: GradAccumulator) -> Tensor | None:
        indices, rows = indices.reshape(-1), cotangent.reshape(-1, leaf.shape[1])
        if 0 <= padding < leaf.shape[0]:
            rows = rows.masked_fill((indices == padding)[:, None], 0)
        if not direct:
            return rows.new_zeros(leaf.shape).index_add_(0, indices, rows)
        sums.add_rows(leaf, indices, rows)
        return None

    return compute
