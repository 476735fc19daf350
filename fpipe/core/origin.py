"""What the stages of a module know about its tensors, beyond the paths of their leaves."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

Hook = Callable[[Tensor], Tensor | None]
# Neighbouring stages as one function: `fn(begin, params, x, batch, states) -> (y, states)`. `params` is a list and
# `states` a dict, of the stages' own trees. It calls `begin(i)` as the i-th stage begins.
Joined = Callable[[Callable[[int], None], Sequence[Any], Any, Any, dict[int, Any]], tuple[Any, dict[int, Any]]]
_BUFFER = "_fpipe_buffer"


class OptionalPath(str):
    """A path that gives None if the tree lacks it. That of a buffer is one: the stage then uses the module's own."""


def mark_buffer(leaf: Tensor) -> Tensor:
    """Tell `fp.optim` and `fp.load`, which see no stages, that this leaf is a module's constant buffer."""
    vars(leaf)[_BUFFER] = True
    return leaf


def is_buffer(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and hasattr(leaf, _BUFFER)


@dataclass(frozen=True, eq=False)
class Origin:
    """Everything is keyed by the module's names."""

    aliases: Mapping[str, str] = field(default_factory=dict)  # from each other name of a tied tensor to its first
    saved: Mapping[str, Tensor] = field(default_factory=dict)  # buffers that are leaves or state, as they were built
    unsaved: Mapping[str, Tensor] = field(
        default_factory=dict
    )  # the other buffers, which the stages keep to themselves
    hooks: Mapping[str, tuple[Hook, ...]] = field(default_factory=dict)  # on the parameters' gradients
    parameter_name: Callable[[Tensor], str | None] = lambda _: None  # if the tensor is one of the module's own
    samples: Mapping[str, list[Any]] = field(default_factory=dict)  # of this stage's buffers and tensor attributes
    # Given the functions of neighbouring stages: one that runs the module's Python once for all, if there is one.
    join: Callable[[Sequence[Callable[..., Any]]], Joined | None] = lambda _: None
    module: nn.Module | None = None  # if loading must go through its `load_state_dict`
    reader: Callable[[], Any] | None = None  # makes a `checkpoint.initial.Reader`, if a library converts its files
