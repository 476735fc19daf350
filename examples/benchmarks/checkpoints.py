"""The time to save and load a checkpoint, over that of `torch.distributed.checkpoint`.

    torchrun --nproc-per-node 2 examples/benchmarks/checkpoints.py [FOLDER]

Both sides fsync their files, save over their previous checkpoint, and load from the page cache. The peer loads into
tensors that exist already, while fpipe makes new ones. The last columns have the time for which a save in the
background holds up its caller, in its call and its wait, over that of fpipe's blocking save.
"""

import statistics
import sys
import tempfile
import threading
import time
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

import fpipe as fp

MODELS = {"48 leaves of 12 MB": (48, 3 << 20), "600 leaves of 256 kB": (600, 1 << 16), "3,000 of 4 kB": (3000, 1024)}


def seconds(world, fn):
    world.exchange(None)
    start = time.perf_counter()
    result = fn()
    taken = max(world.exchange(time.perf_counter() - start))
    del result
    return taken


def model(world, count, size):
    stages = [fp.Stage(lambda *_: None, str(rank)) for rank in range(world.size)]
    pipe = fp.Pipeline(stages, fp.schedules.gpipe(world.size, 1), world)
    shapes = [{f"w{i}": torch.Size([size // 64, 64]) for i in range(count // world.size)} for _ in stages]
    return pipe, pipe.init(shapes, lambda path, tensor: tensor.uniform_())


def held_up(world, pipe, folder, params):
    handles = []
    call = seconds(world, lambda: handles.append(pipe.save(folder, params, background=True)))
    while any(thread.name == "fpipe save" for thread in threading.enumerate()):
        time.sleep(0.01)  # in place of training
    return call + seconds(world, handles[0].wait)


def compare(world, folder, count, size):
    pipe, params = model(world, count, size)
    own = {f"{world.process}.{name}": x for name, x in params[world.process].items()}
    calls = [
        lambda: pipe.save(folder / "fpipe", params),
        lambda: dcp.save(own, storage_writer=dcp.FileSystemWriter(folder / "peer", sync_files=True)),
        lambda: pipe.load(folder / "fpipe", params),
        lambda: dcp.load(own, checkpoint_id=folder / "peer"),
    ]
    background = partial(held_up, world, pipe, folder / "background", params)
    rounds = [[*(seconds(world, call) for call in calls), background()] for _ in range(11)]
    save, peer_save, load, peer_load, held = map(statistics.median, zip(*rounds[1:], strict=True))
    blocking = f"{save / peer_save:.2f} ({peer_save:.2f} s) | {load / peer_load:.2f} ({peer_load:.2f} s)"
    return f"{blocking} | {held / save:.2f} ({save:.2f} s) | {rounds[0][-1] / save:.2f}"


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)  # the peer warns of each overwrite
    with fp.connect() as world, tempfile.TemporaryDirectory(dir=(sys.argv[1:] or ["."])[0]) as scratch:
        folder = Path(world.exchange(scratch)[0])
        rows = [f"| {name} | {compare(world, folder / name, *sizes)} |" for name, sizes in MODELS.items()]
        if world.process == 0:
            print("| Tree | Save | Load | In the background | The first time |", *rows, sep="\n")
