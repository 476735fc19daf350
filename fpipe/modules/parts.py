"""The stage functions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fpipe.errors import Error
from fpipe.modules.copies import Blueprint, Copy
from fpipe.modules.tape import ANOTHER_EXAMPLE, Route, Run
from fpipe.modules.values import Absent, ReadAhead, tensors_in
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
    """Stages `first` to `last` of a model, as one stage function. Parameters and state are dicts, keyed by name."""

    model: Model
    first: int
    last: int
    __name__: str
    _by_device: dict[torch.device, Any] = field(default_factory=dict)

    def __call__(self, params: Tree, x: Tree, batch: Tree, state: Tree = None) -> Any:
        y, new_state, _ = self.run(params, x, batch, state or {})
        return y if state is None else (y, new_state)

    def run(self, params: Tree, x: Tree, batch: Tree, state: Tree) -> tuple[Any, Tree, Run]:
        model = self.model
        near = next(tensors_in((params, state, x and x["values"])), None)
        device = next(tensors_in(flatten(batch)[0]), torch.empty(0)).device if near is None else near.device
        if device not in self._by_device:
            self._by_device[device] = self._fixed(device)
        absent, constants, trainable = self._by_device[device]
        versions = [constant._version for constant in constants.values()]
        trainable = trainable | {id(leaf) for name, leaf in params.items() if name in model.trainable}
        run = Run(model.route, self.first, self.last, x, device, trainable)
        copy = Copy(model.blueprint, absent | constants | params | state, model.route.stages, run.call)
        try:
            y = run(model.loss_fn, copy, batch)
            for (name, constant), version in zip(constants.items(), versions, strict=True):
                if constant._version != version or copy.buffer(name) is not constant:
                    raise Error(f"The forward changed the buffer {name!r}, which is not state. {ANOTHER_EXAMPLE}")
            return y, {name: copy.buffer(name).detach() for name in state}, run
        finally:
            copy.close()

    def _fixed(self, device: torch.device) -> tuple[dict[str, Tensor], dict[str, Tensor], set[int]]:
        """Stand-ins for all leaves, this part's constant buffers, and the ids of the stand-ins that are trained."""
        model, absent = self.model, {}
        own, later = set().union(*model.held[self.first : self.last + 1]), set().union(*model.held[self.last + 1 :])
        for name, leaf in model.blueprint.leaves.items():
            why = f"{name!r}, which stage {self.first} did not need for the example. {ANOTHER_EXAMPLE}"
            absent[name] = Absent(why, leaf.shape, leaf.dtype, device)
            absent[name].error = ReadAhead if name in later else Error
        constants = {name: constant.to(device) for name, constant in model.constants.items() if name in own}
        return dict(absent), constants, {id(absent[name]) for name in model.trainable}
