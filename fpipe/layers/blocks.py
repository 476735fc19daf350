"""The loops of a head over blocks of rows and words. They add their results to the tensors that they are given."""

from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fpipe.core.jitted import marked
from fpipe.layers.labels import IGNORED, check_range, counted
from fpipe.layers.logits import Softmax


class _BlockSize(NamedTuple):
    rows: int
    words: int
    whole_rows: int  # if the logits of all words are held


_CPU_BLOCK = _BlockSize(512, 512, 128)  # small enough for the cache
_DEVICE_BLOCK = _BlockSize(4096, 8192, 1024)  # large enough to hide the launches


def forward(
    table: Tensor,
    bias: Tensor | None,
    h: Tensor,
    labels: Tensor,
    scale: float,
    soft_cap: float | None,
    log_probs: Tensor,
    logsumexp: Tensor,
    slopes: Tensor | None,
) -> None:
    """`slopes` gets the gradient of each log-probability by its row of `h`, which spares forming the logits again."""
    check_range(labels, len(table))
    softmax = Softmax(scale, soft_cap)
    for rows, x, own in _rows(h, labels, _block(h).rows if slopes is None else _block(h).whole_rows):
        blocks = _products(table, bias, x) if slopes is None else list(_products(table, bias, x))
        parts = [softmax.forward(products, own - words.start) for words, _, products in blocks]
        logsumexps, logits = map(torch.stack, zip(*parts, strict=True))
        logsumexp[rows] = total = logsumexps.logsumexp(0)
        log_probs[rows] = (logits.sum(0) - total).where(own != IGNORED, 0)
        if slopes is not None:
            slopes[rows] = _pull(softmax, blocks, x, own, total, torch.ones_like(total), None, None, True)


def backward(
    table: Tensor,
    bias: Tensor | None,
    h: Tensor,
    labels: Tensor,
    scale: float,
    soft_cap: float | None,
    logsumexp: Tensor,
    cotangent: Tensor,
    dtable: Tensor | None,
    dbias: Tensor | None,
    dh: Tensor | None,
) -> None:
    """A gradient that is None is not computed."""
    softmax = Softmax(scale, soft_cap)
    for rows, x, own in _rows(h, labels, _block(h).rows):
        blocks = _products(table, bias, x)
        dx = _pull(softmax, blocks, x, own, logsumexp[rows], cotangent[rows], dtable, dbias, dh is not None)
        if dh is not None:
            dh[rows] = dx


def _pull(
    softmax: Softmax,
    blocks: Iterable[tuple[slice, Tensor, Tensor]],
    h: Tensor,
    labels: Tensor,
    logsumexp: Tensor,
    cotangent: Tensor,
    dtable: Tensor | None,
    dbias: Tensor | None,
    needs_dh: bool,
) -> Tensor:
    """The backward of one block of rows. It returns their cotangent."""
    dh, cotangent = torch.zeros_like(h, dtype=logsumexp.dtype), cotangent.where(labels != IGNORED, 0)
    for words, weight, products in blocks:
        grad = softmax.backward(products, labels - words.start, logsumexp, -cotangent, cotangent)
        if needs_dh:
            _add_product(dh, grad, weight)
        if dtable is not None:
            _add_product(dtable[words], grad.T, h)
        if dbias is not None:
            dbias[words].add_(grad.sum(0, dtype=dbias.dtype))
    return dh


def _block(h: Tensor) -> _BlockSize:
    return _CPU_BLOCK if h.is_cpu else _DEVICE_BLOCK


def _rows(h: Tensor, labels: Tensor, size: int) -> Iterator[tuple[Tensor | slice, Tensor, Tensor]]:
    """Blocks of about equal size of the rows that count: their places, hidden states and labels."""
    places, labels = counted(labels, h.device)
    count = -(-len(labels) // size)
    for number in range(count):
        span = slice(number * len(labels) // count, (number + 1) * len(labels) // count)
        rows = span if places is None else places[span]
        yield rows, h[rows], labels[span]


def _products(table: Tensor, bias: Tensor | None, h: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each block of words, with its rows of the table in the dtype of `h`, and its products."""
    size = _block(h).words
    for start in range(0, len(table), size):
        words = slice(start, start + size)
        weight = table[words].to(h.dtype)
        yield words, weight, F.linear(h, weight, None if bias is None else bias[words].to(h.dtype))


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype is left.dtype:
        torch.addmm(total, left, right, out=total)
    else:
        total.add_(left @ right)


def _operator(loop: Callable[..., None], *results: str) -> Callable[..., None]:
    """The loop as one operation of a trace. Within it, shapes may depend on the labels."""

    @wraps(loop)
    def run(*args: object) -> None:
        with marked(False):
            loop(*args)

    return torch.library.custom_op(f"fpipe::head_{loop.__name__}", run, mutates_args=results)


forward_op = _operator(forward, "log_probs", "logsumexp", "slopes")
backward_op = _operator(backward, "dtable", "dbias", "dh")
