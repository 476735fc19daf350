"""Cuts a batch into microbatches."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fpipe.errors import Error
from fpipe.stages.packets import PLAIN
from fpipe.stages.trees import Structure, Tree, flatten, is_strings

Flat = tuple[list[Any], Structure]


@dataclass(frozen=True, init=False)
class Microbatches:
    """A batch that is cut already. Its parts may have any shapes."""

    parts: tuple[Tree, ...]

    def __init__(self, parts: Iterable[Tree]) -> None:
        object.__setattr__(self, "parts", tuple(parts))


def even_bounds(total: int, parts: int) -> list[int]:
    """Where to cut `total` things so that sizes differ by at most one, with the larger parts first."""
    size, extra = divmod(total, parts)
    return [part * size + min(part, extra) for part in range(parts + 1)]


def flat_batch(batch: Tree) -> Flat:
    """The leaves of a batch, cut or not. A column of plain values is one leaf."""
    return flatten(batch.parts if isinstance(batch, Microbatches) else batch, _holds_plain_values)


def cut(batch: Tree, count: int, device: torch.device | None = None, replicas: int = 1) -> list[Tree]:
    """The batch as `count` microbatches for each of `replicas`, on `device`. None of them requires grad."""
    count *= replicas
    leaves, structure = flat_batch(batch)
    leaves = [leaf.detach().to(device) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    if isinstance(batch, Microbatches):
        if len(batch.parts) != count:
            raise Error(f"The batch has {len(batch.parts)} microbatches, and {count} are needed.")
        return list(structure.unflatten(leaves))
    rows = _rows(leaves, structure)
    if rows < count:
        raise Error(
            f"A batch of {rows} examples cannot fill {count} microbatches. Use a schedule with fewer, or pass "
            f"fp.Microbatches(x.tensor_split({count})), whose parts may be empty."
        )
    spans = [slice(*span) for span in pairwise(even_bounds(rows, count))]
    columns = [[leaf[span] for span in spans] if _is_cut(leaf, rows) else [leaf] * count for leaf in leaves]
    return [structure.unflatten(part) for part in zip(*columns, strict=True)]


def _holds_plain_values(node: Any) -> bool:
    return is_strings(node) or (type(node) is list and bool(node) and _is_plain(node))


def _is_plain(node: Any) -> bool:
    if type(node) in (list, tuple):
        return all(map(_is_plain, node))
    return isinstance(node, str | bytes | int | float | None)


def _has_rows(leaf: Any) -> bool:
    return type(leaf) is list or (isinstance(leaf, Tensor | np.ndarray) and leaf.ndim > 0)


def _is_cut(leaf: Any, rows: int) -> bool:
    return _has_rows(leaf) or (type(leaf) is tuple and len(leaf) == rows)


def _rows(leaves: list[Any], structure: Structure) -> int:
    way_out = "Cut the batch yourself and pass fp.Microbatches([...])."
    sizes: dict[int, int] = {}
    for at, leaf in enumerate(leaves):
        if _has_rows(leaf):
            sizes.setdefault(len(leaf), at)
        elif not isinstance(leaf, (*PLAIN, Tensor, tuple)):
            raise Error(f"Cannot cut the {type(leaf).__name__} at {structure.paths()[at]!r} of the batch. {way_out}")
    if not sizes:
        raise Error(f"The batch has no leaf with a dimension 0 to cut along. {way_out}")
    if len(sizes) > 1:
        found = " and ".join(f"{structure.paths()[at]!r} has {size}" for size, at in sizes.items())
        raise Error(f"The batch's leaves disagree on dimension 0: {found}. {way_out}")
    return next(iter(sizes))
