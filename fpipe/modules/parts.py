"""The stage functions."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fpipe.errors import Error
from fpipe.modules.copies import Blueprint, Copy
from fpipe.modules.tape import ANOTHER_EXAMPLE, Route, Run
from fpipe.modules.values import Absent, ReadAhead, tensors_in
from fpipe.stages import internals
from fpipe.stages.containers import fresh
from fpipe.stages.stage import Stage
from fpipe.stages.trees import Tree, flatten

LossFn = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Model:
    """What all stages share. It holds no parameter."""

    blueprint: Blueprint
    loss_fn: LossFn
    route: Route
    held: list[set[str]]  # the leaves of each stage
    trainable: set[str]
    constants: Mapping[str, Tensor]


@dataclass(eq=False)
class Part:
    """Neighbouring stages of a model, as one stage function. Parameters and state are dicts, keyed by name."""

    model: Model
    stages: range
    __name__: str
    _cache: dict[tuple[range, torch.device], Any] = field(default_factory=dict, repr=False)

    def __call__(self, params: Tree, x: Tree, batch: Tree, state: Tree = None) -> Any:
        y, new_state, _ = self.run(params, x, batch, state or {})
        return y if state is None else (y, new_state)

    def join(self, stages: Sequence[Stage]) -> Callable[..., Any] | None:
        """`fn(params of each, x, batch, begin)` for `stages`, of which this is the first, with one replay for all.

        It calls `begin(i)` as `stages[i]` begins. None if they are not consecutive, stateless stages of this model.
        """
        first = self.stages[0]
        for at, stage in enumerate(stages, first):
            fn = stage.fn
            if not isinstance(fn, Part) or fn.model is not self.model or fn.stages[0] != at or stage.state is not None:
                return None
        part = replace(self, stages=range(first, first + len(stages)))
        spare: list[Copy] = []  # a copy that a call left unchanged serves the step's next microbatch

        def joined(params: Sequence[Tree], x: Tree, batch: Tree, begin: Callable[[int], None]) -> Any:
            begin(0)
            merged = {name: leaf for each in params for name, leaf in each.items()}
            return part.run(merged, x, batch, {}, lambda stage: begin(stage - first), spare)[0]

        weakref.finalize(joined, lambda: spare.pop().close() if spare else None)
        return joined

    def run(
        self,
        params: Tree,
        x: Tree,
        batch: Tree,
        state: Tree,
        begin: Callable[[int], None] = lambda _: None,
        spare: list[Copy] | None = None,
    ) -> tuple[Any, Tree, Run]:
        model = self.model
        near = next(tensors_in((params, state, x and x["values"])), None)
        device = next(tensors_in(flatten(batch)[0]), torch.empty(0)).device if near is None else near.device
        if (self.stages, device) not in self._cache:
            self._cache[self.stages, device] = self._fixed(device)
        absent, constants, trainable = self._cache[self.stages, device]
        versions = list(map(internals.version, constants.values()))
        trainable = trainable | {id(leaf) for name, leaf in params.items() if name in model.trainable}
        run = Run(model.route, self.stages, x, device, trainable, begin)
        if spare and any(spare[0].leaves[name] is not leaf for name, leaf in params.items()):
            spare.pop().close()
        copy = spare.pop() if spare else Copy(model.blueprint, absent | constants | params | state, model.route.stages)
        copy.handler = run.call
        try:
            y = run(model.loss_fn, copy, fresh(batch))  # every stage replays what loss_fn does to it
            for (name, constant), version in zip(constants.items(), versions, strict=True):
                if internals.version(constant) != version or copy.buffer(name) is not constant:
                    raise Error(f"The forward changed the buffer {name!r}, which is not state. {ANOTHER_EXAMPLE}")
            return y, {name: copy.buffer(name).detach() for name in state}, run
        finally:
            if spare is None or copy.changed():
                copy.close()
            else:
                spare.append(copy)

    def _fixed(self, device: torch.device) -> tuple[dict[str, Tensor], dict[str, Tensor], set[int]]:
        """Stand-ins for all leaves, this part's constant buffers, and the ids of the stand-ins that are trained."""
        model, absent = self.model, {}
        first, stop = self.stages.start, self.stages.stop
        own, later = set().union(*model.held[first:stop]), set().union(*model.held[stop:])
        for name, leaf in model.blueprint.leaves.items():
            why = f"{name!r}, which stage {first} did not need for the example. {ANOTHER_EXAMPLE}"
            absent[name] = Absent(why, leaf.shape, leaf.dtype, device)
            absent[name].error = ReadAhead if name in later else Error
        constants = {name: constant.to(device) for name, constant in model.constants.items() if name in own}
        return dict(absent), constants, {id(absent[name]) for name in model.trainable}
