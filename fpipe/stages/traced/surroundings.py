"""Notices when a Python value that a traced function reaches has been replaced, so that its traces can be dropped."""

import sysconfig
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

PACKAGE = str(Path(__file__).parents[2])
_INSTALLED = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), PACKAGE)
_MOST = 20_000  # values watched for one function, nearest first
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")

Reader = Callable[[], Any]


class Surroundings:
    """A function's closure, globals and bound arguments, and the attributes and items that its code can name."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self._readers = _walk(fn)
        self._values = [read() for read in self._readers]

    def changes(self) -> list[Any]:
        """The values that are new since the last call."""
        before, self._values = self._values, [read() for read in self._readers]
        return [
            new
            for old, new in zip(before, self._values, strict=True)
            if old is not new and not (type(old) is type(new) and type(old) in (int, float, str, bytes) and old == new)
        ]


def _is_users(filename: str) -> bool:
    return not filename.startswith((*_INSTALLED, "<frozen"))


def _walk(fn: Callable[..., Any]) -> list[Reader]:
    readers: list[Reader] = []
    queue: deque[Any] = deque([fn])
    seen, names = {}, {"__call__", "forward"}
    unnamed: list[tuple[Any, str]] = []  # attributes that no code met so far mentions

    def watch(read: Reader) -> None:
        readers.append(read)
        queue.append(read())

    while queue and len(readers) < _MOST:
        if id(x := queue.popleft()) not in seen and not isinstance(x, Tensor):
            seen[id(x)] = x
            if isinstance(x, FunctionType):
                for cell in x.__closure__ or ():
                    watch(partial(_contents, cell))
                if _is_users(x.__code__.co_filename):
                    names.update(mentioned := set(_names(x.__code__)))
                    queue += [x.__defaults__, x.__kwdefaults__]
                    for name in mentioned & x.__globals__.keys():
                        watch(partial(x.__globals__.get, name))
            elif isinstance(x, MethodType):
                queue += [x.__func__, x.__self__]
            elif isinstance(x, partial):
                queue += [x.func, x.args, x.keywords]
            elif isinstance(x, np.ndarray) and x.size <= _MOST:
                watch(x.tobytes)
            elif isinstance(x, tuple):
                queue += x[:_MOST]
            elif isinstance(x, dict | list):
                watch(x.__len__)
                for key in list(x if isinstance(x, dict) else range(len(x)))[:_MOST]:
                    watch(partial(x.get, key) if isinstance(x, dict) else partial(_item, x, key))
            elif isinstance(x, nn.Module):  # its forward may be a library's, so every public attribute counts
                queue.append(type(x))
                for name in vars(x):
                    if name in _MODULE_TABLES or not name.startswith("_"):
                        watch(partial(vars(x).get, name))
            elif hasattr(x, "__dict__") and (
                not isinstance(x, ModuleType) or _is_users(vars(x).get("__file__") or "<frozen")
            ):
                queue += x.__bases__ if isinstance(x, type) else [type(x)]
                unnamed += [(vars(x), name) for name in vars(x)]
        if not queue:
            for table, name in unnamed:
                if name in names:
                    watch(partial(table.get, name))
            unnamed = [(table, name) for table, name in unnamed if name not in names]
    return readers


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _contents(cell: CellType) -> Any:
    with suppress(ValueError):  # it has not been assigned yet
        return cell.cell_contents


def _item(items: list[Any], at: int) -> Any:
    return items[at] if at < len(items) else None
