"""Which leaves an algorithm updates, and with which options."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch

from fpipe.errors import Error
from fpipe.optim.algorithm import Algorithm, Options
from fpipe.optim.rates import Rate

Where = str | Callable[[str, tuple[int, ...]], bool]


class Rule(NamedTuple):
    where: Where
    algorithm: Algorithm
    options: Options

    def takes(self, path: str, shape: tuple[int, ...]) -> bool:
        return self.where(path, shape) if callable(self.where) else fnmatchcase(path, self.where)


def rule(
    where: Where, algorithm: type[torch.optim.Optimizer], lr: Rate, *, elementwise: bool = False, **options: Any
) -> Rule:
    """Another class for some leaves, to list in an optimizer's `rules`.

    Args:
        where: A glob pattern over dotted paths, or a predicate `fn(path, shape)`.
        algorithm: The class, such as `torch.optim.Muon`.
        lr: The learning rate, or a function from the step to it.
        elementwise: As in `from_torch`.
        **options: They go to the class, which gets none of the optimizer's own.

    >>> import fpipe as fp
    >>> optimizer = fp.optim.adamw(1e-3, rules=[rule(lambda path, shape: len(shape) == 2, torch.optim.Muon, 0.02)])
    >>> optimizer.init({"bias": torch.ones(1), "weight": torch.ones(1, 1)})["slots"]["momentum_buffer"]
    {'bias': None, 'weight': tensor([[0.]])}
    """
    if not (isinstance(where, str) or callable(where)):
        raise Error(f"A rule picks its leaves by a glob pattern or by `fn(path, shape)`, not by {where!r}.")
    if not (isinstance(algorithm, type) and issubclass(algorithm, torch.optim.Optimizer)):
        raise Error(f"Expected an optimizer class, such as torch.optim.AdamW, not {algorithm!r}.")
    return Rule(where, Algorithm(algorithm, elementwise), {"lr": lr, **options})
