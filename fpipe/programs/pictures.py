"""Timelines drawn for the terminal, as SVG and for Perfetto.

Each function takes a schedule, a timeline, or a dict of them by title. Those of a dict share one time axis.
"""

import json
import shutil
import sys
import textwrap
from collections.abc import Mapping

from fpipe.programs import charts
from fpipe.programs.actions import COLLECTIVES, B, F, I, R, W
from fpipe.programs.schedule import Schedule
from fpipe.programs.simulate import simulate
from fpipe.programs.timeline import Timeline

Drawable = Schedule | Timeline | Mapping[str, Schedule | Timeline]

# A light and a dark colour for each compute. A rank's stages take them in turn.
_ANSI: Mapping[str, tuple[int, int]] = {F: (153, 25), B: (151, 28), I: (222, 130), W: (183, 97), R: (217, 124)}
_OWN_ANSI = 252, 240  # for the other kinds


def terminal(drawn: Drawable, *, width: int | None = None, color: bool | None = None) -> str:
    """A line per rank. Every other stage of a rank is darker and in lower case.

    Args:
        drawn: A schedule, a timeline, or a dict of them by title.
        width: The most columns. By default, the terminal's.
        color: Whether to use colours. By default, if the output is a terminal.
    """
    parts = [timeline.chart(title) for title, timeline in _timelines(drawn).items()]
    color = sys.stdout.isatty() if color is None else color
    margin = len(f"rank {max(len(part.rows) for part in parts) - 1} ")
    room = max(1, (width or shutil.get_terminal_size((120, 24)).columns) - margin)
    length, shortest = charts.extent(parts)
    scale = min(room / length, 4 / shortest)
    if scale * shortest >= 1:  # Whole columns for the shortest compute, so that equal computes look equal.
        scale = int(scale * shortest + 1e-9) / shortest
    lines = []
    for caption, rows, parents in parts:
        lines.append(caption)
        if parents:
            pairs = " ".join(f"{parent}>{child}" for child, parent in parents.items())
            lines.append(textwrap.shorten(f"parent>child: {pairs}", max(room + margin, 24)))
        for rank, row in enumerate(rows):
            line, column, marks = "", 0, ""
            for (action, start, end), dark in charts.shaded(row):
                _, kind, microbatch = action
                first, stop = max(column, round(start * scale)), round(end * scale)
                if kind in COLLECTIVES:
                    marks = marks.ljust(first) + charts.MARKS[kind]
                elif action.is_compute and kind not in _ANSI and stop <= first:
                    marks = marks.ljust(first) + "+"
                elif action.is_compute and stop > first:
                    label = f"{kind.lower() if dark else kind}{microbatch}"
                    label = (label if len(label) <= stop - first else label[0]).ljust(stop - first)
                    if color:
                        label = (
                            f"\x1b[48;5;{_ANSI.get(kind, _OWN_ANSI)[dark]};38;5;{231 if dark else 16}m{label}\x1b[0m"
                        )
                    line, column = line + "." * (first - column) + label, stop
            lines.append(f"rank {rank}".ljust(margin) + line.rstrip())
            if marks:
                lines.append(" " * margin + marks)
        lines.append("")
    return "\n".join(lines[:-1])


def svg(drawn: Drawable, *, width: int = 960) -> str:
    """An image of `drawn`, `width` pixels wide. Below a row, grey marks are transfers and letters are collectives."""
    return charts.svg([timeline.chart(title) for title, timeline in _timelines(drawn).items()], width)


def perfetto(drawn: Drawable, *, unit: float = 1.0) -> str:
    """A trace of `drawn` for ui.perfetto.dev: a process per timeline, a thread per rank. `unit` is in seconds."""
    events, nanos = [], unit * 1e9
    for pid, (title, timeline) in enumerate(_timelines(drawn).items(), 1):
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": title or "schedule"}})
        _, rows, parents = timeline.chart()
        for rank, row in enumerate(rows):
            thread = {"pid": pid, "tid": len(events)}
            events.append({"ph": "M", "name": "thread_name", **thread, "args": {"name": f"rank {rank}"}})
            for action, start, end in row:
                first, last = round(start * nanos), round(end * nanos)  # Rounded alike, so neighbours never overlap.
                times = {"ts": first / 1000, "dur": (last - first) / 1000}
                parent = None if action.microbatch is None else parents.get(action.microbatch)
                family = {} if parent is None else {"args": {"parent": parent}}
                events.append({"ph": "X", "name": str(action), "cat": action.kind, **thread, **times, **family})
    return json.dumps({"traceEvents": events})


def _timelines(drawn: Drawable) -> dict[str, Timeline]:
    items = drawn if isinstance(drawn, Mapping) else {"": drawn}
    return {str(title): simulate(item) if isinstance(item, Schedule) else item for title, item in items.items()}
