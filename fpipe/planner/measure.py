"""Measures the time and memory of stages, with one stage's parameters on the device at a time, and the link."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise, product
from statistics import median
from typing import Any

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
from fpipe.runtime.effects import Close, Effects, Open, Recv, Send, Wait
from fpipe.runtime.engines import Engines
from fpipe.runtime.grid import Grid, Member
from fpipe.runtime.layout import TreeLayout
from fpipe.runtime.step import bind
from fpipe.vjp.segments import Backward, MicrobatchContext, Segment, States
from fpipe.vjp.sums import GradAccumulator

PROBE_BYTES = 4 << 20
_REPEATS, _ROUND_TRIPS = 3, 7

# Runs F, I and W into the sums, and returns what a gauge read before and after each.
Run = Callable[[GradAccumulator, Callable[[], float]], list[float]]


@dataclass(frozen=True)
class MeasuredModel:
    """The stages, with the flat parameters and state that they pick from.

    A `path` has the microbatch to measure, after its ancestors.
    """

    stages: Sequence[Stage]
    layout: TreeLayout
    leaves: Sequence[Any]
    state_layout: TreeLayout
    state: Sequence[Any]
    device: torch.device

    def trains(self, index: int) -> bool:
        return index not in self.layout.frozen and differentiable(self.leaves[index])

    def times(self, path: Sequence[Tree], microbatches: int) -> list[list[float]]:
        """For each stage: the seconds of F, I and W, and the bytes of its output.

        W includes its share of what a step does once, which is to make the gradient sums.
        """
        clock = partial(_clock, self.device)

        def measure(run: Run, trained: Sequence[Tensor], y: Packet) -> list[float]:
            sums = GradAccumulator()
            first, *later = [run(sums, clock) for _ in range(1 + _REPEATS)]
            f, i, w = (median(marks[n + 1] - marks[n] for marks in later) for n in range(3))
            once = max(0, first[3] - first[1] - i - w)
            return [f, i, w + once / microbatches, sum(dtensors.local(tensor).nbytes for tensor in y.tensors)]

        return list(self._walk(path, measure))

    def memory(self, path: Sequence[Tree]) -> list[list[float]]:
        """For each stage: the bytes that it holds after F and after I."""

        def measure(run: Run, trained: Sequence[Tensor], y: Packet) -> list[float]:
            sums = GradAccumulator()
            for leaf in trained:
                sums.total(leaf)
            with _new_bytes(self.device) as gauge:
                return run(sums, gauge)[1:3]

        # Inductor and CUDA graphs allocate out of sight, but hold what the plain trace holds.
        plain = [replace(stage, jit=bool(stage.jit)) for stage in self.stages]
        return list((self if plain == list(self.stages) else replace(self, stages=plain))._walk(path, measure))

    def _walk(self, path: Sequence[Tree], measure: Callable[..., list[float]]) -> Iterator[list[float]]:
        # Under jit a step's first microbatch runs eagerly, so this stands for another one.
        contexts = [MicrobatchContext(part, Backward.SPLIT, keys.generators(self.device), (0, 0, 1)) for part in path]
        inputs = [pack(None)] * len(path)
        trained = set(filter(self.trains, range(len(self.leaves))))
        for number in range(len(self.stages)):
            reads, keeps = self.layout.selections[number], self.state_layout.selections[number]
            leaves = {index: real(self.leaves[index], self.device) for index in reads.used}
            states = {number: keeps.take({index: real(self.state[index], self.device) for index in keeps.used})}
            bound = bind(self.stages, self.layout, number, leaves, trained)
            for leaf in bound.trained:
                leaf.requires_grad_()
            segment, x, carries = self._engines.segment([bound]), inputs[-1], Carries({}, {})
            for index, context in enumerate(contexts):
                carries = Carries(carries.own or {}, {})
                context = context._replace(carries=carries if len(path) > 1 else None)
                inputs[index] = segment(inputs[index].copied(), context, dict(states))[0]
            run = partial(_run, segment, x, context._replace(stream=(0, 0, 0)), states, inputs[-1])
            run(GradAccumulator(), float)  # to warm up
            yield measure(run, bound.trained, inputs[-1])
            del leaves, states, bound, segment, run, context, carries
            torch.clear_autocast_cache()

    @cached_property
    def _engines(self) -> Engines:
        return Engines()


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
    part.copy_(torch.rand(part.shape, generator=generator, device=device).div_(math.prod(shape[1:])))
    return with_data(leaf, stand_in)


def _run(
    segment: Segment,
    x: Packet,
    context: MicrobatchContext,
    states: States,
    y: Packet,
    sums: GradAccumulator,
    gauge: Callable[[], float],
) -> list[float]:
    """The input and the cotangents are made anew and then let go of, as in a step."""
    x = x.copied()
    marks = [gauge()]
    input_pass = segment(x, context, dict(states))[1]
    assert input_pass is not None
    del x
    marks.append(gauge())
    weight_pass = input_pass([torch.zeros_like(y.tensors[index]) for index in y.wanted], sums)[1]
    del input_pass
    marks.append(gauge())
    weight_pass(sums)
    del weight_pass
    return [*marks, gauge()]


def _clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


@contextmanager
def _new_bytes(device: torch.device) -> Iterator[Callable[[], float]]:
    """A gauge of the memory that was allocated within the block and is still alive."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        yield lambda: max(0, torch.cuda.memory_allocated(device) - before)
        return
    with Allocations() as allocations:
        yield allocations.bytes


def link(grid: Grid, me: Member, device: torch.device) -> Effects[list[float]]:
    """The one-way seconds of a tiny message and of `PROBE_BYTES`, to the slower neighbour."""
    # Even ranks play with the next one first, and odd ranks with the one before, so all pairs play in two rounds.
    ranks = [me.rank - 1, me.rank + 1] if me.rank % 2 else [me.rank + 1, me.rank - 1]
    peers = {rank: grid.process(rank, me.replica, me.tp_rank) for rank in ranks if 0 <= rank < grid.ranks}
    packets = [pack(torch.zeros(size, dtype=torch.uint8, device=device)) for size in (1, PROBE_BYTES)]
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
    return slowest
