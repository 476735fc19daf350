"""A stage: a pure function, and the paths of the leaves that it reads."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

from fpipe.errors import Error


@dataclass(frozen=True)
class Stage:
    """One step of a model: `fn(params, activation, microbatch) -> activation`.

    `params` is a dotted path into the parameter tree, a pytree of paths, or None; `fn` gets the subtrees in that shape.
    `state` names parts of the state tree in the same way, and makes the call
    `fn(params, activation, microbatch, state) -> (activation, state)`.
    `frozen` lists paths that get no gradient, in addition to the pipeline's.
    `remat` keeps only the stage's input and runs the forward again for the backward.
    `jit` overrides the pipeline's setting for this stage.
    """

    fn: Callable[..., Any]
    params: Any = None
    _: KW_ONLY
    state: Any = None
    frozen: Sequence[str] = ()
    remat: bool = False
    jit: bool | str | None = None

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise Error(f"Stage(fn, params) takes a function first, not {self.fn!r}.")

    @property
    def name(self) -> str:
        """The function's name, for messages."""
        fn = self.fn
        while isinstance(fn, partial):
            fn = fn.func
        return getattr(fn, "__name__", type(fn).__name__)
