"""The time of one `fp.optim` update over that of the fused `torch.optim` step, taken in turns."""

import statistics
import time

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
CASES = {
    "AdamW": (torch.optim.AdamW, {}, None, True),
    "AdamW, clipped": (torch.optim.AdamW, {}, 1.0, True),
    "SGD, momentum": (torch.optim.SGD, {"momentum": 0.9}, None, True),
    "AdamW, not donated": (torch.optim.AdamW, {}, None, False),
}


def ratio(shapes, algorithm, options, clip, donate):
    params, grads = ({name: torch.randn(shape) for name, shape in shapes.items()} for _ in range(2))
    opt = optim.from_torch(algorithm, 1e-3, clip=clip, donate=donate, **options)
    state = opt.init(params)
    theirs = [torch.nn.Parameter(x.clone()) for x in params.values()]
    for x, grad in zip(theirs, grads.values(), strict=True):
        x.grad = grad.clone()
    peer = algorithm(theirs, 1e-3, fused=True, **options)
    times = []
    for _ in range(18):
        start = time.perf_counter()
        params, state = opt.update(grads, state, params)
        middle = time.perf_counter()
        if clip:
            torch.nn.utils.clip_grad_norm_(theirs, clip, foreach=True)
        peer.step()
        times.append((middle - start, time.perf_counter() - middle))
    torch.testing.assert_close(list(params.values())[:12], theirs[:12])
    ours, torchs = map(statistics.median, zip(*times[3:], strict=True))
    return f"{ours / torchs:.2f} ({torchs * 1e3:.0f} ms)"


def masters_ratio(shapes):
    """For bfloat16 leaves, an update with master weights over one without."""
    times = []
    for masters in True, False:
        params, grads = ({name: torch.randn(shape).bfloat16() for name, shape in shapes.items()} for _ in range(2))
        opt = optim.adamw(1e-3, donate=True, masters=masters)
        state, taken = opt.init(params), []
        for _ in range(10):
            start = time.perf_counter()
            params, state = opt.update(grads, state, params)
            taken.append(time.perf_counter() - start)
        times.append(statistics.median(taken[3:]))
    return f"{times[0] / times[1]:.2f} ({times[1] * 1e3:.0f} ms)"


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Parameters | Leaves |", " | ".join(CASES), "|")
    for name, shapes in MODELS.items():
        print(f"| {name} | {len(shapes)} |", " | ".join(ratio(shapes, *case) for case in CASES.values()), "|")
    print("\n| Parameters | bfloat16 AdamW, with masters over without |")
    for name, shapes in MODELS.items():
        print(f"| {name} | {masters_ratio(shapes)} |")
