"""Safetensors files, written durably and read a box at a time."""

import json
import math
import os
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fpipe.errors import Error
from fpipe.storage.blocks import Box

STAGING_BYTES = 8 << 20


class Stored(NamedTuple):
    """A tensor whose bytes begin at `start` in `file`."""

    file: Path
    start: int
    shape: tuple[int, ...]
    dtype: torch.dtype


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
    except SafetensorError as error:
        raise Error(f"{file} is truncated, damaged or not a safetensors file: {error}.") from error
    return {
        name: Stored(file, start + entry["data_offsets"][0], tuple(entry["shape"]), dtypes[entry["dtype"]])
        for name, entry in header.items()
    }


def read(stored: Stored, source: Box, target: Box, into: Tensor) -> None:
    """Copy the elements that two boxes share from `stored`, which holds `source`, to `into`, which holds `target`.

    Reading, unlike mapping, keeps the file's pages out of the process, so memory grows by the result alone.
    """
    common = source.overlap(target)
    into = torch.atleast_1d(into if common == target else into[common.within(target)])
    rows, *columns = common.within(source) or (slice(0, 1),)
    row_bytes = math.prod(stored.shape[1:]) * stored.dtype.itemsize
    with open(stored.file, "rb") as stream:

        def fill(tensor: Tensor) -> Tensor:
            if (
                stream.readinto(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data)
                != tensor.nbytes
            ):
                raise Error(f"{stored.file} was truncated while it was being read.")
            return tensor

        stream.seek(stored.start + rows.start * row_bytes)
        if into.is_cpu and into.is_contiguous() and into.dtype == stored.dtype and into.shape[1:] == stored.shape[1:]:
            fill(into)
        else:
            for part in into.split(max(STAGING_BYTES // row_bytes, 1)):
                staged = torch.empty(len(part), *stored.shape[1:], dtype=stored.dtype, device="cpu")
                part.copy_(fill(staged)[:, *columns])


def write(file: Path, tensors: dict[str, Tensor]) -> None:
    """Write tensors of any device and layout, which may overlap. `sync` makes the file durable."""
    plain = {name: x.detach().cpu().resolve_conj().resolve_neg().contiguous() for name, x in tensors.items()}
    end = 0
    for name, x in sorted(plain.items(), key=lambda item: item[1].data_ptr()):
        if x.data_ptr() < end:
            plain[name] = x.clone()
        end = max(end, x.data_ptr() + x.nbytes)
    save_file(plain, file)
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors ignores the umask


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
