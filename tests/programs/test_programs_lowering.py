"""Lowered rows, judged by a model of blocking ranks that shares no logic with the simulator."""

import functools
import random

import pytest
from random_programs import random_schedule

from fpipe import schedules
from fpipe.errors import Error
from fpipe.programs.actions import Action, Kind
from fpipe.programs.lower import lower
from fpipe.programs.passes import forward_only
from fpipe.programs.schedule import Schedule
from fpipe.programs.simulate import Costs, simulate


def run_blocking(rows, placement):
    """Run rows in which a send and its receive both block until they meet, and a wait until its consumer has run."""
    todo, done = [list(reversed(row)) for row in rows], set()

    def try_next(row):
        stage, kind, m = action = row[-1]
        step = 1 if kind.endswith("F") else -1
        if kind.startswith("RECV"):
            return False
        if kind.startswith("SEND"):
            other = todo[placement[stage + step]]
            if other[-1:] != [(stage + step, kind.replace("SEND", "RECV"), m)]:
                return False
            assert {(stage, k, m) for k in ("F" if step == 1 else "BI")} & done, f"{action} precedes its producer"
            done.add(other.pop())
        elif kind.startswith("WAIT"):
            assert (stage, kind.replace("WAIT", "SEND"), m) in done
            if not {(stage + step, k, m) for k in ("F" if step == 1 else "BI")} & done:
                return False
        elif kind in ("F", "B", "I") and 0 <= stage - step < len(placement):
            received = (stage, "RECV_F" if step == 1 else "RECV_B", m) in done
            assert received == (placement[stage - step] != placement[stage]), f"{action} and its receive"
        done.add(row.pop())
        return True

    while any(todo):
        assert sum(try_next(row) for row in todo if row), f"deadlock at {[row[-1:] for row in todo]}"
    for way in "FB":
        sent, retired = ({(s, m) for s, kind, m in done if kind == f"{verb}_{way}"} for verb in ("SEND", "WAIT"))
        assert sent == retired


def most_open(row, opens, closes):
    level = peak = 0
    for action in row:
        level += action.kind.startswith(opens) - action.kind.startswith(closes)
        peak = max(peak, level)
    assert level == 0
    return peak


def computes(row):
    return [action for action in row if action.is_compute]


def random_costs(rng, stages):
    return Costs(
        *([rng.choice([0, 0, 1, 2.5, 1e-9, 1e9]) for _ in range(stages)] for _ in range(5)), rng.choice([0, 3])
    )


def test_lowered_rows_finish_even_if_every_transfer_blocks():
    for seed in range(400):
        rng, schedule = random.Random(seed), random_schedule(seed)
        costs = rng.choice([None, random_costs(rng, schedule.stages)])
        scale = rng.choice([None, [rng.choice([0, 1, 7]) for _ in range(schedule.microbatches)]])
        rows = lower(schedule, costs=costs, scale=scale, sharded=seed % 2, max_whole=rng.randint(1, 3))
        run_blocking(rows, schedule.placement)
        assert list(map(computes, rows)) == list(map(computes, schedule.rows))
        run_blocking(lower(Schedule(rows)), schedule.placement)


def test_lowering_delays_no_compute():
    for seed in range(200):
        schedule = random_schedule(seed)
        costs = Costs.uniform(schedule.stages, 2, 3, 1, latency=seed % 3)
        before, after = simulate(schedule, costs), simulate(Schedule(lower(schedule, costs=costs)), costs)
        spans = [{span for row in t.rows for span in row if span.action.is_compute} for t in (before, after)]
        assert spans[0] == spans[1]


def test_forward_only_finishes_and_keeps_each_stages_order():
    for seed in range(200):
        schedule = random_schedule(seed)
        rows = lower(schedule, forward_only=True, sharded=seed % 2)
        run_blocking(rows, schedule.placement)
        for stage, rank in enumerate(schedule.placement):
            expected = [action for action in computes(schedule.rows[rank]) if action[:2] == (stage, "F")]
            assert [action for action in computes(rows[rank]) if action.stage == stage] == expected
        assert not any(action.kind is Kind.REDUCE_GRAD for action in Schedule(rows).graph.actions)


def test_a_schedule_of_forwards_cannot_train():
    with pytest.raises(Error, match="only forwards"):
        lower(forward_only(schedules.gpipe(2, 2)))


def test_a_transfer_follows_its_producer_and_precedes_the_compute_that_it_overlaps():
    assert [" ".join(map(str, row)) for row in lower(schedules.gpipe(2, 2))] == [
        "0F0 0SEND_F0 0F1 0SEND_F1 0RECV_B0 0WAIT_F0 0WAIT_F1 0B0 0RECV_B1 0B1",
        "1RECV_F0 1F0 1RECV_F1 1F1 1B0 1SEND_B0 1B1 1SEND_B1 1WAIT_B0 1WAIT_B1",
    ]


def test_a_late_send_stays_where_it_was_written():
    first = "0F0 0SEND_F0 0F1 0SEND_F1 0RECV_B1 0RECV_B0 0B0 0B1"
    last = "1RECV_F0 1RECV_F1 1F0 1F1 1B0 1B1 1SEND_B1 1SEND_B0"
    assert "1B0 1B1 1SEND_B1 1SEND_B0" in " ".join(map(str, lower(Schedule([first, last]))[1]))


def lopsided(ranks, microbatches):
    """One stage on the first rank and three on the second, so that the first could run far ahead."""
    rows = [[0], [1, 2, 3]]
    return Schedule([f"{s}F{m}" for s in stages for m in range(microbatches)] for stages in rows)


@pytest.mark.parametrize(
    ("build", "forward"),
    [
        *((build, False) for build in (schedules.gpipe, schedules.one_f_one_b, schedules.zbv, schedules.interleaved)),
        *((build, True) for build in (schedules.gpipe, schedules.zbv, schedules.looped_bfs, lopsided)),
    ],
)
def test_open_sends_do_not_grow_with_the_microbatches(build, forward):
    few, many = ([most_open(row, "SEND", "WAIT") for row in lower(build(4, m), forward_only=forward)] for m in (24, 96))
    assert few == many


def test_a_gradient_is_reduced_once_right_after_its_last_part():
    for seed in range(50):
        for row in lower(random_schedule(seed), replicated=True):
            row = [action for action in row if action.is_compute or action.kind is Kind.REDUCE_GRAD]
            for stage in {action.stage for action in row}:
                last = max(n for n, action in enumerate(row) if action.stage == stage and action.kind in ("B", "W"))
                assert [n for n, action in enumerate(row) if action == (stage, "REDUCE_GRAD", None)] == [last + 1]


def fewest_gathers(uses, room):
    @functools.cache
    def best(n, whole):
        if n == len(uses):
            return 0
        if uses[n] in whole:
            return best(n + 1, whole)
        kept = [whole] if len(whole) < room else [whole - {stage} for stage in whole]
        return 1 + min(best(n + 1, rest | {uses[n]}) for rest in kept)

    return best(0, frozenset())


@pytest.mark.parametrize("max_whole", [1, 2, 3])
def test_sharding_keeps_few_stages_whole_with_the_fewest_gathers(max_whole):
    for schedule in [schedules.interleaved(2, 4, stages_per_rank=5), *map(random_schedule, range(150))]:
        for row in lower(schedule, sharded=True, max_whole=max_whole):
            assert most_open(row, "UNSHARD", "RESHARD") <= max_whole
            whole = set()
            for stage, kind, _ in row:
                if kind in ("UNSHARD", "RESHARD"):
                    assert (stage in whole) == (kind == "RESHARD")
                    whole ^= {stage}
                assert stage in whole or kind not in ("F", "B", "I", "W")
            gathers = sum(action.kind is Kind.UNSHARD for action in row)
            assert gathers == fewest_gathers([action.stage for action in computes(row)], max_whole)


def test_a_gather_starts_ahead_of_need():
    row = lower(schedules.looped_bfs(2, 2, stages_per_rank=4), sharded=True, max_whole=2)[0]
    assert row.index(Action(4, Kind.UNSHARD)) < row.index(Action(2, Kind.F, 0))


def test_a_damaged_program_is_refused_or_lowers_to_rows_that_finish():
    accepted = 0
    for seed in range(1500):
        rng, schedule = random.Random(seed), random_schedule(seed)
        rows = list(map(list, rng.choice([schedule.rows, lower(schedule, sharded=True, forward_only=seed % 5 == 0)])))
        row = rng.choice(rows)
        stray = Action(rng.randrange(schedule.stages), rng.choice(list(Kind)), rng.choice([0, 1, None]))
        action = stray if seed % 3 == 0 else row.pop(rng.randrange(len(row)))
        row.insert(rng.randint(0, len(row)), action)
        try:
            damaged = Schedule(rows)
        except Error:
            continue
        accepted += 1
        run_blocking(lower(damaged, forward_only=damaged.graph.forward_only), damaged.placement)
    assert 100 < accepted < 1000
