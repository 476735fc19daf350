"""A list of calls in a form that can be compared with another run's, and that keeps no tensor alive."""

import pickle
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fpipe.core import internals
from fpipe.core.packets import PLAIN
from fpipe.jit.signatures import TensorLayout

_EXACT = frozenset({type(None), type(...), str, torch.dtype, torch.device, torch.layout, torch.memory_format})


class Made(NamedTuple):
    """A result that is a new tensor."""

    like: TensorLayout
    requires_grad: bool
    base: int | None = None  # the number of the tensor that it is a view of


class Known(NamedTuple):
    """A result that is an earlier tensor, as that of a change in place is."""

    number: int
    now: Made


class Several(NamedTuple):
    """A result that is a list or a tuple."""

    kind: type
    items: list[Any]


class Transcript:
    """Calls with their constants. A tensor is written as a number, which it gets when it first appears."""

    def __init__(self) -> None:
        self.calls: list[Any] = []
        self.results: list[Any] = []  # of each call; they follow from the calls, and are not compared
        self.tensors: list[weakref.ref[Tensor]] = []  # by number
        self.captured: list[weakref.ref[Tensor]] = []  # those that were neither given nor made
        self.made: list[weakref.ref[Tensor]] = []
        self.incomplete = False  # whether there was an argument or a result that cannot be written down
        self._numbers: dict[int, int] = {}  # by id

    def matches(self, other: "Transcript") -> bool:
        """Whether both runs made the same calls, on the very same captured tensors."""
        return self.calls == other.calls and all(
            ours() is theirs() is not None for ours, theirs in zip(self.captured, other.captured, strict=True)
        )

    def continued(self) -> "Transcript":
        """A transcript for what follows, which knows this one's tensors."""
        sequel = Transcript()
        sequel._numbers, sequel.tensors, sequel.made = dict(self._numbers), list(self.tensors), self.made
        return sequel

    def introduce(self, leaves: Iterable[Any]) -> None:
        """Number the tensors among these."""
        for leaf in leaves:
            if isinstance(leaf, Tensor):
                self.add(leaf)

    def note_call(self, what: Any, args: Iterable[Any], kwargs: Any = None) -> None:
        named = dict(zip(kwargs, self._arguments(kwargs.values()), strict=True)) if kwargs else {}
        self.calls.append((what, self._arguments(args), named))

    def note_result(self, result: Any) -> None:
        """Describe the last call's result, for a dry run."""
        self.results.append(self._result(result))

    def note_made(self, result: Any) -> None:
        """Only number the new tensors in a result, which is quicker."""
        for value in result if isinstance(result, (list, tuple)) else (result,):
            if isinstance(value, Tensor) and self.number(value) is None:
                self.made.append(self.add(value))

    def add(self, tensor: Tensor) -> weakref.ref[Tensor]:
        self._numbers[id(tensor)] = len(self.tensors)
        self.tensors.append(reference := weakref.ref(tensor))
        return reference

    def number(self, value: Any) -> int | None:
        number = self._numbers.get(id(value))
        return number if number is not None and self.tensors[number]() is value else None

    def _result(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return Several(type(value), [self._result(item) for item in value])
        if not isinstance(value, Tensor):
            plain = isinstance(value, int | float | torch.dtype | torch.device | None)  # a string may show values
            self.incomplete |= not plain
            return value if plain else None
        found = self._described(value)
        if (number := self.number(value)) is not None:
            return Known(number, found)
        self.made.append(self.add(value))
        return found and found._replace(base=self.number(internals.base(value)))

    def _described(self, tensor: Tensor) -> Any:
        dense = tensor.layout is torch.strided and not tensor.is_nested
        self.incomplete |= not dense
        return Made(TensorLayout.of(tensor), tensor.requires_grad) if dense else None

    def _arguments(self, values: Iterable[Any]) -> list[Any]:
        """A tensor is written as its number, and most constants as a function and what it makes them from."""
        written: list[Any] = []
        for value in values:
            kind = type(value)
            if kind in _EXACT:
                written.append(value)
            elif kind is int or kind is bool:  # 1, 1.0 and True are equal
                written.append((kind, value))
            elif kind is float:  # NaN is not NaN, and 0.0 is -0.0
                written.append((float, repr(value)))
            else:
                written.append(self._compound(value) if (number := self.number(value)) is None else number)
        return written

    def _compound(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, list | tuple):
            return list if isinstance(value, list) else tuple, self._arguments(value)
        if isinstance(value, Tensor):
            self.captured.append(self.add(value))
            return _same, [self.number(value)], self._described(value)
        if isinstance(value, slice):
            return _slice, self._arguments((value.start, value.stop, value.step))
        if isinstance(value, np.ndarray | np.generic):
            return pickle.loads, pickle.dumps(value)
        if isinstance(value, PLAIN):
            return _same, (value,), repr(value)
        self.incomplete = True
        return (type(value),)


def read(written: Any, tensors: Mapping[Any, Tensor]) -> Any:
    """The arguments of a call in a complete transcript, with these `tensors` for their numbers."""
    if type(written) is list:
        return [read(item, tensors) for item in written]
    if type(written) is dict:
        return {name: read(item, tensors) for name, item in written.items()}
    if type(written) is tuple:
        make, source = written[:2]
        return make(read(source, tensors) if type(source) is list else source)
    return tensors[written] if type(written) is int else written


def _same(values: Sequence[Any]) -> Any:
    return values[0]


def _slice(values: Sequence[Any]) -> slice:
    return slice(*values)
