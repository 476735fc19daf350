"""Train a small byte-level GPT, written as pure functions, on a zero-bubble pipeline.

torchrun --nproc-per-node 2 examples/train_gpt.py
python examples/train_gpt.py --text book.txt
python examples/train_gpt.py --context 1024 --batch 1 --max-tokens 256

It needs einops: `pip install '.[examples]'` in the checkout.
"""

import argparse
import os
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from einops import rearrange

import fpipe as fp

HEAD = 32  # the width of one attention head


def embed(p, _, batch):
    return F.embedding(batch["input_ids"], p["wte"]) + F.embedding(batch["position_ids"], p["wpe"])


def block(p, h, _, past):
    """`past` has the keys and values of the row's earlier pieces, or is None."""
    qkv = F.linear(F.rms_norm(h, h.shape[-1:], p["norm1"]), p["qkv"])
    q, k, v = rearrange(qkv, "b t (three head d) -> three b head t d", three=3, d=HEAD)
    mixed, past = fp.layers.attention(q, k, v, past)
    h = h + F.linear(rearrange(mixed, "b head t d -> b t (head d)"), p["out"])
    return h + F.linear(F.gelu(F.linear(F.rms_norm(h, h.shape[-1:], p["norm2"]), p["up"])), p["down"]), past


def logits(p, h):
    return F.linear(F.rms_norm(h, h.shape[-1:], p["norm"]), p["wte"])


def head(p, h, batch):
    h = h.flatten(0, 1)
    if "terms" in batch:  # from fp.pack
        h, labels = h[batch["terms"]["index"]], batch["terms"]["label"]
    else:
        labels = batch["labels"].flatten()
    return fp.Mean(F.cross_entropy(logits(p, h), labels, reduction="sum"), len(labels))


def model(width, layers, context):
    """The stages, and the shapes of their parameters. The first and the last stage both name "wte", which ties it."""
    layer = {"norm1": [width], "qkv": [3 * width, width], "out": [width, width]}
    layer |= {"norm2": [width], "up": [4 * width, width], "down": [width, 4 * width]}
    shapes = {"wte": [256, width], "wpe": [context, width], "norm": [width]}
    shapes |= {f"blocks.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    stages = [
        fp.Stage(embed, {"wte": "wte", "wpe": "wpe"}),
        *(fp.Stage(block, f"blocks.{i}", carry=True) for i in range(layers)),
        fp.Stage(head, {"wte": "wte", "norm": "norm"}),
    ]
    return stages, {path: torch.Size(shape) for path, shape in shapes.items()}


def initialise(path, tensor):
    return tensor.fill_(1) if tensor.ndim == 1 else tensor.normal_(std=0.04)


def inputs(tokens):
    return {"input_ids": tokens, "position_ids": torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)}


def batch_of(data, options, step, replica):
    """Seeded by the step, so that all ranks of a replica draw the same batch."""
    generator = torch.Generator().manual_seed(step * 1009 + replica)
    starts = torch.randint(len(data) - options.context, (options.batch, 1), generator=generator)
    window = data[starts + torch.arange(options.context + 1)].long()
    if options.max_tokens:
        return fp.pack([{"input_ids": row} for row in window], max_tokens=options.max_tokens, width=options.width)
    return inputs(window[:, :-1]) | {"labels": window[:, 1:]}


@torch.no_grad()
def sample(params, options, prompt, length):
    """The stages are ordinary functions, so the gathered model needs no pipeline."""
    names = [name.removeprefix("blocks.0.") for name in params if name.startswith("blocks.0.")]
    layers = [{name: params[f"blocks.{i}.{name}"] for name in names} for i in range(options.layers)]
    tokens = prompt.long().to(params["wte"].device)[None]
    torch.manual_seed(0)
    for _ in range(length):
        h = embed(params, None, inputs(tokens[:, -options.context :]))
        for layer in layers:
            h, _ = block(layer, h, None, None)
        tokens = torch.cat([tokens, torch.multinomial((logits(params, h[:, -1]) / 0.6).softmax(-1), 1)], 1)
    return bytes(tokens[0].tolist()).decode(errors="replace")


def train(world, data, options):
    stages, shapes = model(options.width, options.layers, options.context)
    schedule = fp.schedules.BY_NAME[options.schedule](world.size, options.microbatches)
    pipe = fp.Pipeline(stages, schedule, world, jit=options.jit)
    params = pipe.init(shapes, initialise)
    rate = fp.optim.warmup_cosine(4e-3, options.steps // 10, options.steps)
    optimizer = fp.optim.adamw(rate, weight_decay=0.01, clip=1.0, norm=pipe.global_norm, donate=True)
    state = optimizer.init(params)
    if world.process == 0:
        print(f"{options.schedule} on {world.device.type}: ranks={world.size}, replicas={world.replicas}")
    start, shown = time.perf_counter(), 0
    for step in range(1, options.steps + 1):
        loss, grads = pipe.value_and_grad(params, batch_of(data, options, step, world.replica), key=step)
        params, state = optimizer.update(grads, state, params)
        if world.process == 0 and (step in (1, options.steps) or step % 25 == 0):
            speed = (step - shown) * world.replicas * options.batch * options.context / (time.perf_counter() - start)
            print(f"step {step:4}/{options.steps}  loss {loss:.4f}  {speed:7,.0f} tokens/s", flush=True)
            start, shown = time.perf_counter(), step
    whole = pipe.gather(params)
    if world.process == 0:
        print(f"\n{sample(whole, options, data[:4], options.sample)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, help="a file to learn from (default: Python's help topics)")
    parser.add_argument("--schedule", default="zbv", choices=fp.schedules.BY_NAME)
    parser.add_argument("--jit", action="store_true", help="trace the stages")
    parser.add_argument("--max-tokens", type=int, help="let fp.pack make microbatches of this size, cutting long rows")
    parser.add_argument("--device", help="cpu or cuda (default: a GPU for each rank, if this host has that many)")
    counts = {"steps": 500, "batch": 16, "microbatches": 4, "context": 64, "width": 96, "layers": 6, "replicas": 1}
    for name, default in (counts | {"sample": 300}).items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    options = parser.parse_args()
    if options.width % HEAD:
        parser.error(f"--width must be a multiple of {HEAD}")
    try:
        text = options.text.read_bytes() if options.text else "\n".join(dict.fromkeys(topics.values())).encode()
    except OSError as error:
        parser.error(str(error))
    if len(text) <= options.context:
        parser.error(f"the text has {len(text)} bytes, and needs more than --context, {options.context}")
    enough = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    try:
        with fp.connect(replicas=options.replicas, device=options.device or ("cuda" if enough else "cpu")) as world:
            train(world, torch.frombuffer(bytearray(text), dtype=torch.uint8), options)
    except fp.Error as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
