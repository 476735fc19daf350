"""Which dtypes have gradients, and in which they are summed."""

from typing import Any

import torch
from torch import Tensor


def differentiable(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype that sums of `dtype` are kept in: at least float32."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
