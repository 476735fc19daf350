"""The parts of a search for what a function can reach. `audit` and `modules` each decide how far theirs goes."""

import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import partial, partialmethod
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType
from typing import Any

# pytest rewrites each `assert` in a test's stages to call its own modules, which would take seconds to search.
_TRUSTED = sys.stdlib_module_names | {"torch", "numpy", "fpipe", "_pytest"}
Found = tuple[Any, Any]  # a name or a path, and a value


class Frontier:
    """The values still to visit. An attribute waits until some code mentions its name."""

    def __init__(self, roots: Iterable[Found], names: Iterable[str]) -> None:
        self.queue, self.names = deque(roots), set(names)
        self._waiting = defaultdict[str, list[Found]](list)

    def add_attribute(self, name: str, found: Found) -> None:
        (self.queue if name in self.names else self._waiting[name]).append(found)

    def mention(self, names: Iterable[str]) -> None:
        for name in names:
            self.names.add(name)
            self.queue += self._waiting.pop(name, ())


def package(module: Any) -> str:
    return str(module).partition(".")[0]


def is_trusted(module: Any) -> bool:
    """Whether the module of this name is part of torch, NumPy, fpipe, pytest or the standard library."""
    return package(module) in _TRUSTED


def codes(code: CodeType) -> Iterator[CodeType]:
    """This code, and that of the functions and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from codes(constant)


def names_and_strings(code: CodeType) -> tuple[str, ...]:
    return *code.co_names, *(constant for constant in code.co_consts if type(constant) is str)


def cells(fn: FunctionType) -> dict[str, CellType]:
    return dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))


def wrapped(value: Any) -> list[Any]:
    """What a method, a partial or a weak reference stands for. Other values have nothing."""
    if issubclass(kind := type(value), (MethodType, BuiltinMethodType, staticmethod, classmethod)):
        return [getattr(value, "__func__", None), getattr(value, "__self__", None)]
    if issubclass(kind, (partial, partialmethod)):
        return [value.func, value.args, value.keywords]
    return [value()] if kind is weakref.ref else []
