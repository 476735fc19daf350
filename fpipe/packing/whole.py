"""Turns `pack`'s pieces back into whole rows, for a model that has no carry."""

from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from fpipe.core.trees import tree_map
from fpipe.programs.forests import Parents

PackedMicrobatch = Mapping[str, Any]


def whole_rows(parts: Sequence[PackedMicrobatch], parents: Parents) -> Iterator[PackedMicrobatch]:
    """Microbatches without parents. They are no larger than the largest piece, unless one row is.

    The terms keep their order, so `unpack` still holds: the pieces are depth first, so those of a piece with children,
    which has one row, go to the first row that follows it.
    """
    limit, inner = max(part["input_ids"].numel() for part in parts), set(parents)
    prefixes: dict[int | None, Tensor] = {None: parts[0]["input_ids"][:1, :0]}
    waiting: list[PackedMicrobatch] = []
    for number, (part, parent) in enumerate(zip(parts, parents, strict=True)):
        (rows, tokens), start = part["input_ids"].shape, prefixes[parent].shape[1]
        ids = torch.cat([prefixes[parent].expand(rows, -1), part["input_ids"]], 1)
        row, column = part["terms"]["index"] // tokens, part["terms"]["index"] % tokens
        size = max(1, limit // (start + tokens))
        for first in range(0, rows, size):
            terms = part["terms"] | {"index": (row - first) * (start + tokens) + start + column}
            waiting.append(
                tree_map(itemgetter(row // size == first // size), {"terms": terms, "fields": part["fields"]})
            )
            if number in inner:
                prefixes[number] = ids
                continue
            own = ids[first : first + size]
            inputs = {"input_ids": own, "position_ids": torch.arange(start + tokens).repeat(len(own), 1)}
            yield inputs | {key: _joined([each[key] for each in waiting]) for key in ("terms", "fields")}
            waiting.clear()


def _joined(tables: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat([table[name] for table in tables]) for name in tables[0]}
