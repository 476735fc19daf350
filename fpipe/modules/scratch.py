"""Arrays and sets that the example overwrites. They cannot hold a stand-in that would tell of a read.

So a call that leaves such values as they were runs twice more, once with other values there, and must compute the same.
A call that changes some entries of an array, as each one does in a log by example, is tried only a few times.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fpipe.core.trees import Tree, flatten
from fpipe.modules.hidden_state import left_earlier
from fpipe.modules.reruns import Rerun, are_alike
from fpipe.modules.values import altered, larger, tensors_in
from fpipe.modules.variables import Namespace, Values, Variable, assigned, restored

_FOR_A_SHAPE, _IN_ALL = 4, 64  # trials of calls that change some entries


@dataclass(frozen=True)
class Scratch:
    # By stage: each variable that the example overwrote there, with its values before and after.
    written: Mapping[int, Mapping[Variable, tuple[Any, Any]]]
    others: Sequence[Namespace]  # what the further runs may change
    _tried: Counter[Any] = field(default_factory=Counter)  # by the stages and the shapes of the batch

    def values(self, stages: Iterable[int]) -> dict[Variable, Any]:
        """The present values of those that these stages overwrite."""
        return {variable: variable.get() for stage in stages for variable in self.written.get(stage, ())}

    def check(self, stages: range, before: Values, batch: Tree, again: Rerun) -> None:
        """After a call that began with `before`."""
        kind = stages, *(tensor.shape for tensor in tensors_in(flatten(batch)[0]))
        in_part = self._tried[kind] < _FOR_A_SHAPE and self._tried.total() < _IN_ALL
        trials = {
            variable: other
            for stage in stages
            for variable, example in self.written.get(stage, {}).items()
            if (other := _other_value(before[variable], variable.get(), *example, in_part=in_part)) is not None
        }
        if trials and in_part:
            self._tried[kind] += 1
        if trials and not are_alike(self._result(again, before), self._result(again, {**before, **trials})):
            raise left_earlier(next(iter(trials)))

    def _result(self, again: Rerun, values: Values) -> list[Any]:
        try:
            with restored(self.others), assigned(values):
                return again()
        except Exception as error:
            return [type(error)]


def _other_value(before: Any, now: Any, initial: Any, example: Any, *, in_part: bool) -> Any:
    """`before`, with other values where an earlier call wrote and this one did not. None if there is no such place.

    Unless `in_part`, it is None too if this call has changed anything.
    """
    if not isinstance(now, np.ndarray):
        return tuple(set(before) ^ set(initial) ^ set(example)) if set(before) == set(now) else None
    if not in_part and before.tobytes() != now.tobytes():
        return None
    stale = (_differ(initial, example) | _differ(initial, before)) & ~_differ(before, now)
    return np.where(stale, altered(before, larger), before).astype(now.dtype) if stale.any() else None


def _differ(a: Any, b: Any) -> Any:
    """For each entry. Bytes are compared, since an entry may be NaN or any object."""
    return (np.frombuffer(a.tobytes(), np.uint8) != np.frombuffer(b.tobytes(), np.uint8)).reshape(*a.shape, -1).any(-1)
