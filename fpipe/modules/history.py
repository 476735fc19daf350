"""Caches in a module's attributes whose values depend on earlier batches, as a table scaled to the longest so far.

Each call begins with the caches as `from_module` found them. That is right only if their history makes no difference.
So the largest caches are kept, and a call of another size runs again on them, and must compute the same.
"""

import math
import re
from collections.abc import Callable, Container, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import torch
from torch import Tensor

from fpipe.core import internals
from fpipe.core.leaves import differentiable
from fpipe.core.trees import Tree, flatten, tree_map
from fpipe.errors import Error
from fpipe.modules.copies import Copy
from fpipe.modules.example import Example, Whole
from fpipe.modules.flow import Provenance
from fpipe.modules.reruns import are_alike
from fpipe.modules.tape import LossFn, Run
from fpipe.modules.values import are_real, tensors_in
from fpipe.modules.variables import Namespace, Values, Variable, assigned, restored

Sizes = dict[Hashable, float]  # the lengths and keys of some caches


@dataclass
class Record:
    """What a call did with the caches."""

    filled: Values = field(default_factory=dict)  # by its own stages, and not by its replay of earlier ones
    results: dict[Hashable, Tensor] | None = None  # if wanted: those of the caches' modules and of the call, by site
    sent: Container[int] = ()  # the ids of the tensors that it passed on


@dataclass(eq=False)
class _Kept:
    values: Values
    sizes: Sizes
    batch: Sizes
    tried: set[Hashable] = field(default_factory=set)  # the `_ratios` of calls


@dataclass(frozen=True)
class History:
    modules: frozenset[str]  # that have caches
    containers: frozenset[int]  # the ids of the blueprint's that belong to them
    logs: frozenset[Any]  # the places there that follow from the batch or the weights
    others: list[Namespace]  # what the further runs may change
    # By kind of call, and then by size: the caches of the call in which that size was largest.
    _largest: dict[Hashable, dict[Hashable, _Kept]] = field(default_factory=dict)

    @staticmethod
    def of(example: Example, whole: Whole, from_data: frozenset[Variable]) -> "History | None":
        """None if no module caches a constant."""
        caching = {
            id(variable.namespace.target)
            for variable, value in whole.left.items()
            if Provenance.CONSTANTS in map(whole.flow.source, tensors_in(value))
        }
        submodules = example.blueprint.submodules.items()
        modules = {name: x.containers for name, x in submodules if not caching.isdisjoint(x.containers)}
        logs = from_data | {x for x, value in whole.left.items() if whole.flow.source(value) > Provenance.CONSTANTS}
        containers = frozenset(key for keys in modules.values() for key in keys)
        places = frozenset(variable.place for variable in logs)
        return History(frozenset(modules), containers, places, example.near) if modules else None

    def caches(self, copy: Copy) -> Values:
        """Those that have changed."""
        return {x: value for x, value in copy.changes(self.containers).items() if x.place not in self.logs}

    def check(self, kind: Hashable, filled: Values, batch: Tree, again: Callable[[], Record]) -> None:
        """After a call. Calls of one `kind` may use each other's caches."""
        if not are_real(list(filled.values())):
            return
        largest, sizes = self._largest.setdefault(kind, {}), _sizes(filled)
        elements: Sizes = {"batch": sum(tensor.numel() for tensor in tensors_in(flatten(batch)[0]))}
        for kept in dict.fromkeys(largest.values()):
            these, those = (elements, kept.batch) if sizes == kept.sizes else (sizes, kept.sizes)
            if these != those and (ratios := _ratios(these, those)) not in kept.tried:
                self._try(kept.values, again)
                kept.tried.add(ratios)
        if grown := [key for key, size in sizes.items() if key not in largest or size > largest[key].sizes[key]]:
            largest.update(dict.fromkeys(grown, _Kept(_copied(filled), sizes, elements)))

    def _try(self, earlier: Values, again: Callable[[], Record]) -> None:
        def run(values: Values) -> Record:
            with restored(self.others), assigned(_copied(values)):
                return again()

        differs = False
        with suppress(Exception):  # at a collective, or where the plain module would fail on its cache
            fresh = run({})
            differs = not _agree(fresh, run(earlier), earlier) and _agree(fresh, run({}), {})
        if differs:
            tables = [x for x, value in earlier.items() if any(map(_is_table, tensors_in(value)))]
            name = re.sub(r"_buffers\['(\w+)'\]", r"\1", [*tables, *earlier][0].name)
            raise Error(
                f"What a module returns depends on what a batch of another size left in {name!r} or a cache like it, "
                "but a stage is a pure function. Compute that value anew in each call, or once for all sizes. If it "
                "is dynamic rotary scaling, choose a fixed kind."
            )


class RecordedRun(Run):
    """A run that fills in a `Record`."""

    def __init__(self, history: History, record: Record, *args: Any) -> None:
        super().__init__(*args)
        self._history, self._record_of_call = history, record
        self._replayed: Container[Variable] | None = None if self.order else ()  # what earlier stages have filled

    def __call__(self, loss_fn: LossFn, copy: Copy, batch: Tree, begin: Callable[[int], object]) -> Tree:
        record = self._record_of_call
        try:
            y = super().__call__(loss_fn, copy, batch, begin)
        finally:
            del self._record_of_call
        if self._replayed is not None:
            record.filled = {x: value for x, value in self._history.caches(copy).items() if x not in self._replayed}
        if record.results is not None and self.recording:
            record.results |= {site: y["values"][key] for site, key in self.sites.items() if key in y["values"]}
            record.sent = set(map(id, y["values"].values()))
        elif record.results is not None:
            record.results |= enumerate(tensors_in(flatten(y)[0]))
        return y

    def call(self, name: str, piece: str, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A module's own result shows a small change that the loss may hide."""
        count, is_wanted = self.counts.get(name, 0), not (self.idle or piece) and name in self._history.modules
        result = super().call(name, piece, fn, args, kwargs)
        if is_wanted and (results := self._record_of_call.results) is not None and self._replayed is not None:
            results |= {(name, count, index): x for index, x in enumerate(tensors_in(result)) if type(x) is Tensor}
        return result

    def _replaying(self) -> bool:
        if not (replaying := super()._replaying()) and self._replayed is None:
            self._replayed = set(self._history.caches(self.copy))
        return replaying


def _sizes(values: Values) -> Sizes:
    def numbers(leaf: Any) -> Iterator[float]:
        if isinstance(leaf, Tensor):
            yield from leaf.shape if leaf.ndim or (differentiable(leaf) and not leaf.is_cpu) else [leaf.real.item()]
        elif isinstance(leaf, int | float | torch.Size):
            yield from leaf if isinstance(leaf, torch.Size) else [leaf]

    return {
        (variable.place, index): number
        for variable, value in values.items()
        for index, number in enumerate(number for leaf in flatten(value)[0] for number in numbers(leaf))
    }


def _ratios(these: Sizes, those: Sizes) -> Hashable:
    """Those of the sizes that both have, in steps of √2. What a near size changes may be lost in the rounding."""

    def ratio(a: float, b: float) -> Hashable:
        return a < b, a > b, 0 < min(a, b) <= max(a, b) < math.inf and int(2 * math.log2(a / b))

    return frozenset((key, ratio(these[key], those[key])) for key in these.keys() & those.keys())


def _copied(values: Values) -> Values:
    """With plain tensors, which outlive a `torch.func` transform."""

    def copied(leaf: Any) -> Any:
        return torch.func.debug_unwrap(leaf).detach().clone() if isinstance(leaf, Tensor) else leaf

    with internals.outside_transforms():
        return {variable: tree_map(copied, value) for variable, value in values.items()}


def _is_table(tensor: Tensor) -> bool:
    return tensor.ndim > 0


def _agree(fresh: Record, other: Record, earlier: Values) -> bool:
    """Whether two runs computed the same. A cache that is passed on may have another size in `other`."""
    ours, theirs = fresh.results or {}, other.results or {}
    pairs = [(x, theirs[site]) for site, x in ours.items() if site in theirs and x.shape == theirs[site].shape]
    for variable, value in fresh.filled.items():
        found = tensors_in(other.filled.get(variable, earlier.get(variable)))
        for table, kept in zip(tensors_in(value), found, strict=False):
            if id(table) in fresh.sent and _is_table(table) and not _overlap(table, kept):
                return False
    return all(are_alike([a], [b]) for a, b in pairs)


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Whether two tables are alike where they overlap, if each dimension is aligned at its start, middle or end."""

    def block(table: Tensor, halves: tuple[int, ...]) -> Tensor:
        for dim, (size, half) in enumerate(zip(map(min, a.shape, b.shape), halves, strict=True)):
            table = table.narrow(dim, (table.shape[dim] - size) * half // 2, size)
        return table

    choices = [[0] if m == n else [0, 1, 2] for m, n in zip(a.shape, b.shape, strict=False)]
    return a.ndim == b.ndim and any(are_alike([block(a, x)], [block(b, x)]) for x in product(*choices))
