"""What a stage begins to do in a later step, or does for some microbatches only, is noticed in that step."""

import math
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from launch import job
from models import autograd, close
from test_audit import function, hooked, model, within_the_stage
from torch.utils.checkpoint import checkpoint

import fpipe as fp


class Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, aux, gradient):
        ctx.gradient = gradient
        return h.clone()

    @staticmethod
    def backward(ctx, g):
        return g, ctx.gradient(g), None


def penalty(h):
    return h.square().sum()


def adding(term):
    return lambda h: hooked(lambda g: g + term(h.detach()))(h)


# Each is linear while `w`, a number, and `t`, the same as a tensor, are 0.
NONLINEAR = {
    "a weight in the forward": lambda h, w, t: Attach.apply(h, w * penalty(h), lambda g: g.new_ones(())),
    "a weight in the backward": lambda h, w, t: Attach.apply(h, penalty(h), lambda g: t),
    "a loss that is switched on": lambda h, w, t: Attach.apply(h, penalty(h), lambda g: g.new_ones(()) if w else None),
    "a function that appears": lambda h, w, t: Attach.apply(h, penalty(h), lambda g: t) if w else h,
    "within a checkpoint": lambda h, w, t: checkpoint(
        NONLINEAR["a function that appears"], h, w, t, use_reentrant=True
    ),
    "a hook with a number": lambda h, w, t: adding(lambda h: w * h)(h),
    "a hook with a tensor": lambda h, w, t: adding(lambda h: t * h)(h),
    "a hook with alpha": lambda h, w, t: hooked(lambda g: g.add(h.detach(), alpha=w))(h),
    "a hook that is switched on": lambda h, w, t: hooked(lambda g: g.clamp(-0.01, 0.01) if w else None)(h),
    "a limit that comes down": lambda h, w, t: function(lambda g, _: g.clamp(max=0.01 if w else math.inf))(h),
}


def ramp(world, name, jit, weights):
    """Each row of `weights` is a step, and has one for each microbatch."""
    stages, params, batch = model(lambda p, h, b: NONLINEAR[name](h @ p["w"], now[int(b["at"])], b["t"]))
    if jit:  # which reads no tensor
        stages[1] = fp.Stage(lambda p, h, b: NONLINEAR[name](h @ p["w"], now[0], b["t"]), "b")
    pipe = fp.Pipeline(stages, fp.schedules.zb_h1(world.size, 3), world, jit=jit)
    for now in weights:
        parts = fp.Microbatches(
            {"x": x, "at": torch.tensor(at), "t": torch.tensor(now[at], dtype=x.dtype)}
            for at, x in enumerate(batch["x"].chunk(3))
        )
        value, grads = pipe.value_and_grad(pipe.shard(params), parts)
        close((value, pipe.gather(grads)), autograd(stages, params, parts))


@pytest.mark.parametrize("name", NONLINEAR)
@pytest.mark.multiprocess
def test_a_backward_that_stops_being_linear(name):
    steps = [[weight] * 3 for weight in (0.0, 0.0, 0.5, 0.7)]
    job(2).run(ramp, name, False, steps)
    with fp.local(2) as world:
        ramp(world, name, True, steps)
        ramp(world, name, False, [[0.0, 0.5, 0.0]])
        ramp(world, name, False, [[0.0, 0.0, 0.0], [0.0, 0.0, 0.5]])


@pytest.mark.parametrize("jit", [False, True])
def test_a_linear_backward_that_changes_costs_no_further_runs(jit):
    """A reversal whose strength ramps up from 0, beside a hook that begins to log."""
    calls, norms = [], []

    def middle(p, h, b):
        calls.append(None)
        h = function(lambda g, _: g * -b["t"])(h @ p["w"])
        return hooked(lambda g: norms.append(g.detach().norm().item()) if step == 2 and not jit else None)(h)

    stages, params, batch = model(middle)
    with fp.local(2) as world:
        pipe = fp.Pipeline(stages, fp.schedules.zb_h1(2, 3), world, jit=jit)
        for step in range(4):
            calls.clear()
            pipe.value_and_grad(params, batch | {"t": torch.tensor(step / 4)})
            assert not step or len(calls) <= (2 if jit else 3)
    assert len(norms) == (0 if jit else 3)


def with_two_means(world, jit, sharded):
    def middle(p, h, b):
        return hooked(torch.neg)(within_the_stage(p, h, b))

    def both(w, h, b):
        return fp.Mean((h @ w).square().sum(), len(h)) + fp.Mean(h.sum(), 2 * len(h))

    stages, params, batch = model(middle)
    expected = autograd([*stages[:2], fp.Stage(lambda *args: joined(both(*args)), "c")], params, batch)
    pipe = fp.Pipeline([*stages[:2], fp.Stage(both, "c")], fp.schedules.gpipe(2, 2), world, jit=jit, sharded=sharded)
    for _ in range(3):
        value, grads = pipe.value_and_grad(pipe.shard(params), batch)
        close((value, pipe.gather(grads)), expected)


def joined(loss):
    return fp.Sum(sum(term.total / term.count for term in loss.terms))


@pytest.mark.multiprocess
def test_the_forwards_that_only_count_may_register_hooks_and_differentiate():
    job(2).run(with_two_means, False, False)
    with fp.local(2, replicas=2) as world:
        with_two_means(world, True, False)
        with_two_means(world, False, True)


def draws_later(world, draw):
    stages, params, batch = model(lambda p, h, b: h @ p["w"] * (draw() if b["on"] else 1))
    old, new = (fp.Pipeline(stages, fp.schedules.gpipe(2, 3), world) for _ in range(2))
    for _ in range(2):
        old.value_and_grad(old.shard(params), batch | {"on": False})
    found = [pipe.value_and_grad(pipe.shard(params), batch | {"on": True}, key=0)[0] for pipe in (old, new, old, new)]
    close(found, [fp.sequential(stages, params, batch | {"on": True}, microbatches=3, key=0)[0]] * 4)


def uniform(library):
    return random.random() if library == "random" else np.random.rand()


@pytest.mark.parametrize("library", ["random", "numpy"])
@pytest.mark.multiprocess
def test_the_key_sets_draws_that_add_nothing_to_the_graph(library):
    job(2).run(draws_later, partial(uniform, library))
    with fp.local(2) as world:
        draws_later(world, partial(uniform, library))


WRITES = {
    "data": lambda p, h, on: p["w"].data.clamp_(max=0.1 if on else 9) if on else None,
    "numpy": lambda p, h, on: on and p["w"].detach().numpy().fill(1),
    "statistics": lambda p, h, on: F.batch_norm(h.detach(), p["mean"].detach(), h.new_ones(4), training=on),
}


def write_later(world, name, sharded=False):
    stages, params, batch = model(lambda p, h, b: (WRITES[name](p, h, b["on"]), h @ p["w"])[1])
    pipe = fp.Pipeline(stages, fp.schedules.gpipe(world.size, 2), world, sharded=sharded)
    params = pipe.shard(params)
    for _ in range(2):
        pipe.value_and_grad(params, batch | {"on": False})
    with pytest.raises(fp.Error, match=r"changed the parameter 'b\."):
        pipe.value_and_grad(params, batch | {"on": True})


@pytest.mark.parametrize("name", ["gpipe", "interleaved", "zbv"])
def test_a_stage_may_read_data_while_other_ranks_gather_shards(name):
    stages, params, batch = model(lambda p, h, b: h @ p["w"] * p["mean"].data)
    stages[0] = fp.Stage(lambda w, _, b: b["x"] @ w * w.data[0], "a")
    stages.insert(1, stages[1])
    with fp.local(2, replicas=2) as world:
        pipe = fp.Pipeline(stages, fp.schedules.BY_NAME[name](2, 2), world, sharded=True)
        for _ in range(2):
            close(pipe.value_and_grad(params, batch), expected := autograd(stages, params, batch))
            close(pipe.apply(params, batch), expected[0])


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.multiprocess
def test_a_write_that_raises_no_version(name):
    job(2).run(write_later, name)
    with fp.local(2, replicas=2) as world:
        write_later(world, name)
        write_later(world, "data", sharded=True)
