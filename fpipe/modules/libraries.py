"""Watches the variables of installed packages, beyond the files that define the model.

They are many, so a call only compares what they all refer to. And they change for reasons of their own, as caches and
flags for warnings do, so a change that the example did not make is an error only if a result depends on it.
"""

import gc
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor

from fpipe.core import internals
from fpipe.core.leaves import differentiable
from fpipe.core.places import CONTENTS, MISSING
from fpipe.core.trees import Tree, flatten
from fpipe.errors import Error
from fpipe.modules.example import Example
from fpipe.modules.hidden_state import Allowance
from fpipe.modules.reruns import Rerun, are_alike
from fpipe.modules.values import ANOTHER_EXAMPLE, FAR, altered, are_real, numbers
from fpipe.modules.variables import Baseline, Namespace, Values, Variable, assign, assigned, undone


class Libraries:
    """Checks each call of a stage."""

    def __init__(self, example: Example, allowance: Allowance) -> None:
        self._example, self._harmless, self._logs = example.without_weights(), set(allowance.known), allowance.logs
        changed = {target for target, _ in allowance.known}
        self._quiet: dict[Namespace, Any] = {x: x.referrer() for x in example.far if x.referrer() is not None}
        self._baseline, self._referents = Baseline(self._quiet), list[Any]()
        self._busy: list[Namespace] = []  # these are read in each call
        self._demote([x for x in example.far if x not in self._quiet or id(x.target) in changed])

    @contextmanager
    def checked(self, batch: Tree, again: Rerun, *, begins_step: bool) -> Iterator[None]:
        """Around a call, which `again` repeats."""
        if begins_step:
            self._quiet_changes()  # which the caller has made
        baseline = Baseline(self._busy)
        yield
        earlier = baseline.earlier(baseline.changes()) | self._quiet_changes()
        if earlier := {x: value for x, value in earlier.items() if _place(x, value) not in self._harmless}:
            with internals.outside_modes(), undone(self._logs):
                culprits = self._culprits(earlier, batch) or self._culprits_of_call(earlier, again)
            if culprits:
                assign(culprits)
                raise Error(
                    f"The forward changed {next(iter(culprits)).name!r} in an installed package, which the example "
                    f"left as it was, and other stages or later calls depend on it. {ANOTHER_EXAMPLE}"
                )
            self._harmless |= {_place(x, value) for x, value in earlier.items()} | {x.place for x in earlier}

    def _quiet_changes(self) -> dict[Variable, Any]:
        """The earlier values of what has changed in the quiet namespaces."""
        with suppress(Exception):  # from `==`, which is much faster than `is`, and meets only objects that differ
            if gc.get_referents(*self._quiet.values()) == self._referents:
                return {}
        earlier = self._baseline.earlier(self._baseline.changes())
        self._demote({variable.namespace for variable in earlier})
        return earlier

    def _demote(self, namespaces: Collection[Namespace]) -> None:
        self._quiet = {namespace: x for namespace, x in self._quiet.items() if namespace not in namespaces}
        self._baseline, self._referents = Baseline(self._quiet), gc.get_referents(*self._quiet.values())
        self._busy += [x for x in namespaces if (id(x.target), CONTENTS) not in self._harmless]

    def _culprits(self, earlier: Values, batch: Tree) -> Values:
        """The earlier values of the variables that the example or this batch uses, if its result depends on them."""
        batches = [self._example.batch, batch] if are_real(flatten(batch)[0]) else [self._example.batch]
        for example in map(self._example.with_batch, batches):
            with suppress(Exception):  # The model may need real weights or other processes, or set itself up only once.
                may_use = example.run().may_use
                if (used := {x: value for x, value in earlier.items() if may_use(x)}) and _matters(example, used):
                    return used
        return {}

    def _culprits_of_call(self, earlier: Values, again: Rerun) -> Values:
        """Likewise for the call itself. It has real weights, which may take it another way than zeros.

        Only floats of like shapes are compared: a call that fills a cache has more on its tape.
        """
        with suppress(Exception):
            with self._example.restored() as variables:
                after = list(filter(differentiable, again()))
            used = {x: value for x, value in earlier.items() if variables.counts(x)}
            with assigned(used), self._example.restored():
                before = list(filter(differentiable, again())) if used else after
            if [x.shape for x in before] == [x.shape for x in after] and not are_alike(before, after):
                return used
        return {}


def _matters(example: Example, earlier: Values) -> bool:
    """Whether the example computes something else after the change, or if each stage starts anew."""
    if any(isinstance(variable.namespace.target, Tensor) for variable in earlier):  # which cannot be set back
        return True
    now = {variable: variable.get() for variable in earlier}
    counted = {x: altered(now[x], lambda number: number + FAR) for x in now if _is_count(earlier[x], now[x])}
    with assigned(earlier):
        first = example.run()
        left = now | {variable: value for variable, value in first.left.items() if variable in now}
        with suppress(Exception):
            runs = [example.run(left, first), example.run(cached=first, at_cuts=earlier)]
            runs += [example.run(left | counted, first)] if counted else []
            return not all(run.repeats(first) for run in runs)
    return True


def _place(variable: Variable, earlier: Any) -> Any:
    """All new entries of a table count as one place."""
    is_entry = earlier is MISSING and not variable.namespace.has_attributes
    return (id(variable.namespace.target), MISSING) if is_entry else variable.place


def _is_count(earlier: Any, now: Any) -> bool:
    return type(now) is not bool and bool(numbers(earlier))
