"""Causal attention over the keys and values of a microbatch and its ancestors, one block of keys at a time."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fpipe.core.functions import LinearFunction
from fpipe.core.leaves import wide
from fpipe.errors import Error
from fpipe.layers import kernels

Past = tuple[tuple[Tensor, Tensor], ...]  # the keys and values of each ancestor, oldest first

_CPU_KEYS = 128  # in a block that is partly masked. The CPU's kernel itself skips only whole blocks of 512.
_DEVICE_KEYS = 1024  # in a block that a window cuts
_JOINED_KEYS = 1024  # Short ancestors are joined into about this many, for the time of one kernel call.


def attention(
    q: Tensor, k: Tensor, v: Tensor, past: Past | None = None, *, scale: float | None = None, window: int | None = None
) -> tuple[Tensor, Past]:
    """Causal attention, in which each token also sees all of `past`. Returns the output and the children's `past`.

    Args:
        q: The queries, of shape [rows, heads, tokens, width].
        k: The keys of the same tokens. Their number of heads may be any divisor of `q`'s.
        v: The values, with the keys' heads and any width.
        past: What this returned for the parent, or None: a `(k, v)` for each ancestor, oldest first. An ancestor with
            fewer rows serves equal runs of these rows, so a parent of one row serves them all.
        scale: The factor of the scores. The default is `width ** -0.5`.
        window: If given, a token sees only this many tokens, itself included.

    >>> q = k = v = torch.randn(1, 2, 8, 4)
    >>> _, past = attention(q[:, :, :5], k[:, :, :5], v[:, :, :5])
    >>> out, past = attention(q[:, :, 5:], k[:, :, 5:], v[:, :, 5:], past)
    >>> torch.testing.assert_close(out, F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, :, 5:])
    """
    q, k, v = map(_kernel_operand, (q, k, v))
    past = () if past is None else past
    _check(q, k, v, past, window)
    if not torch.is_grad_enabled():  # No backward holds the fused projection that these may be views of.
        k, v = k.clone(), v.clone()
    past = (*past, (k, v))
    parts = list(_blocks(q, past, window or math.inf))
    if len(parts) == 1 and parts[0][0].window is None:
        grouped = k.shape[1] != q.shape[1]
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=grouped), past
    blocks = [block for block, _, _ in parts]
    keys_and_values = [x for _, *pair in parts for x in pair]
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    return _Attention.apply(blocks, scale, v.shape[-1], q, *keys_and_values)[0], past  # type: ignore[no-untyped-call]


class _KeyBlock(NamedTuple):
    """A run of keys, and the queries that see any of them. Positions count from the first query."""

    keys: range
    queries: range
    window: int | None  # None unless it hides some of these keys from some of these queries

    def rows_of(self, x: Tensor) -> Tensor:
        return x[:, :, self.queries.start : self.queries.stop]

    def masking(self, q: Tensor, k: Tensor) -> tuple[Tensor | None, bool]:
        """The kernel's additive mask and `is_causal`, for queries that are folded into the rows of `k`."""
        if self.window is None:
            return None, self.keys.start >= 0
        queries, keys = (torch.arange(span.start, span.stop, device=q.device) for span in (self.queries, self.keys))
        distance = queries.repeat(len(q) // len(k))[:, None] - keys
        return q.new_zeros(distance.shape).masked_fill((distance < 0) | (distance >= self.window), -math.inf), False


def _blocks(q: Tensor, past: Past, window: float) -> Iterator[tuple[_KeyBlock, Tensor, Tensor]]:
    """Each block that some query sees, with its keys and values."""
    tokens = q.shape[2]
    start = tokens - sum(k.shape[2] for k, _ in past)
    for k, v in past:
        pairs = [(k, v)]
        if tokens - start > window or (q.is_cpu and start >= 0):
            size = _CPU_KEYS if q.is_cpu else _DEVICE_KEYS
            if (count := k.shape[2] // size) > 1:
                pairs = list(zip(k.tensor_split(count, 2), v.tensor_split(count, 2), strict=True))
        for pair in pairs:
            keys = range(start, start + pair[0].shape[2])
            queries = range(max(start, 0), int(min(tokens, keys.stop - 1 + window)))
            if keys and queries and len(q):
                yield _KeyBlock(keys, queries, int(window) if queries.stop - start > window else None), *pair
            start = keys.stop


class _Attention(LinearFunction):
    """Merges the blocks' outputs by their logsumexps. Given the merged ones, each block's backward is exact."""

    @staticmethod
    def forward(blocks: list[_KeyBlock], scale: float, width: int, q: Tensor, *pairs: Tensor) -> tuple[Tensor, Tensor]:
        out = _zeros(q, width)
        logsumexp = _zeros(q, 1) - math.inf
        for block, k, v, _ in _joined(blocks, pairs):
            results = kernels.forward(_fold(block.rows_of(q), len(k)), k, v, *block.masking(q, k), scale)
            block_out, block_logsumexp = (_fold(x, len(q)) for x in results)
            so_far = block.rows_of(logsumexp)
            block.rows_of(out).lerp_(block_out.to(out.dtype), torch.sigmoid(block_logsumexp - so_far))
            so_far.copy_(torch.logaddexp(so_far, block_logsumexp))
        return out.to(q.dtype), logsumexp

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.blocks, ctx.scale, _, *tensors = inputs
        ctx.save_for_backward(*output, *tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlogsumexp: Tensor | None) -> tuple[Tensor | None, ...]:
        if dlogsumexp is not None:  # Only this backward reads the logsumexp.
            raise Error("fp.layers.attention has no second derivative.")
        if dout is None:
            return (None,) * len(ctx.needs_input_grad)
        out, logsumexp, q, *pairs = ctx.saved_tensors
        dq, dpairs = _zeros(q, q.shape[-1]), []
        for block, k, v, sizes in _joined(ctx.blocks, pairs):
            cotangent, queries, *results = (_fold(block.rows_of(x), len(k)) for x in (dout, q, out, logsumexp))
            mask, causal = block.masking(q, k)
            block_dq, dk, dv = kernels.backward(cotangent, (queries, k, v, *results), mask, causal, ctx.scale)
            block.rows_of(dq).add_(_fold(block_dq, len(q)))
            dpairs += [x for pair in zip(dk.split(sizes, 2), dv.split(sizes, 2), strict=True) for x in pair]
        return None, None, None, dq.to(q.dtype), *dpairs


def _joined(
    blocks: Sequence[_KeyBlock], pairs: Sequence[Tensor]
) -> Iterator[tuple[_KeyBlock, Tensor, Tensor, list[int]]]:
    """Neighbouring blocks that the same queries see alike, as one: with its keys, its values, and its parts' sizes."""

    def kind(part: tuple[_KeyBlock, Tensor, Tensor]) -> tuple[object, ...]:
        block, k, _ = part
        return block.queries, block.window, len(k), block.keys.start // _JOINED_KEYS

    for _, run in groupby(zip(blocks, pairs[::2], pairs[1::2], strict=True), kind):
        members, *tensors = zip(*run, strict=True)
        k, v = (torch.cat(xs, 2) if xs[1:] else xs[0] for xs in tensors)
        keys = range(members[0].keys.start, members[-1].keys.stop)
        yield members[0]._replace(keys=keys), k, v, [len(member.keys) for member in members]


def _zeros(q: Tensor, width: int) -> Tensor:
    """A sum for each query, in at least 32 bits. As in the kernels' results, a token's heads are adjacent."""
    rows, heads, tokens, _ = q.shape
    return q.new_zeros(rows, tokens, heads, width, dtype=wide(q.dtype)).transpose(1, 2)


def _fold(x: Tensor, rows: int) -> Tensor:
    """The same tokens in another number of rows. Rows that see the same keys become one, so no key is repeated."""
    return x if len(x) == rows else x.transpose(1, 2).reshape(rows, -1, x.shape[1], x.shape[3]).transpose(1, 2)


def _kernel_operand(x: Tensor) -> Tensor:
    """In the dtype that autocast gives torch's attention, and dense along the width."""
    x = x.to(kernels.autocast_dtype(x))
    return x if x.stride()[-1:] == (1,) else x.contiguous()


def _check(q: Tensor, k: Tensor, v: Tensor, past: Past, window: int | None) -> None:
    fits = q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3] and _divides(k.shape[1], q.shape[1])
    if not fits or k.shape != (len(q), k.shape[1], *q.shape[2:]) or not q.dtype == k.dtype == v.dtype:
        raise Error(
            f"attention takes q, k and v of one dtype and of shape [rows, heads, tokens, width], and got "
            f"{_describe(q, k, v)}. Only the width of v may differ, and the heads of k and v, which must divide q's."
        )
    if window is not None and (type(window) is not int or window < 1):
        raise Error(f"attention's `window` must be a positive integer or None, not {window!r}.")
    for pair in past:
        if not isinstance(pair, tuple | list) or [getattr(x, "ndim", None) for x in pair] != [4, 4]:
            raise Error("attention's `past` must be None or what it returned for the parent: a tuple of (k, v) pairs.")
        rows, _, tokens, _ = pair[0].shape
        expected = [((rows, x.shape[1], tokens, x.shape[3]), x.dtype) for x in (k, v)]
        if [(x.shape, x.dtype) for x in pair] != expected or not _divides(rows, len(q)):
            raise Error(
                f"attention's `past` has keys and values of {_describe(*pair)}, which do not fit {_describe(k, v)}. "
                "An ancestor needs the same heads, widths and dtype, and a number of rows that divides its child's."
            )


def _divides(part: int, whole: int) -> bool:
    return whole % part == 0 if part else whole == 0


def _describe(*tensors: Tensor) -> str:
    return ", ".join(f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in tensors)
