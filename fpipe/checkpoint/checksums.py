"""Checksums of stored bytes, one for each chunk, so that a part of a tensor can be checked without the rest."""

import numpy as np
import xxhash
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

CHUNK_BYTES = 256 << 10
DIGITS = 16


def of_chunk(chunk: Bytes) -> str:
    """Its 64-bit XXH3. zlib's CRC-32 would add 40% to a load."""
    return xxhash.xxh3_64_hexdigest(chunk.data)


def of_chunks(data: Bytes) -> str:
    """The checksums of all chunks, joined."""
    return "".join(of_chunk(data[start : start + CHUNK_BYTES]) for start in range(0, len(data), CHUNK_BYTES))


def pick(joined: str, start: int) -> str:
    """Of the joined checksums, that of the chunk that begins at byte `start`."""
    first = start // CHUNK_BYTES * DIGITS
    return joined[first : first + DIGITS]
