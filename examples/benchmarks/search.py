"""`schedules.search` in the simulator: against the Zero Bubble paper, against other libraries' orders, and its time."""

import argparse
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from random import Random
from statistics import fmean
from timeit import timeit

import fpipe as fp
from fpipe.programs.forests import Forest
from fpipe.schedules.budgets import Budget
from fpipe.schedules.cuts import arrange
from fpipe.schedules.greedy import Problem
from fpipe.schedules.profiles import Layer, LinkSpeeds, Profile

sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))
import paper_cases
import uneven_cases


def timed_search(costs, *arguments, **keywords):
    start = time.process_time()
    schedule = fp.schedules.search(costs, *arguments, **keywords)
    return fp.simulate(schedule, costs), time.process_time() - start


def paper():
    for case in paper_cases.CASES:
        for times in 1, 2:
            limit = times * case.ranks * case.costs.held_after_forward[0]
            timeline, seconds = timed_search(case.costs, range(case.ranks), case.microbatches, limit, measure="span")
            theirs = case.bubble[f"ZB-{times}p"]
            print(f"{case.name:16} ZB-{times}p {theirs:.4f}  search {timeline.span_bubble:.4f}  {seconds:.1f} s")


def lower_bound(case):
    """The busiest rank's work, and what it must idle before its first I, on the placement where that is least."""
    scale, limit = [1] * case.microbatches, case.memory_limit
    return min(
        Problem(costs, ranks, Forest((None,) * len(scale), tuple(scale)), [limit] * len(set(ranks))).bound
        for costs, ranks in case.placements()
    )


def best_of_torch(case):
    from torch_schedules import PEERS, torch_schedule

    makespans = []
    for name in PEERS:
        with suppress(ValueError):  # It refuses some sizes.
            order = torch_schedule(name, case.costs.stages // 2, case.microbatches).pipeline_order
            schedule = fp.Schedule([str(cell) for cell in order[rank] if cell] for rank in sorted(order))
            timeline = fp.simulate(schedule, case.costs)
            makespans += [timeline.makespan] * (max(timeline.peak_memory) <= case.memory_limit)
    return min(makespans)


def uneven(cases):
    rows = []
    for case in cases:
        found = [timed_search(*posed, case.microbatches, case.memory_limit) for posed in case.placements()]
        bound = case.lower_bound or lower_bound(case)
        ours, theirs = min(timeline.makespan for timeline, _ in found), case.best_peer or best_of_torch(case)
        rows.append((ours / bound - 1, theirs / bound - 1, max(seconds for _, seconds in found)))
        print(f"{case.name:16} over the bound: search {rows[-1][0]:6.2%}  best peer {rows[-1][1]:6.2%}", flush=True)
    ours, theirs, seconds = zip(*rows, strict=True)
    print(
        f"mean: search {fmean(ours):.2%}, best peer {fmean(theirs):.2%}; the slowest search took {max(seconds):.1f} s"
    )


def scaling():
    """The host's time for the cut, which `plan` searches once, and for steering, which every uneven step pays."""
    for ranks, microbatches in (2, 16), (8, 32), (16, 64):
        times = [0.1, *[1] * (5 * ranks), 4]
        profile = Profile([Layer(*[each] * 5) for each in times], links=LinkSpeeds(latency=0.02))
        schedule, sizes = fp.schedules.zbv(ranks, microbatches), Random(0).choices(range(5, 100), k=microbatches)
        budget = Budget(profile, Forest.flat(microbatches), activations=5 * ranks)
        cut = timeit(partial(arrange, budget, ranks), number=1, timer=time.process_time)
        step = partial(fp.schedules.reorder, schedule, schedule.parents, work=sizes)
        steering = timeit(step, number=10, timer=time.process_time) / 10
        print(f"{ranks} ranks, {microbatches} microbatches: the cut {cut:.1f} s, steering {steering * 1e3:.1f} ms")


if __name__ == "__main__":
    parts = {
        "paper": paper,
        "uneven": lambda: uneven(uneven_cases.CASES),
        "random": lambda: uneven(map(uneven_cases.random_case, range(24))),
        "scaling": scaling,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    for part in parser.parse_args().parts:
        parts[part]()
