"""Optimizers as pairs of pure functions. The arithmetic is `torch.optim`'s."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpipe.core.trees import Tree
from fpipe.errors import Error
from fpipe.optim.adapter import Adapter, PerPath
from fpipe.optim.algorithm import Algorithm
from fpipe.optim.rates import warmup_cosine, warmup_linear

__all__ = ["Optimizer", "adam", "adamw", "from_torch", "sgd", "warmup_cosine", "warmup_linear"]

Rate = float | Callable[[int], float]


class Optimizer(NamedTuple):
    """`state = init(params)`, then `params, state = update(grads, state, params)`."""

    init: Callable[[Tree], Tree]
    update: Callable[[Tree, Tree, Tree], tuple[Tree, Tree]]


def from_torch(
    algorithm: type[torch.optim.Optimizer],
    lr: Rate,
    *,
    per_path: PerPath | None = None,
    clip: float | None = None,
    norm: Callable[[Tree], Tensor] | None = None,
    donate: bool = False,
    elementwise: bool = False,
    masters: bool = True,
    **options: Any,
) -> Optimizer:
    """A `torch.optim` class with its `options`, as pure functions over trees.

    `lr` may be a function of the step. `per_path` maps glob patterns, or `(path, shape)`, to other options, among them
    `frozen`. `clip` limits the gradients' norm, as `norm` (`pipe.global_norm`) measures it.
    `donate` lets `update` overwrite its arguments. `elementwise` vouches that another library's class may be sharded.
    `masters` updates each 16-bit leaf through a float32 copy in the state, with float32 slots.
    """
    if not (isinstance(algorithm, type) and issubclass(algorithm, torch.optim.Optimizer)):
        raise Error(f"Expected an optimizer class, such as torch.optim.AdamW, not {algorithm!r}.")
    if clip is not None and not clip > 0:
        raise Error(f"`clip` must be positive or None, not {clip}.")
    runner = Algorithm(algorithm, elementwise)
    adapter = Adapter(runner, {"lr": lr, **options}, per_path or {}, clip, norm, donate, masters)
    return Optimizer(adapter.init, adapter.update)


def adam(lr: Rate, **options: Any) -> Optimizer:
    """`torch.optim.Adam`. See `from_torch` for the options. The parameters go to `init`."""
    return from_torch(torch.optim.Adam, lr, **options)


def adamw(lr: Rate, **options: Any) -> Optimizer:
    """`torch.optim.AdamW`. See `from_torch` for the options. The parameters go to `init`."""
    return from_torch(torch.optim.AdamW, lr, **options)


def sgd(lr: Rate, **options: Any) -> Optimizer:
    """`torch.optim.SGD`. See `from_torch` for the options. The parameters go to `init`."""
    return from_torch(torch.optim.SGD, lr, **options)
