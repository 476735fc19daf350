"""Finds the random generators and the tensors that a stage captures, among what its code names.

No mode sees a draw from a generator of NumPy's or Python's, or an assignment to an attribute.
"""

import random
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fpipe.core import keys

_KINDS = torch.Generator, random.Random, np.random.Generator, np.random.RandomState
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "fpipe"}
_CALLED_FOR_YOU = "__call__", "forward", "backward", "_modules", "_buffers"
_ENTROPY = frozenset({"default_rng", "RandomState", "Random", "SystemRandom", "urandom", "secrets", "uuid4"})
_UNVERSIONED = frozenset({"data", "numpy", "asarray", "data_ptr", "batch_norm", "instance_norm"})
_ATOMS = type(None), bool, int, float, str, bytes, np.ndarray
_MOST_OBJECTS, _MOST_ITEMS = 5000, 200


class Captures(NamedTuple):
    generators: list[Any]
    tensors: dict[int, Tensor]  # by id
    makes_one: bool  # whether the code names a way to make a generator, which it may leave unseeded
    may_write_unseen: bool  # whether it names a way to write that raises no version counter


def find(roots: Iterable[Any]) -> Captures:
    """Follow closures and containers, and those globals and attributes whose names the code that is found uses."""
    queue, names = deque(roots), set(_CALLED_FOR_YOU)
    unnamed: defaultdict[str, list[Any]] = defaultdict(list)  # attributes that no code has named yet
    seen: dict[int, Any] = {}
    tensors: dict[int, Tensor] = {}
    while queue and len(seen) < _MOST_OBJECTS:
        node = queue.popleft()
        if issubclass(type(node), Tensor):
            tensors[id(node)] = node
        if id(node) in seen or issubclass(type(node), (Tensor, *_ATOMS)):
            continue
        seen[id(node)] = node
        if type(node) is FunctionType and not _is_library(node.__module__):
            used = set(_names(node.__code__))
            queue += [node.__globals__[name] for name in used if name in node.__globals__]
            queue += [value for name in used - names for value in unnamed.pop(name, ())]
            names |= used
        queue += _contents(node)
        for name, value in _attributes(node):
            (queue if name in names else unnamed[name]).append(value)
    defaults = keys.python_generators()
    generators = [node for node in seen.values() if issubclass(type(node), _KINDS) and node not in defaults]
    from_the_system = any(isinstance(generator, random.SystemRandom) for generator in generators)
    return Captures(generators, tensors, from_the_system or bool(_ENTROPY & names), bool(_UNVERSIONED & names))


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _contents(node: Any) -> list[Any]:
    """What is reached without a name."""
    kind = type(node)
    if kind is FunctionType:
        found = [node.__defaults__, node.__kwdefaults__]
        for cell in node.__closure__ or ():
            with suppress(ValueError):  # not assigned yet
                found.append(cell.cell_contents)
        return found
    if kind in (MethodType, BuiltinMethodType, staticmethod, classmethod):
        return [getattr(node, "__self__", None), getattr(node, "__func__", None)]
    if issubclass(kind, partial):
        return [node.func, node.args, node.keywords]
    for base, items in ((dict, dict.values), (list, list.__iter__), (tuple, tuple.__iter__)):
        if issubclass(kind, base):  # A subclass's own methods may do anything, such as import a library.
            return list(islice(items(node), _MOST_ITEMS))
    return list(node.__bases__) if issubclass(kind, type) else [kind]


def _attributes(node: Any) -> list[tuple[str, Any]]:
    if issubclass(type(node), type):
        return [] if _is_library(node.__module__) else list(vars(node).items())
    try:
        found = object.__getattribute__(node, "__dict__")  # runs none of the object's own code
    except AttributeError:
        return []
    return [] if type(node) is ModuleType and _is_library(found.get("__name__")) else list(found.items())
