"""Stands for a counter or a log, and notes whether code looks at it. Another value could set off a save or an exit.

A stand-in is a real number or container, since the stage may hand it to a file or to another thread.
"""

import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial, partialmethod
from numbers import Real
from typing import Any, Self

import numpy as np

from fpipe.audit.captures import Captures
from fpipe.core import places

CONTAINERS = list, deque, set, dict, defaultdict, OrderedDict, Counter
_COUNTING = "add radd sub rsub mul rmul"
_LOOKING = (
    "eq ne lt le gt ge bool hash index float round floor ceil truediv rtruediv floordiv rfloordiv mod rmod divmod "
    "pow rpow rshift and"
)
_READING = "__len__ __iter__ __reversed__ __getitem__ __contains__ get keys values items pop popleft"


class SpiedCount(float):
    """To count on or to print it is no look. To compare it, to compute from it or to use it as a key is.

    It is no `int`, since Python would read that unasked, as in `0.1 * count` and `table[count]`.
    """

    value: Any
    looks: list[str]

    @classmethod
    def of(cls, value: Any, looks: list[str]) -> Self:
        spied = cls(value)
        spied.value, spied.looks = value, looks
        return spied

    def _use(self, name: str, *others: Any) -> Any:
        plain = [x.value if type(x) is SpiedCount else x for x in others]
        if (result := getattr(self.value, f"__{name}__")(*plain)) is NotImplemented:
            result = getattr(float(self.value), f"__{name}__", lambda _: NotImplemented)(*plain)
        if is_number(result) and name in _COUNTING.split():
            return SpiedCount.of(result, self.looks)
        self.looks.append(name)
        return result

    def __int__(self) -> int:
        """The format "%d" asks for it too."""
        self.looks += {"int"}.intersection(sys._getframe(1).f_code.co_names)
        return int(self.value)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        self.looks.append("array")
        return np.array(self.value, *args, **kwargs)

    def __repr__(self) -> str:
        return str(self.value)

    def __format__(self, form: str) -> str:
        return format(self.value, form)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self.value), (self.value,)


for _name in f"{_COUNTING} {_LOOKING}".split():
    setattr(SpiedCount, f"__{_name}__", partialmethod(SpiedCount._use, _name))


def is_number(value: Any) -> bool:
    return isinstance(value, Real)


def spying_on(log: Any, captured: Captures, looks: list[str]) -> Iterator[Callable[[], None]]:
    """Edits that put a copy of a container wherever it is held. To add to that is no look."""
    kind, arguments = type(log), (log.default_factory, log) if type(log) is defaultdict else (log,)

    def look(self: Any, name: str, *args: Any) -> Any:
        if sys._getframe(1).f_globals.get("__package__") not in ("fpipe.audit", "fpipe.core"):
            looks.append(name)
        return getattr(kind, name)(self, *args)

    methods: dict[str, Any] = {name: partialmethod(look, name) for name in _READING.split() if hasattr(kind, name)}
    spied = type(kind.__name__, (kind,), methods)(*arguments)
    for holder in captured.holders.values():
        for key, value in holder.entries().items():
            if value is log and not isinstance(holder.node, tuple):
                yield partial(places.write, holder.node, key, spied)


def advances_an_iterator(captured: Captures) -> bool:
    """Nothing can stand in for an iterator, which another thread may use too."""
    return captured.has_iterator and not captured.names.isdisjoint({"next", "send"})
