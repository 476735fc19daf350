"""The attention that `transformers` calls in place of its own. Whoever runs the model says what it attends to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from fpipe.errors import Error
from fpipe.layers.causal import Past, attention

_NAME = "fpipe_attention"


@dataclass(frozen=True)
class Mask:
    """Stands for a mask, which is never built. `sees(row, head, query, key)` is its definition in `transformers`."""

    window: int | None
    sees: Callable[..., Tensor]


Attend = Callable[[Tensor, Tensor, Tensor, float | None, Mask], Tensor]  # of q, k, v, the scale and the mask


@dataclass(frozen=True)
class WithPast:
    """Attends to the ancestors too. `past` has an entry for each call, and `carry` gets those for the children."""

    past: tuple[Past, ...] | None = None
    carry: list[Past] = field(default_factory=list)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, mask: Mask) -> Tensor:
        past = self.past[len(self.carry)] if self.past else None
        out, past = attention(q, k, v, past, scale=scale, window=mask.window)
        self.carry.append(past)
        return out


# Not all models pass an argument on from their forward to their attention.
_current: ContextVar[Attend | None] = ContextVar("attend", default=None)


@contextmanager
def attending(attend: Attend) -> Iterator[None]:
    """Within this block, models that went through `replace_attention` call `attend`."""
    token = _current.set(attend)
    try:
        yield
    finally:
        _current.reset(token)


def replace_attention(model: nn.Module) -> None:
    """Change `model` in place. Layers that do not use `AttentionInterface` stay as they are."""
    for part in list(model.modules()):
        if "config" in vars(part):
            vars(part.config)["_attn_implementation_internal"] = _NAME
            part.add_module(_NAME, _AttentionModule())


class _AttentionModule(nn.Module):
    """A module, so that a later stage's replay skips it, and each call belongs to one stage."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, mask: Mask) -> Tensor:
        return (_current.get() or WithPast())(q, k, v, scale, mask).transpose(1, 2).contiguous()


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if dropout:
        raise Error("its attention has dropout")
    if not isinstance(attention_mask, Mask):
        raise Error("its attention has a mask of its own")
    for name, option in options.items():
        if (name == "softcap" and option) or (
            isinstance(option, Tensor) and name not in ("position_ids", "cache_position")
        ):
            raise Error(f"its attention takes `{name}`")
    return getattr(module, _NAME)(query, key, value, scaling, attention_mask), None


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Mask:
    return Mask(local_size, mask_function)


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)
