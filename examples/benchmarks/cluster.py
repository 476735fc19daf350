"""Plans a Llama of 70 billion parameters for a cluster that is not here, and reports what the planning took."""

import argparse
import resource
import time

import torch
import torch.nn.functional as F

import fpipe as fp

WIDTH, HIDDEN, KEYS, HEAD, VOCABULARY, LAYERS = 8192, 28672, 1024, 128, 128256, 80
GPU = fp.Hardware(flops=6e14, memory=80e9, memory_bandwidth=2.5e12, bandwidth=4e10, latency=1e-5)


def embed(table, _, tokens):
    return F.embedding(tokens, table)


def block(p, h, _):
    x = F.rms_norm(h, (WIDTH,), p["norm1"])
    q, k, v = (F.linear(x, p[name]).unflatten(-1, (-1, HEAD)).transpose(1, 2) for name in "qkv")
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    h = h + F.linear(mixed.transpose(1, 2).flatten(2), p["out"])
    x = F.rms_norm(h, (WIDTH,), p["norm2"])
    return h + F.linear(F.silu(F.linear(x, p["gate"])) * F.linear(x, p["up"]), p["down"])


def head(table, h, tokens):
    logits = F.linear(h, table).flatten(0, 1).float()
    return fp.Mean(F.cross_entropy(logits, tokens.flatten(), reduction="sum"), tokens.numel())


def meta(shapes):
    return {name: torch.empty(shape, dtype=torch.bfloat16, device="meta") for name, shape in shapes.items()}


def llama():
    shapes = {"q": (WIDTH, WIDTH), "k": (KEYS, WIDTH), "v": (KEYS, WIDTH), "out": (WIDTH, WIDTH), "norm1": (WIDTH,)}
    shapes |= {"gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN), "norm2": (WIDTH,)}
    params = meta(dict.fromkeys(["wte", "head"], (VOCABULARY, WIDTH)))
    blocks = [fp.Stage(block, f"blocks.{layer}") for layer in range(LAYERS)]
    stages = [fp.Stage(embed, "wte"), *blocks, fp.Stage(head, "head")]
    return stages, params | {"blocks": [meta(shapes) for _ in blocks]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=64)
    parser.add_argument("--replicas", type=int, default=1, help="with sharded parameters")
    parser.add_argument("--microbatches", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=4096)
    options = parser.parse_args()
    batch = torch.randint(VOCABULARY, (options.replicas * options.microbatches, options.tokens))
    start = time.process_time()
    with fp.local(options.ranks, replicas=options.replicas) as cluster:
        print(fp.plan(*llama(), batch, cluster, microbatches=options.microbatches, sharded=True, hardware=GPU).plan)
    most = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"Planning took {time.process_time() - start:.0f} s of one core, and the process {most:.2f} GiB.")
