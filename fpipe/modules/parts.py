"""The stage functions."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from fpipe.core import internals, jitted
from fpipe.core.places import identical
from fpipe.core.settings import settings
from fpipe.core.trees import Tree, flatten, tree_map
from fpipe.errors import Error
from fpipe.modules.copies import Blueprint, Copy
from fpipe.modules.hidden_state import Allowance
from fpipe.modules.history import History, Record, RecordedRun
from fpipe.modules.libraries import Libraries
from fpipe.modules.reruns import run_alone
from fpipe.modules.scratch import Scratch
from fpipe.modules.tape import LossFn, Route, Run
from fpipe.modules.values import ANOTHER_EXAMPLE, ReadAhead, are_real, tensors_in
from fpipe.modules.variables import undone


@dataclass(frozen=True)
class Model:
    """What all stages share. It holds no parameter."""

    blueprint: Blueprint
    loss_fn: LossFn
    route: Route
    held: list[set[str]]  # the leaves of each stage
    constants: Mapping[str, Tensor]  # the buffers that are not state, for a stage that is not given them as leaves
    allowance: Allowance
    scratch: Scratch | None = None
    libraries: Libraries | None = None
    history: History | None = None
    _moved: dict[tuple[str, torch.device], Tensor] = field(default_factory=dict)

    @cached_property
    def _last_holder(self) -> dict[str, int]:
        return {name: stage for stage, leaves in enumerate(self.held) for name in leaves}

    def constant(self, name: str, device: torch.device) -> Tensor:
        if (name, device) not in self._moved:
            self._moved[name, device] = self.constants[name].to(device)
        return self._moved[name, device]

    def absent(self, stages: range, device: torch.device, name: str) -> Tensor:
        """The stand-in for a leaf that these stages are not given."""
        why = f"{name!r}, which stage {stages[0]} did not need for the example. {ANOTHER_EXAMPLE}"
        if name in self.constants and any(name in self.held[stage] for stage in stages):
            why = f"{name!r}, which is on the meta device and not in the tree. Make the tree from split.params."
        leaf = self.blueprint.traits[name].absent(why, self.blueprint.leaves[name], device)
        leaf.error = ReadAhead if self._last_holder.get(name, 0) > stages[-1] else Error
        return leaf


@dataclass(eq=False)
class Part:
    """The function of one stage. Parameters and state are dicts, keyed by name."""

    model: Model
    stage: int
    __name__: str

    def __call__(self, params: Tree, x: Tree, batch: Tree, state: Tree = None) -> Any:
        joined = JoinedParts(self.model, range(self.stage, self.stage + 1))
        y, states = joined(lambda _: None, [params], x, batch, {0: state or {}})
        return y if state is None else (y, states[0])


def join(fns: Sequence[Any]) -> "JoinedParts | None":
    """None unless the functions are consecutive stages of one model."""
    first = fns[0]
    if all(type(fn) is Part and fn.model is first.model and fn.stage == first.stage + i for i, fn in enumerate(fns)):
        return JoinedParts(first.model, range(first.stage, first.stage + len(fns)))
    return None


class JoinedParts:
    """Neighbouring stages, with one replay for all. A copy that a call leaves unchanged serves the next call."""

    run: Run  # the latest

    def __init__(self, model: Model, stages: range) -> None:
        self._model, self._stages = model, stages
        self._constants = [name for stage in stages for name in model.held[stage] if name in model.constants]
        self._is_new = True  # each step makes its own
        self._copy: Copy | None = None
        self._given: list[Tensor] = []  # the leaves that the copy was made for

    def __call__(
        self, begin: Callable[[int], None], params: Sequence[Tree], x: Tree, batch: Tree, states: dict[int, Tree]
    ) -> tuple[Tree, dict[int, Tree]]:
        libraries, scratch, history = self._model.libraries, self._model.scratch, self._model.history
        again, record = partial(self._again, params, batch, (x, states)), Record() if history else None
        with libraries.checked(batch, again, begins_step=self._is_new) if libraries else nullcontext():
            self._is_new = False
            before = scratch and scratch.values(self._stages)
            if not ((before or history) and are_real(flatten((params, x))[0])):
                return self._call(begin, params, x, batch, states)
            with internals.outside_modes():
                spare = _cloned((x, states)) if before else (x, states)
            result = self._call(begin, params, x, batch, states, record)
            with internals.outside_modes():
                if scratch and before:
                    scratch.check(self._stages, before, batch, partial(self._again, params, batch, spare))
                if history and record:
                    recorded = partial(self._recorded, params, batch, spare)
                    history.check(self._kind(params), record.filled, batch, recorded)
            return result

    def _kind(self, params: Sequence[Tree]) -> Hashable:
        """What the latest call shares with those whose caches could serve it."""
        dtype = next((leaf.dtype for leaf in tensors_in(params)), None)
        return self._stages, self.run.device, dtype, *settings().autocast.items()

    def _recorded(self, params: Sequence[Tree], batch: Tree, inputs: tuple[Tree, dict[int, Tree]]) -> Record:
        """As `_again`, without a graph."""
        self._again(tree_map(_detached, params), batch, inputs, record := Record(results={}))
        return record

    def _again(
        self, params: Sequence[Tree], batch: Tree, inputs: tuple[Tree, dict[int, Tree]], record: Record | None = None
    ) -> list[Any]:
        """Another call like the latest, on clones of its activation and states. Nothing in a trace or a plan."""
        if not are_real(flatten((params, batch, inputs))[0]):
            return []
        (x, states), other = _cloned(inputs), JoinedParts(self._model, self._stages)
        return run_alone(lambda: other._call(lambda _: None, params, x, batch, states, record), self.run.device)

    def _call(
        self,
        begin: Callable[[int], None],
        params: Sequence[Tree],
        x: Tree,
        batch: Tree,
        states: dict[int, Tree],
        record: Record | None = None,
    ) -> tuple[Tree, dict[int, Tree]]:
        model, allowance, given = self._model, self._model.allowance, {}
        for leaves in (*params, *states.values()):
            given.update(leaves)
        near = next(tensors_in((given, x and x["values"])), None)
        device = next(tensors_in(flatten(batch)[0]), torch.empty(0)).device if near is None else near.device
        if self._copy is None or not identical(given.values(), self._given):
            self._drop_copy()
            self._copy, self._given = self._new_copy(given, device), list(given.values())
        copy, changed = self._copy, True
        versions = {name: internals.version(copy.leaves[name]) for name in self._constants if name in copy.leaves}
        run = partial(RecordedRun, model.history, record) if model.history and record else Run
        self.run = run(model.route, self._stages, x, device, allowance.logs)
        try:
            # A call that ends at a cut does not come to the code that empties what is passing. Later ones fill it anew.
            passing = allowance.passing if self.run.recording else ()
            with allowance.checked(), undone(passing, exactly=True) if passing else nullcontext():
                y = self.run(model.loss_fn, copy, batch, begin)
            for name, version in versions.items():
                if internals.version(copy.leaves[name]) != version or copy.buffer(name) is not copy.leaves[name]:
                    raise Error(f"The forward changed the buffer {name!r}, which is not state. {ANOTHER_EXAMPLE}")
            if (changed := copy.changed()) and not self.run.recording:
                allowance.check(copy.changes())  # the last stage has run all but the units, which are checked
            return y, {number: {name: copy.buffer(name).detach() for name in own} for number, own in states.items()}
        finally:
            if changed:
                self._drop_copy()

    def _new_copy(self, given: Mapping[str, Tensor | None], device: torch.device) -> Copy:
        model, leaves = self._model, {name: leaf for name, leaf in given.items() if leaf is not None}
        for name in self._constants:
            if name not in leaves and not model.constants[name].is_meta:
                leaves[name] = model.constant(name, device)
        return Copy(model.blueprint, leaves, model.route.stages, partial(model.absent, self._stages, device))

    def _drop_copy(self) -> None:
        if self._copy is not None:
            self._copy.close()
        self._copy, self._given = None, []

    __del__ = _drop_copy


def _cloned(tree: Tree) -> Tree:
    return tree_map(lambda leaf: jitted.value_of(leaf).detach().clone() if isinstance(leaf, Tensor) else leaf, tree)


def _detached(leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, Tensor) else leaf
