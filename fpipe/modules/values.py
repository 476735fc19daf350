"""The values that a user's code passes around: finding them, describing them, and standing in for them."""

import contextlib
import linecache
import os
import sys
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fpipe import errors
from fpipe.core import internals
from fpipe.core.trees import flatten
from fpipe.errors import Error

ANOTHER_EXAMPLE = "Give from_module an example batch that takes this path."
_LIBRARIES = (*(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, errors.__file__)), contextlib.__file__)


def users_frame() -> FrameType:
    """The innermost running frame outside torch and fpipe."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return frame


def place() -> str:
    frame = users_frame()
    file, line = frame.f_code.co_filename, frame.f_lineno
    return f"{file}:{line} (`{linecache.getline(file, line).strip()}`)"


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors among a call's arguments."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list, dict)):
        for item in _items_of(value):
            yield from tensors_in(item)


def _items_of(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def describe(values: Iterable[Any], label: Callable[[Tensor], Any]) -> list[Any]:
    """What of a call's arguments must be equal when it runs again, also on another device."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(label(value))
        elif isinstance(value, (int, float, np.generic)):
            found.append(value)
        elif isinstance(value, (tuple, list, dict)):
            found.append(describe(_items_of(value), label))
        elif isinstance(value, slice):
            found.append(describe((value.start, value.stop, value.step), label))
        elif isinstance(value, np.ndarray):
            found.append(zlib.crc32(value.tobytes()))
    return found


class ReadAhead(Error):
    """A stage read a parameter that only later stages hold."""


class Absent(Tensor):
    """A tensor that this stage does not have. It has a shape, a dtype and a device; to read it raises `error`."""

    why: str
    error: type[Error] = Error

    @staticmethod
    def __new__(cls, why: str, shape: Any, dtype: torch.dtype, device: torch.device | str) -> "Absent":
        self = internals.without_data(cls, shape, dtype, device)
        self.why = why
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Absent({tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        absent = next(tensor for tensor in tensors_in((args, kwargs)) if isinstance(tensor, Absent))
        raise absent.error(f"{place()} reads {absent.why}")


class Opaque:
    """Stands for an object that a call returned in an earlier stage, and that cannot travel. Any use of it fails."""

    def _use(self, method: str, *args: Any) -> Any:
        raise Error(
            f"{place()} uses an object from an earlier stage that is not a tensor or plain data. Use it in the "
            "submodule that made it."
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # a library that asks what the object supports
            raise AttributeError(name)
        return self._use("__getattribute__", name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return next(leaf for leaf in flatten((args, kwargs))[0] if isinstance(leaf, Opaque))._use(func.__name__)


class Unset(Opaque):
    """For a variable that the example set before it read it. Another thread, such as a monitor, gets its `value`."""

    def __init__(self, name: str, value: Any, thread: int | None = None) -> None:
        self._name, self._value, self._thread = name, value if thread else None, thread

    def _use(self, method: str, *args: Any) -> Any:
        if self._thread not in (None, threading.get_ident()):
            return getattr(self._value, method)(*args)
        raise Error(
            f"{place()} uses {self._name!r} before this call has set it, so it would have the value from an earlier "
            "call, but a stage is a pure function. Set it in every call, or make it a persistent buffer, which "
            "becomes state."
        )


def _route_to_use(cls: type[Opaque], operators: str) -> None:
    for name in map("__{}__".format, operators.split()):
        setattr(cls, name, lambda self, *args, name=name: self._use(name, *args))


_route_to_use(Opaque, "eq lt le gt ge call getitem iter float int index neg")
_route_to_use(Opaque, "add radd sub rsub mul rmul truediv rtruediv floordiv rfloordiv mod rmod pow rpow")
_route_to_use(Unset, "bool hash len format str round")
