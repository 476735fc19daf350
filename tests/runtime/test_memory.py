"""With the garbage collector off, memory follows the microbatches in flight."""

import gc
import time

import optree
import pytest
import torch
from launch import job
from models import SCHEDULES, head, model, schedule, tokens

import fpipe as fp


def allocations(fn):
    """The most bytes that tensors made by `fn` held at once, and what they hold after it."""
    gc.disable()
    try:
        with torch.profiler.profile(profile_memory=True) as profile:
            result = fn()
            time.sleep(0.05)  # The profiler would miss a tensor that gloo's thread is the last to let go of.
            del result
    finally:
        gc.enable()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    held = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0)
    return int(held.max()), int(held[-1])


def peaks(world, name, method):
    stages, params = model()
    stages[-1] = fp.Stage(lambda t, h, b: (head(t, h, b), fp.Concat((h @ t.T)[:, 0, 0])), "wte")
    found = []
    for count in (8, 80):
        pipe = fp.Pipeline(stages, schedule(name, world.size, count), world)
        own, batch = pipe.shard(params), fp.Microbatches([tokens(1, 2000)] * count)
        peak, left = allocations(lambda: getattr(pipe, method)(own, batch))  # noqa: B023
        assert left == 0
        found.append(peak)
    return found


@pytest.mark.parametrize(
    ("name", "method"), [("one_f_one_b", "value_and_grad"), ("zbv", "value_and_grad"), ("zbv", "apply")]
)
@pytest.mark.multiprocess
def test_ten_times_the_microbatches_have_the_same_peak(name, method):
    with fp.local(2) as world:
        results = [peaks(world, name, method)]
    hidden = 2000 * 6 * 8
    for few, many in results + job(2).run(peaks, name, method):
        assert many < few + 3 * hidden  # the receives that are posted ahead have grown to their size


def differentiated_peaks(world):
    stages, params = model()
    stages[-1] = fp.Stage(lambda table, h, _: fp.Concat((h @ table.T).mean(1)), "wte")
    pipe = fp.Pipeline(stages, schedule("one_f_one_b", world.size, 8), world)
    step = torch.func.grad(lambda own, batch: pipe(own, batch).logsumexp(0).sum())
    own, batches = pipe.shard(params), [fp.Microbatches([tokens(1, 2000)] * count) for count in (8, 64)]
    step(own, batches[0])
    return [allocations(lambda: step(own, batch))[0] for batch in batches]  # noqa: B023


@pytest.mark.multiprocess
def test_a_differentiated_call_has_the_same_peak_at_8_and_64_microbatches():
    for few, many in job(2).run(differentiated_peaks):
        assert many < few + 2000 * 6 * 8 / 2  # Half an activation is room for the longer result.


def leftovers(world, name):
    stages, params = model()
    stages[2] = fp.Stage(stages[2].fn, stages[2].params, remat=True)
    pipe = fp.Pipeline(stages, schedule(name, world.size, 4), world, sharded=True)
    own = pipe.shard(params)
    return allocations(lambda: pipe.value_and_grad(own, tokens(8)))[1]


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.multiprocess
def test_nothing_outlives_a_step(name):
    with fp.local(2, replicas=2) as world:
        assert leftovers(world, name) == 0
    assert job(2).run(leftovers, name) == [0, 0]


def objects_after_steps(world):
    stages, params = model(2)
    pipe = fp.Pipeline(stages, fp.schedules.zbv(2, 2), world)
    own, counts = optree.tree_map(torch.Tensor.float, pipe.shard(params)), []
    gc.disable()
    try:
        with torch.autocast("cpu", torch.bfloat16):
            for step in range(200):
                pipe.value_and_grad(own, tokens(2 + step % 5, 1 + step))
                if step % 100 == 99:
                    counts.append(len(gc.get_objects()))
    finally:
        gc.enable()
    return counts[1] - counts[0]


@pytest.mark.multiprocess
def test_steps_with_changing_shapes_leave_no_objects_behind():
    assert max(job(2).run(objects_after_steps)) < 50


def test_a_total_does_not_keep_the_memory_that_it_is_a_view_of():
    stages = [fp.Stage(lambda w, _, x: fp.Mean((w * x).expand(100_000).cumsum(0)[-1], 1), "")]
    with fp.local(1) as world:
        pipe = fp.Pipeline(stages, fp.schedules.one_f_one_b(1, 20), world)
        peak, _ = allocations(lambda: pipe.value_and_grad(torch.ones(()), torch.ones(20)))
    assert peak < 10 * 400_000
