"""A model's head and the loss, as stages."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fpipe.core.leaves import wide
from fpipe.core.reducers import Concat, Mean
from fpipe.core.trees import Tree
from fpipe.hf.decoder import Batch
from fpipe.layers import losses
from fpipe.layers.logits import Softmax
from fpipe.layers.vocabulary import Vocabulary

Loss = Callable[[Tensor, Batch], Any]
StageFn = Callable[[Any, Any, Batch], Any]


def cross_entropy(log_probs: Tensor, batch: Batch) -> Mean:
    """The default loss: the mean of the negated log-probabilities over all terms of the step.

    Args:
        log_probs: That of each term's label.
        batch: The microbatch.
    """
    return Mean(-log_probs.sum(), len(log_probs))


def log_probs(log_probs: Tensor, batch: Batch) -> Concat:
    """In place of a loss: `pipe.apply` then returns each term's log-probability, for `batch.unpack`.

    Args:
        log_probs: That of each term's label.
        batch: The microbatch.
    """
    return Concat(log_probs)


def from_logits(logits: Tensor, batch: Batch) -> Tensor:
    """The terms' log-probabilities, or their logits if they have no labels."""
    logits = logits.flatten(0, 1).index_select(0, batch["terms"]["index"])
    if "label" not in batch["terms"]:
        return logits
    return -torch.nn.functional.cross_entropy(logits.to(wide(logits.dtype)), batch["terms"]["label"], reduction="none")


def head_functions(words: int, slices: int, softmax: Softmax, names: tuple[str, str | None]) -> list[StageFn]:
    """Stages from hidden states to log-probabilities. Each is given the whole table and bias, by their `names`."""
    if slices == 1:
        return [partial(head, softmax, names)]
    vocabulary = Vocabulary(words, slices)
    start, *middle, end = (stage.fn for stage in vocabulary.log_probs("", scale=softmax[0], soft_cap=softmax[1]))
    return [
        partial(head_slice, names, span, start if number == 0 else None, fn, end if number == slices - 1 else None)
        for number, (span, fn) in enumerate(zip(vocabulary.spans()[::-1], middle, strict=True))
    ]


def head(softmax: Softmax, names: tuple[str, str | None], params: Tree, h: Tensor, batch: Batch) -> Tensor:
    (table, bias), terms = map(params.get, names), batch["terms"]
    h = h.flatten(0, 1).index_select(0, terms["index"])
    return losses.log_probs(h, table, terms["label"], bias=bias, scale=softmax.scale, soft_cap=softmax.soft_cap)


def head_slice(
    names: tuple[str, str | None],
    words: range,
    start: StageFn | None,
    fn: StageFn,
    end: StageFn | None,
    params: Tree,
    x: Tree,
    batch: Batch,
) -> Tree:
    """The first slice also starts the head and the last one ends it, so that all stages cost about the same."""
    x = fn(_own(params, names, words), start(None, x, batch) if start else x, batch)
    return end(None, x, batch) if end else x


def logits_functions(words: int, slices: int, softmax: Softmax, names: tuple[str, str | None]) -> list[StageFn]:
    """Like `head_functions`, to the terms' logits."""
    return [partial(logits_slice, softmax, names, span) for span in Vocabulary(words, slices).spans()[::-1]]


def logits_slice(
    softmax: Softmax, names: tuple[str, str | None], words: range, params: Tree, x: Tree, batch: Batch
) -> Tree:
    """Slices pass on the terms' hidden states, and the products for the later words."""
    h, later = x if type(x) is tuple else (x.flatten(0, 1).index_select(0, batch["terms"]["index"]), [])
    products = [torch.nn.functional.linear(h, *_own(params, names, words)), *later]
    return (h, products) if words.start else softmax.logits(torch.cat(products, 1))


def _own(params: Tree, names: tuple[str, str | None], words: range) -> list[Any]:
    return [name and params[name][words.start : words.stop] for name in names]


def passed_on(_: Tree, log_probs: Tensor, batch: Batch) -> Tensor:
    """The last stage of a model that has run its own head."""
    return log_probs


def head_and_loss(fn: StageFn, loss: Loss, params: Tree, x: Tree, batch: Batch) -> Any:
    return loss(fn(params, x, batch), batch)
