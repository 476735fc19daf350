"""The exact search for the cut that needs the least memory."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate, pairwise
from math import inf

from fpipe.programs.memory import ROUNDING

Cuts = tuple[int, ...]


def tightest(held: Sequence[float], placement: Sequence[int]) -> Cuts:
    """The bounds of the slots with which the fullest rank holds least.

    `held` has each layer's memory. `placement` passes the ranks once, or twice as a V or a loop.
    """
    ranks, count, below = max(placement) + 1, len(held), inf
    best: Cuts = ()
    once, turns_back = len(placement) == ranks, placement[-1] == 0
    for middle in [count] if once else range(ranks, count - ranks + 1):
        # Each rank takes a run of the layers before the middle, and a run of those after it.
        after = [0.0] * ranks if once else held[middle:][:: -1 if turns_back else 1]
        first, second = [0, *accumulate(held[:middle])], [0, *accumulate(after)]
        while below and (found := _share(first, second, ranks, below / ROUNDING)):
            below = max(first[b] - first[a] + second[d] - second[c] for (a, c), (b, d) in pairwise(found))
            ours, theirs = zip(*found, strict=True)
            later = [count - n for n in reversed(theirs)] if turns_back else [middle + n for n in theirs]
            best = ours if once else (*ours, *later[1:])
    return best


def _share(first: Sequence[float], second: Sequence[float], ranks: int, limit: float) -> list[tuple[int, int]] | None:
    """Cut two rows of layers into a run for each rank, so that no rank's two runs hold more than `limit`.

    The rows are given as running totals. The result has the position in both rows before each rank, and at the end.
    """
    first_end, second_end = len(first) - 1, len(second) - 1

    def runs(left: int, start: int) -> Iterator[tuple[int, float]]:
        """Where a rank's run of the first row can stop, with `left` ranks to go, and the room that it leaves."""
        for stop in range(first_end if left == 1 else start + 1, first_end - left + 2):
            if (room := limit - (first[stop] - first[start])) < 0:
                return
            yield stop, room

    @cache
    def earliest(left: int, start: int) -> float:
        """A bound on how early in the second row the ranks that are left can begin. It lets their runs be empty."""
        if not left:
            return second_end
        ends = [(earliest(left - 1, stop), room) for stop, room in runs(left, start)]
        return min((bisect_left(second, second[int(end)] - room) for end, room in ends if end < inf), default=inf)

    @cache
    def finish(left: int, start: int, other_start: int) -> list[tuple[int, int]] | None:
        if not earliest(left, start) <= other_start <= second_end - left:
            return None
        if not left:
            return [(start, other_start)]
        for stop, room in runs(left, start):
            for other_stop in range(bisect_right(second, second[other_start] + room) - 1, other_start, -1):
                if rest := finish(left - 1, stop, other_stop):
                    return [(start, other_start), *rest]
        return None

    return finish(ranks, 0, 0)
