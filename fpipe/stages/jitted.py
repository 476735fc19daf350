"""Keeps `transformers` on one path in a jitted stage's eager calls and in its trace.

That library skips its reads of tensor values when it finds itself traced, and computes the same without them. So under
`jit` it is always told so. No other code is, since it might then compute something else.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_UNDER_JIT = ContextVar("under_jit", default=False)


def under_jit() -> bool:
    return _UNDER_JIT.get()


@contextmanager
def marked(value: bool = True) -> Iterator[None]:
    """Within this block, `under_jit` gives `value`, and so does the `is_tracing` of `transformers`."""
    library: Any = sys.modules.get("transformers.utils.import_utils") if value != under_jit() else None
    token = _UNDER_JIT.set(value)
    if library:
        before, library.is_torchdynamo_compiling = library.is_torchdynamo_compiling, under_jit
    try:
        yield
    finally:
        _UNDER_JIT.reset(token)
        if library:
            library.is_torchdynamo_compiling = before
