"""Waits on gloo that can be ended: a transfer that is half done when its connection closes waits for the timeout."""

import threading
from queue import SimpleQueue
from typing import Any

# A smaller message leaves in one write, so it is never half done, and is not worth the trip to another thread.
ATOMIC_BYTES = 160 << 10


class Waiter:
    def __init__(self) -> None:
        self._works: SimpleQueue[Any] = SimpleQueue()
        self._outcomes: SimpleQueue[Exception | None] = SimpleQueue()
        threading.Thread(target=self._serve, name="fpipe-waiter", daemon=True).start()

    def wait(self, work: Any, size: int) -> None:
        """Wait for a transfer of up to `size` bytes."""
        if size <= ATOMIC_BYTES:
            work.wait()
            return
        self._works.put(work)
        if (error := self._outcomes.get()) is not None:
            raise error

    def close(self) -> None:
        """End the wait that is under way, from any thread. The waiter cannot be used again."""
        self._outcomes.put(RuntimeError("The connections were closed."))
        self._works.put(None)

    def _serve(self) -> None:
        while (work := self._works.get()) is not None:
            outcome = None
            try:
                work.wait()
            except Exception as error:
                outcome = error
            del work  # and its buffer with it
            self._outcomes.put(outcome)
