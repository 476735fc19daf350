"""The softmax's work on one block of logits, forward and backward."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpipe.core.functions import LinearFunction
from fpipe.core.leaves import wide
from fpipe.errors import Error


class Softmax(NamedTuple):
    """Reads a block of `products`: `h @ table.T + bias` for some words. Labels count from the block's first word."""

    scale: float
    soft_cap: float | None

    def check(self) -> "Softmax":
        capped = self.soft_cap is None or (isinstance(self.soft_cap, int | float) and 0 < self.soft_cap < math.inf)
        if not capped or not isinstance(self.scale, int | float):
            raise Error(f"`scale` is a number and `soft_cap` a positive one or None, not {self[0]!r} and {self[1]!r}.")
        return self

    def forward(self, products: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """For each row, in at least 32 bits: the logsumexp, and the label's logit, or 0 if it is in another block."""
        logits, (column, inside) = self.logits(products), find(labels, products.shape[1])
        lowest = torch.finfo(dtype := wide(products.dtype)).min  # A bias may set a whole block to -inf.
        top = logits.amax(1).to(dtype).clamp_min_(lowest)
        logsumexp = _exp_(logits - top[:, None]).sum(1).log_().add_(top).clamp_min_(lowest)
        return logsumexp, logits.gather(1, column[:, None])[:, 0].to(dtype).where(inside, 0)

    def backward(
        self, products: Tensor, labels: Tensor, logsumexp: Tensor, dlogsumexp: Tensor, dlogit: Tensor
    ) -> Tensor:
        """The cotangent of the products. The logsumexp may cover other blocks too."""
        logits, (column, inside) = self.logits(products), find(labels, products.shape[1])
        grad = _exp_(logits - logsumexp[:, None]).mul_(dlogsumexp[:, None] * self.scale)
        grad.scatter_add_(1, column[:, None], dlogit.where(inside, 0)[:, None] * self.scale)
        if self.soft_cap is not None:
            grad.addcmul_(grad, logits.square_(), value=-(self.soft_cap**-2))
        return grad.to(products.dtype)

    def logits(self, products: Tensor) -> Tensor:
        if self == (1, None):
            return products
        logits = products.to(wide(products.dtype)) * (self.scale / (self.soft_cap or 1))
        return logits if self.soft_cap is None else logits.tanh_().mul_(self.soft_cap)


def find(ids: Tensor, words: int) -> tuple[Tensor, Tensor]:
    """The nearest of a block's words to each id, and whether that is the id itself."""
    nearest = ids.clamp(0, words - 1)
    return nearest, nearest == ids


def _exp_(x: Tensor) -> Tensor:
    """On the CPU, `exp2` can be four times as fast as `exp`."""
    return x.mul_(math.log2(math.e)).exp2_() if x.is_cpu else x.exp_()


def last_derivative(backward: Callable[..., Any], *args: Any) -> Any:
    """`backward(*args)` without a graph. It is an error to differentiate the result."""
    return _LastDerivative.apply(backward, *args) if torch.is_grad_enabled() else backward(*args)  # type: ignore[no-untyped-call]


class _LastDerivative(LinearFunction):
    """`once_differentiable` would take the result for a constant if the cotangent is one."""

    @staticmethod
    def forward(backward: Callable[..., Any], *args: Any) -> Any:
        return backward(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> None:
        raise Error("The heads in fp.layers have no second derivative. Use F.cross_entropy for that.")
