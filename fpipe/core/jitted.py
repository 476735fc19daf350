"""Keeps `transformers` on one path in a jitted stage's eager calls and in its trace.

That library skips its reads of tensor values when it sees fake tensors or a compiler, and computes the same without
them. So under `jit` it is told of a compiler. No other code is, since it might then compute something else.
"""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

_UNDER_JIT = ContextVar("under_jit", default=False)
_VALUE = "_fpipe_value"
_really_compiling = torch.compiler.is_compiling


def under_jit() -> bool:
    return _UNDER_JIT.get()


@contextmanager
def marked(value: bool = True) -> Iterator[None]:
    """Within this block `under_jit` gives `value`, and so does `torch.compiler.is_compiling` to `transformers`."""
    token, before = _UNDER_JIT.set(value), torch.compiler.is_compiling
    if value and "transformers" in sys.modules:
        torch.compiler.is_compiling = _is_compiling
    try:
        yield
    finally:
        _UNDER_JIT.reset(token)
        torch.compiler.is_compiling = before


def stand_for(blank: torch.Tensor, value: torch.Tensor) -> None:
    vars(blank)[_VALUE] = value


def value_of(tensor: torch.Tensor) -> torch.Tensor:
    """An entry of a stage's input with its values, also if a dry run has given the stage a blank for it."""
    return vars(tensor).get(_VALUE, tensor)  # type: ignore[no-any-return]


def warn_eager(number: int, name: str, reason: str) -> None:
    warnings.warn(f"jit runs stage {number} ({name}) eagerly: {reason}.", stacklevel=1)


def _is_compiling() -> bool:
    caller = str(sys._getframe(1).f_globals.get("__name__"))
    return (under_jit() and caller.startswith("transformers.")) or _really_compiling()
