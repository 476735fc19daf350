"""Builds the microbatches of a list of rows, and takes results for their loss terms back to the rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fpipe.core.microbatches import Microbatches
from fpipe.core.stage import Stage
from fpipe.errors import Error
from fpipe.packing.pieces import Piece, TokenBudget, pieces
from fpipe.packing.prefixes import branches
from fpipe.packing.rows import Integers, Row, read
from fpipe.packing.whole import whole_rows
from fpipe.programs.forests import has_parents

if TYPE_CHECKING:
    from fpipe.worlds.world import World


@dataclass(frozen=True, init=False)
class Packed(Microbatches):
    """The `Microbatches` that `pack` returns.

    Args:
        parts, parents, work: As for `Microbatches`.
        lengths: Those of the rows, as they were given.
    """

    lengths: tuple[int, ...]

    def __init__(
        self, parts: Iterable[Any], parents: Iterable[int | None], work: Iterable[float], lengths: Iterable[int]
    ) -> None:
        super().__init__(parts, parents, work=work)
        object.__setattr__(self, "lengths", tuple(lengths))

    def for_stages(self, stages: Sequence[Stage]) -> Microbatches:
        """Without a carry, no piece would see the tokens before it. Such a model gets whole rows."""
        if has_parents(self.parents) and not any(stage.carry for stage in stages):
            parts = list(whole_rows(self.parts, self.parents))
            return Microbatches(parts, work=[part["input_ids"].numel() for part in parts])
        return self

    def unpack(self, values: Tensor, world: "World | None" = None) -> list[Tensor]:
        """For each row, a tensor that lines up with its labels, and is zero where it has no term. Differentiable.

        Args:
            values: An entry for each term, as `fp.Concat` joins them over the microbatches.
            world: Needed if `values` has the terms of other replicas too. All processes must then make this call, and
                each gets the rows of all replicas, in order.
        """
        row, position = (
            np.array([n for part in self.parts for n in part["terms"][name].tolist()], np.int64)
            for name in ("row", "position")
        )
        own = self.lengths, np.cumsum([0, *self.lengths])[row] + position
        lengths: list[int] = []
        places = []
        for _, theirs in sorted(dict(world.exchange((world.replica, own)) if world else [(0, own)]).items()):
            places.append(theirs[1] + sum(lengths))
            lengths += theirs[0]
        index = torch.from_numpy(np.concatenate(places)).to(values.device)
        if values.shape[:1] != index.shape:
            raise Error(
                f"unpack needs a value for each of {len(index)} loss terms, and got shape "
                f"{list(values.shape)}. Return them in fp.Concat from the last stage. With replicas, pass the world."
            )
        return list(values.new_zeros(sum(lengths), *values.shape[1:]).index_put((index,), values).split(lengths))


def pack(rows: Iterable[Mapping[str, Any]], *, max_tokens: int, width: int = 1024) -> Packed:
    """Microbatches for a causal language model, in which shared prefixes occur once and long rows are in pieces.

    Each is a dict of `input_ids` and `position_ids`, of shape [rows, tokens], and of `terms` and `fields`. Those are
    dicts of tensors with an entry for each loss term: a label that is not -100, and not at a row's first token.
    `terms` has the `index` in `h.flatten(0, 1)` of the hidden state that predicts it, the `label`, its `row`, its
    `position` in that row, and the row's `length` without padding. `fields` has the rows' other numbers. Tokens after a
    row's last term are left out.

    Args:
        rows: Dicts with `input_ids`, as tensors, arrays or lists. They may have unshifted `labels`, which default to
            the ids, an `attention_mask`, and other fields with one number or with an entry for each token.
        max_tokens: The most that a microbatch may have, padding included.
        width: The model's hidden size. It tells how much more a late token costs than an early one.

    >>> batch = pack([{"input_ids": [7, 7, 7, 1, 2]}, {"input_ids": [7, 7, 7, 3, 4]}], max_tokens=4)
    >>> batch.parents, [part["input_ids"].tolist() for part in batch.parts]
    ((None, 0), [[[7, 7, 7]], [[1], [3]]])
    """
    for name, value in {"max_tokens": max_tokens, "width": width}.items():
        if not isinstance(value, Integral) or value < 1:
            raise Error(f"pack's `{name}` must be a positive integer, not {value!r}.")
    if isinstance(rows, Mapping):
        raise Error("pack takes a list with a dict for each row, and got one dict. Split its columns into rows.")
    if not (checked := read(list(rows))):
        raise Error("pack needs at least one row.")
    if not any(len(row.tokens) for row in checked):  # A step needs a microbatch, even if there are no terms.
        checked[0] = checked[0]._replace(tokens=np.zeros(1, np.int64))
    order = sorted(range(len(checked)), key=lambda number: checked[number].tokens.tobytes())
    tokens = [checked[number].tokens for number in order]
    budget = TokenBudget(int(max_tokens), int(width))
    layout = pieces(branches(tokens, budget.overhead), budget)
    offsets = np.cumsum([0, *(len(piece.branches) * (piece.stop - piece.start) for piece in layout)])
    places = dict(zip(order, _places(layout, offsets, tokens), strict=True))
    terms = _terms(checked, places, offsets)
    parts = [_inputs(piece, tokens) | own for piece, own in zip(layout, terms, strict=True)]
    return Packed(parts, (piece.parent for piece in layout), map(budget.cost, layout), (row.length for row in checked))


def _inputs(piece: Piece, tokens: Sequence[Integers]) -> dict[str, Any]:
    positions = np.tile(np.arange(piece.start, piece.stop), (len(piece.branches), 1))
    ids = np.zeros_like(positions)
    for row, branch in zip(ids, piece.branches, strict=True):
        own = tokens[branch.rows[-1]][piece.start : piece.stop]
        row[: len(own)] = own
    return {"input_ids": torch.from_numpy(ids), "position_ids": torch.from_numpy(positions)}


def _places(layout: Sequence[Piece], offsets: Integers, tokens: Sequence[Integers]) -> list[Integers]:
    """Where each token of each row is, if all microbatches are flattened and joined."""
    places = [np.empty_like(row) for row in tokens]
    for piece, (first, last) in zip(layout, pairwise(offsets), strict=True):
        for branch, line in zip(piece.branches, np.arange(first, last).reshape(len(piece.branches), -1), strict=True):
            for row in branch.rows:
                own = places[row][piece.start : piece.stop]
                own[:] = line[: len(own)]
    return places


def _terms(rows: Sequence[Row], places: Mapping[int, Integers], offsets: Integers) -> list[dict[str, Any]]:
    """The `terms` and `fields` of each microbatch, in the order of the tokens that predict them."""
    place = np.concatenate([places[number][row.sources] for number, row in enumerate(rows)])
    microbatch = np.searchsorted(offsets, place, side="right") - 1
    terms = {
        "index": place - offsets[microbatch],
        "label": np.concatenate([row.labels for row in rows]),
        "row": np.repeat(np.arange(len(rows)), [len(row.labels) for row in rows]),
        "position": np.concatenate([row.positions for row in rows]),
        "length": np.concatenate([np.full_like(row.labels, row.unpadded) for row in rows]),
    }
    filled = [row.fields for row in rows if row.length] or [rows[0].fields]
    fields = {name: torch.cat([row[name] for row in filled]) for name in filled[0]}
    counts = np.bincount(microbatch, minlength=len(offsets) - 1)
    return [
        {
            "terms": {name: torch.from_numpy(column[own]) for name, column in terms.items()},
            "fields": {name: column[torch.from_numpy(own)] for name, column in fields.items()},
        }
        for own in np.split(np.argsort(place, kind="stable"), np.cumsum(counts)[:-1])
    ]
