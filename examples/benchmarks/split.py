"""The split backward of two transformer blocks: its time over plain autograd's, and what it holds between I and W."""

import argparse

import torch
from common import Allocations, block, block_params, device_for, race
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight

import fpipe as fp
from fpipe.core.packets import Packet
from fpipe.jit import Tracer
from fpipe.vjp.segments import Backward, Bound, MicrobatchContext
from fpipe.vjp.sums import GradAccumulator

LAYERS = 2


def blocks(params, h, _=None):
    for layer in params:
        h = block(layer, h)
    return h


def compare(width, tokens, device, seconds, compile_too):
    params = [block_params(width, device) for _ in range(LAYERS)]
    totals = [{name: torch.zeros_like(leaf) for name, leaf in layer.items()} for layer in params]
    weights = [leaf.requires_grad_() for layer in params for leaf in layer.values()]
    x, dy = torch.randn(2, 1, tokens, width, device=device)

    # Each of these runs F and I, and returns W. All add to gradients that exist already.
    def plain(fn=blocks):
        fn(params, x.clone().requires_grad_()).backward(dy.clone())

    def peer():
        h = x.clone().requires_grad_()
        _, groups = stage_backward_input([blocks(params, h)], [dy.clone()], [h], iter(weights))
        return lambda: stage_backward_weight(iter(weights), groups)

    def eager():
        _, weight_vjp = fp.split_vjp(blocks, params, x.clone())[1](dy.clone())
        return lambda: weight_vjp(into=totals)

    def traced(option):
        own = [{name: leaf.detach().requires_grad_() for name, leaf in layer.items()} for layer in params]
        bound = Bound(0, fp.Stage(blocks), own, tuple(leaf for layer in own for leaf in layer.values()), False)
        segment, sums = Tracer()([bound], option), GradAccumulator()

        @torch.no_grad()
        def halves():
            _, input_pass = segment(
                Packet((x.clone(),), None, (0,)), MicrobatchContext(None, Backward.SPLIT, (), (0, 0, 0)), {}
            )
            _, weight_pass = input_pass([dy.clone()], sums)
            return torch.no_grad()(lambda: weight_pass(sums))

        return halves

    splits = {"peer": peer, "eager": eager, "jit": traced(True)}
    runners = {"plain": plain}
    if compile_too:
        splits |= {option: traced(option) for option in ("inductor", "cudagraphs")}
        compiled = torch.compile(blocks, dynamic=False)
        runners["compiled, unsplit"] = lambda: plain(compiled)
    times = race(runners | {name: lambda split=split: split()() for name, split in splits.items()}, seconds)
    held = {}
    for name, split in splits.items():
        with Allocations(device) as allocations:
            finish = split()
        finish()
        held[name] = allocations.held / x.nbytes / LAYERS
    print(f"width {width}, {tokens} tokens, {device}: plain autograd takes {times['plain'] * 1e3:.2f} ms")
    for name in list(times)[1:]:
        memory = (
            f", holds {held[name]:.1f} hidden states a layer ({held[name] / held['peer']:.2f})" if name in held else ""
        )
        print(f"  {name:>18}: {times[name] / times['plain']:.2f} times that{memory}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=6)
    parser.add_argument("sizes", nargs="*", default=["64,32", "256,128", "768,128"], metavar="WIDTH,TOKENS")
    parser.add_argument("--quick", action="store_true", help="on a GPU, leave out the modes that Inductor compiles")
    options = parser.parse_args()
    torch.set_num_threads(1)
    device = device_for(1)
    for size in options.sizes:
        compare(*map(int, size.split(",")), device, options.seconds, device == "cuda" and not options.quick)
