"""Watches one call of some stages: what it writes, what it draws from, and what it differentiates."""

import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from fpipe.audit import derivatives
from fpipe.audit.guards import changed_in_place, named_batch, named_parameters
from fpipe.audit.spies import operands_of
from fpipe.core import dtensors, internals, keys
from fpipe.core.cutting import check_broadcast
from fpipe.core.fingerprints import any_differs, fingerprint, plain
from fpipe.core.pending import Pending, has_arrived
from fpipe.core.trees import Tree, flatten
from fpipe.vjp.segments import Bound, MicrobatchContext

_SMALL = 1 << 16  # elements that are worth a copy, from which a write can be undone
_HUGE = 1 << 26  # elements that are not worth reading


class _HeldValues:
    """What a tensor held at some time."""

    def __init__(self, tensor: Tensor, *, copies: bool) -> None:
        self.original, self._tensor, self._address = tensor, tensor.detach(), tensor.data_ptr()
        self.copy = tensor.detach().clone() if copies and tensor.numel() <= _SMALL and tensor.is_contiguous() else None
        self._fingerprint = self._read()

    def _read(self) -> Tensor:
        return fingerprint(self._tensor if self._tensor.numel() <= _HUGE else None)

    def changed(self) -> bool:
        if self.original.data_ptr() != self._address:
            return True
        # Some libraries free a tensor's memory once they have used it.
        return bool(self._tensor.untyped_storage().nbytes()) and any_differs([self._read()], [self._fingerprint], 0)

    def restore(self) -> None:
        if self.copy is not None:
            self._tensor.data.copy_(self.copy)


@dataclass
class ForeignStorage:
    """A storage that the call did not make, as far as could be seen."""

    name: str | None  # None unless it is the batch's or a parameter's
    shape: tuple[int, ...]
    values: list[_HeldValues] = field(default_factory=list)
    # By id, each tensor on it with its first version. `.data` counts its own versions.
    views: dict[int, tuple[Tensor, int]] = field(default_factory=dict)

    def add(self, tensor: Tensor) -> None:
        self.views.setdefault(id(tensor), (tensor, internals.version(tensor)))

    def changed(self) -> bool:
        """Values are compared too, since some kernels, such as BatchNorm's, raise no version."""
        return any(internals.version(view) != version for view, version in self.views.values()) or any(
            values.changed() for values in self.values
        )

    def restore(self) -> None:
        for values in self.values:
            values.restore()

    def earlier(self, tensor: Tensor) -> Tensor | None:
        """The values that this tensor had before the call, if they were worth a copy."""
        return next((values.copy for values in self.values if values.original is tensor), None)


class Observer:
    """Not every new tensor is seen to be made, so only a second call can prove that one is captured."""

    def __init__(
        self,
        bounds: Sequence[Bound],
        context: MicrobatchContext,
        inputs: Sequence[Tensor] = (),
        *,
        copies_given: bool = True,
    ) -> None:
        """The call may change its `inputs`, as if it had made them.

        `copies_given` says whether a write to a small parameter or leaf of the batch can be undone.
        """
        self.generators: dict[int, torch.Generator] = {}  # those that were passed to an operation, by id
        self.strangers: dict[int, Tensor] = {}  # tensors that were neither given nor seen to be made, by id
        self.dtypes: set[torch.dtype] = set()
        self.communicates = False
        self.in_forward = True
        self.hooks_saved_tensors = False  # as a checkpoint does
        self._context, self._copies_given = context, copies_given
        self._python_drew = self._read_a_number = False
        self._seeded: Any = None  # the states of Python's generators when the stage began
        self._made: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._memory: dict[UntypedStorage, ForeignStorage] = {}
        self._inputs: set[Hashable] = set()
        batch = named_batch(context.batch)
        self._names = {id(leaf): name for name, leaf in batch.items()}
        self._pending: dict[int, str] = {}
        self._shared: set[int] = set()
        with internals.outside_transforms():
            for name, leaf in (named_parameters(bounds) | batch).items():
                self._given(leaf, name)
            for tensor in inputs:
                self._result(tensor)

    def enter(self, bound: Bound, activation: Tree) -> None:
        """Note that a stage begins. It may change its activation."""
        tensors = [leaf for leaf in flatten(activation)[0] if isinstance(leaf, Tensor)]
        with internals.outside_transforms():
            self._python_drew = self.python_drew()
            self._context.seed(bound.number)
            self._seeded = keys.python_state()
            self._inputs = derivatives.edges_of(tensors)
            self._shared = {*self._names, *map(id, bound.tied)}
            for tensor in tensors:
                self._result(tensor)

    def python_drew(self) -> bool:
        """Whether a stage has drawn from `random` or `np.random`."""
        return self._python_drew or self._seeded not in (None, keys.python_state())

    def has_made(self, tensor: Tensor) -> bool:
        """Whether the call was seen to make this tensor, or was given it."""
        storage = storage_of(tensor)
        return (
            storage is not None
            and id(tensor) not in self.strangers
            and (storage in self._made or storage in self._memory)
        )

    def was_given(self, leaf: Any) -> bool:
        """Whether this is a tensor of the batch or of the parameters."""
        memory = self._memory.get(storage_of(leaf)) if isinstance(leaf, Tensor) else None  # type: ignore[arg-type]
        return bool(memory and memory.name) or type(leaf) is Pending

    def has_computed(self, leaf: Any) -> bool:
        """Whether this value may come from the call's arguments."""
        if not isinstance(leaf, Tensor):
            return isinstance(leaf, np.ndarray) or (type(leaf) is float and self._read_a_number)
        return self.was_given(leaf) or self.has_made(leaf) or leaf.grad_fn is not None

    def written(self) -> Mapping[UntypedStorage, ForeignStorage]:
        """What the call changed and may have captured. A change to a parameter or the batch is an error."""
        with internals.outside_transforms():
            changed = {storage: memory for storage, memory in self._memory.items() if memory.changed()}
            given = [memory for memory in changed.values() if memory.name]
            for memory in given:
                memory.restore()
        if given:
            raise changed_in_place(str(given[0].name))
        return changed

    def undo_writes(self) -> None:
        for memory in self.written().values():
            memory.restore()

    def before(self, func: Any, args: Any, kwargs: Any) -> None:
        operands = list(operands_of([*args, *kwargs.values()]))
        self.communicates |= internals.is_distributed(func)
        self.hooks_saved_tensors |= internals.saved_tensors_are_hooked()
        if self.in_forward and func in derivatives.DIFFERENTIATE:
            derivatives.check(func, args, kwargs, self._inputs, self._shared)
        check_broadcast(func, [x for x in operands if isinstance(x, Tensor)], self._name_of)
        for operand in operands:
            self._operand(operand)

    def after(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        self._read_a_number |= type(result) is float
        for operand in filter(has_arrived, operands_of([*args, *kwargs.values()])):
            if name := self._pending.pop(id(operand), None):
                self._given(operand.moved, name)
        for tensor in operands_of([result]):
            if isinstance(tensor, Tensor):
                self._result(tensor)

    def _name_of(self, leaf: Tensor) -> str:
        return self._names.get(id(leaf), "the batch")

    def _given(self, tensor: Any, name: str) -> None:
        if type(tensor) is Pending:
            self._pending[id(tensor)] = name
        elif isinstance(tensor, Tensor) and (storage := storage_of(tensor)) is not None:
            self._watch(tensor, storage, name)

    def _operand(self, operand: Any) -> None:
        if isinstance(operand, torch.Generator):
            self.generators[id(operand)] = operand
            return
        self.communicates |= dtensors.is_dtensor(operand)
        if (storage := storage_of(operand)) is None or storage in self._made:
            return
        memory = self._memory.get(storage)
        if memory is None or id(operand) not in memory.views:
            self.strangers[id(operand)] = operand
            (memory or self._watch(operand, storage, None)).add(operand)

    def _result(self, tensor: Tensor) -> None:
        self.dtypes.add(tensor.dtype)
        if (storage := storage_of(tensor)) in self._memory:
            self._memory[storage].add(tensor)
        elif storage is not None:
            self._made.add(storage)

    def _watch(self, tensor: Tensor, storage: UntypedStorage, name: str | None) -> ForeignStorage:
        memory = self._memory.setdefault(storage, ForeignStorage(name, tuple(tensor.shape)))
        if id(tensor) not in memory.views and (dense := plain(tensor)) is not None:
            with internals.outside_transforms():
                memory.values.append(_HeldValues(dense, copies=self._copies_given or name is None))
        memory.add(tensor)
        return memory


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    if type(tensor) is Pending or (dense := plain(tensor)) is None or not dense.numel():
        return None
    try:
        storage = dense.untyped_storage()
        return storage if storage.data_ptr() else None
    except (NotImplementedError, RuntimeError):  # the wrappers of `torch.func` have none
        return None
