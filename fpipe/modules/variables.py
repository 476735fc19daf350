"""Python variables of every kind, behind one interface: to read them, to see which have changed, and to set them."""

import gc
import re
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from operator import attrgetter
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from fpipe.core import places
from fpipe.core.places import CONTENTS, MISSING, identical

_LONG = 4096  # items


@dataclass(eq=False)
class Namespace:
    """An object that holds variables. `form` makes a name from `name` and a key."""

    name: str
    target: Any
    form: str = "{}[{!r}]"

    @property
    def has_attributes(self) -> bool:
        return self.form == "{}.{}"

    def referrer(self) -> Any:
        """The object for which `gc.get_referents` lists the values, if there is one."""
        if issubclass(kind := type(self.target), type):
            return gc.get_referents(vars(self.target))[0]
        return self.target if type(self) in (Namespace, Slots) and kind is not ContextVar else None

    def read(self) -> dict[Any, Any]:
        return self.target.copy() if type(self.target) is dict else places.read(self.target)

    def write(self, key: Any, value: Any) -> None:
        places.write(self.target, key, value)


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


@dataclass(eq=False, kw_only=True)
class Slots(Namespace):
    descriptors: Mapping[str, Any]

    def read(self) -> dict[Any, Any]:
        return places.read_slots(self.target, self.descriptors)


@dataclass(eq=False, kw_only=True)
class Marked(Namespace):
    """Something that cannot be set back, such as a tensor or an iterator. A change to it alters `mark(target)`."""

    mark: Callable[[Any], int]

    def read(self) -> dict[Any, Any]:
        return {CONTENTS: self.mark(self.target)}

    def write(self, key: Any, value: Any) -> None:
        pass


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
        is_name = isinstance(self.key, str) and self.key.isidentifier()
        return id(self.namespace.target), self.key if is_name else CONTENTS

    @property
    def family(self) -> tuple[int, Any]:
        """As `place`, but `["len_4"]` and `["len_7"]` count as one too."""
        target, key = self.place
        return target, key if key is CONTENTS or self.namespace.has_attributes else re.sub(r"\d+", "*", key)

    def get(self) -> Any:
        return self.namespace.read().get(self.key, MISSING)


Values = Mapping[Variable, Any]


def assign(values: Values) -> None:
    for variable, value in values.items():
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
def restored(namespaces: Iterable[Namespace]) -> Iterator[None]:
    """Takes back what a block does to these."""
    baseline = Baseline(namespaces)
    try:
        yield
    finally:
        assign(baseline.earlier(baseline.changes()))


@contextmanager
def undone(variables: Sequence[Variable], *, exactly: bool = False) -> Iterator[None]:
    """Takes back what a block does to the families of these variables, and to the lists and dicts that they hold.

    With `exactly`, only to their places.
    """

    def cheap(x: Namespace) -> Namespace:
        return _Length(x.name, x.target) if type(x.target) is list and len(x.target) > _LONG else x

    group = attrgetter("place" if exactly else "family")
    wanted, own = set(map(group, variables)), Baseline(map(cheap, {x.namespace for x in variables}))
    tables = ((each, key, x) for each, found in own.values.items() for key, x in found.items())
    values = (x for each, key, x in tables if type(x) in (list, dict) and group(Variable(each, key)) in wanted)
    held = Baseline(cheap(Namespace("", value)) for value in values)
    try:
        yield
    finally:
        assign(held.earlier(held.changes()) | own.earlier(x for x in own.changes() if group(x) in wanted))


def watch(variables: Sequence[Variable]) -> Callable[[], list[Variable]]:
    """Before a call: a function that gives those whose place it has changed, or the container that they hold."""
    own = Baseline({x.namespace for x in variables})
    held = {x: value for x, value in own.earlier(variables).items() if issubclass(type(value), (list, dict, deque))}
    within = {x: Baseline([Namespace("", value)]) for x, value in held.items()}

    def changed() -> list[Variable]:
        now = own.changes()
        found = {
            x.place for x, old in own.earlier(now).items() if not (type(old) is type(now[x]) is int and old == now[x])
        }
        return [x for x in variables if (found and x.place in found) or (x in within and within[x].changes())]

    return changed


def differences(before: dict[Any, Any], now: dict[Any, Any]) -> list[tuple[Any, Any]]:
    """The keys and new values that differ between two results of `Namespace.read`."""
    if identical(before.values(), now.values()) and next(reversed(before), None) is next(reversed(now), None):
        return []  # A new key would be the last.
    found = places.differences(before, now)
    return found and [(key, new) for key, new in found if not _same(key, before.get(key, MISSING), new)]


def _same(key: Any, old: Any, new: Any) -> bool:
    if key is not CONTENTS:  # Python itself adds such variables, when it warns, imports or copies.
        return old is MISSING and (isinstance(new, ModuleType) or (isinstance(key, str) and key.startswith("__")))
    return bool(old.tobytes() == new.tobytes() if isinstance(old, np.ndarray) else type(old) is int and old == new)
