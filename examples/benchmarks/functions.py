"""What `pipe(...)` and its backward cost beside `value_and_grad` and `apply`: two CPU ranks' work, in one process."""

import argparse
import statistics
import time

import torch
from common import Allocations, problem

import fpipe as fp


def runners(world, width, layers, tokens, microbatches):
    stages, whole, batch = problem(width, layers, tokens, microbatches)
    pipe = fp.Pipeline(stages, fp.schedules.one_f_one_b(world.size, microbatches), world)
    params = pipe.shard(whole)
    tracked = fp.tree.map(lambda leaf: leaf.detach().requires_grad_(), params)
    return {
        "value_and_grad": lambda: pipe.value_and_grad(params, batch, key=0),
        "apply": lambda: pipe.apply(params, batch, key=0),
        "differentiated": lambda: torch.autograd.grad(pipe(tracked, batch, key=0), fp.tree.leaves(tracked)),
    }


def seconds(run):
    start = time.process_time()
    run()
    return time.process_time() - start


def operations(run):
    """Those of the matrix products."""
    with torch.profiler.profile(with_flops=True) as profile:
        run()
    return sum(event.flops for event in profile.key_averages() if "mm" in event.key)


def peak(run):
    run()
    with Allocations("cpu") as allocations:
        run()
    return allocations.peak / 2**20


def ratio(step, forwards, differentiated):
    return f"{differentiated / (step + forwards):.2f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["32,4,32", "128,4,128"], help="width, layers and tokens")
    torch.set_num_threads(1)
    sizes = parser.parse_args().sizes
    print("size | time and FLOPs, over value_and_grad plus apply | peak MiB at 8 and 64 microbatches")
    with fp.local(2) as world:
        for size in sizes:
            shape = list(map(int, size.split(",")))
            runs = runners(world, *shape, 8).values()
            rounds = [list(map(seconds, runs)) for _ in range(22)][2:]
            times = map(statistics.median, zip(*rounds, strict=True))
            peaks = [f"{peak(runners(world, *shape, count)['differentiated']):.2f}" for count in (8, 64)]
            print(size, ratio(*times), ratio(*map(operations, runs)), *peaks, sep=" | ")
