"""When each action ran, whether simulated or measured."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fpipe.programs.charts import Chart, Span, svg


class Memory(NamedTuple):
    """The bytes on one rank's device, by kind, when it is fullest.

    Args:
        parameters: Its leaves, or its shards of them, and the state.
        gradients: Their sums, which have at least 32 bits. A plan with an optimizer adds those of the last step.
        optimizer: The optimizer's state.
        other: The batch, and what else was on the device.
        gathered: Whole copies of sharded leaves.
        activations: What microbatches hold between actions, carries included.
        in_flight: Outputs and their gradients, on their way between slots.
        temporaries: What one action takes only while it runs.
        update: What the optimizer's update takes, when the four kinds before this are gone.
    """

    parameters: float = 0
    gradients: float = 0
    optimizer: float = 0
    other: float = 0
    gathered: float = 0
    activations: float = 0
    in_flight: float = 0
    temporaries: float = 0
    update: float = 0

    @property
    def peak(self) -> float:
        """The most that the device holds at once."""
        step = self.gathered + self.activations + self.in_flight + self.temporaries
        return self.parameters + self.gradients + self.optimizer + self.other + max(step, self.update)


@dataclass(frozen=True, repr=False)
class Timeline:
    """When each action ran. The figures count computes only.

    Args:
        rows: For each rank, its spans: `(action, start, end)`.
        memory: For each rank, what it holds during each span, if that is known.
        parents: For each microbatch, its parent or None.
        end: When the simulated step ends, with its gathers, reductions and the sum of tied gradients.
        usage: For each rank, its bytes by kind, if they were measured.
    """

    rows: Sequence[Sequence[Span]]
    memory: Sequence[Sequence[float]] | None = None
    parents: Sequence[int | None] = ()
    end: float | None = None
    usage: Sequence[Memory] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "rows", tuple(map(tuple, self.rows)))
        if self.memory is not None:
            object.__setattr__(self, "memory", tuple(map(tuple, self.memory)))

    @cached_property
    def _computes(self) -> list[list[Span]]:
        return [[span for span in row if span.action.is_compute] for row in self.rows]

    @cached_property
    def busy(self) -> tuple[float, ...]:
        """The time that each rank computes for."""
        return tuple(sum(end - start for _, start, end in row) for row in self._computes)

    @cached_property
    def makespan(self) -> float:
        """From the first compute on any rank to the end of the last."""
        rows = [row for row in self._computes if row]
        return max((row[-1].end for row in rows), default=0) - min((row[0].start for row in rows), default=0)

    @cached_property
    def span(self) -> float:
        """The longest time that one rank takes from its own first compute to the end of its last."""
        return max((row[-1].end - row[0].start for row in self._computes if row), default=0)

    @property
    def bubble(self) -> float:
        """The share of the makespan for which the average rank is idle."""
        return self._idle(self.makespan)

    @property
    def span_bubble(self) -> float:
        """The Zero Bubble paper's rate: the idle share of `span`, as if consecutive steps overlapped."""
        return self._idle(self.span)

    @cached_property
    def peak_memory(self) -> tuple[float, ...]:
        """The most that each rank holds at once, or nothing if memory is not known."""
        return tuple(max(row, default=0) for row in self.memory or ())

    def chart(self, title: str = "") -> Chart:
        """The spans, moved to begin at time 0, under a caption with the `title` and the main figures."""
        zero = min((span.start for row in self.rows for span in row), default=0)
        rows = [[Span(action, start - zero, end - zero) for action, start, end in row] for row in self.rows]
        memory = f", peak memory {max(self.peak_memory):g}" if self.peak_memory else ""
        title = "".join(character if character.isprintable() else " " for character in title)
        caption = f"{title}{': ' if title else ''}makespan {self.makespan:g}, bubble {self.bubble:.1%}{memory}"
        return Chart(caption, rows, {child: parent for child, parent in enumerate(self.parents) if parent is not None})

    def _idle(self, length: float) -> float:
        return max(0.0, 1 - sum(self.busy) / (len(self.rows) * length)) if length else 0.0

    def __repr__(self) -> str:
        return f"<Timeline of {len(self.rows)} ranks: makespan {self.makespan:g}, bubble {self.bubble:.1%}>"

    def _repr_svg_(self) -> str | None:
        """The picture that a notebook shows, unless it is so large that it would stall the page."""
        return svg([self.chart()], 960) if sum(map(len, self.rows)) <= 20_000 else None
