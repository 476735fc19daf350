"""`fp.plan` on two ranks, for a language model with a heavy head: its time, its prediction, and the even cuts."""

import argparse
import time
from functools import partial

import torch
import torch.nn.functional as F
from common import block, block_params, device_for, launch, race

import fpipe as fp

SIZES = ["256,8,16384,128,8", "128,12,16384,64,16"]


def embed(table, _, batch):
    return F.embedding(batch["tokens"], table)


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")


def head(table, h, batch):
    return fp.Mean(cross_entropy(F.linear(h, table), batch["labels"]), batch["labels"].numel())


def language_model(width, layers, vocabulary, tied=False):
    torch.manual_seed(0)
    params = {name: torch.randn(vocabulary, width) * 0.02 for name in (["wte"] if tied else ["wte", "head"])}
    params["blocks"] = [block_params(width) for _ in range(layers)]
    blocks = [fp.Stage(block, f"blocks.{layer}") for layer in range(layers)]
    return [fp.Stage(embed, "wte"), *blocks, fp.Stage(head, "wte" if tied else "head")], params


def compare(world, size, options):
    width, layers, vocabulary, tokens, microbatches = map(int, size.split(","))
    stages, params = language_model(width, layers, vocabulary, options.tied)
    batch = {name: torch.randint(vocabulary, (microbatches, tokens)) for name in ("tokens", "labels")}
    plan = partial(fp.plan, stages, params, batch, world, microbatches=microbatches, jit=options.jit)
    start = time.perf_counter()
    plans = {"plan": plan()}
    planning = time.perf_counter() - start
    pipes = plans | {
        name: fp.Pipeline(stages, fp.schedules.BY_NAME[name](world.size, microbatches), world, jit=options.jit)
        for name in ("one_f_one_b", "zbv")
    }
    steps = {name: partial(pipe.value_and_grad, pipe.shard(params), batch, key=0) for name, pipe in pipes.items()}
    times = race(steps, options.seconds, least=3, warm=1)
    if world.process == 0:
        print(f"width, layers, vocabulary, tokens, microbatches = {size}: planning took {planning:.1f} s")
        for name, seconds in times.items():
            if name in plans:
                error = plans[name].plan.seconds / seconds - 1
                print(f"{name}: {seconds * 1e3:.1f} ms, predicted {error:+.1%}\n{plans[name].plan}")
            else:
                print(f"even cut under {name}: {seconds * 1e3:.1f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=SIZES, metavar="WIDTH,LAYERS,VOCABULARY,TOKENS,MICROBATCHES")
    parser.add_argument("--seconds", type=float, default=12, help="for each size")
    parser.add_argument("--tied", action="store_true", help="one table for the embedding and the head")
    parser.add_argument("--jit", action="store_true")
    options = parser.parse_args()
    launch(2)
    with fp.connect(device=device_for(2)) as world:
        for size in options.sizes:
            compare(world, size, options)
