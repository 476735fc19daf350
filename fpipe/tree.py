"""Functions on trees as a pipeline sees them: with dataclasses, shards, leaves of other ranks and frozen leaves."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.func import debug_unwrap

from fpipe.core import internals
from fpipe.core.dtensors import is_dtensor
from fpipe.core.internals import never_compiled
from fpipe.core.leaves import HOLDERS, Elsewhere, Shard, data_of, has_own_memory, mark, mark_of, with_data
from fpipe.core.trees import Structure, Tree, flatten
from fpipe.errors import Error

__all__ = ["leaves", "map", "stack", "unstack"]


@never_compiled
def leaves(tree: Tree) -> list[Any]:
    """The leaves that this process holds, without None and static fields. A shard gives its tensor.

    Args:
        tree: Any tree, such as this rank's parameters.
    """
    found, structure = flatten(tree)
    static = _static(structure)
    return [data_of(leaf) for place, leaf in enumerate(found) if not _is_absent(leaf) and place not in static]


@never_compiled
def map(fn: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """`tree`, with `fn` applied to each leaf. A leaf stays as it is where any tree has None or `Elsewhere()`.

    So does a dataclass's field that has `metadata={"static": True}`.

    Args:
        fn: Takes a leaf of each tree. It gets a shard's tensor, and a tensor that it returns is a shard again.
        tree: Any tree, such as this rank's parameters.
        others: Trees of the same structure, such as the gradients.

    >>> map(lambda p, g: p - g, {"trained": 3.0, "frozen": 5.0}, {"trained": 1.0, "frozen": None})
    {'trained': 2.0, 'frozen': 5.0}
    """

    def apply(at: int, column: Sequence[Any]) -> Any:
        is_kept = at in static or any(_is_absent(leaf) for leaf in column)
        return column[0] if is_kept else fn(*[data_of(leaf) for leaf in column])

    columns, structure = _columns([tree, *others])
    static = _static(structure)
    results = [apply(at, column) for at, column in enumerate(columns)]
    if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
        _inherit_holders(results, columns)
    pairs = zip(columns, results, strict=True)
    return structure.unflatten([with_data(column[0], x) if isinstance(x, Tensor) else x for column, x in pairs])


@never_compiled
def unstack(tree: Tree) -> list[Tree]:
    """A tree for each layer, of views, from layers that are stacked along dimension 0.

    Args:
        tree: A whole tree, whose leaves all have the number of layers as their first size.

    >>> unstack({"bias": torch.tensor([1, 2])})
    [{'bias': tensor(1)}, {'bias': tensor(2)}]
    """
    found, structure = flatten(tree)
    common = _static(structure) | {place for place, leaf in enumerate(found) if leaf is None}
    sizes = {leaf.shape[:1] if isinstance(leaf, Tensor) else () for at, leaf in enumerate(found) if at not in common}
    if len(sizes) != 1 or not (size := sizes.pop()):
        shapes = [getattr(leaf, "shape", type(leaf).__name__) for leaf in found]
        listed = dict(zip(structure.paths(), shapes, strict=True))
        raise Error(f"unstack needs whole tensors with the same first size, and got {listed}.")
    columns = [[leaf] * size[0] if place in common else leaf.unbind() for place, leaf in enumerate(found)]
    return [structure.unflatten(layer) for layer in zip(*columns, strict=True)]


@never_compiled
def stack(trees: Sequence[Tree]) -> Tree:
    """The inverse of `unstack`. A frozen layer's None becomes zeros, unless all layers have None there.

    Args:
        trees: A whole tree for each layer, as `pipe.gather` returns them.
    """

    def join(place: int, column: Sequence[Any]) -> Any:
        if any(isinstance(leaf, Elsewhere | Shard) for leaf in column):
            raise Error("stack needs whole layers, and other processes hold parts of these. Call pipe.gather first.")
        if not (present := [leaf for leaf in column if leaf is not None]):
            return None
        if place in static:
            if any(leaf != column[0] for leaf in column):
                raise Error(
                    f"The layers differ in the static field {structure.paths()[place]!r}, so they do not stack."
                )
            return column[0]
        forms = [tuple(leaf.shape) if isinstance(leaf, Tensor) else type(leaf).__name__ for leaf in present]
        if len(set(forms)) > 1 or not isinstance(present[0], Tensor):
            raise Error(f"stack needs tensors of one shape at {structure.paths()[place]!r}, and got {forms}.")
        return torch.stack([torch.zeros_like(present[0]) if leaf is None else leaf for leaf in column])

    if not isinstance(trees, list | tuple) or not trees:
        raise Error("stack takes a list with a tree for each layer, and at least one.")
    columns, structure = _columns(trees)
    static = _static(structure)
    return structure.unflatten([join(place, column) for place, column in enumerate(columns)])


def _inherit_holders(results: list[Any], columns: Sequence[Sequence[Any]]) -> None:
    """Mark the tensors that `fn` has made for a rank's own leaves as that rank's own too.

    A tensor that it only passed on may be one that all ranks share. Something else then refers to it, or to its memory.
    """
    with internals.without_function_modes(), torch.no_grad():
        for at, column in enumerate(columns):
            marks = (mark_of(leaf, HOLDERS) for leaf in column if _is_unwrapped(data_of(leaf)))
            for x in _held_alone(results, at) if (holders := next(filter(None, marks), None)) else ():
                # Replicas would share what is not cut like their shards.
                is_cut_alike = type(column[0]) is not Shard or x.shape == data_of(column[0]).shape
                if is_cut_alike and _is_unwrapped(x) and (is_dtensor(x) or has_own_memory(x)):
                    mark(x, HOLDERS, holders)


def _held_alone(results: list[Any], at: int) -> list[Tensor]:
    """A result, or its entries if it is a plain container: the tensors to which nothing else refers."""
    kind, control = type(results[at]), [object()]  # as many references lead to that as to a new tensor
    found = [*(results[at].values() if kind is dict else results[at] if kind in (list, tuple) else [results[at]])]
    found += control
    references = [sys.getrefcount(x) for x in found]
    return [x for x, count in zip(found, references, strict=True) if count == references[-1] and isinstance(x, Tensor)]


def _is_unwrapped(leaf: Any) -> bool:
    """Whether it is a tensor that no `torch.func` transform tracks."""
    return isinstance(leaf, Tensor) and debug_unwrap(leaf) is leaf


def _static(structure: Structure) -> set[int]:
    """The places of the leaves that are in a dataclass's static fields."""
    places, added = set(), 0
    for index, cls, inner in structure.records:
        fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        own = _static(inner)
        if names := {field.name for field in fields if field.metadata.get("static")}:
            own |= {place for place, keys in enumerate(inner.keys()) if keys[0] in names}
        places |= {index + added + place for place in own}
        added += inner.size - 1
    return places


def _is_absent(leaf: Any) -> bool:
    return leaf is None or type(leaf) is Elsewhere


def _columns(trees: Sequence[Tree]) -> tuple[list[tuple[Any, ...]], Structure]:
    """For each path, the leaf of each tree."""
    (first, structure), *flat = [flatten(tree) for tree in trees]
    rows = [found if other == structure else _by_path(found, other, structure) for found, other in flat]
    return list(zip(first, *rows, strict=True)), structure


def _by_path(found: list[Any], structure: Structure, like: Structure) -> list[Any]:
    """The leaves in the order of `like`, whose containers may be of other types."""
    named, paths = dict(zip(structure.paths(), found, strict=True)), like.paths()
    if odd := sorted(named.keys() ^ set(paths)):
        raise Error(f"The trees differ in structure: only some have a leaf at {odd[0] or 'the top'!r}.")
    return [named[path] for path in paths]
