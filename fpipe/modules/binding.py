"""Hooks that fill the attributes of their model. They are bound to the user's module, and a stage runs on a copy.

That is right for a log, and if `loss_fn` looks in the user's module. If the copy is read, they are bound to the copy.
"""

from collections.abc import Callable, Container

from fpipe.errors import Error
from fpipe.modules.example import Example, Whole


def first_run(example_with: Callable[[Container[str]], Example]) -> tuple[Example, Whole]:
    """`example_with` takes the labels of the hooks to bind to the copy."""
    example = example_with(())
    shared = _attempt(example)
    if example.filled:
        other = example_with(set(example.filled.values()))
        if _outcome(rebound := _attempt(other)) != _outcome(shared):
            example.forgets = True
            neither, example.forgets = _outcome(_attempt(example)), False
            if _outcome(rebound) != neither:  # The copy is read.
                if _outcome(shared) != neither or other.blueprint.rebinds_globals:
                    name, hook = next(iter(example.filled.items()))
                    raise Error(
                        f"{name!r} is set in the original module by {hook}, but a stage runs on a copy. Make the hook "
                        "a method of the module, and use only the module that loss_fn is given."
                    )
                example, shared = other, rebound
    if isinstance(shared, Exception):
        raise shared
    return example, shared


def _attempt(example: Example) -> Whole | Exception:
    try:
        return example.run()
    except Exception as error:
        return error


def _outcome(run: Whole | Exception) -> str | None:
    return run.outcome if isinstance(run, Whole) else None
