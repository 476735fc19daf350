"""Checks labels and finds those that count, without waiting for a device."""

import torch
from torch import Tensor

from fpipe.core import internals
from fpipe.core.jitted import under_jit
from fpipe.core.pending import arrived, host_copy, on_demand
from fpipe.errors import Error

IGNORED = -100


def flat_labels(labels: Tensor, shape: torch.Size) -> Tensor:
    """The labels of hidden states of this shape, as a vector. It is on the host if they can be read there."""
    if getattr(labels, "dtype", None) not in (torch.int64, torch.int32) or labels.shape != shape[:-1]:
        found = f"{labels.dtype}{list(labels.shape)}" if isinstance(labels, Tensor) else f"a {type(labels).__name__}"
        raise Error(f"Hidden states {list(shape)} need int64 or int32 labels of shape {list(shape[:-1])}, not {found}.")
    return nearest_copy(labels).reshape(-1).long()


def nearest_copy(ids: Tensor) -> Tensor:
    """The ids on the host, if the batch has them there. A trace takes only those on the device."""
    return ids if under_jit() else host_copy(ids)


def check_range(ids: Tensor, words: int, what: str = "label") -> None:
    """Values that Python may not read are checked by a kernel, as in `F.cross_entropy`."""
    valid = ((ids >= 0) & (ids < words)) | ((ids == IGNORED) & (what == "label"))
    rule = f"is outside the vocabulary, whose {words} words count from 0."
    rule += f" The label for no loss is {IGNORED}." * (what == "label")
    if not _readable(ids):
        internals.assert_later(valid.all(), f"A {what} {rule}")
    elif not valid.all():
        raise Error(f"The {what} {int(ids[~valid][0])} {rule}")


def counted(labels: Tensor, device: torch.device) -> tuple[Tensor | None, Tensor]:
    """On the device: the places of the rows to compute, or None for all, and their labels."""
    if not _readable(labels) or (labels != IGNORED).all():
        return None, _moved(labels, device)
    places = (labels != IGNORED).nonzero()[:, 0]
    return _moved(places, device), _moved(labels[places], device)


def _moved(x: Tensor, device: torch.device) -> Tensor:
    """`x.to(device)`, for which the host does not wait."""
    there: Tensor = arrived(on_demand(x, device))
    return there


def _readable(x: Tensor) -> bool:
    """Whether Python may read the values. A device would make it wait, and a trace has none."""
    return type(x) is Tensor and x.is_cpu and not under_jit()
