"""Runs the example in stages, to find the fastest route that computes what the whole does, and what must travel."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor

from fpipe.core import internals
from fpipe.core.leaves import differentiable
from fpipe.errors import Error
from fpipe.modules.example import Example, Whole
from fpipe.modules.flow import DataFlow
from fpipe.modules.layout import ModuleLayout
from fpipe.modules.parts import JoinedParts, Model
from fpipe.modules.scratch import Scratch
from fpipe.modules.tape import Key, Site
from fpipe.modules.values import Absent, tensors_in
from fpipe.modules.variables import Variable, assigned

_REPLAYS = 16  # evenly spread, in a deep model


def fit(example: Example, model: Model, layout: ModuleLayout, whole: Whole) -> Model:
    """A replay skips a unit's Python. If something depended on that, hooks are replayed, then smaller units tried."""
    inner = example.blueprint.submodules
    choices: list[Callable[[str], bool]] = [lambda _: True, lambda name: len(inner[name].within) == 1, lambda _: False]
    groups = _groups(example, layout, whole)
    hooks = sorted({hook for call in whole.calls for hook in call.hooks})

    def attempt(may_skip: Callable[[str], bool], replayed: set[str]) -> Model:
        routed = replace(model, route=layout.route(may_skip, replayed))
        if model.allowance.logs:
            with suppress(Exception):
                return _in_stages(example, routed, groups, whole)
        # Later code may read a log's latest entry, so nothing is taken back.
        return _in_stages(example, replace(routed, allowance=replace(model.allowance, logs=())), groups, whole)

    for may_skip in choices:
        if hooks:
            with suppress(Exception):
                return attempt(may_skip, set())
        try:
            best = attempt(may_skip, replayed := set(hooks))
        except Exception as error:
            failure = error
            continue
        for hook in hooks if len(hooks) > 1 else ():  # keep those that the result needs
            with suppress(Exception):
                best = attempt(may_skip, replayed - {hook})
                replayed.remove(hook)
        return best
    cuts = layout.names[1:] if len(layout.names) < 10 else f"these {len(layout.bounds)} places"
    raise Error(f"The module cannot be cut at {cuts}: {failure}") from failure


def _groups(example: Example, layout: ModuleLayout, whole: Whole) -> list[range]:
    """The stages that run together. A replay at every cut would take time that is quadratic in the depth.

    So a deep model is replayed at each new kind of cut and at a few more, unless its forward registers hooks or sets
    variables, through which any one submodule might reach another.
    """

    def kind(name: str) -> tuple[Any, ...]:
        parts = example.blueprint.submodules[name].module.modules()
        return tuple((type(part), len(part._forward_pre_hooks), len(part._forward_hooks)) for part in parts)

    count = len(layout.names)
    starts = set(range(count))
    if not whole.hooks and all(map(example.is_copied, whole.left)):
        pairs = pairwise([None, *map(kind, layout.names[1:])])
        firsts = {pair: stage for stage, pair in reversed(list(enumerate(pairs, 1)))}
        starts = {*range(0, count, count // _REPLAYS + 1), *firsts.values(), count - 1}
    return [range(start, stop) for start, stop in pairwise([*sorted(starts), count])]


def _in_stages(example: Example, model: Model, groups: Iterable[range], whole: Whole) -> Model:
    """Run the stages, each group with the variables as another process would have them."""
    buffers = {name: buffer.clone() for name, buffer in example.buffers.items()}
    leaves = example.params | buffers
    x: Any = None
    sites: dict[Site, Key] = {}
    places: set[Any] = set()
    left = {variable: whole.left[variable] for variable in model.allowance.unset if example.may_read(variable)}
    shared = [x for x in (*model.allowance.unset, *model.allowance.passing) if example.is_read(x)]
    written: dict[int, dict[Variable, tuple[Any, Any]]] = {}
    with example.observed(buffers, whole) as flow:
        flow.in_stages, crossings = True, _Crossings(flow)
        for stages in groups:
            flow.now = stages[0]
            joined = JoinedParts(replace(model, route=replace(model.route, shared=shared)), stages)
            own = {name: leaves[name] for stage in stages for name in model.held[stage]}
            with assigned(left), example.restored() as variables:
                x, _ = joined(partial(crossings.within, joined), [own], x, example.batch, {})
                changes = variables.changes()
            for variable in () if joined.run.recording else changes.keys() & left.keys():
                if not _holds_the_same(flow, changes[variable], left[variable]):
                    raise Error(f"in stages, {variable.name!r} is reset and not filled again.")
            shared = [variable for variable in shared if variable not in joined.run.set_by_units]
            places |= {variable.place for variable in changes}
            if scratch := variables.earlier(changes.keys() & model.allowance.scratch):
                written[stages[0]] = {variable: (value, changes[variable]) for variable, value in scratch.items()}
            if joined.run.recording:
                sites |= joined.run.sites
                x["values"] = crossings.between(stages.stop, x["values"])
        if flow.outcome(x) != whole.outcome:
            strays = (place for label, place in flow.places.items() if label not in whole.flow.places)
            raise Error(f"in stages, {next(strays, 'loss_fn')} computes something else than in one piece.")
    until = crossings.last_needs()
    needed_until = {site: until.get(key, 0) for site, key in sites.items()}
    route = replace(model.route, needed_until=needed_until, shared=shared, is_fitted=True)
    allowance = model.allowance.watching(example, places)
    return replace(model, route=route, allowance=allowance, scratch=Scratch(written, example.near) if written else None)


def _holds_the_same(flow: DataFlow, value: Any, whole: Any) -> bool:
    """Whether a variable has the tensors that the whole call left there, or stand-ins. Another batch may read it."""
    found, expected = list(tensors_in(value)), list(tensors_in(whole))
    computed = ((a, b) for a, b in zip(found, expected, strict=True) if not isinstance(a, Absent))
    return len(found) == len(expected) and all(flow.labels.get(a) == flow.labels.get(b) for a, b in computed)


class _Crossings:
    """The values that the user's code holds at each cut."""

    def __init__(self, flow: DataFlow) -> None:
        self.flow = flow
        self.bases: set[Key] = set()  # values of which others are views
        self.crossed: list[tuple[int, Key, set[int], bool]] = []  # stage, key, readers, whether it is a mask

    def within(self, joined: JoinedParts, index: int) -> None:
        """At a cut within a group."""
        if index:
            with internals.without_function_modes():
                self._note(joined.run.stage, values := joined.run.held(), values)
            self.flow.now = joined.run.stage

    def between(self, stage: int, values: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
        """At a cut between groups. Returns the values as the next one receives them."""
        self.flow.now = 0
        received = {key: self._received(value) for key, value in values.items()}
        self._note(stage, values, received)
        return received

    def _received(self, value: Tensor) -> Tensor:
        """Another tensor with the same label. It keeps `requires_grad`, by which code may choose its operations."""
        if not value.requires_grad:
            return value.detach()
        alias = value.view_as(value)
        self.flow.labels[alias] = self.flow.labels[value]
        return alias

    def last_needs(self) -> dict[Key, int]:
        """Masks and indices that the code holds travel to the end: they are small, and other batches may read them."""
        return {
            key: stage
            for stage, key, readers, is_mask in self.crossed
            if stage in readers or (is_mask and key not in self.bases)
        }

    def _note(self, stage: int, sent: Mapping[Key, Tensor], received: Mapping[Key, Tensor]) -> None:
        bases = {id(internals.base(view)) for view in sent.values()}
        self.bases |= {key for key, value in sent.items() if id(value) in bases}
        for key, value in received.items():
            self.flow.births[value] = stage
            readers = self.flow.reads.setdefault(value, set())
            self.crossed.append((stage, key, readers, bool(value.ndim) and not differentiable(value)))
