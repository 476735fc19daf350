"""Optimizers as pairs of pure functions. The arithmetic is `torch.optim`'s."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fpipe.core.trees import Tree
from fpipe.errors import Error
from fpipe.optim.adapter import Adapter
from fpipe.optim.plans import PerPath, survey
from fpipe.optim.rates import Rate, warmup_cosine, warmup_linear
from fpipe.optim.rules import Rule, rule
from fpipe.worlds.world import World

__all__ = ["Optimizer", "adam", "adamw", "from_torch", "rule", "sgd", "warmup_cosine", "warmup_linear"]


class _UpdateFunction(Protocol):
    def __call__(self, grads: Tree, state: Tree, params: Tree, *, lr: float | None = None) -> tuple[Tree, Tree]: ...


class Optimizer(NamedTuple):
    """`state = init(params)`, then `params, state = update(grads, state, params)`.

    Args:
        init: Makes the state for a whole tree of parameters, or for one rank's part.
        update: Returns the new parameters and state. A leaf whose gradient is None stays as it is. With `lr=`,
            that is this call's rate, and leaves that have a rate of their own keep their ratio to it.
    """

    init: Callable[[Tree], Tree]
    update: _UpdateFunction


def from_torch(
    algorithm: type[torch.optim.Optimizer],
    lr: Rate,
    *,
    rules: Sequence[Rule] = (),
    per_path: PerPath | None = None,
    clip: float | None = None,
    norm: Callable[[Tree], Tensor] | None = None,
    world: World | None = None,
    donate: bool = False,
    elementwise: bool = False,
    masters: bool = True,
    **options: Any,
) -> Optimizer:
    """A `torch.optim` class, as pure functions over trees.

    Args:
        algorithm: The class, such as `torch.optim.RMSprop`.
        lr: The learning rate, or a function from the step to it.
        rules: Other classes for some leaves, each from `rule`. The first that takes a leaf counts.
        per_path: Other options for some leaves, among them `frozen`: by glob pattern, or as `fn(path, shape)`.
        clip: The largest global norm of the gradients.
        norm: Measures that norm. Pass `pipe.global_norm`, unless this process has the whole model. With `clip`,
            `norm` or `world`, a step whose norm is not finite is skipped, and counted in the state's "skipped".
        world: Lets the ranks skip such a step alike, and a class that needs whole leaves run on shards. All processes
            then call `update` together.
        donate: Lets `update` overwrite its arguments.
        elementwise: Says that another library's class updates each element on its own, so it may run on shards.
        masters: Whether each 16-bit leaf is updated through a float32 copy in the state, with float32 slots.
        **options: They go to the class.
    """
    if not isinstance(rules, Sequence) or not all(isinstance(each, Rule) for each in rules):
        raise Error("`rules` must be a list, with each entry from fp.optim.rule(where, algorithm, lr).")
    if clip is not None and not clip > 0:
        raise Error(f"`clip` must be positive or None, not {clip}.")
    rest = rule("*", algorithm, lr, elementwise=elementwise, **options)
    plan = partial(survey, [*rules, rest], per_path or {}, masters)
    adapter = Adapter(lr, plan, clip, norm, donate, world)
    return Optimizer(adapter.init, adapter.update)


def adam(lr: Rate, **options: Any) -> Optimizer:
    """`torch.optim.Adam`. The parameters go to `init`.

    Args:
        lr: The learning rate, or a function from the step to it.
        **options: Those of `from_torch` and of the class, such as `betas`.
    """
    return from_torch(torch.optim.Adam, lr, **options)


def adamw(lr: Rate, **options: Any) -> Optimizer:
    """`torch.optim.AdamW`. The parameters go to `init`.

    Args:
        lr: The learning rate, or a function from the step to it.
        **options: Those of `from_torch` and of the class, such as `weight_decay`.

    >>> optimizer, params = adamw(0.1, weight_decay=0), {"w": torch.ones(2)}
    >>> params, state = optimizer.update({"w": torch.tensor([3.0, -3.0])}, optimizer.init(params), params)
    >>> params
    {'w': tensor([0.9000, 1.1000])}
    """
    return from_torch(torch.optim.AdamW, lr, **options)


def sgd(lr: Rate, **options: Any) -> Optimizer:
    """`torch.optim.SGD`. The parameters go to `init`.

    Args:
        lr: The learning rate, or a function from the step to it.
        **options: Those of `from_torch` and of the class, such as `momentum`.
    """
    return from_torch(torch.optim.SGD, lr, **options)
