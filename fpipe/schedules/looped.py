"""Schedules in which stage `s` runs on rank `s % ranks`."""

from collections.abc import Callable

from fpipe.programs.actions import B, F, I, W
from fpipe.programs.schedule import Schedule
from fpipe.schedules.phases import Unnumbered, check_counts, numbered


def gpipe(ranks: int, microbatches: int) -> Schedule:
    """All forwards, then all backwards (arXiv 1811.06965).

    Args:
        ranks: The number of ranks, such as `world.size`.
        microbatches: How many a batch is cut into.
    """
    return looped_bfs(ranks, microbatches, stages_per_rank=1)


def looped_bfs(ranks: int, microbatches: int, *, stages_per_rank: int = 2) -> Schedule:
    """Breadth first: a stage runs every microbatch before the rank's next stage begins (arXiv 2211.05953).

    Args:
        ranks: The number of ranks, such as `world.size`.
        microbatches: How many a batch is cut into.
        stages_per_rank: How many slots each rank has.
    """
    check_counts(ranks, microbatches, stages_per_rank)
    return _alternating(ranks, stages_per_rank, [microbatches], warmup=lambda _: microbatches * stages_per_rank)


def one_f_one_b(ranks: int, microbatches: int) -> Schedule:
    """Fill the pipeline, then one forward for each backward (arXiv 2104.04473).

    Args:
        ranks: The number of ranks, such as `world.size`.
        microbatches: How many a batch is cut into.

    >>> one_f_one_b(2, 3).rows[0]
    (0F0, 0F1, 0B0, 0F2, 0B1, 0B2)
    """
    check_counts(ranks, microbatches)
    return _alternating(ranks, 1, [microbatches], warmup=lambda rank: ranks - 1 - rank)


def zb_h1(ranks: int, microbatches: int) -> Schedule:
    """1F1B whose Ws come late enough to fill its cool-down, in the same memory (arXiv 2401.10241).

    Args:
        ranks: The number of ranks, such as `world.size`.
        microbatches: How many a batch is cut into.
    """
    return interleaved_zb(ranks, microbatches, stages_per_rank=1)


def zb_h2(ranks: int, microbatches: int) -> Schedule:
    """ZB-H1 with twice the warm-up and twice the memory, which leaves no gap on a rank (arXiv 2401.10241).

    Args:
        ranks: The number of ranks, such as `world.size`.
        microbatches: How many a batch is cut into.
    """
    check_counts(ranks, microbatches)
    return _alternating(ranks, 1, [microbatches], warmup=lambda rank: 2 * (ranks - 1 - rank), lag=lambda rank: 2 * rank)


def interleaved(ranks: int, microbatches: int, *, stages_per_rank: int = 2) -> Schedule:
    """1F1B in which rounds of microbatches visit a rank's stages in turn (arXiv 2104.04473).

    Args:
        ranks: The number of ranks, such as `world.size`.
        microbatches: How many a batch is cut into.
        stages_per_rank: How many slots each rank has.
    """
    check_counts(ranks, microbatches, stages_per_rank)
    rounds = _rounds(ranks, microbatches)
    lead = (stages_per_rank - 1) * rounds[0]
    return _alternating(ranks, stages_per_rank, rounds, warmup=lambda rank: lead + 2 * (ranks - 1 - rank))


def interleaved_zb(ranks: int, microbatches: int, *, stages_per_rank: int = 2) -> Schedule:
    """Interleaved 1F1B with ZB-H1's late Ws.

    Args:
        ranks: The number of ranks, such as `world.size`.
        microbatches: How many a batch is cut into.
        stages_per_rank: How many slots each rank has.
    """
    check_counts(ranks, microbatches, stages_per_rank)
    rounds = _rounds(ranks, microbatches)
    lead = (stages_per_rank - 1) * rounds[0]
    return _alternating(ranks, stages_per_rank, rounds, lambda rank: lead + ranks - 1 - rank, lag=lambda rank: rank)


def _rounds(ranks: int, microbatches: int) -> list[int]:
    """The sizes of nearly equal rounds, largest first, each enough to fill the ranks."""
    rounds = max(1, microbatches // ranks)
    return [len(range(n, microbatches, rounds)) for n in range(rounds)]


def _alternating(
    ranks: int,
    stages_per_rank: int,
    rounds: list[int],
    warmup: Callable[[int], int],
    lag: Callable[[int], int] | None = None,
) -> Schedule:
    """`warmup(rank)` forwards, then forward and backward in turn. With `lag`, W comes that many backwards after I."""

    def row(rank: int) -> list[Unnumbered]:
        stages = range(rank, ranks * stages_per_rank, ranks)
        down = [stage for size in rounds for stage in stages for _ in range(size)]
        up = [stage for size in rounds for stage in reversed(stages) for _ in range(size)]
        # Each step is keyed by the turn that it belongs to and by its place within that turn.
        turns = [(n - warmup(rank), 0, (stage, F)) for n, stage in enumerate(down)]
        turns += [(n, 1, (stage, I if lag else B)) for n, stage in enumerate(up)]
        if lag:
            turns += [(n + lag(rank), 2, (stage, W)) for n, stage in enumerate(up)]
        return [step for _, _, step in sorted(turns)]

    return Schedule(numbered(row(rank), sum(rounds)) for rank in range(ranks))
