"""Runs a model on a microbatch, whole or up to its head."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fpipe.hf.rotary import forget_frequencies
from fpipe.modules.parameters import second_handles

Batch = Mapping[str, Any]
# With the last one, a 4-bit layer of bitsandbytes repacks its weight in eval mode, and then has no backward.
_TURNED_OFF = {"gradient_checkpointing", "output_router_logits", "support_avx512bf16_for_cpu"}


class _ReachedHead(BaseException):
    """Unwinds the model's forward, and carries the hidden states."""


def private_copy(model: nn.Module, tensors: Mapping[int, Tensor]) -> nn.Module:
    """A copy without gradient checkpointing, routers' outputs or caches. `tensors` replaces the model's, by id."""
    kept = [x for part in model.modules() for x in vars(part).values() if isinstance(x, Tensor) and x.grad_fn]
    memo = {id(x): x.detach() for x in kept}  # An earlier forward has left them.
    model = copy.deepcopy(model, memo | {id(x): x for x, _ in second_handles(model)} | dict(tensors))
    for attributes in (vars(each) for part in model.modules() for each in (part, vars(part).get("config", part))):
        attributes.update(dict.fromkeys(attributes.keys() & _TURNED_OFF, False))
    forget_frequencies(model)
    for part in (part for part in model.modules() if hasattr(part, "init_8bit_state")):
        vars(part)["forward"] = partial(_with_own_state, part)
    return model


def _with_own_state(layer: Any, x: Tensor) -> Any:
    """An 8-bit layer of bitsandbytes moves its scales to its `state`. If that lasted, no stage could skip the layer."""
    own, weight = copy.copy(layer), layer.weight.detach().as_subclass(type(layer.weight))
    vars(weight).update(vars(layer.weight))
    vars(own).update(state=copy.copy(layer.state), _parameters={"weight": weight, "bias": layer.bias})
    return type(own).forward(own, x)


def head_of(model: Any) -> nn.Module | None:
    head: nn.Module | None = model.get_output_embeddings()
    return head


def end_at_head(model: nn.Module) -> None:
    """Change `model` in place, so that `forward` returns what the head would be given."""
    vars(head_of(model))["forward"] = _reach_head


def _reach_head(h: Tensor) -> None:
    raise _ReachedHead(h)


def forward(model: nn.Module, batch: Batch, *, positions: bool) -> Tensor:
    """The logits, or the hidden states after `end_at_head`. Without `positions`, rows must begin at their start."""
    ids = batch["input_ids"]
    inputs = {"position_ids": batch["position_ids"]} if positions else {}
    try:
        result: Tensor = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **inputs).logits
    except _ReachedHead as reached:
        result = reached.args[0]
    return result
