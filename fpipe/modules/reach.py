"""Finds the variables that a module's code can reach: in globals, closures, classes and helper objects."""

import contextvars
import dis
import random
import sys
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial, partialmethod
from itertools import chain, count
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from fpipe.core.packets import PLAIN
from fpipe.modules.copies import Blueprint
from fpipe.modules.values import Absent, Unset, items_of
from fpipe.modules.variables import (
    CONTENTS,
    MISSING,
    Array,
    Class,
    Context,
    Draws,
    Fields,
    Holder,
    Items,
    Marked,
    Position,
    Snapshot,
    Variable,
    attributes,
)

_TRUSTED = frozenset({*sys.stdlib_module_names, "torch", "numpy", "fpipe"})
_WRAPPERS = {  # callables, and the attributes in which they keep what they call
    (MethodType, staticmethod, classmethod): ("__func__", "__self__"),
    (partial, partialmethod, cached_property): ("func", "args", "keywords"),
    (property,): ("fget", "fset"),
}
_DEFAULT_GENERATORS = random.seed.__self__, np.random.rand.__self__  # type: ignore[attr-defined]
_LARGE = 4096  # items. A larger container or NumPy array is watched in the example alone, and not entered.
_HUGE = 1 << 20  # a larger one is taken for data, and passed over


class Surroundings:
    """The variables around a module and its loss function. The submodules' own attributes are left to `Copy`."""

    def __init__(self, blueprint: Blueprint, loss_fn: Callable[..., Any]) -> None:
        roots = [("", blueprint.root), ("loss_fn", loss_fn), *(("a hook", hook) for hook in blueprint.hooks)]
        everything, near = Reach(libraries=True), Reach()
        everything.add(roots)
        near.add(roots)
        self.holders = [holder for target, holder in everything.holders.items() if target not in blueprint.templates]
        self.asks_for_class = near.asks_for_class
        self._owned, self._near = blueprint.owned, near.holders.keys() | blueprint.owned

    def owns(self, place: Any) -> bool:
        """Whether the place lies in the private copy of the module, where nothing else can read it."""
        return isinstance(place, Variable) and id(place.holder.target) in self._owned

    def can_unset(self, variable: Variable, value: Any) -> bool:
        """Whether a call may begin without it. Outside the module only a flag may, since a thread might read a log."""
        if not variable.is_named or id(variable.holder.target) not in self._near:
            return False
        return isinstance(value, PLAIN if self.owns(variable) else bool)

    def tensors(self) -> dict[str, Tensor]:
        """Those that the module keeps in attributes."""
        own = (holder for holder in self.holders if id(holder.target) in self._owned)
        return {holder.name: holder.target for holder in own if isinstance(holder.target, Tensor)}

    def to_watch(self, known: Container[Any], settled: Iterable[Any]) -> list[Holder]:
        """What to check in each call. Installed libraries have too many variables, and known logs grow too long."""
        near = [holder for holder in self.holders if id(holder.target) in self._near and holder.size() <= _LARGE]
        found = [holder for holder in near if (id(holder.target), CONTENTS) not in known]
        return list(dict.fromkeys([*found, *(place.holder for place in settled if isinstance(place, Variable))]))

    @contextmanager
    def restored(self) -> Iterator[Callable[[], dict[Variable, Any]]]:
        """Gives a function for the variables that have changed, with their new values, and afterwards sets them back.

        A variable outside the module stays if it holds more than data: a library may have set itself up.
        """
        snapshot = Snapshot(self.holders)
        try:
            yield lambda: {variable: variable.get() for variable in snapshot.changes()}
        finally:
            for variable, old in snapshot.changes().items():
                if self.owns(variable) or _is_data(variable.get()):
                    variable.set(old)


def _is_data(value: Any) -> bool:
    if isinstance(value, tuple | list | dict):
        return all(map(_is_data, items_of(value)))
    return value is MISSING or isinstance(value, (Tensor, Unset, *PLAIN))


class Reach:
    """Everything that code can reach from some values, without entering torch, NumPy or the standard library.

    An attribute is followed only if some code that was reached mentions its name. Without `libraries`, no installed
    package is entered.
    """

    def __init__(self, libraries: bool = False) -> None:
        self.holders: dict[int, Holder] = {}  # by the id of their target
        self.asks_for_class = False  # whether a function may test `type(x) is Parameter`
        self._libraries = libraries
        self._seen: dict[int, Any] = {}
        self._pending: deque[tuple[str, Any]] = deque()
        self._mentioned = {"forward"}
        self._unmentioned: dict[str, list[tuple[str, Any]]] = {}

    def add(self, roots: Iterable[tuple[str, Any]]) -> None:
        self._pending.extend(roots)
        while self._pending:
            name, value = self._pending.popleft()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(name, value)

    def _visit(self, name: str, value: Any) -> None:
        kind = type(value)  # not isinstance, which a proxy may answer by running code
        if issubclass(kind, Tensor) and not issubclass(kind, Absent):
            self._hold(Marked(name, value))
        elif kind is count or (kind.__module__ == "builtins" and hasattr(kind, "__length_hint__")):
            self._hold(Position(name, value))
        elif kind in (random.Random, np.random.RandomState, np.random.Generator):
            if value not in _DEFAULT_GENERATORS:  # which the step's key sets
                self._hold(Draws(name, value))
        elif kind is np.ndarray and value.size <= _HUGE:
            self._hold(Array(name, value))
        elif issubclass(kind, (Absent, *PLAIN)):
            return
        elif kind is FunctionType:
            self._function(value)
        elif fields := next((fields for kinds, fields in _WRAPPERS.items() if issubclass(kind, kinds)), None):
            self._pending.extend((name, getattr(value, field, None)) for field in fields)
        elif issubclass(kind, type):
            self._class(value)
        elif issubclass(kind, ModuleType):
            if not self._is_closed(vars(value).get("__name__")):
                self._namespace(attributes(name, value))
        elif kind is contextvars.ContextVar:
            self._hold(holder := Context(name, value, "{}", {}))
            self._pending.extend((name, item) for item in holder.read().values())
        else:
            self._object(name, value)

    def _object(self, name: str, value: Any) -> None:
        kind = type(value)
        size = len(value) if issubclass(kind, (dict, tuple, list, set, frozenset, deque)) else 0
        if issubclass(kind, (dict, list, set, deque)) and size <= _HUGE:
            self._hold(Holder(name, value) if issubclass(kind, dict) else Items(name, value))
        if size > _LARGE:
            return
        if issubclass(kind, dict):
            self._pending.extend((f"{name}[{key!r}]", item) for key, item in dict.items(value))
        elif issubclass(kind, (tuple, list, set, frozenset, deque)):
            self._pending.extend((f"{name}[{index}]", item) for index, item in enumerate(value))
        if _package(kind.__module__) in ("logging", "fpipe") or kind in (dict, list, set, tuple):
            return
        if not self._libraries and _is_installed(kind.__module__) and not issubclass(kind, nn.Module):
            return
        self._pending.append((kind.__name__, kind))
        if kind.__dictoffset__ and type(getattr(value, "__dict__", None)) is dict:  # a proxy may show another's
            self._namespace(attributes(name, value))
        if fields := {
            key: field
            for base in kind.__mro__
            if "__slots__" in vars(base)
            for key, field in vars(base).items()
            if type(field) is MemberDescriptorType
        }:
            self._namespace(Fields(name, value, "{}.{}", fields))
        if issubclass(kind, nn.Module):
            self._pending.extend((f"{name}.{key}", child) for key, child in vars(value).get("_modules", {}).items())

    def _class(self, cls: type) -> None:
        if not self._is_closed(cls.__module__):
            # A module's constructor does not run in a forward, and leads to most of a library.
            self._namespace(Class(cls.__name__, cls, "{}.{}"), "__init__" if issubclass(cls, nn.Module) else "")
            self._pending.extend((base.__name__, base) for base in cls.__bases__)

    def _function(self, fn: FunctionType) -> None:
        """Of a trusted function, such as a decorator's wrapper, only the functions in its closure are followed."""
        cells = dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))
        holders = {
            name: Fields(name, cell, "{}", {"value": vars(CellType)["cell_contents"]}) for name, cell in cells.items()
        }
        contents = [(name, value) for name, holder in holders.items() for value in holder.read().values()]
        if self._is_closed(fn.__globals__.get("__name__")):
            self._pending.extend((name, value) for name, value in contents if callable(value))
            return
        self._pending.extend(contents)
        self._pending.append((f"a default argument of {fn.__name__}", (fn.__defaults__, fn.__kwdefaults__)))
        self._namespace(attributes(fn.__name__, fn))
        for code in _codes(fn.__code__):
            self.asks_for_class |= "Parameter" in code.co_names and not {"type", "__class__"}.isdisjoint(code.co_names)
            operations = set(code.co_code[::2])
            if dis.opmap["STORE_GLOBAL"] in operations or "globals" in code.co_names:
                self._hold(Holder("", fn.__globals__, "{}.{}"))
            if dis.opmap["STORE_DEREF"] in operations:
                for name in holders.keys() & code.co_freevars:
                    self._hold(holders[name])
            self._pending.extend((name, fn.__globals__[name]) for name in code.co_names if name in fn.__globals__)
            for name in chain(code.co_names, (value for value in code.co_consts if type(value) is str)):
                self._mentioned.add(name)
                self._pending.extend(self._unmentioned.pop(name, ()))

    def _hold(self, holder: Holder) -> None:
        self.holders.setdefault(id(holder.target), holder)

    def _namespace(self, holder: Holder, ignored: str = "") -> None:
        self._hold(holder)
        members = holder.read().items()
        self._offer((key, holder.name_of(key), value) for key, value in members if type(key) is str and key != ignored)

    def _offer(self, members: Iterable[tuple[str, str, Any]]) -> None:
        for key, name, value in members:
            if key in self._mentioned or (key.startswith("__") and callable(value)):
                self._pending.append((name, value))
            else:
                self._unmentioned.setdefault(key, []).append((name, value))

    def _is_closed(self, module: Any) -> bool:
        return _package(module) in _TRUSTED or (not self._libraries and _is_installed(module))


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


def _is_installed(module: Any) -> bool:
    file = str(getattr(sys.modules.get(_package(module)), "__file__", ""))
    return "site-packages" in file or "dist-packages" in file


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)
