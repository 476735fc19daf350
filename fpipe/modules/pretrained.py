"""Connects a module that has models of `transformers` to `fpipe.hf`, which is imported only when it reads files."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fpipe.modules.copies import Blueprint


def outside_transformers(module: nn.Module) -> set[nn.Module]:
    """The submodules that are not, and are not within, a model of `transformers`."""
    if any(cls.__module__ == "transformers.modeling_utils" for cls in type(module).__mro__):
        return set()
    return {module}.union(*map(outside_transformers, module.children()))


def reader(blueprint: Blueprint, buffers: Mapping[str, Tensor]) -> Any:
    """It gets a copy of the module, with these buffers and with parameters on the meta device."""
    from fpipe.hf.reading import ModelReader

    def tensor(name: str, like: Tensor) -> Tensor:
        meta = torch.empty(like.shape, dtype=like.dtype, device="meta")
        return (
            nn.Parameter(meta, False) if "_is_param" in blueprint.traits[name].attributes else buffers.get(name, meta)
        )

    memo = dict.fromkeys(blueprint.handles) | {id(x): tensor(name, x) for name, x in blueprint.leaves.items()}
    return ModelReader(copy.deepcopy(blueprint.root, memo))
