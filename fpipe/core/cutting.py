"""Finds the examples in a batch, and divides them."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fpipe.core.packets import PLAIN
from fpipe.core.trees import Structure, Tree, flatten, is_strings
from fpipe.errors import Error

_WAY_OUT = "Wrap what every microbatch needs whole in fp.Shared, or cut the batch yourself: fp.Microbatches([...])."
_SEQUENCES = list, tuple, deque, range
DOUBT = "_fpipe_doubt"  # an attribute of a microbatch's tensor
_STACKS = frozenset({"stack", "pad_sequence"})
_ARITHMETIC = frozenset({"add", "sub", "rsub", "mul", "div", "truediv", "rdiv", "pow", "where", "masked_fill"})
_FEW = 3  # how many fields of one kind a batch commonly has, as in [anchor, positive, negative]


@dataclass(frozen=True, eq=False)
class Shared:
    """A part of the batch that every microbatch gets whole. Stages see `value`, which may be any tree or object."""

    value: Tree


class _Doubt(NamedTuple):
    """Why a tensor may have been cut by mistake. What a stage does with it can tell."""

    rows: int | None  # if it is a single row of a leaf: how many that leaf had
    may_be_example: bool  # it was taken for a field, and nothing else in the batch says how long the batch is


def even_bounds(total: int, parts: int) -> list[int]:
    """Where to cut `total` things so that sizes differ by at most one, with the larger parts first."""
    size, extra = divmod(total, parts)
    return [part * size + min(part, extra) for part in range(parts + 1)]


def unshared(tree: Tree) -> Tree:
    """A batch as stages see it: each `Shared` gives way to its value."""
    leaves, structure = flatten(tree, lambda node: type(node) is Shared or holds_plain_values(node))
    return structure.unflatten([unshared(leaf.value) if type(leaf) is Shared else leaf for leaf in leaves])


def check_use(func: Any, operands: Sequence[Tensor], options: Sequence[Any], name_of: Callable[[Tensor], str]) -> None:
    """Refuse a call which shows that the batch was cut the wrong way. `options` has all of its arguments."""
    name = getattr(func, "__name__", "").strip("_")
    if name in _ARITHMETIC:
        _check_broadcast(operands, name_of)
    along_0 = name in _STACKS and not any(type(option) is int and option for option in options)
    if along_0 and len(set(map(id, operands))) > 1 and all(_doubt(x).may_be_example for x in operands):
        raise Error(
            f"A stage stacks {name_of(operands[0])} with others like it. They could be examples or fields, and each "
            "was cut along dimension 0 as a field. Stack examples before the call, and put fields in a dict."
        )


def _doubt(tensor: Tensor) -> _Doubt:
    return getattr(tensor, DOUBT, _Doubt(None, False))


def _check_broadcast(operands: Sequence[Tensor], name_of: Callable[[Tensor], str]) -> None:
    """Refuse arithmetic that spreads a leaf's single row along a dimension that the uncut leaf would have matched.

    Such a leaf, as of class weights, only happens to be as long as the batch. With more rows, torch refuses the shapes.
    """
    for leaf in operands:
        rows = _doubt(leaf).rows
        if rows and any(other.ndim > leaf.ndim and other.shape[-leaf.ndim] == rows for other in operands):
            raise Error(
                f"A stage broadcasts {name_of(leaf)} along a dimension of {rows} that is not its first, but that leaf "
                f"was cut into examples since it has {rows} rows. If it has a value for each example, add dimensions, "
                "as in `x[:, None]`. Else wrap it in fp.Shared."
            )


def marked(leaf: Any, doubt: _Doubt | None) -> Any:
    if doubt and any(doubt) and isinstance(leaf, Tensor):
        setattr(leaf, DOUBT, doubt)
    return leaf


def split(batch: Tree, count: int) -> list[Tree]:
    rows = _rows(batch, count)
    if rows < count:
        raise Error(
            f"A batch of {rows} examples cannot fill {count} microbatches. Use a schedule with fewer, or pass "
            f"fp.Microbatches(x.tensor_split({count})), whose parts may be empty."
        )
    leaves, structure = flatten(batch, lambda node: _is_whole(node) or (_is_uniform(node, batch) and len(node) == rows))
    spans = [slice(*span) for span in pairwise(even_bounds(rows, count))]
    unsure = count > 1 and all(_length(x) is None for x in flatten(batch, lambda x: _is_whole(x) or _is_alike(x))[0])
    doubts = [_Doubt(rows if span.stop - span.start == 1 < rows else None, unsure) for span in spans]
    columns = []
    for index, leaf in enumerate(leaves):
        if type(leaf) in _SEQUENCES and len(leaf) == rows:
            if count > 1 and (_lengths(leaf) == {rows} or _is_short_tuple_of_numbers(leaf)):
                raise _ambiguous(leaf, structure, index)
            columns.append([type(leaf)(list(leaf)[span]) if type(leaf) is deque else leaf[span] for span in spans])
        elif (length := _length(leaf)) == rows:
            columns.append([marked(leaf[span], doubt) for span, doubt in zip(spans, doubts, strict=True)])
        elif length is not None:
            raise Error(
                f"The batch's leaves disagree on dimension 0: it has {rows} examples, and {structure.paths()[index]!r} "
                f"has {length}. {_WAY_OUT}"
            )
        elif isinstance(leaf, (*PLAIN, Tensor, Shared)) or is_strings(leaf):
            columns.append([leaf] * count)
        else:
            raise Error(
                f"Cannot cut the {type(leaf).__name__} at {structure.paths()[index]!r} of the batch. {_WAY_OUT}"
            )
    return [structure.unflatten(part) for part in zip(*columns, strict=True)]


def _rows(batch: Tree, count: int) -> int:
    """The number of examples. The leaves outside any uniform sequence say what it is, or else those sequences do."""
    leaves, structure = flatten(batch, lambda node: _is_whole(node) or _is_uniform(node, batch))
    sizes = _first_places(map(_length, leaves))
    if not sizes:
        sequences = {index: leaf for index, leaf in enumerate(leaves) if type(leaf) in _SEQUENCES}
        if len(inner := _lengths(list(sequences.values()))) == 1:
            for index, sequence in sequences.items():
                if count > 1 and len(sequence) > (1 if type(sequence) is list else _FEW) and _lengths(sequence):
                    raise _ambiguous(sequence, structure, index)
            return inner.pop()
        sizes = _first_places(len(leaf) if index in sequences else None for index, leaf in enumerate(leaves))
    if not sizes:
        raise Error(f"The batch has no leaf with a dimension 0 to cut along. {_WAY_OUT}")
    if len(sizes) > 1:
        found = " and ".join(f"{structure.paths()[index]!r} has {size}" for size, index in sizes.items())
        raise Error(f"The batch's leaves disagree on dimension 0: {found}. {_WAY_OUT}")
    return next(iter(sizes))


def _first_places(sizes: Iterable[int | None]) -> dict[int, int]:
    places: dict[int, int] = {}
    for index, size in enumerate(sizes):
        if size is not None:
            places.setdefault(size, index)
    return places


def _length(leaf: Any) -> int | None:
    """The number of examples in a leaf that is always cut."""
    if isinstance(leaf, Tensor | np.ndarray):
        return len(leaf) if leaf.ndim else None
    return len(leaf) if type(leaf) is list and holds_plain_values(leaf) else None


def _lengths(sequence: Any) -> set[int]:
    """Those of the leaves within a sequence's entries. A list of plain values is a column itself, and has none."""
    leaves = [] if holds_plain_values(sequence) else flatten(sequence, _is_whole)[0]
    return {length for length in map(_length, leaves) if length is not None}


def _is_whole(node: Any) -> bool:
    """Whether the cut never looks inside this."""
    return type(node) is Shared or holds_plain_values(node)


def holds_plain_values(node: Any) -> bool:
    return is_strings(node) or (type(node) is list and bool(node) and _is_plain(node))


def _is_plain(node: Any) -> bool:
    if type(node) in (list, tuple):
        return all(map(_is_plain, node))
    return isinstance(node, str | bytes | int | float | None)


def _is_uniform(node: Any, batch: Tree) -> bool:
    """Whether this is a sequence of things of one kind, which might be examples.

    A tuple that is the whole batch holds its fields. So does a list such as a DataLoader makes: a short one, or one of
    integer tables, such as ids, masks and labels.
    """
    if node is batch and (type(node) is tuple or (type(node) is list and _are_integer_tables(node))):
        return False
    return _is_alike(node) and not (node is batch and len(node) <= _FEW)


def _are_integer_tables(entries: list[Any]) -> bool:
    tables = all(isinstance(x, Tensor) and x.ndim == 2 and not x.is_floating_point() for x in entries)
    return tables and len(entries) <= 2 * _FEW and len(set(map(len, entries))) == 1


def _is_alike(node: Any) -> bool:
    if type(node) not in _SEQUENCES:
        return False
    kinds = {_kind(entry) for entry in node if entry is not None}
    return len(kinds) == 1 and kinds != {Shared}


def _kind(entry: Any) -> Any:
    if isinstance(entry, Tensor | np.ndarray):
        return entry.dtype, entry.ndim
    return float if isinstance(entry, int | float) else type(entry)


def _is_short_tuple_of_numbers(node: Any) -> bool:
    """Such as a height and a width."""
    return type(node) is tuple and len(node) <= _FEW and isinstance(node[0], int | float)


def _ambiguous(sequence: Any, structure: Structure, index: int) -> Error:
    return Error(
        f"The {type(sequence).__name__} at {structure.paths()[index] or 'the top'!r} of the batch has {len(sequence)} "
        "entries, which could be examples or fields. Stack examples into one tensor, and put fields in a dict. "
        + _WAY_OUT
    )
