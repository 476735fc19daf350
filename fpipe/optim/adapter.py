"""Takes trees of parameters, gradients and state to an algorithm's batches, and back."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fpipe.core import dtensors, internals
from fpipe.core.leaves import (
    Elsewhere,
    address_of,
    blank,
    data_of,
    has_data,
    local_of,
    replacing,
    with_local,
)
from fpipe.core.origin import is_buffer
from fpipe.core.trees import Structure, Tree, flatten
from fpipe.errors import Error
from fpipe.optim.algorithm import DIRECT, ELEMENTWISE, Algorithm, Batch, Setting, is_array
from fpipe.optim.plans import Plan, is_spread


@dataclass(frozen=True)
class Adapter:
    algorithm: Algorithm
    survey: Callable[[list[Any], list[str]], Plan]
    clip: float | None
    norm: Callable[[Tree], Tensor] | None
    donate: bool
    latest: list[Any] = field(default_factory=list)  # the last tree's form and plan

    def init(self, params: Tree) -> Tree:
        """Slots and masters begin blank. A leaf's first update fills them, so a frozen leaf never costs memory."""
        leaves, structure = flatten(params)
        plan = self._plan(leaves, structure)
        unused = [leaf if isinstance(leaf, Elsewhere) else None for leaf in leaves]
        state = _State(list(unused), {name: list(unused) for name in plan.slot_names}, list(unused))
        for position, setting in plan.settings.items():
            state.counts[position], data = 0, local_of(leaf := leaves[position])
            if setting.mastered:
                state.masters[position] = _blank_master(leaf)
            for name, example in setting.example.items():
                if is_array(example):
                    sizes = dict(enumerate(data.shape, 2))  # the probe's sizes tell its dimensions apart
                    shape = [sizes.get(size, size) for size in example.shape] if data.ndim else []
                    state.slots[name][position] = with_local(leaf, blank(shape, example.dtype, data.device))
                elif name in state.slots:
                    state.slots[name][position] = 0
        return state.tree(structure, 0)

    @torch.no_grad()
    def update(self, grads: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        leaves, structure = flatten(params)
        plan = self._plan(leaves, structure)
        if not isinstance(state, dict) or "counts" not in state or state["slots"].keys() != {*plan.slot_names}:
            raise Error("The arguments are (grads, state, params), with a state from this optimizer's `init`.")
        aligned = partial(_aligned, structure, plan.paths)
        flat = _State(
            aligned(state["counts"], "state"),
            {name: aligned(tree, f"slot {name!r}") for name, tree in state["slots"].items()},
            aligned((state if "masters" in state else self.init(params))["masters"], "master weights"),
        )
        gradients, groups, idle = aligned(grads, "gradients"), defaultdict(list), []
        for position, leaf in enumerate(leaves):
            if position in plan.settings and gradients[position] is not None:
                groups[plan.settings[position], flat.counts[position]].append(position)
            elif self.donate and has_data(leaf):
                idle.append(address_of(local_of(leaf)))  # A frozen reference may be on a trained leaf's memory.
        update = _Update(self, plan, leaves, gradients, flat, set(idle) if self.donate else None)
        work = [update.batch(*key, places) for key, places in groups.items()]  # which checks all before any is updated
        if self.clip is not None:
            norm = self.norm(grads) if self.norm else _norm([x for x in gradients if isinstance(x, Tensor)])
            scale = (self.clip / (torch.as_tensor(norm) + 1e-6)).clamp(max=1)
            for _, batch in work:
                internals.multiply_each(batch.grads, scale.to(batch.grads[0].device))
        for places, (weights, batch) in zip(groups.values(), work, strict=True):
            self.algorithm.step(batch, state["step"])
            update.store(places, weights, batch)
        return structure.unflatten(leaves), flat.tree(structure, state["step"] + 1)

    def _plan(self, leaves: list[Any], structure: Structure) -> Plan:
        forms = [
            (type(leaf), x.shape, x.dtype, x.device, is_buffer(x)) if isinstance(x, Tensor) else type(x)
            for leaf, x in zip(leaves, map(data_of, leaves), strict=True)
        ]
        if self.latest[:2] != [structure, forms]:
            if self.clip and not self.norm and any(is_spread(x) or isinstance(x, Elsewhere) for x in leaves):
                raise Error("This process holds only a part of the model, so `clip` needs `norm=pipe.global_norm`.")
            self.latest[:] = structure, forms, self.survey(leaves, structure.paths())
        plan: Plan = self.latest[2]
        return plan


class _State(NamedTuple):
    """The optimizer's state, as lists in the order of the parameters' leaves."""

    counts: list[Any]
    slots: dict[str, list[Any]]
    masters: list[Any]

    def tree(self, structure: Structure, step: int) -> Tree:
        counts, masters = structure.unflatten(self.counts), structure.unflatten(self.masters)
        slots = {name: structure.unflatten(values) for name, values in self.slots.items()}
        return {"step": step, "counts": counts, "slots": slots, "masters": masters}


class _Update(NamedTuple):
    """One call of `update`. Takes batches out of its lists, and puts the results back."""

    adapter: Adapter
    plan: Plan
    leaves: list[Any]
    gradients: list[Any]
    state: _State
    taken: set[int] | None  # with donation: the addresses that must not be written again

    def batch(self, setting: Setting, updates: int, places: list[int]) -> tuple[list[Tensor], Batch]:
        """The leaves' values, and the batch that updates them. Its `params` are those values, or their masters."""
        if not isinstance(updates, int):
            raise Error(f"The state has nothing for {self.plan.paths[places[0]]!r}. Make it from these parameters.")
        params = weights = self.take(self.leaves, places, "value")
        shapes, name, example = [x.shape for x in weights], self.adapter.algorithm.name, setting.example
        if setting.mastered:
            for position in places:
                if self.state.masters[position] is None:  # as when the leaf was wider at `init`
                    self.state.masters[position] = _blank_master(self.leaves[position])
            params = self.take(self.state.masters, places, "master weight", shapes, torch.float32)
            _follow(params, weights)
        only_read = self.adapter.clip is None and name in DIRECT and not setting.options.get("nesterov")
        grads = self.take(self.gradients, places, "gradient", shapes, params[0].dtype, write=not only_read)
        slot_shapes = shapes if name in ELEMENTWISE else None
        slots = {
            slot: self.take(values, places, f"slot {slot!r}", slot_shapes, example[slot].dtype)
            if updates and is_array(example[slot])
            else [values[position] for position in places]
            for slot, values in self.state.slots.items()
            if slot in example
        }
        return weights, Batch(setting, updates, params, grads, slots)

    def store(self, places: list[int], weights: list[Tensor], batch: Batch) -> None:
        columns = [(self.state.slots[name], values) for name, values in batch.slots.items()]
        if batch.setting.mastered:
            internals.copy_each(weights, batch.params)
            columns.append((self.state.masters, batch.params))
        for column, values in columns:
            for position, x in zip(places, values, strict=True):
                if x is not column[position]:
                    column[position] = with_local(self.leaves[position], x) if isinstance(x, Tensor) else x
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
