"""What a model costs in time and memory, for any cut and placement."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from math import inf
from typing import NamedTuple

from fpipe.programs.simulate import Costs

Bounds = tuple[int, ...]  # Where each slot begins, and where the last one ends.
Times = Sequence[Sequence[float]]  # of F, of I and of W, for each slot


class Partition(NamedTuple):
    """Slot `n` has the layers from `bounds[n]` to `bounds[n + 1]`, and runs on rank `placement[n]`."""

    bounds: Bounds
    placement: tuple[int, ...]
    remat: frozenset[int] = frozenset()  # layers

    @property
    def slots(self) -> list[range]:
        return [range(*span) for span in pairwise(self.bounds)]

    @property
    def by_rank(self) -> list[tuple[range, ...]]:
        own: list[tuple[range, ...]] = [()] * (max(self.placement) + 1)
        for rank, slot in zip(self.placement, self.slots, strict=True):
            own[rank] += (slot,)
        return own


class Layer(NamedTuple):
    """The seconds and bytes of one microbatch in one of the user's stages, if that has no `remat`."""

    forward: float
    input_grad: float
    weight_grad: float
    held_after_forward: float
    held_after_input_grad: float
    peak_in_whole: float = 0  # the most that it holds during F or B
    peak_in_input_grad: float = 0
    peak_in_weight_grad: float = 0
    output: float = 0
    held_output: float = 0  # the part of its output that it holds
    carry: float = 0
    carry_gradient: float = 0
    held_gradients: float = 0  # those of its leaves, from its B until that of the layers before it has ended
    held_twice: float = 0  # the part of its input that both it and the layer before hold
    remat: bool = False  # whether the user has asked for it
    apart: bool = False  # whether the engines run it apart from the layer before
    untraced: float = 0  # what the one microbatch that `jit` runs eagerly holds beyond the others

    def shortfall(self, other: "Layer") -> float:
        """How much more another measurement of this layer holds."""
        held = other.held_after_forward - self.held_after_forward
        return max(0, held, other.held_after_input_grad - self.held_after_input_grad)


class Slot(NamedTuple):
    forward: float
    input_grad: float
    weight_grad: float
    held_after_forward: float
    held_after_input_grad: float
    held_before_recompute: float
    temporary: float  # the most that an action takes beyond what is held before or after it


class Leaves(NamedTuple):
    """The bytes of all leaves that the same layers read."""

    readers: tuple[int, ...]
    parameters: float = 0
    gradients: float = 0
    optimizer: float = 0
    update: float = 0  # what the optimizer's update adds while it runs
    copies: float = 0  # which a step keeps: autocast's, and those of the state
    bucketed: float = 0  # the gradients that a collective copies into a bucket
    last_gradients: float = 0  # which the user's loop still holds


class LinkSpeeds(NamedTuple):
    """In seconds, and bytes a second. A bandwidth of None is no limit."""

    latency: float = 0
    bandwidth: float | None = None
    replica_bandwidth: float | None = None
    on_host: bool = False  # gloo copies with the cores that compute, and posts its receives ahead


@dataclass(frozen=True, eq=False)
class Profile:
    """A model and the machine. `other` has the bytes on each device that belong to no layer."""

    layers: Sequence[Layer]
    leaves: Sequence[Leaves] = ()
    links: LinkSpeeds = LinkSpeeds()  # noqa: RUF009
    replicas: int = 1
    sharded: bool = False
    other: float = 0
    largest_bucket: float = 0

    @property
    def shares(self) -> int:
        """Into how many parts each leaf is cut."""
        return self.replicas if self.sharded else 1

    def input(self, layer: int) -> float:
        """The bytes that pass into a layer. None pass out of the last."""
        return self.layers[layer - 1].output if 0 < layer < len(self.layers) else 0

    def read_by(self, *slots: range) -> list[Leaves]:
        return list(dict.fromkeys(leaves for slot in slots for layer in slot for leaves in self._read[layer]))

    @cached_property
    def _read(self) -> list[list[Leaves]]:
        read: list[list[Leaves]] = [[] for _ in self.layers]
        for leaves in self.leaves:
            for layer in leaves.readers:
                read[layer].append(leaves)
        return read

    def slot(self, layers: range, remat: frozenset[int]) -> Slot:
        """Neighbouring layers as one. A carry's gradient counts as held, since it is summed beside the carry."""
        forward = input_grad = weight_grad = after_f = after_i = before_r = in_whole = in_input = beyond_w = 0.0
        follows_remat = True
        for number in layers:
            layer, is_remat = self.layers[number], number in remat or self.layers[number].remat
            forward += layer.forward
            input_grad += layer.input_grad + layer.forward * is_remat
            weight_grad += layer.weight_grad
            if not follows_remat:
                after_f -= self.layers[number - 1].held_output if is_remat else layer.held_twice
            # While a layer runs, those before it hold what their forwards saved, and those after it what their Is left.
            after_f += layer.carry_gradient + self.input(number) * is_remat
            in_whole = max(in_whole + layer.held_gradients * (not is_remat), after_f + layer.peak_in_whole)
            in_input = max(in_input + layer.held_after_input_grad, after_f + layer.peak_in_input_grad)
            beyond_w = max(beyond_w, layer.peak_in_weight_grad - layer.held_after_input_grad)
            after_f += layer.carry if is_remat else layer.held_after_forward
            after_i += layer.held_after_input_grad
            if follows_remat or is_remat or layer.apart:
                before_r += self.input(number) + layer.carry + layer.carry_gradient
            follows_remat = is_remat
        temporary = max(in_whole - after_f, in_input - max(after_f, after_i), beyond_w)
        return Slot(forward, input_grad, weight_grad, after_f, after_i, min(before_r, after_f), temporary)

    def costs(self, partition: Partition, times: Times | None = None) -> Costs:
        """`times` replace those of the layers, which leave out transfers."""
        links, slots = self.links, partition.slots
        *own, after_f, after_i, before_r, _ = zip(*(self.slot(slot, partition.remat) for slot in slots), strict=True)
        forward, input_grad, weight_grad = map(list, times or own)
        outputs = [self.input(slot.stop) for slot in slots]
        for slot, (rank, following) in enumerate(pairwise(partition.placement)):
            for column in (forward, input_grad) if links.on_host and rank != following else ():
                time = links.latency + outputs[slot] / (links.bandwidth or inf)
                column[slot] += time
                column[slot + 1] += time
        read = [total(self.read_by(slot)) for slot in slots]
        ring = partial(self._ring, self.replicas, links.replica_bandwidth)
        return Costs(
            *(forward, input_grad, weight_grad, after_f, after_i, links.latency, before_r),
            output_bytes=outputs,
            bandwidth=links.bandwidth,
            gather=[ring(leaves.parameters) if self.sharded else 0 for leaves in read],
            reduce=[ring(leaves.gradients) * (1 if self.sharded else 2) for leaves in read],
            tied_sum=self._tied_sum(partition),
        )

    def _tied_sum(self, partition: Partition) -> float:
        homes = [rank for rank, slot in zip(partition.placement, partition.slots, strict=True) for _ in slot]
        times = [0.0] * len(partition.placement)
        for leaves in self.leaves:
            for rank in (holders := {homes[layer] for layer in leaves.readers}):
                times[rank] += 2 * self._ring(len(holders), self.links.bandwidth, leaves.gradients / self.shares)
        return max(times)

    def _ring(self, members: int, bandwidth: float | None, size: float) -> float:
        """The time of an all-gather or a reduce-scatter. An all-reduce is one of each."""
        return (members - 1) * (self.links.latency + size / members / (bandwidth or inf)) if size else 0


def total(leaves: Sequence[Leaves]) -> Leaves:
    return Leaves((), *map(sum, zip(*(each[1:] for each in leaves), strict=True)))
