"""What a call of a module leaves behind, and whether later calls depend on it.

A stage is a pure function, so it may leave only what no later call needs: a cache, a log, a value for this call's later
submodules. The example runs again on what it left, also with those values altered, to tell these from hidden state.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from operator import add
from typing import Any

import numpy as np

from fpipe.core.keys import PYTHON_GENERATORS
from fpipe.core.places import CONTENTS, MISSING
from fpipe.errors import Error
from fpipe.modules.calls import label
from fpipe.modules.example import Example, Whole
from fpipe.modules.flow import Provenance
from fpipe.modules.reach import Reach, is_installed
from fpipe.modules.values import ANOTHER_EXAMPLE, FAR, Unusable, altered, larger, numbers, smaller, tensors_in
from fpipe.modules.variables import Baseline, Namespace, Values, Variable, assign, is_empty

_WAY_OUT = "but a stage is a pure function. Make it a persistent buffer, which becomes state, or pass it in the batch."
_UNSET = f"before this call has set it, so it would have the value from an earlier call, {_WAY_OUT} Or always set it."
_MANY = 1024  # entries of a list that each call adds to
_OUT_OF_RANGE = IndexError, ArithmeticError, ValueError  # what a log's code raises for a number that it never has


@dataclass(frozen=True)
class Allowance:
    """What the stages may leave behind."""

    known: frozenset[Any] = frozenset()  # the places that the example changed, and the families of its caches and logs
    settled: Mapping[Variable, list[str]] = field(default_factory=dict)  # later calls read these, with one value
    unset: Sequence[Variable] = ()  # the example sets these before it reads them
    watched: Sequence[Namespace] = ()
    scratch: Sequence[Variable] = ()  # arrays and sets that the example overwrites
    passing: Sequence[Variable] = ()  # a whole call fills these and empties them again
    logs: Sequence[Variable] = ()  # each call adds to these, and no result depends on them
    from_data: frozenset[Variable] = frozenset()  # these hold Python numbers that follow from the data
    is_read: Callable[[Variable], bool] = lambda _: True  # the others are logs, also if the example left them alone

    @contextmanager
    def checked(self) -> Iterator[None]:
        """Around a call. It fails if it reads one of `unset` before it sets it, or changes what it should not."""
        baseline = Baseline(self.watched)
        assign(_unset({variable: variable.get() for variable in self.unset}, threading.get_ident()))
        try:
            yield
        finally:
            assign({variable: _usable(value) for variable in self.unset if _is_unset(value := variable.get())})
        changes = baseline.changes()
        try:
            self.check(changes)
        except Error:
            assign(baseline.earlier(changes))  # so that other calls do not go on from them
            raise

    def check(self, left: Values) -> None:
        for variable, value in left.items():
            if variable.place not in self.known and variable.family not in self.known and self.is_read(variable):
                raise Error(
                    f"The forward changed {variable.name!r}, which the example left as it was. Other stages and later "
                    f"calls would miss that. {ANOTHER_EXAMPLE} If it is a log, return it as a metric."
                )
            if variable in self.settled and numbers(value) != self.settled[variable]:
                raise Error(f"{variable.name!r} depends on the batch and is read by the next call, {_WAY_OUT}")

    def watching(self, example: Example, places: Iterable[Any]) -> "Allowance":
        """With what is near checked, and these places allowed too. Logs are left out: they grow too long."""
        known, contents = self.known.union(places), (Variable(namespace, CONTENTS) for namespace in example.near)
        watched = [x for x in contents if x.place not in known and example.is_read(x)] + list(self.settled)
        namespaces = list(dict.fromkeys(variable.namespace for variable in watched))
        return replace(self, known=known, watched=namespaces, is_read=example.is_read)


def examine(example: Example, first: Whole) -> tuple[Whole, Allowance]:
    """Refuse hidden state. Returns the run to lay the stages out by, and what they may leave."""
    if not first.left:
        return _with_side_values(example, first, [], Allowance())
    from_data = _made_from_data(example, first)
    unstable, is_repeated = _second_call(example, first)
    stable = [variable for variable in first.left if variable not in unstable]

    def repeats(left: Values) -> bool:
        """Whether a run that begins with these values computes what the first did."""
        with suppress(Exception):
            return example.run(left, first).repeats(first)
        return False

    def matters(variables: Sequence[Variable]) -> bool:
        """Whether other values in these variables give another result."""
        trials = [{x: altered(first.left[x], change) for x in variables} for change in (larger, smaller)]
        trials.append({x: altered(first.left[x], lambda number: number + FAR) for x in variables if x in unstable})
        return any(not repeats({**first.left, **trial}) for trial in trials if trial)

    def wait_to_fill(variables: Sequence[Variable]) -> bool:
        """Whether the result is another once these lists are long. To report a log's mean by then is no fault."""
        with suppress(Exception):
            return example.run(_lengthened(first.left, variables), first).outcome != first.outcome
        return False

    def is_overwritten(variable: Variable) -> bool:
        """Whether this is an array, or a set that the example empties before it adds to it."""
        if isinstance(variable.namespace.target, set):
            with suppress(Exception):
                return MISSING not in example.run({variable: (MISSING,)}, first).left[variable]
        return isinstance(variable.namespace.target, np.ndarray)

    read: list[Variable] = []
    if is_repeated:
        for generator in (variable for variable in unstable if type(variable.namespace.target) in PYTHON_GENERATORS):
            raise Error(
                f"The forward draws from {generator.name!r}, a generator that outlives the call and that no `key` "
                "sets. Draw from the default generators of torch, `random` or `np.random`."
            )
        plain = [variable for variable, value in first.left.items() if numbers(value)]
        # With its flag or its key altered too, a value would be made anew.
        parts = [x for x in plain if not isinstance(first.left[x], bool)], [x for x in plain if x in from_data]
        for some in filter(None, dict.fromkeys(map(tuple, (plain, *parts)))):
            read += _chosen(_chosen(some, matters, by_table=True), matters) if matters(some) else []
        lists = [x for x in unstable if isinstance(x.namespace.target, list | deque) and first.left.get(x)]
        long = _lengthened(first.left, [x for x in lists if len(first.left[x]) > len(x.get())])
        read = _chosen(read, partial(_matters_in_range, example, first, long))
        _refuse([variable for variable in read if variable in unstable])
        if lists and wait_to_fill(lists):
            _refuse(_chosen(lists, wait_to_fill) or lists)
    elif repeats({}):  # Else it is a clock or a generator, which the run in stages names.
        _refuse(_chosen(first.left, lambda some: not repeats({x: first.left[x] for x in some})) or list(first.left))

    tried = [x for x in stable if example.is_near(x) and _can_be_unset(x)]
    unset = at_first = _replaced(example, first, tried, {})
    if len(kept := {x: value for x, value in first.left.items() if not example.is_copied(x)}) > 1:
        unset = _replaced(example, first, at_first, kept)
    # A tensor that only the first call sets is a cache. Its key is no value for later stages, which must not fill it.
    has_cache = any(True for x in at_first if x not in unset for _ in tensors_in(first.left[x]))
    keys = {x for x in tried if has_cache and x not in unset and numbers(first.left[x])}
    assign(_unset({variable: first.left[variable] for variable in unset if example.is_copied(variable)}))
    families = {x.family for x in {*first.left, *unstable}.difference(at_first) if x.get() is MISSING}
    allowance = Allowance(
        frozenset(families.union(variable.place for variable in [*first.left, *unstable])),
        {variable: numbers(first.left[variable]) for variable in read},
        [variable for variable in unset if not example.is_copied(variable)],
        logs=unstable,
        from_data=frozenset(from_data),
        scratch=[x for x in stable if x not in read and is_overwritten(x)],
    )
    return _with_side_values(example, first, [x for x in stable if x not in keys], allowance)


def _replaced(example: Example, first: Whole, variables: list[Variable], left: Values) -> list[Variable]:
    """Those that the example sets without reading them first, if it begins with `left`."""

    def are_replaced(some: Sequence[Variable]) -> bool:
        with suppress(Exception):
            again = example.run({**left, **_unset({variable: first.left[variable] for variable in some})}, first)
            return again.outcome == first.outcome and not any(map(_is_unset, again.left.values()))
        return False

    return variables if not variables or are_replaced(variables) else _chosen(variables, are_replaced)


def _matters_in_range(example: Example, first: Whole, left: Values, variables: Sequence[Variable]) -> bool:
    """Whether other numbers in these variables give another result, of those numbers that the code can take.

    A log fails on a count of zero or a position past its end. So a search finds the furthest number that works.
    """

    def differs(change: Callable[[Any], Any]) -> bool | None:
        try:
            return not example.run({**left, **{x: altered(left[x], change) for x in variables}}, first).repeats(first)
        except Exception as error:
            return None if isinstance(error, _OUT_OF_RANGE) and not isinstance(error, Error) else True

    if differs(larger) or (below := differs(smaller)):
        return True
    works, fails, ahead = 0, FAR + 1, FAR
    while works < ahead:
        if found := differs(partial(add, ahead)):
            return True
        works, fails = (works, ahead) if found is None else (ahead, fails)
        ahead = min(2 * works + 1, (works + fails) // 2)
    return not works and below is None  # no other number could be tried


def _lengthened(left: Values, lists: Iterable[Variable]) -> Values:
    return {**left, **{x: left[x] * (_MANY // len(left[x]) + 1) for x in lists}}


def _with_side_values(
    example: Example, first: Whole, stable: Sequence[Variable], allowance: Allowance
) -> tuple[Whole, Allowance]:
    """Find the calls that must run in later stages too, since any batch may read what they leave outside the module.

    They leave a Python value, or fill what later code empties. What only hooks name is left to the run in stages.
    """

    def is_shared(variable: Variable) -> bool:
        """Whether hooks of several kinds name an array or a set, in which no stand-in would show a later read."""
        hooks = example.blueprint.hooks if variable in allowance.scratch else ()
        return len({label(hook) for hook in hooks if Reach([("", hook)]).names(variable)}) > 1

    outside = {x: first.left[x] for x in stable if not example.is_copied(x)}
    renewed = {id(x.get()): x for x, value in outside.items() if is_empty(value)}
    passing = [x for x in first.at_cuts if x.place not in allowance.known or id(x.namespace.target) in renewed]
    passing += renewed.values()
    side = [x for x, value in outside.items() if next(tensors_in(value), None) is None] + passing
    side = [x for x in side if example.may_read(x) or is_shared(x)]
    return example.run(cached=first, side=side) if side else first, replace(allowance, passing=passing)


def _made_from_data(example: Example, first: Whole) -> set[Variable]:
    """What is made from `.item()` or `.tolist()` looks constant, but changes with the data. The flow learns of it."""
    flow, found = first.flow, set[Variable]()
    constant = [x for x, value in first.left.items() if Provenance.CONSTANTS in map(flow.source, tensors_in(value))]
    plain = [x for x, value in first.left.items() if numbers(value)]
    with suppress(Exception):  # the model may not take other data
        again = example.with_other_values().run(cached=first) if constant or len(plain) > 1 else first
        found = {x for x in again.left.keys() & plain if numbers(again.left[x]) != numbers(first.left[x])}
        for variable in constant:
            value = first.left[variable]
            if variable in again.left and again.flow.describe(again.left[variable]) != flow.describe(value):
                flow.sources.update(dict.fromkeys(tensors_in(value), Provenance.THIS_CALL))
    return found


def _second_call(example: Example, first: Whole) -> tuple[list[Variable], bool]:
    """Where a second call leaves something else than the first, and whether it computes the same."""
    own = [(variable.name, value) for variable, value in first.left.items() if example.owns(variable)]
    made = Baseline(Reach(own, is_installed).namespaces.values())  # objects that the first call made, and left there
    inside = {Variable(namespace, key): x for namespace, values in made.values.items() for key, x in values.items()}
    before = {variable: first.flow.describe(value) for variable, value in {**first.left, **inside}.items()}
    try:
        second = example.run(first.left, first)
    except Exception:
        return [], False
    within = made.changes()
    unstable = [x for x, value in {**second.left, **within}.items() if second.flow.describe(value) != before.get(x)]
    for variable in (variable for variable in unstable if variable in within or example.owns(variable)):
        raise Error(f"The attribute {variable.name!r} changes with every call, {_WAY_OUT}")
    lists = (x for x, value in first.left.items() if type(value) is tuple and x.key is CONTENTS and not example.owns(x))
    unstable += [x for x in lists if x not in unstable and len(second.left[x]) > len(first.left[x])]  # of any objects
    return unstable, second.repeats(first)


def left_earlier(variable: Variable) -> Error:
    return Error(f"The forward uses {variable.name!r} {_UNSET}")


def _refuse(culprits: Sequence[Variable]) -> None:
    if culprits:
        raise Error(
            f"The result depends on what an earlier call left in {culprits[0].name!r}, {_WAY_OUT} If it is set only "
            "once, call the module before from_module."
        )


def _chosen(
    variables: Iterable[Variable], test: Callable[[list[Variable]], bool], *, by_table: bool = False
) -> list[Variable]:
    """Those that pass. Those of one name in several layers are tested together, so depth adds no runs.

    With `by_table`, so are the entries of one dict, which a log may have for each layer.
    """
    groups = defaultdict(list)
    for variable in variables:
        name = variable.namespace.name if by_table and not variable.namespace.has_attributes else variable.name
        groups[name.rpartition(".")[2]].append(variable)
    return [variable for group in groups.values() if test(group) for variable in group]


def _can_be_unset(variable: Variable) -> bool:
    """An array or a set cannot, nor can what torch lists."""
    if variable.key is CONTENTS:
        return type(variable.namespace.target) in (list, deque)
    return not variable.namespace.name.endswith(("_modules", "_parameters", "_buffers"))


def _unset(values: Values, thread: int | None = None) -> Values:
    """Values that fail when they are used. Each item of a list gets its own."""

    def unusable(variable: Variable, value: Any) -> Unusable:
        return Unusable(f"{variable.name!r} {_UNSET}", value, thread)

    return {
        variable: tuple(unusable(variable, x) for x in value) if variable.key is CONTENTS else unusable(variable, value)
        for variable, value in values.items()
    }


def _usable(value: Any) -> Any:
    """The inverse of `_unset`, for what the call has not set."""
    if type(value) is tuple:
        return tuple(item.hidden if type(item) is Unusable else item for item in value)
    return value.hidden


def _is_unset(value: Any) -> bool:
    return type(value) is Unusable or (type(value) is tuple and Unusable in map(type, value))
