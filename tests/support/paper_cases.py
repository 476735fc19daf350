"""Tables 5 and 9 of Zero Bubble Pipeline Parallelism (Qi, Wan, Huang and Lin, arXiv 2401.10241)."""

from typing import NamedTuple

from fpipe.programs.simulate import Costs


class Case(NamedTuple):
    """One stage per rank, times in microseconds. ZB-1p and ZB-2p may hold 1 and 2 times ranks * held_after_forward."""

    name: str
    ranks: int
    microbatches: int
    costs: Costs
    bubble: dict[str, float]  # The published `Timeline.span_bubble` of each method.


METHODS = "1F1B", "ZB-H1", "ZB-H2", "ZB-1p", "ZB-2p"

# Model, ranks, microbatches, (F, I, W, held after F, held after I, latency), and the bubble of each method.
_TABLE = [
    ("1.5B", 8, 24, (18522, 18086, 9337, 402432, 147456, 601), (0.2431, 0.1585, 0.1083, 0.1585, 0.0433)),
    ("1.5B", 8, 32, (18513, 18086, 9331, 402432, 147456, 626), (0.1985, 0.1242, 0.0837, 0.1242, 0.0039)),
    ("1.5B", 8, 64, (18546, 18097, 9321, 402432, 147456, 762), (0.124, 0.0674, 0.0444, 0.0674, 0.0026)),
    ("6.2B", 8, 24, (29718, 29444, 19927, 606208, 262144, 527), (0.2347, 0.1323, 0.0698, 0.1323, 0.0029)),
    ("6.2B", 8, 32, (29802, 29428, 19530, 606208, 262144, 577), (0.1898, 0.1045, 0.0559, 0.1045, 0.0022)),
    ("6.2B", 8, 64, (29935, 29621, 19388, 606208, 262144, 535), (0.1091, 0.0554, 0.0294, 0.0554, 0.001)),
    ("14.6B", 16, 48, (11347, 11248, 8132, 757760, 327680, 377), (0.2552, 0.1397, 0.0672, 0.1397, 0.0066)),
    ("14.6B", 16, 64, (11307, 11254, 8101, 757760, 327680, 379), (0.2082, 0.1088, 0.0516, 0.1088, 0.0054)),
    ("14.6B", 16, 128, (11325, 11308, 8109, 757760, 327680, 378), (0.1251, 0.0576, 0.0266, 0.0576, 0.0028)),
    ("28.3B", 32, 96, (10419, 10207, 7715, 909312, 393216, 408), (0.2646, 0.1421, 0.0641, 0.1421, 0.0038)),
    ("28.3B", 32, 128, (10408, 10204, 7703, 909312, 393216, 408), (0.2168, 0.1106, 0.049, 0.1106, 0.0029)),
    ("28.3B", 32, 256, (10402, 10248, 7698, 909312, 393216, 460), (0.1352, 0.0594, 0.0257, 0.0594, 0.0018)),
]

CASES = [
    Case(f"{model}-p{p}-m{m}", p, m, Costs.uniform(p, *costs), dict(zip(METHODS, bubbles, strict=True)))
    for model, p, m, costs, bubbles in _TABLE
]
