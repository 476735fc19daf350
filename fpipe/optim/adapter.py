"""Takes trees of parameters, gradients and state to an algorithm's batches, and back."""

import fnmatch
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fpipe.core import dtensors, internals
from fpipe.core.leaves import (
    SIXTEEN_BITS,
    Elsewhere,
    Shard,
    address_of,
    blank,
    data_of,
    differentiable,
    has_data,
    local_of,
    replacing,
    shape_of,
    with_local,
)
from fpipe.core.origin import is_buffer
from fpipe.core.trees import Structure, Tree, flatten
from fpipe.errors import Error, nearest
from fpipe.optim.algorithm import DIRECT, ELEMENTWISE, Algorithm, Batch, Options, is_array

PerPath = Mapping[str, Options] | Callable[[str, tuple[int, ...]], Options | None]


class _Workspace(NamedTuple):
    """Hands out tensors for kernels. With donation, `taken` has the addresses that must not be written again."""

    leaves: list[Any]
    paths: list[str]
    taken: set[int] | None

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
            raise Error(f"The {what} of {self.paths[position]!r} must have shape {(*shape,)}, not {(*x.shape,)}.")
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
            raise Error(f"The {what} of {self.paths[position]!r} must be a tensor, not {x!r}.")
        return local_of(dtensors.placed_like(x, self.leaves[position]) if dtensors.is_dtensor(x) else x)


class _Setting(NamedTuple):
    """How one kind of leaf is updated."""

    options: Options
    example: dict[str, Any]  # torch's state for such a leaf
    mastered: bool  # whether the algorithm runs on a float32 copy


class _Plan(NamedTuple):
    """What follows from a tree's form. For each leaf to update, `kinds` has an index into `settings`."""

    paths: list[str]
    kinds: dict[int, int]
    settings: list[_Setting]
    slot_names: list[str]


@dataclass(frozen=True)
class Adapter:
    algorithm: Algorithm
    options: Options
    per_path: PerPath
    clip: float | None
    norm: Callable[[Tree], Tensor] | None
    donate: bool
    masters: bool
    latest: list[Any] = field(default_factory=list)  # the last tree's form and plan

    def init(self, params: Tree) -> Tree:
        """Slots and masters begin blank. A leaf's first update fills them, so a frozen leaf never costs memory."""
        leaves, structure = flatten(params)
        plan = self._plan(leaves, structure)
        unused = [leaf if isinstance(leaf, Elsewhere) else None for leaf in leaves]
        counts: list[Any] = list(unused)
        masters: list[Any] = list(unused)
        slots: dict[str, list[Any]] = {name: list(unused) for name in plan.slot_names}
        for position, kind in plan.kinds.items():
            counts[position], data = 0, local_of(leaves[position]).detach()
            if plan.settings[kind].mastered:
                masters[position] = _blank_master(leaves[position])
            for name, example in plan.settings[kind].example.items():
                if is_array(example):
                    sizes = dict(enumerate(data.shape, 2))  # the probe's sizes tell its dimensions apart
                    shape = [sizes.get(size, size) for size in example.shape] if data.ndim else []
                    zeros = blank(shape, example.dtype, data.device)
                    slots[name][position] = with_local(leaves[position], zeros)
                elif name in slots:
                    slots[name][position] = 0
        return _state(structure, 0, counts, slots, structure.unflatten(masters))

    @torch.no_grad()
    def update(self, grads: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        leaves, structure = flatten(params)
        plan = self._plan(leaves, structure)
        if not isinstance(state, dict) or "counts" not in state or state["slots"].keys() != {*plan.slot_names}:
            raise Error("The arguments are (grads, state, params), with a state from this optimizer's `init`.")
        slots = {name: _aligned(tree, structure, plan, f"slot {name!r}") for name, tree in state["slots"].items()}
        counts = _aligned(state["counts"], structure, plan, "state")
        gradients = _aligned(grads, structure, plan, "gradients")
        master_tree = state["masters"] if "masters" in state else self.init(params)["masters"]
        mastered = any(setting.mastered for setting in plan.settings)
        masters = _aligned(master_tree, structure, plan, "master weights") if mastered else []
        groups = defaultdict(list)
        for position, kind in plan.kinds.items():
            if gradients[position] is not None:
                groups[kind, counts[position]].append(position)
        idle = (x for position, x in enumerate(leaves) if position not in plan.kinds or gradients[position] is None)
        taken = {address_of(local_of(x)) for x in idle if has_data(x)} if self.donate else None  # a frozen reference
        workspace = _Workspace(leaves, plan.paths, taken)
        work = [  # everything is checked before anything is overwritten
            self._batch(workspace, places, plan.settings[kind], updates, gradients, slots, masters)
            for (kind, updates), places in groups.items()
        ]
        if self.clip is not None:
            norm = self.norm(grads) if self.norm else _norm([x for x in gradients if isinstance(x, Tensor)])
            scale = (self.clip / (torch.as_tensor(norm) + 1e-6)).clamp(max=1)
            for _, batch in work:
                internals.multiply_each(batch.grads, scale.to(batch.grads[0].device))
        for places, (weights, batch) in zip(groups.values(), work, strict=True):
            self.algorithm.step(batch, state["step"])
            if weights is not batch.params:
                internals.copy_each(weights, batch.params)
                for position, x in zip(places, batch.params, strict=True):
                    masters[position] = with_local(leaves[position], x)
            for name, values in batch.slots.items():
                for position, x in zip(places, values, strict=True):
                    if x is not slots[name][position]:
                        slots[name][position] = with_local(leaves[position], x) if isinstance(x, Tensor) else x
            for position, x in zip(places, weights, strict=True):
                counts[position] += 1
                if x is not leaves[position] and x is not (old := local_of(leaves[position])):
                    leaves[position] = replacing(
                        leaves[position], x if old.is_contiguous() else torch.empty_like(old).copy_(x)
                    )
        master_tree = structure.unflatten(masters) if mastered else master_tree
        return structure.unflatten(leaves), _state(structure, state["step"] + 1, counts, slots, master_tree)

    def _batch(
        self,
        workspace: _Workspace,
        places: list[int],
        setting: _Setting,
        updates: int,
        gradients: list[Any],
        slots: dict[str, list[Any]],
        masters: list[Any],
    ) -> tuple[list[Tensor], Batch]:
        """The leaves' values, and the batch that updates them. Its `params` are those values, or their masters."""
        options, example, mastered = setting
        if not isinstance(updates, int):
            raise Error(f"The state has nothing for {workspace.paths[places[0]]!r}. Make it from these parameters.")
        params = weights = workspace.take(workspace.leaves, places, "value")
        shapes = [x.shape for x in weights]
        if mastered:
            for position in places:
                if masters[position] is None:  # the state was made without masters, or when the leaf was wider
                    masters[position] = _blank_master(workspace.leaves[position])
            params = workspace.take(masters, places, "master weight", shapes, torch.float32)
            _follow(params, weights)
        only_read = self.clip is None and self.algorithm.name in DIRECT and not options.get("nesterov")
        grads = workspace.take(gradients, places, "gradient", shapes, params[0].dtype, write=not only_read)
        slot_shapes = shapes if self.algorithm.name in ELEMENTWISE else None
        columns = {
            name: workspace.take(slots[name], places, f"slot {name!r}", slot_shapes, example[name].dtype)
            if updates and is_array(example[name])
            else [slots[name][position] for position in places]
            for name in slots
            if name in example
        }
        return weights, Batch(options, example, updates, params, grads, columns)

    def _plan(self, leaves: list[Any], structure: Structure) -> _Plan:
        forms = [
            (type(leaf), x.shape, x.dtype, x.device, is_buffer(x)) if isinstance(x, Tensor) else type(x)
            for leaf in leaves
            for x in [leaf.data if type(leaf) is Shard else leaf]
        ]
        if self.latest[:2] != [structure, forms]:
            self.latest[:] = structure, forms, self._survey(leaves, structure.paths())
        plan: _Plan = self.latest[2]
        return plan

    def _survey(self, leaves: list[Any], paths: list[str]) -> _Plan:
        spread = [p for p, x in zip(paths, leaves, strict=True) if isinstance(x, Shard) or dtensors.is_dtensor(x)]
        if self.clip and not self.norm and (spread or any(isinstance(leaf, Elsewhere) for leaf in leaves)):
            raise Error("This process holds only a part of the model, so `clip` needs `norm=pipe.global_norm`.")
        for pattern in () if callable(self.per_path) else self.per_path:
            if not any(fnmatch.fnmatchcase(path, pattern) for path in paths):
                raise Error(f"The pattern {pattern!r} of `per_path` matches no leaf.{nearest(pattern, paths)}")
        # Slots are named from the common options alone, so that every rank has the same ones.
        common = self.algorithm.probe(self.options, 2, torch.float32)
        with suppress(Error):
            common |= self.algorithm.probe(self.options, 1, torch.float32)
        names = [name for name, value in common.items() if name != "step" or is_array(value) or value != 1]
        plan, known = _Plan(paths, {}, [], names), {}
        for position, (path, leaf) in enumerate(zip(paths, leaves, strict=True)):
            if not has_data(leaf) or is_buffer(data_of(leaf)) or not differentiable(data := local_of(leaf)):
                continue
            if (special := dict(self._special(path, shape_of(leaf)) or {})).pop("frozen", False):
                continue
            if not self.algorithm.elementwise and (isinstance(leaf, Shard) or dtensors.is_dtensor(leaf)):
                raise Error(f"{self.algorithm.label} needs whole leaves, and this process has a part of {path!r}.")
            if (kind := (repr(special), data.ndim, data.dtype, data.device)) not in known:
                options = {**self.options, **special}
                mastered = self.masters and data.dtype in SIXTEEN_BITS
                try:
                    example = self.algorithm.probe(options, data.ndim, torch.float32 if mastered else data.dtype)
                except Error as error:
                    raise Error(f"For {path!r}: {error}") from error
                if added := example.keys() - common.keys():
                    raise Error(f"The options for {path!r} add the slots {added}. `per_path` can only turn slots off.")
                known[kind] = len(plan.settings)
                plan.settings.append(_Setting(options, example, mastered))
            plan.kinds[position] = known[kind]
        return plan

    def _special(self, path: str, shape: tuple[int, ...]) -> Options | None:
        if callable(self.per_path):
            return self.per_path(path, shape)
        return next((x for pattern, x in self.per_path.items() if fnmatch.fnmatchcase(path, pattern)), None)


def _state(structure: Structure, step: int, counts: list[Any], slots: dict[str, list[Any]], masters: Tree) -> Tree:
    trees = {name: structure.unflatten(values) for name, values in slots.items()}
    return {"step": step, "counts": structure.unflatten(counts), "slots": trees, "masters": masters}


def _blank_master(leaf: Any) -> Any:
    """Zeros, which `_follow` replaces with the leaf's values."""
    data = local_of(leaf).detach()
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


def _aligned(tree: Tree, structure: Structure, plan: _Plan, what: str) -> list[Any]:
    """The leaves of `tree`, in the order of the parameters'."""
    if not structure.records:
        with suppress(ValueError):
            return structure.spec.flatten_up_to(tree)
    leaves, found = flatten(tree)
    if found == structure:
        return leaves
    by_path = dict(zip(found.paths(), leaves, strict=True))
    if odd := by_path.keys() ^ set(plan.paths):
        raise Error(f"The parameters and the {what} must have the same leaves, and only one has {min(odd)!r}.")
    return [by_path[path] for path in plan.paths]


def _norm(tensors: list[Tensor]) -> Tensor:
    """A 16-bit tensor is measured in float32, where its norm can neither overflow nor lose digits."""
    dense = [x.to_dense() if x.is_sparse else x for x in tensors]
    parts = [torch.linalg.vector_norm(x, dtype=torch.float32) if x.dtype in SIXTEEN_BITS else x for x in dense]
    return torch.nn.utils.get_total_norm(parts)
