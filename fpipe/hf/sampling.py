"""How `generate` chooses tokens from logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fpipe.core.keys import derive
from fpipe.core.leaves import wide
from fpipe.errors import Error

_COLDEST = 1e-20  # A lower temperature chooses the same words, and would overflow.


@dataclass(frozen=True)
class Sampling:
    """The options of `generate` that have these names."""

    key: int | None
    temperature: float
    top_k: int | None
    top_p: float

    def __post_init__(self) -> None:
        if not isinstance(self.temperature, int | float) or not 0 <= self.temperature < math.inf:
            raise Error(f"`temperature` must be a finite number, 0 or more, not {self.temperature!r}.")
        if self.top_k is not None and (type(self.top_k) is not int or self.top_k < 1):
            raise Error(f"`top_k` must be a positive integer or None, not {self.top_k!r}.")
        if not isinstance(self.top_p, int | float) or not 0 < self.top_p <= 1:
            raise Error(f"`top_p` must be above 0 and at most 1, not {self.top_p!r}.")
        if self.key is None and self.temperature and (self.temperature, self.top_k, self.top_p) != (1, None, 1):
            raise Error(
                "`temperature`, `top_k` and `top_p` are for sampling. Pass `key=` too, such as the step's number."
            )

    def choose(self, logits: Tensor, places: Sequence[tuple[int, int]]) -> list[int]:
        """A token for each row. Its noise goes by the key and its place: the prompt's number and the position."""
        if self.key is not None and self.temperature:
            logits = self._likely(logits.to(wide(logits.dtype)) / max(self.temperature, _COLDEST))
            uniform, generator = torch.empty_like(logits), torch.Generator(logits.device)
            for row, place in zip(uniform, places, strict=True):
                row.uniform_(torch.finfo(row.dtype).tiny, generator=generator.manual_seed(derive(self.key, *place)))
            logits = logits - uniform.log_().neg_().log_()  # With Gumbel noise, the largest one is a sample.
        best, tokens = logits.max(1)
        if best.isnan().any():
            raise Error("The model's logits are NaN. Check the parameters, and the range of their dtype.")
        return tokens.tolist()

    def _likely(self, logits: Tensor) -> Tensor:
        """With -inf for the words that `top_k`, and then `top_p`, leave out."""
        if self.top_k is None and self.top_p == 1:
            return logits
        ranked = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1])).values
        if self.top_p < 1:
            last = (ranked.softmax(1).cumsum(1)[:, :-1] < self.top_p).sum(1, keepdim=True)
            ranked = ranked.gather(1, last)
        return logits.masked_fill(logits < ranked[:, -1:], -math.inf)
