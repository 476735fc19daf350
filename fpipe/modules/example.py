"""Runs of the example batch: whole, to see what the module does, and in stages, to see that they do the same."""

import random
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy as shallow_copy
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fpipe.core import internals, keys
from fpipe.core.leaves import address_of, differentiable
from fpipe.core.trees import Tree, flatten, fresh, tree_map
from fpipe.errors import Error
from fpipe.modules.copies import INTERNAL, Attribute, Blueprint, Copy
from fpipe.modules.leftovers import Left, Leftovers, Place, Rerun, chosen, examine
from fpipe.modules.parameters import names_of
from fpipe.modules.parts import LossFn
from fpipe.modules.reach import Reach, Surroundings
from fpipe.modules.survey import LayerCall, ModuleSurvey, Observer, Source, python_generators
from fpipe.modules.tape import Route, Run
from fpipe.modules.values import Unset, describe, tensors_in
from fpipe.modules.variables import Holder, Snapshot, Variable


@contextmanager
def python_seed(seed: int) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@dataclass(frozen=True)
class Whole:
    """What an uncut run of the example did."""

    calls: list[LayerCall]
    reads: dict[str, set[int]]
    changed: set[str]  # buffers
    left: Left  # everything else that it changed
    draws: bool  # from `random` or NumPy
    hooks: bool  # whether it registered any
    outcome: str
    observer: Observer


class Example:
    """Runs the example batch, with zeros for parameters that are on the meta device."""

    def __init__(self, module: nn.Module, loss_fn: LossFn, batch: Tree) -> None:
        self.blueprint, self.parameter_name = Blueprint(module), names_of(module)
        self.surroundings = Surroundings(self.blueprint, loss_fn)
        if self.surroundings.asks_for_class:
            self.blueprint.traits = {name: traits.exact() for name, traits in self.blueprint.traits.items()}
        params = dict(module.named_parameters())
        real = (tensor for tensor in tensors_in((params, flatten(batch)[0])) if not tensor.is_meta)
        self.device = device = next(real, torch.empty(0, device="cpu")).device
        self.batch = tree_map(lambda leaf: leaf.detach().to(device) if isinstance(leaf, Tensor) else leaf, batch)
        self.trainable = {name for name, param in params.items() if param.requires_grad}
        # All stand-ins share one block, whose pages the system never has to provide, since nothing writes to them.
        size = max((param.nbytes for param in params.values() if param.is_meta), default=0)
        zeros = torch.from_numpy(np.zeros(size + 16, np.uint8)).to(device)
        self.params = {
            name: zeros[: param.nbytes].view(param.dtype).view(param.shape) if param.is_meta else param.detach()
            for name, param in params.items()
        }
        self.buffers = {
            name: torch.ones_like(buffer, device=device) if buffer.is_meta else buffer.detach().to(device)
            for name, buffer in module.named_buffers()
        }

    @contextmanager
    def observed(self, buffers: Mapping[str, Tensor], earlier: Observer | None = None) -> Iterator[Observer]:
        """Watch a run that has the same random numbers as every other, and leaves the caller's generators alone."""
        leaves, structure = flatten(self.batch)
        batch = {f"batch.{path}": leaf for path, leaf in zip(structure.paths(), leaves, strict=True)}
        batch = {name: leaf for name, leaf in batch.items() if isinstance(leaf, Tensor)}
        readonly = dict.fromkeys(self.params.values(), "a parameter") | dict.fromkeys(batch.values(), "the batch")
        observer = Observer({**self.params, **buffers, **batch}, readonly, self.parameter_name)
        observer.labels.update(earlier.labels if earlier else {})  # for what a cache has kept
        observer.sources.update({self.params[name]: Source.WEIGHTS for name in self.trainable})
        observer.sources.update(dict.fromkeys(batch.values(), Source.THIS_CALL))
        with keys.borrowed(self.device) as generators, python_seed(0), torch.enable_grad(), observer:
            for generator in generators:
                generator.manual_seed(0)
            with warnings.catch_warnings():  # a checkpoint's complaint: the example runs without a graph on purpose
                warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
                yield observer

    def examine(self, loss_fn: LossFn, first: Whole) -> tuple[Whole, Leftovers]:
        """Check what the first run left behind. Returns the run to lay the stages out by, and what they may leave."""
        if not first.left:
            return first, Leftovers()
        if first.changed:
            first = self.run(loss_fn, cached=first.observer, state=first.changed)
        self._find_made_from_data(loss_fn, first)
        leftovers, stable = examine(first.left, lambda left: self._rerun(loss_fn, first, left))
        unset = self._set_before_read(loss_fn, first, stable)
        for attribute in (place for place in unset if isinstance(place, Attribute)):
            self.blueprint.unset(attribute)
        leftovers = replace(leftovers, unset=[place for place in unset if isinstance(place, Variable)])
        # A submodule that leaves a Python value outside itself must run in later stages too, so find which ones do.
        side = {
            p.holder for p in stable if isinstance(p, Variable) and not any(True for _ in tensors_in(first.left[p]))
        }
        return self.run(loss_fn, watched=list(side), cached=first.observer) if side else first, leftovers

    def run(
        self,
        loss_fn: LossFn,
        left: Left | None = None,
        watched: Sequence[Holder] = (),
        cached: Observer | None = None,
        state: Iterable[str] = (),
    ) -> Whole:
        """One run. It begins with `left` in place, and with the labels of the run that has `cached` its tensors."""
        buffers = {name: buffer.clone() for name, buffer in self.buffers.items()}
        hooks = internals.hooks_registered()
        with self.surroundings.restored() as variables, self.observed(buffers, cached) as observer:
            copy = Copy(self.blueprint, self.params | buffers, self.blueprint.nodes)
            observer.reads.clear()
            observer.now = 1
            observer.sources.update({copy.leaves[name]: Source.THIS_CALL for name in state})
            if cached and left:
                observer.follow(cached)
            for place, value in (left or {}).items():
                copy.set(place, value) if isinstance(place, Attribute) else place.set(value)
            with observer.paused():
                before = {name: _data(copy.leaves[name]) for name in self.params}
            survey, generators = ModuleSurvey(observer, copy, watched), python_generators()
            run = Run(Route(), range(1), None, self.device, {id(copy.leaves[name]) for name in self.trainable})
            outcome = observer.outcome(run(loss_fn, copy, fresh(self.batch)))
            draws = generators != python_generators()
            reads = {name: set(observer.reads.get(leaf, ())) for name, leaf in copy.leaves.items()}
            left = dict(chain(copy.changes().items(), variables().items()))
        for name in (name for name in self.params if _data(copy.leaves[name]) != before[name]):
            raise Error(f"The forward sets the data of {name!r} or unfreezes it, which a stage may not do.")
        changed = self._changed_buffers(copy)
        copy.close()
        hooked = hooks != internals.hooks_registered()
        return Whole(survey.calls, reads, changed, left, draws, hooked, outcome, observer)

    def _changed_buffers(self, copy: Copy) -> set[str]:
        changed = {
            name
            for name, old in self.buffers.items()
            if internals.version(new := copy.leaves[name]) or copy.buffer(name) is not new or not _equal(new, old)
        }
        # BatchNorm's kernel changes statistics unannounced, and stand-in weights may happen to leave some as they were.
        owners = {name.rpartition(".")[0] for name in changed}
        return changed | {
            leaf for owner in owners for leaf in self.blueprint.nodes[owner].leaves if leaf in self.blueprint.persistent
        }

    def _find_made_from_data(self, loss_fn: LossFn, first: Whole) -> None:
        """A tensor that is made from `.item()` or `.tolist()` looks constant, but changes with the data."""
        constant = {
            place: value
            for place, value in first.left.items()
            if any(first.observer.source(tensor) is Source.CONSTANTS for tensor in tensors_in(value))
        }
        if not constant:
            return
        other = shallow_copy(self)
        other.batch = tree_map(lambda leaf: leaf * 0.75 if differentiable(leaf) else leaf, self.batch)
        other.params = self.params | {name: _filled(self.params[name]) for name in self.trainable}
        try:
            again = other.run(loss_fn, cached=first.observer)
        except Exception:  # the model does not take such data
            return
        before, after = _labels(constant, first.observer), _labels(again.left, again.observer)
        for place in (place for place in constant if after.get(place, before[place]) != before[place]):
            first.observer.sources.update(dict.fromkeys(tensors_in(constant[place]), Source.THIS_CALL))

    def _set_before_read(self, loss_fn: LossFn, first: Whole, stable: Sequence[Place]) -> list[Place]:
        """The places whose earlier value the example does not use. Another batch that does needs hidden state."""

        def replaces(places: Sequence[Place]) -> bool:
            try:
                again = self.run(loss_fn, {each: Unset(each.name) for each in places}, cached=first.observer)
            except Exception:
                return False
            kept = any(isinstance(again.left.get(each), Unset) for each in places)
            return again.outcome == first.outcome and not kept

        found: list[Place] = [p for p in first.left if isinstance(p, Attribute) and self.blueprint.can_unset(p)]
        found += [p for p in stable if isinstance(p, Variable) and self.surroundings.can_unset(p, first.left[p])]
        return found if not found or replaces(found) else chosen(found, replaces)

    def _rerun(self, loss_fn: LossFn, first: Whole, left: Left) -> Rerun:
        made = Reach()  # objects that the first run made, and left in the module
        made.add((place.name, value) for place, value in left.items() if _is_own_attribute(place))
        inside = Snapshot(made.holders.values())
        before = _labels(first.left, first.observer) | _labels(inside.variables(), first.observer)
        try:
            again = self.run(loss_fn, left, cached=first.observer)
        except Exception:
            return Rerun(False, {})
        within = {variable: variable.get() for variable in inside.changes()}
        after = _labels({**again.left, **within}, again.observer)
        unstable = {
            place: place in within or _is_own_attribute(place) or self.surroundings.owns(place)
            for place, label in after.items()
            if label != before.get(place)
        }
        return Rerun(again.outcome == first.outcome and not again.observer.looked_back, unstable)


def _is_own_attribute(place: Place) -> bool:
    return isinstance(place, Attribute) and place.key not in INTERNAL


def _labels(left: Mapping[Any, Any], observer: Observer) -> dict[Place, str]:
    return {place: repr(describe([value], observer.label)) for place, value in left.items()}


def _filled(param: Tensor) -> Tensor:
    """Other weights, which take no memory."""
    return param.new_full((), 0.01).expand(param.shape)


def _data(param: Tensor) -> tuple[Any, ...]:
    return address_of(param), param.requires_grad


def _equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and (a.layout != torch.strided or bool(((a == b) | (a.isnan() & b.isnan())).all()))
