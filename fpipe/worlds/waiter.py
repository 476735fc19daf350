"""Runs blocking calls on a thread of their own, so that the alarm can end the wait for them.

Nothing else ends the opening of an NCCL communicator, or the wait for a gloo transfer that is half done.
"""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

# A smaller message leaves in one write, so it is never half done, and is not worth the trip to another thread.
ATOMIC_BYTES = 160 << 10


class Waiter:
    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], Any] | None] = SimpleQueue()
        self._outcomes: SimpleQueue[tuple[Any, Exception | None]] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="fpipe-waiter", daemon=True)
        self._thread.start()

    def call(self, blocking: Callable[[], T]) -> T:
        self._calls.put(blocking)
        result: T
        result, error = self._outcomes.get()
        if error is not None:
            self.close()
            raise error
        return result

    def wait(self, work: Any, size: int) -> None:
        """Wait for a transfer of up to `size` bytes on the host."""
        if size <= ATOMIC_BYTES:
            work.wait()
        else:
            self.call(work.wait)

    def close(self) -> None:
        """End the wait that is under way, from any thread. The next call fails too."""
        self._outcomes.put((None, RuntimeError("The connections were closed.")))
        self._calls.put(None)

    def join(self, patience: float) -> None:
        """A thread that returns from torch while Python shuts down aborts the process."""
        self._thread.join(patience)

    def _serve(self) -> None:
        while (blocking := self._calls.get()) is not None:
            try:
                outcome = [(blocking(), None)]
            except Exception as error:
                self._outcomes.put((None, error))
            else:
                del blocking  # and its buffer with it
                self._outcomes.put(outcome.pop())
