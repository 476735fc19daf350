"""How a rank reaches the end of its row after a failure, so that no connection has to break.

It skips its computes, sends None in place of each packet, and still takes part in collectives. A rank that receives
None does the same. The exception is raised once the transfers have ended.
"""

import traceback
from collections.abc import Callable
from typing import Any

import torch

from fpipe.errors import Error
from fpipe.runtime.effects import RECOVERABLE, Effect, Effects, Exchange, T


class Recovery:
    def __init__(self, is_possible: Callable[[], bool], values: dict[Any, Any]) -> None:
        """A failure empties `values`, so that the rest of the row finds memory."""
        self.failed = False
        self._is_possible = is_possible
        self._errors: list[Exception] = []
        self._values = values

    @property
    def error(self) -> Exception | None:
        """This rank's own exception."""
        return self._errors[0] if self._errors else None

    def fail(self, error: Exception | None) -> None:
        """Give up the step, because of an exception here, or of one on another rank."""
        if not self._is_possible():
            raise error or Error(
                "The step has failed on another rank, and this one cannot skip its stages' collectives."
            )
        if error is not None:
            if isinstance(error, torch.OutOfMemoryError):
                traceback.clear_frames(error.__traceback__)
            if not self.failed:
                self._errors.append(error)
        self.failed = True
        self._values.clear()

    def allocate(self, make: Callable[[], T]) -> T:
        """Memory that a collective needs. If there is none, give up the step and try again."""
        try:
            return make()
        except torch.OutOfMemoryError as error:
            self.fail(error)
        return make()

    def attempt(self, effect: Effect, instead: Effect | None) -> Effects[Any]:
        """The answer to `effect`. If that fails, give up the step and perform `instead`."""
        try:
            return (yield effect)
        except RECOVERABLE as error:
            self.fail(error)
        del effect
        return None if instead is None else (yield instead)

    def raise_failure(self, label: str) -> Effects[None]:
        """Raise if the step has failed. `label` is that of the exchange which the other ranks come to."""
        if self._errors:
            raise self._errors.pop()
        if self.failed:
            yield Exchange(None, label)
            raise AssertionError("The rank that failed makes this exchange raise.")
