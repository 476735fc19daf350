"""`causal_lm`: a stock language model as stages for the microbatches of `pack`."""

import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from fpipe.core.reducers import Mean
from fpipe.core.stage import Stage
from fpipe.errors import Error
from fpipe.modules import from_module, meta_parameters
from fpipe.packing import pack


@dataclass(frozen=True, repr=False)
class CausalLM:
    """What `causal_lm` returns.

    Args:
        stages: For `Pipeline` or `plan`.
        params: A flat dict with a whole tensor for each of the model's own names, as `from_module` makes it.
        model: The model, unchanged. One that was built from a name has its parameters on the meta device.
        source: The hub name or folder that has the weights, or None if a model was given.
    """

    stages: tuple[Stage, ...]
    params: dict[str, Tensor]
    model: nn.Module
    source: str | None


def causal_lm(source: str | os.PathLike[str] | nn.Module, *, dtype: torch.dtype = torch.float32) -> CausalLM:
    """Cut a causal language model into stages that take the microbatches of `fp.pack`.

    Args:
        source: A hub name or a folder, of which only the config is read, or a model of `transformers` or `peft`.
        dtype: That of a model which is built from a name.
    """
    if isinstance(source, nn.Module):
        model, name = source, None
    elif isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        model = _empty_model(name, dtype)
    else:
        raise Error(f"causal_lm takes a hub name, a folder or a model, not {type(source).__name__}.")
    lists = {path: part for path, part in model.named_modules() if isinstance(part, nn.ModuleList)}
    blocks = max(lists, key=lambda path: sum(param.numel() for param in lists[path].parameters()))
    example = pack([{"input_ids": [3, 4, 5, 6]}], max_tokens=4)
    split = from_module(model, _loss, example, cuts=[f"{blocks}.*"])
    return CausalLM(split.stages, split.params, model, name)


def _empty_model(name: str, dtype: torch.dtype) -> nn.Module:
    config = AutoConfig.from_pretrained(name)
    with meta_parameters():
        model: nn.Module = AutoModelForCausalLM.from_config(config, dtype=dtype)  # type: ignore[no-untyped-call]
    return model.eval()


def _loss(model: nn.Module, batch: dict[str, Any]) -> Mean:
    logits, terms = model(input_ids=batch["input_ids"], use_cache=False).logits, batch["terms"]
    total = nn.functional.cross_entropy(logits.flatten(0, 1)[terms["index"]], terms["label"], reduction="sum")
    return Mean(total, len(terms["label"]))
