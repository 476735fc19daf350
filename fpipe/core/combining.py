"""Combines the state that replicas end a step with, by the rules that the stages state."""

from collections.abc import Container, Mapping, Sequence
from functools import reduce
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fpipe.core.leaves import differentiable
from fpipe.core.paths import Selection
from fpipe.core.stage import Stage, prefixes, rules_by_path
from fpipe.errors import Error, nearest

State = Mapping[int, Any]  # leaves, by their place in the flat state
_NUMERIC = Tensor, np.ndarray, np.bool_, Number


class Rules(NamedTuple):
    """For each leaf of the state, its path and the name of its rule. None means that replicas must end equal."""

    paths: Sequence[str]
    names: Sequence[str | None]

    @staticmethod
    def of(stages: Sequence[Stage], selections: Sequence[Selection], paths: Sequence[str]) -> "Rules":
        """Where several keys of a stage's `combine` cover a leaf, the longest counts."""
        known = {prefix for path in paths for prefix in prefixes(path)}
        names: list[str | None] = [None] * len(paths)
        for number, (stage, selection) in enumerate(zip(stages, selections, strict=True)):
            stated = rules_by_path(stage.combine)
            for key in (key for key in stated if key and key not in known):
                raise Error(
                    f"Stage {number}'s `combine` names {key!r}, which is not in the state.{nearest(key, known)}"
                )
            for index in selection.used:
                names[index] = next((stated[prefix] for prefix in prefixes(paths[index]) if prefix in stated), None)
        return Rules(paths, names)

    def offer(self, replica: int, start: Sequence[Any], end: State) -> dict[int, Any]:
        """What a replica tells the others. For a sum, all but the first tell their change, so the start counts once."""
        summed = [index for index in end if replica and self.names[index] == "sum" and isinstance(end[index], _NUMERIC)]
        return {**end, **{index: _change(_tensor(start[index]), _tensor(end[index])) for index in summed}}

    def combine(self, offers: Sequence[State], own: Container[int], working: Container[int]) -> dict[int, Any]:
        """The new value of each leaf in `own`, from each replica's offer.

        The offers should have the leaves of all ranks, so that a fault is raised on all. At most one value is read
        from the device. Only the `working` replicas have had microbatches, so the others count only in a sum.
        """
        combined, equal = {}, {}
        for index in offers[0]:
            name = self.names[index]
            values = [offer[index] for replica, offer in enumerate(offers) if name == "sum" or replica in working]
            first = combined[index] = values[0]
            if not all(isinstance(value, _NUMERIC) for value in values) or (name is None and type(first) is int):
                equal[index] = torch.tensor(all(value == first for value in values), device="cpu")
            elif len({np.shape(value) for value in values}) > 1:
                raise Error(f"The replicas end with different shapes of the state {self.paths[index]!r}.")
            elif name is None or not _applies(name, _tensor(first)):
                equal[index] = _agree(values).all()
            elif index in own:
                combined[index] = _like(first, _combine(name, _tensors(values)))
        for index in _false(equal):
            raise self._unequal(index)
        return {index: value for index, value in combined.items() if index in own}

    def _unequal(self, index: int) -> Error:
        fault = f"The replicas end with different values of the state {self.paths[index]!r}"
        if self.names[index] is not None:
            return Error(f"{fault}, and combine={self.names[index]!r} does not apply to its type. Change either.")
        return Error(
            f'{fault}. Say how they combine: pass combine="mean", "sum", "max" or "min" to its Stage, or to '
            "from_module. If they should be equal, start all replicas from the same state."
        )


def _tensor(value: Any) -> Tensor:
    """Python's floats keep their double precision."""
    return value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    device = _tensor(values[0]).device
    return [_tensor(value).to(device) for value in values]


def _like(original: Any, result: Tensor) -> Any:
    """`result`, as the same kind of value as `original`."""
    if isinstance(original, Tensor):
        return result.to(original.dtype) if differentiable(original) else result
    if isinstance(original, np.ndarray | np.generic):
        array = result.numpy().astype(original.dtype)
        return array if isinstance(original, np.ndarray) else array[()]
    return result.item()


def _applies(name: str, value: Tensor) -> bool:
    if name == "mean":
        return differentiable(value)
    return value.dtype is not torch.bool if name == "sum" else not value.is_complex()


def _widened(value: Tensor) -> Tensor:
    """In 16 bits, a sum of replicas can overflow where their mean does not."""
    return value.float() if value.is_floating_point() and value.itemsize < 4 else value


def _change(start: Tensor, end: Tensor) -> Tensor:
    if not _applies("sum", end):
        return end
    start, end = _widened(start.to(end.device)), _widened(end)
    return torch.where(end == start, 0, end - start)  # an infinity that stays is no change


def _agree(values: Sequence[Any]) -> Tensor:
    """For each element, whether all replicas have the same. NaN equals NaN."""
    rows = torch.stack(_tensors(values))
    return ((rows == rows[0]) | (rows.isnan() & rows[0].isnan())).all(0)


def _combine(name: str, values: list[Tensor]) -> Tensor:
    if name in ("max", "min"):
        return reduce(torch.maximum if name == "max" else torch.minimum, values)
    wide = list(map(_widened, values))
    total = reduce(torch.add, wide)
    if name == "sum":
        return total
    return torch.where(_agree(values), wide[0], total / len(values))  # what is constant stays so exactly


def _false(flags: Mapping[int, Tensor]) -> list[int]:
    """The places whose flag is false. Those on a device are read together."""
    remote = {index: flag for index, flag in flags.items() if not flag.is_cpu}
    fetched = dict(zip(remote, torch.stack(list(remote.values())).tolist(), strict=True)) if remote else {}
    return [index for index, flag in flags.items() if not fetched.get(index, flag)]
