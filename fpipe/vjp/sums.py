"""Running sums of parameter gradients."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fpipe.core import dtensors, internals
from fpipe.core.leaves import wide


class GradAccumulator:
    """A gradient sum for each leaf, known by the leaf's identity. A sum owns its memory."""

    def __init__(self, start: Iterable[tuple[Tensor, Tensor]] = ()) -> None:
        self._sums = {id(leaf): total for leaf, total in start}

    def total(self, leaf: Tensor) -> Tensor:
        """The leaf's sum so far, to be added to in place."""
        if (total := self._sums.get(id(leaf))) is None:
            total = self._sums[id(leaf)] = torch.zeros_like(leaf, dtype=wide(leaf.dtype))
        return total

    def pop(self, leaf: Tensor) -> Tensor:
        """The leaf's finished sum."""
        total: Tensor = dtensors.placed_like(self.total(leaf), leaf)
        del self._sums[id(leaf)]
        return total

    def add(self, leaves: Iterable[Tensor], grads: Iterable[Tensor | None], *, owned: bool = False) -> None:
        """Add a term to each leaf's sum. `owned` says that nothing else refers to the terms' memory."""
        totals, terms = [], []
        for leaf, grad in zip(leaves, grads, strict=True):
            if grad is None:
                continue
            total = self._sums.get(id(leaf))
            if type(leaf) is not Tensor:  # a DTensor's term may be placed otherwise than the sum
                self._sums[id(leaf)] = grad.to(wide(leaf.dtype), copy=True) if total is None else total + grad
            elif grad.layout is not torch.strided:
                self.total(leaf).add_(grad)
            elif total is not None:
                totals.append(total)
                terms.append(grad)
            elif owned and grad.dtype is wide(leaf.dtype) and grad.stride() == leaf.stride():
                self._sums[id(leaf)] = grad
            else:  # laid out like the leaf, as fused optimizers assume
                self._sums[id(leaf)] = torch.empty_like(leaf, dtype=wide(leaf.dtype)).copy_(grad)
        if totals:
            internals.add_each(totals, terms)

    def add_product(self, leaf: Tensor, left: Tensor, right: Tensor) -> None:
        """Add `left @ right`, where possible with no temporary."""
        total = self._sums.get(id(leaf))
        if type(total) is Tensor and total.dtype is left.dtype:
            torch.addmm(total, left, right, out=total)  # unlike addmm_, FLOP counters see this
        else:
            self.add((leaf,), (torch.mm(left, right),), owned=True)

    def add_rows(self, leaf: Tensor, indices: Tensor, rows: Tensor) -> None:
        """Add rows to an embedding table's sum, touching no other row."""
        total = self.total(leaf)
        if total.is_cpu:
            total.index_add_(0, indices, rows.to(total.dtype))
        else:  # index_add_ uses atomics there, and its result would vary from run to run
            total.index_put_((indices,), rows.to(total.dtype), accumulate=True)
