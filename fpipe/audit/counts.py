"""An integer that notes whether code looks at it. Another value in its place could set off a save or an exit."""

from typing import Any, Self


def _looking(method: Any) -> Any:
    def look(self: "SpiedCount", *others: Any) -> Any:
        self.looks.append(method.__name__)
        return method(self, *others)

    return look


def _counting(method: Any) -> Any:
    def count(self: "SpiedCount", other: Any) -> Any:
        result = method(self, other)
        return SpiedCount.of(result, self.looks) if type(result) is int else result

    return count


class SpiedCount(int):
    """To count on, to print it or to use it as an index is no look. To compare or divide it is."""

    looks: list[str]

    @classmethod
    def of(cls, value: int, looks: list[str]) -> Self:
        spied = cls(value)
        spied.looks = looks
        return spied

    __add__, __radd__, __sub__, __rsub__, __mul__, __rmul__ = map(
        _counting, [int.__add__, int.__radd__, int.__sub__, int.__rsub__, int.__mul__, int.__rmul__]
    )
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__, __bool__ = map(
        _looking, [int.__eq__, int.__ne__, int.__lt__, int.__le__, int.__gt__, int.__ge__, int.__bool__]
    )
    __truediv__, __floordiv__, __mod__, __divmod__ = map(
        _looking, [int.__truediv__, int.__floordiv__, int.__mod__, int.__divmod__]
    )
    __hash__ = int.__hash__
