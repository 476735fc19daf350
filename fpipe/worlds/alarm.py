"""Spreads the news of a failure, so that no process waits for one that will not come.

The processes form a ring, on a gloo group of its own. In each, a thread sleeps on a receive from the one before. It
wakes when that one reports a failure or dies, passes the report on, and breaks this process's connections, which ends
every wait on them.
"""

import pickle
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch

from fpipe.worlds import wire

_FOREVER = timedelta(days=3650)
_UNUSED_TAG = (1 << 31) - 1
_LONGEST_CAUSE, _LONGEST_STATUS = 4000, 160  # bytes


class Report(NamedTuple):
    cause: str
    final: bool  # a process is gone, so the world cannot be joined again
    statuses: Mapping[int, str]  # what each process was doing when it heard


def sever(group: Any) -> None:
    """Close a group's connections, from any thread. gloo's `abort` does nothing, but a timed-out wait does."""
    if group.name() != "gloo":
        # Each on its own thread: aborting one communicator waits for the kernels of the others.
        threading.Thread(target=group.abort, daemon=True).start()
        return
    for peer in range(group.size()):
        if peer != group.rank():
            with suppress(RuntimeError):
                group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


class Alarm:
    def __init__(
        self, group: Any, name: Callable[[int], str], status: Callable[[], str], ring: Callable[[], None]
    ) -> None:
        self.report: Report | None = None
        self._group, self._name, self._status, self._ring = group, name, status, ring
        self._me, self._size = group.rank(), group.size()
        self._changed = threading.Condition()
        self._sends: list[Any] = []  # gloo loses a message whose handle is dropped
        self._closing = False
        self._thread = threading.Thread(target=self._listen, name="fpipe-alarm", daemon=True)
        self._thread.start()

    def sound(self, cause: str, *, final: bool) -> Report:
        """Report a failure here, and give the report a moment to go round."""
        self._spread(Report(_shortened(cause, _LONGEST_CAUSE), final, {}))
        report = self.heard(1)
        assert report is not None
        return report

    def heard(self, patience: float) -> Report | None:
        """The report, once it has passed every process that it can reach, or after `patience` seconds."""
        with self._changed:
            self._changed.wait_for(lambda: self.report and (self.report.final or self._complete()), patience)
            return self.report

    def close(self) -> None:
        self._closing = True
        sever(self._group)
        self._thread.join()

    def _complete(self) -> bool:
        return self.report is not None and len(self.report.statuses) == self._size

    def _listen(self) -> None:
        previous = (self._me - 1) % self._size
        while True:
            buffer = torch.empty(2 * _LONGEST_CAUSE + 2 * _LONGEST_STATUS * self._size, dtype=torch.uint8, device="cpu")
            try:
                self._group.recv([buffer], previous, 0).wait(_FOREVER)
            except RuntimeError:
                if not self._closing:
                    self._spread(Report(f"The process of {self._name(previous)} ended or was killed.", True, {}))
                return
            self._spread(pickle.loads(wire.header_of(buffer)))

    def _spread(self, news: Report) -> None:
        with self._changed:
            known = self.report or Report(news.cause, False, {self._me: _shortened(self._status(), _LONGEST_STATUS)})
            merged = Report(known.cause, known.final or news.final, {**news.statuses, **known.statuses})
            if merged == self.report:
                return
            with suppress(RuntimeError):  # the next process may be gone too
                self._sends.append(self._group.send([wire.frame(pickle.dumps(merged))], (self._me + 1) % self._size, 0))
            first, self.report = self.report is None, merged
            if first:
                self._ring()
            self._changed.notify_all()


def _shortened(text: str, size: int) -> str:
    return text.encode(errors="replace")[:size].decode(errors="ignore")
