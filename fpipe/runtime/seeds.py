"""The cotangents that the backwards of a step start from.

A plain loop starts from 1 / count, and a pipeline knows the count only when the step ends. So a step starts from an
estimate, and its gradients are corrected at the end. The estimate is a power of two, which changes no rounding. Where
the correction is not enough, the caller gives the exact counts.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpipe.core.packets import Packet
from fpipe.core.reducers import Mean, MetricAccumulator, ResultCotangents, empty_means, pull_back_to, terms_of
from fpipe.errors import Error
from fpipe.runtime.effects import Collective, Effects, Group, Wait
from fpipe.runtime.recovery import Recovery


class Start(NamedTuple):
    counts: tuple[float, ...] | None = None  # of each Mean in the loss, over the whole batch
    loss_scale: float = 1.0
    skips_empty: bool = False  # whether a mean over nothing, whose total is NaN, has no backward; it waits for a device
    cotangents: ResultCotangents | None = None  # of the whole result, in place of a loss


class Seeds:
    """On the last slot's rank. `estimate` is what stands for 1 / count, once a backward has needed it."""

    def __init__(self, start: Start, microbatches: int, replicas: Group, device: torch.device) -> None:
        self._start, self._microbatches, self._replicas = start, microbatches, replicas
        self.estimate = torch.zeros((), dtype=torch.float32, device=device)
        self._ready = start.counts is not None
        self._seen = 0
        # For each microbatch and each total that wants a cotangent: its dtype, device and terms.
        self._totals: dict[int, list[tuple[torch.dtype, torch.device, list[int]]]] = {}
        self._nans: list[Tensor] = []  # for each total so far, whether it is NaN
        self._empty: set[tuple[int, int]] = set()  # the microbatches and terms to skip
        self._factors: list[float | None] = []  # for each term; None for the estimate

    def note(self, microbatch: int, y: Packet) -> None:
        """Take in what the last stage has returned."""
        terms, counts = terms_of(y.tree()), self._start.counts
        means = sum(type(term) is Mean for term in terms)
        if counts is not None and len(counts) != means:
            raise Error(f"`count` needs one number for each fp.Mean in the loss: {means}, and not {len(counts)}.")
        inverses = iter([None] * means if counts is None else [count and 1 / count for count in counts])
        self._factors = [next(inverses) if type(term) is Mean else 1.0 for term in terms]
        totals = [y.tensors[index] for index in y.wanted]
        self._totals[microbatch] = [
            (total.dtype, total.device, [n for n, term in enumerate(terms) if term.total is total]) for total in totals
        ]
        self._seen += 1
        self._nans += [total.isnan() for total in totals]
        for index, term in enumerate(terms if self._start.skips_empty else ()):
            if type(term) is Mean and term.count == 0 and term.total.isnan():
                self._empty.add((microbatch, index))

    def saw_nan(self) -> Tensor | bool:
        """Whether any microbatch's total was NaN."""
        return bool(self._nans) and torch.stack([nan.to(self.estimate.device) for nan in self._nans]).any()

    def prepare(self, metrics: MetricAccumulator | None, recovery: Recovery) -> Effects[None]:
        """Before the first backward, estimate the count from the forwards so far, alike on all replicas."""
        if self._ready:
            return
        self._ready, label = True, "the estimate of the count"
        if metrics is not None and not recovery.failed and (counts := metrics.counts()):
            count = counts[0] if isinstance(counts[0], Tensor) else float(counts[0])
            recovery.allocate(lambda: self.estimate.add_(count, alpha=self._microbatches / self._seen))
        if len(self._replicas) > 1:
            yield Wait((yield Collective("all_reduce", self._replicas, self.estimate, label)), label)
        self.estimate = recovery.allocate(lambda: _inverse_power_of_two(self.estimate))

    def cotangents(self, microbatch: int) -> Packet:
        seeds = {}
        for index, (dtype, device, terms) in enumerate(self._totals.pop(microbatch)):
            if self._empty and all((microbatch, term) in self._empty for term in terms):
                continue
            factors = [self._factors[term] for term in terms]
            if None in factors:
                seeds[index] = (self.estimate * self._start.loss_scale).to(device, dtype)
            else:
                value = self._start.loss_scale * sum(filter(None, factors))
                seeds[index] = torch.full((), value, dtype=dtype, device=device)
        return Packet(tuple(seeds.values()), None, tuple(seeds))


class GivenSeeds(Seeds):
    """Each microbatch's part of the cotangents that the caller has for the whole result."""

    def __init__(self, replica: int, *args: Any) -> None:
        super().__init__(*args)
        self._replica, self._ready = replica, True
        self._seeds: dict[int, Packet] = {}

    def note(self, microbatch: int, y: Packet) -> None:
        assert self._start.cotangents is not None
        found = pull_back_to(y, (self._replica, microbatch), self._start.cotangents)
        seeds = {n: x for n, x in enumerate(found) if x is not None and (not self._start.skips_empty or x.any())}
        self._seeds[microbatch] = Packet(tuple(seeds.values()), None, tuple(seeds))
        self._nans += empty_means(y.tree())

    def cotangents(self, microbatch: int) -> Packet:
        return self._seeds.pop(microbatch)


def correction(start: Start, estimate: float, counts: tuple[float, ...]) -> float:
    """What turns a step's sums into the loss's gradients. A mean over nothing has zero gradient."""
    if start.counts is not None or not counts:
        return 1 / start.loss_scale
    excess = start.loss_scale * estimate * counts[0]
    return excess and 1 / excess


def _inverse_power_of_two(count: Tensor) -> Tensor:
    """One over the least power of two that reaches `count`; 1 for a count of 0."""
    below = count * 0.999  # so that a power of two is its own
    return (torch.frexp(below).mantissa / below).nan_to_num(1, 1, 1)
