"""Notes which way the user's Python goes within a backward.

A probe speaks only for the code that it ran. A term whose weight was 0, or a branch that was not taken, may make the
backward nonlinear in a later step. Each leaves a new mark on the trail then. So does a forward that runs
again within the backward, as that of a reentrant checkpoint does, whose nodes no probe can see.
"""

import inspect
import math
from collections.abc import Hashable, Iterable
from types import FrameType
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from fpipe.audit.spies import operands_of
from fpipe.core import internals
from fpipe.core.fingerprints import any_true, plain

_LIBRARIES = "torch.", "fpipe.", "contextlib"
_KEEP_THE_VALUES = frozenset({"__get__", "detach", "clone", "float", "to", "cpu", "flatten"})
_SUMS = "add", "sub", "lerp"


class Trail:
    """A mark is a call in the user's code that may make a gradient, or a term that is not zero in a sum there."""

    def __init__(self) -> None:
        self.known: set[Hashable] = set()
        self._calls: set[Hashable] = set()
        self._terms: dict[Hashable, Tensor] = {}  # whether each was ever not zero, on its device

    def news(self) -> set[Hashable]:
        """The marks since the last time that are not known. This waits for the device if a new term has been met."""
        found = self._calls | {mark for mark, flag in self._terms.items() if any_true([flag])}
        self._calls, self._terms = set(), {}
        return found - self.known

    def note_switches(self, values: Iterable[tuple[Hashable, Any]]) -> None:
        """Mark which of these named scalars are zero or infinite. They may switch on code that leaves no trail."""
        for name, value in (named for named in values if is_switch(named[1])):
            if isinstance(value, Tensor):
                self._note_term(name, value)
                self._note_term((name, "is finite"), value.isfinite())
            else:
                self._calls.add((name, bool(value), value in (math.inf, -math.inf)))

    def before(self, func: Any, args: Any, kwargs: Any) -> None:
        pass

    def after(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        if not internals.in_backward() or (site := _site()) is None:
            return
        name, values = getattr(func, "__name__", ""), [*args, *kwargs.values()]
        if _only_looks(name, values, result):
            return
        if (mark := (site, name, *[0 < abs(x) < math.inf for x in values if type(x) is float])) not in self.known:
            self._calls.add(mark)
        if any(word in name for word in _SUMS):
            for index, term in enumerate(operands_of([*args, *(kwargs[key] for key in kwargs if key != "out")])):
                if isinstance(term, Tensor) and term.is_floating_point():
                    self._note_term((site, name, "term", index), term)

    def _note_term(self, mark: Hashable, term: Tensor) -> None:
        if mark not in self.known:
            with internals.outside_transforms():
                if (dense := plain(term)) is not None:
                    flag = dense.any()
                    self._terms[mark] = flag | self._terms.get(mark, flag).to(flag.device)


def is_switch(value: Any) -> bool:
    """Whether this is a scalar."""
    if isinstance(value, Tensor):
        return not is_lazy(value) and value.numel() == 1
    return value is None or type(value) in (bool, int, float)


def _only_looks(name: str, values: list[Any], result: Any) -> bool:
    """Whether a call is of the kind that logging makes, such as `g.detach().norm().item()`."""
    if not isinstance(result, Tensor):
        return name != "__setitem__" and not name.endswith("_") and not isinstance(result, list | tuple)
    reduces = not result.ndim and any(isinstance(value, Tensor) and value.ndim for value in values)
    return name in _KEEP_THE_VALUES or (reduces and not name.startswith("new_"))


def _site() -> Hashable:
    """The place in the user's code that is running, or None if the engine has called none."""
    frame: FrameType | None = inspect.currentframe()
    while frame is not None and not internals.is_the_engine(frame):
        if frame.f_code.co_name == "__torch_dispatch__":  # an operator that shows only under a dispatch mode
            return None
        if not frame.f_globals.get("__name__", "torch.").startswith(_LIBRARIES):  # torch's generated code has none
            return frame.f_code, frame.f_lasti
        frame = frame.f_back
    return None
