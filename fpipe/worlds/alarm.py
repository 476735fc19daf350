"""Spreads the news of a final failure, so that no process waits for one that will not come.

The processes form a ring of sockets, which carry lines of JSON both ways. In each process, a thread listens to the two
neighbours. When one reports a failure or dies, the thread passes that on, and breaks this process's connections, which
ends every wait on them.

The same thread keeps the timeout. News of progress also goes round the ring, and the timeout passes only when no
process has made any. So ranks that compile one after another each get the whole timeout.
"""

import json
import os
import selectors
import socket
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from fpipe.worlds.groups import JobSettings

_LONGEST_CAUSE = 4000  # characters


class Report(NamedTuple):
    cause: str
    statuses: Mapping[int, str]  # what each process was doing when it heard


class Monitored(Protocol):
    """The process that an alarm belongs to. The alarm's thread calls these."""

    def progress(self) -> int:
        """A number that rises as long as the process gets on."""

    def waiting(self) -> bool: ...

    def timeout(self) -> float: ...

    def status(self) -> str: ...

    def sever(self) -> None:
        """Break all connections."""


class Alarm:
    def __init__(self, neighbours: Sequence[socket.socket], settings: JobSettings, watched: Monitored) -> None:
        """`neighbours` are connected to the previous process and to the next."""
        self.report: Report | None = None
        self._neighbours, self._settings, self._watched = neighbours, settings, watched
        self._count = len(settings.grid.processes)
        self._tick = min(1, settings.timeout / 10)
        self._last_progress = time.monotonic()
        self._progress_sent = [0.0, 0.0]  # when, to each neighbour
        self._changed = threading.Condition()
        self._closing = False
        _keep_from_children(neighbours)
        self._thread = threading.Thread(target=self._listen, name="fpipe-alarm", daemon=True)
        self._thread.start()

    def sound(self, cause: str) -> Report:
        """Report a failure here, and give the report a moment to go round."""
        if self.report is None:
            self._learn(cause[:_LONGEST_CAUSE], {})
            self.heard(1)
        assert self.report is not None
        return self.report

    def heard(self, patience: float) -> Report | None:
        """The report, once it has every process's status, or after `patience` seconds."""
        with self._changed:
            self._changed.wait_for(lambda: self.report and len(self.report.statuses) == self._count, patience)
            return self.report

    def close(self) -> None:
        with self._changed:
            self._closing = True
            for side, neighbour in enumerate(self._neighbours):
                self._send(side, "goodbye")
                with suppress(OSError):
                    neighbour.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        for neighbour in self._neighbours:
            neighbour.close()

    def _listen(self) -> None:
        unread, progress = [b"", b""], None
        with selectors.DefaultSelector() as selector:
            for side, neighbour in enumerate(self._neighbours):
                selector.register(neighbour, selectors.EVENT_READ, side)
            while not self._closing and selector.get_map():
                for key, _ in selector.select(self._tick):
                    data = _read(self._neighbours[side := key.data])
                    *lines, unread[side] = (unread[side] + data).split(b"\n")
                    messages = [json.loads(line) for line in lines]
                    for message in messages:
                        self._handle(side, *message)
                    if not data:
                        self._note_death(side)
                    if not data or ["goodbye"] in messages:
                        selector.unregister(key.fileobj)
                waiting = self._watched.waiting()  # Read first: a wait that begins after this counts as progress.
                if progress != (progress := self._watched.progress()):
                    for side in range(2):
                        self._pass_progress(side, self._count - 1)
                if waiting and time.monotonic() - self._last_progress > self._watched.timeout():
                    self._note_timeout()

    def _handle(self, side: int, kind: str, *fields: Any) -> None:
        if kind == "progress":
            self._pass_progress(1 - side, fields[0] - 1)
        elif kind == "failure":
            self._learn(fields[0], dict(fields[1]))

    def _note_death(self, side: int) -> None:
        process = (self._settings.process + (1 if side else -1)) % self._count
        self._learn(f"The process of {self._settings.grid.name(process)} ended or was killed.", {process: "is gone"})

    def _note_timeout(self) -> None:
        name = self._settings.grid.name(self._settings.process)
        self._learn(f"The timeout of {self._watched.timeout():g} s passed while {name} {self._watched.status()}.", {})

    def _pass_progress(self, side: int, hops: int) -> None:
        self._last_progress = now = time.monotonic()
        if hops and now - self._progress_sent[side] >= self._tick:
            self._progress_sent[side] = now
            self._send(side, "progress", hops)

    def _learn(self, cause: str, statuses: Mapping[int, str]) -> None:
        """Add to the report, and tell the neighbours whatever is new."""
        with self._changed:
            if self._closing:
                return
            first, known = self.report is None, self.report or Report(cause, {})
            news = {**statuses, self._settings.process: self._watched.status()}
            if not (news := {process: status for process, status in news.items() if process not in known.statuses}):
                return
            self.report = Report(known.cause, {**known.statuses, **news})
            for side in range(2):
                self._send(side, "failure", known.cause, list(news.items()))
            if first:
                self._watched.sever()
            self._changed.notify_all()

    def _send(self, side: int, *message: Any) -> None:
        with self._changed, suppress(OSError):  # That neighbour may be gone.
            self._neighbours[side].sendall(json.dumps(message).encode() + b"\n")


def _read(neighbour: socket.socket) -> bytes:
    """What has arrived, or nothing if the other end has closed."""
    try:
        return neighbour.recv(1 << 16)
    except OSError:
        return b""


def _keep_from_children(sockets: Sequence[socket.socket]) -> None:
    """A forked child, such as a data loader's worker, would keep the sockets open, and so hide its parent's death."""
    alive = weakref.WeakSet(sockets)

    def close() -> None:
        for each in alive:
            each.close()

    os.register_at_fork(after_in_child=close)
