"""Measures the time and memory of stages, with one group's parameters on the device at a time, and the link."""

import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise, product
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fpipe.interpreter.effects import Effects, Open, Recv, Send, Wait
from fpipe.interpreter.grid import Grid, Member
from fpipe.pipeline.layout import Layout
from fpipe.stages import dtensors
from fpipe.stages.packets import Packet, pack
from fpipe.stages.segments import Backward, Bound, Compiler, Segment, States, Turn, compose
from fpipe.stages.split import differentiable
from fpipe.stages.stage import Stage
from fpipe.stages.sums import Sums
from fpipe.stages.trees import Tree, flatten

PROBE_BYTES = 4 << 20
_ROUND_TRIPS = 7

# Runs F, I and W into the sums, and returns what a gauge read before and after each.
Run = Callable[[Sums, Callable[[], float]], list[float]]


@dataclass(frozen=True)
class Model:
    """The stages, with the flat parameters and state that they pick from."""

    stages: Sequence[Stage]
    layout: Layout
    leaves: Sequence[Any]
    state_layout: Layout
    state: Sequence[Any]
    device: torch.device
    generators: tuple[torch.Generator, ...]

    def trains(self, at: int) -> bool:
        return at not in self.layout.frozen and differentiable(self.leaves[at])

    def times(self, groups: Sequence[range], batch: Tree, repeats: int, microbatches: int) -> list[list[float]]:
        """For each group: the seconds of F, I and W, and the bytes of its output.

        W includes its share of what a step does once, which is to make the gradient sums and to scale them.
        """
        clock = partial(_clock, self.device)

        def measure(run: Run, trained: Sequence[Tensor], y: Packet) -> list[float]:
            run(Sums(), clock)  # to warm up
            sums = Sums()
            first, *later = [run(sums, clock) for _ in range(1 + repeats)]
            f, i, w = (median(marks[n + 1] - marks[n] for marks in later) for n in range(3))
            start = clock()
            for leaf in trained:
                sums.pop(leaf).mul_(0.5)
            once = max(0, first[3] - first[1] - i - w) + clock() - start
            return [f, i, w + once / microbatches, sum(dtensors.local(tensor).nbytes for tensor in y.tensors)]

        return list(self._walk(groups, batch, measure))

    def memory(self, batch: Tree) -> list[list[float]]:
        """For each stage: the bytes that it holds after F and after I."""

        def measure(run: Run, trained: Sequence[Tensor], y: Packet) -> list[float]:
            sums = Sums()
            for leaf in trained:
                sums.total(leaf)
            with _Allocations() as allocations:
                return run(sums, allocations.alive)[1:3]

        # Compiled kernels allocate out of sight, but hold what the plain trace holds.
        plain = [replace(stage, jit=bool(stage.jit)) for stage in self.stages]
        model = self if plain == list(self.stages) else replace(self, stages=plain)
        return list(model._walk([range(n, n + 1) for n in range(len(self.stages))], batch, measure))

    def _walk(self, groups: Sequence[range], batch: Tree, measure: Callable[..., list[float]]) -> Iterator[list[float]]:
        turn = Turn(batch, Backward.SPLIT, self.generators, (0, 0, 0))
        x = pack(None)
        for group in groups:
            segment, states, trained = self._load(group)
            y = segment(_copy(x), turn, dict(states))[0]
            run = partial(_run, segment, x, turn, states, y)
            yield measure(run, trained, x := y)
            del segment, states, trained, run
            torch.clear_autocast_cache()

    def _load(self, group: range) -> tuple[Segment, States, list[Tensor]]:
        reads, keeps = self.layout.selections, self.state_layout.selections
        leaves = {at: self._here(self.leaves[at]) for at in sorted({at for n in group for at in reads[n].used})}
        trained = {at: leaf.requires_grad_() for at, leaf in leaves.items() if self.trains(at)}
        bounds, states = [], {}
        for n in group:
            own = tuple(trained[at] for at in reads[n].used if at in trained)
            bounds.append(Bound(n, self.stages[n], reads[n].take(leaves), own, n == len(self.stages) - 1))
            if self.stages[n].state is not None:
                states[n] = keeps[n].take({at: self._here(self.state[at]) for at in keeps[n].used})
        return compose(bounds, lambda *args: self._tracer(*args)), states, list(trained.values())

    @cached_property
    def _tracer(self) -> Compiler:
        from fpipe.stages.traced import Tracer  # slow to import

        return Tracer()

    def _here(self, leaf: Any) -> Any:
        """A leaf on the device. Stand-ins for meta leaves are small and positive, which suits variances as well."""
        if not isinstance(leaf, Tensor):
            return leaf
        if not leaf.is_meta:
            return leaf.detach().to(self.device)
        noise = torch.rand(leaf.shape, device=self.device).div_(leaf.shape[-1] if leaf.ndim > 1 else 1)
        return torch.empty_like(leaf, device=self.device).copy_(noise)


def _run(
    segment: Segment, x: Packet, turn: Turn, states: States, y: Packet, sums: Sums, gauge: Callable[[], float]
) -> list[float]:
    """The input and the cotangents are made anew and then let go of, as in a step."""
    x = _copy(x)
    marks = [gauge()]
    input_pass = segment(x, turn, dict(states))[1]
    assert input_pass is not None
    del x
    marks.append(gauge())
    weight_pass = input_pass([torch.zeros_like(y.tensors[at]) for at in y.wanted], sums)[1]
    del input_pass
    marks.append(gauge())
    weight_pass(sums)
    del weight_pass
    return [*marks, gauge()]


def _copy(x: Packet) -> Packet:
    return x._replace(tensors=tuple(tensor.clone() for tensor in x.tensors))


def _clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


class _Allocations(TorchDispatchMode):
    """Keeps track of the memory that operations allocate. The CPU's allocator has no counter to ask."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # It would import Dynamo, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._storages |= _storages(result) - _storages((args, kwargs))
        return result

    def alive(self) -> float:
        return sum(storage.nbytes() for storage in self._storages)


def _storages(tree: Tree) -> set[torch.UntypedStorage]:
    tensors = (dtensors.local(dtensors.settled(leaf)) for leaf in flatten(tree)[0] if isinstance(leaf, Tensor))
    return {tensor.untyped_storage() for tensor in tensors if tensor.layout is torch.strided}


def link(grid: Grid, me: Member, device: torch.device) -> Effects[list[float]]:
    """The one-way seconds of a tiny message and of `PROBE_BYTES`, to the slower neighbour."""
    # Even ranks play with the next one first, and odd ranks with the one before, so all pairs play in two rounds.
    ranks = [me.rank - 1, me.rank + 1] if me.rank % 2 else [me.rank + 1, me.rank - 1]
    peers = {rank: grid.process(rank, me.replica, me.lane) for rank in ranks if 0 <= rank < grid.ranks}
    yield Open({edge: 2 * _ROUND_TRIPS for p in peers.values() for edge in ((me.process, p), (p, me.process))})
    slowest, label = [0.0, 0.0], "the measurement of the link"
    for (rank, peer), (at, size) in product(peers.items(), enumerate((1, PROBE_BYTES))):
        packet, marks = pack(torch.zeros(size, dtype=torch.uint8, device=device)), [_clock(device)]
        for _ in range(_ROUND_TRIPS):
            for effect in (Send(peer, packet, label), Recv(peer, label))[:: 1 if rank > me.rank else -1]:
                yield Wait((yield effect), label)
            marks.append(_clock(device))
        slowest[at] = max(slowest[at], median(b - a for a, b in pairwise(marks)) / 2)
    return slowest
