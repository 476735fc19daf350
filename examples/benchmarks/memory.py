"""Peak activation memory of a two-rank ZB-V step, beside the peer: all tensors but parameters and their gradients."""

import argparse
from functools import partial

from common import Allocations, device_for, launch, our_step, peer_step, problem

import fpipe as fp

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sizes", nargs="*", default=["128,8,64,32", "256,8,128,32"], metavar="WIDTH,LAYERS,TOKENS,MICROBATCHES"
    )
    options = parser.parse_args()
    launch(2)
    with fp.connect(device=device_for(2)) as world:
        for size in options.sizes:
            width, layers, tokens, microbatches = map(int, size.split(","))
            stages, params, batch = problem(width, layers, tokens, microbatches, world.device)
            share = sum(leaf.nbytes for layer in params for leaf in layer.values()) // world.size
            ours = partial(our_step, "zbv", stages, params, batch, world, microbatches)
            steps = {
                "peer": peer_step("zbv", params, batch, world, microbatches),
                "eager": ours(),
                "jit": ours(jit=True),
            }
            peaks = {}
            for name, step in steps.items():
                with Allocations(world.device) as first:  # What a first step leaves, such as buffers, counts too.
                    step()
                with Allocations(world.device) as second:
                    step()
                peaks[name] = max(world.exchange(first.held + second.peak - share))
            if world.process == 0:
                cells = (f"{name} {peak / 2**20:.1f} MiB ({peak / peaks['peer']:.2f})" for name, peak in peaks.items())
                print(f"width, layers, tokens, microbatches = {size}: {', '.join(cells)}")
