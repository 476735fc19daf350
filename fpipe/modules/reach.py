"""Finds the variables that a module's code can reach: in globals, closures, classes and helper objects."""

import dis
import gc
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from itertools import count, islice
from operator import length_hint
from queue import Queue
from threading import Lock, RLock, Thread, active_count
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from fpipe.core import internals, keys, places, search
from fpipe.core.packets import PLAIN
from fpipe.core.search import package
from fpipe.modules.calls import SharedHook
from fpipe.modules.values import Absent
from fpipe.modules.variables import Array, Marked, Namespace, Slots, Variable, attributes, last_word
from fpipe.modules.writes import changed_names, computes_names, only_written

_CONTAINERS = dict, list, set, deque, tuple, frozenset, np.ndarray
_PLAIN_CONTAINERS = dict, list, set, deque, tuple, Counter, OrderedDict, defaultdict
_ATOMS = frozenset({bool, int, float, str, bytes, type(None)})
_FOR_THREADS = Thread, Queue, type(Lock()), type(RLock())
# Unless the code changes something through the name of a container or array:
_LARGE = 4096  # items. The objects within a larger one are not entered.
_HUGE = 1 << 20  # items. Only the length of a larger one is watched.


def is_installed(module: str) -> bool:
    file = str(getattr(sys.modules.get(package(module)), "__file__", ""))
    return "site-packages" in file or "dist-packages" in file


class Reach:
    """Everything that code can reach from named values, without entering torch, NumPy or the standard library.

    An attribute is followed only if some code that was reached mentions its name. `skips` says which other Python
    modules are not entered.
    """

    _called_for_you: tuple[str, ...] = ("forward",)

    def __init__(self, roots: Iterable[tuple[str, Any]], skips: Callable[[str], bool] = lambda _: False) -> None:
        self.namespaces: dict[int, Namespace] = {}  # by the id of their target
        self.asks_for_class = False  # whether a function may test `type(x) is Parameter`
        self._skips, self._frontier = skips, search.Frontier(roots, self._called_for_you)
        self._pending = self._frontier.queue
        self._scopes: set[int] = set()  # the ids of the functions' globals and cells
        self._codes: set[CodeType] = set()
        self._large: dict[int, list[str]] = {}  # by id, the names of each large container that has not been entered
        self._seen: dict[int, Any] = {}
        while self._pending:
            self._follow()
            self._enter_large()

    def _follow(self) -> None:
        while self._pending:
            name, value = self._pending.popleft()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(name, value)
            elif id(value) in self._large:
                self._large[id(value)].append(name)

    def _enter_large(self) -> None:
        """A large container is taken for a data set, unless the code changes something through one of its names."""
        changed = changed_names(self._codes) if self._large else set()
        for key, names in list(self._large.items()):
            if not changed.isdisjoint(map(last_word, names)):
                del self._large[key]
                self.namespaces.pop(key, None)
                self._container(names[0], self._seen[key], is_changed=True)

    def names(self, variable: Variable) -> bool:
        """Whether the code may read or set a variable, which another `Reach` has found."""
        key = id(variable.namespace.target)
        is_named = not variable.namespace.has_attributes or variable.key in self._frontier.names
        return is_named and (key in self.namespaces or key in self._scopes)

    def _visit(self, name: str, value: Any) -> None:
        kind = type(value)  # not isinstance, which a proxy may answer by running code
        if kind is SharedHook:  # Hooks are roots.
            return
        if mark := _mark_of(value):
            self._hold(Marked(name, value, mark=mark))
        elif kind is FunctionType:
            self._function(value)
        elif parts := search.wrapped(value) or _accessors(value):
            self._pending.extend((name, part) for part in parts)
        elif kind is ContextVar:
            self._hold(Namespace(name, value, "{}"))
            self._pending.append((name, places.read(value)["value"]))
        elif issubclass(kind, type) and not self._is_closed(value.__module__):
            # A module's constructor does not run in a forward, and leads to most of a library.
            ignored = "__init__" if issubclass(value, nn.Module) else ""
            self._namespace(Namespace(value.__name__, value, "{}.{}"), ignored)
            self._pending.extend((base.__name__, base) for base in value.__bases__)
        elif issubclass(kind, ModuleType) and not self._is_closed(vars(value).get("__name__")):
            self._namespace(attributes(name, value))
        elif (kind is np.ndarray and value.flags.writeable) or not issubclass(kind, (type, ModuleType, Absent, *PLAIN)):
            self._object(name, value)

    def _object(self, name: str, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, _CONTAINERS):
            self._container(name, value, is_changed=False)
        if issubclass(kind, nn.Module):
            self._pending.extend((f"{name}.{key}", child) for key, child in vars(value).get("_modules", {}).items())
        elif package(kind.__module__) in ("logging", "fpipe") or self._skips(kind.__module__) or _is_service(value):
            return
        self._pending.append((kind.__name__, kind))
        if (own := places.own_dict(value)) is not None:
            self._namespace(Namespace(name, own, "{}.{}"))
        if slots := places.slots(kind):
            self._namespace(Slots(name, value, "{}.{}", descriptors=slots))

    def _container(self, name: str, value: Any, *, is_changed: bool) -> None:
        kind = type(value)
        size = value.size if kind is np.ndarray else len(value)
        if size > _HUGE and not is_changed:
            self._hold(Marked(name, value, mark=len))
        elif not issubclass(kind, tuple | frozenset):
            self._hold(Array(name, value) if kind is np.ndarray else Namespace(name, value))
        items: Any = () if kind is np.ndarray else dict.items(value) if issubclass(kind, dict) else enumerate(value)
        if size > _LARGE and not is_changed:  # The methods of its items may be what changes them.
            self._large[id(value)] = [name]
            self._pending.extend((cls.__name__, cls) for cls in {type(item): 0 for _, item in islice(items, _LARGE)})
        else:
            self._pending.extend((f"{name}[{key!r}]", item) for key, item in items if type(item) not in _ATOMS)

    def _function(self, fn: FunctionType) -> None:
        """Of a trusted function, such as a decorator's wrapper, only the functions in its closure are followed."""
        cells = [Namespace(name, cell, "{}") for name, cell in search.cells(fn).items()]
        is_closed = self._is_closed(fn.__globals__.get("__name__"))
        ignored = set() if is_closed else self._ignored(fn)
        cells = [cell for cell in cells if cell.name not in ignored]
        contents = ((cell.name, value) for cell in cells for value in cell.read().values())
        self._pending.extend((name, value) for name, value in contents if callable(value) or not is_closed)
        if is_closed:
            return
        self._scopes |= {id(fn.__globals__), *(id(cell.target) for cell in cells)}
        self._pending.append((f"a default argument of {fn.__name__}", (fn.__defaults__, fn.__kwdefaults__)))
        if vars(fn) or _names_itself(fn) or not is_installed(fn.__module__):
            self._namespace(attributes(fn.__name__, fn))
        if not is_installed(fn.__module__):  # A library changes something under every common name.
            self._codes.update(search.codes(fn.__code__))
        for code in search.codes(fn.__code__):
            self.asks_for_class |= "Parameter" in code.co_names and not {"type", "__class__"}.isdisjoint(code.co_names)
            operations = set(code.co_code[::2])
            if dis.opmap["STORE_GLOBAL"] in operations or "globals" in code.co_names:
                self._hold(Namespace("", fn.__globals__, "{}.{}"))
            for cell in cells:
                if dis.opmap["STORE_DEREF"] in operations and cell.name in code.co_freevars:
                    self._hold(cell)
            names = [name for name in code.co_names if name not in ignored]
            self._pending.extend((name, fn.__globals__[name]) for name in names if name in fn.__globals__)
            if dis.opmap["IMPORT_NAME"] in operations and not is_installed(fn.__module__):
                paths = (path for name in names for path in (name, f"{fn.__globals__.get('__package__')}.{name}"))
                self._pending.extend((path, sys.modules[path]) for path in paths if path in sys.modules)
            self._frontier.mention(name for name in search.names_and_strings(code) if name not in ignored)

    def _ignored(self, fn: FunctionType) -> set[str]:
        """The names in a function that are not followed."""
        return set()

    def _hold(self, namespace: Namespace) -> None:
        self.namespaces.setdefault(id(namespace.target), namespace)

    def _namespace(self, namespace: Namespace, ignored: str = "") -> None:
        self._hold(namespace)
        for key, value in namespace.read().items():
            if type(key) is str and key not in (ignored, "__dataclass_fields__"):
                found = Variable(namespace, key).name, value
                if key.startswith("__") and callable(value):
                    self._pending.append(found)
                else:
                    self._frontier.add_attribute(key, found)

    def _is_closed(self, module: Any) -> bool:
        return search.is_trusted(module) or self._skips(str(module))


class Reads(Reach):
    """The part of a `Reach` that its code may read. The rest is only written to, so no result depends on it."""

    _called_for_you = "forward", "setup_context", "backward"

    def __init__(self, whole: Reach, roots: Iterable[tuple[str, Any]]) -> None:
        self._whole, self._written = whole, set[str]()
        # Any other object may run its methods when it is written to, or share its memory.
        super().__init__([*roots, *(("", x) for x in whole._seen.values() if type(x) not in _PLAIN_CONTAINERS)])
        # Code that computes a name may read any attribute, and call a function that the search has not met.
        self._is_all = any(map(computes_names, self._codes))

    def includes(self, variable: Variable) -> bool:
        if self._is_all:
            return True
        if variable.namespace.has_attributes:
            return variable.key in self._frontier.names or variable.key not in self._written
        return self.names(variable) or not self._whole.names(variable)

    def _object(self, name: str, value: Any) -> None:
        if any(package(cls.__module__) == "torch" for cls in type(value).__mro__):  # whose code is not searched
            self._frontier.mention(places.own_dict(value) or ())
        elif type(value).__module__ == "builtins" and type(value) not in _CONTAINERS:  # such as `table.values()`
            self._pending.extend((name, x) for x in gc.get_referents(value) if type(x) in _PLAIN_CONTAINERS)
        super()._object(name, value)

    def _container(self, name: str, value: Any, *, is_changed: bool) -> None:
        super()._container(name, value, is_changed=is_changed or id(value) not in self._whole._large)

    def _ignored(self, fn: FunctionType) -> set[str]:
        if is_installed(fn.__module__):  # too much code to take apart
            return set()
        written = {code: only_written(code) for code in search.codes(fn.__code__)}
        read = ({*code.co_freevars, *search.names_and_strings(code)} - written[code] for code in written)
        self._written |= (ignored := set().union(*written.values()).difference(*read))
        return ignored


@contextmanager
def named_by_this_thread() -> Iterator[Callable[[Variable], bool]]:
    """Tells whether the code that has run in the block names a variable. If not, another thread has changed it."""
    if active_count() == 1 or sys.getprofile():
        yield lambda _: True
        return
    modules: dict[CodeType, Any] = {}

    def note(frame: FrameType, event: str, _: Any) -> None:
        if event == "call":
            modules[frame.f_code] = frame.f_globals.get("__name__")

    def is_named(variable: Variable) -> bool:
        codes = [code for code, module in modules.copy().items() if not search.is_trusted(module)]
        word = last_word(variable.name)
        return any(word in (code.co_name, *code.co_freevars, *search.names_and_strings(code)) for code in codes)

    sys.setprofile(note)
    try:
        yield is_named
    finally:
        sys.setprofile(None)


def _accessors(value: Any) -> list[Any]:
    if issubclass(type(value), property):
        return [value.fget, value.fset]
    return [value.func] if issubclass(type(value), cached_property) else []


def _mark_of(value: Any) -> Callable[[Any], int] | None:
    """For a value that cannot be set back: a function of it that a change alters."""
    kind = type(value)
    if issubclass(kind, Tensor):
        return None if issubclass(kind, Absent) else internals.version
    if kind in keys.PYTHON_GENERATORS and value not in keys.python_generators():  # the step's key sets those
        return lambda generator: hash(keys.states_of([generator])[id(generator)])
    if kind is count:
        return lambda counter: hash(repr(counter))
    if kind.__module__ == "builtins" and hasattr(kind, "__length_hint__"):  # an iterator over a sequence
        return length_hint
    return None


def _names_itself(fn: FunctionType) -> bool:
    """As a function must that gives itself an attribute."""
    return fn.__code__.co_name in (*fn.__code__.co_names, *fn.__code__.co_freevars)


def _is_service(value: Any) -> bool:
    """Whether this is a library's object that other threads use, such as a writer of logs."""
    uses_threads = any(issubclass(type(x), _FOR_THREADS) for x in (places.own_dict(value) or {}).values())
    return uses_threads and is_installed(type(value).__module__)
