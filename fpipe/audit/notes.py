"""Plain values that a forward leaves for its own backward, as gradient reversal does with a global strength.

That is right as long as no other forward puts another value there in between.
"""

from collections.abc import Container, Hashable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from fpipe.audit import captures, leftovers
from fpipe.audit.backups import restored
from fpipe.audit.breaches import StageCall, Watched
from fpipe.audit.leftovers import Leftover
from fpipe.audit.probes import gradients, gradients_differ
from fpipe.audit.snapshots import Change
from fpipe.core import places
from fpipe.vjp.sums import GradAccumulator
from fpipe.vjp.tape import Cotangents, InputPass, WeightPass


class Notes:
    """Those of some neighbouring stages."""

    def __init__(self) -> None:
        self._read: list[tuple[int, Change]] = []  # with their stages
        self._tried: set[Hashable] = set()

    def find(self, call: StageCall, first: Watched, flags: Container[Hashable]) -> None:
        """Run the backward of a call like `first` with other values than its forward has left, `flags` apart."""
        changes = [(n, c) for n, c in first.changes if c.slot not in flags]
        plain = {c.kind: (n, c) for n, c in changes if c.key is not None and leftovers.is_plain(c.new)}
        new = [each for kind, each in plain.items() if kind not in self._tried]
        self._tried |= plain.keys()
        if not new or (expected := _gradients(call, [])) is None:
            return

        def differs(found: list[Tensor] | None) -> bool:
            return found is not None and gradients_differ(expected, found, first.observer.dtypes)

        if (together := _gradients(call, [change for _, change in new])) is None or differs(together):
            self._read += [(stage, change) for stage, change in new if differs(_gradients(call, [change]))]

    def checking(self, pull: InputPass) -> InputPass:
        """The backward of the forward that has just run, which raises if it would read another's values."""
        return partial(self._checked, self._values(), pull) if self._read else pull

    def _values(self) -> list[Any]:
        return [captures.entry(change.holder.node, change.key) for _, change in self._read]

    def _checked(
        self, left: list[Any], pull: InputPass, dy: Cotangents, sums: GradAccumulator
    ) -> tuple[Cotangents, WeightPass]:
        for each, before, now in zip(self._read, left, self._values(), strict=False):
            if not leftovers.equals(now, before):
                raise leftovers.depends_on([Leftover.of(*each)])
        return pull(dy, sums)


def _gradients(call: StageCall, changes: Sequence[Change]) -> list[Tensor] | None:
    """With other values for those of `changes`; None if the backward then fails, as a log may."""
    _, record, x, context, states = call.copied()
    with restored(call.captures()):
        y, tape = record(x, context, states, None)
        for change in changes:
            places.write(change.holder.node, change.key, _other(change))
        try:
            return gradients(y, tape, context) if tape else None
        except Exception:
            return None


def _other(change: Change) -> Any:
    if type(change.new) is bool:
        return not change.new
    return change.old if change.new is None or type(change.new) is str else leftovers.shifted(change.new, 1)
