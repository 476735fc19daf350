import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from fpipe import schedules
from fpipe.cli import main
from fpipe.programs.schedule import Schedule
from fpipe.programs.simulate import Costs, simulate


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.csv").write_text(schedules.gpipe(2, 3).to_csv(), encoding="utf-8-sig")
    Path("wide.csv").write_text(schedules.gpipe(2, 3).to_csv(), encoding="utf-16")
    Path("stuck.csv").write_text("0F0,0B0,0F1,0B1\n1F0,1F1,1B0,1B1\n")
    Path("costs.json").write_text('{"forward": [1, 2, 3, 4], "latency": 2}')
    Path("typo.json").write_text('{"forwards": 1}')


def fpipe(line, status=0, **keywords):
    result = CliRunner().invoke(main, line, catch_exceptions=False, **keywords)
    assert result.exit_code == status, result.output
    return result.output


def test_show_draws_a_name_a_file_or_standard_input():
    named = fpipe("show gpipe -r 2 -m 3").splitlines()
    assert named[0] == "gpipe: makespan 12, bubble 25.0%, peak memory 3"
    assert named[1:] == fpipe("show mine.csv").splitlines()[1:]
    assert named[1:] == fpipe("show -", input=Path("mine.csv").read_bytes()).splitlines()[1:]


def test_show_writes_each_format():
    for suffix in "svg", "json", "csv":
        fpipe(f"show interleaved -r 2 -m 4 --stages-per-rank 3 -o out.{suffix}")
    assert Schedule.from_csv(Path("out.csv").read_text()) == schedules.interleaved(2, 4, stages_per_rank=3)
    assert "5B3" in Path("out.svg").read_text()
    assert "5B3" in {event["name"] for event in json.loads(Path("out.json").read_text())["traceEvents"]}
    fpipe("show zbv --sharded -o out.csv")
    assert all(kind in Path("out.csv").read_text() for kind in ("SEND_F", "WAIT_B", "UNSHARD", "REDUCE_GRAD"))


def test_check_passes_a_valid_file():
    assert fpipe("check mine.csv") == "mine.csv: valid, 2 ranks, 2 stages, 3 microbatches\n"


def test_compare_lists_every_schedule_fastest_first():
    rows = [line.split() for line in fpipe("compare").splitlines()[1:]]
    assert {row[0] for row in rows} == set(schedules.BY_NAME)
    assert [float(row[4]) for row in rows] == sorted(float(row[4]) for row in rows)


def test_compare_gives_each_schedule_the_same_model_and_the_files_sizes():
    output = fpipe("compare mine.csv zbv --costs costs.json --weight-grad 4,8")
    makespans = {line.split()[0]: float(line.split()[4]) for line in output.splitlines()[1:]}
    whole = Costs([3, 7], [1, 1], [4, 8], [1, 1], [1, 1], latency=2)
    halved = Costs([1, 2, 3, 4], [0.5] * 4, [2, 2, 4, 4], [0.5] * 4, [0.5] * 4, latency=2)
    assert makespans["mine.csv"] == simulate(schedules.gpipe(2, 3), whole).makespan
    assert makespans["zbv"] == simulate(schedules.zbv(2, 3), halved).makespan


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check stuck.csv", "0B0 (rank 0, position 1) waits for 1B0 (rank 1, position 2)"),
        ("check wide.csv", "wide.csv: The file is not UTF-8"),
        ("check .", "directory"),
        ("show zb_v", "nearest match is 'zbv'"),
        ("show zbv -m 999999999999", "past the limit"),
        ("show zbv --stages-per-rank 3", "applies only to"),
        ("show mine.csv -r 4", "has 2 ranks, but --ranks is 4"),
        ("show gpipe --forward 1,2,3", "forward has 3 entries"),
        ("show gpipe --forward nan", "finite numbers"),
        ("show gpipe --costs typo.json", "nearest match is 'forward'"),
        ("show gpipe --costs mine.csv", "not a JSON object"),
        ("show gpipe -o out.png", "must end in .svg or .json or .csv"),
        ("show gpipe -o nowhere/out.svg", "No such file"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(line, message):
    assert message in fpipe(line, status=1)


@pytest.mark.multiprocess
def test_the_command_line_does_not_import_torch():
    code = "import sys; from fpipe.cli import main; main(['compare'], standalone_mode=False); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "fpipe.schedules" in modules
    assert "torch" not in modules


def test_search_writes_a_faster_order_within_the_schedules_own_memory():
    assert "searched: makespan" in fpipe("search one_f_one_b -r 3 -m 6 -o found.csv")
    found, given = simulate(Schedule.from_csv(Path("found.csv").read_text())), simulate(schedules.one_f_one_b(3, 6))
    assert found.makespan < given.makespan
    assert max(found.peak_memory) <= max(given.peak_memory)
    assert "least" in fpipe("search mine.csv --memory-limit 0.5", status=1)


def test_the_docs_show_what_the_commands_print():
    docs = Path(__file__).parents[1] / "docs"
    session = (docs / "command-line.md").read_text().split("```console\n")[1].split("```")[0]
    for example in session.split("$ fpipe ")[1:]:
        line, output = example.split("\n", 1)
        assert fpipe(line, env={"COLUMNS": "120"}) == output
    table = (docs / "schedules.md").read_text(encoding="utf-8")
    for name, *_, bubble, _, memory in map(str.split, fpipe("compare -r 16 -m 64").splitlines()[1:]):
        assert re.search(rf"\[`{name}`\].* {bubble} \| {memory} \|", table)
