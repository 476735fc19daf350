"""What `pipe(...)` and its backward cost on two ranks, beside `value_and_grad` and the forwards alone."""

import argparse

import torch
from common import Allocations, device_for, launch, problem, race

import fpipe as fp


def runners(world, width, layers, tokens, microbatches):
    stages, whole, batch = problem(width, layers, tokens, microbatches, world.device)
    pipe = fp.Pipeline(stages, fp.schedules.one_f_one_b(world.size, microbatches), world)
    params = pipe.shard(whole)
    tracked = fp.tree.map(lambda leaf: leaf.detach().requires_grad_(), params)
    return {
        "step": lambda: pipe.value_and_grad(params, batch, key=0),
        "forwards": lambda: pipe.apply(params, batch, key=0),
        "call": lambda: torch.autograd.grad(pipe(tracked, batch, key=0), fp.tree.leaves(tracked)),
    }


def peak(world, run):
    run()
    with Allocations(world.device) as allocations:
        run()
    return max(world.exchange(allocations.peak)) / 2**20


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", nargs=3, type=int, default=[128, 4, 128], metavar=("WIDTH", "LAYERS", "TOKENS"))
    parser.add_argument("--seconds", type=float, default=5)
    options = parser.parse_args()
    launch(2)
    with fp.connect(device=device_for(2)) as world:
        times = race(runners(world, *options.size, 8), options.seconds)
        peaks = {count: peak(world, runners(world, *options.size, count)["call"]) for count in (8, 64)}
        if world.process == 0:
            print(", ".join(f"{name} {seconds * 1e3:.1f} ms" for name, seconds in times.items()))
            ratio = times["call"] / (times["step"] + times["forwards"])
            print(f"the call and its backward, over a step and the forwards: {ratio:.3f}")
            print(", ".join(f"peak with {count} microbatches {size:.2f} MiB" for count, size in peaks.items()))
