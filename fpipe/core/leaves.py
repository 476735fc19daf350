"""What a leaf can be, and the way to its data.

A leaf with data is a tensor, a DTensor or a `Shard`. `data_of` gives the tensor that autograd knows, and `local_of`
the plain tensor in this process's memory. They differ only for a DTensor.
"""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fpipe.core import dtensors, internals
from fpipe.core.origin import is_buffer, mark_buffer

SIXTEEN_BITS = torch.float16, torch.bfloat16

LAST_BITS = 32 * 2.0**-23  # Copies get the same gradients, so only an optimizer's last bits may differ.

FROZEN = "_fpipe_frozen"  # marks a frozen parameter, whose gradient may come as zeros in place of None
HOLDERS = "_fpipe_holders"  # marks a leaf that a pipeline has placed, and what is made from it, with its ranks


class Elsewhere(NamedTuple):
    """Stands for a leaf that lives on another rank. It takes no arguments.

    It has no children, so tree functions pass over it.
    """


class Extent(NamedTuple):
    """Elements `start` to `stop` of a tensor of `shape`, counted in row-major order."""

    shape: tuple[int, ...]
    start: int
    stop: int


class Shard(NamedTuple):
    """One replica's flat part of a leaf, as `pipe.shard` returns it under `sharded=True`.

    Args:
        part: One item, from `extent` to `data`. The extent is a key because keys are static in every pytree library:
            each sees a single tensor here, with no type to register.

    >>> shard = Shard({Extent(shape=(2, 3), start=4, stop=6): torch.ones(2)})
    >>> shard.extent.shape, shard.data
    ((2, 3), tensor([1., 1.]))
    """

    part: dict[Extent, Tensor]

    @property
    def extent(self) -> Extent:
        return next(iter(self.part))

    @property
    def data(self) -> Tensor:
        return next(iter(self.part.values()))


def has_data(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | Shard)


def shape_of(leaf: Tensor | Shard) -> tuple[int, ...]:
    """The shape of the whole leaf."""
    return tuple(leaf.extent.shape if isinstance(leaf, Shard) else leaf.shape)


def data_of(leaf: Any) -> Any:
    """The tensor inside a shard; any other leaf as it is."""
    return leaf.data if isinstance(leaf, Shard) else leaf


def with_data(leaf: Any, data: Tensor) -> Any:
    """The inverse of `data_of`: `data`, as a shard if `leaf` is one."""
    return Shard({leaf.extent: data}) if isinstance(leaf, Shard) else data


def local_of(leaf: Any) -> Tensor:
    """The plain tensor that this process holds of a leaf."""
    return dtensors.local(data_of(leaf))


def with_local(leaf: Any, data: Tensor) -> Any:
    """The inverse of `local_of`: `data`, sharded or placed like `leaf`."""
    return with_data(leaf, dtensors.from_local(data, leaf))


def replacing(leaf: Any, data: Tensor) -> Any:
    """As `with_local`, and with the leaf's `requires_grad`, its holders, and its mark if it is a buffer."""
    data_of(new := with_local(leaf, data)).requires_grad_(data_of(leaf).requires_grad)
    if is_buffer(data_of(leaf)):
        mark_buffer(data_of(new))
    if holders := mark_of(leaf, HOLDERS):
        mark(new, HOLDERS, holders)
    return new


def address_of(tensor: Tensor) -> int:
    """Where a tensor's values begin; 0 if it has no memory of its own, as a meta tensor or a wrapper of others."""
    return tensor.data_ptr() if _is_plain(tensor) and not tensor.is_meta else 0


def _is_plain(tensor: Tensor) -> bool:
    is_ordinary = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_ordinary and tensor.layout is torch.strided


def inner_tensors(tensor: Any) -> dict[str, Tensor]:
    """By attribute, those that a subclass such as a quantised weight is made of. A plain tensor or DTensor has none."""
    if not hasattr(tensor, "__tensor_flatten__") or dtensors.is_dtensor(tensor):
        return {}
    return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}


def copied(tensor: Any, device: torch.device | str | None) -> Any:
    """A detached copy. A subclass is copied part by part, since its own `clone` may quantise anew."""
    if parts := {name: copied(part, device) for name, part in inner_tensors(tensor).items()}:
        return type(tensor).__tensor_unflatten__(parts, tensor.__tensor_flatten__()[1], tensor.shape, tensor.stride())
    return tensor.detach().to(device, copy=True)


def differentiable(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype that sums of `dtype` are kept in: at least float32."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def mark(leaf: Any, name: str, value: Any) -> None:
    """A mark is on a leaf's memory, which `nn.Parameter`, `detach` and the wrappers of `torch.func` keep.

    A stack, and the layers that are views of it, have a mark each.
    """
    if (x := _markable(leaf)) is not None:
        vars(x.untyped_storage())[_mark_key(x, name)] = value


def mark_of(leaf: Any, name: str) -> Any:
    """None if the leaf has no such mark."""
    return None if (x := _markable(leaf)) is None else getattr(x.untyped_storage(), _mark_key(x, name), None)


def has_own_memory(leaf: Any) -> bool:
    """Whether no other tensor would get a mark of this leaf's."""
    return (x := _markable(leaf)) is not None and internals.tensors_on(x.untyped_storage()) == 1


def _mark_key(x: Tensor, name: str) -> str:
    return f"{name}_{x.storage_offset()}_{x.numel()}"


def _markable(leaf: Any) -> Tensor | None:
    """An empty shard has no address, nor has a meta tensor. They need marks too."""
    if not has_data(leaf):
        return None
    x = next(iter(inner_tensors(local := local_of(leaf)).values()), local)
    return x if address_of(x) or (_is_plain(x) and (x.is_meta or not x.numel())) else None


def blank(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros that take the memory of one element, as an optimizer's unused slots do."""
    return torch.zeros((), dtype=dtype, device=device).expand(tuple(shape))


def is_blank(data: Tensor) -> bool:
    single = data.numel() > 1 and data.untyped_storage().nbytes() == data.element_size()
    return single and (data.is_meta or not data[(0,) * data.ndim].item())


def sample(x: Tensor) -> list[Any]:
    """A few values of a tensor, by which to tell whether two processes hold the same thing."""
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
