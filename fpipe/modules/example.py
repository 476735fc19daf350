"""Runs of the example batch, which show what the module does."""

import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from copy import copy as shallow_copy
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fpipe.core import internals, keys
from fpipe.core.leaves import address_of, differentiable
from fpipe.core.packets import PLAIN
from fpipe.core.places import MISSING
from fpipe.core.trees import Tree, flatten, tree_map
from fpipe.errors import Error, nearest
from fpipe.modules.calls import ADDED, FORWARD
from fpipe.modules.copies import Blueprint, Copy, containers_in
from fpipe.modules.flow import DataFlow, Provenance, function_inputs
from fpipe.modules.parameters import hooks_of
from fpipe.modules.reach import Reach, Reads, is_installed, named_by_this_thread
from fpipe.modules.tape import LossFn, Route, Run
from fpipe.modules.values import Unusable, tensors_in
from fpipe.modules.variables import Baseline, Values, Variable, assign, assigned, is_empty

Cuts = str | Iterable[str] | None


@dataclass
class LayerCall:
    """One call of a module, or a piece of one, from one tick of the data flow's clock to another."""

    name: str
    piece: str
    start: int
    in_function: bool
    has_added_hooks: bool
    end: int = 0
    skippable: bool = True  # its result is all that it leaves behind, and that can travel
    hooks: set[str] = field(default_factory=set)  # those that ran within it, or itself


@dataclass(frozen=True)
class Whole:
    """What an uncut run of the example did."""

    calls: list[LayerCall]
    reads: dict[str, set[int]]
    changed: set[str]  # buffers
    left: Values  # everything else that it changed
    at_cuts: set[Variable]  # those outside the submodules that had changed when it came to a cut
    draws: bool  # from `random` or NumPy
    hooks: bool  # whether it registered any
    outcome: str
    flow: DataFlow
    may_use: Callable[[Variable], bool]  # false of a library's variables that only other threads use

    def repeats(self, first: "Whole") -> bool:
        return self.outcome == first.outcome and not self.flow.looked_back


class Example:
    """Runs the example batch, with zeros for parameters that are on the meta device."""

    is_alone = False  # whether other processes do not run it too
    forgets = False  # whether to take back at once what a hook changes in the user's module

    def __init__(self, module: nn.Module, loss_fn: LossFn, batch: Tree, cuts: Cuts, rebinding: Container[str]) -> None:
        self.blueprint, self.loss_fn, params = Blueprint(module, rebinding), loss_fn, dict(module.named_parameters())
        self.cuts = _resolve(self.blueprint, cuts)
        self.parameter_name = WeakIdKeyDictionary({param: name for name, param in params.items()}).get
        self.filled: dict[Variable, str] = {}  # those of the user's module that hooks have changed, with the hooks
        self._find_variables(hooks_of(module))
        real = (tensor for tensor in tensors_in((params, flatten(batch)[0])) if not tensor.is_meta)
        self.device = device = next(real, torch.empty(0, device="cpu")).device
        self.batch, self.params = _moved(batch, device), _with_zeros(params, device)
        self.buffers = {
            name: torch.ones_like(buffer, device=device) if buffer.is_meta else buffer.detach().to(device)
            for name, buffer in module.named_buffers()
        }

    def _find_variables(self, gradient_hooks: Mapping[str, Any]) -> None:
        """The example watches all that the code reaches. What lies in an installed package's other files is far."""
        blueprint, own = self.blueprint, [self.loss_fn, *self.blueprint.hooks]
        roots = [("", blueprint.root), ("loss_fn", self.loss_fn)]
        roots += [(f"{name}.{key}", x) for name, each in blueprint.traits.items() for key, x in each.attributes.items()]
        self._without_hooks = Reach(roots) if blueprint.hooks else None
        roots += [("a hook", hook) for hook in blueprint.hooks]
        files = {getattr(x, "__module__", "") for x in [*own, *map(type, blueprint.root.modules())]}
        near = Reach(roots, lambda module: module not in files and is_installed(module))
        whole = Reach(roots)
        self.is_read = Reads(whole, [*roots, ("a hook", gradient_hooks)]).includes
        self.namespaces = [namespace for key, namespace in whole.namespaces.items() if key not in blueprint.containers]
        blueprint.lasting = set(whole.namespaces)
        self._near = near.namespaces.keys() | blueprint.owned
        self.near = [namespace for namespace in self.namespaces if id(namespace.target) in self._near]
        self.far = [namespace for namespace in self.namespaces if id(namespace.target) not in self._near]
        self._originals = [namespace for namespace in self.namespaces if id(namespace.target) in blueprint.copies]
        if near.asks_for_class:
            blueprint.traits = {name: traits.exact() for name, traits in blueprint.traits.items()}

    def is_near(self, variable: Variable) -> bool:
        return id(variable.namespace.target) in self._near

    def may_read(self, variable: Variable) -> bool:
        """Whether code other than the hooks names it."""
        return not self._without_hooks or self._without_hooks.names(variable)

    def owns(self, variable: Variable) -> bool:
        """Whether it lies in the private copy of the module, where nothing else can read it."""
        return id(variable.namespace.target) in self.blueprint.owned

    def is_copied(self, variable: Variable) -> bool:
        """Whether each call has its own, as of a submodule's attribute."""
        return id(variable.namespace.target) in self.blueprint.containers

    def with_other_values(self) -> "Example":
        """Another batch, and other weights, which take no memory."""
        other = shallow_copy(self)
        other.batch = tree_map(lambda leaf: leaf * 0.75 if differentiable(leaf) else leaf, self.batch)
        trained = {name: self.params[name] for name in self.blueprint.trainable}
        other.params = self.params | {name: x.new_full((), 0.01).expand(x.shape) for name, x in trained.items()}
        return other

    def without_weights(self) -> "Example":
        """One that holds no parameter's memory, and that one process can run alone, after `with_batch`."""
        other = shallow_copy(self)
        other.is_alone = True
        other.params = {name: torch.empty(x.shape, dtype=x.dtype, device="meta") for name, x in self.params.items()}
        return other

    def with_batch(self, batch: Tree) -> "Example":
        """Another batch, with zeros for parameters that are on the meta device."""
        other = shallow_copy(self)
        other.batch, other.params = _moved(batch, self.device), _with_zeros(self.params, self.device)
        return other

    @contextmanager
    def restored(self) -> Iterator[Baseline]:
        """Sets variables back. One outside the module stays if it is not data: a library may have set itself up.

        What another thread changes in a library, as a data loader's does, is left alone.
        """
        with named_by_this_thread() if self.far else nullcontext(self.is_near) as is_named:
            baseline = Baseline(self.namespaces, lambda x: self.is_near(x) or is_named(x))
            try:
                yield baseline
            finally:
                changes = baseline.changes().items()
                assign(baseline.earlier(x for x, value in changes if self.owns(x) or _is_data(value)))

    @contextmanager
    def observed(self, buffers: Mapping[str, Tensor], earlier: Whole | None) -> Iterator[DataFlow]:
        """Watch a run that has the same random numbers as every other, and leaves the caller's generators alone."""
        leaves, structure = flatten(self.batch)
        batch = {f"batch.{path}": x for path, x in zip(structure.paths(), leaves, strict=True) if isinstance(x, Tensor)}
        readonly = dict.fromkeys(self.params.values(), "a parameter") | dict.fromkeys(batch.values(), "the batch")
        flow = DataFlow({**self.params, **buffers, **batch}, readonly, self.parameter_name, self.is_alone)
        flow.labels.update(earlier.flow.labels if earlier else {})  # for what a cache has kept
        flow.sources.update({self.params[name]: Provenance.WEIGHTS for name in self.blueprint.trainable})
        flow.sources.update(dict.fromkeys(batch.values(), Provenance.THIS_CALL))
        with keys.borrowed(self.device) as generators, torch.enable_grad(), warnings.catch_warnings(), flow:
            keys.seed_all(generators, 0)
            warnings.filterwarnings("ignore", "None of the inputs have requires_grad")  # a checkpoint misses its graph
            yield flow

    def run(
        self,
        left: Values | None = None,
        cached: Whole | None = None,
        side: Sequence[Variable] = (),
        at_cuts: Values | None = None,
    ) -> Whole:
        """One run. It begins with `left` in place, and with the labels of the run that has `cached` its tensors.

        A call that changes the place of a variable of `side` cannot be skipped, nor can those around it.
        The values of `at_cuts` are assigned at each cut.
        """
        buffers = {name: buffer.clone() for name, buffer in self.buffers.items()}
        calls: list[LayerCall] = []
        running: list[LayerCall] = []
        places, passing = {variable.place for variable in side}, set[Variable]()
        left = {
            x: type(value)() if is_empty(value) and not self.owns(x) else value for x, value in (left or {}).items()
        }

        run = Run(Route(), range(1), None, self.device)

        def settings() -> tuple[Any, ...]:
            """What a call may change for later ones, and no label shows."""
            frozen = {key for key, flag in run.flags.items() if not flag}
            return keys.python_state(), torch.is_grad_enabled(), internals.saved_tensors_are_hooked(), frozen

        def call(name: str, piece: str, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            flow.now += 1
            this = LayerCall(name, piece, flow.now, bool(function_inputs()), copy.has_added_hooks(name, piece))
            position = len(calls)
            calls.append(this)
            running.append(this)
            if name in self.cuts and not piece:
                passing.update(near.changes())
                assign(at_cuts or {})
            changed, before = copy.watch(name, args, kwargs), settings()
            outside = Baseline({variable.namespace for variable in side})
            held = Baseline(each for variable in side for each in containers_in("", variable.get()))
            originals = Baseline(self._originals if piece not in ("", FORWARD) else ())
            try:
                result = fn(*args, **kwargs)
                self.filled |= dict.fromkeys(originals.changes(), piece)
                assign(originals.earlier(originals.changes()) if self.forgets else {})
            except BaseException:
                this.skippable = False
                raise
            finally:
                this.end = flow.now = flow.now + 1
                leaves_value = any(x.place in places for x in outside.changes())
                # What lies within an autograd.Function, such as a reentrant checkpoint, cannot run again alone.
                leaves_value |= bool(piece == ADDED or held.changes()) and not any(
                    x.in_function for x in calls[position:]
                )
                for outer in running:
                    outer.hooks |= set() if this.in_function else {piece} - {"", FORWARD}
                    outer.skippable &= not leaves_value
                running.pop()
            this.skippable &= not changed() and settings() == before
            this.skippable &= all(isinstance(leaf, (Tensor, *PLAIN)) for leaf in flatten(result)[0])
            return result

        with assigned(left), self.restored() as variables, self.observed(buffers, cached) as flow:
            copy = Copy(self.blueprint, self.params | buffers, self.blueprint.submodules, self.blueprint.leaves.get)
            near = Baseline(self.near)
            flow.reads.clear()
            flow.now, copy.handler = 1, call
            flow.sources.update(
                {copy.leaves[name]: Provenance.THIS_CALL for name in (cached.changed if cached else ())}
            )
            if cached and left:
                flow.follow(cached.flow)
            before, hooks, generators = self._weights(copy), internals.hooks_registered(), keys.python_state()
            outcome = flow.outcome(run(self.loss_fn, copy, self.batch, id))
            draws, hooked = generators != keys.python_state(), hooks != internals.hooks_registered()
            reads = {name: set(flow.reads.get(leaf, ())) for name, leaf in copy.leaves.items()}
            left = {**left, **copy.changes(), **variables.changes()}
        for name, *_ in self._weights(copy) - before:
            raise Error(f"The forward sets the data of {name!r} or unfreezes it, which a stage may not do.")
        changed = self._changed_buffers(copy)
        copy.close()
        return Whole(calls, reads, changed, left, passing, draws, hooked, outcome, flow, variables.counts)

    def _weights(self, copy: Copy) -> set[tuple[str, int, bool]]:
        with internals.without_function_modes():
            return {(name, address_of(copy.leaves[name]), copy.leaves[name].requires_grad) for name in self.params}

    def _changed_buffers(self, copy: Copy) -> set[str]:
        changed = {
            name
            for name, old in self.buffers.items()
            if internals.version(new := copy.leaves[name]) or copy.buffer(name) is not new or not _equal(new, old)
        }
        # BatchNorm's kernel changes statistics unannounced, and stand-in weights may happen to leave some as they were.
        owners = [self.blueprint.submodules[name.rpartition(".")[0]] for name in changed]
        return changed | {leaf for owner in owners for leaf in owner.leaves if leaf in self.blueprint.persistent}


def _moved(batch: Tree, device: torch.device) -> Tree:
    return tree_map(lambda leaf: leaf.detach().to(device) if isinstance(leaf, Tensor) else leaf, batch)


def _with_zeros(params: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """The stand-ins share one block, whose pages the system never has to provide, since nothing writes to them."""
    size = max((param.nbytes for param in params.values() if param.is_meta), default=0)
    zeros = torch.from_numpy(np.zeros(size + 16, np.uint8)).to(device)
    return {
        name: zeros[: param.nbytes].view(param.dtype).view(param.shape) if param.is_meta else param.detach()
        for name, param in params.items()
    }


def _resolve(blueprint: Blueprint, cuts: Cuts) -> set[str]:
    """The modules that the cuts name. A wildcard does not match a dot."""
    if cuts is None and not isinstance(blueprint.root, nn.Sequential):
        raise Error('from_module needs cuts: the names of the submodules that each begin a stage, as in ["layers.*"].')
    modules = {name: part for name, part in blueprint.root.named_modules(remove_duplicate=False) if name}
    found = set()
    for cut in ["*"] if cuts is None else [cuts] if isinstance(cuts, str) else cuts:
        if not isinstance(cut, str):
            raise Error(f"A cut is the name of a submodule, as in named_modules(), not {type(cut).__name__}.")
        matches = [cut] if cut in modules else []
        matches = matches or [name for name in modules if name.count(".") == cut.count(".") and fnmatchcase(name, cut)]
        if not matches:
            raise Error(f"The cut {cut!r} names no submodule.{nearest(cut, modules)}")
        found |= {blueprint.names[id(modules[name])] for name in matches}
    return found


def _is_data(value: Any) -> bool:
    if isinstance(value, tuple | list | dict):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    return value is MISSING or isinstance(value, (Tensor, Unusable, *PLAIN))


def _equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and (a.layout != torch.strided or bool(((a == b) | (a.isnan() & b.isnan())).all()))
