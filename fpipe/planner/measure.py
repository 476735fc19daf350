"""Measures the time and memory of stages, with one stage's parameters on the device at a time, and the link."""

import math
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise, product
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpipe.core import dtensors, keys
from fpipe.core.allocations import Allocations
from fpipe.core.carries import Carries
from fpipe.core.leaves import Shard, data_of, differentiable, with_data
from fpipe.core.packets import Packet, pack
from fpipe.core.stage import Stage
from fpipe.core.trees import Tree, tree_map
from fpipe.pipeline.pipeline import Pipeline
from fpipe.programs.timeline import Timeline
from fpipe.runtime.effects import Close, Effects, Open, Recv, Send, T, Wait
from fpipe.runtime.engines import Engines
from fpipe.runtime.grid import Grid, Member
from fpipe.runtime.layout import TreeLayout
from fpipe.runtime.step import bind
from fpipe.vjp.segments import Backward, Bound, MicrobatchContext, Segment, States
from fpipe.vjp.sums import GradAccumulator

_REPEATS, _ROUND_TRIPS = 3, 7
_UNSEEN = 32  # One part in this many is added to a peak, for the scratch memory inside kernels.


class _NotingSums(GradAccumulator):
    """Notes the bytes of the gradients that autograd has made whole, which it holds until its backward ends."""

    whole = 0

    def add(self, leaves: Iterable[Tensor], grads: Iterable[Tensor | None], *, owned: bool = False) -> None:
        leaves = list(leaves)
        self.whole += 0 if owned else sum(map(_size, leaves))
        super().add(leaves, grads, owned=owned)


class Trial(NamedTuple):
    """One stage, ready to run on one microbatch."""

    segment: Segment
    trained: Sequence[Tensor]
    x: Packet
    y: Packet
    context: MicrobatchContext
    states: States

    def run(self, sums: GradAccumulator, gauge: Callable[[], T], backward: Backward = Backward.SPLIT) -> list[T]:
        """What `gauge` reads before F, and after F, I and W. The input and cotangents are made anew, as in a step."""
        x = self.x.copied()
        marks = [gauge()]
        input_pass = self.segment(x, self.context._replace(backward=backward), dict(self.states))[1]
        assert input_pass is not None
        del x
        marks.append(gauge())
        weight_pass = input_pass([torch.zeros_like(self.y.tensors[index]) for index in self.y.wanted], sums)[1]
        del input_pass
        if self.context.carries:
            self.context.carries.own.clear()  # type: ignore[union-attr]
        marks.append(gauge())
        weight_pass(sums)
        del weight_pass
        return [*marks, gauge()]

    def held(self) -> tuple[list[int], list[int], list[int]]:
        """The bytes that the forward holds of each input and output, and those of its carry and its gradient."""
        with Allocations() as made:
            x = self.x.copied()
            y, _input_pass = self.segment(x, self.context, dict(self.states))
        inputs, outputs = ([(weakref.ref(_storage(t)), _size(t)) for t in packet.tensors] for packet in (x, y))
        del x, y
        of_inputs, of_outputs = ([size * bool(alive()) for alive, size in sizes] for sizes in (inputs, outputs))
        own = (self.context.carries and self.context.carries.own) or {}
        new = set(made.storages())
        carried = [t for carry in own.values() for t in carry.leaves if isinstance(t, Tensor) and _storage(t) in new]
        carry = [sum(storage.nbytes() for storage in set(map(_storage, carried))), sum(map(_size, carried))]
        own.clear()
        return of_inputs, of_outputs, carry


@dataclass(frozen=True)
class MeasuredModel:
    """The stages, with the flat parameters and state that they pick from.

    A `path` has the microbatch to measure, after its ancestors. Stages are measured without their `remat`.
    """

    stages: Sequence[Stage]
    layout: TreeLayout
    leaves: Sequence[Any]
    state_layout: TreeLayout
    state: Sequence[Any]
    device: torch.device
    has_parents: bool = False

    def trains(self, index: int) -> bool:
        return index not in self.layout.frozen and differentiable(self.leaves[index])

    def times(self, path: Sequence[Tree], microbatches: int) -> list[list[float]]:
        """For each stage: the seconds of F, I and W.

        Each is the least of a few runs. W includes its share of making the gradient sums, which a step does once.
        """

        def measure(trial: Trial) -> list[float]:
            sums = GradAccumulator()
            first, *later = [trial.run(sums, self._clock) for _ in range(1 + _REPEATS)]
            f, i, w = (min(marks[n + 1] - marks[n] for marks in later) for n in range(3))
            once = max(0, first[3] - first[1] - i - w)
            return [f, i, w + once / microbatches]

        return self._walk(path, measure)

    def memory(self, path: Sequence[Tree]) -> list[list[float]]:
        """For each stage: the bytes of a `Layer`."""

        def measure(trial: Trial) -> tuple[list[float], list[int], list[int]]:
            sums = _NotingSums()
            for leaf in trial.trained:
                sums.total(leaf)
            with Allocations() as made:
                _, (after_f, in_f), (after_i, in_i), (_, in_w) = trial.run(sums, made.reading)
                sums.whole = 0
                in_b = max(peak for _, peak in trial.run(sums, made.reading, Backward.WHOLE))
            inputs, outputs, carry = trial.held()
            peaks = [peak + peak // _UNSEEN for peak in (max(in_f, in_b), in_i, in_w)]
            output = sum(map(_size, trial.y.tensors))
            return [after_f, after_i, *peaks, output, sum(outputs), *carry, sums.whole], inputs, outputs

        # Inductor and CUDA graphs allocate out of sight, but hold what the plain trace holds.
        plain = [replace(stage, jit=bool(stage.jit)) for stage in self.stages]
        found = (self if plain == list(self.stages) else replace(self, stages=plain))._walk(path, measure)
        before = [[], *(outputs for _, _, outputs in found)]
        return [[*row, sum(map(min, inputs, held))] for (row, inputs, _), held in zip(found, before, strict=False)]

    def _walk(self, path: Sequence[Tree], measure: Callable[[Trial], T]) -> list[T]:
        # Under jit a step's first microbatch runs eagerly, so this stands for another one.
        contexts = [MicrobatchContext(part, Backward.SPLIT, keys.generators(self.device), (0, 0, 1)) for part in path]
        inputs, found = [pack(None)] * len(path), []
        trained = set(filter(self.trains, range(len(self.leaves))))
        for number in range(len(self.stages)):
            reads, keeps = self.layout.selections[number], self.state_layout.selections[number]
            leaves = {index: self._leaf(self.leaves[index]) for index in reads.used}
            states = {number: keeps.take({index: self._leaf(self.state[index]) for index in keeps.used})}
            bound = bind(self.stages, self.layout, number, leaves, trained)
            for leaf in bound.trained:
                leaf.requires_grad_()
            segment = self._segment(bound._replace(stage=replace(bound.stage, remat=False)))
            x, carries = inputs[-1], Carries({}, {})
            for index, context in enumerate(contexts):
                carries = Carries(carries.own or {}, {})
                context = context._replace(carries=carries if self.has_parents else None)
                inputs[index] = segment(inputs[index].copied(), context, dict(states))[0]
            trial = Trial(segment, bound.trained, x, inputs[-1], context._replace(stream=(0, 0, 0)), states)
            found.append(self._measured(trial, measure))
            del leaves, states, bound, segment, trial, context, carries
            torch.clear_autocast_cache()
        return found

    def _measured(self, trial: Trial, measure: Callable[[Trial], T]) -> T:
        trial.run(GradAccumulator(), float)  # to warm up
        return measure(trial)

    def _leaf(self, leaf: Any) -> Any:
        return real(leaf, self.device)

    def _segment(self, bound: Bound) -> Segment:
        return self._engines.segment([bound])

    def _clock(self) -> float:
        return _clock(self.device)

    @cached_property
    def _engines(self) -> Engines:
        return Engines()


def _size(tensor: Tensor) -> int:
    return int(dtensors.local(tensor).nbytes)


def _storage(tensor: Tensor) -> torch.UntypedStorage:
    storage: torch.UntypedStorage = dtensors.local(tensor).untyped_storage()
    return storage


def rehearse(pipe: Pipeline, params: Tree, batch: Tree, state: Tree, device: torch.device) -> tuple[float, Timeline]:
    """The seconds and the timeline of the median of a few real steps, after one to warm up."""
    own = pipe.shard(params)
    with pipe.world.guard():
        own, kept = tree_map(partial(real, device=device), (own, state))
        pipe.world.exchange(None, "the rehearsal of plan")
    steps = []
    for _ in range(1 + _REPEATS):
        start = _clock(device)
        timeline = pipe.record(own, batch, key=0, state=kept)
        steps.append((_clock(device) - start, timeline))
    return sorted(steps[1:], key=lambda step: step[1].makespan)[_REPEATS // 2]


def real(leaf: Any, device: torch.device) -> Any:
    """A leaf on the device. Stand-ins for meta leaves are small and positive, which suits variances as well."""
    if not isinstance(data := data_of(leaf), Tensor):
        return leaf
    if not data.is_meta:
        return with_data(leaf, data.detach().to(device))
    stand_in = torch.empty_like(data, device=device)
    shape, part = leaf.extent.shape if isinstance(leaf, Shard) else leaf.shape, dtensors.local(stand_in)
    generator = torch.Generator(device).manual_seed(0)  # copies of a leaf must be equal on all processes
    if part.is_floating_point() and part.itemsize > 1:
        part.uniform_(0, 1 / (math.prod(shape[1:]) or 1), generator=generator)
    else:
        part.zero_()
    return with_data(leaf, stand_in)


def _clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def link(grid: Grid, me: Member, device: torch.device, probe: int) -> Effects[list[float]]:
    """The seconds that any message takes to the slower neighbour, and those that each byte adds."""
    # Even ranks play with the next one first, and odd ranks with the one before, so all pairs play in two rounds.
    ranks = [me.rank - 1, me.rank + 1] if me.rank % 2 else [me.rank + 1, me.rank - 1]
    peers = {rank: grid.process(rank, me.replica, me.tp_rank) for rank in ranks if 0 <= rank < grid.ranks}
    packets = [pack(torch.zeros(size, dtype=torch.uint8, device=device)) for size in (1, probe)]
    yield Open({edge: 2 * _ROUND_TRIPS for p in peers.values() for edge in ((me.process, p), (p, me.process))})
    slowest, label = [0.0, 0.0], "the measurement of the link"
    for (rank, peer), (index, packet) in product(peers.items(), enumerate(packets)):
        marks = [_clock(device)]
        for _ in range(_ROUND_TRIPS):
            for effect in (Send(peer, packet, label), Recv(peer, label))[:: 1 if rank > me.rank else -1]:
                yield Wait((yield effect), label)
            marks.append(_clock(device))
        slowest[index] = max(slowest[index], median(b - a for a, b in pairwise(marks)) / 2)
    yield Close()
    return [slowest[0], max(0, slowest[1] - slowest[0]) / probe]
