"""Takes trees of parameters, gradients and state to an algorithm's batches, and back."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fpipe.core import dtensors, internals
from fpipe.core.leaves import (
    FROZEN,
    Elsewhere,
    Shard,
    address_of,
    blank,
    data_of,
    has_data,
    local_of,
    mark_of,
    replacing,
    shape_of,
    wide,
    with_local,
)
from fpipe.core.origin import is_buffer
from fpipe.core.trees import Structure, Tree, flatten
from fpipe.errors import Error
from fpipe.optim.algorithm import DIRECT, ELEMENTWISE, LeafGroup, Setting, is_array
from fpipe.optim.gathering import ShardedLeaf, update_whole
from fpipe.optim.plans import UpdatePlan
from fpipe.optim.rates import Rate, rate_for
from fpipe.pipeline.differentiable import release
from fpipe.runtime.weights import shard_of
from fpipe.worlds.world import World


@dataclass(frozen=True)
class Adapter:
    lr: Rate
    survey: Callable[[list[Any], list[str]], UpdatePlan]
    clip: float | None
    norm: Callable[[Tree], Tensor] | None
    donate: bool
    world: World | None
    latest: list[Any] = field(default_factory=list)  # the last tree's form and plan

    @internals.never_compiled
    def init(self, params: Tree) -> Tree:
        """Slots and masters begin blank. A leaf's first update fills them, so a frozen leaf never costs memory."""
        leaves, structure = flatten(params)
        plan = self._plan(leaves, structure)
        unused = [leaf if isinstance(leaf, Elsewhere) else None for leaf in leaves]
        state = _FlatState(list(unused), {name: list(unused) for name in plan.slot_names}, list(unused))
        for position, setting in plan.settings.items():
            state.counts[position], leaf = 0, leaves[position]
            if setting.mastered:
                state.masters[position] = _blank_master(leaf)
            for name in setting.example.keys() & state.slots.keys():
                state.slots[name][position] = self._blank_slot(leaf, setting.example[name], setting.gathered)
        return {"step": 0, "skipped": 0} | state.trees(structure)

    def is_fused(self, params: Tree) -> bool:
        """Whether each leaf's update is one kernel that only reads the gradient."""
        return all(map(_only_reads, self._plan(*flatten(params)).settings.values()))

    def _blank_slot(self, leaf: Any, example: Any, gathered: bool) -> Any:
        if not is_array(example):
            return 0
        data = local_of(leaf)
        sizes = dict(enumerate(shape_of(leaf) if gathered else data.shape, 2))  # the probe's sizes are 2, 3, ...
        zeros = blank([sizes.get(size, size) for size in example.shape] if sizes else [], example.dtype, data.device)
        if gathered and self.world:
            return shard_of(zeros, self.world.replica, self.world.replicas)
        return with_local(leaf, zeros)

    @torch.no_grad()
    @internals.never_compiled
    def update(self, grads: Tree, state: Tree, params: Tree, *, lr: float | None = None) -> tuple[Tree, Tree]:
        leaves, structure = flatten(params)
        plan = self._plan(leaves, structure)
        if not isinstance(state, dict) or "counts" not in state or state["slots"].keys() != {*plan.slot_names}:
            raise Error("The arguments are (grads, state, params), with a state from this optimizer's `init`.")
        aligned = partial(_aligned, structure, plan.paths)
        flat = _FlatState(
            aligned(state["counts"], "state"),
            {name: aligned(tree, f"slot {name!r}") for name, tree in state["slots"].items()},
            aligned((state if "masters" in state else self.init(params))["masters"], "master weights"),
        )
        gradients, groups, idle = aligned(grads, "gradients"), defaultdict(list), []
        release(gradients)
        norm, frozen = self._measure(grads, gradients, leaves)
        for position, leaf in enumerate(leaves):
            if position in plan.settings and gradients[position] is not None and position not in frozen:
                groups[plan.settings[position], flat.counts[position]].append(position)
            elif self.donate and has_data(leaf):
                idle.append(address_of(local_of(leaf)))  # A frozen reference may be on a trained leaf's memory.
        counters = {"step": state["step"] + 1, "skipped": state.get("skipped", 0)}
        if not math.isfinite(norm):
            counters["skipped"] += 1
            warnings.warn(f"The optimizer skips step {state['step']}: the gradients' norm is {norm}.", stacklevel=3)
            return structure.unflatten(leaves), counters | flat.trees(structure)

        scale = min(self.clip / (norm + 1e-6), 1) if self.clip else 1
        update = _Update(plan, leaves, gradients, scale, flat, set(idle) if self.donate else None)
        rates = {setting: rate_for(setting.options["lr"], self.lr, lr, state["step"]) for setting, _ in groups}
        update.run([update.work(*key, rates[key[0]], places) for key, places in groups.items()], self.world)
        return structure.unflatten(leaves), counters | flat.trees(structure)

    def _measure(self, grads: Tree, gradients: list[Any], leaves: list[Any]) -> tuple[float, set[int]]:
        """The global norm, if it is wanted, and the frozen leaves. Reading them makes the host wait for the device."""
        world, (frozen, reached) = self.world, _frozen(leaves, gradients)
        if self.norm:
            norm = float(dtensors.whole(self.norm(grads)))
        else:  # Only a whole tree is clipped by this. Of a part, it matters only whether all are finite.
            norm = float(_norm([local_of(x) for x in gradients if has_data(x)])) if self.clip or world else 0.0
        if world and (not self.norm or world.processes > world.size):  # A gradient may show in only some shards.
            said = world.exchange((norm, world.rank, reached))  # Another rank's tree may have other leaves.
            norm = next((theirs for theirs, _, _ in said if not math.isfinite(theirs)), norm)
            frozen -= {at for _, rank, theirs in said if rank == world.rank for at in theirs}
        return norm, frozen

    def _plan(self, leaves: list[Any], structure: Structure) -> UpdatePlan:
        if internals.under_transform():
            raise Error(
                "fp.optim cannot run under a torch.func transform: its update has no derivative, and a pipeline has no "
                "second derivative. Call it outside the transformed function."
            )
        forms = [
            (type(leaf), x.shape, x.dtype, x.device, is_buffer(x)) if isinstance(x, Tensor) else type(x)
            for leaf, x in zip(leaves, map(data_of, leaves), strict=True)
        ]
        if self.latest[:2] != [structure, forms]:
            is_part = any(isinstance(x, Shard | Elsewhere) or dtensors.is_dtensor(x) for x in leaves)
            if self.clip and not self.norm and is_part:
                raise Error("This process holds only a part of the model, so `clip` needs `norm=pipe.global_norm`.")
            new = self.survey(leaves, structure.paths())
            for position, setting in new.settings.items():
                if setting.gathered and not self.world:
                    raise Error(
                        f"{setting.algorithm.label} needs whole leaves, and this process has a shard of "
                        f"{new.paths[position]!r}. Pass `world=pipe.world`, so that the replicas can gather each."
                    )
            self.latest[:] = structure, forms, new
        plan: UpdatePlan = self.latest[2]
        return plan


class _FlatState(NamedTuple):
    """The optimizer's state, as lists in the order of the parameters' leaves."""

    counts: list[Any]
    slots: dict[str, list[Any]]
    masters: list[Any]

    def trees(self, structure: Structure) -> dict[str, Tree]:
        counts, masters = structure.unflatten(self.counts), structure.unflatten(self.masters)
        slots = {name: structure.unflatten(values) for name, values in self.slots.items()}
        return {"counts": counts, "slots": slots, "masters": masters}


class _Work(NamedTuple):
    """The positions of some leaves, their values, and their batch, whose `params` are those values or their masters."""

    places: list[int]
    weights: list[Tensor]
    batch: LeafGroup


class _Update(NamedTuple):
    """One call of `update`. Takes batches out of its lists, and puts the results back."""

    plan: UpdatePlan
    leaves: list[Any]
    gradients: list[Any]
    scale: float  # by which the gradients are clipped
    state: _FlatState
    taken: set[int] | None  # with donation: the addresses that must not be written again

    def work(self, setting: Setting, updates: int, lr: float, places: list[int]) -> _Work:
        """Check the leaves, so that a mistake in one batch is found before any is updated."""
        if not isinstance(updates, int):
            raise Error(f"The state has nothing for {self.plan.paths[places[0]]!r}. Make it from these parameters.")
        params = weights = self.take(self.leaves, places, "value")
        shapes, name, example = [x.shape for x in weights], setting.algorithm.name, setting.example
        if setting.mastered:
            for position in places:
                if self.state.masters[position] is None:  # as when the leaf was wider at `init`
                    self.state.masters[position] = _blank_master(self.leaves[position])
            params = self.take(self.state.masters, places, "master weight", shapes, torch.float32)
            _follow(params, weights)
        only_read = self.scale == 1 and _only_reads(setting)
        grads = self.take(self.gradients, places, "gradient", shapes, params[0].dtype, write=not only_read)
        slot_shapes = shapes if name in ELEMENTWISE else None
        slots = {
            slot: self.take(values, places, f"slot {slot!r}", slot_shapes, example[slot].dtype)
            if updates and is_array(example[slot])
            else [values[position] for position in places]
            for slot, values in self.state.slots.items()
            if slot in example
        }
        return _Work(places, weights, LeafGroup(setting, updates, lr, params, grads, slots))

    def run(self, works: list[_Work], world: World | None) -> None:
        for _, _, batch in works if self.scale != 1 else ():
            first = batch.grads[0]  # On the CPU, a number would be made into a tensor again for each leaf.
            internals.multiply_each(batch.grads, first.new_full((), self.scale, dtype=wide(first.dtype)))
        if world and len(world.own_replicas) < world.replicas:
            update_whole(world, [x for work in works if work.batch.setting.gathered for x in self.shards(work)])
        for places, weights, batch in works:
            if not batch.setting.gathered:
                batch.setting.algorithm.step(batch)
            self.store(places, weights, batch)

    def shards(self, work: _Work) -> Iterator[ShardedLeaf]:
        for index, position in enumerate(work.places):
            slots = {name: self.state.slots[name][position] for name in work.batch.slots}
            extents = {name: slot.extent for name, slot in slots.items() if isinstance(slot, Shard)}
            yield ShardedLeaf(self.plan.paths[position], work.batch, index, self.leaves[position].extent, extents)

    def store(self, places: list[int], weights: list[Tensor], batch: LeafGroup) -> None:
        if self.taken is not None:  # Fused kernels do not count their writes.
            torch.autograd.graph.increment_version([data_of(self.leaves[position]) for position in places])
        columns = [(self.state.slots[name], values) for name, values in batch.slots.items()]
        if batch.setting.mastered:
            internals.copy_each(weights, batch.params)
            columns.append((self.state.masters, batch.params))
        for column, values in columns:
            for position, x in zip(places, values, strict=True):
                if x is not (old := column[position]):
                    like = old if batch.setting.gathered else self.leaves[position]  # a slot may have its own shape
                    column[position] = with_local(like, x) if isinstance(x, Tensor) else x
        for position, x in zip(places, weights, strict=True):
            self.state.counts[position] += 1
            if x is not (leaf := self.leaves[position]) and x is not (old := local_of(leaf)):
                self.leaves[position] = replacing(leaf, x if old.is_contiguous() else torch.empty_like(old).copy_(x))

    def take(
        self,
        values: list[Any],
        places: list[int],
        what: str,
        shapes: list[torch.Size] | None = None,
        dtype: torch.dtype | None = None,
        write: bool = True,
    ) -> list[Tensor]:
        """Contiguous tensors of these shapes and this dtype: fused kernels check neither sizes nor strides."""
        found = [values[position] for position in places]
        if set(map(type, found)) != {Tensor}:
            found = [self._plain(x, position, what) for position, x in zip(places, found, strict=True)]
        if shapes and [x.shape for x in found] != shapes:
            position, x, shape = next(odd for odd in zip(places, found, shapes, strict=True) if odd[1].shape != odd[2])
            raise Error(f"The {what} of {self.plan.paths[position]!r} must have shape {(*shape,)}, not {(*x.shape,)}.")
        dtype = dtype or found[0].dtype
        found = [x if x.dtype is dtype and x.is_contiguous() else x.to_dense().to(dtype).contiguous() for x in found]
        if not write:
            return found
        if self.taken is None:
            return [x.clone() for x in found]
        for index, address in enumerate(map(Tensor.data_ptr, found)):
            if address in self.taken:
                found[index] = found[index].clone()
            self.taken.add(address)
        return found

    def _plain(self, x: Any, position: int, what: str) -> Tensor:
        if not has_data(x):
            raise Error(f"The {what} of {self.plan.paths[position]!r} must be a tensor, not {x!r}.")
        return local_of(dtensors.placed_like(x, self.leaves[position]) if dtensors.is_dtensor(x) else x)


def _frozen(leaves: list[Any], gradients: list[Any]) -> tuple[set[int], set[int]]:
    """Of the leaves that a pipeline has frozen, those with zeros, and those that another term has given a gradient."""
    marked = [at for at, leaf in enumerate(leaves) if mark_of(leaf, FROZEN) and has_data(gradients[at])]
    flags = [local_of(gradients[at]).any() for at in marked]  # all launched before the first is read
    reached = {at for at, flag in zip(marked, flags, strict=True) if flag}
    return set(marked) - reached, reached


def _only_reads(setting: Setting) -> bool:
    """Whether the algorithm leaves its gradients as they are."""
    return setting.algorithm.name in DIRECT and not setting.options.get("nesterov")


def _blank_master(leaf: Any) -> Any:
    """Zeros, which `_follow` replaces with the leaf's values."""
    data = local_of(leaf)
    return with_local(leaf, blank(data.shape, torch.float32, data.device))


def _follow(masters: list[Tensor], weights: list[Tensor]) -> None:
    """Where a master does not round to its weight, the user has changed the weight, so take the weight's value."""
    for master, weight in zip(masters, weights, strict=True):
        rounded = master.to(weight.dtype)
        if not (weight.is_cpu and _same_bits(rounded, weight)):  # on a GPU, asking would make the host wait
            torch.where(rounded == weight, master, weight, out=master)


def _same_bits(a: Tensor, b: Tensor) -> bool:
    """For 16-bit tensors on the CPU, which NumPy compares ten times as fast as torch."""
    return np.array_equal(a.view(torch.int16).numpy(), b.view(torch.int16).numpy())


def _aligned(structure: Structure, paths: list[str], tree: Tree, what: str) -> list[Any]:
    """The leaves of `tree`, in the order of the parameters'."""
    if not structure.records:
        with suppress(ValueError):
            return structure.spec.flatten_up_to(tree)
    leaves, found = flatten(tree)
    if found == structure:
        return leaves
    by_path = dict(zip(found.paths(), leaves, strict=True))
    if odd := by_path.keys() ^ set(paths):
        raise Error(f"The parameters and the {what} must have the same leaves, and only one has {min(odd)!r}.")
    return [by_path[path] for path in paths]


def _norm(tensors: list[Tensor]) -> Tensor:
    """A 16-bit tensor is measured in float32, where its norm can neither overflow nor lose digits."""
    dense = [x.to_dense() if x.is_sparse else x for x in tensors]
    parts = [torch.linalg.vector_norm(x, dtype=torch.float32) if x.itemsize == 2 else x for x in dense]
    return torch.nn.utils.get_total_norm(parts)
