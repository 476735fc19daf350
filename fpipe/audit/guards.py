"""Notices a write that raises no version counter, such as one through `.data` or to a NumPy array, by its values."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from fpipe.core import internals
from fpipe.core.fingerprints import any_true, fingerprint, plain
from fpipe.core.leaves import wide
from fpipe.core.paths import Finder
from fpipe.core.pending import Pending
from fpipe.core.trees import Tree, flatten
from fpipe.errors import Error
from fpipe.vjp.segments import Bound

Name = TypeVar("Name")


class Guard(Generic[Name]):
    """Keeps one number for each tensor or array among some named values.

    With `by_norm`, that of a floating-point tensor is its norm, which is quicker and misses a change of order or sign.
    """

    def __init__(self, values: Mapping[Name, Any], *, by_norm: bool) -> None:
        self.by_norm = by_norm
        self._groups: defaultdict[Any, dict[Name, Any]] = defaultdict(dict)  # by what a sum of them needs
        for name, value in values.items():
            value = value.moved if type(value) is Pending else value
            if isinstance(value, np.ndarray):
                self._groups[_checksums, None][name] = value
            elif isinstance(value, Tensor) and (dense := plain(value)) is not None and dense.numel():
                summary = _norms if by_norm and dense.is_floating_point() and dense.itemsize > 1 else _weighted_sums
                self._groups[summary, (dense.device, dense.dtype)][name] = dense.detach()
        self._before = self._summaries()
        self._changed = [torch.zeros_like(numbers, dtype=torch.bool) for numbers in self._before]

    def compare(self) -> None:
        for changed, before, now in zip(self._changed, self._before, self._summaries(), strict=True):
            changed |= now != before

    def changed(self) -> Iterator[Name]:
        """What any comparison has found. This waits for the device."""
        for group, changed in zip(self._groups.values(), self._changed, strict=True):
            if any_true([changed.any()]):
                yield from (name for name, flag in zip(group, changed.tolist(), strict=True) if flag)

    def _summaries(self) -> list[Tensor]:
        with internals.outside_transforms():
            return [summary(list(group.values())) for (summary, _), group in self._groups.items()]


def changed_in_place(what: str) -> Error:
    return Error(f"A stage changed {what} in place. Change a clone, or pass what should change as state.")


def named_parameters(bounds: Sequence[Bound]) -> dict[str, Any]:
    """The leaves of the stages' parameters, by what a message calls them."""
    found = {}
    for bound in bounds:
        (prefixes, structure), own = flatten(bound.stage.params), Finder(bound.params)
        for place, prefix in zip(structure.paths(), prefixes, strict=True):
            for path, leaf in _by_path(own.find(place)):
                found[f"the parameter {'.'.join(filter(None, (prefix, path)))!r}"] = leaf
    return found


def named_batch(batch: Tree) -> dict[str, Any]:
    """The tensors and arrays of the batch, by what a message calls them."""
    named = [(path, leaf) for path, leaf in _by_path(batch) if isinstance(leaf, Tensor | np.ndarray)]
    return {f"the batch at {path!r}" if path else "the batch": leaf for path, leaf in named}


def _by_path(tree: Tree) -> Iterator[tuple[str, Any]]:
    leaves, structure = flatten(tree)
    return zip(structure.paths(), leaves, strict=True)


def _norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack(list(internals.norm_each(tensors, wide(tensors[0].dtype)))).nan_to_num()


def _weighted_sums(tensors: list[Tensor]) -> Tensor:
    return torch.stack([fingerprint(tensor).cumsum(0).sum() for tensor in tensors]).nan_to_num()


def _checksums(arrays: list[Any]) -> Tensor:
    return torch.tensor([zlib.crc32(array.tobytes()) for array in arrays], device="cpu")
