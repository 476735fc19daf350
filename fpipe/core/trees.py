"""Pytrees: optree's containers, plus dataclasses and mappings, with dotted paths for leaves."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import optree
from torch import Tensor

from fpipe.core.leaves import Elsewhere, Shard
from fpipe.errors import Error

Tree = Any

_MARKERS = frozenset({Elsewhere, Shard})
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_LEAVES = _ATOMS | {Tensor}
_COMMON = _LEAVES | _MARKERS  # leaves that need no closer look
_WITHOUT_FIELDS = frozenset({dict, OrderedDict, list, tuple, type(None)})


def _is_marker(node: Any) -> bool:
    return type(node) in _MARKERS


class Structure(NamedTuple):
    """A tree without its leaves. `records` has the dataclasses and mappings, which optree takes for leaves."""

    spec: optree.PyTreeSpec
    records: tuple[tuple[int, type, "Structure"], ...] = ()

    @property
    def size(self) -> int:
        return self.spec.num_leaves + sum(inner.size - 1 for _, _, inner in self.records)

    def unflatten(self, leaves: Sequence[Any]) -> Tree:
        if self.records:
            leaves = list(leaves)
            for index, cls, inner in self.records:
                leaves[index : index + inner.size] = [_record(cls, inner.unflatten(leaves[index : index + inner.size]))]
        return self.spec.unflatten(leaves)

    def keys(self) -> list[tuple[Any, ...]]:
        """For each leaf, the keys, field names and indices that lead to it."""
        keys = _keys(self.spec)
        for index, _, inner in reversed(self.records):
            keys[index : index + 1] = [keys[index] + rest for rest in inner.keys()]  # noqa: SIM118
        return keys

    def paths(self) -> list[str]:
        """The dotted path of each leaf."""
        return [".".join(map(str, keys)) for keys in self.keys()]


def _keys(spec: optree.PyTreeSpec) -> list[tuple[Any, ...]]:
    """Only accessors know the names of fields, as of a named tuple, but they take thirty times as long."""
    kinds: set[type] = set()
    spec.walk(range(spec.num_leaves), lambda kind, _, __: kinds.add(kind))
    if kinds <= _WITHOUT_FIELDS:
        return spec.paths()
    return [tuple(getattr(step, "field", step.entry) for step in steps) for steps in spec.accessors()]


def flatten(tree: Tree, stop: Callable[[Any], bool] | None = None) -> tuple[list[Any], Structure]:
    """The leaves and structure of a tree. None, `Elsewhere`, a `Shard` and whatever `stop` accepts are leaves."""

    is_leaf = _is_marker if stop is None else lambda node: type(node) in _MARKERS or stop(node)
    outer, spec = optree.tree_flatten(tree, is_leaf, none_is_leaf=True)
    leaves, records = [], []
    for index, leaf in enumerate(outer):
        if type(leaf) in _COMMON or isinstance(leaf, Tensor) or (fields := fields_of(leaf)) is None or is_leaf(leaf):
            leaves.append(leaf)
        else:
            inner, structure = flatten(fields, stop)
            leaves += inner
            records.append((index, type(leaf), structure))
    return leaves, Structure(spec, tuple(records))


def tree_map(fn: Callable[[Any], Any], tree: Tree) -> Tree:
    leaves, structure = flatten(tree)
    return structure.unflatten([fn(leaf) for leaf in leaves])


def is_strings(node: Any) -> bool:
    """Whether this is a tuple of strings, into which torch's DataLoader gathers those of tuple samples."""
    return type(node) is tuple and bool(node) and all(isinstance(item, str) for item in node)


def fields_of(node: Any) -> dict[Any, Any] | None:
    """The named children of a mapping or a dataclass; None for anything else."""
    if isinstance(node, Mapping):
        return dict(node)
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)} | getattr(
            node, "__dict__", {}
        )
    return None


def children_of(node: Tree) -> dict[Any, Tree] | None:
    """A container's children, by the names that they have in paths; None for a leaf."""
    if type(node) in (list, tuple):
        return dict(enumerate(node))
    if type(node) in _COMMON:
        return None
    if (fields := fields_of(node)) is not None:
        return fields
    children, structure = flatten(node, lambda child: child is not node)
    if structure.spec.is_leaf():
        return None
    return {keys[0]: child for keys, child in zip(structure.keys(), children, strict=True)}


def containers(tree: Tree, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, Tree]]:
    """Each container in a tree, after its dotted path."""
    if (children := children_of(tree)) is not None:
        yield ".".join(keys), tree
        for key, child in children.items():
            yield from containers(child, (*keys, str(key)))


def _record(cls: Any, fields: dict[Any, Any]) -> Any:
    if issubclass(cls, Mapping):
        try:
            return cls(**fields) if hasattr(cls, "__dataclass_fields__") else cls(fields)
        except TypeError as error:
            raise Error(f"Cannot build a {cls.__name__} from its items ({error}). Use a dict.") from error
    record = object.__new__(cls)  # __post_init__ has had its turn
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


def fresh(tree: Tree, convert: Callable[[Tensor], Tensor] | None = None) -> Tree:
    """The same leaves in new containers. Each tensor goes through `convert`, if that is given.

    This runs for every call of a stage, so the common containers do not go through `flatten`.
    """
    kind = type(tree)
    if kind is dict:
        if convert is None and _LEAVES.issuperset(map(type, tree.values())):
            return tree.copy()
        return {key: fresh(child, convert) for key, child in tree.items()}
    if isinstance(tree, Tensor):
        return tree if convert is None else convert(tree)
    if kind in _ATOMS:
        return tree
    if kind is list or kind is tuple:
        return kind(tree if _ATOMS.issuperset(map(type, tree)) else [fresh(child, convert) for child in tree])
    leaves, structure = flatten(tree)
    return structure.unflatten([convert(x) if convert and isinstance(x, Tensor) else x for x in leaves])


def changed_path(copy: Tree, original: Tree) -> str | None:
    """The dotted path at which a `fresh` copy no longer has the original's leaves, or None."""
    if copy is original:
        return None
    if isinstance(original, Tensor):  # A `Pending` one may have given way to its copy on the device.
        return None if isinstance(copy, Tensor) and copy is getattr(original, "moved", None) else ""
    if type(copy) is not type(original):
        return ""
    ours, theirs = (copy, original) if type(copy) is dict else (children_of(copy), children_of(original))
    if ours is None or theirs is None:
        return ""
    if ours.keys() != theirs.keys():
        return str(next(iter(ours.keys() ^ theirs.keys())))
    for key, child in theirs.items():
        if ours[key] is not child and (path := changed_path(ours[key], child)) is not None:
            return f"{key}.{path}" if path else str(key)
    return None
