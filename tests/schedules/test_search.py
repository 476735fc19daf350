"""The order, the cut and the steering, judged by the simulator, by published figures and by exhaustive search."""

import math
import subprocess
import sys
from itertools import combinations, pairwise
from random import Random
from statistics import fmean

import paper_cases
import pytest
import uneven_cases

import fpipe as fp
from fpipe.programs.actions import F, I
from fpipe.programs.forests import Forest
from fpipe.schedules import BY_NAME, search
from fpipe.schedules.budgets import Budget
from fpipe.schedules.cuts import arrange
from fpipe.schedules.profiles import Layer, Leaves, LinkSpeeds, Partition, Profile
from fpipe.schedules.steer import steer


def random_costs(random, stages):
    """With zeros, and with stages that hold more after I than after F."""
    columns = [[random.choice([0, 1, 2, 3, 5.5]) for _ in range(stages)] for _ in range(5)]
    return fp.Costs(*columns, latency=random.choice([0, 0.5, 4]))


def forwards(schedule, stage):
    return [a.microbatch for a in schedule.graph.actions if a.stage == stage and a.kind is F]


@pytest.mark.parametrize("case", [paper_cases.CASES[n] for n in (0, 3, 6, 9)], ids=lambda case: case.name)
@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.slow
def test_search_matches_the_papers_searched_orders(case, times):
    limit = times * case.ranks * case.costs.held_after_forward[0]
    effort = 1 if (case.ranks, times) == (32, 2) else 0.15
    schedule = search(case.costs, range(case.ranks), case.microbatches, limit, measure="span", effort=effort)
    timeline = fp.simulate(schedule, case.costs)
    assert max(timeline.peak_memory) <= limit
    assert round(timeline.span_bubble, 4) <= case.bubble[f"ZB-{times}p"]


@pytest.mark.slow
def test_uneven_profiles_beat_the_best_peer_and_come_near_the_bound():
    excess = []
    for case in uneven_cases.CASES:
        costs, v = case.placements()[0]
        timeline = fp.simulate(search(costs, v, case.microbatches, case.memory_limit), costs)
        assert max(timeline.peak_memory) <= case.memory_limit
        assert case.lower_bound <= timeline.makespan <= case.best_peer, case.name
        excess.append(timeline.makespan / case.lower_bound - 1)
    assert fmean(excess) < 0.015


@pytest.mark.parametrize("seed", range(120))
def test_any_placement_gets_a_sound_order_down_to_the_least_memory(seed):
    random = Random(seed)
    ranks, microbatches = random.randint(1, 4), random.randint(1, 7)
    placement = [*range(ranks), *random.choices(range(ranks), k=random.randint(0, 5))]
    random.shuffle(placement)
    costs = random_costs(random, len(placement))
    scale = random.choice([[1] * microbatches, random.choices([0, 0.25, 1, 3], k=microbatches)])
    least = max(scale) * max(
        sum(held for held, home in zip(costs.held_after_forward, placement, strict=True) if home == rank)
        for rank in range(ranks)
    )
    for limit in least, least * random.uniform(1, 3), None:
        schedule = search(costs, placement, microbatches, limit, scale=scale, effort=0.05)
        assert (schedule.placement, schedule.microbatches) == (tuple(placement), microbatches)
        assert limit is None or max(fp.simulate(schedule, costs, scale=scale).peak_memory) <= limit
        assert all(forwards(schedule, stage) == list(range(microbatches)) for stage in range(len(placement)))
    if least:
        with pytest.raises(fp.Error, match=f"The least that fits is {least}"):
            search(costs, placement, microbatches, least * 0.99, scale=scale)


@pytest.mark.parametrize("name", BY_NAME)
def test_search_is_never_worse_than_a_built_in_schedule_in_the_same_memory(name):
    for seed in range(6):
        random = Random(seed)
        known = BY_NAME[name](random.randint(2, 4), random.randint(1, 9))
        costs = random_costs(random, known.stages)
        theirs = fp.simulate(known, costs)
        ours = search(costs, known.placement, known.microbatches, max(theirs.peak_memory), effort=0.02)
        assert fp.simulate(ours, costs).makespan <= theirs.makespan * (1 + 1e-8)


@pytest.mark.multiprocess
def test_search_gives_the_same_order_in_another_process_without_torch():
    call = "fp.schedules.search(fp.Costs.uniform(6, 3, 4, 2, 5, 3, 1), [0, 1, 2, 2, 1, 0], 7, 25, effort=0.3).to_csv()"
    code = f"import sys, fpipe as fp; print({call}, end=''); assert 'torch' not in sys.modules"
    other = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert fp.Schedule.from_csv(other.stdout).to_csv() == eval(call)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"placement": [0, 1, 0]}, "3 stages, but the costs are for 2"),
        ({"placement": [0, 2]}, "every rank"),
        ({"placement": [0.0, 1.0]}, "every rank"),
        ({"microbatches": 0}, "microbatches must be"),
        ({"microbatches": 10**12}, "past the limit"),
        ({"memory_limit": math.nan}, "memory_limit"),
        ({"memory_limit": "2 GB"}, "memory_limit"),
        ({"measure": "time"}, "makespan"),
        ({"scale": [1, 2]}, "scale has 2 entries"),
        ({"effort": -1}, "effort"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(fp.Error, match=message):
        search(**{"costs": fp.Costs.uniform(2), "placement": [0, 1], "microbatches": 4, **change})


@pytest.mark.parametrize("name", BY_NAME)
@pytest.mark.parametrize("keep_order", [False, True])
def test_steering_is_never_slower_and_holds_no_more_than_the_largest_would(name, keep_order):
    for seed in range(10):
        random = Random(seed)
        given = BY_NAME[name](random.randint(1, 4), random.randint(1, 9))
        costs, sizes = random_costs(random, given.stages), random.choices([0, 1, 7, 40], k=given.microbatches)
        forest = Forest(given.parents, sizes).relative()
        steered, scale = steer(given, costs, forest, keep_order=keep_order), forest.work
        assert (steered.placement, steered.microbatches) == (given.placement, given.microbatches)
        after = fp.simulate(steered, costs, scale=scale)
        assert after.makespan <= fp.simulate(given, costs, scale=scale).makespan
        padded = fp.simulate(given, costs, scale=[max(scale)] * len(scale))
        assert all(a <= b * (1 + 1e-8) for a, b in zip(after.peak_memory, padded.peak_memory, strict=True))
        assert not keep_order or all(forwards(steered, s) == list(range(len(sizes))) for s in range(given.stages))
        assert any(a.kind is I for a in given.graph.actions) or not any(a.kind is I for a in steered.graph.actions)


def test_steering_keeps_long_and_short_microbatches_from_stalling_each_other():
    given, costs = fp.schedules.zbv(2, 16), fp.Costs.uniform(4)
    scale = [10, 90, 15, 30, 120, 8, 40, 12, 70, 25, 9, 100, 18, 33, 60, 11]
    steered = fp.schedules.reorder(given, given.parents, work=scale, costs=costs)
    assert fp.simulate(given, costs, scale=scale).bubble > 0.1
    assert fp.simulate(steered, costs, scale=scale).bubble < 0.02


def language_model(blocks, head, transfers=None, ties=()):
    times, held = [0.1, *[1] * blocks, head], [0, *[10] * blocks, 20]
    columns = zip(times, held, transfers or [0] * len(times), strict=True)
    layers = [Layer(t, t, t, size, size, output=output) for t, size, output in columns]
    return Profile(layers, [Leaves(readers, gradients=size) for readers, size in ties], LinkSpeeds(bandwidth=1))


def cut(profile, ranks, microbatches, limit=math.inf):
    return arrange(Budget(profile, Forest.flat(microbatches), activations=limit), ranks)


def step_time(profile, layout, microbatches, limit):
    costs = profile.costs(layout)
    try:
        return fp.simulate(search(costs, layout.placement, microbatches, limit, effort=0.02), costs).makespan
    except fp.Error:
        return math.inf


@pytest.mark.parametrize(("head", "limit"), [(1, 80), (3, 80), (4.5, 200), (3, 50)])
def test_the_cut_is_near_the_best_of_all_cuts(head, limit):
    profile = language_model(6, head)
    layouts = [
        Partition((0, *cuts, 8), placement)
        for placement in [(0, 1), (0, 1, 1, 0), (0, 1, 0, 1)]
        for cuts in combinations(range(1, 8), len(placement) - 1)
    ]
    best = min(step_time(profile, layout, 6, limit) for layout in layouts)
    assert step_time(profile, cut(profile, 2, 6, limit), 6, limit) <= 1.02 * best


def test_the_cut_keeps_a_costly_tie_on_one_rank_and_avoids_a_costly_boundary():
    assert cut(language_model(6, 2, ties=[((0, 7), 50)]), 2, 8).placement == (0, 1, 1, 0)
    for layer in range(7):
        layout = cut(language_model(6, 2, transfers=[50 * (n == layer) for n in range(8)]), 2, 8)
        crossings = [
            layout.bounds[n] for n in range(1, len(layout.placement)) if len({*layout.placement[n - 1 : n + 1]}) > 1
        ]
        assert layer + 1 not in crossings


def fullest(held, layout):
    loads = [0] * len(layout.placement)
    for rank, (start, stop) in zip(layout.placement, pairwise(layout.bounds), strict=True):
        assert start < stop
        loads[rank] += sum(held[start:stop])
    return max(loads)


def holding(held, times=None):
    times = times or [1] * len(held)
    return Profile([Layer(t, t, t, size, size) for t, size in zip(times, held, strict=True)])


def test_a_cut_that_no_single_move_leads_to_is_found():
    assert cut(holding([3, 8, 3, 3, 3]), 3, 4, 9).bounds == (0, 1, 2, 5)


@pytest.mark.parametrize("seed", range(150))
def test_a_limit_is_refused_only_if_no_cut_fits(seed):
    random = Random(seed)
    down = tuple(range(ranks := random.randint(1, 4)))
    count, unit = random.randint(ranks, 11), random.choice([1, 0.1])
    held = [unit * random.choice([0, 1, 2, 3, 3, 5, 8, 13]) for _ in range(count)]
    profile = holding(held, random.choices([0, 1, 9], k=count))
    least = min(
        fullest(held, Partition((0, *cuts, count), placement))
        for placement in (down, down + down[::-1], down + down)
        for cuts in combinations(range(1, count), len(placement) - 1)
    )
    layout = cut(profile, ranks, 1, least)
    assert (layout.bounds[0], layout.bounds[-1], fullest(held, layout)) == (0, count, pytest.approx(least))
    if least:
        with pytest.raises(fp.Error, match="No cut fits") as caught:
            cut(profile, ranks, 1, least * random.choice([0, 0.999]))
        assert float(str(caught.value).split()[-1].rstrip(".")) == pytest.approx(least)


def test_a_limit_that_no_cut_fits_gives_one_that_fits():
    profile = language_model(6, 5)
    with pytest.raises(fp.Error, match="The least found that fits is 40"):
        cut(profile, 2, 8, 39)
    assert step_time(profile, cut(profile, 2, 8, 40), 8, 40) < math.inf


def random_profile(random):
    layers = []
    for _ in range(random.randint(3, 8)):
        times, (held, left) = random.choices([0, 1, 3], k=3), random.choices([0, 10, 90], k=2)
        layers.append(Layer(*times, held, left, held + 20, max(held, left) + 5, left, random.choice([1, 8, 30])))
    leaves = [Leaves((n,), *random.choices([0, 5, 40], k=4)) for n in range(len(layers))]
    links = LinkSpeeds(random.choice([0, 2]), 10, 5, random.random() < 0.5)
    return Profile(layers, [*leaves, Leaves((0, len(layers) - 1), 9, 9)], links, 2, random.random() < 0.3)


@pytest.mark.parametrize("seed", range(8))
def test_the_least_device_memory_that_an_error_gives_fits(seed):
    profile, ranks = random_profile(random := Random(seed)), random.randint(1, 3)
    forest = Forest(random.choice([(None,) * 5, (None, 0, 1, None, 3)]), (1,) * 5)
    with pytest.raises(fp.Error, match="No cut fits device_memory=1") as caught:
        arrange(Budget(profile, forest, 1), ranks)
    least = int(str(caught.value).split("fits is ")[1].split(".")[0])
    budget = Budget(profile, forest, least * (1 + seed % 2 / 4))
    partition = arrange(budget, ranks)
    schedule = budget.fitting(partition, problem := budget.problem(partition), 8)
    assert max(memory.peak for memory in budget.usage(partition, schedule, problem.costs)) <= budget.device
