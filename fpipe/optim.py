"""Optimizers as pairs of pure functions. The arithmetic is `torch.optim`'s."""

import fnmatch
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpipe.errors import Error, nearest
from fpipe.stages import dtensors
from fpipe.stages.trees import Elsewhere, Shard, Structure, Tree, flatten
from fpipe.storage.blocks import blank, has_data, held, holding, replacing, shape_of

__all__ = ["Optimizer", "adam", "adamw", "from_torch", "sgd", "warmup_cosine", "warmup_linear"]

Options = Mapping[str, Any]
PerPath = Mapping[str, Options] | Callable[[str, tuple[int, ...]], Options | None]
Rate = float | Callable[[int], float]

_ELEMENTWISE = {"ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"}
_DIRECT = {"Adam", "AdamW", "SGD"}
_FUSED = {"Adam": ("cpu", "cuda"), "AdamW": ("cpu", "cuda"), "SGD": ("cpu", "cuda"), "Adagrad": ("cpu",)}


class Optimizer(NamedTuple):
    """`state = init(params)`, then `params, state = update(grads, state, params)`."""

    init: Callable[[Tree], Tree]
    update: Callable[[Tree, Tree, Tree], tuple[Tree, Tree]]


def from_torch(
    algorithm: type[torch.optim.Optimizer],
    lr: Rate,
    *,
    per_path: PerPath | None = None,
    clip: float | None = None,
    norm: Callable[[Tree], Tensor] | None = None,
    donate: bool = False,
    elementwise: bool = False,
    **options: Any,
) -> Optimizer:
    """A `torch.optim` class with its `options`, as pure functions over trees.

    `lr` may be a function of the step. `per_path` maps glob patterns, or `(path, shape)`, to other options, among them
    `frozen`. `clip` limits the gradients' norm, as `norm` (`pipe.global_norm`) measures it.
    `donate` lets `update` overwrite its arguments. `elementwise` vouches that another library's class may be sharded.
    """
    if not (isinstance(algorithm, type) and issubclass(algorithm, torch.optim.Optimizer)):
        raise Error(f"Expected an optimizer class, such as torch.optim.AdamW, not {algorithm!r}.")
    if clip is not None and not clip > 0:
        raise Error(f"`clip` must be positive or None, not {clip}.")
    runner = _Algorithm(algorithm, elementwise)
    adapter = _Adapter(runner, {"lr": lr, **options}, per_path or {}, clip, norm, donate)
    return Optimizer(adapter.init, adapter.update)


def adam(lr: Rate, **options: Any) -> Optimizer:
    """`torch.optim.Adam`. See `from_torch` for the options. The parameters go to `init`."""
    return from_torch(torch.optim.Adam, lr, **options)


def adamw(lr: Rate, **options: Any) -> Optimizer:
    """`torch.optim.AdamW`. See `from_torch` for the options. The parameters go to `init`."""
    return from_torch(torch.optim.AdamW, lr, **options)


def sgd(lr: Rate, **options: Any) -> Optimizer:
    """`torch.optim.SGD`. See `from_torch` for the options. The parameters go to `init`."""
    return from_torch(torch.optim.SGD, lr, **options)


def warmup_linear(peak: float, warmup: int, steps: int, end: float = 0.0) -> Callable[[int], float]:
    """A rate that rises from 0 to `peak` at step `warmup`, falls in a line to `end` at `steps`, and stays there."""
    return _warmup(peak, warmup, steps, end, lambda done: 1 - done)


def warmup_cosine(peak: float, warmup: int, steps: int, end: float = 0.0) -> Callable[[int], float]:
    """As `warmup_linear`, but falling along half a cosine."""
    return _warmup(peak, warmup, steps, end, lambda done: (1 + math.cos(math.pi * done)) / 2)


def _warmup(peak: float, warmup: int, steps: int, end: float, left: Callable[[float], float]) -> Callable[[int], float]:
    if not 0 <= warmup < steps:
        raise Error(f"`warmup` must be at least 0 and less than `steps`, which includes it; got {warmup} and {steps}.")

    def rate(step: int) -> float:
        if step < warmup:
            return peak * step / warmup
        return end + (peak - end) * left(min((step - warmup) / (steps - warmup), 1))

    return rate


class _Algorithm:
    """Runs a torch optimizer for one step on plain tensors. Every private use of `torch.optim` is here."""

    def __init__(self, cls: Any, elementwise: bool) -> None:
        self.label = cls.__name__
        self.name = self.label if cls in vars(torch.optim).values() else None  # only torch's own classes are known
        self.elementwise = elementwise or self.name in _ELEMENTWISE
        self.cls, self.run = cls, cls.step
        if self.name:  # the wrappers of these two methods import the compiler, which takes seconds
            self.cls = type(self.name, (cls,), {"add_param_group": inspect.unwrap(cls.add_param_group)})
            self.run = inspect.unwrap(cls.step)

    def build(self, params: list[Tensor], options: Options, step: int) -> Any:
        options = {**options, "lr": options["lr"](step) if callable(options["lr"]) else options["lr"]}
        fits = params[0].is_floating_point() and params[0].device.type in _FUSED.get(self.name or "", ())
        faulty = self.name == "SGD" and params[0].element_size() == 2  # torch 2.13's CPU kernel skips most elements
        if fits and not faulty and not options.get("foreach"):
            options.setdefault("fused", True)
        return self.cls(params, **options)

    def probe(self, options: Options, ndim: int, dtype: torch.dtype) -> dict[str, Any]:
        """The state after one step on a leaf of shape (2, 3, ...). torch makes state only during a step."""

        def numbers() -> dict[str, Any]:
            return {k: v for k, v in (vars(optimizer) | optimizer.param_groups[0]).items() if type(v) in (int, float)}

        leaf = torch.ones(tuple(range(2, 2 + max(ndim, 1))), dtype=dtype, device="cpu")
        leaf.grad = torch.ones_like(leaf)
        try:
            optimizer = self.build([leaf], {**options, "capturable": False} if "capturable" in options else options, 0)
            before = numbers()
            with torch.no_grad():
                self.run(optimizer)
        except Exception as error:
            raise Error(f"{self.label} refuses these options or this kind of leaf: {error}") from error
        state: dict[str, Any] = optimizer.state[leaf]
        plain = all(isinstance(value, Tensor | int | float | None) for value in state.values())
        if not plain or len(optimizer.state) > 1 or numbers() != before:
            raise Error(f"{self.label} keeps state other than tensors and numbers for each leaf, which would be lost.")
        return state

    def step(self, batch: "_Batch", step: int) -> None:
        """Update the batch's parameters and slots, in place or by replacing entries of `batch.slots`."""
        params = batch.params if not (self.name and batch.updates) else batch.params[:1]
        optimizer = self.build([x.detach() for x in params], batch.options, step)
        group, device = optimizer.param_groups[0], params[0].device
        if batch.updates and self.name in _DIRECT and group["fused"]:
            return _call_kernel(batch, group)
        if self.name and batch.updates:
            group["params"] = [x.detach() for x in batch.params]
        scalars_on = device if group.get("fused") or group.get("capturable") else "cpu"
        for at, leaf in enumerate(group["params"]):
            leaf.grad = batch.grads[at]
            for name, example in batch.example.items() if batch.updates else ():
                value = batch.slots[name][at] if name in batch.slots else batch.updates
                if isinstance(example, Tensor) and not example.ndim:
                    value = torch.full((), value, dtype=example.dtype, device=scalars_on)
                optimizer.state[leaf][name] = value
        self.run(optimizer)
        states = [optimizer.state[leaf] for leaf in group["params"]]
        if any(state.keys() != batch.example.keys() for state in states):
            raise Error(f"The entries of {self.label}'s state change from step to step, so it cannot be a fixed tree.")
        for name in batch.slots:
            batch.slots[name] = [s[name] if _is_array(batch.example[name]) else _number(s[name]) for s in states]


def _call_kernel(batch: "_Batch", group: Options) -> None:
    """torch's fused kernel, called directly: on small leaves, the optimizer object costs more than the arithmetic."""
    options = {"lr": float(group["lr"]), "weight_decay": group["weight_decay"], "maximize": group["maximize"]}
    if "momentum" in group:
        options |= {name: group[name] for name in ("momentum", "dampening", "nesterov")}
        buffers = batch.slots.get("momentum_buffer", [])
        return torch._fused_sgd_(batch.params, batch.grads, buffers, is_first_step=False, **options)
    options |= {"beta1": float(group["betas"][0]), "beta2": float(group["betas"][1])}
    first, second, most = (batch.slots.get(name, []) for name in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"))
    steps = [batch.params[0].new_full((), batch.updates + 1, dtype=torch.float32)] * len(first)
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    kernel(batch.params, batch.grads, first, second, most, steps, eps=group["eps"], amsgrad=group["amsgrad"], **options)


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value


class _Batch(NamedTuple):
    """Leaves with the same options, kind and number of updates behind them, as tensors that may be overwritten."""

    options: Options
    example: dict[str, Any]
    updates: int
    params: list[Tensor]
    grads: list[Tensor]
    slots: dict[str, list[Any]]


class _Workspace(NamedTuple):
    """Hands out tensors for kernels. `donated` has the addresses of the arguments that will be overwritten."""

    leaves: list[Any]
    paths: list[str]
    donated: set[int] | None

    def take(self, values: list[Any], places: list[int], what: str, like: Any = None, write: bool = True) -> list[Any]:
        """Contiguous tensors, with the shapes and dtype of `like`: fused kernels check neither sizes nor strides."""
        found = [values[at] for at in places]
        if set(map(type, found)) != {Tensor}:
            found = [self._plain(x, at, what) for at, x in zip(places, found, strict=True)]
        if like and [x.shape for x in found] != like[0]:
            at, x, shape = next(odd for odd in zip(places, found, like[0], strict=True) if odd[1].shape != odd[2])
            raise Error(f"The {what} of {self.paths[at]!r} must have shape {(*shape,)}, not {(*x.shape,)}.")
        dtype = like[1] if like else found[0].dtype
        found = [x if x.dtype is dtype and x.is_contiguous() else x.to_dense().to(dtype).contiguous() for x in found]
        if not write:
            return found
        if self.donated is None:
            return [x.clone() for x in found]
        for index, address in enumerate(map(Tensor.data_ptr, found)):
            if address in self.donated:
                found[index] = found[index].clone()
            self.donated.add(address)
        return found

    def _plain(self, x: Any, at: int, what: str) -> Tensor:
        if not has_data(x):
            raise Error(f"The {what} of {self.paths[at]!r} must be a tensor, not {x!r}.")
        return held(dtensors.placed_like(x, self.leaves[at]) if dtensors.is_dtensor(x) else x)


class _Plan(NamedTuple):
    """What follows from a tree's form. For each leaf to update, `kinds` has an index into `settings`."""

    paths: list[str]
    kinds: dict[int, int]
    settings: list[tuple[Options, dict[str, Any]]]
    slot_names: list[str]


@dataclass(frozen=True)
class _Adapter:
    algorithm: _Algorithm
    options: Options
    per_path: PerPath
    clip: float | None
    norm: Callable[[Tree], Tensor] | None
    donate: bool
    latest: list[Any] = field(default_factory=list)  # the last tree's form and plan

    def init(self, params: Tree) -> Tree:
        """Slots begin blank. A leaf's first update fills them, so a frozen leaf never costs memory."""
        leaves, structure = flatten(params)
        plan = self._plan(leaves, structure)
        unused = [leaf if isinstance(leaf, Elsewhere) else None for leaf in leaves]
        counts: list[Any] = list(unused)
        slots: dict[str, list[Any]] = {name: list(unused) for name in plan.slot_names}
        for at, kind in plan.kinds.items():
            counts[at], data = 0, held(leaves[at]).detach()
            for name, example in plan.settings[kind][1].items():
                if _is_array(example):
                    sizes = dict(enumerate(data.shape, 2))  # the probe's sizes tell its dimensions apart
                    shape = [sizes.get(size, size) for size in example.shape] if data.ndim else []
                    zeros = blank(data.new_empty((), dtype=example.dtype).expand(shape))
                    slots[name][at] = holding(leaves[at], zeros)
                elif name in slots:
                    slots[name][at] = 0
        return _state(structure, 0, counts, slots)

    @torch.no_grad()
    def update(self, grads: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        leaves, structure = flatten(params)
        plan = self._plan(leaves, structure)
        if not isinstance(state, dict) or "counts" not in state or state["slots"].keys() != {*plan.slot_names}:
            raise Error("The arguments are (grads, state, params), with a state from this optimizer's `init`.")
        slots = {name: _aligned(tree, structure, plan, f"slot {name!r}") for name, tree in state["slots"].items()}
        counts = _aligned(state["counts"], structure, plan, "state")
        gradients = _aligned(grads, structure, plan, "gradients")
        groups = defaultdict(list)
        for at, kind in plan.kinds.items():
            if gradients[at] is not None:
                groups[kind, counts[at]].append(at)
        workspace = _Workspace(leaves, plan.paths, set() if self.donate else None)
        batches = [  # everything is checked before anything is overwritten
            self._batch(workspace, places, *plan.settings[kind], updates, gradients, slots)
            for (kind, updates), places in groups.items()
        ]
        if self.clip is not None:
            norm = self.norm(grads) if self.norm else _norm([x for x in gradients if isinstance(x, Tensor)])
            scale = (self.clip / (torch.as_tensor(norm) + 1e-6)).clamp(max=1)
            for batch in batches:
                torch._foreach_mul_(batch.grads, scale.to(batch.grads[0].device))
        for places, batch in zip(groups.values(), batches, strict=True):
            self.algorithm.step(batch, state["step"])
            for name, values in batch.slots.items():
                for at, x in zip(places, values, strict=True):
                    if x is not slots[name][at]:
                        slots[name][at] = holding(leaves[at], x) if isinstance(x, Tensor) else x
            for at, x in zip(places, batch.params, strict=True):
                counts[at] += 1
                if x is not leaves[at] and x is not (old := held(leaves[at])):
                    leaves[at] = replacing(leaves[at], x if old.is_contiguous() else torch.empty_like(old).copy_(x))
        return structure.unflatten(leaves), _state(structure, state["step"] + 1, counts, slots)

    def _batch(
        self,
        workspace: _Workspace,
        places: list[int],
        options: Options,
        example: dict[str, Any],
        updates: int,
        gradients: list[Any],
        slots: dict[str, list[Any]],
    ) -> _Batch:
        if not isinstance(updates, int):
            raise Error(f"The state has nothing for {workspace.paths[places[0]]!r}. Make it from these parameters.")
        params = workspace.take(workspace.leaves, places, "value")
        like = [x.shape for x in params], params[0].dtype
        only_read = self.clip is None and self.algorithm.name in _DIRECT and not options.get("nesterov")
        grads = workspace.take(gradients, places, "gradient", like, write=not only_read)
        columns = {
            name: workspace.take(
                slots[name], places, f"slot {name!r}", like if self.algorithm.name in _ELEMENTWISE else None
            )
            if updates and _is_array(example[name])
            else [slots[name][at] for at in places]
            for name in example.keys() & slots.keys()
        }
        return _Batch(options, example, updates, params, grads, columns)

    def _plan(self, leaves: list[Any], structure: Structure) -> _Plan:
        forms = [
            (type(leaf), x.shape, x.dtype, x.device) if isinstance(x, Tensor) else type(x)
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
        names = [name for name, value in common.items() if name != "step" or _is_array(value) or value != 1]
        plan, known = _Plan(paths, {}, [], names), {}
        for at, (path, leaf) in enumerate(zip(paths, leaves, strict=True)):
            if not has_data(leaf) or not ((data := held(leaf)).is_floating_point() or data.is_complex()):
                continue
            if (special := dict(self._special(path, shape_of(leaf)) or {})).pop("frozen", False):
                continue
            if not self.algorithm.elementwise and (isinstance(leaf, Shard) or dtensors.is_dtensor(leaf)):
                raise Error(f"{self.algorithm.label} needs whole leaves, and this process has a part of {path!r}.")
            if (kind := (repr(special), data.ndim, data.dtype, data.device)) not in known:
                options = {**self.options, **special}
                try:
                    example = self.algorithm.probe(options, data.ndim, data.dtype)
                except Error as error:
                    raise Error(f"For {path!r}: {error}") from error
                if added := example.keys() - common.keys():
                    raise Error(f"The options for {path!r} add the slots {added}. `per_path` can only turn slots off.")
                known[kind] = len(plan.settings)
                plan.settings.append((options, example))
            plan.kinds[at] = known[kind]
        return plan

    def _special(self, path: str, shape: tuple[int, ...]) -> Options | None:
        if callable(self.per_path):
            return self.per_path(path, shape)
        return next((x for pattern, x in self.per_path.items() if fnmatch.fnmatchcase(path, pattern)), None)


def _state(structure: Structure, step: int, counts: list[Any], slots: dict[str, list[Any]]) -> Tree:
    trees = {name: structure.unflatten(values) for name, values in slots.items()}
    return {"step": step, "counts": structure.unflatten(counts), "slots": trees}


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
    return torch.nn.utils.get_total_norm([x.to_dense() if x.is_sparse else x for x in tensors])
