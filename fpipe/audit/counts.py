"""Stands for a counter, a log or an iterator, and notes whether code reads it.

Another value there could set off a save or an exit.
"""

from collections.abc import Callable, Iterator
from functools import partial, partialmethod
from numbers import Real
from typing import Any

from fpipe.audit.captures import Captures
from fpipe.core import places

_COUNTING = "add radd sub rsub mul rmul"
_READING = (
    "eq ne lt le gt ge bool hash int index float round trunc floor ceil neg abs truediv rtruediv floordiv rfloordiv "
    "mod rmod divmod pow rpow rshift and len iter reversed getitem contains"
)
_ADDING = "append", "appendleft", "extend", "add"


class Spied:
    """To count on, to add an entry or to print it is no read. It is no number, since Python would read that unasked."""

    def __init__(self, value: Any, reads: list[str]) -> None:
        self._value, self._reads = value, reads

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance`
        return type(self._value)

    def _count(self, name: str, other: Any) -> Any:
        """What follows from a count and another number is watched in the same way."""
        other = other._value if type(other) is Spied else other
        if not (is_number(self._value) and is_number(other)):
            return self._read(name, other)
        result = getattr(self._value, name)(other)
        return Spied(getattr(float(self._value), name)(other) if result is NotImplemented else result, self._reads)

    def _read(self, name: str, *args: Any) -> Any:
        self._reads.append(name)
        return getattr(self._value, name)(*args)

    def __getattr__(self, name: str) -> Any:
        self._reads += [] if name in _ADDING else [name]
        return getattr(self._value, name)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._value[key] = value

    def __repr__(self) -> str:
        return repr(self._value)

    def __format__(self, form: str) -> str:
        return format(self._value, form)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self._value), (self._value,)


for _name in map("__{}__".format, f"{_COUNTING} {_READING}".split()):
    setattr(Spied, _name, partialmethod(Spied._count if _name.strip("_") in _COUNTING.split() else Spied._read, _name))


def is_number(value: Any) -> bool:
    return isinstance(value, Real)


def spying_on(node: Any, captured: Captures, reads: list[str]) -> Iterator[Callable[[], None]]:
    """Edits that put a stand-in for a log or an iterator wherever it is held. An iterator's fails when it is used."""
    spied = Spied(None if isinstance(node, Iterator) else node, reads)
    for holder in captured.holders.values():
        for key, value in holder.entries().items():
            if value is node and not isinstance(holder.node, tuple):
                yield partial(places.write, holder.node, key, spied)
