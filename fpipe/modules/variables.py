"""Python variables of every kind, behind one interface: to read them, to see which have changed, and to set them."""

import pickle
import random
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from itertools import count
from operator import is_, length_hint
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from fpipe.core import internals

MISSING: Any = object()  # the value of a variable that does not exist
CONTENTS: Any = object()  # the key of a list's, a set's or an array's only variable


class Holder:
    """An object that holds variables. This base class is for a dict."""

    def __init__(self, name: str, target: Any, form: str = "{}[{!r}]") -> None:
        self.name, self.target, self.form = name, target, form

    def read(self) -> dict[Any, Any]:
        return dict(dict.items(self.target))  # past a subclass's own methods, which may do anything

    def write(self, key: Any, value: Any) -> None:
        base: Any = OrderedDict if isinstance(self.target, OrderedDict) else dict
        if value is not MISSING:
            base.__setitem__(self.target, key, value)
        elif dict.__contains__(self.target, key):
            base.__delitem__(self.target, key)

    def size(self) -> int:
        """The number of items, if it is a container or an array."""
        return len(self.target) if isinstance(self.target, dict | list | set | deque) else 0

    def name_of(self, key: Any) -> str:
        return self.name if key is CONTENTS else self.form.format(self.name, key).lstrip(".")


class Items(Holder):
    """A list, a set or a deque."""

    def read(self) -> dict[Any, Any]:
        return {CONTENTS: tuple(self.target)}

    def write(self, key: Any, value: Any) -> None:
        self.target.clear()
        (self.target.update if isinstance(self.target, set) else self.target.extend)(value)


class Class(Holder):
    def read(self) -> dict[Any, Any]:
        return vars(self.target).copy()  # type: ignore[no-any-return]

    def write(self, key: Any, value: Any) -> None:
        if value is not MISSING:
            setattr(self.target, key, value)
        elif key in vars(self.target):
            delattr(self.target, key)


class Fields(Holder):
    """An object without a dict: a closure's cell, or an instance with `__slots__`."""

    def __init__(self, name: str, target: Any, form: str, fields: Mapping[str, Any]) -> None:
        super().__init__(name, target, form)
        self.fields = fields  # the descriptor of each

    def read(self) -> dict[Any, Any]:
        found = {}
        for key, field in self.fields.items():
            try:
                found[key] = field.__get__(self.target)
            except (AttributeError, ValueError):  # it is not set
                continue
        return found

    def write(self, key: Any, value: Any) -> None:
        if value is not MISSING:
            self.fields[key].__set__(self.target, value)
        elif key in self.read():
            self.fields[key].__delete__(self.target)


class Context(Fields):
    """A `ContextVar`. It cannot be unset, so it goes back to its default, or to None."""

    def read(self) -> dict[Any, Any]:
        try:
            return {"value": self.target.get()}
        except LookupError:
            return {"value": None}

    def write(self, key: Any, value: Any) -> None:
        self.target.set(value)


class Array(Holder):
    """A NumPy array, whose only variable has a copy of it."""

    def read(self) -> dict[Any, Any]:
        return {CONTENTS: self.target.copy()}

    def write(self, key: Any, value: Any) -> None:
        self.target[...] = value

    def size(self) -> int:
        return int(self.target.size)


class Marked(Holder):
    """A tensor. Its variable has a mark that every change alters, and cannot be set."""

    def read(self) -> dict[Any, Any]:
        return {CONTENTS: internals.version(self.target)}

    def write(self, key: Any, value: Any) -> None:
        pass


class Position(Marked):
    """An `itertools.count`, or an iterator over a sequence."""

    def read(self) -> dict[Any, Any]:
        return {CONTENTS: hash(repr(self.target)) if type(self.target) is count else length_hint(self.target)}


class Draws(Marked):
    """A random generator of Python's or NumPy's."""

    def read(self) -> dict[Any, Any]:
        generator = self.target
        return {CONTENTS: hash(generator.getstate() if type(generator) is random.Random else pickle.dumps(generator))}


def attributes(name: str, target: Any) -> Holder:
    return Holder(name, vars(target), "{}.{}")


class Variable(NamedTuple):
    holder: Holder
    key: Any

    @property
    def name(self) -> str:
        return self.holder.name_of(self.key)

    @property
    def is_named(self) -> bool:
        """Unlike an entry of a table, such as a cache by shape."""
        return isinstance(self.key, str) and self.key.isidentifier()

    def get(self) -> Any:
        return self.holder.read().get(self.key, MISSING)

    def set(self, value: Any) -> None:
        self.holder.write(self.key, value)


def identical(these: Any, those: Any) -> bool:
    """Whether two sequences have the same objects."""
    return len(these) == len(those) and all(map(is_, these, those))


class Snapshot:
    """The values that some variables have now."""

    def __init__(self, holders: Iterable[Holder]) -> None:
        self.values = {holder: holder.read() for holder in holders}

    def variables(self) -> dict[Variable, Any]:
        return {Variable(holder, key): x for holder, values in self.values.items() for key, x in values.items()}

    def changes(self) -> dict[Variable, Any]:
        """Each variable that has changed since, with its earlier value."""
        found = {}
        for holder, before in self.values.items():
            now = holder.read()
            if identical(before.values(), now.values()):
                continue
            for key in before | now:
                if not _same(key, old := before.get(key, MISSING), now.get(key, MISSING)):
                    found[Variable(holder, key)] = old
        return found


def _same(key: Any, old: Any, new: Any) -> bool:
    if key is CONTENTS:
        if isinstance(old, np.ndarray):
            return bool(old.tobytes() == new.tobytes())
        return identical(old, new) if isinstance(old, tuple) else bool(old == new)
    return old is new or _is_bookkeeping(key, old, new)


def _is_bookkeeping(key: Any, old: Any, new: Any) -> bool:
    """Python itself adds such variables, when it warns, imports or copies."""
    return old is MISSING and (isinstance(new, ModuleType) or (isinstance(key, str) and key.startswith("__")))
