"""Orders for forests, judged by the checker, the simulator and the strict model of lowering."""

import json
import pickle
from random import Random

import pytest
from forests import random_parents

import fpipe as fp
from fpipe.schedules import BY_NAME, reorder, search


def chains(count, length):
    return [None if m % length == 0 else m - 1 for m in range(count * length)]


def depth(parents, m):
    return 0 if parents[m] is None else 1 + depth(parents, parents[m])


def kinds(schedule):
    return {action.kind for row in schedule.actions for action in row}


@pytest.mark.parametrize("name", BY_NAME)
def test_an_order_keeps_the_placement_the_backward_and_the_memory(name):
    random = Random(name)
    for _ in range(12):
        given = BY_NAME[name](random.randint(1, 4), random.randint(1, 8))
        parents = random_parents(random, random.randint(1, 20))
        work = [random.choice([0, 1, 1, 2, 5]) for _ in parents]
        found = reorder(given, parents, work=work)
        assert (found.placement, found.parents) == (given.placement, tuple(parents))
        assert "I" in kinds(given) or "I" not in kinds(found)
        for stage in range(found.stages):
            row = [(kind, m) for s, kind, m in found.actions[found.placement[stage]] if s == stage and kind != "W"]
            for child, parent in enumerate(parents):
                own = [m for _, m in row if m in (child, parent)]
                assert own == ([child, child] if parent is None else [parent, child, child, parent])
        ancestors = max(depth(parents, m) for m in range(len(parents))) * given.stages // given.ranks
        peaks = zip(fp.simulate(found, scale=work).peak_memory, fp.simulate(given).peak_memory, strict=True)
        assert all(peak <= (before + ancestors) * max(work) + 1e-9 for peak, before in peaks)


@pytest.mark.parametrize("name", ["one_f_one_b", "interleaved", "zb_h1", "zb_h2", "interleaved_zb", "zbv", "v_half"])
@pytest.mark.parametrize(("ranks", "count"), [(2, 2), (2, 24), (4, 4), (4, 24), (8, 40)])
def test_another_number_of_microbatches_is_as_fast_as_the_schedule_for_that_number(name, ranks, count):
    found = reorder(BY_NAME[name](ranks, 2 * ranks), [None] * count)
    assert fp.simulate(found).makespan <= fp.simulate(BY_NAME[name](ranks, count)).makespan


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_chains_have_the_time_and_memory_of_seq1f1b(ranks):
    timeline = fp.simulate(reorder(fp.schedules.one_f_one_b(ranks, ranks), chains(4, 8)))
    assert timeline.makespan == 3 * (32 + ranks - 1)
    assert timeline.peak_memory[0] <= 8 + ranks - 1


@pytest.mark.parametrize("seed", range(6))
def test_search_keeps_to_the_limit_and_names_the_least(seed):
    random = Random(seed)
    parents, costs, placement = (
        random_parents(random, 10),
        fp.Costs.uniform(4),
        random.choice([(0, 1, 1, 0), (0, 1, 0, 1)]),
    )
    with pytest.raises(fp.Error, match="and its ancestors") as raised:
        search(costs, placement, 10, 1, parents=parents)
    least = float(str(raised.value).split("The least that fits is ")[1].split(",")[0])
    for limit in least, least + 3:
        found = search(costs, placement, 10, limit, parents=parents, effort=0.05)
        assert found.parents == tuple(parents)
        assert max(fp.simulate(found).peak_memory) <= limit


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0F1 0F0 0B1 0B0", r"0F1 \(rank 0, position 0\) stands before 0F0"),
        ("0F0 0F1 0I0 0B1 0W0", "0I0 .* before 0B1"),
    ],
)
def test_a_program_is_checked_against_its_parents(row, message):
    fp.Schedule([row])
    with pytest.raises(fp.Error, match=f"{message}.*0 is the parent of 1"):
        fp.Schedule([row], parents=[None, 0])


def test_parents_survive_files_and_passes_and_are_drawn():
    found = reorder(fp.schedules.zbv(2, 4), [None, 0, 0])
    assert fp.Schedule.from_csv(found.to_csv()) == pickle.loads(pickle.dumps(found)) == found
    assert fp.Schedule.from_csv("\ufeff" + found.to_csv().replace("\n", ",,\r\n")) == found
    for name in "split_backward", "fuse_backward", "forward_only", "add_transfers", "compute_only":
        assert getattr(fp.passes, name)(found).parents == (None, 0, 0)
    assert "parent>child: 0>1 0>2" in fp.pictures.terminal(found)
    assert fp.pictures.svg(found).count("is the parent of") == 2
    events = json.loads(fp.pictures.perfetto(found))["traceEvents"]
    assert {event["name"][-1] for event in events if event.get("args") == {"parent": 0}} == {"1", "2"}
