"""Everything that a trace depends on, in a form that can be compared."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fpipe.core.packets import PLAIN
from fpipe.core.pending import Pending
from fpipe.core.trees import Tree, fields_of, flatten
from fpipe.errors import Error

WAY_OUT = "Give that stage jit=False, as in fp.Stage(fn, params, jit=False); the others stay traced."


class TensorLayout(NamedTuple):
    """All that a trace may know of a tensor."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    conjugated: bool

    @staticmethod
    def of(tensor: Tensor) -> "TensorLayout":
        return TensorLayout(tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_conj())


def describe(tree: Tree) -> tuple[Hashable, list[Tensor]]:
    """A tree's signature, and its distinct tensors."""
    found: dict[int, tuple[int, Tensor]] = {}
    return _describe(tree, found), [tensor for _, tensor in found.values()]


def layout(x: Tensor) -> tuple[Any, ...]:
    """The fields of a `TensorLayout`, which is slower to make."""
    if type(x) not in (Tensor, torch.nn.Parameter) or x.layout is not torch.strided:
        raise Error(f"jit takes plain dense tensors, and a stage was given a {type(x).__name__}. {WAY_OUT}")
    return x.shape, x.stride(), x.dtype, x.device, x.is_conj()


def _describe(x: Any, found: dict[int, tuple[int, Tensor]]) -> Any:
    if type(x) is Pending:  # no stage has read it, so it is no input
        return Pending, x.shape, x.dtype
    if isinstance(x, Tensor):
        return found.setdefault(id(x), (len(found), x))[0], x.requires_grad, layout(x)
    if x is None:
        return None
    if type(x) is dict:  # in order, since a stage may iterate
        return dict, *x, *[_describe(item, found) for item in x.values()]
    if isinstance(x, list | tuple):
        return type(x), *[_describe(item, found) for item in x]
    if isinstance(x, np.ndarray | np.generic):
        return type(x), x.dtype, x.shape, x.tobytes()
    if isinstance(x, PLAIN):  # 1, 1.0 and True are equal in Python, as are 0.0 and -0.0
        return type(x), repr(x)
    if (fields := fields_of(x)) is not None:
        return type(x), _describe(fields, found)
    leaves, structure = flatten(x)
    if structure.spec.is_leaf():
        raise Error(f"A stage was given a {type(x).__name__}, and jit cannot tell when that changes. {WAY_OUT}")
    return structure, _describe(leaves, found)
