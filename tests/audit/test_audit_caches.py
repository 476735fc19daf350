"""Counters and values that are set once are fine until a result depends on them."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from launch import job
from models import autograd, close
from test_audit import hooked, last, model
from torch.utils.checkpoint import checkpoint

import fpipe as fp
from fpipe.core.settings import settings

pytestmark = pytest.mark.filterwarnings("ignore:jit runs stage")
REFUSAL = r"another call left|another result"


def hidden_states():
    """By name: a factor that a stage computes from what its earlier calls have left."""
    space = SimpleNamespace(calls=0, scale=None, is_ready=False, placeholder=torch.ones(()), heat=2.0)
    log, running = [], np.zeros(1)

    def warm_up(h):
        space.calls += 1
        return min(1, space.calls / 100)

    def annealed(h):
        space.heat *= 0.999
        return space.heat

    def calibrated(convert):
        def factor(h):
            if space.scale is None:
                space.scale = convert(h.detach().std())
            return float(space.scale)

        return factor

    def over_a_placeholder(h):
        if not space.is_ready:
            space.placeholder, space.is_ready = h.detach().std(), True
        return space.placeholder

    def in_a_list(h):
        if not log:
            log.append(h.detach().std())
        return log[0]

    def in_an_array(h):
        running[:] = 0.9 * running + 0.1 * h.detach().std().item()
        return running[0]

    return {
        "a counter": warm_up,
        "a slow decay": annealed,
        "a log's length": lambda h: log.append("call") or len(log),
        "a tensor": calibrated(torch.clone),
        "a number": calibrated(float),
        "an array": calibrated(torch.Tensor.numpy),
        "a random tensor": calibrated(torch.rand_like),
        "over a placeholder": over_a_placeholder,
        "in a list": in_a_list,
        "in an array": in_an_array,
    }


def read_own_state(world, name, microbatches=2, start=0, jit=False):
    factor, step = hidden_states()[name], 0
    stages, params, batch = model(lambda p, h, b: h @ p["w"] * (factor(h) if step >= start else 1.0))
    pipe = fp.Pipeline(stages, fp.schedules.gpipe(world.size, microbatches), world, jit=jit)
    params, batches = pipe.shard(params), [{"x": batch["x"] / (1 + index)} for index in range(start + 2)]
    with pytest.raises(fp.Error, match=REFUSAL):
        for step in range(start + 1 + (microbatches == 1)):
            pipe.value_and_grad(params, batches[step])
    return pipe, params, batches[-1]


@pytest.mark.parametrize("name", hidden_states())
@pytest.mark.parametrize("options", [{}, {"microbatches": 1}, {"jit": True}], ids=str)
def test_a_stage_may_not_read_what_an_earlier_call_has_left(name, options):
    with fp.local(2) as world:
        pipe, params, batch = read_own_state(world, name, **options)
        for _ in range(3):
            with pytest.raises(fp.Error, match=REFUSAL):
                pipe.value_and_grad(params, batch)


@pytest.mark.parametrize("name", ["a tensor", "over a placeholder", "in a list"])
def test_a_tensor_that_is_set_once_in_a_later_step_is_refused_in_that_step(name):
    with fp.local(2) as world:
        read_own_state(world, name, start=3)


@pytest.mark.parametrize("name", ["a number", "an array", "over a placeholder"])
@pytest.mark.parametrize("jit", [False, True])
def test_a_value_that_is_set_once_is_refused_although_the_next_call_is_that_of_remat(name, jit):
    factor = hidden_states()[name]
    stages, params, batch = model(lambda p, h, b: h @ p["w"] * factor(h), remat=True)
    with fp.local(1) as world, pytest.raises(fp.Error, match=REFUSAL):
        fp.Pipeline(stages, fp.schedules.one_f_one_b(1, 3), world, jit=jit).value_and_grad(params, batch)


def read_own_states(world):
    for name in hidden_states():
        read_own_state(world, name)


@pytest.mark.multiprocess
def test_replicas_may_not_each_keep_their_own():
    job(2).run(read_own_states, replicas=2)


def channels():
    """By name: a function that sets a constant once, and one that takes it, or gives 1."""
    named, masks, space, array = {}, [], SimpleNamespace(is_ready=False, scale=None, calls=0), np.ones(1)

    def with_a_flag(h):
        if not space.is_ready:
            space.scale, space.is_ready = h.new_full((), 2), True

    return {
        "a counter": (lambda h: setattr(space, "calls", space.calls + 1), lambda: 1 + space.calls),
        "a dict": (lambda h: named.setdefault("z", h.new_full((), 2)), lambda: named.get("z", 1)),
        "a list": (lambda h: masks or masks.append(h.new_full((), 2)), lambda: masks[0] if masks else 1),
        "a flag": (with_a_flag, lambda: space.scale if space.is_ready else 1),
        "an array": (lambda h: named.setdefault("z", np.full((), 2.0)), lambda: float(named.get("z", 1))),
        "each call's array": (lambda h: named.update(z=h.detach().numpy()), lambda: float(np.sum(named.get("z", 1)))),
        "a NumPy number": (lambda h: named.update(z=h.detach().numpy().sum()), lambda: float(named.get("z", 1))),
        "a write to an array": (lambda h: np.add(array, len(h), out=array), lambda: array[0]),
    }


def read_in_another_stage(world, name):
    leave, take = channels()[name]
    stages, params, batch = model(lambda p, h, b: (leave(h), h @ p["w"])[1])
    stages[2] = fp.Stage(lambda w, h, b: last(w, h * take(), b), "c")
    pipe = fp.Pipeline(stages, fp.schedules.gpipe(world.size, 2), world, cuts=[2][: world.size - 1])
    with pytest.raises(fp.Error, match=REFUSAL):
        pipe.value_and_grad(pipe.shard(params), batch)


@pytest.mark.parametrize("name", channels())
@pytest.mark.multiprocess
def test_another_stage_may_not_read_it_on_any_layout(name):
    job(2).run(read_in_another_stage, name)
    for ranks in (1, 2):
        with fp.local(ranks) as world:
            read_in_another_stage(world, name)


def caches():
    """By name: a function that gives `arange(n)` from a cache."""
    space, named, seen = SimpleNamespace(rows=0, table=None, is_shifted=False), {}, set()
    rows, large = [], torch.arange(1, 100_000)
    built = SimpleNamespace(rows=2, table=torch.arange(2))

    def grown(space, n):
        if n > space.rows:
            space.rows, space.table = n, torch.arange(n)
        return space.table[:n]

    def the_latest(n):
        if n != space.rows:
            space.rows, space.table = n, torch.arange(n)
        return space.table

    def with_a_set(n):
        if n not in seen:
            seen.add(n)
            named[n] = torch.arange(n)
        return named[n]

    def or_none(n):
        if n != space.rows:
            space.table = torch.arange(n) if n % 4 else None
        space.rows = n
        return torch.arange(n) if n % 4 == 0 else space.table

    def kept_by_one_stage(n):
        if (table := named.get("table")) is None:
            table = torch.arange(20)
            named.update({"table": table} if n < 8 else {})
        return table[:n]

    def appended(n):
        while len(rows) < n:
            rows.append(torch.tensor(len(rows)))
        return torch.stack(rows[:n])

    def shifted_once(n):
        if not space.is_shifted:
            large.sub_(1)
            space.is_shifted = True
        return large[:n]

    return {
        "or none": or_none,
        "kept by one stage": kept_by_one_stage,
        "appended": appended,
        "in float8": lambda n: named.setdefault(n, torch.ones(n).to(torch.float8_e4m3fn)).long().cumsum(0) - 1,
        "shifted once, in place": shifted_once,
        "grown": lambda n: grown(space, n),
        "grown from a table": lambda n: grown(built, n),
        "the latest": the_latest,
        "with a set": with_a_set,
        "by length": lambda n: named.setdefault(n, torch.arange(n)),
        "of arrays": lambda n: torch.from_numpy(named.setdefault(n, np.arange(n))),
    }


def share_a_cache(world, name, rows):
    def stages_with(arange):
        stages, params, batch = model(lambda p, h, b: h @ p["w"] + arange(len(h))[:, None])
        stages[2:2] = [fp.Stage(lambda _, h, b: h * arange(2 * len(h)).sum().log())]
        return stages, params, batch

    stages, params, batch = stages_with(caches()[name])
    pipe = fp.Pipeline(stages, fp.schedules.gpipe(world.size, 3), world, cuts=[2][: world.size - 1])
    for sizes in rows, rows[::-1], [1, 1, 10]:
        parts = fp.Microbatches({"x": x} for x in batch["x"].split(sizes))
        value, grads = pipe.value_and_grad(pipe.shard(params), parts)
        close((value, pipe.gather(grads)), autograd(stages_with(torch.arange)[0], params, parts))


@pytest.mark.parametrize("name", caches())
@pytest.mark.parametrize("rows", [[4, 4, 4], [2, 4, 6], [6, 3, 3]], ids=str)
@pytest.mark.multiprocess
def test_stages_may_share_a_cache(name, rows):
    job(2).run(share_a_cache, name, rows)
    for ranks in (1, 2):
        with fp.local(ranks) as world:
            share_a_cache(world, name, rows)


def test_a_log_in_arrays_has_only_the_real_calls():
    space = SimpleNamespace(rows=0, features=np.zeros((12, 4)), total=np.zeros(4))

    def middle(p, h, b):
        space.features[space.rows : space.rows + len(h)] = b["x"].numpy()
        space.total += b["x"].numpy().sum(0)
        space.rows += len(h)
        return h @ p["w"]

    stages, params, batch = model(middle)
    with fp.local(2) as world:
        fp.Pipeline(stages, fp.schedules.gpipe(2, 3), world).value_and_grad(params, batch)
    close([torch.from_numpy(space.features), torch.from_numpy(space.total)], [batch["x"], batch["x"].sum(0)])


def test_the_caller_may_update_what_a_stage_has_filled_in():
    space = SimpleNamespace(center=None)

    def middle(p, h, b):
        if space.center is None:
            space.center = h.new_zeros(4)
        return (h - space.center) @ p["w"]

    stages, params, batch = model(middle)
    with fp.local(2) as world:
        pipe = fp.Pipeline(stages, fp.schedules.gpipe(2, 1), world)
        for _ in range(3):
            close(pipe.value_and_grad(params, batch), autograd(stages, params, fp.Microbatches([batch])))
            space.center += 1


@pytest.mark.parametrize("through_module", [False, True])
@pytest.mark.parametrize(
    "switch",
    [
        lambda on: torch.set_default_dtype(torch.float64 if on else torch.float32),
        lambda on: torch.set_autocast_enabled("cpu", on),
    ],
    ids=["the default dtype", "autocast"],
)
def test_a_stage_may_not_leave_a_setting_for_another_rank(switch, through_module):
    net, x = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Identity()), torch.ones(4, 4)
    stages = [fp.Stage(lambda _, h, x: switch(True) or x), fp.Stage(lambda _, h, x: switch(False) or fp.Sum(h.sum()))]
    params, before = {}, settings()
    if through_module:
        net[0].forward, net[1].forward = (lambda h, on=on: switch(on) or h * 2 for on in (True, False))
        split = fp.from_module(net, lambda net, x: fp.Sum(net(x).sum()), x)
        stages, params = split.stages, split.params
    with fp.local(2) as world, pytest.raises(fp.Error, match="default dtype or autocast"):
        fp.Pipeline(stages, fp.schedules.gpipe(2, 2), world).apply(params, x)
    assert settings() == before


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("on", [False, True])
def test_a_modules_autocast_may_span_the_cuts_within_a_rank(on, ranks):
    def loss(net, x):
        with torch.autocast("cpu", enabled=on):
            return fp.Sum(net(x).float().square().sum())

    net, x = torch.nn.Sequential(*[torch.nn.Linear(4, 4) for _ in range(4)]), torch.randn(4, 4)
    split = fp.from_module(net, loss, x)
    with fp.local(ranks) as world, torch.autocast("cpu", enabled=not on):
        value, _ = fp.Pipeline(split.stages, fp.schedules.gpipe(ranks, 2), world).value_and_grad(split.params, x)
    torch.testing.assert_close(value, loss(net, x).total)


def test_a_counter_beyond_the_search_is_refused():
    crowd = [[SimpleNamespace(calls=[0]) for _ in range(100)] for _ in range(100)]

    def middle(p, h, b):
        crowd[-1][-1].calls[0] += 1
        return h @ p["w"] * crowd[-1][-1].calls[0]

    stages, params, batch = model(middle)
    with fp.local(1) as world, pytest.raises(fp.Error, match=REFUSAL):
        fp.Pipeline(stages, fp.schedules.gpipe(1, 2), world).value_and_grad(params, batch)


def test_a_running_maximum_is_refused_although_it_grows_at_first():
    space = SimpleNamespace(most=0.0)

    def middle(p, h, b):
        space.most = max(space.most, b["x"].max().item())
        return h @ p["w"] / space.most

    stages, params, batch = model(middle)
    parts = fp.Microbatches({"x": batch["x"] * scale} for scale in (1, 2, 3, 1))
    with fp.local(2) as world, pytest.raises(fp.Error, match=REFUSAL):
        fp.Pipeline(stages, fp.schedules.gpipe(2, 4), world).value_and_grad(params, parts)


def test_a_backward_may_not_follow_a_counter():
    space = SimpleNamespace(calls=0)

    def middle(p, h, b):
        space.calls += 1
        strength = space.calls / 100
        return hooked(lambda g: -strength * g)(h @ p["w"])

    stages, params, batch = model(middle)
    with fp.local(2) as world, pytest.raises(fp.Error, match=REFUSAL):
        fp.Pipeline(stages, fp.schedules.gpipe(2, 2), world).value_and_grad(params, batch)


def test_a_set_up_within_a_checkpoint_works_in_place_only_once():
    space = SimpleNamespace(scale=torch.ones(100_000), is_halved=False)

    def halved(h):
        if not space.is_halved:
            space.scale, space.is_halved = space.scale.div_(2), True
        return h * space.scale[:4]

    stages, params, batch = model(lambda p, h, b: checkpoint(halved, h @ p["w"], use_reentrant=False))
    with fp.local(2) as world:
        found = fp.Pipeline(stages, fp.schedules.gpipe(2, 2), world).value_and_grad(params, batch)
    close(found, autograd(model(lambda p, h, b: h @ p["w"] / 2)[0], params, fp.Microbatches([batch])))


def test_numpys_numbers_are_numbers():
    space = SimpleNamespace(mean=np.float64(0), text="")

    def middle(p, h, b):
        space.text, space.strength = str(round(space.mean, 2)), np.exp(-1)
        space.mean = (space.mean + h.detach().numpy().mean()) / 2
        return hooked(lambda g: g * space.strength)(h @ p["w"])

    stages, params, batch = model(middle)
    with fp.local(2) as world:
        found = fp.Pipeline(stages, fp.schedules.gpipe(2, 2), world).value_and_grad(params, batch)
    close(found, autograd(stages, params, fp.Microbatches([batch])))


def log_beside_a_shared_cache(world):
    arange, lengths, seen, pair = caches()["grown"], [0] * 10, set(), (np.zeros(1), np.zeros(1))
    meter = SimpleNamespace(calls=0, rows=0, matrix=np.zeros((2, 2), int))

    def logged(w, h, b):
        meter.calls += 1
        meter.rows += torch.tensor(len(h))
        meter.matrix[0, 1] += 1
        pair[1][0] += 1
        lengths.append(len(h))
        seen.add(len(seen))
        return last(w, h + arange(len(h))[:, None], b)

    stages, params, batch = model(lambda p, h, b: h @ p["w"] + arange(len(h))[:, None])
    pipe = fp.Pipeline([*stages[:2], fp.Stage(logged, "c")], fp.schedules.gpipe(2, 3), world, cuts=[2])
    for _ in range(2):
        pipe.value_and_grad(pipe.shard(params), batch)
    counts = [meter.calls, int(meter.rows) // 4, meter.matrix.sum(), pair[1][0], len(lengths) - 10, len(seen)]
    assert world.exchange(counts)[-1] == [6] * 6


@pytest.mark.multiprocess
def test_a_step_that_runs_again_adds_nothing_to_logs():
    job(2).run(log_beside_a_shared_cache)
    with fp.local(2) as world:
        log_beside_a_shared_cache(world)


@pytest.mark.parametrize("jit", [False, True])
def test_a_stage_with_a_counter_may_change_its_input_in_place(jit):
    space = SimpleNamespace(calls=0)

    def middle(p, h, b):
        space.calls += 1
        return h.relu_()

    stages, params, batch = model(middle)
    with fp.local(3) as world:
        found = fp.Pipeline(stages, fp.schedules.gpipe(3, 2), world, jit=jit).value_and_grad(params, batch)
    close(found, autograd(stages, params, fp.Microbatches([batch])))


def test_a_change_to_the_input_does_not_excuse_a_value_that_is_set_once():
    factor = hidden_states()["a tensor"]
    stages, params, batch = model(lambda p, h, b: h.relu_() * factor(h))
    with fp.local(3) as world, pytest.raises(fp.Error, match=REFUSAL):
        fp.Pipeline(stages, fp.schedules.gpipe(3, 2), world).value_and_grad(params, batch)
