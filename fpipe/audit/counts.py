"""Stands for an integer, and notes whether code looks at it. Another value there could set off a save or an exit."""

from functools import partialmethod
from typing import Any, Self

import numpy as np

_COUNTING = "add radd sub rsub mul rmul"
_LOOKING = "eq ne lt le gt ge bool index float truediv rtruediv floordiv rfloordiv mod rmod divmod pow rpow rshift and"


class SpiedCount(float):
    """To count on, to print it or to use it as a key is no look. To compare it or to compute from it is.

    It is no `int`, since Python would read that unasked, as in `0.1 * count` and `table[count]`.
    """

    looks: list[str]

    @classmethod
    def of(cls, value: int, looks: list[str]) -> Self:
        spied = cls(value)
        spied.looks = looks
        return spied

    def _use(self, name: str, *others: Any) -> Any:
        result = getattr(int(self), f"__{name}__")(*(int(x) if type(x) is SpiedCount else x for x in others))
        if type(result) is int and name in _COUNTING.split():
            return SpiedCount.of(result, self.looks)
        self.looks.append(name)
        return getattr(float, f"__{name}__")(self, *others) if result is NotImplemented else result

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return np.array(self.__index__(), *args, **kwargs)  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return repr(int(self))

    def __format__(self, form: str) -> str:
        return format(int(self), form)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


for _name in f"{_COUNTING} {_LOOKING}".split():
    setattr(SpiedCount, f"__{_name}__", partialmethod(SpiedCount._use, _name))
