"""Notices a write to a parameter that raises no version counter, such as one through `.data`, by its norm."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fpipe.audit.observer import changed_in_place, parameters
from fpipe.core import internals
from fpipe.core.fingerprints import any_true, plain
from fpipe.core.leaves import wide
from fpipe.vjp.segments import Bound


class Norms:
    """Those of some stages' parameters, from before their first call in a step."""

    def __init__(self, bounds: Sequence[Bound]) -> None:
        self._groups: dict[tuple[torch.device, torch.dtype], dict[str, Tensor]] = {}
        for bound in bounds:
            for path, leaf in parameters(bound):
                dense = plain(leaf) if isinstance(leaf, Tensor) else None
                if dense is not None and dense.is_floating_point() and dense.itemsize > 1 and dense.numel():
                    self._groups.setdefault((dense.device, dense.dtype), {})[path] = dense.detach()
        self._before = {kind: _norms(list(group.values())) for kind, group in self._groups.items()}
        self._changed = {kind: torch.zeros_like(norms, dtype=torch.bool) for kind, norms in self._before.items()}

    def compare(self) -> None:
        for kind, group in self._groups.items():
            self._changed[kind] |= _norms(list(group.values())) != self._before[kind]

    def check(self) -> None:
        """Raise what any comparison has found. This waits for the device."""
        for kind, changed in self._changed.items():
            if any_true([changed.any()]):
                raise changed_in_place(f"the parameter {list(self._groups[kind])[int(changed.int().argmax())]!r}")


def _norms(leaves: list[Tensor]) -> Tensor:
    with internals.outside_transforms():
        return torch.stack(list(internals.norm_each(leaves, wide(leaves[0].dtype)))).nan_to_num()
