"""Packets and small objects as bytes.

A packet becomes a host buffer, with the header and the host's tensors, and perhaps a buffer of the device's tensors.
The host buffer begins with its own size, the header's size and the device buffer's size.
"""

import ctypes
import io
import pickle
import struct
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fpipe.errors import Error
from fpipe.stages import dtensors, strides
from fpipe.stages.packets import Packet

PREFIX = struct.Struct("<3q")
_ALIGNMENT = 64  # as torch's own allocations, so that kernels round alike on a received tensor


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    try:
        _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise Error(f"A value cannot travel between ranks: {error}. Use a plain container.") from error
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
    raise Error(f"A {identity[0]} arrived, and this rank has not defined that class. Define it at module level.")


def frame(header: bytes, body: int = 0, device_size: int = 0) -> Tensor:
    """A host buffer with `header`, and room for `body` more bytes at its end."""
    size = _aligned(PREFIX.size + len(header)) + body
    buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
    ctypes.memmove(buffer.data_ptr(), PREFIX.pack(size, len(header), device_size) + header, PREFIX.size + len(header))
    return buffer


def sizes(buffer: Tensor) -> tuple[int, ...]:
    """The sizes of the host buffer, the header and the device buffer."""
    return PREFIX.unpack(ctypes.string_at(buffer.data_ptr(), PREFIX.size))


def header_of(buffer: Tensor) -> bytes:
    return ctypes.string_at(buffer.data_ptr() + PREFIX.size, sizes(buffer)[1])


def encode(packet: Packet, apart: Callable[[Tensor], bool]) -> tuple[Tensor, Tensor | None]:
    """Copy a packet into its buffers. `apart` says which tensors go into the device's."""
    ends = [0, 0]
    tensors, entries, device = [], [], None
    for at, tensor in enumerate(packet.tensors):
        spread = None
        if type(tensor) is not Tensor:
            spread = dtensors.spread_of(tensor) if dtensors.is_dtensor(tensor) else None
            if type(tensor := dtensors.settled(dtensors.local(tensor))) is not Tensor:
                raise Error(f"The {type(tensor).__name__} at {packet.path(at)!r} cannot travel between ranks.")
        # It travels dense, and gets its own strides back on arrival.
        dense = (tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")).stride()
        if side := apart(tensor):
            device = tensor.device
        tensors.append(tensor)
        entries.append((side, ends[side], str(tensor.dtype)[6:], tuple(tensor.shape), dense, tensor.stride(), spread))
        ends[side] += _aligned(tensor.nbytes or 1)
    fields = entries, ends[0], packet[1:]
    plain = packet.form is None and all(entry[-1] is None for entry in entries)
    host = frame(pickle.dumps(fields) if plain else dumps(fields), *ends)
    rest = torch.empty(ends[1], dtype=torch.uint8, device=device) if device else None
    start = host.numel() - ends[0]
    for tensor, entry in zip(tensors, entries, strict=True):
        if entry[0] or not _is_plain_memory(tensor):
            _view(host, start, rest, entry).copy_(tensor)
        else:
            ctypes.memmove(host.data_ptr() + start + entry[1], tensor.data_ptr(), tensor.nbytes)
    return host, rest


def decode(host: Tensor, rest: Tensor | None, mesh: Any = None) -> Packet:
    entries, body, fields = pickle.loads(header_of(host))
    start = sizes(host)[0] - body
    tensors = []
    for entry in entries:
        tensor = _view(host, start, rest, entry)
        if entry[-2] != tensor.stride():
            tensor = strides.copy(tensor, entry[-2])
        if entry[-1] is not None:
            if mesh is None:
                raise Error("A DTensor can travel between ranks only in a world from fp.connect(mesh=...).")
            tensor = dtensors.join(tensor, entry[-1], mesh)
        tensors.append(tensor)
    return Packet(tuple(tensors), *fields)


def _is_plain_memory(tensor: Tensor) -> bool:
    """Autograd has tensors of zeros with no memory at all."""
    return tensor.is_contiguous() and tensor.data_ptr() != 0 and not tensor.is_conj() and not tensor.is_neg()


def _view(host: Tensor, start: int, rest: Tensor | None, entry: tuple[Any, ...]) -> Tensor:
    """A tensor on a buffer's memory. It is no view to autograd, so it may change without invalidating its fellows."""
    side, offset, name, shape, stride, _, _ = entry
    buffer, offset = (rest, offset) if side and rest is not None else (host, start + offset)
    dtype = getattr(torch, name)
    return buffer.new_empty(0, dtype=dtype).set_(buffer.untyped_storage(), offset // dtype.itemsize, shape, stride)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def on_device(tensor: Tensor) -> bool:
    return not tensor.is_cpu
