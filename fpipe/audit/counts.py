"""Tells from a stage's code whether it may read a count of its calls. To try a later count could set off an exit."""

from collections.abc import Callable
from typing import Any

from fpipe.audit import captures, leftovers
from fpipe.audit.captures import Captures
from fpipe.audit.snapshots import Change
from fpipe.core.search import names_and_strings
from fpipe.core.writes import only_written


def is_number(change: Change) -> bool:
    """Whether it has put a number in place of another value."""
    return isinstance(change.new, int | float) and not leftovers.equals(change.old, change.new)


def is_count(change: Change) -> bool:
    """A number, or one more entry in a list. A stage that stores a tensor is never traced."""
    return is_number(change) or (change.key is None and not any(map(captures.may_change, change.leaves)))


def may_read(captured: Captures, change: Change) -> bool:
    """False if the code only counts on, as in `calls += 1` or `log.append(x)`."""
    name = _name(change)
    users = [code for code in captured.codes if name in (*code.co_freevars, *names_and_strings(code))]
    return not users or not all(name in only_written(code) for code in users)


def advances_an_iterator(fn: Callable[..., Any]) -> bool:
    captured = captures.find({0: fn})
    return captured.has_iterator and not captured.names.isdisjoint({"next", "send"})


def _name(change: Change) -> object:
    """The last variable or attribute on the way to it."""
    path = *change.holder.path, change.key
    for before, key, after in reversed(list(zip(path, path[1:], (*path[2:], None), strict=False))):
        if before in ("__dict__", "__globals__") or after == "cell_contents":
            return key
    return None
