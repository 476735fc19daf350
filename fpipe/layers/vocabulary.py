"""An embedding and a head as slices of the vocabulary, each a stage of its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fpipe.core.functions import LinearFunction
from fpipe.core.leaves import wide
from fpipe.core.reducers import Mean
from fpipe.core.stage import Stage
from fpipe.core.trees import Tree
from fpipe.errors import Error
from fpipe.layers.labels import IGNORED, check_range, counted, flat_labels, nearest_copy
from fpipe.layers.logits import Softmax, find, last_derivative
from fpipe.layers.losses import check_operands, mean_loss

_ALIGNMENT = 64  # words. A GPU's fastest products need such sizes.


@dataclass(frozen=True)
class Vocabulary:
    """A vocabulary in slices, whose stages a pipeline can spread over its ranks like layers.

    Args:
        words: How many words there are.
        slices: How many slices to make.

    >>> vocabulary = Vocabulary(1000, slices=3)
    >>> [len(part) for part in vocabulary.split(torch.randn(1000, 8))]
    [320, 320, 360]
    """

    words: int
    slices: int

    def __post_init__(self) -> None:
        if not (isinstance(self.words, int) and isinstance(self.slices, int) and 0 < self.slices <= self.words):
            raise Error(f"A vocabulary needs from one slice to one for each word, and got {self}.")

    def split(self, table: Tensor) -> list[Tensor]:
        """A table or a bias as a list of views, one for each slice. `torch.cat` joins them again.

        Args:
            table: A tensor with an entry for each word along dimension 0.
        """
        if table.shape[:1] != (self.words,):
            raise Error(f"A tensor of shape {list(table.shape)} does not have a row for each word of {self}.")
        return [table[words.start : words.stop] for words in self.spans()]

    def embedding(self, table: str, *, tokens: str | int = "input_ids") -> list[Stage]:
        """A model's first stages, which give `F.embedding(batch[tokens], table)`.

        Args:
            table: The path of a list from `split`.
            tokens: The key of the tokens in the batch.
        """
        return [
            Stage(partial(embedding_slice, self.words, words, tokens), f"{table}.{number}")
            for number, words in enumerate(self.spans())
        ]

    def log_probs(
        self,
        table: str,
        *,
        labels: str | int = "labels",
        bias: str | None = None,
        scale: float = 1.0,
        soft_cap: float | None = None,
    ) -> list[Stage]:
        """Stages that turn hidden states into `fp.layers.log_probs`, for a last stage with a loss of your own.

        If they are given a tuple, they replace its first entry, and pass the others on.

        Args:
            table: The path of a list from `split`.
            labels: The key of the labels in the batch. Without that key, a batch from `pack` gives its terms.
            bias: The path of a list from `split`, if there is a bias.
            scale: As for `fp.layers.log_probs`.
            soft_cap: As for `fp.layers.log_probs`.
        """
        softmax = Softmax(scale, soft_cap).check()
        slices = [
            Stage(partial(head_slice, words, softmax), (f"{table}.{number}", bias and f"{bias}.{number}"))
            for number, words in enumerate(self.spans())
        ]
        # A V brings the last stages back to the ranks of the first, so this order can keep tied slices together.
        return [Stage(partial(head_start, self.words, labels)), *slices[::-1], Stage(partial(head_end, labels))]

    def cross_entropy(self, table: str, *, labels: str | int = "labels", **options: Any) -> list[Stage]:
        """A model's last stages, which turn hidden states into `fp.layers.cross_entropy`.

        Args:
            table: The path of a list from `split`.
            labels: As for `log_probs`.
            options: The `bias`, `scale` and `soft_cap` of `log_probs`.
        """
        return [*self.log_probs(table, labels=labels, **options)[:-1], Stage(partial(head_loss, labels))]

    def spans(self) -> list[range]:
        """The words of each slice."""
        unit = _ALIGNMENT if self.words >= 4 * _ALIGNMENT * self.slices else 1
        starts = [number * self.words // self.slices // unit * unit for number in range(self.slices)]
        return [range(*pair) for pair in pairwise([*starts, self.words])]


def embedding_slice(count: int, words: range, key: str | int, table: Tensor, h: Tensor | None, batch: Tree) -> Tensor:
    _check_slice(table, words)
    tokens = _entry(batch, key, "tokens")
    if not words.start:
        check_range(nearest_copy(tokens), count, "token")
    nearest, inside = find(tokens - words.start, len(words))
    found = F.embedding(nearest, table)
    return found.where(inside[..., None], h) if words.start and h is not None else found


class _Progress(NamedTuple):
    """What passes from one slice of a head to the next. Its tensors have the rows that count."""

    h: Tensor
    labels: Tensor
    places: Tensor | None  # of these rows among all; None if they are all
    logsumexp: Tensor  # over the slices so far
    logit: Tensor  # the label's, once its slice has come
    rest: tuple[Tree, ...] | None  # what came with the hidden states


def head_start(count: int, key: str | int, _: None, x: Tree, batch: Tree) -> _Progress:
    h, rest = (x[0], x[1:]) if type(x) is tuple and x else (x, None)
    if not isinstance(h, Tensor):
        raise Error(f"A head takes hidden states, or a tuple that begins with them, and got a {type(h).__name__}.")
    index, labels = _labels(batch, key)
    h = h if index is None else h.flatten(0, 1).index_select(0, index)
    labels = flat_labels(labels, h.shape)
    check_range(labels, count)
    h = h.reshape(len(labels), h.shape[-1])
    places, labels = counted(labels, h.device)
    zeros = h.new_zeros(len(labels), dtype=wide(h.dtype))
    return _Progress(h if places is None else h.index_select(0, places), labels, places, zeros - torch.inf, zeros, rest)


def head_slice(
    words: range, softmax: Softmax, params: tuple[Tensor, Tensor | None], x: _Progress, _: Tree
) -> _Progress:
    """It holds its products for the backward. Their gradient by the table waits for W, like any layer's."""
    _check_slice(params[0], words)
    check_operands(x.h, *params)
    logsumexp, logit = _Reduce.apply(F.linear(x.h, *params), x.labels - words.start, softmax)  # type: ignore[no-untyped-call]
    return x._replace(logsumexp=x.logsumexp.logaddexp(logsumexp), logit=x.logit + logit)


def head_end(key: str | int, _: None, x: _Progress, batch: Tree) -> Tree:
    shape, values = _labels(batch, key)[1].shape, (x.logit - x.logsumexp).where(x.labels != IGNORED, 0)
    if x.places is not None:
        values = values.new_zeros(shape.numel()).index_copy(0, x.places, values)
    return values.view(shape) if x.rest is None else (values.view(shape), *x.rest)


def head_loss(key: str | int, _: None, x: _Progress, batch: Tree) -> Mean:
    if x.rest is not None:
        raise Error("cross_entropy's stages would drop all but the first entry of their input. Use those of log_probs.")
    return mean_loss(head_end(key, None, x, batch), x.labels)


class _Reduce(LinearFunction):
    @staticmethod
    def forward(products: Tensor, labels: Tensor, softmax: Softmax) -> tuple[Tensor, Tensor]:
        return softmax.forward(products, labels)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        *tensors, ctx.softmax = inputs
        ctx.save_for_backward(*tensors, output[0])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor, None, None]:
        return last_derivative(ctx.softmax.backward, *ctx.saved_tensors, *cotangents), None, None


def _labels(batch: Tree, key: str | int) -> tuple[Tensor | None, Tensor]:
    """The hidden states that have labels, or None for all, and those labels."""
    if isinstance(batch, Mapping) and key not in batch and "terms" in batch:
        return batch["terms"]["index"], batch["terms"]["label"]
    return None, _entry(batch, key, "labels")


def _entry(batch: Tree, key: str | int, option: str) -> Tensor:
    try:
        entry: Tensor = batch[key]
    except (LookupError, TypeError):
        raise Error(f"The batch has no entry {key!r}. Give the key of its {option} as `{option}=`.") from None
    return entry


def _check_slice(table: Tensor, words: range) -> None:
    if len(table) != len(words):
        raise Error(
            f"The slice that begins at word {words.start} needs {len(words)} rows, and has {len(table)}. Make the "
            "parameters with the `split` of the Vocabulary that made the stages."
        )
