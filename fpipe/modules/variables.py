"""Python variables of every kind, behind one interface: to read them, to see which have changed, and to set them."""

import gc
import re
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from operator import is_
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

MISSING: Any = object()  # the value of a variable that does not exist
CONTENTS: Any = object()  # the key of a list's, a set's or an array's only variable
_LONG = 4096  # items


@dataclass(eq=False)
class Namespace:
    """An object that holds variables. This base class is for a dict. `form` makes a name from `name` and a key."""

    name: str
    target: Any
    form: str = "{}[{!r}]"

    @property
    def has_attributes(self) -> bool:
        return self.form == "{}.{}"

    def referrer(self) -> Any:
        """The object for which `gc.get_referents` lists the values, if there is one."""
        return self.target if type(self) in (Namespace, Items, Fields) else None

    def read(self) -> dict[Any, Any]:
        # A subclass's own methods may do anything.
        return self.target.copy() if type(self.target) is dict else dict(dict.items(self.target))

    def write(self, key: Any, value: Any) -> None:
        base: Any = OrderedDict if isinstance(self.target, OrderedDict) else dict
        base.__delitem__(self.target, key) if value is MISSING else base.__setitem__(self.target, key, value)


class Items(Namespace):
    """A list, a set or a deque."""

    def read(self) -> dict[Any, Any]:
        return {CONTENTS: tuple(self.target)}

    def write(self, key: Any, value: Any) -> None:
        self.target.clear()
        (self.target.update if isinstance(self.target, set) else self.target.extend)(value)


class _Length(Namespace):
    """A list that is too long to copy. What is appended can be taken back."""

    def read(self) -> dict[Any, Any]:
        return {CONTENTS: len(self.target)}

    def write(self, key: Any, value: Any) -> None:
        del self.target[value:]


class Array(Namespace):
    def read(self) -> dict[Any, Any]:
        return {CONTENTS: self.target.copy()}

    def write(self, key: Any, value: Any) -> None:
        self.target[...] = value


class ClassVariables(Namespace):
    def referrer(self) -> Any:
        return gc.get_referents(vars(self.target))[0]

    def read(self) -> dict[Any, Any]:
        return dict(vars(self.target).copy())

    def write(self, key: Any, value: Any) -> None:
        delattr(self.target, key) if value is MISSING else setattr(self.target, key, value)


@dataclass(eq=False, kw_only=True)
class Fields(Namespace):
    """An object without a dict: a closure's cell, or an instance with `__slots__`."""

    descriptors: Mapping[str, Any]

    def read(self) -> dict[Any, Any]:
        found = {}
        for key, field in self.descriptors.items():
            with suppress(AttributeError, ValueError):  # it is not set
                found[key] = field.__get__(self.target)
        return found

    def write(self, key: Any, value: Any) -> None:
        field = self.descriptors[key]
        field.__delete__(self.target) if value is MISSING else field.__set__(self.target, value)


class ContextVariable(Namespace):
    """It cannot be unset, so it goes back to its default, or to None."""

    def read(self) -> dict[Any, Any]:
        with suppress(LookupError):
            return {"value": self.target.get()}
        return {"value": None}

    def write(self, key: Any, value: Any) -> None:
        self.target.set(value)


@dataclass(eq=False, kw_only=True)
class Marked(Namespace):
    """Something that cannot be set back, such as a tensor or an iterator. A change to it alters `mark(target)`."""

    mark: Callable[[Any], int]

    def read(self) -> dict[Any, Any]:
        return {CONTENTS: self.mark(self.target)}

    def write(self, key: Any, value: Any) -> None:
        pass


def container(name: str, target: Any) -> Namespace:
    return Namespace(name, target) if isinstance(target, dict) else Items(name, target)


def is_empty(value: Any) -> bool:
    """Whether this is an empty list or dict, such as a call may leave for the next one to fill."""
    return type(value) in (list, dict, OrderedDict) and not value


def attributes(name: str, target: Any) -> Namespace:
    return Namespace(name, vars(target), "{}.{}")


def last_word(name: str) -> str:
    """That by which code reaches a value, such as `rows` for `self.rows[7]`."""
    return re.split(r"\W", re.sub(r"\[.*?\]", "", name))[-1]


class Variable(NamedTuple):
    namespace: Namespace
    key: Any

    @property
    def name(self) -> str:
        namespace = self.namespace
        return namespace.name if self.key is CONTENTS else namespace.form.format(namespace.name, self.key).lstrip(".")

    @property
    def place(self) -> tuple[int, Any]:
        """The entries of a table, such as a cache by shape, count as one place."""
        return id(self.namespace.target), self.key if isinstance(
            self.key, str
        ) and self.key.isidentifier() else CONTENTS

    def get(self) -> Any:
        return self.namespace.read().get(self.key, MISSING)


Values = Mapping[Variable, Any]


def assign(values: Values) -> None:
    for variable, value in values.items():
        if value is not MISSING or variable.get() is not MISSING:
            variable.namespace.write(variable.key, value)


@contextmanager
def assigned(values: Values) -> Iterator[None]:
    earlier = {variable: variable.get() for variable in values}
    try:
        assign(values)
        yield
    finally:
        assign(earlier)


class Baseline:
    """The values that some variables have now. `counts` says whose changes are of interest."""

    def __init__(self, namespaces: Iterable[Namespace], counts: Callable[[Variable], bool] = lambda _: True) -> None:
        self.values, self.counts = {namespace: namespace.read() for namespace in namespaces}, counts

    def changes(self) -> dict[Variable, Any]:
        """Each variable that has changed since, with its new value."""
        return {
            variable: value
            for namespace, before in self.values.items()
            for key, value in differences(before, namespace.read())
            if self.counts(variable := Variable(namespace, key))
        }

    def earlier(self, variables: Iterable[Variable]) -> dict[Variable, Any]:
        return {variable: self.values[variable.namespace].get(variable.key, MISSING) for variable in variables}


@contextmanager
def undone(variables: Sequence[Variable]) -> Iterator[None]:
    """Takes back what a block does to the places of these variables, and to the lists and dicts that they hold."""

    def cheap(x: Namespace) -> Namespace:
        return _Length(x.name, x.target) if type(x.target) is list and len(x.target) > _LONG else x

    places, own = {x.place for x in variables}, Baseline(map(cheap, {x.namespace for x in variables}))
    values = (
        x for each, found in own.values.items() for key, x in found.items() if Variable(each, key).place in places
    )
    held = Baseline(cheap(container("", value)) for value in values if type(value) in (list, dict))
    try:
        yield
    finally:
        assign(held.earlier(held.changes()) | own.earlier(x for x in own.changes() if x.place in places))


def identical(these: Any, those: Any) -> bool:
    """Whether two sequences have the same objects."""
    return len(these) == len(those) and all(map(is_, these, those))


def differences(before: dict[Any, Any], now: dict[Any, Any]) -> list[tuple[Any, Any]]:
    """The keys and new values that differ between two results of `Namespace.read`."""
    if identical(before.values(), now.values()):
        return []
    pairs = ((key, before.get(key, MISSING), now.get(key, MISSING)) for key in before | now)
    return [(key, new) for key, old, new in pairs if old is not new and not _same(key, old, new)]


def _same(key: Any, old: Any, new: Any) -> bool:
    if key is not CONTENTS:  # Python itself adds such variables, when it warns, imports or copies.
        return old is MISSING and (isinstance(new, ModuleType) or (isinstance(key, str) and key.startswith("__")))
    if isinstance(old, np.ndarray):
        return bool(old.tobytes() == new.tobytes())
    return identical(old, new) if isinstance(old, tuple) else bool(old == new)
