"""The errors that fpipe raises."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """The base of every error that fpipe raises."""


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name most like `name`, or nothing if there are no names."""
    matches = difflib.get_close_matches(name, list(known), n=1, cutoff=0)
    return f" The nearest match is {matches[0]!r}." if matches else ""
