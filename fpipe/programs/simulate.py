"""The simulator. It is also the checker: a program is free of deadlock if its simulation ends."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from itertools import pairwise
from typing import Any, Protocol, Self

from fpipe.programs.actions import FETCH, OFFLOAD, WAITS, B, F, I, R, ScheduleError, W
from fpipe.programs.charts import Span
from fpipe.programs.graph import Graph, refuse
from fpipe.programs.timeline import Timeline


class _Checked(Protocol):
    """A `Schedule`, which itself needs this module to check for deadlock."""

    @property
    def graph(self) -> Graph: ...


@dataclass(frozen=True)
class Costs:
    """The time and memory of one microbatch, with an entry per stage, in any units.

    Args:
        forward: The time of F.
        input_grad: The time of I.
        weight_grad: The time of W. B takes as long as I and W.
        held_after_forward: What a microbatch holds from its F.
        held_after_input_grad: What it holds from the end of its I until its W.
        latency: One number: the time that a value takes to another rank.
        held_before_recompute: What a microbatch holds from the end of its F until its R, if it has one; 0 by default.
        output_bytes: The size of the stage's output, and of its gradient; 0 by default.
        bandwidth: One number: the bytes that pass to another rank in a unit of time. None is no limit.
        gather: The time to gather the stage's sharded parameters; 0 by default.
        reduce: The time to reduce its gradients over the replicas; 0 by default.
        tied_sum: One number: the time to sum the gradients of tied leaves, which comes last.
    """

    forward: Sequence[float]
    input_grad: Sequence[float]
    weight_grad: Sequence[float]
    held_after_forward: Sequence[float]
    held_after_input_grad: Sequence[float]
    latency: float = 0
    held_before_recompute: Sequence[float] = ()
    _: KW_ONLY
    output_bytes: Sequence[float] = ()
    bandwidth: float | None = None
    gather: Sequence[float] = ()
    reduce: Sequence[float] = ()
    tied_sum: float = 0

    def __post_init__(self) -> None:
        if self.bandwidth == 0:
            raise ScheduleError("The bandwidth must be more than 0, or None for no limit.")
        numbers = ["latency", "tied_sum"] + ["bandwidth"] * (self.bandwidth is not None)
        for name in numbers:
            object.__setattr__(self, name, *amounts(name, [getattr(self, name)]))
        for field in (field for field in fields(self) if field.name not in (*numbers, "bandwidth")):
            values = amounts(field.name, getattr(self, field.name))
            if not values and field.default == ():
                values = (0,) * self.stages
            object.__setattr__(self, field.name, values)
            if len(values) != self.stages:
                raise ScheduleError(f"Costs has {self.stages} entries in forward, but {len(values)} in {field.name}.")

    @classmethod
    def uniform(
        cls,
        stages: int,
        forward: float = 1,
        input_grad: float = 1,
        weight_grad: float = 1,
        held_after_forward: float = 1,
        held_after_input_grad: float = 1,
        latency: float = 0,
        held_before_recompute: float = 0,
    ) -> Self:
        """The same costs for each of `stages` stages. The other arguments are those of `Costs`, as single numbers."""
        f, i, w, after_f, after_i = (
            [cost] * stages for cost in (forward, input_grad, weight_grad, held_after_forward, held_after_input_grad)
        )
        return cls(f, i, w, after_f, after_i, latency, [held_before_recompute] * stages)

    @property
    def stages(self) -> int:
        return len(self.forward)

    def delay(self, stage: int) -> float:
        """The time that a stage's output, or its gradient, takes to another rank."""
        return self.latency + self.output_bytes[stage] / self.bandwidth if self.bandwidth else self.latency


def amounts(name: str, values: Any) -> tuple[float, ...]:
    try:
        numbers = tuple(values)
    except TypeError:
        raise ScheduleError(f"{name} must be a list of numbers, not {values!r}.") from None
    for value in numbers:
        if not (hasattr(value, "__float__") and 0 <= value < math.inf):
            raise ScheduleError(f"{name} takes finite numbers from 0 up, not {value!r}.")
    return tuple(value if isinstance(value, int) else float(value) for value in numbers)


def simulate(schedule: _Checked, costs: Costs | None = None, *, scale: Sequence[float] | None = None) -> Timeline:
    """The timeline in which each rank runs its actions in order, each as early as it can.

    Transfers and collectives run beside the computes. A rank's gathers run in turn from time 0, and the reduction of a
    stage follows its last compute.

    Args:
        schedule: The `Schedule` to play.
        costs: The times and sizes. Each is 1 by default.
        scale: For each microbatch, a factor on its times and memory.

    >>> from fpipe import schedules
    >>> simulate(schedules.one_f_one_b(4, 8))
    <Timeline of 4 ranks: makespan 33, bubble 27.3%>
    """
    graph = schedule.graph
    costs, scale = fit(graph, costs, scale)
    starts, ends = run(graph, durations(graph, costs, scale), costs)
    spans = list(map(Span, graph.actions, starts, ends))
    rows = [spans[first:stop] for first, stop in pairwise(graph.offsets)]
    held = [list(_held(graph, row, costs, scale)) for row in rows]
    return Timeline(rows, held, graph.parents, max(_reduced_at(row, costs) for row in rows) + costs.tied_sum)


def fit(graph: Graph, costs: Costs | None, scale: Sequence[float] | None) -> tuple[Costs, Sequence[float]]:
    """The costs and scale, or their defaults, checked against the program's size."""
    costs = Costs.uniform(graph.stages) if costs is None else costs
    scale = [1] * graph.microbatches if scale is None else amounts("scale", scale)
    if costs.stages != graph.stages:
        raise ScheduleError(f"The schedule has {graph.stages} stages, but the costs are for {costs.stages}.")
    if len(scale) != graph.microbatches:
        raise ScheduleError(f"The schedule has {graph.microbatches} microbatches, but scale has {len(scale)} entries.")
    return costs, scale


def durations(graph: Graph, costs: Costs, scale: Sequence[float]) -> list[float]:
    times = {
        name: [kind.cost(costs, stage) if callable(kind.cost) else kind.cost for stage in range(graph.stages)]
        for name, kind in graph.kinds.items()
    }
    return [times[kind][stage] * scale[m or 0] if kind in times else 0 for stage, kind, m in graph.actions]


def run(graph: Graph, lengths: Sequence[float], costs: Costs | None = None) -> tuple[list[float], list[float]]:
    """The start and end of each action. Raises, with the cycle, if ranks wait for each other."""
    costs = costs or Costs.uniform(graph.stages)
    delays, gathered = list(map(costs.delay, range(graph.stages))), _gathered_at(graph, costs)
    starts: list[float] = [0] * len(lengths)
    ends: list[float] = [-1] * len(lengths)
    cursors, stops = graph.offsets[:-1], graph.offsets[1:]
    runnable = list(range(len(cursors)))
    waiting: dict[int, list[int]] = {}
    while runnable:
        rank = runnable.pop()
        n = cursors[rank]
        now = ends[n - 1] if n > graph.offsets[rank] else 0
        while n < stops[rank]:
            stage, kind, _ = graph.actions[n]
            if (source := graph.source[n]) is not None:
                if ends[source] < 0:
                    waiting.setdefault(source, []).append(rank)
                    break
                arrival = ends[source] + delays[min(stage, graph.actions[source].stage)]
                now = max(now, starts[source] if kind in WAITS else arrival)
            starts[n] = now = max(now, gathered[stage]) if kind is F else now
            ends[n] = now = now + lengths[n]
            if n in waiting:
                runnable += waiting.pop(n)
            n += 1
        cursors[rank] = n
    refuse(_cycles(graph, {rank: (cursors[rank], source) for source, ranks in waiting.items() for rank in ranks}))
    return starts, ends


def _gathered_at(graph: Graph, costs: Costs) -> dict[int, float]:
    times, busy_until = {}, [0.0] * len(graph.offsets)
    for stage, rank in sorted(graph.home.items()):
        times[stage] = busy_until[rank] = busy_until[rank] + costs.gather[stage]
    return times


def _reduced_at(row: Sequence[Span], costs: Costs) -> float:
    last, time = {action.stage: end for action, _, end in row if action.is_compute}, 0.0
    for stage in sorted(last, key=last.__getitem__):
        time = max(time, last[stage]) + costs.reduce[stage]
    return time


def _cycles(graph: Graph, blocked: dict[int, tuple[int, int]]) -> Iterator[str]:
    """Describe each cycle, given each blocked rank's next action and the action that it waits for."""
    while blocked:
        rank, path = min(blocked), {}
        while rank in blocked:
            path[rank] = blocked.pop(rank)
            rank = graph.rank[path[rank][1]]
        if rank in path:
            yield "Deadlock. These wait for each other in a cycle:" + "".join(
                f"\n    {graph.describe(n)} waits for {graph.describe(source)}"
                for n, source in list(path.values())[list(path).index(rank) :]
            )


def _held(graph: Graph, row: Sequence[Span], costs: Costs, scale: Sequence[float]) -> Iterator[float]:
    """The memory that a rank holds during each span. What a backward leaves takes the place of what it uses up."""
    whole, nothing = costs.held_after_forward, [0] * costs.stages
    after: dict[str, Sequence[float]] = {F: whole, R: whole, FETCH: whole, I: costs.held_after_input_grad}
    after |= dict.fromkeys((B, W, OFFLOAD), nothing)
    sizes: dict[tuple[int, int | None], float] = {}
    held: float = 0
    for (stage, kind, microbatch), _, _ in row:
        if kind not in after:
            yield held
            continue
        before, factor = sizes.get((stage, microbatch), 0), scale[microbatch or 0]
        yield held - before + whole[stage] * factor if kind in (F, R, FETCH) else held
        if not graph.forward_only:
            column = (
                costs.held_before_recompute if kind is F and (stage, R, microbatch) in graph.number else after[kind]
            )
            sizes[stage, microbatch] = column[stage] * factor
            held += sizes[stage, microbatch] - before
