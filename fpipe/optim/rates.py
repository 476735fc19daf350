"""Learning rates as functions of the step."""

import math
from collections.abc import Callable

from fpipe.errors import Error

Rate = float | Callable[[int], float]


def rate_at(rate: Rate, step: int) -> float:
    return rate(step) if callable(rate) else rate


def rate_for(own: Rate, common: Rate, given: float | None, step: int) -> float:
    """The rate of a leaf. One that is `given` replaces the common rate, and the others keep their ratio to that."""
    if given is None:
        return rate_at(own, step)
    if callable(given) or not 0 <= given < math.inf:
        raise Error(f"The `lr` of an update must be a finite number, and not negative. It is {given!r}.")
    own, common = rate_at(own, step), rate_at(common, step)
    if own and not common:
        raise Error("Some leaves have a rate of their own, which cannot keep its ratio to the optimizer's rate of 0.")
    return float(given if own == common else given * own / common)


def warmup_linear(peak: float, warmup: int, steps: int, end: float = 0.0) -> Callable[[int], float]:
    """A rate that rises from 0, and then falls in a line.

    Args:
        peak: The highest rate.
        warmup: The step at which it is reached.
        steps: The step at which the fall ends. It counts the warmup too.
        end: The rate from then on.

    >>> list(map(warmup_linear(1.0, warmup=2, steps=6), range(8)))
    [0.0, 0.5, 1.0, 0.75, 0.5, 0.25, 0.0, 0.0]
    """
    return _warmup(peak, warmup, steps, end, lambda done: 1 - done)


def warmup_cosine(peak: float, warmup: int, steps: int, end: float = 0.0) -> Callable[[int], float]:
    """A rate that rises from 0, and then falls along half a cosine.

    Args:
        peak: The highest rate.
        warmup: The step at which it is reached.
        steps: The step at which the fall ends. It counts the warmup too.
        end: The rate from then on.
    """
    return _warmup(peak, warmup, steps, end, lambda done: (1 + math.cos(math.pi * done)) / 2)


def _warmup(peak: float, warmup: int, steps: int, end: float, left: Callable[[float], float]) -> Callable[[int], float]:
    if not 0 <= warmup < steps:
        raise Error(f"`warmup` must be at least 0 and less than `steps`, which includes it; got {warmup} and {steps}.")

    def rate(step: int) -> float:
        if step < warmup:
            return peak * step / warmup
        return end + (peak - end) * left(min((step - warmup) / (steps - warmup), 1))

    return rate
