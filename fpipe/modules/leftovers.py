"""What a call of a module leaves behind, and whether later calls depend on it.

A stage is a pure function, so it may leave only what no later call needs: a cache, a log, a value for this call's later
submodules. The example runs again on what it left, also with those values altered, to tell these from hidden state.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from fpipe.errors import Error
from fpipe.modules.copies import INTERNAL, Attribute
from fpipe.modules.tape import ANOTHER_EXAMPLE
from fpipe.modules.values import Unset
from fpipe.modules.variables import CONTENTS, Draws, Snapshot, Variable

Place = Attribute | Variable
P = TypeVar("P", bound=Place)
Left = Mapping[Place, Any]
_WAY_OUT = "Make it a persistent buffer, which becomes state, or pass it in the batch."
_FAR = 10**6  # calls ahead, for a counter


class Rerun(NamedTuple):
    """A run of the example that began with what the first had left."""

    same: bool  # whether it computed what the first did
    unstable: Mapping[Place, bool]  # where it left something else, and whether that belongs to the module


@dataclass(frozen=True)
class Leftovers:
    """What the stages may leave behind."""

    known: frozenset[Any] = frozenset()  # the identity of each place that the example changed
    settled: Mapping[Any, Any] = field(default_factory=dict)  # those that later calls read, with their only value
    unset: Sequence[Variable] = ()  # those that the example sets before it reads them

    @contextmanager
    def during_call(self) -> Iterator[None]:
        """A call that reads one of `unset` before it sets it fails. One that it does not set keeps its value."""
        earlier = {variable: variable.get() for variable in self.unset}
        for variable in earlier:
            variable.set(Unset(variable.name))
        try:
            yield
        finally:
            for variable, value in earlier.items():
                if isinstance(variable.get(), Unset):
                    variable.set(value)

    def check_since(self, snapshot: Snapshot) -> None:
        """After a fault the variables are set back, so that other calls do not go on from them."""
        earlier = snapshot.changes()
        try:
            self.check({variable: variable.get() for variable in earlier})
        except Error:
            for variable, value in earlier.items():
                variable.set(value)
            raise

    def check(self, left: Mapping[Any, Any]) -> None:
        for place, value in left.items():
            if place.key in INTERNAL:  # the mode and the hooks, which the example's second run has covered
                continue
            if identity(place) not in self.known:
                raise Error(
                    f"The forward changed {place.name!r}, which the example left as it was. Other stages and later "
                    f"calls would miss that. {ANOTHER_EXAMPLE} If it is a log, return it as a metric."
                )
            if place in self.settled and _numbers(value) != self.settled[place]:
                raise Error(
                    f"{place.name!r} depends on the batch and is read by the next call, but a stage is a pure "
                    f"function. {_WAY_OUT}"
                )


def identity(place: Place) -> Any:
    """The keys of a table, such as a cache by shape, count as one place."""
    if isinstance(place, Attribute):
        return place
    return id(place.holder.target), place.key if place.is_named else CONTENTS


def examine(left: Left, rerun: Callable[[Left], Rerun]) -> tuple[Leftovers, list[Place]]:
    """Raise if the example's result depends on earlier calls. Also returns the places that each call leaves alike."""
    second = rerun(left)
    for place in (place for place, owned in second.unstable.items() if owned):
        raise Error(f"The attribute {place.name!r} changes with every call, but a stage is a pure function. {_WAY_OUT}")
    stable = [place for place in left if place not in second.unstable]
    if not second.same:
        if rerun({}).same:
            culprits = chosen(left, lambda places: not rerun({place: left[place] for place in places}).same)
            raise _hidden_state(culprits or list(left))
        return Leftovers(frozenset(map(identity, left))), stable  # a clock or a generator, which is named later

    for place in (each for each in second.unstable if isinstance(each, Variable) and isinstance(each.holder, Draws)):
        raise Error(
            f"The forward draws from {place.name!r}, a generator that outlives the call and that no `key` sets. Draw "
            "from the default generators of torch, `random` or `np.random`."
        )

    def matters(places: Iterable[Place]) -> bool:
        """Whether other values in these places give another result."""
        trials = [{place: _altered(left[place], change) for place in places} for change in (_larger, _smaller)]
        trials.append({place: _altered(left[place], _later) for place in places if place in second.unstable})
        return any(not rerun({**left, **trial}).same for trial in trials if trial)

    plain = [place for place, value in left.items() if _numbers(value) and place.key not in INTERNAL]
    read = chosen(plain, matters) if plain and matters(plain) else []
    if counters := [place for place in read if place in second.unstable]:
        raise _hidden_state(counters)
    settled = {place: _numbers(left[place]) for place in read}
    return Leftovers(frozenset(map(identity, [*left, *second.unstable])), settled), stable


def chosen(places: Iterable[P], test: Callable[[list[P]], bool]) -> list[P]:
    """The places that pass. Those of one name in several layers are tested together, so depth adds no runs."""
    groups = defaultdict(list)
    for place in places:
        groups[place.name.rpartition(".")[2]].append(place)
    return [place for group in groups.values() if test(group) for place in group]


def _hidden_state(places: Sequence[Place]) -> Error:
    return Error(
        f"The result depends on what an earlier call left in {places[0].name!r}, but a stage is a pure function. "
        f"{_WAY_OUT} If it is set only once, call the module before from_module."
    )


def _altered(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value`, with each flag flipped, each string extended, and `change` applied to each number."""
    if isinstance(value, bool | np.bool_):
        return not value
    if isinstance(value, int | float | np.integer | np.floating):
        return change(value)
    if isinstance(value, np.ndarray) and value.size:
        return np.array(_altered(value.tolist(), change)).astype(value.dtype)
    if type(value) in (tuple, list, torch.Size):
        return type(value)([_altered(item, change) for item in value])
    if isinstance(value, dict):
        altered = value.copy()
        altered.update({key: _altered(item, change) for key, item in value.items()})
        return altered
    return f"{value}?" if type(value) is str else value


def _numbers(value: Any) -> list[str]:
    """What `_altered` would change, as text, in which NaN equals itself."""
    if isinstance(value, np.ndarray):
        return _numbers(value.tolist())
    if type(value) in (tuple, list, torch.Size) or isinstance(value, dict):
        return [number for item in (value.values() if isinstance(value, dict) else value) for number in _numbers(item)]
    return [repr(value)] if isinstance(value, int | float | str | np.bool_ | np.integer | np.floating) else []


def _larger(number: Any) -> Any:
    return abs(number) * 2 + 1


def _smaller(number: Any) -> Any:
    return -abs(number) - 1 if isinstance(number, float | np.floating) or number < 0 else -1


def _later(number: Any) -> Any:
    return number + _FAR
