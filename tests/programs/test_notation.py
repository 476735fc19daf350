"""CSV: round trips, files as people save them, and both ways with torch."""

import csv
import inspect
import io
import tracemalloc

import pytest
from models import autograd, close, model, step, tokens
from random_programs import random_schedule
from torch.distributed.pipelining.schedules import _PipelineScheduleRuntime
from torch_schedules import PEERS, dump, stand_ins, torch_schedule

import fpipe as fp
from fpipe import schedules
from fpipe.errors import Error
from fpipe.programs import notation, passes
from fpipe.programs.lower import lower
from fpipe.programs.schedule import Schedule

PAIRED = schedules.dualpipe_v(2, 4)
TEXT = PAIRED.to_csv()
CELLS = [line.split(",") for line in TEXT.splitlines()]


def saved(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


def test_a_schedule_survives_its_csv():
    for seed in range(100):
        plain = random_schedule(seed)
        for schedule in plain, Schedule(lower(plain, sharded=True)):
            assert Schedule.from_csv(schedule.to_csv()) == schedule


FORMS = {
    "byte order mark and CRLF": "\ufeff" + saved(CELLS),
    "CR alone": TEXT.replace("\n", "\r"),
    "no last newline": TEXT.rstrip(),
    "semicolons": saved(CELLS, delimiter=";"),
    "semicolons without quotes": TEXT.replace(",", ";"),
    "separator line": "sep=;\n" + saved(CELLS, delimiter=";"),
    "tabs": saved(CELLS, delimiter="\t"),
    "spaces": TEXT.replace(",", " "),
    "all quoted": saved(CELLS, quoting=csv.QUOTE_ALL),
    "padded": TEXT.replace(",", " ,\u00a0 ").replace(";", " ; "),
    "lower case": TEXT.lower(),
    "empty cells and rows": "\n,,,\n" + TEXT.replace(",", ",,").replace("\n", ",,\n\n"),
    "title and comments": "My schedule, take 2\n# 0F0, then\n" + TEXT.replace("\n", "\n  # rank done\n"),
    "rank labels": saved([["", "step 0", "step 1"], *([f"Rank {n}", *row] for n, row in enumerate(CELLS))]),
    "pandas": saved([["", *range(len(CELLS[0]))], *([n, *row] for n, row in enumerate(CELLS))]),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_reads_the_same(form):
    assert Schedule.from_csv(FORMS[form]) == PAIRED


@pytest.mark.parametrize("cell", ["1X0", "1F", "F0", "1F0x", "-1F0", "1F0.5", "1UNSHARD0", "(1F0)OVERLAP_F_B", "=A1"])
def test_a_bad_cell_is_named_by_row_and_column(cell):
    with pytest.raises(Error, match=r"Row 3, column 4: .* is not an action") as caught:
        Schedule.from_csv(f"0F0,0B0\n\n1F0,,1B0,{cell}\n")
    assert cell in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "No actions"),
        ("schedule.csv", "No actions in 'schedule.csv'"),
        (b"0F0,0B0", "not a bytes"),
        ("0X0,0Y0\n1F0,1B0", "Row 1, column 1"),
        ("rank 1,1F0,1B0\nrank 0,0F0,0B0", "labelled 'rank 1'"),
        ("0F0," + "0" * 200_000, "not CSV"),
    ],
)
def test_what_is_not_a_schedule_is_refused_with_its_cause(text, message):
    with pytest.raises(Error, match=message):
        Schedule.from_csv(text)


@pytest.mark.parametrize("text", ["0F999999999999", "999999999999F0", "0F" + "9" * 9000, "9999F9999", "0F9999999"])
def test_a_huge_number_is_refused_without_allocating(text):
    tracemalloc.start()
    try:
        with pytest.raises(Error, match="limit of 2,097,152"):
            Schedule.from_csv(text)
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()


def test_a_huge_text_is_refused(monkeypatch):
    monkeypatch.setattr(notation, "MAX_TEXT", len(TEXT) - 1)
    with pytest.raises(Error, match="past the limit"):
        Schedule.from_csv(TEXT)


@pytest.mark.parametrize("name", PEERS)
@pytest.mark.parametrize(("ranks", "microbatches"), [(1, 2), (2, 4), (3, 9), (4, 8)])
def test_whatever_torch_dumps_loads(name, ranks, microbatches, tmp_path):
    for stages_per_rank in [2] if name.endswith("v") else [1, 2, 5]:
        peer = torch_schedule(name, ranks, microbatches, stages_per_rank)
        plain, full = (Schedule.from_csv(dump(peer, form, tmp_path)) for form in ("compute_only", "compute_comms"))
        assert passes.compute_only(full) == plain
        assert dict(enumerate(plain.placement)) == peer.stage_index_to_group_rank
        assert list(map(str, full.rows[0])) == list(map(str, peer.pipeline_order_with_comms[0]))


@pytest.mark.parametrize("name", schedules.BY_NAME)
def test_torch_loads_our_files(name, tmp_path):
    schedule = schedules.BY_NAME[name](3, 7)
    (path := tmp_path / "ours.csv").write_text(schedule.to_csv())
    peer = _PipelineScheduleRuntime(stand_ins(3, schedule.stages // 3), 7)
    peer._load_csv(str(path))
    assert dump(peer, "compute_only", tmp_path).split() == schedule.to_csv().split()
    assert passes.compute_only(Schedule.from_csv(dump(peer, "compute_comms", tmp_path))) == schedule


@pytest.mark.parametrize("name", PEERS)
@pytest.mark.parametrize("form", ["compute_only", "compute_comms"])
@pytest.mark.parametrize("ranks", [2, 3])
def test_whatever_torch_dumps_trains_to_the_right_gradients(name, form, ranks, tmp_path):
    peer = torch_schedule(name, ranks, 6, 2 if name.endswith("v") else 4)
    schedule = Schedule.from_csv(dump(peer, form, tmp_path))
    (stages, params), batch = model(schedule.stages), tokens()
    with fp.local(ranks) as world:
        close(step(world, stages, schedule, params, batch), autograd(stages, params, batch))


@pytest.mark.skipif("defer_pp_recv" not in inspect.signature(PEERS["zbv"]).parameters, reason="an older torch")
def test_torchs_deferred_receives_load_unless_they_cross(tmp_path):
    in_order, crossed = (torch_schedule(name, 2, 3, defer_pp_recv=True) for name in ("interleaved", "zbv"))
    assert passes.compute_only(Schedule.from_csv(dump(in_order, "compute_comms", tmp_path))) == schedules.interleaved(
        2, 3
    )
    with pytest.raises(Error, match=r"0SEND_F2 .* would meet 2RECV_B0"):
        Schedule.from_csv(dump(crossed, "compute_comms", tmp_path))
