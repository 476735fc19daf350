"""Host buffers of any size between two processes, over gloo, usually in one message each.

gloo accepts a message that is smaller than the posted buffer. So both ends track a capacity, the largest buffer of the
previous step, and receives are posted at that size before the real one is known. A larger buffer sends its prefix
first, and follows in a second message.
"""

from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpipe.worlds import wire
from fpipe.worlds.waiter import Waiter

_SMALLEST = 4096
_AHEAD = 2  # receives posted before they are asked for, so that a sender seldom has to wait
_TAGS = 1 << 24  # for each channel: one tag for the stream, and the others for second messages


class Posted(NamedTuple):
    work: Any
    buffer: Tensor
    number: int


class _End:
    def __init__(self, group: Any, peer: int, purpose: int) -> None:
        self._group, self._peer, self._tag = group, peer, purpose * _TAGS
        self._capacity, self._largest, self._count = _SMALLEST, 0, 0

    def resize(self) -> None:
        """Both ends call this at the same place in the stream, with nothing in flight."""
        self._capacity, self._largest = max(_SMALLEST, self._largest or self._capacity), 0

    def _second_tag(self, number: int) -> int:
        return self._tag + 1 + number % (_TAGS - 1)


class Outlet(_End):
    def post(self, buffer: Tensor) -> list[tuple[Any, int]]:
        """Returns the handles, each of which must be waited on once, and their sizes."""
        size = buffer.numel()
        self._count += 1
        self._largest = max(self._largest, size)
        if size <= self._capacity:
            return [(self._group.send([buffer], self._peer, self._tag), size)]
        return [
            (self._group.send([buffer[: wire.PREFIX.size]], self._peer, self._tag), wire.PREFIX.size),
            (self._group.send([buffer], self._peer, self._second_tag(self._count)), size),
        ]


class Inlet(_End):
    def __init__(self, group: Any, peer: int, purpose: int, waiter: Waiter) -> None:
        super().__init__(group, peer, purpose)
        self._waiter = waiter
        self._ahead: deque[Posted] = deque()
        self._promised = 0

    def expect(self, count: int) -> None:
        """Promise that `count` more buffers will be taken."""
        self._promised += count
        self._top_up(_AHEAD)

    def post(self) -> Posted:
        self._top_up(_AHEAD + 1)
        return self._ahead.popleft()

    def take(self, posted: Posted) -> Tensor:
        """Wait for a buffer, which may be longer than its prefix says."""
        buffer, capacity = posted.buffer, posted.buffer.numel()
        self._waiter.wait(posted.work, capacity)
        size = wire.sizes(buffer)[0]
        self._largest = max(self._largest, size)
        if size > capacity:
            buffer = buffer.new_empty(size)
            self._waiter.wait(self._group.recv([buffer], self._peer, self._second_tag(posted.number)), size)
        elif capacity > max(2 * size, _SMALLEST):
            buffer = buffer[:size].clone()
        return buffer

    def _top_up(self, window: int) -> None:
        while self._promised and len(self._ahead) < window:
            self._promised -= 1
            self._count += 1
            buffer = torch.empty(self._capacity, dtype=torch.uint8, device="cpu")
            self._ahead.append(Posted(self._group.recv([buffer], self._peer, self._tag), buffer, self._count))
