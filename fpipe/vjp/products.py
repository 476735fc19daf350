"""Computes the weight gradients of matrix products, convolutions and embeddings, outside autograd's engine."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from fpipe.core import dtensors, internals
from fpipe.vjp.graphs import Candidate, GraphSurvey, Node
from fpipe.vjp.sums import GradAccumulator

# Takes the other operand and the cotangent. It adds to a sum, or returns the weight operand's cotangent.
_WeightGradient = Callable[[Tensor, Tensor, GradAccumulator], Tensor | None]
_LARGE_ON_CPU, _LARGE_ON_DEVICE = 1 << 17, 1 << 22  # elements of a weight


class Product(NamedTuple):
    """What a product's weight gradient needs, but for the cotangent. It holds no node that leads to an activation."""

    held: Tensor  # the other operand, or what a saved-tensor hook has packed it into
    unpack: Callable[[], Tensor] | None  # of such a hook
    compute: _WeightGradient
    edge: GradientEdge | None  # to the weight operand; None if `compute` adds straight to the sum
    leaves: Sequence[Tensor]  # behind that edge

    def gradient(self, cotangent: Tensor, sums: GradAccumulator) -> Tensor | None:
        return self.compute(self.unpack().detach() if self.unpack else self.held, cotangent, sums)


def divide(found: GraphSurvey, make: Callable[[Candidate], Product | None]) -> tuple[list[Tensor], dict[Node, Product]]:
    """The leaves whose gradients the engine must compute, and by node the products that it can skip."""
    division = found.division
    made = {candidate.place: job for candidate in division.candidates if (job := make(candidate))}
    if len(made) < len(division.candidates):
        refused = [candidate for candidate in division.candidates if candidate.place not in made]
        division = division.with_leaves(leaf for candidate in refused for leaf in candidate.leaves)
    jobs = {found.nodes[candidate.place]: made[candidate.place] for candidate in division.candidates}
    return [found.leaves[place] for place in division.leaves], jobs


def product(found: GraphSurvey, hooked: bool, candidate: Candidate) -> Product | None:
    """Read a candidate's saved values, before the engine frees them. None says that the engine must compute it.

    With `hooked`, the gradient goes through the engine on its way from the weight operand to the leaves.
    """
    place, operand, saved, places, direct, transposed, cast, sliced = candidate
    node, leaf = found.nodes[place], found.leaves[places[0]]
    if hooked and internals.has_hooks(node):  # They may change the weight's gradient.
        return None
    if saved in ("indices", "input") and dtensors.is_dtensor(leaf):
        return None
    if saved == "indices" and internals.saved(node, "scale_grad_by_freq"):
        return None
    if (packed := internals.packed(node, saved)) is None:
        held, unpack = internals.saved(node, saved).detach(), None
    else:
        hook, value = packed
        tensors = [part for part in (value if isinstance(value, tuple) else [value]) if isinstance(part, Tensor)]
        if not tensors:  # A hook that keeps only a handle may recompute, as a checkpoint's does, or work only once.
            return None
        held, unpack = tensors[0], partial(hook, value)
    if hooked or leaf.is_complex() or (cast and (unpack or held.is_complex() or held.device != leaf.device)):
        direct = False
    rows = _rows(found.nodes[sliced], leaf) if direct and sliced is not None else None
    direct = direct and (sliced is None or rows is not None)
    if saved == "indices":
        compute = _embedding(leaf, internals.saved(node, "padding_idx"), direct)
    elif saved == "input":
        compute = _convolution(node, leaf if direct else None)
    else:
        alpha = internals.saved(node, "alpha", 1)
        compute = partial(_matrix, leaf if direct else None, rows, saved == "mat2", transposed, alpha)
    if direct:
        return Product(held, unpack, compute, None, ())
    edge = GradientEdge(*node.next_functions[operand])
    if isinstance(edge.node, BackwardCFunction):  # Nothing would keep a Python function's node alive until W.
        return None
    return Product(held, unpack, compute, edge, [found.leaves[place] for place in places])


def large_product(found: GraphSurvey, candidate: Candidate) -> Product | None:
    """The product, if to add straight to its sum saves more time than Python takes to do that."""
    leaf = found.leaves[candidate.leaves[0]]
    if candidate.direct and leaf.numel() >= (_LARGE_ON_CPU if leaf.is_cpu else _LARGE_ON_DEVICE):
        job = product(found, False, candidate)
        if job and not job.edge and not job.unpack:
            return job
    return None


def _rows(node: Node, leaf: Tensor) -> slice | None:
    """What a slice takes of a leaf, if that is a run of its rows."""
    dim, step, start, end = (internals.saved(node, name) for name in ("dim", "step", "start", "end"))
    return (
        slice(start, end) if type(leaf) is Tensor and (dim, step) == (0, 1) and 0 <= start <= end <= len(leaf) else None
    )


def _matrix(
    leaf: Tensor | None,
    rows: slice | None,
    on_left: bool,
    transposed: bool,
    alpha: complex,
    other: Tensor,
    cotangent: Tensor,
    sums: GradAccumulator,
) -> Tensor | None:
    if alpha != 1:
        cotangent = cotangent * alpha.conjugate()
    if leaf is None:
        return cotangent @ other.mH if on_left else other.mH @ cotangent
    first, second = (other, cotangent) if on_left == transposed else (cotangent, other)
    if on_left:
        sums.add_product(leaf, first, second.t(), rows)
    else:
        sums.add_product(leaf, first.t(), second, rows)
    return None


def _convolution(node: Node, leaf: Tensor | None) -> _WeightGradient:
    weight = internals.saved(node, "weight").detach()
    names = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
    options = [internals.saved(node, name) for name in names]

    def compute(x: Tensor, cotangent: Tensor, sums: GradAccumulator) -> Tensor | None:
        grads = torch.ops.aten.convolution_backward(cotangent, x, weight, None, *options, (False, True, False))
        grad: Tensor = grads[1]
        if leaf is None:
            return grad
        sums.add((leaf,), (grad,), owned=True)
        return None

    return compute


def _embedding(leaf: Tensor, padding: int, direct: bool) -> _WeightGradient:
    def compute(indices: Tensor, cotangent: Tensor, sums: GradAccumulator) -> Tensor | None:
        indices, rows = indices.reshape(-1), cotangent.reshape(-1, leaf.shape[1])
        if 0 <= padding < leaf.shape[0]:
            rows = rows.masked_fill((indices == padding)[:, None], 0)
        if not direct:
            return rows.new_zeros(leaf.shape).index_add_(0, indices, rows)
        sums.add_rows(leaf, indices, rows)
        return None

    return compute
