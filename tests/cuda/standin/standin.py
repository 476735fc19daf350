"""What tests and benchmarks can ask of the stand-in. README.md describes it."""

import ctypes

import torch

library = ctypes.CDLL("libcuda.so.1")
library.standin_count.restype = ctypes.c_long

COUNTERS = "syncs", "launches", "bytes_to_device", "device_copies", "opened", "aborted", "closed", "sends"


def counts(since=None):
    """What this process has done so far, or since an earlier result. Three of them count communicators."""
    return {name: library.standin_count(number) - (since or {}).get(name, 0) for number, name in enumerate(COUNTERS)}


def most_blocks_of_a_receive():
    """The most thread blocks that NCCL was allowed for any receive so far."""
    return library.standin_most_blocks_of_a_receive()


def drain():
    """Wait for the current stream, without counting that as a synchronisation."""
    library.standin_drain(_current_stream())


def occupy(seconds):
    """Keep the current stream busy, as a long kernel would."""
    library.standin_occupy(_current_stream(), ctypes.c_double(seconds))


def _current_stream():
    return ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
