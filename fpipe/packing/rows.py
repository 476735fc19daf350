"""Checks the rows of a batch, and finds their loss terms."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fpipe.errors import Error

Integers = NDArray[np.int64]

_IGNORED = -100
_INPUTS = "input_ids", "labels", "attention_mask", "position_ids"


class Row(NamedTuple):
    """One row without its padding. `sources`, `labels` and `positions` have an entry for each loss term."""

    length: int  # as given
    unpadded: int  # the length without padding
    tokens: Integers  # up to the last one that a term reads
    sources: Integers  # the token whose hidden state predicts the label
    labels: Integers
    positions: Integers  # of the label, in the row as given
    fields: dict[str, Tensor]  # each with an entry for each term


def read(rows: Sequence[Mapping[str, Any]]) -> list[Row]:
    """The rows. All but the empty ones have the same fields."""
    result: list[Row] = []
    first = None
    for number, row in enumerate(rows):
        try:
            result.append(_read(row))
        except Error as error:
            raise Error(f"Cannot pack row {number}: {error}") from None
        if result[-1].length:
            shapes = {name: list(field.shape[1:]) for name, field in result[-1].fields.items()}
            first = shapes if first is None else first
            if shapes != first:
                raise Error(
                    f"Cannot pack row {number}: its numeric fields have the shapes {shapes}, not {first} as before."
                )
    return result


def _read(row: Mapping[str, Any]) -> Row:
    if not isinstance(row, Mapping) or "input_ids" not in row:
        found = f"has only {list(row)}" if isinstance(row, Mapping) else f"is a {type(row).__name__}"
        raise Error(f"it must be a dict with 'input_ids', and {found}.")
    given = {name: _integers(name, row[name]) for name in _INPUTS if name == "input_ids" or row.get(name) is not None}
    ids = given["input_ids"]
    for name, values in given.items():
        if len(values) != len(ids):
            raise Error(f"it has {len(ids)} 'input_ids' and {len(values)} {name!r}. Give one for each, unshifted.")
    mask = given.get("attention_mask", np.ones_like(ids))
    if ((mask != 0) & (mask != 1)).any():
        raise Error("its 'attention_mask' has values other than 0 and 1. Give each document as a row of its own.")
    kept = np.flatnonzero(mask)
    if "position_ids" in given and (given["position_ids"][kept] != np.arange(len(kept))).any():
        raise Error("its 'position_ids' do not count its tokens from 0. Give each document as a row of its own.")
    tokens, labels = ids[kept], given.get("labels", ids)[kept[1:]]
    sources = np.flatnonzero(labels != _IGNORED)
    if (tokens < 0).any() or (labels[sources] < 0).any():
        raise Error(f"it has a negative token. Only 'labels' may have {_IGNORED}, where there is no loss.")
    positions = kept[sources + 1]
    numeric = {name: value for name, value in row.items() if name not in _INPUTS and _is_field(value, len(ids))}
    fields = {name: _for_terms(name, value, len(ids), positions) for name, value in numeric.items()}
    needed = tokens[: sources.max(initial=-1) + 1]
    return Row(len(ids), len(kept), needed, sources, labels[sources], positions, fields)


def _integers(name: str, value: Any) -> Integers:
    try:
        array = value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise Error(f"its {name!r} is no sequence of integers: {error}") from None
    whole = array.dtype.kind in "iub" or (array.dtype.kind == "f" and (array % 1 == 0).all())
    if array.ndim != 1 or not whole:
        raise Error(f"its {name!r} must be integers in one dimension, and is {array.dtype}{list(array.shape)}.")
    return array.astype(np.int64, copy=False)


def _is_field(value: Any, length: int) -> bool:
    """Whether this has numbers. The rest, such as the row's text, is left out."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "iubf"
    return isinstance(value, Tensor | int | float) or (length == 0 and isinstance(value, list))


def _for_terms(name: str, value: Any, length: int, positions: Integers) -> Tensor:
    try:
        field = torch.as_tensor(value.copy() if isinstance(value, np.ndarray) else value, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"its {name!r} is no array of numbers: {error}") from None
    if field.ndim and len(field) != length:
        raise Error(f"its {name!r} has {len(field)} entries for {length} tokens. Remove it, or give one for each.")
    return field[torch.from_numpy(positions)] if field.ndim else field.expand(len(positions))
