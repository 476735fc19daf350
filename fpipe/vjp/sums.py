"""Running sums of parameter gradients."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fpipe.core import dtensors, internals
from fpipe.core.functions import LinearFunction
from fpipe.core.leaves import wide

Loan = tuple[Tensor, Tensor, int]  # a leaf, its sum, and the sum's version


class GradAccumulator:
    """A gradient sum for each leaf. A sum owns its memory."""

    def __init__(self, start: Iterable[tuple[Tensor, Tensor]] = ()) -> None:
        self._sums = dict(start)

    def total(self, leaf: Tensor) -> Tensor:
        """The leaf's sum so far, to be added to in place."""
        if (total := self._sums.get(leaf)) is None:
            total = self._sums[leaf] = torch.zeros_like(leaf, dtype=wide(leaf.dtype))
        return total

    def pop(self, leaf: Tensor) -> Tensor:
        """The leaf's finished sum."""
        total: Tensor = dtensors.placed_like(self.total(leaf), leaf)
        del self._sums[leaf]
        return total

    def add(self, leaves: Iterable[Tensor], grads: Iterable[Tensor | None], *, owned: bool = False) -> None:
        """Add a term to each leaf's sum. `owned` says that nothing else refers to the terms' memory."""
        totals, terms = [], []
        for leaf, grad in zip(leaves, grads, strict=True):
            if grad is None:
                continue
            total = self._sums.get(leaf)
            if type(leaf) is not Tensor:  # a DTensor's term may be placed otherwise than the sum
                self._sums[leaf] = grad.to(wide(leaf.dtype), copy=True) if total is None else total + grad
            elif grad.layout is not torch.strided:
                self.total(leaf).add_(grad)
            elif total is not None:
                totals.append(total)
                terms.append(grad)
            elif owned and grad.dtype is wide(leaf.dtype) and grad.stride() == leaf.stride():
                self._sums[leaf] = grad
            else:  # laid out like the leaf, as fused optimizers assume
                self._sums[leaf] = torch.empty_like(leaf, dtype=wide(leaf.dtype)).copy_(grad)
        if totals:
            internals.add_each(totals, terms)

    def merge(self, other: "GradAccumulator", *, owned: bool = False) -> None:
        """Add another's sums. `owned` says that it will not be used again."""
        self.add(other._sums.keys(), other._sums.values(), owned=owned)

    def add_product(self, leaf: Tensor, left: Tensor, right: Tensor, rows: slice | None = None) -> None:
        """Add `left @ right` to the sum or to its `rows`, where possible with no temporary."""
        total = self._sums.get(leaf) if rows is None else self.total(leaf)[rows]
        if type(total) is Tensor and total.dtype is left.dtype:
            torch.addmm(total, left, right, out=total)  # unlike addmm_, FLOP counters see this
        elif total is not None and rows is not None:
            total.add_(torch.mm(left, right))
        else:
            self.add((leaf,), (torch.mm(left, right),), owned=True)

    def add_rows(self, leaf: Tensor, indices: Tensor, rows: Tensor) -> None:
        """Add rows to an embedding table's sum, touching no other row."""
        total = self.total(leaf)
        if total.is_cpu:
            total.index_add_(0, indices, rows.to(total.dtype))
        else:  # index_add_ uses atomics there, and its result would vary from run to run
            total.index_put_((indices,), rows.to(total.dtype), accumulate=True)

    def lend(self, leaves: Iterable[Tensor]) -> list[Loan]:
        """Make each leaf's sum its `.grad` where that is possible, so that autograd adds to it in place.

        Vectors are left out, since `add` takes them all in one kernel.
        """
        loans = []
        for leaf in leaves:
            if leaf.ndim > 1 and type(total := self._sums.get(leaf)) is Tensor and total.dtype is leaf.dtype:
                leaf.grad = total
                loans.append((leaf, total, internals.version(total)))
        return loans


def take_back(loans: Iterable[Loan]) -> int:
    """Undo `lend`, and count the sums that were added to."""
    changed = 0
    for leaf, total, version in loans:
        grad, leaf.grad = leaf.grad, None
        if grad is not total and grad is not None:  # A custom backward has added out of place.
            total.copy_(grad.detach())
        changed += internals.version(total) != version
    return changed


class AddsToSum(LinearFunction):
    """A function of fpipe's own, whose backward can add the gradient of its first tensor straight to the running sum.

    The backward calls `running_sum(ctx)`. If that gives the sums and the leaf, it adds to them, as with `add_product`,
    and returns None for that tensor. If it gives None, as for a weight that is computed, it returns the gradient.
    """

    @staticmethod
    def running_sum(ctx: Any) -> tuple[GradAccumulator, Tensor] | None:
        offer: tuple[GradAccumulator, Tensor] | None = ctx.__dict__.pop("offer", None)
        return offer
