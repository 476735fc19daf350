"""The time to save and load a checkpoint, over that of the same code without checksums of the data.

    MALLOC_MMAP_THRESHOLD_=65536 torchrun --nproc-per-node 2 examples/benchmarks/checksums.py [FOLDER]

The two take turns at going first. Saves fsync their files, and loads read from the page cache. The variable
makes glibc give each load new pages, as at the start of a job, and not those that the previous load has freed.
"""

import statistics
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

from checkpoints import MODELS, model, seconds

import fpipe as fp
from fpipe.checkpoint import checksums

ORDERS = [(True, False), (False, True)] * 8


def compare(world, folder, count, size):
    pipe, params = model(world, count, size)

    def save(checked):
        with nullcontext() if checked else mock.patch.object(checksums, "of_chunks", lambda data: None):
            return seconds(world, lambda: pipe.save(folder / str(checked), params))

    def load(checked):
        return seconds(world, lambda: pipe.load(folder / str(checked), params))

    cells = []
    for call in save, load:
        rounds = [{checked: call(checked) for checked in order} for order in ORDERS]
        ratio = statistics.median(times[True] / times[False] for times in rounds)
        cells.append(f"{ratio:.2f} ({statistics.median(times[False] for times in rounds):.2f} s)")
    return " | ".join(cells)


if __name__ == "__main__":
    with fp.connect() as world, tempfile.TemporaryDirectory(dir=(sys.argv[1:] or ["."])[0]) as scratch:
        folder = Path(world.exchange(scratch)[0])
        rows = [f"| {name} | {compare(world, folder / name, *sizes)} |" for name, sizes in MODELS.items()]
        if world.process == 0:
            print("| Tree | Save | Load |", *rows, sep="\n")
