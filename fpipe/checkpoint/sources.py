"""Where a leaf's values come from: a file, a checkpoint's pieces, an initialiser or a tensor in memory."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpipe.checkpoint.blocks import Box, blocks, home, whole_box
from fpipe.core.leaves import inner_tensors, local_of, replacing
from fpipe.errors import Error

Targets = Sequence[tuple[Box, Tensor]]  # boxes of a whole tensor, each with the memory that is to hold it


class Source(NamedTuple):
    """A whole tensor, which is read a box at a time. `place` says where it is, for messages."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    place: str
    fill: Callable[[Targets], None]

    @staticmethod
    def of(whole: Tensor, place: str) -> "Source":
        def fill(targets: Targets) -> None:
            for box, part in targets:
                copy_in_range(whole[box.within(whole_box(whole.shape))], part, place)

        return Source(tuple(whole.shape), whole.dtype, place, fill)

    @staticmethod
    def later(like: Tensor, place: str, compute: Callable[[], Mapping[str, Tensor]], name: str) -> "Source":
        """One of the tensors that `compute` returns, which is called only when it is read."""

        def fill(targets: Targets) -> None:
            Source.of(compute()[name], place).fill(targets)

        return Source(tuple(like.shape), like.dtype, place, fill)

    def read(self, path: str, like: Any, device: torch.device | None = None) -> Any:
        """A new leaf in the form of `like`. If that is a meta tensor, it goes on `device`."""
        if inner_tensors(old := local_of(like)):
            raise Error(f"{path!r} is a {type(old).__name__}, which no file can fill. Take it from pipe.shard.")
        data = torch.empty_like(old, device=home(old, device))
        self.fill(blocks(path, like, data))
        return replacing(like, data)

    def whole(self) -> Tensor:
        tensor: Tensor = self.read(self.place, self.meta())
        return tensor

    def meta(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


def copy_in_range(values: Tensor, into: Tensor, place: str) -> None:
    """`into.copy_(values)`, which may round. Raises if a value overflows, wraps around or loses its fraction."""
    if values.dtype != into.dtype and values.numel() and not _fits(values, into.dtype):
        raise Error(
            f"{place} is {values.dtype}, with values that {into.dtype} cannot hold. Give the leaf a wider dtype, or "
            "clamp the values first."
        )
    into.copy_(values)


def _fits(values: Tensor, dtype: torch.dtype) -> bool:
    if dtype.is_complex:
        parts = torch.view_as_real(values) if values.is_complex() else values
        return _fits(parts, dtype.to_real())
    if values.is_complex():
        return False
    if not dtype.is_floating_point:
        wide = torch.float64 if values.is_floating_point() else torch.int64
        return torch.equal(values.to(dtype).to(wide), values.to(wide))
    limits = torch.finfo(dtype)
    if values.is_floating_point() and torch.finfo(values.dtype).max <= limits.max:
        return True
    values = values if values.is_floating_point() and values.itemsize > 1 else values.float()
    limit = limits.max * (1 + limits.eps / 4)  # which still rounds to the maximum
    if all(abs(end.item()) <= limit for end in values.aminmax()):
        return True
    return values.nan_to_num(0, 0, 0).abs_().max().item() <= limit  # infinities and NaNs stay what they are
