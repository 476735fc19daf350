"""The places in which Python keeps values: containers, classes, objects, cells and context variables.

They are read and set past an object's own methods, which may do anything, such as import a library. For the same
reason, `issubclass(type(x), ...)` stands for `isinstance`, which a proxy answers by running code.
"""

import threading
from collections import OrderedDict, deque
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from enum import Enum
from operator import is_
from types import CellType, MemberDescriptorType
from typing import Any

_Missing = Enum("_Missing", ["MISSING"])  # which is itself again after a pickle
MISSING: Any = _Missing.MISSING  # in place of a value that is not there
CONTENTS: Any = object()  # the key of all that a list, a set or an array holds
_CELL = {"cell_contents": vars(CellType)["cell_contents"]}
_WAYS: dict[type, Any] = {base: (base.__setitem__, base.__delitem__) for base in (OrderedDict, dict, list, deque)}
_WAYS |= {type: (setattr, delattr), object: (object.__setattr__, object.__delattr__)}  # to assign, and to remove


def read(node: Any) -> dict[Any, Any]:
    """What a place holds now. A context variable cannot be unset, so None stands for that."""
    if issubclass(kind := type(node), (list, set, deque)):
        return {CONTENTS: tuple(node)}
    if kind is CellType:
        return read_slots(node, _CELL)
    if issubclass(kind, dict):
        return dict(dict.items(node))
    if issubclass(kind, type):
        return dict(vars(node).copy())
    if kind is ContextVar:
        with suppress(LookupError):
            return {"value": node.get()}
        return {"value": None}
    return {**(own_dict(node) or {}), **read_slots(node, slots(kind))}


def write(node: Any, key: Any, value: Any) -> None:
    """Set an entry, or remove it for MISSING. A frozen class does not prevent that."""
    if key is CONTENTS:
        node.clear()
        (node.update if isinstance(node, set) else node.extend)(value)
    elif (kind := type(node)) is ContextVar:
        node.set(None if value is MISSING else value)
    else:
        assign, remove = _WAYS.get(kind) or next(ways for base, ways in _WAYS.items() if issubclass(kind, base))
        if value is not MISSING:
            assign(node, key, value)
        else:
            with suppress(KeyError, AttributeError):
                remove(node, key)


def differences(before: dict[Any, Any], now: dict[Any, Any]) -> list[tuple[Any, Any]]:
    """The keys that have other objects in a second result of `read`, with these objects."""
    if type(now.get(CONTENTS)) is tuple and identical(before[CONTENTS], now[CONTENTS]):
        return []
    return [(key, new) for key in before | now if (new := now.get(key, MISSING)) is not before.get(key, MISSING)]


def identical(these: Any, those: Any) -> bool:
    """Whether two sequences have the same objects."""
    return len(these) == len(those) and all(map(is_, these, those))


def slots(kind: type) -> dict[str, Any]:
    classes = [cls for cls in kind.__mro__ if "__slots__" in vars(cls)]
    return {name: x for cls in classes for name, x in vars(cls).items() if type(x) is MemberDescriptorType}


def read_slots(node: Any, descriptors: Mapping[str, Any]) -> dict[str, Any]:
    found = {}
    for name, descriptor in descriptors.items():
        try:  # which is faster than `suppress`
            found[name] = descriptor.__get__(node)
        except (AttributeError, ValueError):  # not assigned yet
            continue
    return found


def own_dict(value: Any) -> dict[str, Any] | None:
    """The dict of an object's attributes, if it has one."""
    try:
        found = vars(value) if issubclass(type(value), threading.local) else object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return found if issubclass(type(found), dict) else None
