"""Attention to one block of keys, with its logsumexp: by a fused kernel of torch, or by products where none applies.

A causal block's first query is at its first key. The logsumexp has shape [rows, heads, tokens, 1].
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.backends import cuda

from fpipe.core import internals
from fpipe.core.leaves import wide


def autocast_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a matrix product takes `x`."""
    device = x.device.type
    casts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device) and x.dtype != torch.float64
    return torch.get_autocast_dtype(device) if casts else x.dtype


def forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """The output and the logsumexp."""
    kernel, k, v = _choose(q, k, v, mask, causal)
    if kernel:
        out, logsumexp = internals.fused_attention(kernel, q, k, v, mask, causal, scale)
        return out, logsumexp[..., None]
    scores = _scores(q, k, mask, causal, scale)
    return _product(scores.softmax(-1), v), scores.logsumexp(-1, keepdim=True)


def backward(
    dout: Tensor, saved: Sequence[Tensor], mask: Tensor | None, causal: bool, scale: float
) -> Sequence[Tensor]:
    """The gradients of q, k and v. `saved` has those three, and the output and the logsumexp over all blocks."""
    q, k, v, out, logsumexp = saved
    heads = k.shape[1]
    kernel, k, v = _choose(q, k, v, mask, causal)
    if kernel:
        saved = q, k, v, out, logsumexp[..., 0]
        dq, dk, dv = internals.fused_attention_backward(kernel, dout, saved, mask, causal, scale)
    else:
        weights = (_scores(q, k, mask, causal, scale) - logsumexp).exp()
        mean = (dout.to(weights.dtype) * out).sum(-1, keepdim=True)
        dscores = weights * (_product(dout, v.mT) - mean) * scale
        dq, dk, dv = _product(dscores, k), _product(dscores.mT, q), _product(weights.mT, dout)
    if k.shape[1] != heads:
        dk, dv = (x.unflatten(1, (heads, -1)).sum(2) for x in (dk, dv))
    return dq, dk.to(k.dtype), dv.to(v.dtype)


def _choose(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> tuple[str | None, Tensor, Tensor]:
    """The fused kernel, if any, and its keys and values. Only the flash kernels take grouped heads as they are."""
    if q.is_cpu and q.shape[-1] == v.shape[-1]:
        return "cpu", k, v
    aligned = q.is_cuda and q.shape[-1] % 8 == v.shape[-1] % 8 == 0
    if aligned and cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, mask, 0.0, causal, True)):
        return "flash", k, v
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    if aligned and cuda.can_use_efficient_attention(cuda.SDPAParams(q, k, v, mask, 0.0, causal, False)):
        return "efficient", k, v
    return None, k, v


def _scores(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = _product(q, k.mT) * scale
    if causal:
        mask = scores.new_full(scores.shape[2:], -math.inf).triu(1)
    return scores if mask is None else scores + mask


def _product(a: Tensor, b: Tensor) -> Tensor:
    """In at least 32 bits, under autocast too."""
    with torch.autocast("cpu" if a.is_meta else a.device.type, enabled=False):
        return a.to(wide(a.dtype)) @ b.to(wide(b.dtype))
