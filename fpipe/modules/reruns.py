"""Further runs of a stage's call, which show whether its result depends on a variable."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fpipe.core import internals, keys
from fpipe.core.dtensors import is_dtensor
from fpipe.core.leaves import differentiable
from fpipe.core.trees import Tree, flatten
from fpipe.errors import Error
from fpipe.modules.values import tensors_in

Rerun = Callable[[], list[Any]]  # gives the leaves of the result


def run_alone(call: Callable[[], Tree], device: torch.device) -> list[Any]:
    """The leaves of its result, always with the same random numbers. No other process would join a collective."""
    with keys.borrowed(device) as generators, _NoCollectives():  # type: ignore[no-untyped-call]
        keys.seed_all(generators, 0)
        return flatten(call())[0]


class _NoCollectives(internals.DispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with internals.without_function_modes():
            if "c10d" in func.namespace or any(map(is_dtensor, tensors_in(args))):
                raise Error("A run that only this process makes cannot call a collective.")
            return func(*args, **kwargs or {})


def are_alike(these: list[Any], those: list[Any]) -> bool:
    """Kernels may round differently from one run to the next."""

    def alike(a: Any, b: Any) -> bool:
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            return repr(a) == repr(b)
        if a.shape != b.shape or not differentiable(a) or not a.numel():
            return torch.equal(a, b)
        tolerance = max(1e-4, 4 * torch.finfo(a.dtype).eps) * float(a.detach().nan_to_num(0, 0, 0).abs().max())
        return torch.allclose(a, b, rtol=0, atol=tolerance, equal_nan=True)

    return len(these) == len(those) and all(map(alike, these, those))
