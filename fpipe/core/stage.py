"""A stage: a pure function, and the paths of the leaves that it reads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

from fpipe.core.origin import Origin
from fpipe.errors import Error

Combine = str | Mapping[str, str | None] | None


@dataclass(frozen=True)
class Stage:
    """One step of a model: `fn(params, activation, microbatch) -> activation`.

    Args:
        fn: A pure function. The first stage's activation is None, and the last one returns the loss.
        params: A dotted path into the parameter tree, a pytree of paths, or None. `fn` gets the subtrees in that shape.
        state: Names parts of the state tree in the same way. `fn` then takes them as a fourth argument, and returns
            `(activation, state)`.
        combine: How the replicas' states become one after a step: "mean", "sum" (of their changes), "max" or "min", or
            a dict of these by path in the state. Without a rule, the replicas must end equal.
        carry: Whether `fn` takes one more argument, last, and returns one more value, last. It gets what it returned
            for the microbatch's parent, or None. That is a pytree, which stays on its rank and is differentiated.
        frozen: Paths that get no gradient, in addition to the pipeline's.
        remat: Whether to hold only the stage's input, and run the forward again for the backward.
        jit: Overrides the pipeline's setting for this stage.
        origin: Set by `from_module`.

    >>> Stage(lambda weight, h, batch: h @ weight, "blocks.0").params
    'blocks.0'
    """

    fn: Callable[..., Any]
    params: Any = None
    _: KW_ONLY
    state: Any = None
    combine: Combine = None
    carry: bool = False
    frozen: Sequence[str] = ()
    remat: bool = False
    jit: bool | str | None = None
    origin: Origin | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise Error(f"Stage(fn, params) takes a function first, not {self.fn!r}.")
        rules_by_path(self.combine)

    @property
    def name(self) -> str:
        """The function's name, for messages."""
        fn = self.fn
        while isinstance(fn, partial):
            fn = fn.func
        return getattr(fn, "__name__", type(fn).__name__)


def rules_by_path(combine: Combine) -> Mapping[str, str | None]:
    """`combine` as a dict, in which the empty path stands for all of the state."""
    rules = combine if isinstance(combine, Mapping) else {"": combine}
    for path, rule in rules.items():
        if not isinstance(path, str) or rule not in ("mean", "sum", "max", "min", None):
            raise Error(f'`combine` is "mean", "sum", "max", "min", or a dict of these by path, not {combine!r}.')
    return rules


def prefixes(path: str) -> list[str]:
    """The paths that cover `path`, from itself to the empty one."""
    parts = path.split(".")
    return [".".join(parts[:count]) for count in range(len(parts), -1, -1)]


def suffixes(path: str) -> list[str]:
    """The paths that the leaf has within each of the trees around it, from the outermost."""
    parts = path.split(".")
    return [".".join(parts[count:]) for count in range(len(parts))]
