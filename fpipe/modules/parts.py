"""The stage functions."""

import weakref
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fpipe.core import internals
from fpipe.core.origin import Joined
from fpipe.core.trees import Tree, flatten, fresh
from fpipe.errors import Error
from fpipe.modules.copies import Blueprint, Copy
from fpipe.modules.leftovers import Leftovers
from fpipe.modules.tape import ANOTHER_EXAMPLE, Route, Run
from fpipe.modules.values import ReadAhead, tensors_in
from fpipe.modules.variables import Holder, Snapshot

LossFn = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Model:
    """What all stages share. It holds no parameter."""

    blueprint: Blueprint
    loss_fn: LossFn
    route: Route
    held: list[set[str]]  # the leaves of each stage
    trainable: set[str]
    state: set[str]
    constants: Mapping[str, Tensor]  # the other buffers, for a stage that is not given them as leaves
    leftovers: Leftovers
    watch: Sequence[Holder] | None = None  # the variables to check in each call; None while the example runs

    @cached_property
    def last_holder(self) -> dict[str, int]:
        return {name: stage for stage, leaves in enumerate(self.held) for name in leaves}


@dataclass(eq=False)
class Part:
    """Neighbouring stages of a model, as one stage function. Parameters and state are dicts, keyed by name."""

    model: Model
    stages: range
    __name__: str
    _cache: dict[tuple[range, torch.device], "_Fixed"] = field(default_factory=dict, repr=False)

    def __call__(self, params: Tree, x: Tree, batch: Tree, state: Tree = None) -> Any:
        y, new_state, _ = self.run(params, x, batch, state or {})
        return y if state is None else (y, new_state)

    def run(
        self,
        params: Tree,
        x: Tree,
        batch: Tree,
        state: Tree,
        begin: Callable[[int, Run], None] = lambda *_: None,
        spare: list[Copy] | None = None,
    ) -> tuple[Any, Tree, Run]:
        model = self.model
        near = next(tensors_in((params, state, x and x["values"])), None)
        device = next(tensors_in(flatten(batch)[0]), torch.empty(0)).device if near is None else near.device
        if (self.stages, device) not in self._cache:
            self._cache[self.stages, device] = _Fixed(model, self.stages, device)
        fixed = self._cache[self.stages, device]
        given = {name: leaf for name, leaf in params.items() if leaf is not None} | state
        given |= {
            name: fixed.constant(name)
            for name in fixed.buffers
            if name not in given and not model.constants[name].is_meta
        }
        if spare and any(spare[0].given[name] is not leaf for name, leaf in given.items()):
            spare.pop().close()
        copy = spare.pop() if spare else Copy(model.blueprint, given, model.route.stages, fixed.absent)
        versions = {name: internals.version(copy.leaves[name]) for name in fixed.buffers if name in given}
        trainable = dict.fromkeys(id(copy.leaves[name]) for name in params if name in model.trainable)
        run = Run(model.route, self.stages, x, device, ChainMap(trainable, fixed.trainable), begin)
        copy.handler, variables, changed = run.call, Snapshot(model.watch or ()), True
        try:
            with model.leftovers.during_call():
                y = run(model.loss_fn, copy, fresh(batch))  # every stage replays what loss_fn does to it
            for name, version in versions.items():
                if internals.version(copy.leaves[name]) != version or copy.buffer(name) is not copy.leaves[name]:
                    raise Error(f"The forward changed the buffer {name!r}, which is not state. {ANOTHER_EXAMPLE}")
            changed = copy.changed()
            if model.watch is not None:
                model.leftovers.check_since(variables)
                if changed and not run.recording:  # the last stage has run all but the units, which are checked
                    model.leftovers.check(copy.changes())
            return y, {name: copy.buffer(name).detach() for name in state}, run
        finally:
            if spare is None or changed:
                copy.close()
            else:
                spare.append(copy)


def join(fns: Sequence[Callable[..., Any]]) -> Joined | None:
    """One function for these stages, with one replay for all. None unless they are consecutive stages of one model."""
    first = fns[0]
    if not isinstance(first, Part):
        return None
    start = first.stages[0]
    for index, fn in enumerate(fns, start):
        if not isinstance(fn, Part) or fn.model is not first.model or fn.stages[0] != index:
            return None
    part = replace(first, stages=range(start, start + len(fns)))
    spare: list[Copy] = []  # a copy that a call left unchanged serves the step's next microbatch

    def joined(begin: Callable[[int], None], params: Sequence[Tree], x: Tree, batch: Tree, states: Tree) -> Any:
        begin(0)
        merged, state = (
            {name: leaf for each in trees for name, leaf in each.items()} for trees in (params, states.values())
        )
        y, state, _ = part.run(merged, x, batch, state, lambda stage, _: begin(stage - start), spare)
        return y, {number: {name: state[name] for name in own} for number, own in states.items()}

    weakref.finalize(joined, lambda: spare.pop().close() if spare else None)
    return joined


class _Fixed:
    """What is the same in all calls of some stages on one device. Each tensor is made when it is first asked for."""

    def __init__(self, model: Model, stages: range, device: torch.device) -> None:
        self.model, self.stages, self.device = model, stages, device
        self.buffers = {name for stage in stages for name in model.held[stage] if name in model.constants}
        self.trainable: dict[int, None] = {}  # the ids of the stand-ins for parameters that are trained
        self._constants: dict[str, Tensor] = {}
        self._absent: dict[str, Tensor] = {}

    def constant(self, name: str) -> Tensor:
        if name not in self._constants:
            self._constants[name] = self.model.constants[name].to(self.device)
        return self._constants[name]

    def absent(self, name: str) -> Tensor:
        if name not in self._absent:
            blueprint = self.model.blueprint
            why = f"{name!r}, which stage {self.stages[0]} did not need for the example. {ANOTHER_EXAMPLE}"
            if name in self.buffers:
                why = f"{name!r}, which is on the meta device and not in the tree. Make the tree from split.params."
            leaf = self._absent[name] = blueprint.traits[name].absent(why, blueprint.leaves[name], self.device)
            leaf.error = ReadAhead if self.model.last_holder.get(name, 0) > self.stages[-1] else Error
            if name in self.model.trainable:
                self.trainable[id(leaf)] = None
        return self._absent[name]
