"""Checksums of stored bytes, one for each chunk, so that a part of a tensor can be checked without the rest."""

import zlib

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

CHUNK_BYTES = 256 << 10
DIGITS = 8
_ROW_WORDS = 509  # a prime, so that pages or tensor rows that change places land in other columns


def of_chunk(chunk: Bytes) -> str:
    """The CRC-32 of the column sums of the chunk's 64-bit words, followed by the bytes that fill no row.

    A CRC-32 of all the bytes would add 40% to a load. The sums run at the speed of memory.
    """
    end = len(chunk) - len(chunk) % (8 * _ROW_WORDS)
    sums = chunk[:end].view("<u8").reshape(-1, _ROW_WORDS).sum(0).data if end else b""
    return f"{zlib.crc32(chunk[end:].data, zlib.crc32(sums)):0{DIGITS}x}"


def of_chunks(data: Bytes) -> str:
    """The checksums of all chunks, joined."""
    return "".join(of_chunk(data[start : start + CHUNK_BYTES]) for start in range(0, len(data), CHUNK_BYTES))


def pick(joined: str, start: int) -> str:
    """Of the joined checksums, that of the chunk that begins at byte `start`."""
    first = start // CHUNK_BYTES * DIGITS
    return joined[first : first + DIGITS]
