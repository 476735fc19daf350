"""A few sums that stand for all of a tensor's values. Making and comparing them never waits for a device."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fpipe.core import dtensors
from fpipe.core.leaves import wide

_FLOAT8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz


def plain(tensor: Tensor) -> Tensor | None:
    """The dense tensor that holds this process's values, or None if there is no such thing."""
    if dtensors.is_dtensor(tensor):
        with torch.no_grad():
            tensor = dtensors.local(tensor)
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or tensor.layout is not torch.strided:
        return None
    return None if tensor.is_meta or tensor.is_quantized or tensor.is_nested else tensor


def fingerprint(tensor: Tensor | None) -> Tensor:
    """The sums along both sides of a square of the values, so each value shows. They are finite."""
    if tensor is None or (tensor := plain(tensor.to_dense() if tensor.is_sparse else tensor)) is None:
        return torch.empty(0, device="cpu")
    flat = tensor.detach().reshape(-1)
    if flat.is_complex():
        flat = torch.view_as_real(flat.resolve_conj()).reshape(-1)
    elif flat.itemsize == 1:
        flat = flat.float() if flat.dtype in _FLOAT8 else flat.view(torch.uint8)  # packed dtypes cannot be cast
    dtype = wide(flat.dtype) if flat.is_floating_point() else torch.int64
    side = math.isqrt(len(flat)) | 1  # odd, so that it does not line up with the tensor's own rows
    whole = len(flat) // side * side
    square = flat[:whole].view(-1, side)
    sums = torch.cat([square.sum(0, dtype=dtype), square.sum(1, dtype=dtype), flat[whole:].to(dtype)])
    return sums.nan_to_num(math.pi, math.e, -math.e)


def tolerance(dtypes: Iterable[torch.dtype]) -> float:
    """How far apart rounding may put two runs in these dtypes, relative to the largest value."""
    return max([1e-3, *(2 * torch.finfo(dtype).eps for dtype in dtypes if dtype in (torch.float16, torch.bfloat16))])


def differs(a: Tensor, b: Tensor, relative: float, absolute: float = 0) -> Tensor:
    """Whether two fingerprints are further apart than this, as a tensor on their device."""
    if a.shape != b.shape or not len(a):
        return torch.tensor(a.shape != b.shape, device="cpu")
    return (a - b).abs().max() > relative * a.abs().max() + absolute


def any_differs(first: Sequence[Tensor], second: Sequence[Tensor], relative: float, absolute: float = 0) -> bool:
    """Compare two lists of fingerprints. This waits for the device."""
    return len(first) != len(second) or any_true(
        differs(a, b, relative, absolute) for a, b in zip(first, second, strict=True)
    )


def any_true(flags: Iterable[Tensor]) -> bool:
    """Whether any of these 0-dimensional flags is set, with one wait for their device.

    The answer starts as a copy of False. It stays so in a dry run of the stand-in for GPUs, where no kernel computes.
    """
    answers: dict[torch.device, Tensor] = {}
    for flag in flags:
        if flag.device not in answers:
            answers[flag.device] = torch.tensor(False, device="cpu").to(flag.device, non_blocking=True)
        answers[flag.device] |= flag
    return any(answers.values())
