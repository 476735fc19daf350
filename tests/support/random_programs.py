"""A seeded generator of small valid schedules, which shares no logic with the checker."""

import random

from fpipe.programs.schedule import Schedule


def random_schedule(seed):
    """1 to 4 ranks, any placement and order, mixed B and I/W, and for half the seeds its own, often late, sends."""
    rng = random.Random(seed)
    ranks, microbatches, transfers = rng.randint(1, 4), rng.randint(1, 4), rng.random() < 0.5
    placement = [*range(ranks), *(rng.randrange(ranks) for _ in range(rng.randint(0, 3)))]
    rng.shuffle(placement)
    rows = [[] for _ in range(ranks)]
    ready = [(0, "F", m) for m in range(microbatches)]

    def backward(stage, m):
        return stage, rng.choice("BI"), m

    while ready:  # Run a random ready action until none is left.
        stage, kind, m = ready.pop(rng.randrange(len(ready)))
        rows[placement[stage]].append(f"{stage}{kind}{m}")
        if kind == "I":
            ready.append((stage, "W", m))
        way = "F" if kind.endswith("F") else "B"
        to = stage + 1 if way == "F" else stage - 1
        if kind == "W" or to < 0:
            continue
        if to == len(placement):
            ready.append(backward(stage, m))
        elif transfers and placement[to] != placement[stage] and not kind.startswith("SEND"):
            ready.append((stage, f"SEND_{way}", m))
        else:
            if kind.startswith("SEND"):
                rows[placement[to]].append(f"{to}RECV_{way}{m}")
            ready.append((to, "F", m) if way == "F" else backward(to, m))
    return Schedule(rows)
