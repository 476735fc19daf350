"""Attention for `generate`: each row has a length of its own, and adds one token's keys and values in place."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from fpipe.hf.attention import Mask
from fpipe.hf.decoder import Batch
from fpipe.layers.causal import attention

Cache = list[tuple[Tensor, Tensor]]  # for each call of attention: keys and values, as [rows, heads, room, width]


@dataclass(frozen=True)
class WithCache:
    """Attends for one microbatch. `past` is the cache of the round before, if any, and is used up to fill `cache`."""

    batch: Batch
    past: Cache | None
    cache: Cache = field(default_factory=list)
    _masks: dict[int | None, Tensor] = field(default_factory=dict)  # by window

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, mask: Mask) -> Tensor:
        if self.past is None:
            out, (pair,) = attention(q, k, v, scale=scale, window=mask.window)
            self.cache.append(pair)
            return out
        keys, values = map(self._with_token, self.past.pop(0), (k, v))
        self.cache.append((keys, values))
        shortest, longest = self.batch["lengths"]
        seen = slice(max(0, shortest - (mask.window or shortest)), longest)
        if mask.window not in self._masks:
            distance = self.batch["position_ids"][:, None, None] - torch.arange(seen.start, longest, device=q.device)
            self._masks[mask.window] = (distance >= 0) & (distance < (mask.window or longest))
        grouped = q.unflatten(1, (k.shape[1], -1)).squeeze(3)  # The heads that share keys act as tokens of one head.
        out = F.scaled_dot_product_attention(
            grouped, keys[:, :, seen], values[:, :, seen], self._masks[mask.window], scale=scale
        )
        return out.flatten(1, 2).unsqueeze(2)

    def _with_token(self, old: Tensor, new: Tensor) -> Tensor:
        """The room grows by half when it is full, so a token's share of the copying is constant."""
        if (parents := self.batch["parents"]) is not None:
            old = old.index_select(0, parents)
        if (longest := self.batch["lengths"][1]) > old.shape[2]:
            old = F.pad(old, (0, 0, 0, longest // 2))
        return old.scatter_(2, self.batch["position_ids"][:, None, None].expand_as(new), new.to(old.dtype))
