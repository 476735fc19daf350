"""The time of one `fp.optim` update over that of the fused `torch.optim` step, taken in turns."""

import statistics
import time
from functools import partial

import torch

from fpipe import optim


def transformer(layers, width):
    block = {"qkv": (3 * width, width), "out": (width, width), "up": (4 * width, width), "down": (width, 4 * width)}
    block |= {f"{name}_bias": shape[:1] for name, shape in block.items()} | {f"norm{i}": (width,) for i in range(4)}
    return {f"blocks.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}


MODELS = {
    "4 blocks of width 768": transformer(4, 768),
    "12 blocks of width 256": transformer(12, 256),
    "250 blocks of width 64": transformer(250, 64),
    "4,000 leaves of 64": {f"leaf{i}": (64,) for i in range(4000)},
}


def plain(leaves, algorithm=torch.optim.AdamW, clip=None, **options):
    peer = algorithm(leaves, 1e-3, fused=True, **options)

    def step():
        if clip:
            torch.nn.utils.clip_grad_norm_(leaves, clip, foreach=True)
        peer.step()

    return step


def with_masters(leaves):
    """The usual loop for 16-bit leaves: widen the gradients, update float32 copies, and round them back."""
    masters = [leaf.detach().float() for leaf in leaves]
    peer = torch.optim.AdamW(masters, 1e-3, fused=True)

    @torch.no_grad()
    def step():
        for master, leaf in zip(masters, leaves, strict=True):
            master.grad = leaf.grad.float()
        peer.step()
        for master, leaf in zip(masters, leaves, strict=True):
            leaf.copy_(master)
            master.grad = None

    return step


def with_muon(leaves):
    matrices = [leaf for leaf in leaves if leaf.ndim == 2]
    peers = [torch.optim.AdamW([leaf for leaf in leaves if leaf.ndim != 2], 1e-3, fused=True)]
    peers += [torch.optim.Muon(matrices, 0.02)] if matrices else []
    return lambda: [peer.step() for peer in peers]


MUON = optim.rule(lambda path, shape: len(shape) == 2, torch.optim.Muon, 0.02)
CASES = {  # fpipe's optimizer, what makes torch's step, and the leaves' dtype
    "AdamW": (optim.adamw(1e-3, donate=True), plain, torch.float32),
    "AdamW, clipped": (optim.adamw(1e-3, clip=1.0, donate=True), partial(plain, clip=1.0), torch.float32),
    "SGD, momentum": (
        optim.sgd(1e-3, momentum=0.9, donate=True),
        partial(plain, algorithm=torch.optim.SGD, momentum=0.9),
        torch.float32,
    ),
    "AdamW, bfloat16": (optim.adamw(1e-3, donate=True), with_masters, torch.bfloat16),
    "Muon and AdamW": (optim.adamw(1e-3, rules=[MUON], donate=True), with_muon, torch.float32),
    "AdamW, not donated": (optim.adamw(1e-3), plain, torch.float32),
}


def ratio(shapes, opt, make_peer, dtype):
    params, grads = ({name: torch.randn(shape, dtype=dtype) for name, shape in shapes.items()} for _ in range(2))
    state = opt.init(params)
    theirs = [torch.nn.Parameter(x.clone()) for x in params.values()]
    for x, grad in zip(theirs, grads.values(), strict=True):
        x.grad = grad.clone()
    peer, times = make_peer(theirs), []
    while len(times) < 5 or (len(times) < 18 and sum(map(sum, times)) < 10):
        start = time.perf_counter()
        params, state = opt.update(grads, state, params)
        middle = time.perf_counter()
        peer()
        times.append((middle - start, time.perf_counter() - middle))
    torch.testing.assert_close(list(params.values())[:12], theirs[:12])
    ours, torchs = map(statistics.median, zip(*times[2:], strict=True))
    return f"{ours / torchs:.2f} ({torchs * 1e3:.0f} ms)"


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Parameters | Leaves |", " | ".join(CASES), "|")
    for name, shapes in MODELS.items():
        print(f"| {name} | {len(shapes)} |", " | ".join(ratio(shapes, *case) for case in CASES.values()), "|")
