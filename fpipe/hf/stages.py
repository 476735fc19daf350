"""Cuts a model into stages of about equal cost, from tokens to the log-probabilities of `pack`'s terms."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor, nn

from fpipe.core.stage import Stage
from fpipe.errors import Error
from fpipe.hf import decoder, head
from fpipe.hf.attention import replace_attention
from fpipe.hf.carrying import carrying
from fpipe.hf.decoder import Batch
from fpipe.hf.rotary import refusing_long_rows
from fpipe.hf.trial import EXAMPLE, Findings
from fpipe.modules import from_module
from fpipe.packing import pack

_FEW_STAGES = 8  # With fewer, the embedding is a stage of its own, to fill more slots.
_BLOCK_OVERHEAD = 1.25  # a block's time over that of its weights' products


class ModelStages(NamedTuple):
    """Both lists have a stage for each part of the model."""

    scoring: list[Stage]  # The last one returns the terms' log-probabilities.
    predicting: list[Stage]  # The last one returns the logits of terms without labels. None has a carry.
    params: dict[str, Tensor]


def sharing_weights(model: nn.Module) -> nn.Module:
    return decoder.private_copy(model, {id(x): x for x in chain(model.parameters(), model.buffers())})


def cut(model: nn.Module, found: Findings, slices: int | None) -> ModelStages:
    own = sharing_weights(model)
    linear: Any = decoder.head_of(own)
    slices = (slices or _even_slices(own, found.blocks, linear.weight)) if found.softmax else 1
    cuts = found.blocks[len(found.blocks) + slices >= _FEW_STAGES :]
    if found.softmax:
        decoder.end_at_head(own)
    else:
        cuts += [name for name, part in own.named_modules() if part is linear]
    if carry := not found.obstacle:
        replace_attention(own)
    example = pack([{"input_ids": EXAMPLE[0]}], max_tokens=len(EXAMPLE[0]))
    run = partial(_run, carry, bool(found.softmax))
    split = from_module(own, run, example, cuts=cuts)
    for name in split.state:
        raise Error(f"The model changes its buffer {name!r} as it runs. Use fp.from_module, which passes it as state.")
    remat = any(part.training and vars(part).get("gradient_checkpointing") for part in model.modules())
    stages = [replace(stage, remat=remat) for stage in split.stages]
    scoring = predicting = [Stage(head.passed_on)]
    if found.softmax:
        name_of = {id(param): name for name, param in own.named_parameters()}
        names = name_of[id(linear.weight)], name_of.get(id(linear.bias))
        reader = replace(_reading(stages[-1], set(names)), remat=False)
        if len(stages) > 1:  # `from_module` has put the head where it would have run.
            stages[-1] = _reading(stages[-1], stages[-1].params.keys() - names)
        scoring, predicting = (
            [replace(reader, fn=fn) for fn in functions(len(linear.weight), slices, found.softmax, names)]
            for functions in (head.head_functions, head.logits_functions)
        )
    scoring, predicting = refusing_long_rows(own, scoring), refusing_long_rows(own, predicting)
    return ModelStages([*(map(carrying, stages) if carry else stages), *scoring], [*stages, *predicting], split.params)


def _run(positions: bool, ends_at_head: bool, model: nn.Module, batch: Batch) -> Tensor:
    if not isinstance(batch, Mapping) or "terms" not in batch:
        raise Error("The stages of causal_lm take what fp.pack(rows, max_tokens=...) returns, and got another batch.")
    result = decoder.forward(model, batch, positions=positions)
    return result if ends_at_head else head.from_logits(result, batch)


def _even_slices(model: Any, blocks: Sequence[str], table: Tensor) -> int:
    """How many blocks the head costs. A token meets only some of the experts, whose weights are stacked."""
    active = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
    params = [param for name in blocks for param in model.get_submodule(name).parameters()]
    weights = sum(x[:active].numel() if x.ndim == 3 and type(active) is int else x.numel() for x in params)
    slices = round(table.numel() / (_BLOCK_OVERHEAD * weights / len(blocks)))
    return int(max(1, min(slices, 2 * len(blocks), len(table))))


def _reading(stage: Stage, names: set[Any]) -> Stage:
    params = {name: path for name, path in stage.params.items() if name in names}
    return replace(stage, params=params, frozen=[path for path in stage.frozen if path in params])
