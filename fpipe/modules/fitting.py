"""Runs the example in stages, to find the fastest route that computes what the whole does, and what must travel."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

from torch import Tensor

from fpipe.core.leaves import differentiable
from fpipe.errors import Error
from fpipe.modules.example import Example, Whole
from fpipe.modules.layout import ModuleLayout
from fpipe.modules.leftovers import identity
from fpipe.modules.parts import Model, Part
from fpipe.modules.survey import Observer
from fpipe.modules.tape import Run, Site
from fpipe.modules.variables import Variable

_REPLAYS = 16  # evenly spread, in a deep model


def fit(example: Example, model: Model, layout: ModuleLayout, whole: Whole) -> Model:
    """A replay skips a unit's Python. If something depended on that, say a hook within it, smaller units are tried."""
    nodes = example.blueprint.nodes
    choices: list[Callable[[str], bool]] = [lambda _: True, lambda name: len(nodes[name].within) == 1, lambda _: False]
    groups = _groups(example, layout, whole)
    for may_skip in choices:
        try:
            return _in_stages(example, replace(model, route=layout.route(may_skip)), groups, whole)
        except Exception as error:
            failure = error
    cuts = layout.names[1:] if len(layout.names) < 10 else f"these {len(layout.bounds)} places"
    raise Error(f"The module cannot be cut at {cuts}: {failure}") from failure


def _groups(example: Example, layout: ModuleLayout, whole: Whole) -> list[range]:
    """The stages that run together. A replay at every cut would take time that is quadratic in the depth.

    So a deep model is replayed at each new kind of cut and at a few more, unless its forward registers hooks or sets
    variables, through which any one submodule might reach another.
    """
    count, nodes = len(layout.names), example.blueprint.nodes
    starts = set(range(count))
    if not (whole.hooks or any(isinstance(place, Variable) for place in whole.left)):
        kinds = [None, *(tuple(nodes[inner].kind for inner in nodes[name].within) for name in layout.names[1:])]
        firsts = {pair: stage for stage, pair in reversed(list(enumerate(pairwise(kinds), 1)))}
        starts = {*range(0, count, count // _REPLAYS + 1), *firsts.values(), count - 1}
    return [range(start, stop) for start, stop in pairwise([*sorted(starts), count])]


def _in_stages(example: Example, model: Model, groups: Iterable[range], whole: Whole) -> Model:
    """Run the stages, each group with the variables as another process would have them."""
    leaves = example.params | {name: buffer.clone() for name, buffer in example.buffers.items()}
    x: Any = None
    sites: dict[Site, int] = {}
    changed: set[Variable] = set()
    with example.observed({name: leaves[name] for name in example.buffers}, whole.observer) as observer:
        observer.in_stages, crossings = True, _Crossings(observer)
        for stages in groups:
            observer.now, part = stages[0], Part(replace(model, watch=None), stages, "")
            own = {name: leaves[name] for stage in stages for name in model.held[stage]}
            params, state = ({n: x for n, x in own.items() if (n in model.state) == kind} for kind in (False, True))
            with example.surroundings.restored() as variables:
                x, _, run = part.run(params, x, example.batch, state, crossings.within)
                changed |= variables().keys()
            if run.recording:
                sites |= run.sites
                x["values"] = crossings.between(stages.stop, x["values"])
        if observer.outcome(x) != whole.outcome:
            strays = (place for label, place in observer.places.items() if label not in whole.observer.places)
            raise Error(f"in stages, {next(strays, 'loss_fn')} computes something else than in one piece.")
    until = crossings.last_needs()
    return replace(
        model,
        route=replace(model.route, needed_until={site: until.get(number, 0) for site, number in sites.items()}),
        leftovers=replace(model.leftovers, known=model.leftovers.known | set(map(identity, changed))),
    )


class _Crossings:
    """The values that the user's code holds at each cut."""

    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.bases: set[int] = set()  # values of which others are views
        self.crossed: list[tuple[int, int, set[int], bool]] = []  # stage, number, readers, whether it is a mask

    def within(self, stage: int, run: Run) -> None:
        """At a cut within a group."""
        values = run.held()
        with self.observer.paused():
            self._find_bases(values)
            self._note(stage, values)
        self.observer.now = stage

    def between(self, stage: int, values: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """At a cut between groups. Returns the values as the next one receives them."""
        self._find_bases(values)
        self.observer.now = 0
        received = {number: value.detach() for number, value in values.items()}
        self._note(stage, received)
        return received

    def last_needs(self) -> dict[int, int]:
        """Masks and indices that the code holds travel to the end: they are small, and other batches may read them."""
        return {
            number: stage
            for stage, number, readers, is_mask in self.crossed
            if stage in readers or (is_mask and number not in self.bases)
        }

    def _find_bases(self, values: Mapping[int, Tensor]) -> None:
        bases = {id(view._base) for view in values.values()}
        self.bases |= {number for number, value in values.items() if id(value) in bases}

    def _note(self, stage: int, values: Mapping[int, Tensor]) -> None:
        for number, value in values.items():
            self.observer.births[value] = stage
            readers = self.observer.reads.setdefault(value, set())
            self.crossed.append((stage, number, readers, bool(value.ndim) and not differentiable(value)))
