"""Decides when a step needs the loss's exact counts before its backwards, and gets them."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

from torch import Tensor

from fpipe.errors import Error
from fpipe.pipeline.norms import norm_of
from fpipe.runtime.loop import Outcome
from fpipe.runtime.seeds import Start
from fpipe.worlds.world import World

# Runs the step on each of the process's ranks; only its forwards if the start is None.
Attempt = Callable[[Start | None], Sequence[Outcome]]


def start_from(count: Any, loss_scale: Any) -> Start:
    """The caller's options, checked."""
    counts = None if count is None else tuple(map(_number, count if isinstance(count, list | tuple) else [count]))
    if counts is not None and not all(map(math.isfinite, counts)):
        raise Error(f"`count` must be the whole batch's count, or a list with one for each fp.Mean, not {count!r}.")
    if not 0 < (scale := _number(loss_scale)) < math.inf:
        raise Error(f"`loss_scale` must be a positive number, not {loss_scale!r}.")
    return Start(counts, scale)


def differentiate(
    world: World, attempt: Attempt, start: Start, batch_sums: Sequence[Tensor], *, count_first: bool
) -> Sequence[Outcome]:
    """A step whose gradients are those of a backward from the whole batch's loss. It fills `batch_sums` too."""
    if start.cotangents is not None:
        outcomes = attempt(start)
        return attempt(start._replace(skips_empty=True)) if outcomes[0].saw_nan else outcomes
    given = start.counts
    if given is None and count_first:
        start = start._replace(counts=tuple(map(float, attempt(None)[0].metrics.counts())))
    outcomes = attempt(start)
    counts = outcomes[0].counts
    if _has_empty_mean(outcomes[0]) and not _are_finite(world, outcomes, batch_sums):
        start = start._replace(skips_empty=True)
        del outcomes
        outcomes = attempt(start)
    if start.counts is None:
        done = not needs_counts(outcomes[0])
        if done and _may_overflow(outcomes[0]):
            done = _are_finite(world, outcomes, batch_sums)
    else:
        done = all(math.isclose(*pair, rel_tol=1e-6) for pair in zip(start.counts, counts, strict=True))
    if done:
        return outcomes
    if given is not None:
        raise Error(
            f"`count` is {list(given)}, and the loss counted {list(counts)} over all microbatches and replicas."
        )
    del outcomes
    return attempt(start._replace(counts=counts))


def needs_counts(outcome: Outcome) -> bool:
    """Whether one factor at the end cannot make up for a backward that started from an estimate."""
    return bool(outcome.counts) and (outcome.nonlinear or len(outcome.metrics.loss_terms()) > 1)


def _may_overflow(outcome: Outcome) -> bool:
    """A count that was estimated too low makes the backward larger than a plain loop's, which float16 may not hold."""
    return bool(outcome.counts) and outcome.counts[0] * outcome.estimate > 1


def _has_empty_mean(outcome: Outcome) -> bool:
    """Whether a total was NaN only because its count was 0. Its backward may have put NaN into the gradients."""
    return outcome.saw_nan and not any(math.isnan(term.total) for term in outcome.metrics.loss_terms())


def _are_finite(world: World, outcomes: Sequence[Outcome], batch_sums: Sequence[Tensor]) -> bool:
    norm = norm_of([*batch_sums, *(grad for outcome in outcomes for grad in outcome.grads.values())])
    return all(world.exchange(math.isfinite(norm), "the check for overflow"))


def _number(value: Any) -> float:
    return float(value) if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1) else math.nan
