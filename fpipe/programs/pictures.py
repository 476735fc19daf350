"""Timelines drawn for the terminal, as SVG and for Perfetto.

Each function takes a schedule, a timeline, or a dict of them by title. Those of a dict share one time axis.
"""

import json
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from html import escape

from fpipe.programs.actions import COLLECTIVES, B, F, I, Kind, W
from fpipe.programs.schedule import Schedule
from fpipe.programs.simulate import simulate
from fpipe.programs.timeline import Span, Timeline

Drawable = Schedule | Timeline | Mapping[str, Schedule | Timeline]

# A light and a dark shade for each compute, as SVG and as terminal colours. A rank's stages take them in turn.
_FILLS: Mapping[str, tuple[str, str]] = {
    F: ("#9ecbf5", "#2a6cb5"),
    B: ("#a5dba0", "#2f7d3a"),
    I: ("#ffd08a", "#b85f00"),
    W: ("#d7bdf0", "#7a4aab"),
}
_ANSI: Mapping[str, tuple[int, int]] = {F: (153, 25), B: (151, 28), I: (222, 130), W: (183, 97)}
_OWN_FILLS, _OWN_ANSI = ("#d9d9d9", "#555555"), (252, 240)  # for the user's kinds
_MARKS: Mapping[str, str] = {Kind.UNSHARD: "U", Kind.RESHARD: "R", Kind.REDUCE_GRAD: "G"}
_LEFT, _ROW = 56, 22  # Pixels.


def terminal(drawn: Drawable, *, width: int | None = None, color: bool | None = None) -> str:
    """A line per rank, at most `width` wide. Every other stage of a rank is darker and in lower case."""
    timelines = _timelines(drawn)
    color = sys.stdout.isatty() if color is None else color
    margin = len(f"rank {max(len(t.rows) for t in timelines.values()) - 1} ")
    room = max(1, (width or shutil.get_terminal_size((120, 24)).columns) - margin)
    length, shortest = _extent(timelines)
    scale = min(room / length, 4 / shortest)
    if scale * shortest >= 1:  # Whole columns for the shortest compute, so that equal computes look equal.
        scale = int(scale * shortest + 1e-9) / shortest
    lines = []
    for title, timeline in timelines.items():
        lines.append(_caption(title, timeline))
        for rank, row in enumerate(timeline.rows):
            line, column, marks = "", 0, ""
            for (action, start, end), dark in _shaded(row):
                _, kind, microbatch = action
                first, stop = max(column, round(start * scale)), round(end * scale)
                if kind in COLLECTIVES:
                    marks = marks.ljust(first) + _MARKS[kind]
                elif not isinstance(kind, Kind) and stop <= first:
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
    """A bar per compute, with its microbatch. Below a row, grey marks are transfers and letters are collectives."""
    timelines = _timelines(drawn)
    scale = (width - _LEFT - 24) / _extent(timelines)[0]
    parts, y = [], 6
    for title, timeline in timelines.items():
        parts.append(_text(6, y + 14, _caption(title, timeline), 'font-size="13"'))
        y += _ROW
        for rank, row in enumerate(timeline.rows):
            parts += [_text(6, y + 15, f"rank {rank}"), *_svg_row(row, y, scale)]
            y += _ROW + (2 if all(span.action.is_compute for span in row) else 18)
        y += 8
    legend = {F: "F forward", B: "B backward", I: "I input gradient", W: "W weight gradient"}
    for n, (kind, name) in enumerate(legend.items()):
        parts += _legend(_LEFT + 140 * n, y, _FILLS[kind], name)
    kinds = {span.action.kind for timeline in timelines.values() for row in timeline.rows for span in row}
    if kinds & COLLECTIVES:
        parts.append(_text(_LEFT + 580, y + 10, "U unshard, R reshard, G reduce gradient"))
    if own := sorted(kind for kind in kinds if not isinstance(kind, Kind)):
        y += 18
        parts += _legend(_LEFT, y, _OWN_FILLS, ", ".join(own))
    size = f'width="{width}" height="{y + 20}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width} {y + 20}"'
    return "\n".join(
        [f'{head} font-family="sans-serif" font-size="11">', f'<rect {size} fill="#fff"/>', *parts, "</svg>"]
    )


def perfetto(drawn: Drawable, *, unit: float = 1.0) -> str:
    """A trace for ui.perfetto.dev, with a process per timeline and a thread per rank. `unit` is in seconds."""
    events, nanos = [], unit * 1e9
    for pid, (title, timeline) in enumerate(_timelines(drawn).items(), 1):
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": title or "schedule"}})
        for rank, row in enumerate(timeline.rows):
            thread = {"pid": pid, "tid": len(events)}
            events.append({"ph": "M", "name": "thread_name", **thread, "args": {"name": f"rank {rank}"}})
            for action, start, end in row:
                first, last = round(start * nanos), round(end * nanos)  # Rounded alike, so neighbours never overlap.
                times = {"ts": first / 1000, "dur": (last - first) / 1000}
                events.append({"ph": "X", "name": str(action), "cat": action.kind, **thread, **times})
    return json.dumps({"traceEvents": events})


def _timelines(drawn: Drawable) -> dict[str, Timeline]:
    """The timelines by title, each moved to begin at time 0."""
    timelines = {}
    for title, item in (drawn if isinstance(drawn, Mapping) else {"": drawn}).items():
        timeline = simulate(item) if isinstance(item, Schedule) else item
        zero = min((span.start for row in timeline.rows for span in row), default=0)
        rows = [[Span(action, start - zero, end - zero) for action, start, end in row] for row in timeline.rows]
        timelines[str(title)] = Timeline(rows, timeline.memory)
    return timelines


def _extent(timelines: dict[str, Timeline]) -> tuple[float, float]:
    """The latest end, and the length of the shortest compute that takes time."""
    spans = [span for timeline in timelines.values() for row in timeline.rows for span in row]
    lengths = (end - start for action, start, end in spans if action.is_compute and end > start)
    return max((span.end for span in spans), default=0) or 1, min(lengths, default=1)


def _caption(title: str, timeline: Timeline) -> str:
    memory = f", peak memory {max(timeline.peak_memory):g}" if timeline.peak_memory else ""
    title = "".join(character if character.isprintable() else " " for character in title)
    return f"{title}{': ' if title else ''}makespan {timeline.makespan:g}, bubble {timeline.bubble:.1%}{memory}"


def _shaded(row: Sequence[Span]) -> Iterator[tuple[Span, int]]:
    shade = {stage: n % 2 for n, stage in enumerate(sorted({span.action.stage for span in row}))}
    return ((span, shade[span.action.stage]) for span in row)


def _svg_row(row: Sequence[Span], y: int, scale: float) -> Iterator[str]:
    mark = 0.0
    for (action, start, end), dark in _shaded(row):
        x, length, tip = _LEFT + start * scale, (end - start) * scale, f"{action}: {start:g} to {end:g}"
        if action.is_compute:
            yield _bar(x, y, max(length - 0.6, length / 2) or 1, _ROW, _FILLS.get(action.kind, _OWN_FILLS)[dark], tip)
            if length >= 6.5 * len(label := str(action.microbatch)):
                style = f'text-anchor="middle" pointer-events="none" fill="{"#fff" if dark else "#000"}"'
                yield _text(x + length / 2, y + 15, label, style)
        else:
            yield _bar(x - 1, y + _ROW + 1, length + 2, 3, "#c22" if action.kind in COLLECTIVES else "#888", tip)
        if action.kind in COLLECTIVES:
            mark = max(x - 3, mark + 8)
            yield _text(mark, y + _ROW + 14, _MARKS[action.kind], 'font-size="10" fill="#c22"')


def _legend(x: int, y: int, fills: Sequence[str], name: str) -> list[str]:
    return [*(_bar(x + 10 * dark, y, 10, 12, fill) for dark, fill in enumerate(fills)), _text(x + 25, y + 10, name)]


def _bar(x: float, y: int, width: float, height: int, fill: str, tip: str = "") -> str:
    return f'<rect x="{x:.2f}" y="{y}" width="{width:.2f}" height="{height}" fill="{fill}"><title>{tip}</title></rect>'


def _text(x: float, y: int, text: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(text)}</text>'
