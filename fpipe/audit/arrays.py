"""Notices and takes back writes to captured NumPy arrays, which have no versions and which no mode sees."""

from itertools import accumulate
from typing import Any

import numpy as np

from fpipe.audit.captures import Captures
from fpipe.audit.snapshots import Change

NUMPY = np.ndarray, np.number
_MOST_BYTES = 1 << 26  # beyond which the arrays are a data set


class HeldArrays:
    """What they hold at some time, beginning with the smallest."""

    def __init__(self, captured: Captures) -> None:
        entries = [(holder, *entry) for holder in captured.holders.values() for entry in holder.entries().items()]
        writes = [Change(holder, key, value, value) for holder, key, value in entries if _may_be_written(value)]
        writes.sort(key=lambda write: write.new.nbytes)
        totals = accumulate(write.new.nbytes for write in writes)
        self._held = [(x, x.new.copy()) for x, total in zip(writes, totals, strict=True) if total <= _MOST_BYTES]

    def changes(self) -> list[Change]:
        return [change for change, _ in self._written()]

    def restore(self) -> None:
        for change, copy in self._written():
            change.new[...] = copy

    def _written(self) -> list[tuple[Change, Any]]:
        return [(change, copy) for change, copy in self._held if change.new.tobytes() != copy.tobytes()]


def _may_be_written(value: Any) -> bool:
    return type(value) is np.ndarray and value.flags.writeable and value.dtype.kind in "biufc"
