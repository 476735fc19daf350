"""How far a process's resident memory rises while it gets its parameters, over the size of its share. Linux only.

torchrun --nproc-per-node 4 examples/benchmarks/startup.py
"""

import ctypes
import re
import tempfile
from pathlib import Path

import optree
import torch
from safetensors.torch import save_file

import fpipe as fp

WIDTH, BLOCKS = 1024, 16
BLOCK = {"qkv": (3 * WIDTH, WIDTH), "out": (WIDTH, WIDTH), "up": (4 * WIDTH, WIDTH), "down": (WIDTH, 4 * WIDTH)}
SHAPES = {f"{at}.{name}": shape for at in range(BLOCKS) for name, shape in BLOCK.items()}


def tensors(make, **options):
    return {path: make(shape, **options) for path, shape in SHAPES.items()}


def status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_over_share(fn):
    ctypes.CDLL(None).malloc_trim(0)  # else what an earlier case freed would hide a rise
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = status("VmRSS")
    params = fn()
    return (status("VmHWM") - before) / sum(x.nbytes for x in optree.tree_leaves(params))


def measure(world, folder):
    stages = [fp.Stage(lambda *_: None, str(at)) for at in range(BLOCKS)]
    pipe = fp.Pipeline(stages, fp.schedules.gpipe(world.size, 1), world, sharded=world.replicas > 1)
    shapes = tensors(torch.empty, device="meta")
    pipe.save(folder / "run", pipe.init(shapes, lambda path, x: x.zero_()))
    cases = {
        "`pipe.init` from an initialiser": lambda: pipe.init(shapes, lambda path, x: x.normal_()),
        "`pipe.init` from a bfloat16 file": lambda: pipe.init(shapes, folder),
        "`pipe.load`": lambda: pipe.load(folder / "run", pipe.shard(shapes)),
        "`pipe.shard` of the whole model": lambda: pipe.shard(tensors(torch.ones)),
    }
    return {name: max(world.exchange(peak_over_share(case))) for name, case in cases.items()}


if __name__ == "__main__":
    with fp.connect(device="cpu") as world, tempfile.TemporaryDirectory(dir=".") as scratch:
        if world.process == 0:
            save_file(tensors(torch.ones, dtype=torch.bfloat16), Path(scratch, "model.safetensors"))
        folder = Path(world.exchange(scratch)[0])
        plain = measure(world, folder)
        with fp.connect(device="cpu", replicas=2) as pairs:
            sharded = measure(pairs, folder)
        if world.process == 0:
            print(f"| Source | {world.size} ranks | {pairs.size} ranks, 2 replicas, sharded |")
            print(*(f"| {name} | {plain[name]:.2f} | {sharded[name]:.2f} |" for name in plain), sep="\n")
