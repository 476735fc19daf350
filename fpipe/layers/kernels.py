"""Attention to one block of keys, with its logsumexp: by a fused kernel of torch, or by products where none applies.

A causal block's first query is at its first key. The logsumexp has shape [rows, heads, tokens, 1].
"""

import math
from collections.abc import Sequence
from typing import Any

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
    if kernel == "cpu":
        results = internals.cpu_attention(q, k, v, 0.0, causal, attn_mask=mask, scale=scale)
    elif kernel == "flash":
        results = internals.flash_attention(q, k, v, 0.0, causal, scale=scale)
    elif kernel == "efficient":
        results = internals.efficient_attention(q, k, v, _bias(mask, q), True, 0.0, causal, scale=scale)
    else:
        scores = _scores(q, k, mask, causal, scale)
        results = _product(scores.softmax(-1), v), scores.logsumexp(-1)
    return results[0], results[1][:, :, : q.shape[2], None]


def backward(
    dout: Tensor, saved: Sequence[Tensor], mask: Tensor | None, causal: bool, scale: float
) -> Sequence[Tensor]:
    """The gradients of q, k and v. `saved` has those three, and the output and the logsumexp over all blocks."""
    q, k, v, out, logsumexp = saved
    heads = k.shape[1]
    kernel, k, v = _choose(q, k, v, mask, causal)
    if kernel:
        saved = q, k, v, out, logsumexp[..., 0]
        dq, dk, dv = _fused_backward(kernel, dout, saved, mask, causal, scale)[:3]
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


def _fused_backward(
    kernel: str, dout: Tensor, saved: Sequence[Tensor], mask: Tensor | None, causal: bool, scale: float
) -> Any:
    """Its results begin with the gradients of q, k and v. Without dropout, no kernel reads its seed."""
    q, k, v, out, logsumexp = saved
    if kernel == "cpu":
        return internals.cpu_attention_backward(dout, *saved, 0.0, causal, attn_mask=mask, scale=scale)
    if kernel == "flash":
        sizes, seed = (None, None, q.shape[2], k.shape[2]), q.new_empty(2, dtype=torch.uint64)
        return internals.flash_attention_backward(
            dout, q, k, v, out, logsumexp.contiguous(), *sizes, 0.0, causal, seed, seed, scale=scale
        )
    padded = torch.nn.functional.pad(logsumexp, (0, -q.shape[2] % 32), value=torch.inf).contiguous()
    wanted, seed = (True, True, True, False), q.new_empty((), dtype=torch.int64)
    return internals.efficient_attention_backward(
        dout, q, k, v, _bias(mask, q), out, padded, seed, seed, 0.0, wanted, causal, scale=scale
    )


def _bias(mask: Tensor | None, q: Tensor) -> Tensor | None:
    """A mask as the efficient kernel needs it: for each row and head, and with aligned strides."""
    if mask is None:
        return None
    keys = mask.shape[1]
    return torch.nn.functional.pad(mask, (0, -keys % 16))[:, :keys].expand(*q.shape[:3], keys)


def _scores(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = _product(q, k.mT) * scale
    if causal:
        mask = scores.new_full(scores.shape[2:], -math.inf).triu(1)
    return scores if mask is None else scores + mask


def _product(a: Tensor, b: Tensor) -> Tensor:
    """In at least 32 bits, under autocast too."""
    with torch.autocast("cpu" if a.is_meta else a.device.type, enabled=False):
        return a.to(wide(a.dtype)) @ b.to(wide(b.dtype))
