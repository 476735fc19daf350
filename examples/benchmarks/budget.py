"""The time of a step against its memory, on two ranks: `fp.plan` for a range of budgets, and the peer's schedules.

Memory is the measured peak of the fuller rank, with parameters and gradients. A budget's share says how far it lies
from the peak of 1F1B that recomputes every block to that of 1F1B that recomputes none.
"""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

from common import PEER, Allocations, device_for, launch, our_step, peer_step, problem, race
from torch import nn
from torch.utils.checkpoint import checkpoint

import fpipe as fp

MIB = 1 << 20
ALL, NONE = "1F1B, recomputing everything", "1F1B, recomputing nothing"


class Checkpointed(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = blocks

    def forward(self, h):
        for block in self.blocks:
            h = checkpoint(block, h, use_reentrant=False)
        return h


def size_of(tensors):
    return sum(tensor.nbytes for tensor in tensors)


def peak(world, step, resident):
    """The most bytes on any rank. What a first step leaves behind counts too."""
    with Allocations(world.device) as first:
        step()
    with Allocations(world.device) as second:
        step()
    return max(world.exchange(resident + first.held + second.peak))


def measure(world, options):
    """For each contender: its side, its peak and its seconds."""
    width, layers, tokens, microbatches = map(int, options.size.split(","))
    stages, params, batch = problem(width, layers, tokens, microbatches, world.device)
    data = size_of(batch.values())
    even = data + size_of(leaf for layer in params for leaf in layer.values()) // world.size
    named = partial(our_step, "one_f_one_b", params=params, batch=batch, world=world, microbatches=microbatches)
    steps = {("fpipe", ALL): named([replace(stage, remat=True) for stage in stages]), ("fpipe", NONE): named(stages)}
    for name in options.peers:
        steps["peer", name] = peer_step(name, params, batch, world, microbatches)
        steps["checkpointed", name] = peer_step(name, params, batch, world, microbatches, wrap=Checkpointed)
    peaks = {name: peak(world, step, even) for name, step in steps.items()}
    for share in options.shares:
        budget = peaks["fpipe", ALL] + share * (peaks["fpipe", NONE] - peaks["fpipe", ALL])
        pipe = fp.plan(stages, params, batch, world, microbatches=microbatches, device_memory=budget, optimizer=None)
        steps["plan", share] = partial(pipe.value_and_grad, pipe.shard(params), batch, key=0)
        peaks["plan", share] = peak(world, steps["plan", share], data + pipe.plan.memory[world.rank].parameters)
        if world.process == 0:
            figure = max(memory.peak for memory in pipe.plan.memory)
            print(f"A share of {share} is {budget / MIB:.1f} MiB, and the plan says {figure / MIB:.1f}:\n{pipe.plan}")
    times = race(steps, options.seconds, least=3, warm=0)
    return {name: (peaks[name] / MIB, times[name] * 1000) for name in steps}


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.4), layout="constrained")
    axes = figure.subplots()
    points = {side: {name: point for (own, name), point in results.items() if own == side} for side, _ in results}
    axes.plot(*zip(*sorted(points["plan"].values()), strict=True), "o-", color="#228833", label="fp.plan")
    axes.plot(*zip(*points["fpipe"].values(), strict=True), "D", color="#4477aa", label="fpipe's 1F1B")
    for (name, point), marker in zip(points.get("peer", {}).items(), "os^v<>P", strict=False):
        axes.plot(*point, marker, color="#777777", fillstyle="none", label=f"torch's {name}")
        axes.plot(*points["checkpointed"][name], marker, color="#cc6677", fillstyle="none")
    axes.set_title("Red: torch's schedules with every block checkpointed", color="#cc6677", fontsize=10)
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter("{x:.0f}")
        axis.set_minor_formatter("{x:.0f}")
    axes.set(xlabel="measured peak of the fuller rank (MiB)", ylabel="time of a step (ms)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.1)
    figure.legend(frameon=False, loc="outside right center", fontsize=9)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("size", nargs="?", default="128,12,128,8", metavar="WIDTH,LAYERS,TOKENS,MICROBATCHES")
    parser.add_argument("--shares", nargs="+", type=float, default=[0.1, 0.2, 0.4, 0.7, 1.5])
    parser.add_argument("--peers", nargs="*", default=list(PEER))
    parser.add_argument("--seconds", type=float, default=40)
    parser.add_argument("--plot", type=Path, default="budget.png", help="default: %(default)s")
    options = parser.parse_args()
    launch(2)
    with fp.connect(device=device_for(2)) as world:
        results = measure(world, options)
        if world.process == 0:
            for (side, name), (mib, ms) in results.items():
                print(f"{side} {name}: {mib:.1f} MiB, {ms:.0f} ms, {results['fpipe', ALL][1] / ms:.2f} times {ALL}")
            plot(results, options.plot)
