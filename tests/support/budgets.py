"""Plans for a budget, beside what torch's profiler or its CUDA allocator sees."""

import re
from typing import NamedTuple

import optree
import pytest
import torch
import torch.nn.functional as F

import fpipe as fp

WIDTH, VOCABULARY = 64, 500


def embed(table, _, tokens):
    return F.embedding(tokens, table)


def block(p, h, _):
    return h + F.linear(F.gelu(F.linear(F.layer_norm(h, (WIDTH,)), p["up"])), p["down"])


def head(table, h, tokens):
    return fp.Mean(F.cross_entropy(F.linear(h, table).float(), tokens, reduction="sum"), len(tokens))


def language_model(blocks=6, dtype=torch.float32, tokens=1024):
    torch.manual_seed(0)
    layers = [{"up": torch.randn(4 * WIDTH, WIDTH), "down": torch.randn(WIDTH, 4 * WIDTH)} for _ in range(blocks)]
    params = optree.tree_map(lambda x: x.to(dtype) / 16, {"wte": torch.randn(VOCABULARY, WIDTH), "blocks": layers})
    stages = [fp.Stage(embed, "wte"), *(fp.Stage(block, f"blocks.{n}") for n in range(blocks)), fp.Stage(head, "wte")]
    return stages, params, torch.randint(VOCABULARY, (tokens,))


def least_budget(plan):
    with pytest.raises(fp.Error, match="No cut fits device_memory=1000") as caught:
        plan(device_memory=1000)
    return int(re.search(r"The least found that fits is (\d+)\.", str(caught.value))[1])


def rise(device, fn):
    """What `fn` returns, and the most bytes that it adds to the device."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return fn(), torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        result = fn()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return result, int(torch.tensor(sizes).cumsum(0).max())


class Peaks(NamedTuple):
    budget: float
    planned: tuple  # this rank's bytes by kind
    planning: float
    training: float
    recorded: tuple

    def check(self):
        assert max(self.planning, self.training, self.planned.peak) <= self.budget
        assert self.training == pytest.approx(self.planned.peak, rel=0.15)


def peaks(world, room, dtype=torch.float32, donate=True, sharded=False):
    """Plan for `room` times the least budget, and train for two steps with the README's loop."""
    stages, params, batch = language_model(dtype=dtype)
    optimizer = fp.optim.adamw(1e-3, donate=donate)
    options = {"sharded": sharded} | ({"optimizer": optimizer} if donate else {})  # The default must suit the other.

    def plan(**limit):
        return fp.plan(stages, params, batch, world, microbatches=4, **options, **limit)

    def train():
        own = pipe.shard(params)
        state = optimizer.init(own)
        for _ in range(2):
            _loss, grads = pipe.value_and_grad(own, batch)
            own, state = optimizer.update(grads, state, own)

    budget = room * least_budget(plan)
    there = torch.cuda.memory_allocated() if world.device.type == "cuda" else batch.nbytes
    pipe, planning = rise(world.device, lambda: plan(device_memory=budget))
    training = rise(world.device, train)[1]
    recorded = pipe.record(pipe.shard(params), batch, memory=True).usage[world.rank]
    return Peaks(budget, pipe.plan.memory[world.rank], there + planning, there + training, recorded)
