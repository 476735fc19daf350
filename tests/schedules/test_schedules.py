"""The built-in schedules against their papers and against torch."""

import random
import re
from types import SimpleNamespace

import pytest
from paper_cases import CASES
from torch.distributed import pipelining
from torch_schedules import PEERS, dump, torch_schedule

from fpipe import schedules
from fpipe.errors import Error
from fpipe.programs.schedule import Schedule
from fpipe.programs.simulate import Costs, simulate

LOOPED = ["looped_bfs", "interleaved", "interleaved_zb"]


@pytest.mark.parametrize("name", schedules.BY_NAME)
def test_any_counts_give_a_valid_schedule(name):
    assert getattr(schedules, name) is schedules.BY_NAME[name]
    for ranks in range(1, 8):
        for microbatches in (1, 2, 3, 5, 7, 11, 17):
            for keywords in [{"stages_per_rank": n} for n in (1, 2, 3)] if name in LOOPED else [{}]:
                schedule = schedules.BY_NAME[name](ranks, microbatches, **keywords)
                per_rank = keywords.get("stages_per_rank", 2 if "v" in name else 1)
                assert (schedule.ranks, schedule.stages) == (ranks, ranks * per_rank)
                assert schedule.microbatches == microbatches


@pytest.mark.parametrize("name", schedules.BY_NAME)
def test_senseless_counts_are_refused_at_once(name):
    for counts, message in ((0, 1), "ranks"), ((2, -1), "microbatches"), ((2.0, 1), "whole"), ((4, 10**12), "limit"):
        with pytest.raises(Error, match=message):
            schedules.BY_NAME[name](*counts)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.slow
def test_the_published_bubble_rates_are_reproduced(case):
    for method, build in {"1F1B": schedules.one_f_one_b, "ZB-H1": schedules.zb_h1, "ZB-H2": schedules.zb_h2}.items():
        timeline = simulate(build(case.ranks, case.microbatches), case.costs)
        assert round(timeline.span_bubble, 4) == case.bubble[method]


@pytest.mark.parametrize("name", PEERS)
def test_no_schedule_is_slower_or_larger_than_torchs(name, tmp_path):
    rng = random.Random(0)
    for ranks, microbatches in (1, 3), (2, 4), (3, 6), (4, 3), (4, 10), (5, 15), (8, 16):
        for keywords in [{"stages_per_rank": n} for n in (1, 2, 3)] if name in LOOPED else [{}]:
            if name == "dualpipe_v" and microbatches < 2 * ranks:
                continue  # torch refuses these.
            peer = torch_schedule(name, ranks, microbatches, **keywords)
            theirs = Schedule.from_csv(dump(peer, "compute_only", tmp_path))
            ours = schedules.BY_NAME[name](ranks, microbatches, **keywords)
            for _ in range(3):
                costs = Costs(*([rng.randint(1, 9) for _ in ours.placement] for _ in range(5)), rng.randint(0, 2))
                a, b = simulate(ours, costs), simulate(theirs, costs)
                assert a.makespan <= b.makespan
                assert max(a.peak_memory) <= max(b.peak_memory)


@pytest.mark.parametrize(("ranks", "microbatches"), [(2, 4), (4, 12), (8, 16)])
def test_bubble_and_memory_follow_the_papers_formulas(ranks, microbatches):
    def figures(build):
        """Idle time and peak memory when a rank's share of the model costs 2 for each of F, I and W, and holds 2."""
        schedule = build(ranks, microbatches)
        timeline = simulate(schedule, Costs.uniform(schedule.stages, *[2 * ranks // schedule.stages] * 5))
        return timeline.span - 6 * microbatches, max(timeline.peak_memory)

    assert figures(schedules.gpipe) == (6 * (ranks - 1), 2 * microbatches)
    assert figures(schedules.one_f_one_b) == (6 * (ranks - 1), 2 * ranks)
    assert figures(schedules.looped_bfs) == (3 * (ranks - 1), 2 * microbatches)
    assert figures(schedules.interleaved) == (3 * (ranks - 1), 3 * ranks - 1)
    assert figures(schedules.zb_h1) == (2 * (ranks - 1), 2 * ranks)
    assert figures(schedules.zb_h2) == (0, 4 * ranks - 2)
    assert figures(schedules.zbv) == (0, 2 * ranks)
    assert figures(schedules.dualpipe_v)[1] == 2 * ranks + 1


@pytest.mark.parametrize("ranks", [8, 9, 16, 23, 24])
@pytest.mark.parametrize(
    ("build", "memory", "idle"), [(schedules.v_half, 1 / 2, 1 / 2), (schedules.v_min, 1 / 3, 2 / 3)]
)
def test_v_half_and_v_min_take_their_share_of_1f1bs_memory_and_bubble(ranks, build, memory, idle):
    ours = simulate(build(ranks, 3 * ranks))
    theirs = simulate(schedules.one_f_one_b(ranks, 3 * ranks), Costs.uniform(ranks, 2, 2, 2, 2, 2))
    assert max(ours.peak_memory) <= memory * max(theirs.peak_memory) + 3
    assert ours.makespan - ours.busy[0] <= idle * (theirs.makespan - theirs.busy[0])


@pytest.mark.parametrize("ranks", [4, 5, 8])
def test_v_halfs_idle_time_does_not_grow_when_f_i_and_w_differ(ranks):
    timelines = [simulate(schedules.v_half(ranks, m), Costs.uniform(2 * ranks, 11, 12, 7)) for m in (32, 64)]
    assert len({timeline.makespan - timeline.busy[0] for timeline in timelines}) == 1


@pytest.mark.parametrize(("name", "peer"), [("gpipe", "ScheduleGPipe"), ("one_f_one_b", "Schedule1F1B")])
@pytest.mark.parametrize(("ranks", "microbatches"), [(1, 2), (2, 4), (4, 4), (5, 13)])
def test_single_stage_schedules_have_torchs_order(name, peer, ranks, microbatches):
    sizes = SimpleNamespace(_num_stages=ranks, _n_microbatches=microbatches)
    theirs = getattr(pipelining, peer)._get_pipeline_order(sizes).values()
    letters = [[re.sub(r"\d", "", str(action)) for action in row if action] for row in theirs]  # it misnumbers a row
    ours = schedules.BY_NAME[name](ranks, microbatches).rows
    assert [[action.kind for action in row] for row in ours] == [[k for k in row if k in "FB"] for row in letters]
