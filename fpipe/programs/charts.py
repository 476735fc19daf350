"""Rows of timed actions, ready to draw, and their picture as SVG."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import NamedTuple

from fpipe.programs.actions import COLLECTIVES, Action, B, F, I, Kind, R, W

# A light and a dark shade for each compute. A rank's stages take them in turn.
_FILLS: Mapping[str, tuple[str, str]] = {
    F: ("#9ecbf5", "#2a6cb5"),
    B: ("#a5dba0", "#2f7d3a"),
    I: ("#ffd08a", "#b85f00"),
    W: ("#d7bdf0", "#7a4aab"),
    R: ("#f5b5b0", "#b5392e"),
}
_OWN_FILLS = "#d9d9d9", "#555555"  # for the other kinds
MARKS: Mapping[str, str] = {Kind.UNSHARD: "U", Kind.RESHARD: "R", Kind.REDUCE_GRAD: "G"}
_LEFT, _ROW, _ARC = 56, 22, 14  # Pixels.


class Span(NamedTuple):
    action: Action
    start: float
    end: float


class Chart(NamedTuple):
    caption: str
    rows: Sequence[Sequence[Span]]  # from time 0
    parents: Mapping[int, int]  # of the microbatches that have one


def svg(charts: Sequence[Chart], width: int) -> str:
    """A bar per compute, with its microbatch. Below a row, grey marks are transfers and letters are collectives.

    Arcs join parents to their children.
    """
    scale = (width - _LEFT - 24) / extent(charts)[0]
    parts, y = [], 6
    for caption, rows, parents in charts:
        parts.append(_text(6, y + 14, caption, 'font-size="13"'))
        y += _ROW + _ARC * bool(parents)
        parts += _arcs(rows[0], parents, y, scale)
        for rank, row in enumerate(rows):
            parts += [_text(6, y + 15, f"rank {rank}"), *_svg_row(row, y, scale)]
            y += _ROW + (2 if all(span.action.is_compute for span in row) else 18)
        y += 8
    legend = {F: "F forward", B: "B backward", I: "I input gradient", W: "W weight gradient"}
    for n, (kind, name) in enumerate(legend.items()):
        parts += _legend(_LEFT + 140 * n, y, _FILLS[kind], name)
    kinds = {span.action.kind for chart in charts for row in chart.rows for span in row}
    if kinds & COLLECTIVES:
        parts.append(_text(_LEFT + 580, y + 10, "U unshard, R reshard, G reduce gradient"))
    if R in kinds:
        y += 18
        parts += _legend(_LEFT, y, _FILLS[R], "R forward again")
    if own := sorted(kind for kind in kinds if Action(0, kind).is_compute and kind not in _FILLS):
        y += 18
        parts += _legend(_LEFT, y, _OWN_FILLS, ", ".join(own))
    size = f'width="{width}" height="{y + 20}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width} {y + 20}"'
    return "\n".join(
        [f'{head} font-family="sans-serif" font-size="11">', f'<rect {size} fill="#fff"/>', *parts, "</svg>"]
    )


def extent(charts: Sequence[Chart]) -> tuple[float, float]:
    """The latest end, and the length of the shortest compute that takes time."""
    spans = [span for chart in charts for row in chart.rows for span in row]
    lengths = (end - start for action, start, end in spans if action.is_compute and end > start)
    return max((span.end for span in spans), default=0) or 1, min(lengths, default=1)


def shaded(row: Sequence[Span]) -> Iterator[tuple[Span, int]]:
    shade = {stage: n % 2 for n, stage in enumerate(sorted({span.action.stage for span in row}))}
    return ((span, shade[span.action.stage]) for span in row)


def _svg_row(row: Sequence[Span], y: int, scale: float) -> Iterator[str]:
    mark = 0.0
    for (action, start, end), dark in shaded(row):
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
            yield _text(mark, y + _ROW + 14, MARKS[action.kind], 'font-size="10" fill="#c22"')


def _arcs(row: Sequence[Span], parents: Mapping[int, int], y: int, scale: float) -> Iterator[str]:
    """Above the row, a line from each parent's first forward to each child's."""
    middles = {a.microbatch: _LEFT + (start + end) / 2 * scale for a, start, end in reversed(row) if a.kind is F}
    for child, parent in parents.items():
        if child in middles and parent in middles:
            left, right = middles[parent], middles[child]
            top = y - min(2 * _ARC, 8 + (right - left) / 6)
            yield (
                f'<path d="M{left:.1f} {y} Q{(left + right) / 2:.1f} {top:.1f} {right:.1f} {y}" fill="none" '
                f'stroke="#333"><title>{parent} is the parent of {child}</title></path>'
            )


def _legend(x: int, y: int, fills: Sequence[str], name: str) -> list[str]:
    return [*(_bar(x + 10 * dark, y, 10, 12, fill) for dark, fill in enumerate(fills)), _text(x + 25, y + 10, name)]


def _bar(x: float, y: int, width: float, height: int, fill: str, tip: str = "") -> str:
    return f'<rect x="{x:.2f}" y="{y}" width="{width:.2f}" height="{height}" fill="{fill}"><title>{tip}</title></rect>'


def _text(x: float, y: int, text: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(text)}</text>'
