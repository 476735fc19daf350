"""The values that a user's code passes around: finding them, describing them, and standing in for them."""

import contextlib
import linecache
import os
import sys
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partialmethod
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from fpipe import errors
from fpipe.core import internals
from fpipe.core.trees import flatten
from fpipe.errors import Error

ANOTHER_EXAMPLE = "Give from_module an example batch that takes this path."
_NESTED = tuple, list, dict
FAR = 10**6  # calls ahead, for a counter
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
    for item in _items_of(value) if isinstance(value, _NESTED) else (value,):
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, _NESTED) and item:
            yield from tensors_in(item)


def are_real(values: Any) -> bool:
    """Whether the tensors among these have values, as they do not in a trace or a plan."""
    return not any(tensor.is_meta or internals.fake_mode_of(tensor) for tensor in tensors_in(values))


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


class Unusable:
    """Stands for a Python value that this call does not have. Any use of it raises an error that ends in `why`.

    If it belongs to one `thread`, the others get the `hidden` value: a monitor may read a log at any time.
    """

    def __init__(self, why: str, hidden: Any = None, thread: int | None = None) -> None:
        self._why, self.hidden, self._thread = why, hidden if thread else None, thread

    def _use(self, method: str, *args: Any) -> Any:
        if self._thread in (None, threading.get_ident()):
            raise Error(f"{place()} uses {self._why}")
        return getattr(self.hidden, method)(*args)

    def __repr__(self) -> str:
        return repr(self.hidden)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # a library that asks what the object supports
            raise AttributeError(name)
        return self._use("__getattribute__", name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return next(leaf for leaf in flatten((args, kwargs))[0] if isinstance(leaf, Unusable))._use(func.__name__)


_OPERATORS = "eq lt le gt ge bool hash len iter getitem call float int index round format str neg"
_ARITHMETIC = "add radd sub rsub mul rmul truediv rtruediv floordiv rfloordiv mod rmod pow rpow"
for _method in map("__{}__".format, f"{_OPERATORS} {_ARITHMETIC}".split()):
    setattr(Unusable, _method, partialmethod(Unusable._use, _method))


def altered(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value`, with each flag flipped, each string extended, and `change` applied to each number."""
    if isinstance(value, bool | np.bool_):
        return not value
    if isinstance(value, int | float | np.integer | np.floating):
        return change(value)
    if isinstance(value, np.ndarray) and value.size:
        kinds, places = (value, ...) if value.dtype.kind == "O" else np.unique(value, return_inverse=True)
        return np.array(altered(kinds.tolist(), change)).astype(value.dtype)[places].reshape(value.shape)
    if type(value) in (tuple, list, torch.Size):
        return type(value)([altered(item, change) for item in value])
    if isinstance(value, dict):
        other = value.copy()
        other.update({key: altered(item, change) for key, item in value.items()})
        return other
    return f"{value}?" if type(value) is str else value


def numbers(value: Any) -> list[str]:
    """What `altered` would change, as text, in which NaN equals itself."""
    if isinstance(value, np.ndarray):
        return numbers(value.tolist()) if value.dtype.kind == "O" else [xxhash.xxh3_64_hexdigest(value.tobytes())]
    if type(value) in (tuple, list, torch.Size) or isinstance(value, dict):
        return [number for item in (value.values() if isinstance(value, dict) else value) for number in numbers(item)]
    return [repr(value)] if isinstance(value, int | float | str | np.bool_ | np.integer | np.floating) else []


def larger(number: Any) -> Any:
    return abs(number) * 2 + 1


def smaller(number: Any) -> Any:
    return -abs(number) - 1 if isinstance(number, float | np.floating) or number < 0 else -1
