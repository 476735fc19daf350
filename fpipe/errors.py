"""The errors that fpipe raises."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """The base of every error that fpipe raises."""


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name most like `name`, or else the first few that there are."""
    names = [other for other in known if other]
    if matches := difflib.get_close_matches(name, names, n=1, cutoff=0.4):
        return f" The nearest match is {matches[0]!r}."
    return f" There are {', '.join(map(repr, names[:11]))}{' and more' * (len(names) > 11)}." if names else ""
