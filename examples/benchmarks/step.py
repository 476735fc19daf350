"""A two-rank step on transformer blocks: the peer's schedules, ours, and the floor, taking turns in one run."""

import argparse
import json
from pathlib import Path

import torch
import torch.nn.functional as F
from common import PEER, Block, device_for, launch, our_step, peer_step, problem, race

import fpipe as fp

SIZES = ["32,4,16,16", "64,8,32,8", "128,8,64,8", "256,8,128,4", "768,4,128,4"]
OURS = ["one_f_one_b", "zb_h1", "zb_h2", "interleaved_zb", "zbv", "dualpipe_v", "plan"]


def floor(params, batch):
    """Half of the layers on all microbatches, under plain autograd, with no communication."""
    half = torch.nn.Sequential(*map(Block, params[: len(params) // 2]))

    def step():
        for x, y in zip(batch["x"].split(1), batch["y"].split(1), strict=True):
            F.mse_loss(half(x), y).backward()
        half.zero_grad()

    return step


def compare(world, size, options):
    width, layers, tokens, microbatches = map(int, size.split(","))
    stages, params, batch = problem(width, layers, tokens, microbatches, world.device)
    runners = {("floor", ""): floor(params, batch)}
    runners |= {("peer", name): peer_step(name, params, batch, world, microbatches) for name in options.peer}
    for mode in options.modes:
        jit = {"eager": False, "jit": True}.get(mode, mode)
        runners |= {
            (mode, name): our_step(name, stages, params, batch, world, microbatches, jit=jit) for name in options.ours
        }
    losses, (loss, _) = runners["peer", "zbv"](), runners[options.modes[-1], "zbv"]()
    if losses:
        torch.testing.assert_close(torch.stack(losses).mean(), loss)
    times = race(runners, options.seconds, least=options.rounds, warm=1)
    result = {}
    for (side, name), seconds in times.items():
        result.setdefault(side, {})[name] = seconds
    return result


def report(size, result):
    peer = result["peer"]
    print(f"width, layers, tokens, microbatches = {size}: the floor is {result['floor'][''] * 1e3:.1f} ms")
    for side, times in list(result.items())[1:]:
        ratios = f"{min(peer.values()) / min(times.values()):.2f} / {peer['zbv'] / times['zbv']:.2f}"
        listed = ", ".join(f"{name} {seconds * 1e3:.1f}" for name, seconds in times.items())
        print(f"  {side:>6}: {'peer over this' if side == 'peer' else ratios:14}  {listed}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=SIZES, metavar="WIDTH,LAYERS,TOKENS,MICROBATCHES")
    parser.add_argument("--seconds", type=float, default=20, help="for each size")
    parser.add_argument("--rounds", type=int, default=5, help="at least")
    parser.add_argument("--peer", nargs="+", default=list(PEER))
    parser.add_argument("--ours", nargs="+", default=OURS)
    parser.add_argument("--modes", nargs="+", default=["eager", "jit"], help="eager, jit, inductor or cudagraphs")
    parser.add_argument("--json", type=Path, help="add the times to this file")
    options = parser.parse_args()
    launch(2)
    with fp.connect(device=device_for(2)) as world:
        for size in options.sizes:
            result = compare(world, size, options)
            if world.process == 0:
                report(size, result)
                if options.json:
                    earlier = json.loads(options.json.read_text()) if options.json.exists() else {}
                    options.json.write_text(json.dumps(earlier | {size: result}))
