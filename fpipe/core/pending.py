"""Tensors of the batch that stay on the host until a stage reads them."""

from collections.abc import Callable, Sized
from typing import Any

import torch
from torch import Tensor

from fpipe.core import internals
from fpipe.core.trees import fresh


def _getters(*names: str) -> set[Any]:
    return {getattr(Tensor, name).__get__ for name in names}


_ABOUT_THE_SHAPE = frozenset(
    _getters("shape", "ndim", "dtype", "layout", "nbytes", "itemsize", "requires_grad", "grad_fn", "is_sparse")
    | {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point, Tensor.is_complex}
)
_ABOUT_THE_DEVICE = frozenset(_getters("device", "is_cpu", "is_cuda", "is_meta"))
_ORIGINAL = "_fpipe_original"  # the attribute with a moved tensor's source, and its version on arrival


class Pending(Tensor):
    """Acts as a tensor on the device. Any use but a look at its shape, dtype or device copies it there, once."""

    host: Tensor
    target: torch.device
    moved: Tensor | None

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and type(first := args[0]) is Pending and first.moved is None:
            if func in _ABOUT_THE_SHAPE:
                return func(first.host, *args[1:], **(kwargs or {}))
            if func in _ABOUT_THE_DEVICE:
                return func(torch.empty(0, device=first.target))
            if internals.is_version_getter(func):
                return 0
        return func(*fresh(args, arrived), **fresh(kwargs or {}, arrived))


def on_demand(tensor: Tensor, device: torch.device | None) -> Tensor:
    """The tensor on `device`, or a `Pending` one if it has to be copied from the host."""
    if device is None or device.type == "cpu" or not tensor.is_cpu:
        return tensor.to(device)
    if type(tensor) is not Tensor or tensor.layout is not torch.strided:
        return tensor.to(device)
    pending = tensor.as_subclass(Pending)
    pending.host, pending.target, pending.moved = tensor, device, None
    return pending


def arrived(leaf: Any) -> Any:
    """The plain tensor on the device for a `Pending` one; any other leaf as it is."""
    if type(leaf) is not Pending:
        return leaf
    if leaf.moved is None:
        host, pins = leaf.host, leaf.target.type == "cuda"
        with internals.outside_transforms(), torch.inference_mode(False):
            if pins and not host.is_pinned():  # A copy from pageable memory would make the host wait for the device.
                host = torch.empty_like(host, pin_memory=True).copy_(host)
            leaf.moved = moved = host.to(leaf.target, non_blocking=pins)
        if host.dtype in (torch.int32, torch.int64) and host.stride() == moved.stride():
            setattr(moved, _ORIGINAL, (host, internals.version(moved)))
    return leaf.moved


def host_copy(x: Tensor) -> Tensor:
    """The same values on the host, if `x` is a view of integers that have come from there. Otherwise `x`."""
    if type(x) is Pending:
        return host_copy(arrived(x))
    base = x if (found := internals.base(x)) is None else found
    host, version = getattr(base, _ORIGINAL, (None, None))
    if host is None or host.dtype != x.dtype or version != internals.version(x):
        return x
    view: Tensor = host.as_strided(x.shape, x.stride(), host.storage_offset() + x.storage_offset())
    return view


def may_be_pending(generators: Sized) -> bool:
    """Whether a step with these generators runs on a device. On the host it has only one."""
    return len(generators) > 1


def has_arrived(leaf: Any) -> bool:
    return type(leaf) is Pending and leaf.moved is not None
