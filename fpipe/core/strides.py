"""Copies that keep a tensor's strides. Kernels choose by them, and with the kernel changes dropout's mask."""

from collections.abc import Sequence

from torch import Tensor

from fpipe.core import dtensors


def copy(tensor: Tensor, stride: Sequence[int] | None = None) -> Tensor:
    """A copy with these strides, or with its own, even if they have gaps or repeat elements."""
    if dtensors.is_dtensor(tensor):
        return tensor.clone()
    result = tensor.new_empty_strided(tensor.shape, stride or tensor.stride())
    distinct = tuple(slice(None if step else 1) for step in result.stride())
    result[distinct].copy_(tensor[distinct])
    return result
