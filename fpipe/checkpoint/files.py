"""Safetensors files, written durably and read a box at a time."""

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fpipe.checkpoint import checksums
from fpipe.checkpoint.blocks import Box, whole_box
from fpipe.checkpoint.checksums import Bytes
from fpipe.checkpoint.sources import Source, Targets, copy_in_range
from fpipe.errors import Error

STAGING_BYTES = 8 << 20


class Stored(NamedTuple):
    """A tensor whose bytes begin at `start` in `file`."""

    file: Path
    start: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    name: str

    @property
    def place(self) -> str:
        return f"{self.name!r} in {self.file}"

    def source(self) -> Source:
        return Source(self.shape, self.dtype, self.place, partial(read, self, whole_box(self.shape), None))


def contents(file: Path) -> dict[str, Stored]:
    """What a file holds. safetensors checks the header against the file's size, but does not give out positions."""
    try:
        with open(file, "rb") as stream, safe_open(file, "pt") as checked:
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            header.pop("__metadata__", None)
            examples = {entry["dtype"]: name for name, entry in header.items()}
            dtypes = {code: checked.get_tensor(name).dtype for code, name in examples.items()}
            start = stream.tell()
    except OSError as error:
        raise Error(f"Cannot read {file}: {error.strerror or error}.") from error
    except (SafetensorError, RuntimeError) as error:
        raise Error(f"{file} is truncated, damaged or not a safetensors file: {error}.") from error
    return {
        name: Stored(file, start + entry["data_offsets"][0], tuple(entry["shape"]), dtypes[entry["dtype"]], name)
        for name, entry in header.items()
    }


def read(stored: Stored, source: Box, expected: str | None, targets: Targets) -> None:
    """Copy to each target the elements that it shares with `stored`, which holds the box `source`.

    `expected` has the checksums that `write` returned, if there are any. Reading, unlike mapping, keeps the file's
    pages out of the process, so memory grows by the result alone.
    """
    with open(stored.file, "rb") as stream:
        reader = _TensorReader(stream, stored, expected)
        for target, into in targets:
            common = source.overlap(target)
            part = torch.atleast_1d(into if common == target else into[common.within(target)])
            reader.copy(0, stored.shape[1:], common.within(source) or (slice(0, 1),), part)


@dataclass
class _TensorReader:
    """Reads parts of one stored tensor. Positions are in bytes from the tensor's start."""

    stream: BufferedReader
    stored: Stored
    expected: str | None
    latest: dict[int, Bytes] = field(default_factory=dict)  # the last chunk read in part, which the next box shares

    def copy(self, start: int, row_shape: tuple[int, ...], index: Sequence[slice], into: Tensor) -> None:
        """Set `into` to `x[index]`, where `x` begins at `start` and has rows of `row_shape`."""
        (rows, *columns), dtype = index, self.stored.dtype
        row_bytes = math.prod(row_shape) * dtype.itemsize
        start += rows.start * row_bytes
        if into.is_cpu and into.is_contiguous() and into.dtype == dtype and into.shape[1:] == row_shape:
            self._fill(start, _bytes_of(into))
        elif row_shape and (len(into) == 1 or row_bytes > STAGING_BYTES):
            for number in range(len(into)):
                self.copy(start + number * row_bytes, row_shape[1:], columns, into[number])
        else:
            for part in into.split(max(STAGING_BYTES // row_bytes, 1)):
                staged = torch.empty(len(part), *row_shape, dtype=dtype, device="cpu")
                self._fill(start, _bytes_of(staged))
                copy_in_range(staged[:, *columns], part, self.stored.place)
                start += staged.nbytes

    def _fill(self, start: int, buffer: Bytes) -> None:
        """Fetch the bytes from `start` on. Each chunk that they touch is fetched whole, so that it can be checked."""
        if self.expected is None:
            self._fetch(start, buffer)
            return
        stop, total = start + len(buffer), math.prod(self.stored.shape) * self.stored.dtype.itemsize
        for first in range(start - start % checksums.CHUNK_BYTES, stop, checksums.CHUNK_BYTES):
            last = min(first + checksums.CHUNK_BYTES, total)
            if start <= first and last <= stop:
                self._fetch(first, buffer[first - start : last - start])
                continue
            if first not in self.latest:
                self.latest = {first: self._fetch(first, np.empty(last - first, np.uint8))}
            low, high = max(first, start), min(last, stop)
            buffer[low - start : high - start] = self.latest[first][low - first : high - first]

    def _fetch(self, start: int, buffer: Bytes) -> Bytes:
        self.stream.seek(self.stored.start + start)
        if self.stream.readinto(buffer.data) != len(buffer):
            raise Error(f"{self.stored.file} was truncated while it was being read.")
        if self.expected is not None and checksums.of_chunk(buffer) != checksums.pick(self.expected, start):
            raise Error(
                f"{self.stored.file} is damaged: bytes {start} to {start + len(buffer)} of {self.stored.name!r} do "
                "not match their checksum. Restore the file from a copy, or load another checkpoint."
            )
        return buffer


def _bytes_of(x: Tensor) -> Bytes:
    """The memory of a contiguous tensor on the CPU."""
    return x.as_strided([x.numel()], [1]).view(torch.uint8).numpy()


class Inline(Executor):
    """Starts no thread. Python refuses pools their work once the process has begun to exit."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        done: Future[Any] = Future()
        done.set_result(fn(*args, **kwargs))
        return done


def storable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Tensors of any device and layout, which may overlap, as safetensors takes them."""
    plain = {name: x.detach().cpu().resolve_conj().resolve_neg().contiguous() for name, x in tensors.items()}
    end = 0
    for name, x in sorted(plain.items(), key=lambda item: item[1].data_ptr()):
        if x.data_ptr() < end:
            plain[name] = x.clone()
        end = max(end, x.data_ptr() + x.nbytes)
    return plain


def write(file: Path, tensors: dict[str, Tensor], helpers: Executor) -> dict[str, str]:
    """Write any tensors, and return their checksums. `sync` comes next."""
    plain = storable(tensors)
    memory = {name: _bytes_of(x) for name, x in plain.items()}
    sums = helpers.submit(lambda: {name: checksums.of_chunks(data) for name, data in memory.items()})
    save_file(plain, file)
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors ignores the umask
    return sums.result()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
