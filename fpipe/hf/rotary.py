"""Rotary embeddings whose frequencies depend on the row's length: dynamic scaling and LongRoPE.

Up to the model's original length the frequencies are fixed, so rows may share a prefix or a microbatch. Beyond it,
`transformers` scales all of a batch by its longest row, and a row's result would depend on its neighbours.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from fpipe.core.stage import Stage
from fpipe.core.trees import Tree
from fpipe.errors import Error


def forget_frequencies(model: nn.Module) -> None:
    """Change `model` in place. Such an embedding keeps the frequencies of earlier calls, so it runs on a copy."""
    for part in model.modules():
        if any(_scalings(part)):
            vars(part)["forward"] = partial(_on_a_copy, part)


def _on_a_copy(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    own = copy.copy(module)
    vars(own)["_buffers"] = {name: buffer.clone() for name, buffer in module.named_buffers(remove_duplicate=False)}
    return type(own).forward(own, *args, **kwargs)


def refusing_long_rows(model: nn.Module, stages: Sequence[Stage]) -> list[Stage]:
    """The stages, of which the last raises for a row whose length would change the model's frequencies."""
    *body, last = stages
    if limits := [limit for part in model.modules() for limit in _limits(part)]:
        last = replace(last, fn=partial(_within, min(limits), last.fn), jit=False)
    return [*body, last]


def _scalings(module: Any) -> Iterator[Mapping[str, Any]]:
    """The `rope_parameters` of such an embedding. It may have some for each type of layer."""
    kinds = vars(module).get("rope_type")
    for layer, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
        if "dynamic" in str(kind) or kind == "longrope":
            yield module.config.rope_parameters[layer] if layer else module.config.rope_parameters


def _limits(module: Any) -> Iterator[int]:
    for scaling in _scalings(module):
        if scaling["rope_type"] != "longrope":
            yield module.original_max_seq_len
        elif any(scaling.get(f"short_{name}") != scaling.get(f"long_{name}") for name in ("factor", "mscale")):
            yield scaling["original_max_position_embeddings"]


def _within(limit: int, fn: Callable[..., Tree], params: Tree, x: Tree, batch: Tree) -> Tree:
    lengths = batch["terms"].get("length", batch["position_ids"] + 1)  # The terms of `generate` have none.
    if (lengths > limit).any():
        raise Error(
            f"A row has {int(lengths.max())} tokens. Beyond {limit}, the model scales its rotary positions by the "
            "longest row of a batch, so results would depend on how rows are grouped. Shorten the rows, or give the "
            "config's `rope_parameters` one scaling for all lengths: for LongRoPE, set each `short_` entry to its "
            "`long_` one, and replace dynamic scaling with a fixed kind, such as YaRN."
        )
    return fn(params, x, batch)
