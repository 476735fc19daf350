"""Leaves that a checkpoint leaves out. It keeps a few values and sums, by which a load knows the base weights."""

import math
import warnings
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fpipe.checkpoint.blocks import Box, blocks, whole_box
from fpipe.checkpoint.manifest import Entry
from fpipe.checkpoint.together import exchange
from fpipe.core import internals
from fpipe.core.leaves import (
    Elsewhere,
    Shard,
    address_of,
    alike,
    data_of,
    differentiable,
    has_data,
    inner_tensors,
    local_of,
    sample,
    shape_of,
)
from fpipe.core.trees import Tree, flatten
from fpipe.errors import Error

_SAMPLES = 64
_STRIDE = 2_654_435_761  # a prime, so that the samples fall in no one row or column
_SUMS, _WIDTH = 8, 1024
_TOLERANCE = 1e-5  # for a table that another device has computed

# For the boxes that a process holds of a leaf, what they add to its samples and then to its sums.
Summary = dict[tuple[Box, ...], list[float]]


def summarise(path: str, leaf: Any) -> Summary:
    """The summaries of a leaf's parts add up to the same numbers under any layout."""
    if (data := local_of(leaf).detach()).is_meta:
        raise Error(
            f"{path!r} was frozen, and was left out of the checkpoint. Pass a `like` that has the base weights, as "
            "from pipe.init, or one without this leaf."
        )
    shape, boxes = shape_of(leaf), tuple(box for box, _ in blocks(path, leaf, data))
    if inner_tensors(data):  # such as a quantised weight, which may have no arithmetic
        shape = (data := _numbers_in(data)).shape
    elif not isinstance(leaf, Shard) and boxes and data.shape != shape:  # a DTensor's part
        part, data = data, data.new_zeros(shape)
        data[boxes[0].within(whole_box(shape))] = part
    flat, start, size = data.reshape(-1), leaf.extent.start if isinstance(leaf, Shard) else 0, math.prod(shape)
    places = [number * _STRIDE % size - start for number in range(min(size, _SAMPLES))]
    held = [place for place in places if 0 <= place < len(flat)]
    samples = dict(zip(held, _real(flat[held]).tolist(), strict=True))
    return {boxes: [samples.get(place, 0.0) for place in places] + _sums(flat, start).tolist()}


class Summaries:
    """`summarise`, which reads a leaf again only after it has changed. A run saves over one base many times."""

    def __init__(self) -> None:
        self._known = WeakIdKeyDictionary()

    def __call__(self, path: str, leaf: Any) -> Summary:
        data = data_of(leaf)
        is_trainable = differentiable(data) and not inner_tensors(data)  # A fused optimizer leaves the version alone.
        stamp = internals.version(data), address_of(data), is_trainable and not data.is_meta and sample(local_of(leaf))
        if data not in self._known or self._known[data][0] != stamp:
            self._known[data] = stamp, summarise(path, leaf)
        summary: Summary = self._known[data][1]
        return summary


def bases(tree: Tree, frozen: Sequence[Sequence[int]], summaries: Summaries, world: Any) -> dict[int, Summaries]:
    """The positions to leave out. `frozen` has, for each frozen leaf, its positions in the trees like the parameters.

    Where these trees differ, one may be another model's, which has trained the leaf. Nothing says which, so all stay.
    """
    kept: set[int] = set()
    if any(len(places) > 1 for places in frozen):
        leaves, structure = flatten(tree)
        paths = structure.paths()
        for places in frozen:
            held = [at for at in places if has_data(leaves[at]) and not local_of(leaves[at]).is_meta]
            found = [summaries(paths[at], leaves[at]) for at in held]
            is_spread = any(type(leaves[at]) is Elsewhere for at in places)  # by pipelines with different cuts
            if found and (is_spread or any(each != found[0] for each in found)):
                kept.update(places)
        if kept := set().union(*exchange(world, kept, "the frozen leaves of a save")):
            warnings.warn(
                f"omit_frozen stores {len(kept)} frozen leaves, such as {paths[min(kept)]!r}, since the trees like the "
                "parameters differ there. Save another model by its own pipeline, and keep an average with `lerp`.",
                stacklevel=3,
            )
    return {place: summaries for places in frozen for place in places if place not in kept}


def summarised(entry: Entry, summaries: Iterable[Summary]) -> Entry:
    """`entry`, with the samples and sums that follow from all processes' summaries of its leaf."""
    totals = tuple(map(sum, zip(*ChainMap(*summaries).values(), strict=True)))
    return entry._replace(samples=totals[: -_SUMS - 1], sums=totals[-_SUMS - 1 :])


def check_bases(saved: Mapping[str, Entry], summaries: list[dict[str, Summary]]) -> None:
    """Raise unless the leaves that the processes have summarised have the values that were left out."""
    for path in sorted({path for theirs in summaries for path in theirs}):
        there = saved[path]
        here = summarised(there, [theirs[path] for theirs in summaries if path in theirs])
        pairs = zip(there.sums[1:], here.sums[1:], strict=False)  # A manifest need not have sums.
        moved = (abs(a - b) > _TOLERANCE * math.sqrt(there.sums[0]) for a, b in pairs)
        if any(moved) or not alike(list(there.samples or ()), list(here.samples or ()), _TOLERANCE):
            raise Error(
                f"{path!r} was frozen, and was left out of the checkpoint. It had other values than it has in `like`. "
                "Load over the base weights that the run was trained on."
            )


def _sums(flat: Tensor, start: int) -> Tensor:
    """The sum of squares, and weighted sums in which every element shows. `flat` begins at the element `start`."""

    def weights(first: int, count: int) -> Tensor:
        numbers = torch.arange(first * _SUMS, (first + count) * _SUMS, dtype=torch.float64, device=flat.device)
        return numbers.square().cos().view(-1, _SUMS)

    of_columns, step = weights(0, _WIDTH), 1 << (18 if flat.is_cpu else 24)
    sums = of_columns.new_zeros(1 + _SUMS)
    for offset in range(0, len(flat), step):
        row, column = divmod(start + offset, _WIDTH)
        chunk = _real(flat[offset : offset + step])
        rows = F.pad(chunk, (column, -(column + len(chunk)) % _WIDTH)).nan_to_num(0, 0, 0).view(-1, _WIDTH)
        sums[0] += rows.view(-1) @ rows.view(-1)
        sums[1:] += (rows @ of_columns * weights(_WIDTH + row, len(rows))).sum(0)
    return sums


def _numbers_in(x: Tensor) -> Tensor:
    parts = inner_tensors(x).values()
    return torch.cat([_numbers_in(part) for part in parts]) if parts else _real(x).reshape(-1)


def _real(x: Tensor) -> Tensor:
    return x.real.double() + x.imag.double() if x.is_complex() else x.double()
