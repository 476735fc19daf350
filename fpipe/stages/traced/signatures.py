"""Everything that a trace depends on, in a form that can be compared."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fpipe.errors import Error
from fpipe.stages.packets import PLAIN
from fpipe.stages.trees import Tree, fields_of, flatten

WAY_OUT = "Give that stage jit=False, as in fp.Stage(fn, params, jit=False); the others stay traced."


def describe(tree: Tree) -> tuple[Hashable, list[Tensor]]:
    """A tree's signature, and its distinct tensors."""
    found: dict[int, tuple[int, Tensor]] = {}
    return _describe(tree, found), [tensor for _, tensor in found.values()]


def layout(x: Tensor) -> tuple[Any, ...]:
    """The fields of a `Layout`."""
    if type(x) not in (Tensor, torch.nn.Parameter) or x.layout is not torch.strided:
        raise Error(f"jit takes plain dense tensors, and a stage was given a {type(x).__name__}. {WAY_OUT}")
    return x.shape, x.stride(), x.dtype, x.device, x.is_conj()


def _describe(x: Any, found: dict[int, tuple[int, Tensor]]) -> Any:
    if isinstance(x, Tensor):
        return found.setdefault(id(x), (len(found), x))[0], x.requires_grad, layout(x)
    if x is None:
        return None
    if isinstance(x, list | tuple):
        return type(x), *[_describe(item, found) for item in x]
    if isinstance(x, np.ndarray | np.generic):
        return type(x), x.dtype, x.shape, x.tobytes()
    if isinstance(x, PLAIN):  # 1, 1.0 and True are equal in Python, as are 0.0 and -0.0
        return type(x), repr(x)
    if (fields := x if type(x) is dict else fields_of(x)) is not None:  # in order, since a stage may iterate
        return type(x), *fields, *[_describe(item, found) for item in fields.values()]
    leaves, structure = flatten(x)
    if structure.spec.is_leaf():
        raise Error(f"A stage was given a {type(x).__name__}, and jit cannot tell when that changes. {WAY_OUT}")
    return structure, _describe(leaves, found)


def settings() -> Hashable:
    """The switches that decide which operations a function runs."""
    cuda = torch.backends.cuda
    return (
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled(), cuda.math_sdp_enabled()),
        torch.get_default_dtype(),
        torch.is_inference_mode_enabled(),
    )
