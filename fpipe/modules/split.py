"""`from_module`: run the example whole, lay out the stages, and check that they compute the same."""

import random
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fpipe.errors import Error, nearest
from fpipe.modules.buffers import combining_rules
from fpipe.modules.copies import Blueprint, Copy
from fpipe.modules.layout import Layout, resolve
from fpipe.modules.parts import LossFn, Model, Part
from fpipe.modules.survey import Call, Observer, Survey, python_generators
from fpipe.modules.tape import Route, Run, Site
from fpipe.modules.values import tensors_in
from fpipe.stages import internals, keys
from fpipe.stages.microbatches import Microbatches, unshared
from fpipe.stages.split import differentiable
from fpipe.stages.stage import Combine, Stage
from fpipe.stages.trees import Tree, flatten, tree_map


@dataclass(frozen=True, repr=False)
class Split:
    """A module as stages. `params` is keyed as `named_parameters()`; `state` has the buffers that change."""

    stages: tuple[Stage, ...]
    params: dict[str, Tensor]
    state: dict[str, Tensor]

    def __repr__(self) -> str:
        names = ", ".join(stage.name for stage in self.stages)
        return f"<Split into {names}; {len(self.params)} parameters, {len(self.state)} buffers as state>"


@torch.inference_mode(False)
def from_module(
    module: nn.Module,
    loss_fn: LossFn,
    example_batch: Tree,
    *,
    cuts: str | Iterable[str] | None = None,
    state: Iterable[str] = (),
    combine: Combine = None,
) -> Split:
    """Cut `loss_fn(module, batch)` into stages, one beginning at each call of a submodule that `cuts` names.

    A cut may be a pattern, such as "layers.*"; an `nn.Sequential` is by default cut at each child. `state` names
    buffers to pass as state although this `loss_fn` leaves them alone, such as BatchNorm's in eval mode.
    `combine` is as for `Stage`, by the names of buffers or submodules. torch's norm layers have rules already.
    The example runs at least twice, without a graph, so keep it small. The module may be on the meta device.
    """
    if not isinstance(module, nn.Module):
        raise Error(f"from_module takes an nn.Module first, not {type(module).__name__}.")
    first = example_batch.parts[0] if isinstance(example_batch, Microbatches) else example_batch
    example = _Example(module, unshared(first))
    cuts, state = resolve(example.blueprint, cuts), set(state)
    for name in state - example.buffers.keys():
        raise Error(f"state names {name!r}, which is not a buffer.{nearest(name, example.buffers)}")
    rules = combining_rules(module, combine)
    whole = example.survey(loss_fn)
    if whole.draws:
        loss_fn = _with_seeded_python(loss_fn)
        whole = example.survey(loss_fn)
    state |= whole.changed
    layout = Layout(example.blueprint, whole.calls, whole.reads, cuts)
    held, buffers = layout.leaves(state), dict(module.named_buffers())
    for name, buffer in buffers.items():
        if name in state and sum(name in leaves for leaves in held) > 1:
            raise Error(f"The buffer {name!r} is state, and several stages use it. Choose cuts that keep it in one.")
        if buffer.is_meta and whole.reads[name] and name not in state:
            raise Error(
                f"The buffer {name!r} is on the meta device, so its values are lost. Build the module within "
                "fp.meta_parameters(), which keeps buffers, or name the buffer in state and load it."
            )
    constants = {
        name: b.clone() for name, b in example.buffers.items() if name not in state and not buffers[name].is_meta
    }
    model = example.fit(Model(example.blueprint, loss_fn, Route(), held, example.trainable, constants), layout, whole)
    stages = [
        Stage(
            Part(model, range(index, index + 1), layout.names[index]),
            (params := {name: name for name in example.params if name in leaves}),
            state=(own := {name: name for name in buffers if name in leaves and name in state}) or None,
            combine={name: rules[name] for name in own} or None,
            frozen=tuple(name for name in params if name not in example.trainable),
        )
        for index, leaves in enumerate(held)
    ]
    return Split(
        tuple(stages),
        {name: param.detach() for name, param in module.named_parameters()},
        {name: buffer.detach().clone() for name, buffer in buffers.items() if name in state},
    )


def meta_parameters() -> AbstractContextManager[Any]:
    """Modules built within have their parameters on the meta device, and keep the values of their buffers."""

    def to_meta(_module: nn.Module, _name: str, param: nn.Parameter) -> Any:
        return param if param.is_meta else nn.Parameter(param.to("meta"), param.requires_grad)

    return nn.modules.module.register_module_parameter_registration_hook(to_meta)


@contextmanager
def _python_seed(seed: int) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _with_seeded_python(loss_fn: LossFn) -> LossFn:
    """Seed `random` and NumPy from torch. The seed goes on the tape, so every stage draws the same numbers."""

    def seeded(module: nn.Module, batch: Tree) -> Any:
        with _python_seed(int(torch.randint(2**31, (), device="cpu"))):
            return loss_fn(module, batch)

    return seeded


@dataclass(frozen=True)
class _Whole:
    """What the uncut run of the example did."""

    calls: list[Call]
    reads: dict[str, set[int]]
    changed: set[str]  # buffers
    draws: bool  # from `random` or NumPy
    outcome: str
    observer: Observer


class _Example:
    """Runs the example batch, with zeros for parameters that are on the meta device."""

    def __init__(self, module: nn.Module, batch: Tree) -> None:
        self.module, self.blueprint = module, Blueprint(module)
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
    def _observed(self, buffers: dict[str, Tensor], earlier: Observer | None = None) -> Iterator[Observer]:
        """Watch a run that has the same random numbers as every other, and leaves the caller's generators alone."""
        leaves, structure = flatten(self.batch)
        batch = {f"batch.{path}": leaf for path, leaf in zip(structure.paths(), leaves, strict=True)}
        batch = {name: leaf for name, leaf in batch.items() if isinstance(leaf, Tensor)}
        readonly = dict.fromkeys(self.params.values(), "a parameter") | dict.fromkeys(batch.values(), "the batch")
        observer = Observer(self.params | buffers | batch, readonly, self.module)
        observer.labels.update(earlier.labels if earlier else {})  # for what a cache has kept
        with keys.borrowed(self.device) as generators, _python_seed(0), torch.enable_grad(), observer:
            for generator in generators:
                generator.manual_seed(0)
            with warnings.catch_warnings():  # a checkpoint's complaint: the example runs without a graph on purpose
                warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
                yield observer

    def survey(self, loss_fn: LossFn) -> _Whole:
        buffers = {name: buffer.clone() for name, buffer in self.buffers.items()}
        trainable = {id(self.params[name]) for name in self.trainable}
        before = {name: (param.data_ptr(), param.requires_grad) for name, param in self.params.items()}
        with self._observed(buffers) as observer:
            copy = Copy(self.blueprint, self.params | buffers, self.blueprint.nodes)
            survey = Survey(observer, copy)
            fresh, generators = observer.attributes(copy), python_generators()
            outcome = observer.outcome(Run(Route(), range(1), None, self.device, trainable)(loss_fn, copy, self.batch))
            draws = generators != python_generators()
            reads = {name: set(observer.reads.get(leaf, ())) for name, leaf in copy.leaves.items()}
            calls, once = list(survey.calls), observer.attributes(copy)
        for name, param in self.params.items():
            if (param.data_ptr(), param.requires_grad) != before[name]:
                raise Error(f"The forward sets the data of {name!r} or unfreezes it, which a stage may not do.")
        changed = {
            name
            for name, buffer in buffers.items()
            if internals.version(buffer) or copy.buffer(name) is not buffer or not _equal(buffer, self.buffers[name])
        }
        # BatchNorm's kernel changes statistics unannounced, and stand-in weights may happen to leave some as they were.
        owners = {name.rpartition(".")[0] for name in changed}
        changed |= (
            buffers.keys()
            & self.module.state_dict().keys()
            & {leaf for owner in owners for leaf in self.blueprint.nodes[owner].leaves}
        )
        if once != fresh:  # a cache stays as it is on a second run, and may be dropped; a counter does not
            with self._observed(buffers, observer) as again:
                Run(Route(), range(1), None, self.device, trainable)(loss_fn, copy, self.batch)
                for name in (name for name, label in again.attributes(copy).items() if label != once.get(name)):
                    raise Error(
                        f"The attribute {name!r} changes with every call, but a stage is a pure function. "
                        "Make it a persistent buffer, which becomes state, or pass it in the batch."
                    )
        copy.close()
        return _Whole(calls, reads, changed, draws, outcome, observer)

    def fit(self, model: Model, layout: Layout, whole: _Whole) -> Model:
        """The model with the fastest route on which the stages compute what the whole did.

        A replay skips a unit's Python. If something depended on that, say a hook within it, smaller units are tried.
        """
        nodes = self.blueprint.nodes
        choices: list[Callable[[str], bool]] = [
            lambda _: True,
            lambda name: len(nodes[name].within) == 1,
            lambda _: False,
        ]
        for may_skip in choices:
            model = replace(model, route=layout.route(may_skip))
            try:
                return replace(model, route=replace(model.route, needed_until=self._in_stages(model, whole)))
            except Exception as error:
                failure = error
        raise Error(f"The module cannot be cut at {layout.names[1:]}: {failure}") from failure

    def _in_stages(self, model: Model, whole: _Whole) -> dict[Site, int]:
        """Run the stages, and find the last one that needs each value."""
        state = {name: buffer.clone() for name, buffer in self.buffers.items() if name not in model.constants}
        x: Any = None
        sites: dict[Site, int] = {}
        bases: set[int] = set()
        received = []
        with self._observed(state | dict(model.constants), whole.observer) as observer:
            observer.in_stages = True
            for stage, leaves in enumerate(model.held):
                observer.now = stage
                params, own = ({n: t for n, t in tree.items() if n in leaves} for tree in (self.params, state))
                x, _, run = Part(model, range(stage, stage + 1), "").run(params, x, self.batch, own)
                if run.recording:
                    observer.now, sites = 0, sites | run.sites
                    views = x["values"].values()
                    bases |= {n for n, value in x["values"].items() if any(view._base is value for view in views)}
                    x["values"] = {number: value.detach() for number, value in x["values"].items()}
                    observer.births.update(dict.fromkeys(x["values"].values(), stage + 1))
                    received += [(stage + 1, number, value) for number, value in x["values"].items()]
            if observer.outcome(x) != whole.outcome:
                strays = (place for label, place in observer.places.items() if label not in whole.observer.places)
                raise Error(f"in stages, {next(strays, 'loss_fn')} computes something else than in one piece.")
        # Masks and indices that the code holds travel to the end: they are small, and other batches may read them.
        until = {
            number: stage
            for stage, number, value in received
            if stage in observer.reads.get(value, ())
            or (value.ndim and number not in bases and not differentiable(value))
        }
        return {site: until.get(number, 0) for site, number in sites.items()}


def _equal(a: Tensor, b: Tensor) -> bool:
    return a.layout != torch.strided or bool(torch.isclose(a, b, 0, 0, equal_nan=True).all())
