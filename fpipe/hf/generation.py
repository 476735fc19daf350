"""`generate`, as stages for `pipe.iterate`. The first round runs the prompts, and each later one a token of each."""

import math
import operator
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpipe.core.cutting import even_bounds
from fpipe.core.microbatches import Microbatches
from fpipe.core.stage import Stage
from fpipe.core.trees import Tree
from fpipe.errors import Error
from fpipe.hf.attention import attending
from fpipe.hf.cache import Cache, WithCache
from fpipe.hf.decoder import Batch
from fpipe.hf.sampling import Sampling
from fpipe.hf.stages import ModelStages
from fpipe.modules.parts import Part, join
from fpipe.pipeline import Pipeline
from fpipe.pipeline.agreement import agree, digest
from fpipe.runtime.ring import hops
from fpipe.worlds.world import World


class _Sequence(NamedTuple):
    """A sequence that has not ended."""

    number: int  # of its prompt, among those of all replicas
    tokens: tuple[int, ...]
    parent: int = 0  # its row in the cache


class Request(NamedTuple):
    prompts: list[tuple[int, ...]]
    max_new_tokens: int
    stop: tuple[int, ...]
    sampling: Sampling


def checked(model: Any, prompts: Iterable[Any], max_new_tokens: int, stop: Any, sampling: Sampling) -> Request:
    if type(max_new_tokens) is not int or max_new_tokens < 0:
        raise Error(f"`max_new_tokens` must be an integer, 0 or more, not {max_new_tokens!r}.")
    rows = [_token_ids(prompt, "Each prompt") for prompt in prompts]
    words = getattr(model.get_input_embeddings(), "num_embeddings", math.inf)
    for number, tokens in enumerate(rows):
        if not tokens or min(tokens) < 0 or max(tokens) >= words:
            raise Error(f"Prompt {number} needs at least one token, and ids from 0 to {words - 1}, not {tokens!r:.80}.")
    if stop is None:
        stop = model.generation_config.eos_token_id
    stop = () if stop is None else [stop] if type(stop) is int else stop
    return Request(rows, max_new_tokens, _token_ids(stop, "`stop`"), sampling)


def _token_ids(given: Any, what: str) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, given.tolist() if isinstance(given, Tensor) else given))
    except TypeError:
        raise Error(f"{what} must be a list of token ids, as `tokenizer.encode` gives, not {given!r:.80}.") from None


def first_number(world: World, request: Request) -> int:
    """Has the ranks agree, and returns how many prompts the earlier replicas have."""
    facts = {"batch": f"prompts with {digest(request.prompts)}", "options": str(request[1:])}
    counts = dict(agree(world, "generate", facts, (world.replica, len(request.prompts))))
    return int(sum(count for replica, count in counts.items() if replica < world.replica))


def generate(cut: ModelStages, pipe: Pipeline, params: Tree, request: Request, first: int) -> list[list[int]]:
    prompts, world = dict(enumerate(request.prompts, first)), pipe.world
    # Prompts of similar lengths share a microbatch, and equal ones are neighbours.
    numbers = sorted(prompts, key=lambda number: (len(prompts[number]), prompts[number]))
    bounds = even_bounds(len(numbers), max(1, hops(pipe.schedule.placement)) * len(world.own_replicas))
    groups = [numbers[start:end] for start, end in pairwise(bounds) if start < end]
    batch = Microbatches(_whole([_Sequence(n, prompts[n]) for n in group])[0] | {"numbers": group} for group in groups)

    choose = _Choose(cut.scoring[0].carry, request.sampling, request.stop, prompts)
    stages = [*_by_slot(cut.predicting, pipe), Stage(choose, carry=True)]
    ring = Pipeline(stages, pipe.schedule, world, sharded=pipe.sharded, cuts=range(1, pipe.schedule.stages))
    results = ring.iterate(params, batch, rounds=request.max_new_tokens, key=0) if request.max_new_tokens else []
    answers: dict[int, list[int]] = {number: [] for number in prompts}
    for output in chain.from_iterable(results):
        for number, token in output.items():
            answers[number].append(token)
    return list(answers.values())


def _by_slot(predicting: Sequence[Stage], pipe: Pipeline) -> list[Stage]:
    """A stage for each slot. Of neighbouring slots on one rank the first does all, so the model's Python runs once."""
    if len(pipe.stages) != len(predicting):
        raise Error("generate takes a pipeline of this model's stages, such as fp.Pipeline(lm.stages, ...).")
    bounds, placement, stages = [0, *pipe.cuts, len(pipe.stages)], pipe.schedule.placement, []
    for _, group in groupby(range(len(placement)), placement.__getitem__):
        first, *others = group
        own = predicting[bounds[first] : bounds[first + len(others) + 1]]
        stages.append(Stage(_Layers(own), [stage.params for stage in own], carry=True))
        stages += [Stage(lambda _, x, batch: x)] * len(others)
    return stages


class _Layers:
    """Neighbouring stages as one, whose carry is their cache. Those of the model's body come before the head's."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        parts = [stage.fn for stage in stages if type(stage.fn) is Part]
        self._body = partial(joined, lambda _: None) if parts and (joined := join(parts)) else None
        self._count, self._head = len(parts), [stage.fn for stage in stages[len(parts) :]]

    def __call__(self, params: Sequence[Tree], x: Tree, batch: Batch, past: Cache | None) -> tuple[Tree, Cache]:
        with attending(attend := WithCache(batch, past)):
            x = self._body(params[: self._count], x, batch, {})[0] if self._body else x
        for fn, own in zip(self._head, params[self._count :], strict=True):
            x = fn(own, x, batch)
        return x, attend.cache


@dataclass(frozen=True)
class _Choose:
    """The last stage. Its output is a token for each row's number, and its carry the rows that go on."""

    carries: bool
    sampling: Sampling
    stop: Collection[int]
    prompts: dict[int, tuple[int, ...]]

    def __call__(
        self, _: None, logits: Tensor, batch: Batch, past: list[_Sequence] | None
    ) -> tuple[Tree, list[_Sequence]]:
        rows = past or _whole([_Sequence(number, self.prompts[number]) for number in batch["numbers"]])[1]
        tokens = self.sampling.choose(logits, [(row.number, len(row.tokens)) for row in rows])
        output = {row.number: token for row, token in zip(rows, tokens, strict=True)}
        rows = [x._replace(tokens=(*x.tokens, output[x.number])) for x in rows if output[x.number] not in self.stop]
        if not rows:
            return (output, None), rows
        build = partial(_last_tokens, len(batch["input_ids"])) if self.carries else _whole
        with logits.device:
            following, rows = build(rows)
        return (output, following), rows


def _whole(rows: Sequence[_Sequence]) -> tuple[dict[str, Any], list[_Sequence]]:
    """A microbatch with each distinct sequence once, padded on the right; and the rows with their places in it."""
    places = {tokens: place for place, tokens in enumerate(dict.fromkeys(row.tokens for row in rows))}
    longest = max(map(len, places))
    batch = {
        "input_ids": torch.tensor([tokens + (0,) * (longest - len(tokens)) for tokens in places]),
        "position_ids": torch.arange(longest).repeat(len(places), 1),
        "terms": {"index": torch.tensor([places[row.tokens] * longest + len(row.tokens) - 1 for row in rows])},
    }
    return batch, [row._replace(parent=places[row.tokens]) for row in rows]


def _last_tokens(cached: int, rows: Sequence[_Sequence]) -> tuple[dict[str, Any], list[_Sequence]]:
    """Likewise with only each row's last token, for a cache that has `cached` rows."""
    parents, lengths = [row.parent for row in rows], [len(row.tokens) for row in rows]
    batch = {
        "input_ids": torch.tensor([row.tokens[-1:] for row in rows]),
        "position_ids": torch.tensor([[length - 1] for length in lengths]),
        "terms": {"index": torch.arange(len(rows))},
        "parents": None if parents == list(range(cached)) else torch.tensor(parents),
        "lengths": (min(lengths), max(lengths)),
    }
    return batch, [row._replace(parent=place) for place, row in enumerate(rows)]
