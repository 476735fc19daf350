"""Packets and small objects as bytes.

A packet becomes one host buffer, with the header and the host's tensors, and the device's tensors, each dense.
The host buffer begins with its own size and the header's size.
"""

import ctypes
import io
import pickle
import struct
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpipe.core import dtensors, strides
from fpipe.core.packets import Packet
from fpipe.runtime.effects import TransferError

PREFIX = struct.Struct("<2q")
_ALIGNMENT = 64  # as torch's own allocations, so that kernels round alike on a received tensor


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    try:
        _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TransferError(f"A value cannot travel between ranks: {error}. Use a plain container.") from error
    return file.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):  # torch's own pickling takes ten times as long
            dense = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value.detach())
            return _tensor, (dense.dtype, tuple(dense.shape), ctypes.string_at(dense.data_ptr(), dense.nbytes))
        if (
            isinstance(value, type)
            and not _importable(value)
            and (hasattr(value, "_fields") or "<" in value.__qualname__)
        ):
            return _local_class, (value.__mro__[1], _identity(value))
        return NotImplemented


def _tensor(dtype: torch.dtype, shape: tuple[int, ...], data: bytes) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor


def _importable(cls: type) -> bool:
    return getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is cls


def _identity(cls: type) -> tuple[Any, ...]:
    return cls.__qualname__, cls.__module__, getattr(cls, "_fields", None)


def _local_class(base: type, identity: tuple[Any, ...]) -> type:
    """A named tuple or dataclass that a function defined: every rank has run that function, and has its own."""
    classes: list[type] = type.__subclasses__(base)
    for cls in reversed(classes):
        if _identity(cls) == identity:
            return cls
    raise TransferError(
        f"A {identity[0]} arrived, and this rank has not defined that class. Define it at module level."
    )


def frame(header: bytes, body: int = 0) -> Tensor:
    """A host buffer with `header`, and room for `body` more bytes at its end."""
    size = _aligned(PREFIX.size + len(header)) + body
    buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
    ctypes.memmove(buffer.data_ptr(), PREFIX.pack(size, len(header)) + header, PREFIX.size + len(header))
    return buffer


def sizes(buffer: Tensor) -> tuple[int, ...]:
    """The sizes of the host buffer and of its header."""
    return PREFIX.unpack(ctypes.string_at(buffer.data_ptr(), PREFIX.size))


def header_of(buffer: Tensor) -> bytes:
    return ctypes.string_at(buffer.data_ptr() + PREFIX.size, sizes(buffer)[1])


class _TensorHeader(NamedTuple):
    """One tensor, in a header. It travels dense, and gets its own strides back on arrival."""

    offset: int | None  # in the host buffer's body; None for a tensor on the device
    dtype: str
    shape: tuple[int, ...]
    dense_stride: tuple[int, ...]
    stride: tuple[int, ...]


class Arrival(NamedTuple):
    """A packet's header, with the memory for all its tensors."""

    entries: Sequence[_TensorHeader]
    rest: bytes | None  # all but the tensors, still pickled, since a class in it may be unknown here
    dense: Sequence[Tensor]
    tensors: Sequence[Tensor]  # those that the device's transfers must fill


def encode(packet: Packet | None, device: torch.device) -> tuple[Tensor, list[Tensor]]:
    """The host buffer, and the tensors to send from `device`. Those that are dense already are not copied."""
    if packet is None:
        return frame(pickle.dumps(([], 0, None))), []
    entries, spreads, on_host, on_device, body = [], {}, [], [], 0
    for index, tensor in enumerate(packet.tensors):
        if type(tensor) is not Tensor:
            if dtensors.is_dtensor(tensor):
                spreads[index] = dtensors.spread_of(tensor)
            if type(tensor := dtensors.settled(dtensors.local(tensor))) is not Tensor:
                raise TransferError(
                    f"The {type(tensor).__name__} at {packet.path(index)!r} cannot travel between ranks."
                )
        dense = (tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")).stride()
        entry = _TensorHeader(
            body if tensor.is_cpu else None, str(tensor.dtype)[6:], tuple(tensor.shape), dense, tensor.stride()
        )
        entries.append(tuple(entry))
        if tensor.is_cpu:
            on_host.append((entry, tensor))
            body += _aligned(tensor.nbytes or 1)
        elif tensor.device != device:
            raise TransferError(
                f"The tensor at {packet.path(index)!r} is on {tensor.device}, and the world on {device}."
            )
        elif tensor.numel():
            on_device.append(tensor if _is_dense(entry, tensor) else _allocate(entry, device).copy_(tensor))
    rest = pickle.dumps((packet[1:], {})) if packet.form is None and not spreads else dumps((packet[1:], spreads))
    host = frame(pickle.dumps((entries, body, rest)), body)
    start = host.numel() - body
    for entry, tensor in on_host:
        if _is_dense(entry, tensor):
            ctypes.memmove(host.data_ptr() + start + (entry.offset or 0), tensor.data_ptr(), tensor.nbytes)
        else:
            _view(host, start, entry).copy_(tensor)
    return host, on_device


def make_room(host: Tensor, device: torch.device) -> Arrival:
    """Read a host buffer, and allocate the tensors that will arrive on `device`."""
    fields, body, rest = pickle.loads(header_of(host))
    entries, start = list(map(_TensorHeader._make, fields)), sizes(host)[0] - body
    dense = [_allocate(entry, device) if entry.offset is None else _view(host, start, entry) for entry in entries]
    tensors = [tensor for tensor in dense if not tensor.is_cpu and tensor.numel()]
    for tensor in tensors:
        if not tensor.is_floating_point():  # If the transfer is aborted, an index must not trip an assertion.
            tensor.zero_()
    return Arrival(entries, rest, dense, tensors)


def decode(arrival: Arrival, device: torch.device, mesh: Any = None) -> Packet | None:
    """The packet, once its tensors are filled."""
    if arrival.rest is None:
        return None
    (form, *fields), spreads = pickle.loads(arrival.rest)
    tensors = [
        tensor if entry.stride == entry.dense_stride else strides.copy(tensor, entry.stride)
        for entry, tensor in zip(arrival.entries, arrival.dense, strict=True)
    ]
    for index, spread in spreads.items():
        if mesh is None:
            raise TransferError("A DTensor can travel between ranks only in a world from fp.connect(mesh=...).")
        tensors[index] = dtensors.join(tensors[index], spread, mesh)
    if form is not None and device.type != "cpu":  # A stage that passes on `h.device` means the next stage's.
        leaves = (device if type(x) is torch.device and x.type == device.type else x for x in form.leaves)
        form = form._replace(leaves=tuple(leaves))
    return Packet(tuple(tensors), form, *fields)


def changed_in_flight(label: object) -> str:
    return (
        f"A tensor was changed in flight, before {label}. A stage must not return memory that it writes to again, such "
        "as a buffer that it captures: return a clone."
    )


def _is_dense(entry: _TensorHeader, tensor: Tensor) -> bool:
    """Whether the tensor's memory is its values. Autograd has tensors of zeros with no memory at all."""
    plain = tensor.data_ptr() != 0 and not tensor.is_conj() and not tensor.is_neg()
    return plain and entry.stride == entry.dense_stride


def _allocate(entry: _TensorHeader, device: torch.device) -> Tensor:
    return torch.empty_strided(entry.shape, entry.dense_stride, dtype=getattr(torch, entry.dtype), device=device)


def _view(host: Tensor, start: int, entry: _TensorHeader) -> Tensor:
    """A tensor on a buffer's memory. It is no view to autograd, so it may change without invalidating its fellows."""
    dtype = getattr(torch, entry.dtype)
    offset = (start + (entry.offset or 0)) // dtype.itemsize
    return host.new_empty(0, dtype=dtype).set_(host.untyped_storage(), offset, entry.shape, entry.dense_stride)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
