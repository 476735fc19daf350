"""The checker, the simulator and the passes."""

import dataclasses
import pickle
import random

import pytest
from random_programs import random_schedule

from fpipe import schedules
from fpipe.errors import Error
from fpipe.programs import passes
from fpipe.programs.actions import Action, Kind
from fpipe.programs.charts import Span
from fpipe.programs.schedule import Schedule
from fpipe.programs.simulate import Costs, simulate
from fpipe.programs.timeline import Timeline

SENDER, RECEIVER = "0F0 0SEND_F0 0F1 0SEND_F1", "1RECV_F0 1F0 1RECV_F1 1F1"


def refusal(rows):
    with pytest.raises(Error) as caught:
        Schedule(rows)
    return str(caught.value)


def random_costs(seed, stages):
    rng = random.Random(seed)
    return Costs(*([rng.randint(0, 9) for _ in range(stages)] for _ in range(5)), rng.randint(0, 3))


def test_transfers_take_their_bytes_and_collectives_run_beside_the_computes():
    ones, schedule = [1] * 3, Schedule(["0F0 2F0 2B0 0B0", "1F0 1B0"])
    links = {"output_bytes": [10, 30, 0], "bandwidth": 10}
    costs = Costs(*[ones] * 5, 0.5, **links, gather=[2, 0, 9], reduce=[1, 1, 20], tied_sum=4)
    timeline = simulate(schedule, costs)
    assert [[span.start for span in row] for row in timeline.rows] == [[2, 11, 12, 21], [4.5, 17.5]]
    assert (timeline.makespan, timeline.end) == (21, 14 + 20 + 1 + 4)
    with pytest.raises(Error, match="bandwidth must be more than 0"):
        Costs(*[ones] * 5, bandwidth=0)


def test_a_schedule_is_a_value():
    schedule = Schedule(["0F0, 0B0", [Action(1, Kind.F, 0), None, "1I0", "", Action(1, "W", 0)]])
    same = Schedule.from_csv("0F0,0B0\n1F0,1I0,1W0")
    assert {schedule: 1}[same] == {schedule: 1}[pickle.loads(pickle.dumps(same))] == 1
    assert schedule != schedules.gpipe(2, 1)
    assert (schedule.ranks, schedule.stages, schedule.microbatches, schedule.placement) == (2, 2, 1, (0, 1))
    with pytest.raises(dataclasses.FrozenInstanceError):
        schedule.rows = ()


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "No rank runs a forward of stage 0"),
        ("0F0 0B0", "a row for each rank"),
        (["0F0 0B0", ""], "Rank 1 runs no stage"),
        (["0F0 0B0", "2F0 2B0"], "No rank runs a forward of stage 1"),
        (["0F0 0F1 0B0"], "Rank 0 lacks 0B1, or 0I1 and 0W1"),
        (["0F0 0I0"], "Rank 0 lacks 0W0"),
        (["0F0 0W0"], "Rank 0 lacks 0I0"),
        (["0F0 0F0 0B0"], "0F0 (rank 0, position 0) is doubled at rank 0, position 1"),
        (["0F0 0B0 0W0"], "0W0 (rank 0, position 2) is doubled by 0B0"),
        (["0F0 0W0 0I0"], "0W0 (rank 0, position 1) stands before 0I0 (rank 0, position 2)"),
        (["0F0 1B0 0B0", "1F0"], "1B0 (rank 0, position 1) is on the wrong rank"),
        ([[Action(0, Kind.F, -1)]], "Rank 0, position 0: '0F-1' is not an action"),
        ([["0F0", Action(0, Kind.B)]], "Rank 0, position 1: '0B' is not an action"),
        (["(0B0;0F0)OVERLAP_F_B"], "must pair an F with a B"),
        ([SENDER, "1F0 1RECV_F1 1F1"], "Rank 1 lacks 1RECV_F0"),
        ([SENDER, "1F0 1RECV_F0 1RECV_F1 1F1"], "1F0 (rank 1, position 0) stands before 1RECV_F0"),
        ([SENDER, "1RECV_F1 1RECV_F0 1F0 1F1"], "0SEND_F0 (rank 0, position 1) would meet 1RECV_F1"),
        ([SENDER, RECEIVER + " 1SEND_F0"], "1SEND_F0 (rank 1, position 4) has nothing to transfer"),
        ([SENDER, RECEIVER + " 1WAIT_F0"], "1WAIT_F0 (rank 1, position 4) has no send"),
        (["0F0 0SEND_F0 1RECV_F0 1F0"], "0SEND_F0 (rank 0, position 1) has nothing to transfer"),
        (["0UNSHARD 0F0 0RESHARD 0B0"], "0B0 (rank 0, position 3) needs 0UNSHARD"),
        (["0UNSHARD 0UNSHARD 0F0 0B0"], "finds its stage whole already"),
        (["0F0 0I0 0REDUCE_GRAD 0W0"], "0REDUCE_GRAD (rank 0, position 2) stands before 0W0"),
    ],
)
def test_a_faulty_program_is_refused_with_rank_and_position(rows, message):
    assert message in refusal(rows)


def test_all_faults_are_reported_at_once_up_to_a_screenful():
    message = refusal(["0F0 0F0 0F1 0B0", "1B0 1F0 1F1 1I1"])
    assert all(fault in message for fault in ("is doubled", "lacks 0B1", "stands before", "lacks 1W1"))
    assert refusal(["0F2000000"]).splitlines()[31:] == ["  ... and more."]


def test_a_deadlock_is_reported_as_its_cycle_without_bystanders():
    assert refusal(["0F0 0F1 0B0 0B1", "1F0 1B0 1F1 1B1", "2F0 2F1 2B0 2B1"]).splitlines()[2:] == [
        "    1B0 (rank 1, position 1) waits for 2B0 (rank 2, position 2)",
        "    2F1 (rank 2, position 1) waits for 1F1 (rank 1, position 2)",
    ]


def test_dropping_or_doubling_any_action_is_refused():
    for seed in range(300):
        rng, rows = random.Random(seed), [list(row) for row in random_schedule(seed).rows]
        row = rng.choice(rows)
        n = rng.randrange(len(row))
        row[n : n + 1] = [row[n]] * rng.choice([0, 2])
        if sum(map(len, rows)) > 1:  # A lone forward is a valid program.
            assert "not valid" in refusal(rows)


def relax(rows, costs):
    """The end of each compute, by raising estimates until they hold still, or None if they never do."""
    home = {action.stage: rank for rank, row in enumerate(rows) for action in row}
    ends = {}
    for _ in range(2 + sum(map(len, rows))):
        before = dict(ends)
        for row in rows:
            now = 0
            for stage, kind, m in row:
                f, i, w = costs.forward[stage], costs.input_grad[stage], costs.weight_grad[stage]
                needs = {"F": [(stage - 1, "F")], "W": [(stage, "I")]}
                for other, what in needs.get(kind, [(stage, "F"), (stage + 1, "I"), (stage + 1, "B")]):
                    if (other, what, m) in ends:
                        now = max(now, ends[other, what, m] + costs.latency * (home[other] != home[stage]))
                ends[stage, kind, m] = now = now + {"F": f, "I": i, "W": w, "B": i + w}[kind]
        if ends == before:
            return ends
    return None


def test_the_simulator_agrees_with_a_fixed_point():
    for seed in range(200):
        schedule = passes.compute_only(random_schedule(seed))
        costs = random_costs(seed, schedule.stages)
        ends = {span.action: span.end for row in simulate(schedule, costs).rows for span in row}
        assert ends == relax(schedule.rows, costs)


def test_a_reordered_program_is_accepted_exactly_if_it_can_finish():
    verdicts = set()
    for seed in range(300):
        rng, schedule = random.Random(seed), passes.compute_only(random_schedule(seed))
        rows = [list(row) for row in schedule.rows]
        row = rng.choice(rows)
        row.insert(rng.randrange(len(row)), row.pop(rng.randrange(len(row))))
        finishes = relax(rows, Costs.uniform(schedule.stages)) is not None
        verdicts.add(finishes)
        assert Schedule(rows) if finishes else refusal(rows)
    assert verdicts == {True, False}


def test_the_figures_of_a_case_worked_by_hand():
    schedule = Schedule(["0F0 0F1 0B0 0B1", "1F0 1I0 1F1 1I1 1W0 1W1"])
    costs = Costs([1, 2], [1, 3], [2, 1], [10, 8], [10, 3], latency=1)
    timeline = simulate(schedule, costs)
    assert [[span.start for span in row] for row in timeline.rows] == [[0, 1, 8, 13], [2, 4, 7, 9, 12, 13]]
    assert (timeline.makespan, timeline.busy, timeline.peak_memory) == (16, (8, 12), (20, 11))
    assert timeline.bubble == timeline.span_bubble == 1 - 10 / 16
    scaled = simulate(schedule, costs, scale=[1, 2])
    assert (scaled.makespan, scaled.peak_memory) == (24, (30, 19))


def test_a_late_send_delays_its_consumer():
    assert simulate(Schedule([SENDER, RECEIVER])).makespan == 3
    assert simulate(Schedule(["0F0 0F1 0SEND_F0 0SEND_F1", RECEIVER])).makespan == 4


def test_a_timeline_needs_only_spans():
    first = [Span(Action(0, Kind.F, 0), 100, 101), Span(Action(0, Kind.WAIT_F, 0), 101, 109)]
    timeline = Timeline([first, [Span(Action(1, Kind.F, 0), 103, 104)]])
    assert (timeline.makespan, timeline.bubble, timeline.span_bubble, timeline.peak_memory) == (4, 0.75, 0, ())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Costs([1, 1], [1], [1, 1], [1, 1], [1, 1]), "2 entries in forward, but 1 in input_grad"),
        (lambda: Costs(1, 1, 1, 1, 1), "forward must be a list"),
        (lambda: Costs.uniform(2, weight_grad=-1), "weight_grad takes finite numbers"),
        (lambda: Costs.uniform(2, forward="1"), "forward takes finite numbers"),
        (lambda: Costs.uniform(2, latency=float("nan")), "latency takes finite numbers"),
        (lambda: simulate(schedules.zbv(2, 2), Costs.uniform(2)), "4 stages, but the costs are for 2"),
        (lambda: simulate(schedules.zbv(2, 2), scale=[1]), "2 microbatches, but scale has 1"),
    ],
)
def test_senseless_costs_are_refused(call, message):
    with pytest.raises(Error, match=message):
        call()


def gradient_times(schedule, costs):
    """When each input gradient that another rank needs is ready."""
    spans = [span for row in simulate(schedule, costs).rows for span in row if span.action.kind in ("B", "I")]
    home = schedule.placement
    return {(stage, m): end for (stage, _, m), _, end in spans if stage and home[stage] != home[stage - 1]}


def test_splitting_leaves_no_b_and_is_never_slower():
    for seed, schedule in enumerate([schedules.dualpipe_v(3, 7), *map(random_schedule, range(150))]):
        split, costs = passes.split_backward(schedule), random_costs(seed, schedule.stages)
        assert not any(action.kind is Kind.B for row in split.actions for action in row)
        assert simulate(split, costs).makespan <= simulate(schedule, costs).makespan


def test_a_split_gradient_leaves_before_its_w():
    split = passes.split_backward(passes.add_transfers(schedules.gpipe(2, 1)))
    assert split == Schedule(["0F0 0SEND_F0 0RECV_B0 0I0 0W0", "1RECV_F0 1F0 1I0 1SEND_B0 1W0"])


def test_fusing_delays_nothing():
    for seed, schedule in enumerate([schedules.dualpipe_v(3, 7), *map(random_schedule, range(150))]):
        split, costs = passes.split_backward(schedule), random_costs(seed, schedule.stages)
        fused = passes.fuse_backward(split)
        assert simulate(fused, costs).makespan == simulate(split, costs).makespan
        assert seed or gradient_times(fused, costs) == gradient_times(split, costs)


def test_fusing_takes_the_backwards_whose_gradient_stays_on_the_rank():
    fused = passes.fuse_backward(Schedule(["0F0 0I0 0W0", "1F0 2F0 2I0 2W0 1I0 1W0"]))
    assert fused == Schedule(["0F0 0B0", "1F0 2F0 2B0 1I0 1W0"])


def test_transfers_come_and_go_without_changing_the_timeline():
    for seed in range(100):
        schedule = passes.compute_only(random_schedule(seed))
        costs = random_costs(seed, schedule.stages)
        explicit = passes.add_transfers(schedule, costs)
        assert passes.compute_only(explicit) == schedule
        assert simulate(explicit, costs).makespan == simulate(schedule, costs).makespan
        assert any(not action.is_compute for row in explicit.actions for action in row) == (schedule.ranks > 1)


@pytest.mark.parametrize(("build", "ticks"), [(schedules.gpipe, 19), (schedules.zbv, 35), (schedules.looped_bfs, 35)])
def test_forwards_alone_keep_the_ranks_busy_and_hold_one_microbatch(build, ticks):
    timeline = simulate(passes.forward_only(build(4, 16)))
    assert timeline.makespan <= ticks + 3  # `ticks` is a rank's own work plus the wait for its first input.
    assert timeline.peak_memory == (1, 1, 1, 1)
