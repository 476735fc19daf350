"""Finds what a stage captures from outside, among what its code names.

No mode sees a draw from a generator of NumPy's or Python's, or an assignment to an attribute.
"""

import random
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import Executor
from contextvars import ContextVar
from io import IOBase
from itertools import islice
from queue import Queue
from threading import Thread
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fpipe.core import keys, places, search
from fpipe.core.places import MISSING as MISSING

CapturePath = tuple[Hashable, ...]  # a stage's number, and the keys that lead on from its function
_GENERATORS = torch.Generator, *keys.PYTHON_GENERATORS
CHANGEABLE = Tensor, *_GENERATORS

_CALLED_FOR_YOU = (
    *("__call__", "__enter__", "__exit__", "__next__", "__setitem__", "forward", "backward"),
    *("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"),
)
_NAMESPACES = "__globals__", "__dict__"
ATOMS = type(None), bool, int, float, str, bytes, np.ndarray
_MOST_OBJECTS, _MOST_ITEMS = 5000, 200
_FEW = 8  # entries that are read of a longer list, which is a data set or a log


class Holder(NamedTuple):
    """A container, cell, class or object, to which a stage can assign; or what holds a tensor or a generator."""

    node: Any
    path: CapturePath
    names: set[str] | None = None  # if it holds globals or attributes: those that the code uses

    def place(self, key: Hashable) -> CapturePath:
        """The same in all processes and steps."""
        return *self.path, *slot(self.node, key)[1:]

    def entries(self) -> dict[Hashable, Any]:
        if self.names is None:
            return _contents(self.node)
        namespace = _mapping(self.node)
        return {name: namespace[name] for name in namespace.keys() & self.names}


class Captures(NamedTuple):
    holders: dict[int, Holder]  # by the node's id
    generators: list[Any]  # other than Python's and NumPy's default ones
    names: set[str]  # that the code uses, and those of the objects' packages
    is_whole: bool = True  # False if the search stopped at its limit
    has_iterator: bool = False  # other than a file

    def reaches(self, node: Any, key: Hashable) -> bool:
        holder = self.holders.get(id(node))
        return holder is not None and (holder.names is None or key in holder.names)


def find(roots: Mapping[Any, Any]) -> Captures:
    """Follow closures and containers, and those globals and attributes whose names the code that is found uses."""
    frontier = search.Frontier((((key,), root) for key, root in roots.items()), _CALLED_FOR_YOU)
    queue, names, holders = frontier.queue, frontier.names, dict[int, Holder]()
    seen: dict[int, Any] = {}
    while queue and len(seen) < _MOST_OBJECTS:
        path, node = queue.popleft()
        if id(node) in seen or issubclass(type(node), (Tensor, *ATOMS)) or _is_text(node):
            continue
        seen[id(node)] = node
        # Of a property, only the attributes are followed. Its globals would lead through much of a library.
        fn = node.fget if type(node) is property else node
        if type(fn) is FunctionType and not search.is_trusted(fn.__module__):
            used, scope = _names(fn.__code__), fn.__globals__
            queue += [((*path, "__globals__", name), scope[name]) for name in used & scope.keys() if fn is node]
            frontier.mention(used - names)
            holders.setdefault(id(scope), Holder(scope, (*path, "__globals__"), names))
        contents = _contents(node)
        queue += [((*path, key), child) for key, child in contents.items()]
        if issubclass(type(node), (dict, list, deque, CellType, ContextVar)) or any(map(may_change, contents.values())):
            holders[id(node)] = Holder(node, path)
        if (attributes := _attributes(node)) is not None:
            holders.setdefault(id(attributes), Holder(attributes, (*path, "__dict__"), names))
            for name, value in list(_mapping(attributes).items()):
                frontier.add_attribute(name, ((*path, "__dict__", name), value))
    defaults = keys.python_generators()
    generators = [node for node in seen.values() if issubclass(type(node), _GENERATORS) and node not in defaults]
    system = {"SystemRandom" for generator in generators if isinstance(generator, random.SystemRandom)}
    kinds = set(map(type, seen.values()))
    packages = {search.package(kind.__module__) for kind in kinds}
    has_iterator = any(issubclass(kind, Iterator) and not issubclass(kind, IOBase) for kind in kinds)
    return Captures(holders, generators, names | system | packages, not queue, has_iterator)


def may_change(value: Any) -> bool:
    """Whether this is a tensor or a generator."""
    return issubclass(type(value), CHANGEABLE)


def slot(node: Any, key: Hashable) -> tuple[Hashable, ...]:
    """Tells an entry from all others that exist now. Those of a list count as one."""
    return (id(node),) if isinstance(node, list | deque) else (id(node), key)


def entry(node: Any, key: Hashable) -> Any:
    """What a holder has there now, or MISSING."""
    return (_contents(node) if issubclass(type(node), (list, deque)) else _mapping(node)).get(key, MISSING)


def general(path: CapturePath) -> CapturePath:
    """A number in a path may be that of a step, as in `history[-1]`."""
    return tuple(key for key in path if type(key) is not int)


def follow(node: Any, path: CapturePath) -> Any:
    """Where the keys of a holder's path lead in this process, from the stages' functions; None if nowhere."""
    children: Callable[[Any], Mapping[Any, Any]] = _mapping
    for key in path:
        if node is None:
            break
        if key in _NAMESPACES:
            node, children = getattr(node, "__globals__", None) if key == "__globals__" else _attributes(node), _mapping
        else:
            node, children = children(node).get(key), _contents
    return node


def _is_text(node: Any) -> bool:
    """Whether this is a list of tokens or of strings."""
    return type(node) is list and len(node) > _FEW and set(map(type, node[-_MOST_ITEMS:])) in ({int}, {str})


def _names(code: CodeType) -> set[str]:
    """Strings count where `getattr` or `setattr` may be given them."""
    found: set[str] = set()
    for each in search.codes(code):
        found.update(search.names_and_strings(each) if {"getattr", "setattr"} & set(each.co_names) else each.co_names)
    return found


def _contents(node: Any) -> dict[Any, Any]:
    """What is reached without a name. Of a long container, that is its end."""
    kind = type(node)
    if issubclass(kind, dict):  # A subclass's own methods may do anything, such as import a library.
        return dict(islice(reversed(dict.items(node)), _MOST_ITEMS)) if dict.__len__(node) else {}
    if kind is deque:
        return _contents(list(node))
    for base in list, tuple:
        if issubclass(kind, base):
            start = length - _FEW if (length := base.__len__(node)) > _MOST_ITEMS else 0
            return dict(enumerate(base.__getitem__(node, slice(start, None)), start))
    if kind is CellType or kind is ContextVar:
        return places.read(node)
    if kind is FunctionType:
        return {0: node.__defaults__, 1: node.__kwdefaults__, **search.cells(node)}
    return dict(enumerate(node.__bases__ if issubclass(kind, type) else search.wrapped(node) or [kind]))


def _attributes(node: Any) -> Any:
    """The dict that holds an object's attributes. A class holds its own, and so does an object with slots."""
    if issubclass(kind := type(node), type):
        return None if search.is_trusted(node.__module__) else node
    if issubclass(kind, Queue) or _prefetches(node):  # What another thread does there must not be set back.
        return None
    has_slots = any(not search.is_trusted(x.__objclass__.__module__) for x in places.slots(kind).values())
    if has_slots and not issubclass(kind, (dict, list, tuple, set, deque)):
        return node
    return None if kind is ModuleType and search.is_trusted(vars(node).get("__name__")) else places.own_dict(node)


def _prefetches(node: Any) -> bool:
    """Whether this is an iterable with a thread of its own."""
    if not any("__next__" in vars(cls) or "__iter__" in vars(cls) for cls in type(node).__mro__):
        return False
    return any(issubclass(type(x), (Thread, Executor)) for x in (node, *(places.own_dict(node) or {}).values()))


def _mapping(namespace: Any) -> Mapping[Any, Any]:
    return namespace if type(namespace) is dict else places.read(namespace)
