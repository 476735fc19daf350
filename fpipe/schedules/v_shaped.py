"""Schedules in which rank `r` runs stage `r` on the way down and stage `2 * ranks - 1 - r` on the way up."""

from collections import deque
from itertools import accumulate, count, product

from fpipe.programs.actions import Action, B, F, I, W
from fpipe.programs.schedule import Schedule
from fpipe.schedules.phases import Unnumbered, check_counts, numbered

_PERIOD = 6  # A rank has F, I and W of two stages to do for each microbatch.


def zbv(ranks: int, microbatches: int) -> Schedule:
    """No gap on any rank when F, I and W take equally long, in 1F1B's memory (arXiv 2401.10241).

    Args:
        ranks: The number of ranks, such as `world.size`.
        microbatches: How many a batch is cut into.

    >>> zbv(4, 8).placement
    (0, 1, 2, 3, 3, 2, 1, 0)
    """
    check_counts(ranks, microbatches, 2)
    enough = max(microbatches, 2 * ranks - 1)

    def row(rank: int) -> list[Unnumbered]:
        f0, i0, w0, f1, i1, w1 = product((rank, 2 * ranks - 1 - rank), (F, I, W))
        below = ranks - rank
        warmup = [f0] * (2 * below - 1) + [f1, f0] * rank + [f1, i1, w1] * below
        steady = [f0, i0, w0, f1, i1, w1] * (enough - ranks)
        cooldown = [i0, i1] * rank + [i0, w0] * below + [w1] * rank + [w0] * rank
        return warmup + steady + cooldown

    return Schedule(numbered(row(rank), microbatches) for rank in range(ranks))


def dualpipe_v(ranks: int, microbatches: int) -> Schedule:
    """DeepSeek's DualPipe folded into a V: its steady state pairs one stage's forward with the other's backward.

    Args:
        ranks: The number of ranks, such as `world.size`.
        microbatches: How many a batch is cut into.
    """
    check_counts(ranks, microbatches, 2)
    enough = max(microbatches, 2 * ranks)

    def row(rank: int) -> list[Unnumbered | list[Unnumbered]]:
        f0, b0, i0, w0, f1, b1, i1, w1 = product((rank, 2 * ranks - 1 - rank), (F, B, I, W))
        below = ranks - 1 - rank
        warmup = [f0] * 2 * below + [f0, f1] * (rank + 1) + [i1, w1, f1] * below
        steady: list[Unnumbered | list[Unnumbered]] = [[f0, b1], [f1, b0]] * (enough - ranks - below)
        if not below:
            steady[:1] = f0, b1
        steady += [b1, [f1, b0]] * below
        # The second half of these backwards is split, and so is the rest. Their Ws follow in the same order.
        whole, split = ([b1, b0] * (rank + 1))[: rank + 1], ([i1, i0] * (rank + 1))[rank + 1 :]
        late = [(stage, W) for stage, _ in split] + [w0] * below
        cooldown = whole + split + [step for w in late[:below] for step in (w, i0)] + late[below:]
        return [*warmup, *steady, *cooldown]

    return Schedule(numbered(row(rank), microbatches) for rank in range(ranks))


def v_half(ranks: int, microbatches: int) -> Schedule:
    """About half of 1F1B's memory and half of its bubble (arXiv 2405.15362).

    Args:
        ranks: The number of ranks, such as `world.size`.
        microbatches: How many a batch is cut into.
    """
    check_counts(ranks, microbatches, 2)
    return _repeat(_block(ranks, down=2), ranks, microbatches, room=2 * (ranks // 2 + 1))


def v_min(ranks: int, microbatches: int) -> Schedule:
    """About a third of 1F1B's memory and two thirds of its bubble (arXiv 2405.15362).

    Args:
        ranks: The number of ranks, such as `world.size`.
        microbatches: How many a batch is cut into.
    """
    check_counts(ranks, microbatches, 2)
    return _repeat(_block(ranks, down=1), ranks, microbatches, room=2 * ((ranks + 4) // 3))


def _block(ranks: int, down: int) -> list[int]:
    """The ticks of one microbatch's Fs and then Is, with short turns that let it repeat without collision.

    It takes `down` ticks to the next rank and one to the rank before.
    """
    descend, climb = [down] * (ranks - 1), [1] * (ranks - 1)
    turns = product(range(down, _PERIOD), range(1, _PERIOD), range(1, _PERIOD))
    blocks = (list(accumulate([0, *descend, a, *climb, b, *descend, c, *climb])) for a, c, b in turns)
    visits = [(rank, 2 * ranks - 1 - rank, 2 * ranks + rank, -1 - rank) for rank in range(ranks)]
    return next(block for block in blocks if all(len({block[n] % _PERIOD for n in ns}) == 4 for ns in visits))


def _repeat(block: list[int], ranks: int, microbatches: int, room: int) -> Schedule:
    """Repeat the block, and squeeze the gaps out of both ends. A rank holds `room` forwards at most."""
    path = [(stage, F) for stage in range(2 * ranks)] + [(stage, I) for stage in reversed(range(2 * ranks))]
    rows: list[dict[int, Action]] = [{} for _ in range(ranks)]
    free_at = [[0] * room for _ in rows]  # When each unit of a rank's memory is free again.
    owed: list[deque[tuple[int, Action]]] = [deque() for _ in rows]  # The Ws to come, and when each may begin.
    ready, step_ready = [0] * microbatches, [0] * len(path)

    def place(rank: int, earliest: int, action: Action) -> int:
        tick = next(tick for tick in count(earliest) if tick not in rows[rank])
        rows[rank][tick] = action
        return tick + 1

    for due, m, n in sorted((tick + _PERIOD * m, m, n) for m in range(microbatches) for n, tick in enumerate(block)):
        stage, kind = path[n]
        rank, earliest = min(stage, 2 * ranks - 1 - stage), max(ready[m], step_ready[n])
        if block[-1] < due < _PERIOD * microbatches:  # The steady state keeps its slack, which absorbs uneven costs.
            earliest = max(earliest, due)
        if kind is F:  # A W runs only once a forward needs its memory, so the last Ws fill the cool-down.
            earliest = max(earliest, free_at[rank].pop() if free_at[rank] else place(rank, *owed[rank].popleft()))
        ready[m] = step_ready[n] = place(rank, earliest, Action(stage, kind, m))
        if kind is I:
            owed[rank].append((ready[m], Action(stage, W, m)))
    for rank, rest in enumerate(owed):
        for earliest, action in rest:
            place(rank, earliest, action)
    return Schedule([row[tick] for tick in sorted(row)] for row in rows)
