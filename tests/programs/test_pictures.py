import json
import re
import runpy
from pathlib import Path
from xml.etree import ElementTree

import pytest

from fpipe import schedules
from fpipe.programs import pictures
from fpipe.programs.charts import Span
from fpipe.programs.lower import lower
from fpipe.programs.schedule import Schedule
from fpipe.programs.simulate import Costs, simulate
from fpipe.programs.timeline import Timeline

SMALL = schedules.one_f_one_b(2, 2)
SHARDED = Schedule(lower(schedules.zbv(2, 3), sharded=True))
# As a clock would give it: it starts late, has no memory, and here takes twice as long as predicted.
MEASURED = Timeline(
    [[Span(a, 500 + 2 * start, 500 + 2 * end) for a, start, end in row] for row in simulate(SMALL).rows]
)


def bars(svg):
    """Each action's name with the left edge and width of its bar."""
    rects = [rect for rect in ElementTree.fromstring(svg).findall("{*}rect") if rect.findtext("{*}title")]
    return [(r.findtext("{*}title").split(":")[0], float(r.get("x")), float(r.get("width"))) for r in rects]


def test_the_terminal_shows_each_compute_at_its_time():
    assert pictures.terminal(SMALL, width=25, color=False).splitlines() == [
        "makespan 9, bubble 33.3%, peak memory 2",
        "rank 0 F0F1....B0  ..B1",
        "rank 1 ..F0B0  F1B1",
    ]


@pytest.mark.parametrize("width", [20, 80, 200])
def test_the_terminal_picture_fits_its_width_with_or_without_colour(width):
    plain, coloured = (pictures.terminal(schedules.zbv(4, 32), width=width, color=color) for color in (False, True))
    assert max(map(len, plain.splitlines()[1:])) <= width
    assert "\x1b[" in coloured
    assert re.sub(r"\x1b\[[0-9;]*m", "", coloured).split() == plain.split()


def test_every_action_of_a_lowered_program_is_drawn():
    assert [name for name, _, _ in bars(pictures.svg(SHARDED))] == [str(a) for row in SHARDED.rows for a in row]
    assert sorted("".join(pictures.terminal(SHARDED).splitlines()[2].split())) == sorted("UUGGRR")


def test_timelines_side_by_side_share_an_axis():
    drawn = bars(pictures.svg({"predicted": SMALL, "measured": MEASURED}))
    left = drawn[0][1]
    for (name, x, _), (same, later, _) in zip(drawn[:8], drawn[8:], strict=True):
        assert (name, 2 * (x - left)) == (same, pytest.approx(later - left, abs=0.05))


def test_a_trace_has_a_named_thread_per_rank_and_times_in_microseconds():
    events = json.loads(pictures.perfetto({"predicted": SMALL, "measured": MEASURED}, unit=1e-3))["traceEvents"]
    names = {(event["pid"], event.get("tid")): event["args"]["name"] for event in events if event["ph"] == "M"}
    slices = [
        (names[e["pid"], None], names[e["pid"], e["tid"]], e["ts"], e["dur"]) for e in events if e["name"] == "1B0"
    ]
    assert slices == [("predicted", "rank 1", 2000, 2000), ("measured", "rank 1", 4000, 4000)]


def test_a_title_stays_text():
    title = '<script>&"\x1b[2J'
    assert '<script>&"' in "".join(ElementTree.fromstring(pictures.svg({title: SMALL})).itertext())
    assert "\x1b" not in pictures.terminal({title: SMALL}, color=False)


def test_a_timeline_that_takes_no_time_is_drawn():
    timeline = simulate(SMALL, Costs.uniform(2, 0, 0, 0))
    assert len(bars(pictures.svg(timeline))) == 8
    assert "makespan 0, bubble 0.0%" in pictures.terminal(timeline)


def test_a_notebook_shows_a_picture_unless_it_is_huge():
    assert SMALL._repr_svg_() == simulate(SMALL)._repr_svg_() == pictures.svg(SMALL)
    assert schedules.gpipe(8, 1300)._repr_svg_() is None


def test_the_gallery_is_up_to_date():
    images = Path(__file__).parents[2] / "docs" / "images"
    for name, text in runpy.run_path(str(images / "draw.py"))["gallery"]().items():
        assert (images / name).read_text() == text, "Run python docs/images/draw.py"
