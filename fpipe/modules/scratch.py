"""Arrays and sets that the example overwrites. They cannot hold a stand-in that would tell of a read.

So a call that leaves such values as they were runs twice more, once with other values there, and must compute the same.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fpipe.core import keys
from fpipe.core.leaves import differentiable
from fpipe.core.trees import Tree, flatten
from fpipe.modules.hidden_state import left_earlier
from fpipe.modules.values import altered, larger
from fpipe.modules.variables import Baseline, Namespace, Values, Variable, assign, assigned


@dataclass(frozen=True)
class Scratch:
    # By stage: each variable that the example overwrote there, with its values before and after.
    written: Mapping[int, Mapping[Variable, tuple[Any, Any]]]
    others: Sequence[Namespace]  # what the further runs may change

    def values(self, stages: Iterable[int]) -> dict[Variable, Any]:
        """The present values of those that these stages overwrite."""
        return {variable: variable.get() for stage in stages for variable in self.written.get(stage, ())}

    def check(self, stages: Iterable[int], before: Values, call: Callable[[], Tree], device: torch.device) -> None:
        """After a call that began with `before`."""
        trials = {
            variable: other
            for stage in stages
            for variable, example in self.written.get(stage, {}).items()
            if (other := _other_value(before[variable], variable.get(), *example)) is not None
        }
        if trials and not _alike(self._result(call, before, device), self._result(call, {**before, **trials}, device)):
            raise left_earlier(next(iter(trials)))

    def _result(self, call: Callable[[], Tree], values: Values, device: torch.device) -> list[Any]:
        baseline = Baseline(self.others)
        try:
            with assigned(values), keys.borrowed(device) as generators:
                keys.seed_all(generators, 0)
                return flatten(call())[0]
        except Exception as error:
            return [type(error)]
        finally:
            assign(baseline.earlier(baseline.changes()))


def _other_value(before: Any, now: Any, initial: Any, example: Any) -> Any:
    """`before`, with other values where the example wrote. None if this call has changed it."""
    if isinstance(now, np.ndarray):
        if before.tobytes() != now.tobytes():
            return None
        return np.where(initial != example, altered(before, larger), before).astype(now.dtype)
    return tuple(set(before) ^ set(initial) ^ set(example)) if set(before) == set(now) else None


def _alike(these: list[Any], those: list[Any]) -> bool:
    """Kernels may round differently from one run to the next."""

    def alike(a: Any, b: Any) -> bool:
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            return repr(a) == repr(b)
        if a.shape != b.shape or not differentiable(a) or not a.numel():
            return torch.equal(a, b)
        tolerance = max(1e-4, 4 * torch.finfo(a.dtype).eps) * float(a.detach().nan_to_num(0, 0, 0).abs().max())
        return torch.allclose(a, b, rtol=0, atol=tolerance, equal_nan=True)

    return len(these) == len(those) and all(map(alike, these, those))
