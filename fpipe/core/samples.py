"""A few values of a tensor, by which to tell whether two processes hold the same thing."""

import zlib
from typing import Any

import numpy as np
from torch import Tensor


def sample(x: Tensor) -> list[Any]:
    flat = x.detach().reshape(-1)
    if x.is_floating_point() or x.is_complex():
        return flat[:: flat.numel() // 16 | 1].tolist()
    return [str(zlib.crc32(flat.cpu().contiguous().numpy().data))]


def alike(a: list[Any] | None, b: list[Any] | None, tolerance: float = 1e-3) -> bool:
    """Copies that kernels rounded differently must not end a run. `tolerance` is relative to the largest value."""
    if a == b or not a or not b or len(a) != len(b) or isinstance(a[0], str):
        return a == b
    largest = np.abs(np.nan_to_num(a, posinf=0, neginf=0)).max()
    return np.allclose(a, b, rtol=0, atol=tolerance * largest, equal_nan=True)
