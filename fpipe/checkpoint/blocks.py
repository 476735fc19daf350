"""Which elements of a whole leaf a process holds, as boxes. Tensors, shards and DTensors differ only here."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpipe.core import dtensors
from fpipe.core.leaves import Shard
from fpipe.errors import Error


class Box(NamedTuple):
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def overlap(self, other: "Box") -> "Box":
        if self == other:
            return self
        starts = tuple(map(max, self.offset, other.offset))
        stops = (min(a + m, b + n) for a, m, b, n in zip(*self, *other, strict=True))
        return Box(starts, tuple(max(stop - start, 0) for start, stop in zip(starts, stops, strict=True)))

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """The index of this box in a tensor that holds `outer`."""
        return tuple(slice(a - b, a - b + n) for a, n, b in zip(*self, outer.offset, strict=True))


def whole_box(shape: Sequence[int]) -> Box:
    return Box((0,) * len(shape), tuple(shape))


def home(data: Tensor, device: torch.device | None) -> torch.device:
    """Where the values for `data` belong."""
    return torch.device(device or "cpu") if data.is_meta else data.device


def blocks(path: str, leaf: Any, data: Tensor) -> list[tuple[Box, Tensor]]:
    """The boxes of `leaf` that this process holds, each with its view of `data`, a tensor like its local one."""
    if not data.numel():
        return []
    if isinstance(leaf, Shard):
        boxes = list(_boxes_of_range(tuple(leaf.extent.shape), leaf.extent.start, leaf.extent.stop))
        parts = data.reshape(-1).split([box.size for box in boxes])
        return [(box, part.view(box.shape)) for box, part in zip(boxes, parts, strict=True)]
    return [(_box_on_mesh(path, leaf) if dtensors.is_dtensor(leaf) else whole_box(data.shape), data)]


def _boxes_of_range(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """A row-major range, in order: the end of a row, whole rows, and the beginning of a row."""
    if not shape:
        yield Box((), ())
        return
    width = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, width)
        if column == 0 and (rows := (stop - start) // width):
            yield Box((row, *(0 for _ in shape[1:])), (rows, *shape[1:]))
            start += rows * width
        else:
            for box in _boxes_of_range(shape[1:], column, min(width, stop - row * width)):
                yield Box((row, *box.offset), (1, *box.shape))
                start += box.size


def _box_on_mesh(path: str, leaf: Any) -> Box:
    offset, shape = [0] * leaf.ndim, list(leaf.shape)
    mesh = leaf.device_mesh
    for placement, count, index in zip(leaf.placements, mesh.shape, mesh.get_coordinate(), strict=True):
        if type(placement).__name__ == "Shard":
            chunk = -(-shape[placement.dim] // count)
            offset[placement.dim] += index * chunk
            shape[placement.dim] = min(chunk, shape[placement.dim] - index * chunk)
        elif not placement.is_replicate():
            raise Error(f"{path!r} is placed as {placement!r}. Redistribute it to Shard or Replicate first.")
    return Box(tuple(offset), tuple(shape))
