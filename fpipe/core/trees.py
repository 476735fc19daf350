"""Pytrees: optree's containers, plus dataclasses and mappings, with dotted paths for leaves."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from fpipe.errors import Error

Tree = Any


class Elsewhere(NamedTuple):
    """Stands for a leaf that lives on another rank. It has no children, so tree functions pass over it."""


class Extent(NamedTuple):
    """Elements `start` to `stop` of a tensor of `shape`, counted in row-major order."""

    shape: tuple[int, ...]
    start: int
    stop: int


class Shard(NamedTuple):
    """One replica's flat part of a leaf.

    The extent is a dictionary key because keys are static in every pytree library: each sees a single tensor here,
    with no type to register.
    """

    part: dict[Extent, Tensor]

    @property
    def extent(self) -> Extent:
        return next(iter(self.part))

    @property
    def data(self) -> Tensor:
        return next(iter(self.part.values()))


_MARKERS = frozenset({Elsewhere, Shard})
_COMMON = _MARKERS | {Tensor, type(None), int, float, str}  # leaves that need no closer look


def _is_marker(node: Any) -> bool:
    return type(node) in _MARKERS


def data_of(leaf: Any) -> Any:
    """The tensor inside a shard; any other leaf as it is."""
    return leaf.data if isinstance(leaf, Shard) else leaf


def address_of(tensor: Tensor) -> int:
    """Where a tensor's values begin; 0 if it has no memory of its own, as a meta tensor or a wrapper of others."""
    plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and tensor.layout is torch.strided
    return tensor.data_ptr() if plain and not tensor.is_meta else 0


def with_data(leaf: Any, data: Tensor) -> Any:
    """`data`, as a shard if `leaf` is one."""
    return Shard({leaf.extent: data}) if isinstance(leaf, Shard) else data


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
        keys = [tuple(getattr(step, "field", step.entry) for step in steps) for steps in self.spec.accessors()]
        for index, _, inner in reversed(self.records):
            keys[index : index + 1] = [keys[index] + rest for rest in inner.keys()]  # noqa: SIM118
        return keys

    def paths(self) -> list[str]:
        """The dotted path of each leaf."""
        return [".".join(map(str, keys)) for keys in self.keys()]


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
