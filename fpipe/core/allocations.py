"""Follows the memory that operations allocate. The CPU's allocator has no counter to ask."""

import sys
import weakref
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor, UntypedStorage

from fpipe.core import dtensors, internals
from fpipe.core.trees import Tree, flatten


class Allocations(internals.DispatchMode):
    """Within the block, compiled code runs uncompiled, so that its operations are seen."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._stack = ExitStack()
        # For each storage, the dtype, offset, shape and strides of its first tensor.
        self._made: weakref.WeakKeyDictionary[UntypedStorage, tuple[Any, ...]] = weakref.WeakKeyDictionary()
        self._live = self._peak = 0

    def bytes(self) -> int:
        """The size of what was allocated and is still alive."""
        return sum(storage.nbytes() for storage in self._made)

    def reading(self) -> tuple[int, int]:
        """The bytes now, and the most since the last reading."""
        peak, self._peak = self._peak, self._live
        return self._live, peak

    def storages(self) -> list[UntypedStorage]:
        """Those that were allocated and are still alive."""
        return list(self._made)

    def tensors(self) -> tuple[Tensor, ...]:
        """A tensor on each storage that was allocated and is still alive."""
        return tuple(
            torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *place)
            for storage, (dtype, *place) in self._made.items()
        )

    def __enter__(self) -> Self:
        if "torch._dynamo" in sys.modules:
            self._stack.enter_context(torch.compiler.set_stance("force_eager"))
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        with self._stack:
            super().__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = {tensor.untyped_storage() for tensor in _dense((args, kwargs))}
        for tensor in _dense(result):
            if (storage := tensor.untyped_storage()) not in given and storage not in self._made:
                self._made[storage] = tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self._live += size
        self._peak = max(self._peak, self._live)


def _dense(tree: Tree) -> list[Tensor]:
    tensors = (dtensors.local(dtensors.settled(leaf)) for leaf in flatten(tree)[0] if isinstance(leaf, Tensor))
    return [
        tensor
        for tensor in tensors
        if tensor.layout is torch.strided and tensor.untyped_storage().device.type != "meta"
    ]
