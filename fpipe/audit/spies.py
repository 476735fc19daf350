"""The function mode that the audit listens through.

A dispatch mode would make torch choose other kernels, and the call round differently. There is only one class, since
`torch.compile` compiles a function again under each class of mode.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fpipe.core import internals


class Listener(Protocol):
    """Is told of each call of a torch function. Its own calls reach no mode."""

    def before(self, func: Any, args: Any, kwargs: Any) -> None: ...

    def after(self, func: Any, args: Any, kwargs: Any, result: Any) -> None: ...


class Spy(TorchFunctionMode):
    def __init__(self, *listeners: Listener) -> None:
        super().__init__()
        self._listeners = listeners

    @internals.never_compiled
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        with internals.without_function_modes():
            for listener in self._listeners:
                listener.before(func, args, kwargs)
        result = func(*args, **kwargs)
        with internals.without_function_modes():
            for listener in self._listeners:
                listener.after(func, args, kwargs, result)
        return result


def operands_of(values: Sequence[Any]) -> Iterator[Any]:
    """The tensors and generators among these, and within their lists and tuples."""
    for value in values:
        if isinstance(value, Tensor | torch.Generator):
            yield value
        elif isinstance(value, list | tuple):
            yield from operands_of(value)
