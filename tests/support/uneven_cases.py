"""Invented profiles of models with a light first stage and a heavy last one."""

from random import Random
from typing import NamedTuple

from fpipe.programs.simulate import Costs


class Case(NamedTuple):
    """`costs` are for two stages per rank.

    `best_peer` is the shortest simulated makespan within the limit among the orders of torch 2.13 and of
    sail-sg/zero-bubble-pipeline-parallelism. No order on any of `placements()` is shorter than `lower_bound`.
    """

    name: str
    microbatches: int
    memory_limit: int
    costs: Costs
    best_peer: float | None = None
    lower_bound: float | None = None

    def placements(self):
        """The costs and the placement for a V, for a loop, and for one stage per rank."""
        down = tuple(range(self.costs.stages // 2))
        columns = list(vars(self.costs).values())[:5]
        f, i, w, after_f, after_i = ([a + b for a, b in zip(c[::2], c[1::2], strict=True)] for c in columns)
        if not self.costs.input_grad[0]:  # The first stage leaves all of its backward to W.
            i[0], w[0], after_i[0] = 0, i[0] + w[0], after_f[0]
        paired = Costs(f, i, w, after_f, after_i, self.costs.latency)
        return [(self.costs, down + down[::-1]), (self.costs, down + down), (paired, down)]


# fmt: off
_NOISY = [
    (1972, 2629, 1314), (2031, 2708, 1354), (1882, 2510, 1255), (2125, 2834, 1417), (2129, 2839, 1420),
    (2061, 2749, 1374), (1864, 2485, 1243), (2008, 2678, 1339), (1931, 2575, 1287), (1900, 2533, 1267),
    (2181, 2908, 1454), (2199, 2931, 1466), (1818, 2424, 1212), (2144, 2859, 1429), (2041, 2722, 1361),
    (1953, 2604, 1302), (1913, 2551, 1276), (2070, 2760, 1380), (1983, 2644, 1322), (2074, 2766, 1383),
    (2065, 2753, 1376), (1853, 2471, 1235), (2107, 2810, 1405), (2193, 2924, 1462), (2188, 2917, 1459),
    (2045, 2727, 1364), (1818, 2424, 1212), (1802, 2402, 1201), (1854, 2471, 1236), (2176, 2902, 1451),
]
# Microbatches, latency, memory limit, (best peer, lower bound) at that limit and at twice that, and for each stage
# (F, I, W, held after F, held after I).
_TABLE = [
    (8, 0, 3200, (223800, 217200), (217200, 217200),
     [(4050, 0, 8100, 400, 400), *[(4000, 4000, 4000, 400, 240)] * 6, (5000, 5000, 5000, 400, 240)]),
    (12, 800, 3200, (313250, 310050), (313250, 304200),
     [(4050, 0, 8100, 400, 400), *[(4000, 4800, 3200, 400, 240)] * 6, (4400, 4800, 4000, 200, 120)]),
    (16, 80, 3200, (318048, 309600), (310020, 309600),
     [(2050, 0, 4100, 200, 200), *[(2000, 2222, 1778, 200, 120)] * 14, (4400, 4622, 4178, 200, 120)]),
    (32, 3000, 8000, (1122225, 1062118), (1051453, 1015050),
     [(4050, 5333, 2767, 400, 240), *[(5000, 6667, 3333, 500, 300)] * 14, (5200, 6533, 3867, 400, 240)]),
    (32, 400, 12800, (862199, 846555), (842999, 828650),
     [(3050, 0, 6100, 300, 300), *[(4000, 4444, 3556, 400, 240)] * 30, (3700, 4033, 3367, 300, 180)]),
    (64, 1200, 6400, (940583, 890026), (879706, 851191),
     [(1064, 0, 2128, 100, 100), *((*times, 200, 120) for times in _NOISY), (2461, 2781, 2140, 100, 60)]),
]
# fmt: on

CASES = [
    Case(f"p{len(stages) // 2}-m{m}-{times}x", m, times * limit, Costs(*zip(*stages, strict=True), latency), *figures)
    for m, latency, limit, *both, stages in _TABLE
    for times, figures in enumerate(both, 1)
]


def random_case(seed):
    """Another profile of this kind, with one, one and a half or two times the memory of 1F1B."""
    random = Random(seed)
    ranks, noise, share = random.choice([2, 3, 4, 6, 8, 16]), random.choice([0, 0.05, 0.15]), random.uniform(0.5, 0.7)
    microbatches = min(64, random.choice([2, 3, 4, 6]) * ranks)
    forward = [round(1000 * random.uniform(1 - noise, 1 + noise)) for _ in range(2 * ranks)]
    forward[0], forward[-1] = round(forward[0] * random.uniform(0.5, 1)), round(forward[-1] * random.uniform(1, 2))
    input_grad = [0, *(round(2 * share * time) for time in forward[1:])]
    weight_grad = [2 * f - i for f, i in zip(forward, input_grad, strict=True)]
    held = [100] * len(forward), [100] + [60] * (len(forward) - 1)
    costs = Costs(forward, input_grad, weight_grad, *held, latency=random.choice([0, 20, 100, 300]))
    return Case(f"p{ranks}-m{microbatches}-seed{seed}", microbatches, random.choice([200, 300, 400]) * ranks, costs)
