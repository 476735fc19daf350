"""`from_module`: run the example whole, lay out the stages, and check that they compute the same."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from fpipe.core import internals, keys
from fpipe.core.cutting import unshared
from fpipe.core.leaves import sample
from fpipe.core.microbatches import Microbatches
from fpipe.core.origin import OptionalPath, Origin, mark_buffer
from fpipe.core.stage import Combine, Stage
from fpipe.core.trees import Tree
from fpipe.errors import Error, nearest
from fpipe.modules.binding import first_run
from fpipe.modules.buffers import combining_rules
from fpipe.modules.example import Example, Whole
from fpipe.modules.fitting import fit
from fpipe.modules.hidden_state import examine
from fpipe.modules.history import History
from fpipe.modules.layout import ModuleLayout
from fpipe.modules.libraries import Libraries
from fpipe.modules.parameters import hooks_of, sharing_memory
from fpipe.modules.parts import Model, Part, join
from fpipe.modules.pretrained import outside_transformers, reader
from fpipe.modules.tape import LossFn, Route


@dataclass(frozen=True, repr=False)
class Split:
    """A module as stages. `params` has its parameters and constant saved buffers, and `state` those that change."""

    stages: tuple[Stage, ...]
    params: dict[str, Tensor]
    state: dict[str, Tensor]

    def __repr__(self) -> str:
        names = ", ".join(stage.name for stage in self.stages)
        return f"<Split into {names}; {len(self.params)} leaves, {len(self.state)} buffers as state>"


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

    Args:
        module: It is copied without its parameters, and never changed. It may be on the meta device.
        loss_fn: Takes the module and a microbatch, and returns what a last stage returns.
        example_batch: One microbatch that takes every path. It runs at least twice, without a graph, so keep it small.
        cuts: Names or patterns, such as "layers.*". An `nn.Sequential` is by default cut at each child.
        state: Buffers to pass as state although this `loss_fn` leaves them alone, such as BatchNorm's in eval mode.
        combine: As for `Stage`, by the names of buffers or submodules. torch's norm layers have rules already.

    >>> from fpipe import Sum
    >>> net = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    >>> from_module(net, lambda net, x: Sum(net(x).sum()), torch.ones(3, 2))
    <Split into start, 1, 2; 6 leaves, 3 buffers as state>
    """
    if not isinstance(module, nn.Module):
        raise Error(f"from_module takes an nn.Module first, not {type(module).__name__}.")
    first = example_batch.parts[0] if isinstance(example_batch, Microbatches) else example_batch
    buffers, state = dict(module.named_buffers()), set(state)
    for name in state - buffers.keys():
        raise Error(f"state names {name!r}, which is not a buffer.{nearest(name, buffers)}")
    rules, hooks = combining_rules(module, combine), hooks_of(module)
    cuts = list(cuts) if isinstance(cuts, Iterator) else cuts
    example, whole = first_run(partial(Example, module, loss_fn, unshared(first), cuts))
    if whole.draws:
        example.loss_fn = _with_seeded_python(loss_fn)
    if whole.draws or (whole.left and whole.changed):  # this run knows which values follow from the state
        whole = example.run(cached=whole)
    whole, allowance = examine(example, whole)
    if not whole.hooks:
        example.blueprint.forbid_new_hooks()
    state |= whole.changed
    saved = state | {name for name in example.blueprint.persistent if _is_dense(buffers[name])}
    layout = ModuleLayout(example.blueprint, whole.calls, whole.reads, example.cuts)
    held = layout.leaves(state)
    _check_buffers(module, saved, state, held, whole)

    values = {name: buffer.detach().clone() for name, buffer in buffers.items() if name in saved or not buffer.is_meta}
    constants = {name: value for name, value in values.items() if name not in state}
    model = fit(example, Model(example.blueprint, example.loss_fn, Route(), held, constants, allowance), layout, whole)
    libraries = Libraries(example, model.allowance) if example.far else None
    model = replace(model, libraries=libraries, history=History.of(example, whole, allowance.from_data))
    own_parts = outside_transformers(module)
    has_models = own_parts != set(module.modules())
    origin = Origin(
        _aliases(module),
        {name: values[name] for name in saved},
        {name: values.get(name, buffer) for name, buffer in buffers.items() if name not in saved},
        hooks,
        example.parameter_name,
        join=join,
        module=module if any(map(internals.has_loading_code, own_parts)) else None,
        reader=partial(reader, example.blueprint, values) if has_models else None,
    )
    params = {name: param.detach() for name, param in module.named_parameters()}
    params |= {name: mark_buffer(x.detach()) for name, x in buffers.items() if name in saved and name not in state}
    order = {name: position for position, name in enumerate(chain(example.params, buffers))}

    def stage(index: int, samples: Mapping[str, list[Any]]) -> Stage:
        names = sorted(held[index], key=order.__getitem__)
        paths = {name: OptionalPath(name) if name in buffers else name for name in names if name in params}
        return Stage(
            Part(model, index, layout.names[index]),
            paths,
            state={name: name for name in names if name in state} or None,
            combine={name: rules[name] for name in names if name in state} or None,
            frozen=tuple(path for name, path in paths.items() if name not in example.blueprint.trainable),
            origin=replace(origin, samples=samples),
        )

    stages = tuple(map(stage, range(len(held)), _samples(example, constants, layout, whole)))
    return Split(stages, params, {name: values[name].clone() for name in buffers if name in state})


def _with_seeded_python(loss_fn: LossFn) -> LossFn:
    """Seed `random` and NumPy from torch. The seed goes on the tape, so every stage draws the same numbers."""

    def seeded(module: nn.Module, batch: Tree) -> Any:
        with keys.python_borrowed():
            keys.seed_all((), keys.fresh_key())
            return loss_fn(module, batch)

    return seeded


def _is_dense(tensor: Tensor) -> bool:
    """Whether it can be sent and saved as a block of memory."""
    special = tensor.is_quantized or tensor.is_nested or tensor.dtype == torch.complex128
    return tensor.layout == torch.strided and not special


def _check_buffers(module: nn.Module, saved: set[str], state: set[str], held: list[set[str]], whole: Whole) -> None:
    holders, parameter = Counter(chain.from_iterable(held)), sharing_memory(module)
    for name, buffer in module.named_buffers():
        if whole.reads[name] and (viewed := parameter(buffer)):
            raise Error(
                f"The buffer {name!r} is a kept view of {viewed!r}, and would not follow its training. Take the view "
                "in the forward, or register a clone."
            )
        if name in state and holders[name] > 1:
            raise Error(f"The buffer {name!r} is state, and several stages use it. Choose cuts that keep it in one.")
        if buffer.is_meta and whole.reads[name] and name not in saved:
            raise Error(
                f"The buffer {name!r} is on the meta device and is not saved, so its values are lost. Build the module "
                "within fp.meta_parameters(), which keeps buffers."
            )


def _aliases(module: nn.Module) -> dict[str, str]:
    """From each other name of a tied tensor to the one that the tree has."""
    first: dict[int, str] = {}
    names = chain(module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False))
    return {name: first[id(leaf)] for name, leaf in names if first.setdefault(id(leaf), name) != name}


def _samples(
    example: Example, constants: Mapping[str, Tensor], layout: ModuleLayout, whole: Whole
) -> list[dict[str, list[Any]]]:
    """For each stage, samples of the constant buffers and the tensor attributes that it reads."""
    own = (namespace for namespace in example.namespaces if id(namespace.target) in example.blueprint.owned)
    attributes = {namespace.name: namespace.target for namespace in own if isinstance(namespace.target, Tensor)}
    reads = whole.reads | {name: whole.flow.reads.get(tensor, set()) for name, tensor in attributes.items()}
    found: list[dict[str, list[Any]]] = [{} for _ in layout.names]
    for name, tensor in {**attributes, **constants}.items():
        if reads[name] and type(tensor) is Tensor and _is_dense(tensor) and tensor.numel() and not tensor.is_meta:
            values = sample(tensor)
            for tick in reads[name]:
                found[layout.stage_at(tick)][name] = values
    return found
