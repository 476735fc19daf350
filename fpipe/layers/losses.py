"""A language model's head, which forms one block of logits at a time, and forms it again for the backward."""

from typing import Any

import torch
from torch import Tensor

from fpipe.core.jitted import under_jit
from fpipe.core.leaves import wide
from fpipe.core.reducers import Mean
from fpipe.errors import Error
from fpipe.layers import blocks
from fpipe.layers.kernels import autocast_dtype
from fpipe.layers.labels import IGNORED, flat_labels
from fpipe.layers.logits import Softmax, last_derivative
from fpipe.vjp.sums import AddsToSum
from fpipe.vjp.tape import without_autocast


def cross_entropy(
    h: Tensor,
    table: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    soft_cap: float | None = None,
) -> Mean:
    """The `Mean` of `F.cross_entropy(h @ table.T, labels)` over labels that are not -100, without all logits at once.

    Args:
        h: The hidden states, of shape [..., width].
        table: A row for each word, of shape [words, width].
        labels: The word that each hidden state predicts, or -100. Their shape is that of `h` without the width.
        bias: As for `log_probs`.
        scale: As for `log_probs`.
        soft_cap: As for `log_probs`.

    >>> h, table, labels = torch.randn(3, 4), torch.randn(10, 4), torch.tensor([7, -100, 2])
    >>> total, count = cross_entropy(h, table, labels)
    >>> torch.testing.assert_close(total / count, torch.nn.functional.cross_entropy(h @ table.T, labels))
    """
    return mean_loss(log_probs(h, table, labels, bias=bias, scale=scale, soft_cap=soft_cap), labels)


def mean_loss(values: Tensor, labels: Tensor) -> Mean:
    """The cross-entropy, from the labels' log-probabilities."""
    return Mean(-values.sum(), (labels != IGNORED).sum())


def log_probs(
    h: Tensor,
    table: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    soft_cap: float | None = None,
) -> Tensor:
    """Each label's log-probability under the softmax of `h @ table.T`, in at least 32 bits, and 0 where it is -100.

    Args:
        h: The hidden states, of shape [..., width].
        table: A row for each word, of shape [words, width].
        labels: The word that each hidden state predicts, or -100. Their shape is that of `h` without the width.
        bias: A number for each word, which is added to its product.
        scale: The factor of that sum, such as 1 / temperature.
        soft_cap: If given, each scaled logit `x` becomes `soft_cap * tanh(x / soft_cap)`.

    >>> h, table = torch.randn(2, 4), torch.randn(10, 4)
    >>> chosen = log_probs(h, table, torch.tensor([7, 2]))
    >>> torch.testing.assert_close(chosen, (h @ table.T).log_softmax(1)[[0, 1], [7, 2]])
    """
    check_operands(h, table, bias)
    softmax, flat = Softmax(scale, soft_cap).check(), flat_labels(labels, h.shape)
    rows = h.reshape(len(flat), h.shape[-1]).to(autocast_dtype(h))
    trained = [x for x in (table, bias) if x is not None and x.requires_grad]
    only_h = torch.is_grad_enabled() and h.requires_grad and not trained
    values: Tensor = _LogProbs.apply(table, bias, rows, flat, softmax, only_h)[0]  # type: ignore[no-untyped-call]
    return values.view(labels.shape)


def check_operands(h: Tensor, table: Tensor, bias: Tensor | None) -> None:
    operands = [h, table] if bias is None else [h, table, bias]
    if not all(isinstance(x, Tensor) for x in operands):
        raise Error(f"A head takes tensors, and got {', '.join(type(x).__name__ for x in operands)}.")
    fits = table.ndim == 2 and len(table) and h.shape[-1:] == table.shape[1:]
    if not fits or (bias is not None and bias.shape != table.shape[:1]) or len(set(map(autocast_dtype, operands))) > 1:
        raise Error(
            "A head takes hidden states of shape [..., width], a table of [words, width] and perhaps a bias of "
            f"[words], all of one dtype, and got {', '.join(f'{x.dtype}{list(x.shape)}' for x in operands)}."
        )


class _LogProbs(AddsToSum):
    """With `only_h`, nothing else gets a gradient, so the forward takes that of `h` while it has the logits."""

    @staticmethod
    def forward(
        table: Tensor, bias: Tensor | None, h: Tensor, labels: Tensor, softmax: Softmax, only_h: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        values, logsumexp = (h.new_zeros(len(h), dtype=wide(h.dtype)) for _ in range(2))
        slopes = _zeros(h, only_h)
        loop = blocks.forward_op if under_jit() else blocks.forward
        loop(table, bias, h, labels, *softmax, values, logsumexp, slopes)
        return values, logsumexp, slopes

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        *tensors, ctx.softmax, _ = inputs
        ctx.loop = blocks.backward_op if under_jit() else blocks.backward
        ctx.save_for_backward(*tensors, *output[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        offer, needed = AddsToSum.running_sum(ctx), ctx.needs_input_grad
        if cotangent is None:
            return (None,) * len(needed)

        def gradients(cotangent: Tensor, *saved: Any) -> tuple[Tensor | None, ...]:
            table, bias, h, labels, logsumexp, slopes = saved
            if slopes is not None and not any(needed[:2]):  # An ignored row has no slope, and its cotangent may be NaN.
                return None, None, slopes * cotangent.where(slopes.any(1), 0)[:, None]
            dtable, dbias, dh = _zeros(table, needed[0] and not offer), _zeros(bias, needed[1]), _zeros(h, needed[2])
            total = offer[0].total(offer[1]) if offer else dtable
            with without_autocast():
                ctx.loop(table, bias, h, labels, *ctx.softmax, logsumexp, cotangent, total, dbias, dh)
            return dtable, dbias, dh

        return *last_derivative(gradients, cotangent, *ctx.saved_tensors), None, None, None


def _zeros(like: Tensor, needed: bool) -> Tensor | None:
    return torch.zeros_like(like, dtype=wide(like.dtype)) if needed else None
