"""Seeded random stage functions, which use their weights in every way that might confuse a split backward."""

import random

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

N = 4


class Opaque(torch.autograd.Function):
    """A linear map in the old style, without `setup_context`."""

    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return grad @ w.T, x.T @ grad


class Rounded(torch.autograd.Function):
    """A straight-through estimator."""

    @staticmethod
    def forward(ctx, w):
        return (w * 4).round() / 4

    @staticmethod
    def backward(ctx, grad):
        return grad


def hooked(tensor):
    if tensor.requires_grad:
        tensor.register_hook(lambda grad: None if grad is None else -2 * grad)
    return tensor


def written_into(h, w):
    out = h.clone()
    out[:, :2] = (h @ w)[:, 2:]
    return out


ROWS = torch.tensor([1, 0, 1, 3])

# Each makes an N by N operand from the parameters `a`, `b` (both N by N) and `wide` (N by 2N).
OPERANDS = {
    "plain": lambda a, b, wide: a,
    "transposed": lambda a, b, wide: a.T,
    "transposed twice": lambda a, b, wide: a.t().t(),
    "sliced": lambda a, b, wide: wide[:, 1 : N + 1],
    "strided": lambda a, b, wide: wide[:, ::2].T,
    "chunked": lambda a, b, wide: wide.chunk(2, 1)[1],
    "both chunks": lambda a, b, wide: torch.mul(*wide.split(N, 1)),
    "reshaped": lambda a, b, wide: wide.view(2, N, N)[0],
    "expanded": lambda a, b, wide: a[0].expand(N, N),
    "scaled": lambda a, b, wide: a * 0.5,
    "summed": lambda a, b, wide: a + b.T,
    "normalised": lambda a, b, wide: a / a.norm(dim=1, keepdim=True) * b[0],
    "low rank": lambda a, b, wide: a + b[:, :2] @ wide[:2, :N],
    "squared": lambda a, b, wide: a @ a,
    "detached": lambda a, b, wide: a.detach(),
    "rounded": lambda a, b, wide: Rounded.apply(a),
    "rounded, transposed": lambda a, b, wide: Rounded.apply(a).T,
    "copied": lambda a, b, wide: a.to(torch.complex128).real,
    "changed in place": lambda a, b, wide: a.clone().mul_(b),
    "hooked": lambda a, b, wide: hooked(a.T),
}

# Each makes an N by N activation from the activation `h`, the operand `w` and a vector parameter `v`.
LAYERS = {
    "product": lambda h, w, v: h @ w,
    "from the left": lambda h, w, v: w @ h,
    "linear": lambda h, w, v: F.linear(h, w, v),
    "batched linear": lambda h, w, v: F.linear(h.view(2, 2, N) if h.is_contiguous() else h[None], w, v).reshape(N, N),
    "addmm": lambda h, w, v: torch.addmm(v, h, w, beta=0.5, alpha=-1.5),
    "addmm from the left": lambda h, w, v: torch.addmm(h, w, h, alpha=0.5),
    "weight as bias": lambda h, w, v: torch.addmm(w, h, w),
    "addmm in place": lambda h, w, v: h.clone().addmm_(h, w),
    "einsum": lambda h, w, v: torch.einsum("ij,kj->ik", h, w),
    "bmm": lambda h, w, v: torch.bmm(h.reshape(2, 2, N), w.expand(2, N, N)).reshape(N, N),
    "convolution": lambda h, w, v: F.conv1d(h[None], w[..., None], v)[0],
    "transposed convolution": lambda h, w, v: F.conv_transpose1d(h[None], w[..., None])[0],
    "grouped convolution": lambda h, w, v: F.conv1d(h[None], w[:, None, :3], padding=1, groups=N)[0],
    "embedding": lambda h, w, v: h + F.embedding(ROWS, w),
    "padded embedding": lambda h, w, v: h * F.embedding(ROWS, w, padding_idx=1),
    "embedding by frequency": lambda h, w, v: h + F.embedding(ROWS, w, scale_grad_by_freq=True),
    "indexed": lambda h, w, v: h + w[ROWS],
    "elementwise": lambda h, w, v: h * w + v,
    "norm": lambda h, w, v: F.layer_norm(h, (N,), v, w[0]),
    "twice": lambda h, w, v: (h @ w).tanh() @ w,
    "attention": lambda h, w, v: (h @ h.T).softmax(-1) @ (h @ w),
    "in place": lambda h, w, v: (h @ w).add_(v).relu_(),
    "into a view": lambda h, w, v: written_into(h, w),
    "half unread": lambda h, w, v: (h @ w).chunk(2)[0].repeat(2, 1),
    "weights alone": lambda h, w, v: h + w @ w.T,
    "opaque": lambda h, w, v: Opaque.apply(h, w),
    "checkpoint": lambda h, w, v: checkpoint(lambda h: (h @ w).sin() @ w, h, use_reentrant=False),
    "hooked": lambda h, w, v: hooked(h @ w),
}


def random_stage(seed, leave_out=()):
    """`(fn, params, x, recipe)`, where `fn(params, x)` returns a dictionary of tensors."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shapes = {**dict.fromkeys("abcdef", (N, N)), "wide": (N, 2 * N), "v": (N,), "x": (N, N)}
    params = {name: torch.randn(shape, generator=generator, dtype=torch.float64) / 2 for name, shape in shapes.items()}
    x = params.pop("x")
    layers, operands = ([name for name in table if name not in leave_out] for table in (LAYERS, OPERANDS))
    recipe = [
        (rng.choice(layers), rng.choice(["plain", "transposed", *rng.sample(operands, 2)]), *rng.sample("abcdef", 2))
        for _ in range(rng.randint(1, 5))
    ]
    sources = [rng.randint(max(0, at - 1), at) for at in range(len(recipe))]
    reads_input = rng.random() < 0.85

    def fn(p, x):
        values = [x if reads_input else x.detach() * p["v"]]
        for (layer, operand, a, b), source in zip(recipe, sources, strict=True):
            values.append(LAYERS[layer](values[source], OPERANDS[operand](p[a], p[b], p["wide"]), p["v"]))
        return {"last": values[-1], "middle": values[len(values) // 2].T}

    return fn, params, x, recipe
