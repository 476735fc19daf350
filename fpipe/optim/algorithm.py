"""Runs `torch.optim`'s arithmetic on lists of plain tensors."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpipe.core import internals
from fpipe.core.trees import flatten
from fpipe.errors import Error
from fpipe.optim.rates import rate_at

Options = Mapping[str, Any]

ELEMENTWISE = {"ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"}
DIRECT = {"Adam", "AdamW", "SGD"}
_FUSED = {"Adam": ("cpu", "cuda"), "AdamW": ("cpu", "cuda"), "SGD": ("cpu", "cuda"), "Adagrad": ("cpu",)}


@dataclass(frozen=True, eq=False)
class Setting:
    """How one kind of leaf is updated."""

    algorithm: "Algorithm"
    options: Options
    example: dict[str, Any]  # torch's state for such a leaf
    mastered: bool  # whether the algorithm runs on a float32 copy
    gathered: bool  # whether the leaf is a shard, and the algorithm needs it whole


class LeafGroup(NamedTuple):
    """Leaves with the same setting and number of updates behind them, as tensors that may be overwritten."""

    setting: Setting
    updates: int
    lr: float
    params: list[Tensor]
    grads: list[Tensor]
    slots: dict[str, list[Any]]


class Algorithm:
    """Runs a torch optimizer for one step on plain tensors."""

    def __init__(self, cls: Any, elementwise: bool) -> None:
        self.label = cls.__name__
        self.name = self.label if cls in vars(torch.optim).values() else None  # only torch's own classes are known
        self.elementwise = elementwise or self.name in ELEMENTWISE
        self.cls, self.run = cls, cls.step
        if self.name:  # the wrappers of these two methods import the compiler, which takes seconds
            self.cls = type(self.name, (cls,), {"add_param_group": inspect.unwrap(cls.add_param_group)})
            self.run = inspect.unwrap(cls.step)

    def build(self, params: list[Tensor], options: Options, lr: float) -> Any:
        options = {**options, "lr": lr}
        fits = params[0].is_floating_point() and params[0].device.type in _FUSED.get(self.name or "", ())
        faulty = self.name == "SGD" and params[0].element_size() == 2  # torch 2.13's CPU kernel skips most elements
        if fits and not faulty and not options.get("foreach"):
            options.setdefault("fused", True)
        return self.cls(params, **options)

    def probe(self, options: Options, ndim: int, dtype: torch.dtype) -> dict[str, Any]:
        """The state after one step on a leaf of shape (2, 3, ...). torch makes state only during a step."""
        shape = tuple(range(2, 2 + max(ndim, 1)))
        _, state = self._try(options, shape, dtype, [1])
        if not self.name:
            first, second = (flatten(self._try(options, shape, dtype, [1, other]))[0] for other in (1, 100))
            if not all(map(_is_close, first, second)):
                raise Error(
                    f"{self.label} updates a leaf by the gradients of others, so its result would depend on the cut. "
                    "If it clips by a global norm, turn that off, and pass `clip` and `norm=pipe.global_norm`."
                )
        return state

    def _try(
        self, options: Options, shape: tuple[int, ...], dtype: torch.dtype, grads: list[int]
    ) -> tuple[Tensor, dict[str, Any]]:
        """The first leaf and its state, after one step from ones. `grads` has a number for each leaf."""

        def numbers() -> dict[str, Any]:
            return {k: v for k, v in (vars(optimizer) | optimizer.param_groups[0]).items() if type(v) in (int, float)}

        ones = torch.ones(shape, dtype=dtype, device="cpu")
        leaves = [_with_grad(ones.clone(), ones * grad) for grad in grads]
        options = {**options, "capturable": False} if "capturable" in options else options  # which needs a GPU
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad():
                optimizer = self.build(leaves, options, rate_at(options["lr"], 0))
                before = numbers()
                self.run(optimizer)
        except Exception as error:
            raise Error(f"{self.label} refuses these options or this kind of leaf: {error}") from error
        state: dict[str, Any] = optimizer.state[leaves[0]]
        plain = all(isinstance(value, Tensor | int | float | None) for value in state.values())
        if not plain or len(optimizer.state) > len(leaves) or numbers() != before:
            raise Error(f"{self.label} keeps state other than tensors and numbers for each leaf, which would be lost.")
        return leaves[0], state

    def step(self, batch: LeafGroup) -> None:
        """Update the batch's parameters and slots, in place or by replacing entries of `batch.slots`."""
        examples = batch.setting.example
        resumes = self.name and batch.updates  # then the constructor, slow for many leaves, has no state to make
        leaves = list(map(_with_grad, batch.params[:1] if resumes else batch.params, batch.grads))
        optimizer = self.build(leaves, batch.setting.options, batch.lr)
        group = optimizer.param_groups[0]
        if resumes and self.name in DIRECT and group["fused"]:
            return _call_kernel(batch, group)
        if resumes:
            group["params"] = leaves = list(map(_with_grad, batch.params, batch.grads))
        scalars_on = leaves[0].device if group.get("fused") or group.get("capturable") else "cpu"
        for index, leaf in enumerate(leaves):
            for name, example in examples.items() if batch.updates else ():
                value = batch.slots[name][index] if name in batch.slots else batch.updates
                if isinstance(example, Tensor) and not example.ndim:
                    value = torch.full((), value, dtype=example.dtype, device=scalars_on)
                optimizer.state[leaf][name] = value
        self.run(optimizer)
        for x, leaf in zip(batch.params, leaves, strict=True) if not self.name else ():
            x.copy_(leaf)  # which does nothing, unless the class has assigned to `.data`
        states = [optimizer.state[leaf] for leaf in leaves]
        if any(state.keys() != examples.keys() for state in states):
            raise Error(f"The entries of {self.label}'s state change from step to step, so it cannot be a fixed tree.")
        for name in batch.slots:
            batch.slots[name] = [s[name] if is_array(examples[name]) else _number(s[name]) for s in states]


def _call_kernel(batch: LeafGroup, group: Options) -> None:
    """torch's fused kernel, called directly: on small leaves, the optimizer object costs more than the arithmetic."""
    options = {"lr": float(group["lr"]), "weight_decay": group["weight_decay"], "maximize": group["maximize"]}
    if "momentum" in group:
        options |= {name: group[name] for name in ("momentum", "dampening", "nesterov")}
        buffers = batch.slots.get("momentum_buffer", [])
        return internals.fused_sgd(batch.params, batch.grads, buffers, is_first_step=False, **options)
    options |= {"beta1": float(group["betas"][0]), "beta2": float(group["betas"][1])}
    first, second, most = (batch.slots.get(name, []) for name in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"))
    steps = [batch.params[0].new_full((), batch.updates + 1, dtype=torch.float32)] * len(first)
    kernel = internals.fused_adamw if group["decoupled_weight_decay"] else internals.fused_adam
    kernel(batch.params, batch.grads, first, second, most, steps, eps=group["eps"], amsgrad=group["amsgrad"], **options)


def _with_grad(x: Tensor, grad: Tensor) -> Tensor:
    """A tensor on the same memory, as an optimizer expects to find a parameter."""
    leaf = x.detach().requires_grad_()
    leaf.grad = grad
    return leaf


def _is_close(a: Any, b: Any) -> bool:
    return torch.allclose(a, b, atol=0, equal_nan=True) if isinstance(a, Tensor) else bool(a == b)


def is_array(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value
