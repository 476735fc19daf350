"""Hooks that fill the attributes of their model. They are bound to the user's module, and a stage runs on a copy.

That is right for a log, and if `loss_fn` looks in the user's module. If the copy is read, they are bound to the copy.
"""

from collections.abc import Callable, Container
from typing import Any

from torch import nn

from fpipe.errors import Error
from fpipe.modules.copies import Blueprint
from fpipe.modules.example import Example, Whole
from fpipe.modules.values import Unusable
from fpipe.modules.variables import Variable

_Places = list[tuple[dict[Any, Any], Any]]  # each a dict and a key
_TORCHS = vars(nn.Module()).keys()  # A hook that removes itself changes one of these.


def first_run(example_with: Callable[[Container[str]], Example]) -> tuple[Example, Whole]:
    """`example_with` takes the labels of the hooks to bind to the copy."""
    example = example_with(())
    shared = _attempt(example)
    if not example.filled:
        if isinstance(shared, Exception):
            raise shared
        return example, shared
    other = example_with(set(example.filled.values()))
    if _outcome(rebound := _attempt(other)) != _outcome(shared):
        example.forgets = True
        neither, example.forgets = _outcome(_attempt(example)), False
        if _outcome(rebound) != neither:  # The copy is read.
            if _outcome(shared) != neither or other.blueprint.rebinds_globals:
                raise Error(_why(*next(iter(example.filled.items()))))
            if isinstance(rebound, Exception):
                raise rebound
            return other, rebound
    return example, _run_refusing_stale_values(example)


def _run_refusing_stale_values(example: Example) -> Whole:
    """The copy's versions of what the hooks fill would be stale. So to read or reset one is an error, in any batch."""
    withheld: dict[tuple[int, Any], tuple[Variable, str]] = {}
    for variable, hook in example.filled.items():
        item, containers = _counterparts(example.blueprint, variable)
        for holder, key in item or containers:
            holder[key] = Unusable(f"a stale copy. {_why(variable, hook)}")
        withheld |= {(id(holder), key): (variable, hook) for holder, key in item + containers}
    whole = example.run()
    for variable in whole.left:
        if found := withheld.get((id(variable.namespace.target), variable.key)):
            raise Error(_why(*found))
    return whole


def _counterparts(blueprint: Blueprint, variable: Variable) -> tuple[_Places, _Places]:
    """The blueprint's entry for this attribute or named item, and the entries that have this variable's container."""
    target: Any = blueprint.copies[id(variable.namespace.target)]
    if variable.namespace.has_attributes:
        return [(target, variable.key)] if isinstance(target, dict) and variable.key not in _TORCHS else [], []
    is_named = type(variable.key) is str and id(target) in blueprint.containers
    dicts = [each for each in blueprint.copies.values() if isinstance(each, dict)]
    holders = [(each, key) for each in dicts for key, value in each.items() if value is target]
    containers = [(each, key) for each, key in holders if key not in _TORCHS]
    return [(target, variable.key)] if is_named and len(containers) == len(holders) else [], containers


def _why(variable: Variable, hook: str) -> str:
    return (
        f"{variable.name!r} is set in the original module by {hook}, but a stage runs on a copy. Make the hook a "
        "method of the module, and use only the module that loss_fn is given."
    )


def _attempt(example: Example) -> Whole | Exception:
    try:
        return example.run()
    except Exception as error:
        return error


def _outcome(run: Whole | Exception) -> str | None:
    return run.outcome if isinstance(run, Whole) else None
