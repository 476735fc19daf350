"""What each action waits for, and every fault that shows without running the program."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, islice, product

from fpipe.programs.actions import (
    COLLECTIVES,
    COMPUTES,
    RECEIVES,
    SENDS,
    Action,
    B,
    F,
    I,
    Kind,
    Rows,
    ScheduleError,
    W,
    check_size,
)

MAX_FAULTS = 30

# An action as a bare tuple, which is equal to it and much quicker to make.
Key = tuple[int, Kind, int | None]

# For each transfer: the step to the stage at the other end, and the kind that runs there.
PARTNER = {
    Kind.SEND_F: (1, Kind.RECV_F),
    Kind.RECV_F: (-1, Kind.SEND_F),
    Kind.SEND_B: (-1, Kind.RECV_B),
    Kind.RECV_B: (1, Kind.SEND_B),
}


def refuse(faults: Iterable[str]) -> None:
    """Raise all the faults as one error, if there are any."""
    if found := list(islice(faults, MAX_FAULTS + 1)):
        found[MAX_FAULTS:] = ["... and more."] * (len(found) > MAX_FAULTS)
        raise ScheduleError("\n  ".join(["The schedule is not valid (ranks and positions count from 0):", *found]))


class Graph:
    """A program's actions, numbered rank after rank.

    What an action needs from its own rank is checked here to stand before it. That leaves at most one action on
    another rank, `source[number]`, for the simulator to wait for.
    """

    def __init__(self, rows: Rows) -> None:
        self.actions = list(chain.from_iterable(rows))
        self.rank = [rank for rank, row in enumerate(rows) for _ in row]
        self.offsets = [0, *accumulate(map(len, rows))]
        self.number: dict[Key, int] = {action: n for n, action in enumerate(self.actions)}
        self.source: list[int | None] = [None] * len(self.actions)
        kinds = {action.kind for action in self.actions}
        self.forward_only = kinds.isdisjoint({B, I, W})
        self.has_transfers = not kinds <= COMPUTES | COLLECTIVES
        self.stages = 1 + max((action.stage for action in self.actions), default=0)
        self.microbatches = 1 + max((action.microbatch or 0 for action in self.actions), default=0)
        check_size(self.stages, self.microbatches)
        self.home = {a.stage: rank for a, rank in zip(self.actions, self.rank, strict=True) if a.kind is F}
        checks = [self._misplaced(), self._missing(), self._link()]
        if self.has_transfers:
            checks.append(self._unmatched())
        if kinds & COLLECTIVES:
            checks.append(self._senseless_collectives())
        refuse(chain(*checks))

    def place(self, n: int) -> str:
        return f"rank {self.rank[n]}, position {n - self.offsets[self.rank[n]]}"

    def describe(self, n: int) -> str:
        return f"{self.actions[n]} ({self.place(n)})"

    def crosses(self, stage: int, other: int) -> bool:
        """Whether both stages exist and are on different ranks."""
        return other in self.home and self.home.get(stage) != self.home[other]

    def backward(self, stage: int, microbatch: int | None) -> Key:
        """The action that yields the stage's input gradient."""
        whole = (stage, B, microbatch)
        return whole if whole in self.number else (stage, I, microbatch)

    def needs(self, action: Action) -> tuple[Key, ...]:
        """The actions that must have run before this one."""
        stage, kind, microbatch = action
        if kind is F:
            if self.has_transfers and self.crosses(stage, stage - 1):
                return (stage, Kind.RECV_F, microbatch), (stage - 1, Kind.SEND_F, microbatch)
            return ((stage - 1, F, microbatch),) if stage else ()
        if kind is W:
            return ((stage, I, microbatch),)
        if kind is I or kind is B:
            forward = (stage, F, microbatch)
            if self.has_transfers and self.crosses(stage, stage + 1):
                return forward, (stage, Kind.RECV_B, microbatch), (stage + 1, Kind.SEND_B, microbatch)
            return (forward, self.backward(stage + 1, microbatch)) if stage + 1 < self.stages else (forward,)
        if kind in SENDS:
            return ((stage, F, microbatch) if kind is Kind.SEND_F else self.backward(stage, microbatch),)
        if kind is Kind.WAIT_F:
            return (stage, Kind.SEND_F, microbatch), (stage + 1, F, microbatch)
        if kind is Kind.WAIT_B:
            return (stage, Kind.SEND_B, microbatch), self.backward(stage - 1, microbatch)
        return ()

    def _misplaced(self) -> Iterator[str]:
        for rank in sorted(set(range(len(self.offsets) - 1)) - set(self.home.values())):
            yield f"Rank {rank} runs no stage of its own."
        for n, action in enumerate(self.actions):
            if self.home.get(action.stage, self.rank[n]) != self.rank[n]:
                yield f"{self.describe(n)} is on the wrong rank: its stage runs on rank {self.home[action.stage]}."
            elif self.number[action] != n and action.kind not in (Kind.UNSHARD, Kind.RESHARD):
                yield f"{self.describe(n)} is doubled at {self.place(self.number[action])}."

    def _missing(self) -> Iterator[str]:
        has = self.number.__contains__
        for stage in range(self.stages):
            if stage not in self.home:
                yield f"No rank runs a forward of stage {stage}."
                continue
            lacks = f"Rank {self.home[stage]} lacks"
            transfers = [
                kind
                for kind, (step, _) in PARTNER.items()
                if self.has_transfers and self.crosses(stage, stage + step)
                if kind.endswith("F") or not self.forward_only
            ]
            for microbatch, kind in product(range(self.microbatches), (F, *transfers)):
                if not has((stage, kind, microbatch)):
                    yield f"{lacks} {Action(stage, kind, microbatch)}."
            for microbatch in range(0 if self.forward_only else self.microbatches):
                whole, *halves = keys = (stage, B, microbatch), (stage, I, microbatch), (stage, W, microbatch)
                found = tuple(map(has, keys))
                if found == (False, False, False):
                    yield f"{lacks} {Action(*whole)}, or {Action(*halves[0])} and {Action(*halves[1])}."
                elif not found[0] and found[1] != found[2]:
                    yield f"{lacks} {Action(*halves[found[1]])}."
                elif found[0] and (found[1] or found[2]):
                    half = self.describe(self.number[halves[not found[1]]])
                    yield f"{half} is doubled by {self.describe(self.number[whole])}: B is both I and W."

    def _link(self) -> Iterator[str]:
        for n, action in enumerate(self.actions):
            for key in self.needs(action):
                needed = self.number.get(key)
                if needed is None:
                    if key[1] in SENDS and action.kind not in COMPUTES:
                        yield f"{self.describe(n)} has no send to wait for."
                elif self.rank[needed] != self.rank[n]:
                    self.source[n] = needed
                elif needed > n:
                    yield f"{self.describe(n)} stands before {self.describe(needed)}, which it needs."

    def _unmatched(self) -> Iterator[str]:
        """NCCL has no tags: between two ranks, the nth send meets the nth receive."""
        links: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
        for n, (stage, kind, microbatch) in enumerate(self.actions):
            if kind in SENDS or kind in RECEIVES:
                step, other = PARTNER[kind]
                if not self.crosses(stage, stage + step) or (self.forward_only and kind.endswith("B")):
                    yield f"{self.describe(n)} has nothing to transfer to or from another rank."
                elif kind in SENDS and (receive := self.number.get((stage + step, other, microbatch))) is not None:
                    links[self.rank[n], self.rank[receive]].append((n, receive))
        for pairs in links.values():
            for (send, own), met in zip(pairs, sorted(receive for _, receive in pairs), strict=True):
                if own != met:
                    yield (
                        f"{self.describe(send)} would meet {self.describe(met)}, not {self.describe(own)}: "
                        "sends and receives between two ranks match in order. Reorder them, or leave all transfers out."
                    )
                    break

    def _senseless_collectives(self) -> Iterator[str]:
        whole = {action.stage: False for action in self.actions if action.kind in (Kind.UNSHARD, Kind.RESHARD)}
        reduced: dict[int, int] = {}
        for n, (stage, kind, _) in enumerate(self.actions):
            if kind is Kind.UNSHARD or kind is Kind.RESHARD:
                if whole[stage] == (kind is Kind.UNSHARD):
                    yield f"{self.describe(n)} finds its stage {'whole' if whole[stage] else 'sharded'} already."
                whole[stage] = kind is Kind.UNSHARD
            elif kind is Kind.REDUCE_GRAD:
                reduced[stage] = n
            elif kind in COMPUTES and not whole.get(stage, True):
                yield f"{self.describe(n)} needs {stage}UNSHARD before it."
                whole[stage] = True
            if (kind is W or kind is B) and stage in reduced:
                yield f"{self.describe(reduced.pop(stage))} stands before {self.describe(n)}, which it needs."
