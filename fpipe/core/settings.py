"""torch's switches that decide which operations a function runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import compress
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fpipe.core import internals

_KERNELS = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH


class Settings(NamedTuple):
    """The switches at one time."""

    grad: bool
    saving_is_hooked: bool
    autocast_cpu: torch.dtype | None
    autocast_cuda: torch.dtype | None
    attention_kernels: tuple[bool, ...]  # for each of `_KERNELS`
    default_dtype: torch.dtype

    @property
    def autocast(self) -> dict[str, torch.dtype]:
        """The dtype on each type of device that has autocast on."""
        return {device: dtype for device, dtype in (("cpu", self.autocast_cpu), ("cuda", self.autocast_cuda)) if dtype}

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Within this block, gradients, autocast and the attention kernels are as they were."""
        now = settings()
        with torch.set_grad_enabled(self.grad), ExitStack() as stack:
            for device in self.autocast | now.autocast:
                stack.enter_context(torch.autocast(device, self.autocast.get(device), enabled=device in self.autocast))
            if self.attention_kernels != now.attention_kernels:
                stack.enter_context(sdpa_kernel(list(compress(_KERNELS, self.attention_kernels))))
            yield


def settings() -> Settings:
    cuda = torch.backends.cuda
    return Settings(
        torch.is_grad_enabled(),
        internals.saved_tensors_are_hooked(),
        torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None,
        torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None,
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled(), cuda.math_sdp_enabled()),
        torch.get_default_dtype(),
    )
