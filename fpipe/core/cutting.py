"""Finds the examples in a batch, and divides them.

A column has a row for each example: a tensor, an array or a list of plain values. A sequence of other things holds
either examples, and is cut by entry, or fields, and each of those is cut.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor

from fpipe.core.packets import PLAIN
from fpipe.core.trees import Tree, flatten, is_strings
from fpipe.errors import Error

WAY_OUT = "Wrap what every microbatch needs whole in fp.Shared, or cut the batch yourself: fp.Microbatches([...])."
_SEQUENCES = list, tuple, deque, range
_FEW = 3  # how many fields of one kind a batch commonly has, as in [anchor, positive, negative]
_ROWS = "_fpipe_rows"  # on a tensor that is a single row of a column: how many rows that had
_ARITHMETIC = frozenset({"add", "sub", "rsub", "mul", "div", "truediv", "rdiv", "pow", "where", "masked_fill"})


@dataclass(frozen=True, eq=False)
class Shared:
    """A part of the batch that every microbatch gets whole, such as class weights.

    Args:
        value: Any tree or object. Stages see it in place of the `Shared`.

    >>> import torch, fpipe as fp
    >>> stage = fp.Stage(lambda scale, _, batch: fp.Sum((scale * batch["x"] @ batch["weights"]).sum()), "scale")
    >>> batch = {"x": torch.ones(4, 2), "weights": fp.Shared(torch.tensor([1.0, 2.0]))}
    >>> fp.sequential([stage], {"scale": torch.tensor(1.0)}, batch, microbatches=2)[0]
    tensor(12.)
    """

    value: Tree


def even_bounds(total: int, parts: int) -> list[int]:
    """Where to cut `total` things so that sizes differ by at most one, with the larger parts first."""
    size, extra = divmod(total, parts)
    return [part * size + min(part, extra) for part in range(parts + 1)]


def holds_plain_values(node: Any) -> bool:
    return is_strings(node) or (type(node) is list and bool(node) and _is_plain(node))


def unshared(tree: Tree) -> Tree:
    """A batch as stages see it: each `Shared` gives way to its value."""
    leaves, structure = flatten(tree, _is_whole)
    return structure.unflatten([unshared(leaf.value) if type(leaf) is Shared else leaf for leaf in leaves])


def split(batch: Tree, count: int) -> list[Tree]:
    """`count` parts of the batch, or one for each example if it has fewer."""
    rows = _rows(batch, count)
    return _parts(batch, rows, even_bounds(rows, min(count, rows))) if rows and count else []


def first_examples(batch: Tree, count: int, size: int) -> Tree:
    """The start of a batch that is to be cut into `count` parts."""
    rows = _rows(batch, count)
    return _parts(batch, rows, [0, min(size, rows)])[0]


def _parts(batch: Tree, rows: int, bounds: Sequence[int]) -> list[Tree]:
    count = len(bounds) - 1
    leaves, structure = flatten(batch, lambda x: _is_whole(x) or (_may_hold_examples(x, batch) and len(x) == rows))
    spans = [slice(*span) for span in pairwise(bounds)]
    columns = []
    for index, leaf in enumerate(leaves):
        if type(leaf) in _SEQUENCES and len(leaf) == rows:
            is_size = type(leaf) is tuple and rows <= _FEW and isinstance(leaf[0], int | float)  # a height and a width
            if count > 1 and (is_size or _lengths(leaf) == {rows}):
                raise _ambiguous(leaf, structure.paths()[index])
            columns.append([deque(list(leaf)[span]) if type(leaf) is deque else leaf[span] for span in spans])
        elif (length := _length(leaf)) == rows:
            columns.append([_part(leaf, span) for span in spans])
        elif length is not None:
            raise Error(
                f"The batch's leaves disagree on dimension 0: it has {rows} examples, and {structure.paths()[index]!r} "
                f"has {length}. {WAY_OUT}"
            )
        elif isinstance(leaf, (*PLAIN, Tensor, Shared)) or is_strings(leaf):
            columns.append([leaf] * count)
        else:
            raise Error(f"Cannot cut the {type(leaf).__name__} at {structure.paths()[index]!r} of the batch. {WAY_OUT}")
    return [structure.unflatten(part) for part in zip(*columns, strict=True)]


def guessed_fields(batch: Tree, count: int) -> set[str]:
    """The paths of the sequences that `split` takes for fields by a guess.

    It is a guess if their entries are of one kind, and no column outside them tells the number of examples. A batch
    that is a tuple of two is an input and a target.
    """
    outside = flatten(batch, lambda node: _is_whole(node) or _is_alike(node))[0]
    if count == 1 or any(_length(leaf) is not None for leaf in outside):
        return set()
    rows = _rows(batch, count)
    nodes, structure = flatten(batch, lambda node: _is_whole(node) or _may_hold_examples(node, batch))
    sequences = {path: node for path, node in zip(structure.paths(), nodes, strict=True) if _is_alike(node)}
    paths = {path for path, node in sequences.items() if len(node) != rows and _lengths(node)}
    is_pair = type(batch) is tuple and len(batch) == 2
    return paths | {""} if _is_alike(batch) and nodes[0] is not batch and not is_pair else paths


def keep_mark(copy: Tensor, original: Tensor) -> Tensor:
    """`copy`, with what `check_broadcast` needs to know about the original."""
    if hasattr(original, _ROWS):
        setattr(copy, _ROWS, getattr(original, _ROWS))
    return copy


def check_broadcast(func: Any, operands: Sequence[Tensor], name_of: Callable[[Tensor], str]) -> None:
    """Refuse arithmetic that spreads a leaf's single row along a dimension that the uncut leaf would have matched.

    Such a leaf, as of class weights, only happens to be as long as the batch. With more rows, torch refuses the shapes.
    """
    for leaf in operands if getattr(func, "__name__", "").strip("_") in _ARITHMETIC else ():
        rows = getattr(leaf, _ROWS, None)
        if rows and any(other.ndim > leaf.ndim and other.shape[-leaf.ndim] == rows for other in operands):
            raise Error(
                f"A stage broadcasts {name_of(leaf)} along a dimension of {rows} that is not its first, but that leaf "
                f"was cut into examples since it has {rows} rows. If it has a value for each example, add dimensions, "
                "as in `x[:, None]`. Else wrap it in fp.Shared."
            )


def _part(column: Any, span: slice) -> Any:
    part = column[span]
    if span.stop - span.start == 1 and isinstance(part, Tensor) and len(column) > 1:
        setattr(part, _ROWS, len(column))
    return part


def _rows(batch: Tree, count: int) -> int:
    """The number of examples. The columns outside the sequences that may hold examples tell it, or else those do."""
    leaves, structure = flatten(batch, lambda node: _is_whole(node) or _may_hold_examples(node, batch))
    sizes = {index: length for index, leaf in enumerate(leaves) if (length := _length(leaf)) is not None}
    if not sizes:
        sequences = {index: leaf for index, leaf in enumerate(leaves) if type(leaf) in _SEQUENCES}
        if len(inner := _lengths(list(sequences.values()))) == 1:
            for index, sequence in sequences.items():
                if count > 1 and len(sequence) > (1 if type(sequence) is list else _FEW) and _lengths(sequence):
                    raise _ambiguous(sequence, structure.paths()[index])
            return inner.pop()
        sizes = {index: len(sequence) for index, sequence in sequences.items()}
    if not sizes:
        raise Error(f"The batch has no leaf with a dimension 0 to cut along. {WAY_OUT}")
    rows = sizes[first := min(sizes)]
    for index, size in sizes.items():
        if size != rows:
            found = f"{structure.paths()[first]!r} has {rows} and {structure.paths()[index]!r} has {size}"
            raise Error(f"The batch's leaves disagree on dimension 0: {found}. {WAY_OUT}")
    return rows


def _length(leaf: Any) -> int | None:
    """The number of rows of a column; None for anything else."""
    if isinstance(leaf, Tensor | np.ndarray):
        return len(leaf) if leaf.ndim else None
    return len(leaf) if type(leaf) is list and holds_plain_values(leaf) else None


def _lengths(sequence: Any) -> set[int]:
    """Those of the columns within a sequence's entries. A list of plain values is a column itself, and has none."""
    leaves = [] if holds_plain_values(sequence) else flatten(sequence, _is_whole)[0]
    return {length for length in map(_length, leaves) if length is not None}


def _is_whole(node: Any) -> bool:
    """Whether the cut never looks inside this."""
    return type(node) is Shared or holds_plain_values(node)


def _is_plain(node: Any) -> bool:
    if type(node) in (list, tuple):
        return all(map(_is_plain, node))
    return isinstance(node, str | bytes | int | float | None)


def _may_hold_examples(node: Any, batch: Tree) -> bool:
    """A batch that is a tuple holds fields, and so does a list such as a DataLoader makes."""
    if node is batch and type(node) in (list, tuple):
        from_loader = len(node) <= _FEW or (len(node) <= 2 * _FEW and len(_lengths(node)) == 1)
        if type(node) is tuple or from_loader:
            return False
    return _is_alike(node)


def _is_alike(node: Any) -> bool:
    """Whether this is a sequence of things of one kind."""
    if type(node) not in _SEQUENCES:
        return False
    kinds = {_kind(entry) for entry in node if entry is not None}
    return len(kinds) == 1 and kinds != {Shared}


def _kind(entry: Any) -> Any:
    if isinstance(entry, Tensor | np.ndarray):
        return entry.dtype, entry.ndim
    return float if isinstance(entry, int | float) else type(entry)


def _ambiguous(sequence: Any, path: str) -> Error:
    return Error(
        f"The {type(sequence).__name__} at {path or 'the top'!r} of the batch has {len(sequence)} entries, which could "
        f"be examples or fields. Stack examples into one tensor, and put fields in a dict. {WAY_OUT}"
    )
