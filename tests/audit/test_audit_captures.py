"""What a stage does to the things that it captures is noticed in the step in which it begins, on every layout."""

import collections
import contextvars
import dataclasses
import itertools
import random
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from launch import job
from models import autograd, close
from test_audit import Average, function, hooked, last, model
from test_audit_later import Attach, penalty
from torch.utils.checkpoint import checkpoint

import fpipe as fp
from fpipe.audit import captures

KEPT = torch.zeros(())
pytestmark = pytest.mark.filterwarnings("ignore:jit runs stage")


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object

    @property
    def wrapped(self):
        return self.value


def impurities():
    """By name: what a stage begins to do without a change to its graph's size, and the message."""
    total, mean, average, norm = torch.zeros(()), torch.zeros(4).double(), Average(), torch.nn.BatchNorm1d(4).double()
    own, rng, python = torch.Generator(), np.random.default_rng(0), random.Random(0)
    captured, draws = "that it captures from outside", "generator of its own"
    slotted = Slotted(torch.zeros(()))
    return {
        "a write to a slot": (lambda p, h, b: slotted.wrapped.add_(1), captured),
        "a write through a weak reference": (lambda p, h, b, weak=weakref.ref(KEPT): weak().add_(1), captured),  # noqa: B008
        "a write": (lambda p, h, b: total.add_(1), captured),
        "a write to a default": (lambda p, h, b, total=total: total.add_(1), captured),
        "a generator's method": (lambda p, h, b, draw=rng.random: draw(), draws),
        "a write through data": (lambda p, h, b: mean.data.add_(h[0]), captured),
        "statistics": (lambda p, h, b: F.batch_norm(h, mean, mean.exp(), training=True), captured),
        "a module's statistics": (lambda p, h, b: norm(h), captured),
        "an assignment": (lambda p, h, b: average(h), captured),
        "torch's generator": (lambda p, h, b: torch.rand(4, generator=own), draws),
        "NumPy's generator": (lambda p, h, b: rng.random(), draws),
        "Python's generator": (lambda p, h, b: python.random(), draws),
        "the batch's sign": (lambda p, h, b: b["x"].data.neg_(), "changed the batch at 'x'"),
        "the batch's order": (lambda p, h, b: b["ids"].data.copy_(b["ids"].flip(0)), "changed the batch at 'ids'"),
        "an array of the batch": (lambda p, h, b: b["array"].fill(1), "changed the batch at 'array'"),
        "an integer leaf": (lambda p, h, b: p["count"].data.add_(1), "changed the parameter 'b.count'"),
    }


def begins_later(world, name, jit=False):
    act, message = impurities()[name]

    def middle(p, h, b):
        if b["on"]:
            with torch.no_grad():
                act(p, h, b)
        return h @ p["w"]

    stages, params, batch = model(middle)
    params["b"]["count"] = torch.zeros((), dtype=torch.int64)
    batch |= {"ids": torch.arange(12), "array": np.zeros(12)}
    pipe = fp.Pipeline(stages, fp.schedules.gpipe(world.size, 2), world, jit=jit)
    params = pipe.shard(params)
    for _ in range(2):
        pipe.value_and_grad(params, batch | {"on": False})
    with pytest.raises(fp.Error, match=message):
        pipe.value_and_grad(params, batch | {"on": True})
    if "batch" not in name:  # whose second change may undo nothing new
        with pytest.raises(fp.Error, match=message):
            pipe.value_and_grad(params, batch | {"on": True})


@pytest.mark.parametrize("name", impurities())
def test_an_impurity_that_begins_in_a_later_step_is_refused(name):
    with fp.local(2) as world:
        begins_later(world, name)
        if name == "NumPy's generator":
            begins_later(world, name, jit=True)


@pytest.mark.multiprocess
def test_it_is_refused_in_real_processes():
    job(2).run(begins_later, "a write")
    job(2).run(begins_later, "NumPy's generator")


def test_what_the_code_does_not_name_is_found_by_a_review():
    hidden, step = itertools.repeat(torch.zeros(())), 0
    stages, params, batch = model(lambda p, h, b: h @ p["w"] * (next(hidden).add_(1) if step else 1))
    with fp.local(1) as world, pytest.raises(fp.Error, match="that it captures from outside"):
        pipe = fp.Pipeline(stages, fp.schedules.gpipe(1, 1), world)
        for step in range(16):  # noqa: B007
            pipe.value_and_grad(params, batch)


SHARED = None


def set_global(value):
    global SHARED
    SHARED = value


def channels():
    """By name: a function that leaves a value, and one that takes it, or gives 0."""
    losses, queue, named, space = [], collections.deque(), collections.defaultdict(list), SimpleNamespace()

    class Tracker:
        loss = 0

    def take_all():
        total = sum(losses)
        losses.clear()
        return total

    slotted, local, variable = Slotted(0), threading.local(), contextvars.ContextVar("z", default=0)
    set_global(0)
    return {
        "a slot": (lambda h, b: setattr(slotted, "value", penalty(h)), lambda: slotted.value),
        "a thread's own": (lambda h, b: setattr(local, "z", penalty(h)), lambda: getattr(local, "z", 0)),
        "a context variable": (lambda h, b: variable.set(penalty(h)), variable.get),
        "an integer": (lambda h, b: set_global(len(h)), lambda: SHARED),
        "a shape": (lambda h, b: setattr(space, "z", h.shape), lambda: getattr(space, "z", [0])[0]),
        "a flag": (lambda h, b: named.update(z=bool(h.any())), lambda: named.get("z", False)),
        "a list of numbers": (lambda h, b: losses.append(h.sum().item()), take_all),
        "a list": (lambda h, b: losses.append(penalty(h)), take_all),
        "a queue of pairs": (
            lambda h, b: queue.append(("z", h.detach())),
            lambda: queue.pop()[1].sum() if queue else 0,
        ),
        "a dict of lists": (lambda h, b: named["z"].append(penalty(h)), lambda: sum(named.pop("z", []))),
        "an attribute": (lambda h, b: setattr(space, "z", penalty(h)), lambda: getattr(space, "z", 0)),
        "a class": (lambda h, b: setattr(Tracker, "loss", penalty(h)), lambda: Tracker.loss),
        "a global number": (lambda h, b: set_global(h.sum().item()), lambda: SHARED),
        "a part of the batch": (lambda h, b: set_global(b["x"]), lambda: torch.as_tensor(SHARED).sum()),
        "a weight of 0 for now": (lambda h, b: losses.append(penalty(h)), lambda: 0 * take_all()),
    }


def through_a_channel(world, name, schedule="gpipe", start=0, jit=False):
    leave, take = channels()[name]

    def head(w, h, b):
        return fp.Mean(last(w, h, b).total + take(), len(h))

    stages, params, batch = model(lambda p, h, b: (step >= start and leave(h, b), h @ p["w"])[1])
    stages[2] = fp.Stage(head, "c")
    stages.insert(2, fp.Stage(lambda _, h, b: h))
    pipe = fp.Pipeline(stages, fp.schedules.BY_NAME[schedule](world.size, 2), world, jit=jit)
    with pytest.raises(fp.Error, match=r"(?i)pass it on in the activation"):
        for step in range(start + 1):  # noqa: B007
            pipe.value_and_grad(pipe.shard(params), batch)
    assert step == start


@pytest.mark.parametrize("name", channels())
def test_a_value_that_goes_around_the_activation_is_refused(name):
    for ranks, schedule, start in (1, "gpipe", 0), (2, "one_f_one_b", 0), (2, "zbv", 2):
        with fp.local(ranks) as world:
            through_a_channel(world, name, schedule, start)


@pytest.mark.parametrize("name", channels())
@pytest.mark.multiprocess
def test_it_is_refused_where_the_reader_finds_nothing(name):
    job(2).run(through_a_channel, name)


def test_a_stage_may_not_read_what_it_left_for_the_next_microbatch():
    space = SimpleNamespace(mean=0.0)

    def middle(p, h, b):
        space.mean = 0.9 * space.mean + 0.1 * h.mean().item()
        return h @ p["w"] * (1 + 1e-6 * space.mean)

    stages, params, batch = model(middle)
    with fp.local(1) as world, pytest.raises(fp.Error, match=r"space\.mean by stage 1"):
        fp.Pipeline(stages, fp.schedules.gpipe(1, 2), world).value_and_grad(params, batch)


def read_in_a_backward(name):
    """The middle and the last stage's layers. Microbatches would mix, or the ranks would not see the value."""
    space = SimpleNamespace(factor=1.0)

    def leave(h):
        space.factor = h.detach().mean()
        return h

    scale = hooked(lambda g: g * space.factor)
    return {
        "its own forward's": (lambda h: scale(leave(h)), torch.clone),
        "a later forward's": (scale, leave),
        "a later backward's": (scale, hooked(leave)),
        "in a checkpoint": (
            lambda h: checkpoint(lambda h: h * space.factor, leave(h), use_reentrant=False),
            torch.clone,
        ),
    }[name]


def through_a_backward(world, name):
    lower, upper = read_in_a_backward(name)
    stages, params, batch = model(lambda p, h, b: lower(h @ p["w"]))
    stages[2] = fp.Stage(lambda w, h, b: last(w, upper(h), b), "c")
    pipe = fp.Pipeline(stages, fp.schedules.gpipe(world.size, 2), world, cuts=[2][: world.size - 1])
    with pytest.raises(fp.Error, match=r"space\.factor"):
        pipe.value_and_grad(pipe.shard(params), batch)


@pytest.mark.parametrize("name", ["its own forward's", "a later forward's", "a later backward's", "in a checkpoint"])
@pytest.mark.multiprocess
def test_a_value_that_only_a_backward_reads_is_refused(name):
    job(2).run(through_a_backward, name)
    for ranks in (2,) if "backward" in name else (1, 2):  # In one slot, both are one backward.
        with fp.local(ranks) as world:
            through_a_backward(world, name)


@pytest.mark.parametrize("stages_that_share", [1, 2])
@pytest.mark.parametrize("in_checkpoint", [False, True])
def test_a_backward_may_read_a_plain_value_of_its_forward_until_another_replaces_it(stages_that_share, in_checkpoint):
    space = SimpleNamespace(rows=0, calls=0)

    def middle(p, h, b):
        space.rows, space.calls = len(h), space.calls + 1
        if in_checkpoint:
            return checkpoint(lambda h: (h / space.rows).sin(), h @ p["w"], use_reentrant=False)
        return hooked(lambda g: g / space.rows)(h @ p["w"])

    stages, params, batch = model(middle)
    stages[1:2] *= stages_that_share
    even, uneven = (fp.Microbatches({"x": x} for x in batch["x"].split(rows)) for rows in (4, [3, 6, 3]))
    with fp.local(1) as world:
        pipe = fp.Pipeline(stages, fp.schedules.gpipe(1, 3), world)
        close(pipe.value_and_grad(params, even), autograd(stages, params, even))
        with pytest.raises(fp.Error, match=r"space\.rows"):
            pipe.value_and_grad(params, uneven)


def write_later_beside_a_collective(world):
    total = torch.zeros(())

    def middle(p, h, b):
        torch.distributed.all_reduce(torch.ones(()))
        return h @ p["w"] * (total.add_(1).item() if b["on"] else 1.0)

    stages, params, batch = model(middle)
    pipe = fp.Pipeline(stages, fp.schedules.gpipe(1, 2), world)
    pipe.value_and_grad(pipe.shard(params), batch | {"on": False})
    pipe.value_and_grad(pipe.shard(params), batch | {"on": True})


@pytest.mark.multiprocess
def test_a_stage_with_collectives_may_not_begin_to_write_later():
    for outcome in job(2).attempt(write_later_beside_a_collective, replicas=2, timeout=5):
        assert "that it captures from outside" in outcome.text


def test_it_is_refused_under_jit():
    with fp.local(2) as world:
        through_a_channel(world, "a list", jit=True)


def harmless(world):
    """Two stages share logs, a running total, a cache, a generator that they seed, and a place for their own values."""
    log, totals, cache, space, own = [], collections.defaultdict(float), {}, SimpleNamespace(), torch.Generator()

    def middle(p, h, b):
        space.weight = p["w"] * torch.rand(4, generator=own.manual_seed(len(h)))
        log.append((h.detach().norm(), h.sum().item()))
        totals["norm"] += h.detach().norm()
        if len(h) not in cache:
            cache[len(h)] = h.new_ones(len(h), 1).cumsum(0)
        return h @ space.weight * cache[len(h)]

    stages, params, batch = model(middle)
    stages.insert(1, stages[1])
    pipe = fp.Pipeline(stages, fp.schedules.gpipe(2, 2), world)
    for step in range(18):
        parts = fp.Microbatches({"x": x} for x in batch["x"].tensor_split([1 + step % 4]))
        log.clear()
        value, grads = pipe.value_and_grad(pipe.shard(params), parts)
        calls = len(log)
        assert not totals["norm"].isnan() and not any(norm.isnan() for norm, _ in log)
        close((value, pipe.gather(grads)), autograd(stages, params, parts))
    return calls


@pytest.mark.multiprocess
def test_logs_and_caches_are_no_fault_and_cost_no_runs_once_they_are_known():
    assert job(2).run(harmless) == [2, 2]
    with fp.local(2) as world:
        assert harmless(world) == 4


def test_a_log_that_grows_in_every_step_costs_no_runs():
    history, losses, calls = [], [], []

    def middle(p, h, b):
        calls.append(len(losses))
        history[-1]["norm"] = h.detach().norm()
        return checkpoint(torch.sin, h @ p["w"], use_reentrant=True)

    stages, params, batch = model(middle)
    with fp.local(1) as world:
        pipe = fp.Pipeline(stages, fp.schedules.gpipe(1, 2), world)
        for _ in range(4):
            history.append({})
            losses.append(float(pipe.value_and_grad(params, batch)[0]))
    assert calls.count(2) == calls.count(3) == 2


def test_a_trained_parameter_that_is_captured_later_is_refused():
    stages, params, batch = model(lambda p, h, b: h @ params["a"] if b["on"] else h)
    with fp.local(1) as world:
        pipe = fp.Pipeline(stages, fp.schedules.gpipe(1, 3), world)
        pipe.value_and_grad(params, batch | {"on": False})
        with pytest.raises(fp.Error, match="captures a parameter of shape"):
            pipe.value_and_grad(params, batch | {"on": True})


def attached(h, weight):
    return Attach.apply(h, weight * penalty(h), lambda g: g.new_ones(()))


def in_numpy(h, weight):
    return function(lambda g, y: torch.from_numpy(g.numpy() + weight.numpy() * y.detach().numpy()))(h)


class Pull(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, weight):
        ctx.save_for_backward(h, weight)
        return h.clone()

    @staticmethod
    def backward(ctx, g):
        h, weight = ctx.saved_tensors
        return g + weight * h, None


def opaque():
    """By name: a layer whose backward is linear until the tensor `weight` is not 0, or `step` reaches 2."""
    pull = torch.compile(lambda h, weight: Pull.apply(h, weight), backend="aot_eager")
    late = torch.compile(lambda h, on: Pull.apply(h, h.new_ones(())) if on else h * 1, backend="aot_eager")
    return {
        "a checkpoint": lambda h, weight, step: checkpoint(attached, h, weight, use_reentrant=True),
        "a kernel": lambda h, weight, step: in_numpy(h, weight),
        "compiled code": lambda h, weight, step: pull(h, weight),
        "code that is compiled again": lambda h, weight, step: late(h, step >= 2),
    }


@pytest.mark.parametrize(
    ("name", "in_batch"),
    [("a checkpoint", False), ("a kernel", True), ("compiled code", False), ("code that is compiled again", False)],
)
@pytest.mark.slow
def test_a_backward_that_leaves_no_trail_and_stops_being_linear(name, in_batch):
    layer, weight = opaque()[name], torch.zeros((), dtype=torch.float64)
    stages, params, batch = model(lambda p, h, b: layer(h @ p["w"], b.get("weight", weight), step))
    with fp.local(2) as world:
        pipe = fp.Pipeline(stages, fp.schedules.zb_h1(2, 3), world)
        for step in range(3):
            now = torch.tensor(step // 2 * ("again" not in name), dtype=torch.float64)
            given = batch | {"weight": now} if in_batch else (weight.copy_(now), batch)[1]
            parts = fp.Microbatches(given | {"x": x} for x in batch["x"].chunk(3))
            close(pipe.value_and_grad(params, parts), autograd(stages, params, parts))


def test_the_search_does_not_follow_an_assert_into_pytest():
    def stage(p, h, b):
        assert h is not KEPT

    found = captures.find({0: stage})
    assert found.is_whole and found.reaches(globals(), "KEPT")
    assert not any("@pytest_ar" in holder.path for holder in found.holders.values())
