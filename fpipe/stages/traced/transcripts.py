"""A list of calls in a form that can be compared with another run's, and that keeps no tensor alive."""

import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fpipe.stages.traced.graph import Layout

_EXACT = frozenset({type(None), type(...), str, torch.dtype, torch.device, torch.layout, torch.memory_format})


class Transcript:
    """Calls with their constants. A tensor is written as a number, which it gets when it first appears."""

    def __init__(self) -> None:
        self.entries: list[Any] = []
        self.captured: list[weakref.ref[Tensor]] = []  # tensors that were neither given nor made
        self.made: list[weakref.ref[Tensor]] = []
        self.incomplete = False  # whether a call had an argument whose contents cannot be written down
        self._numbers: dict[int, tuple[int, weakref.ref[Tensor]]] = {}
        self._count = 0

    def matches(self, other: "Transcript") -> bool:
        """Whether both runs made the same calls, on the very same captured tensors."""
        return self.entries == other.entries and all(
            ours() is theirs() is not None for ours, theirs in zip(self.captured, other.captured, strict=True)
        )

    def continued(self) -> "Transcript":
        """A transcript for what follows, which knows this one's tensors."""
        sequel = Transcript()
        sequel._numbers, sequel._count, sequel.made = dict(self._numbers), self._count, self.made
        return sequel

    def introduce(self, leaves: Iterable[Any]) -> None:
        """Number the tensors that the run is given."""
        for leaf in leaves:
            if isinstance(leaf, Tensor):
                self._number(leaf)

    def note(self, what: Any, args: Iterable[Any], kwargs: Any = None, result: Any = None) -> None:
        entry = [what, self._arguments(args)]
        if kwargs:
            entry += [*kwargs, self._arguments(kwargs.values())]
        for made in result if isinstance(result, list | tuple) else (result,):
            if isinstance(made, Tensor):
                entry += [made.dtype, made.requires_grad]
                if (known := self._numbers.get(id(made))) is None or known[1]() is not made:
                    self.made.append(self._number(made))
        self.entries.append(entry)

    def _number(self, tensor: Tensor) -> weakref.ref[Tensor]:
        self._count += 1
        self._numbers[id(tensor)] = self._count, (reference := weakref.ref(tensor))
        return reference

    def _arguments(self, values: Iterable[Any]) -> list[Any]:
        written: list[Any] = []
        for value in values:
            kind = type(value)
            if (known := self._numbers.get(id(value))) is not None and known[1]() is value:
                written.append(known[0])
            elif kind in _EXACT:
                written.append(value)
            elif kind is int or kind is bool or kind is float:  # 1, 1.0 and True are equal, and NaN is not NaN
                written.append((repr(value),))
            else:
                written.append((kind if kind in (list, tuple) else None, self._compound(value)))
        return written

    def _compound(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return self._arguments(value)
        if isinstance(value, Tensor):
            self.captured.append(self._number(value))
            dense = value.layout is torch.strided and not value.is_nested
            return "captured", value.requires_grad, dense and Layout.of(value)
        if isinstance(value, slice):
            return "slice", self._arguments((value.start, value.stop, value.step))
        if isinstance(value, np.ndarray | np.generic):
            return value.dtype.str, value.shape, value.tobytes()
        if isinstance(value, int | float | complex | str | range):
            return repr(value)
        self.incomplete = True
        return type(value)
