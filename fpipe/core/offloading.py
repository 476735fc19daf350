"""Moves what a forward has saved to the host, and back."""

import weakref
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from fpipe.core import internals
from fpipe.errors import Error


class _OnHost(NamedTuple):
    """A storage's bytes, and the tensors that were on it, each with its offset, shape and strides."""

    data: Tensor
    tensors: list[tuple[Tensor, tuple[Any, ...]]]


class Offloadable:
    """The tensors that one forward saves. Each is an alias that nothing else holds, so it can let go of its memory."""

    def __init__(self, stream: "torch.cuda.Stream | None") -> None:
        """The copies run on `stream`, if the device has streams."""
        self._stream = stream
        self._aliases: list[weakref.ref[Tensor]] = []
        self._on_host: list[_OnHost] = []
        self._fetched: Any = None  # an event

    def keep(self, tensor: Any) -> Any:
        """What to save in place of `tensor`. It shares the version counter."""
        if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg():
            return tensor.detach() if isinstance(tensor, Tensor) else tensor
        self._aliases.append(weakref.ref(alias := tensor.detach()))
        return alias

    def hooks(self) -> AbstractContextManager[Any]:
        """Within the block, autograd saves through `keep`."""
        return torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack)

    def offload(self) -> None:
        """Move each storage that only this forward holds. To copy a parameter or a carry would free nothing."""
        by_storage: dict[UntypedStorage, list[Tensor]] = defaultdict(list)
        for alias in [alias for reference in self._aliases if (alias := reference()) is not None]:
            if alias.is_cpu == (self._stream is None):
                by_storage[alias.untyped_storage()].append(alias)
        for storage, aliases in by_storage.items():
            if storage.nbytes() and internals.tensors_on(storage) == len(aliases):
                source = aliases[0].new_empty(0, dtype=torch.uint8).set_(storage)
                data = torch.empty_like(source, device="cpu", pin_memory=self._stream is not None)
                self._copy(data, source)
                self._on_host.append(_OnHost(data, [(x, (x.storage_offset(), x.shape, x.stride())) for x in aliases]))
                for alias in aliases:
                    alias.data = alias.new_empty(0)

    def fetch(self) -> None:
        while self._on_host:
            data, tensors = self._on_host.pop()
            target = torch.empty_like(data, device=tensors[0][0].device)
            self._copy(target, data)
            for alias, place in tensors:
                alias.data = alias.new_empty(0).set_(target.untyped_storage(), *place)
        self._fetched = self._stream and self._stream.record_event()

    def wait(self) -> None:
        """Let what is computed next wait for the fetch."""
        if self._fetched:
            self._fetched.wait()

    def _copy(self, target: Tensor, source: Tensor) -> None:
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
            (source if target.is_cpu else target).record_stream(self._stream)
        with self._stream or nullcontext():
            target.copy_(source, non_blocking=True)

    def _pack(self, tensor: Tensor) -> tuple[Tensor, int]:
        with internals.without_function_modes(), internals.without_dispatch_modes():
            return self.keep(tensor), internals.version(tensor)


def _unpack(packed: tuple[Tensor, int]) -> Tensor:
    """Autograd does not check the version of what a hook has packed."""
    with internals.without_function_modes():
        if internals.version(packed[0]) != packed[1]:
            raise Error("A tensor that the backward needs was changed in place after it was saved. Change a clone.")
    return packed[0]
