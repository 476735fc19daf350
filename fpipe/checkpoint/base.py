"""Leaves that a checkpoint leaves out. It keeps a few of their values, by which a load knows the base weights."""

import math
from typing import Any

import numpy as np
import torch

from fpipe.checkpoint.blocks import blocks
from fpipe.checkpoint.manifest import Entry
from fpipe.core.leaves import alike, inner_tensors, local_of, shape_of
from fpipe.errors import Error

_SAMPLES = 64
_STRIDE = 2_654_435_761  # a prime, so that the samples fall in no one row or column
_TOLERANCE = 1e-5  # for a table that another device has computed


def samples_of(path: str, leaf: Any) -> dict[int, float]:
    """By their number, the samples that lie in this process's part of the leaf. No layout changes them."""
    if inner := inner_tensors(leaf):
        return samples_of(path, max(inner.values(), key=torch.numel))
    size = math.prod(shape := shape_of(leaf))
    found: dict[int, float] = {}
    for box, part in blocks(path, leaf, local_of(leaf).detach()):
        indices = np.stack(np.unravel_index(np.arange(min(size, _SAMPLES)) * _STRIDE % size, shape or 1), 1)
        indices -= box.offset or 0
        numbers = np.flatnonzero(((indices >= 0) & (indices < (box.shape or 1))).all(1))
        values = torch.atleast_1d(part)[*torch.from_numpy(indices[numbers].T)].tolist()
        found |= {int(number): x.real + x.imag for number, x in zip(numbers, values, strict=True)}
    return found


def checked_base(path: str, leaf: Any, entry: Entry) -> Any:
    """`leaf`, if it has the values that were left out."""
    if local_of(leaf).is_meta:
        raise Error(
            f"{path!r} was frozen, and was left out of the checkpoint. Pass a `like` that has the base weights, as "
            "from pipe.init, or one without this leaf."
        )
    here, there = samples_of(path, leaf), list(entry.samples or ())
    if not alike(there, [here.get(number, x) for number, x in enumerate(there)], _TOLERANCE):
        raise Error(
            f"{path!r} was frozen, and was left out of the checkpoint. It had other values than it has in `like`. "
            "Load over the base weights that the run was trained on."
        )
    return leaf
