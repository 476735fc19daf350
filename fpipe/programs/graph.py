"""What each action waits for, and every fault that shows without running the program."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, chain, islice, product

from fpipe.programs.actions import (
    COLLECTIVES,
    FETCH,
    OFFLOAD,
    Action,
    B,
    F,
    I,
    Kind,
    R,
    Rows,
    ScheduleError,
    W,
    check_size,
)
from fpipe.programs.forests import checked_parents
from fpipe.programs.kinds import (
    BACKWARD,
    CARRY,
    FLOW_OF_NAME,
    FLOW_OF_TRANSFER,
    FLOWS,
    INPUT_GRAD,
    PAST,
    ActionKind,
    Flow,
    Value,
    value_of,
)

MAX_FAULTS = 30

# An action as a bare tuple, which is equal to it and much quicker to make.
BareAction = tuple[int, str, int | None]


def refuse(faults: Iterable[str]) -> None:
    """Raise all the faults as one error, if there are any."""
    if found := list(islice(faults, MAX_FAULTS + 1)):
        found[MAX_FAULTS:] = ["... and more."] * (len(found) > MAX_FAULTS)
        raise ScheduleError("\n  ".join(["The schedule is not valid (ranks and positions count from 0):", *found]))


class Graph:
    """A program's actions, numbered rank after rank.

    What an action needs from its own rank is checked here to stand before it. That leaves at most one action on
    another rank, `source[number]`, for the simulator to wait for. `flow[number]` is what comes from there.
    """

    def __init__(
        self, rows: Rows, kinds: Mapping[str, ActionKind], parents: Iterable[int | None] | None = None
    ) -> None:
        self.kinds = kinds
        self.actions = list(chain.from_iterable(rows))
        self.rank = [rank for rank, row in enumerate(rows) for _ in row]
        self.offsets = [0, *accumulate(map(len, rows))]
        self.number: dict[BareAction, int] = {action: n for n, action in enumerate(self.actions)}
        self.source: list[int | None] = [None] * len(self.actions)
        self.flow: dict[int, Flow] = {}
        present = {action.kind for action in self.actions}
        self.forward_only = present.isdisjoint({B, I, W})
        self.has_transfers = not present.isdisjoint(FLOW_OF_TRANSFER)
        self.stages = 1 + max((action.stage for action in self.actions), default=0)
        self.microbatches = 1 + max((action.microbatch or 0 for action in self.actions), default=0)
        check_size(self.stages, self.microbatches)
        self.parents = checked_parents(parents, self.microbatches)
        self.home = {a.stage: rank for a, rank in zip(self.actions, self.rank, strict=True) if a.kind is F}
        self._writers = _kinds_by_value(kinds, "writes")
        self._users = _kinds_by_value(kinds, "uses_up")
        checks = [self._misplaced(), self._missing(), self._link(), self._before_their_turn()]
        if self.has_transfers:
            checks.append(self._unmatched())
        if present & COLLECTIVES:
            checks.append(self._senseless_collectives())
        refuse(chain(*checks))

    def place(self, n: int) -> str:
        return f"rank {self.rank[n]}, position {n - self.offsets[self.rank[n]]}"

    def describe(self, n: int) -> str:
        return f"{self.actions[n]} ({self.place(n)})"

    def crosses(self, stage: int, other: int) -> bool:
        """Whether both stages exist and are on different ranks."""
        return other in self.home and self.home.get(stage) != self.home[other]

    def writer(self, value: Value) -> int | None:
        """The action that writes a value."""
        return self._first(self._writers[value[0]], *value[1:])

    def _first(self, kinds: Iterable[str], stage: int, microbatch: int | None) -> int | None:
        for kind in kinds:
            if (n := self.number.get((stage, kind, microbatch))) is not None:
                return n
        return None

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
                for flow in (FLOWS if self.has_transfers else ())
                for kind, other in ((flow.send, stage + flow.step), (flow.receive, stage - flow.step))
                if self._travels(flow, stage, other)
            ]
            for microbatch, kind in product(range(self.microbatches), (F, *transfers)):
                if not has((stage, kind, microbatch)):
                    yield f"{lacks} {Action(stage, kind, microbatch)}."
            for microbatch in range(0 if self.forward_only else self.microbatches):
                if (offload := self.number.get((stage, OFFLOAD, microbatch))) is not None:
                    if has((stage, R, microbatch)):
                        yield f"{self.describe(offload)} has nothing to move: {stage}R{microbatch} recomputes it."
                    elif not has((stage, FETCH, microbatch)):
                        yield f"{lacks} {Action(stage, FETCH, microbatch)}."
                whole, *halves = keys = (stage, B, microbatch), (stage, I, microbatch), (stage, W, microbatch)
                found = tuple(map(has, keys))
                if found == (False, False, False):
                    yield f"{lacks} {Action(*whole)}, or {Action(*halves[0])} and {Action(*halves[1])}."
                elif not found[0] and found[1] != found[2]:
                    yield f"{lacks} {Action(*halves[found[1]])}."
                elif found[0] and (found[1] or found[2]):
                    half = self.describe(self.number[halves[not found[1]]])
                    yield f"{half} is doubled by {self.describe(self.number[whole])}: B is both I and W."

    def _travels(self, flow: Flow, stage: int, other: int) -> bool:
        return self.crosses(stage, other) and not (self.forward_only and flow is BACKWARD)

    def _link(self) -> Iterator[str]:
        needs = {name: [need for need in kind.needs if need != PAST] for name, kind in self.kinds.items()}
        for n, action in enumerate(self.actions):
            if flow := FLOW_OF_TRANSFER.get(action.kind):
                yield from self._link_transfer(n, flow)
            for name in needs.get(action.kind, ()):
                if flow := FLOW_OF_NAME.get(name):
                    yield from self._link_to_neighbour(n, flow)
                else:
                    yield from self._link_within_stage(n, name)

    def _link_within_stage(self, n: int, name: str) -> Iterator[str]:
        stage, kind, microbatch = self.actions[n]
        writer = self.writer((name, stage, microbatch))
        if fault := self._order(writer, n):
            yield fault
        if kind in (B, I, W):  # What these lack is reported as missing.
            return
        if writer is None:
            yield f"{self.describe(n)} needs {name!r}, which no action writes for its stage and microbatch."
        users = [self._first([user], stage, microbatch) for user in self._users[name]]
        for flow in FLOWS:
            if flow.name == name and not self.crosses(stage, stage + flow.step):
                users.append(self._first(self._users[flow.name_there], stage + flow.step, microbatch))
        for user in users:
            if user is not None and user < n:
                yield f"{self.describe(n)} stands after {self.describe(user)}, which uses up its {name!r}."

    def _link_to_neighbour(self, n: int, flow: Flow) -> Iterator[str]:
        stage, _, microbatch = action = self.actions[n]
        value = value_of(flow.name_there, action)
        if self.has_transfers and self.crosses(stage, value[1]):
            needed = [
                self.number.get(key) for key in ((stage, flow.receive, microbatch), (value[1], flow.send, microbatch))
            ]
        else:
            needed = [self.writer(value)]
        yield from filter(None, [self._order(other, n) for other in needed])
        if self.source[n] is not None:
            self.flow[n] = flow

    def _before_their_turn(self) -> Iterator[str]:
        """A child reads its parent's carry, and the parent's backward needs the gradient of that."""
        children = [(child, parent) for child, parent in enumerate(self.parents) if parent is not None]
        for stage, (child, parent) in product(range(self.stages), children):
            for name, first, second in (CARRY, parent, child), (INPUT_GRAD, child, parent):
                needed, n = self.writer((name, stage, first)), self.writer((name, stage, second))
                if needed is not None and n is not None and needed > n:
                    yield (
                        f"{self.describe(n)} stands before {self.describe(needed)}, which it needs: microbatch "
                        f"{parent} is the parent of {child}."
                    )

    def _link_transfer(self, n: int, flow: Flow) -> Iterator[str]:
        stage, kind, microbatch = action = self.actions[n]
        needed = []
        if kind is flow.send:
            needed = [self.writer(flow.carried(action))]
        elif kind is flow.wait:
            reader = self._first(self._users[flow.name_there], stage + flow.step, microbatch)
            needed = [self.number.get((stage, flow.send, microbatch)), reader]
            if needed[0] is None:
                yield f"{self.describe(n)} has no send to wait for."
        yield from filter(None, [self._order(other, n) for other in needed])

    def _order(self, needed: int | None, n: int) -> str | None:
        """Note that action `n` needs another, and return the fault if it stands before that one."""
        if needed is None:
            return None
        if self.rank[needed] != self.rank[n]:
            self.source[n] = needed
        elif needed > n:
            return f"{self.describe(n)} stands before {self.describe(needed)}, which it needs."
        return None

    def _unmatched(self) -> Iterator[str]:
        """NCCL has no tags: between two ranks, the nth send meets the nth receive."""
        links: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
        for n, (stage, kind, microbatch) in enumerate(self.actions):
            if (flow := FLOW_OF_TRANSFER.get(kind)) and kind is not flow.wait:
                other = stage + flow.step if kind is flow.send else stage - flow.step
                if not self._travels(flow, stage, other):
                    yield f"{self.describe(n)} has nothing to transfer to or from another rank."
                elif kind is flow.send and (receive := self.number.get((other, flow.receive, microbatch))) is not None:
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
            elif kind in self.kinds and not whole.get(stage, True):
                yield f"{self.describe(n)} needs {stage}UNSHARD before it."
                whole[stage] = True
            if kind in self.kinds and stage in reduced:
                yield f"{self.describe(reduced.pop(stage))} stands before {self.describe(n)}, which it needs."


def _kinds_by_value(kinds: Mapping[str, ActionKind], field: str) -> Mapping[str, list[str]]:
    found = defaultdict(list)
    for kind in kinds.values():
        for name in getattr(kind, field):
            found[name].append(kind.name)
    return found
