"""What a stage writes, draws and differentiates gives plain autograd's result, or the same error on every layout."""

import random
from functools import partial
from itertools import count

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from launch import job
from models import autograd, close, randn, step
from torch.utils.checkpoint import checkpoint

import fpipe as fp
from fpipe.core import keys
from fpipe.core.packets import pack
from fpipe.runtime.engines import Engines
from fpipe.vjp.segments import Backward, Bound, MicrobatchContext
from fpipe.vjp.sums import GradAccumulator

LAYOUTS = [(1, "gpipe"), (2, "one_f_one_b"), (3, "zb_h1"), (1, "zbv")]


def function(backward, forward=torch.clone):
    """An `autograd.Function` whose backward gets the cotangent and the saved output."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := forward(x))
            return y

        @staticmethod
        def backward(ctx, g):
            return backward(g, *ctx.saved_tensors)

    return Custom.apply


def hooked(hook):
    def attach(h):
        (h := h.clone()).register_hook(hook)
        return h

    return attach


def first(w, _, batch):
    return batch["x"] @ w


def last(w, h, batch):
    return fp.Mean((h @ w).square().sum(), len(h))


def model(middle, **options):
    torch.manual_seed(0)
    params = {"a": randn(4, 4) / 4, "b": {"w": randn(4, 4) / 4, "mean": randn(4)}, "c": randn(4, 2)}
    return [fp.Stage(first, "a"), fp.Stage(middle, "b", **options), fp.Stage(last, "c")], params, {"x": randn(12, 4)}


def on_every_layout(stages, params, batch, **options):
    for ranks, name in LAYOUTS:
        with fp.local(ranks) as world:
            yield step(world, stages, fp.schedules.BY_NAME[name](ranks, 3), params, batch, key=0, **options)


# What is refused


def sets_data(p, h, b):
    p["w"].data = p["w"].data.renorm(2, 0, 0.5)
    return h @ p["w"]


def penalty(p, x, b):
    out = (x["h"] + x["x"]) @ p["w"]
    return out + torch.autograd.grad(out.sum(), x["x"], create_graph=True)[0]


def with_skip(w, _, batch):
    x = batch["x"].clone().requires_grad_()
    return {"x": x, "h": x @ w}


def through(w, _, batch):
    return batch["x"].requires_grad_() @ w


def by_the_batch(p, h, b):
    return h + torch.autograd.grad((h * b["x"].requires_grad_()).sum(), b["x"], create_graph=True)[0]


class Augment(torch.nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.rng = rng

    def forward(self, h):
        return h.flip(1) if self.rng.random() < 1e-9 else h


class Average(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, h):
        self.mean = 0.9 * self.mean + 0.1 * h.detach().mean(0)
        return h - self.mean


def jitter(h):
    return (h * np.random.rand()).sin()


def refused():
    """By name: the middle stage, the message, and perhaps another first stage."""
    norm, scale = torch.nn.BatchNorm1d(4, affine=False).double(), torch.ones((), requires_grad=True)
    own, twice, seen = torch.Generator(), randn(4).requires_grad_() * 2, torch.zeros(())
    average = Average()
    augment = [torch.nn.Sequential(Augment(rng)) for rng in (np.random.default_rng(0), random.Random(0))]
    parameter, captured, draws = "changed the parameter 'b.", "that it captures from outside", "generator of its own"
    return {
        "data": (sets_data, parameter),
        "data, to no effect yet": (lambda p, h, b: (p["w"].data.clamp_(-9, 9), h @ p["w"])[1], parameter),
        "numpy": (lambda p, h, b: p["w"].detach().numpy().fill(1) or h, parameter),
        "statistics": (lambda p, h, b: F.batch_norm(h, p["mean"].detach(), b["x"][0] + 9, training=True), parameter),
        "the batch's data": (lambda p, h, b: h + b["x"].data.mul_(2), "changed the batch at 'x'"),
        "a module's buffers": (lambda p, h, b: norm(h), captured),
        "a buffer that is assigned": (lambda p, h, b: average(h), captured),
        "an array of the batch": (lambda p, h, b: b["ids"].fill(1) or h, "changed the batch at 'ids'"),
        "NumPy in a checkpoint": (lambda p, h, b: checkpoint(jitter, h, use_reentrant=False), "within a checkpoint"),
        "in a reentrant one": (lambda p, h, b: checkpoint(jitter, h, use_reentrant=True), "within a checkpoint"),
        "a parameter, in the backward": (lambda p, h, b: hooked(lambda g: g + p["w"].data.mul_(2)[0])(h), parameter),
        "a tensor, in the backward": (lambda p, h, b: hooked(lambda g: g + 0 * seen.add_(1))(h), captured),
        "a leaf that requires grad": (lambda p, h, b: h * scale, "that requires grad"),
        "a result that requires grad": (lambda p, h, b: h * twice, "that requires grad"),
        "torch's generator": (lambda p, h, b: h * torch.rand(4, generator=own), draws),
        "one in the backward": (lambda p, h, b: function(lambda g, _: g * torch.rand(4, generator=own))(h), draws),
        "NumPy's generator": (lambda p, h, b: augment[0](h), draws),
        "Python's generator": (lambda p, h, b: augment[1](h), draws),
        "an unseeded one": (lambda p, h, b: h * torch.tensor(np.random.default_rng().random(4)), "another result"),
        "a penalty": (penalty, "derivative through", with_skip),
        "a penalty by the batch": (by_the_batch, "derivative through", through),
        "a backward": (lambda p, h, b: h.sum().backward(retain_graph=True) or h, "derivative through"),
    }


def attempt(world, name, jit=False):
    middle, _, *other = refused()[name]
    stages, params, batch = model(middle)
    stages[0] = fp.Stage(other[0], "a") if other else stages[0]
    step(world, stages, fp.schedules.gpipe(world.size, 2), params, batch | {"ids": np.zeros(12)}, jit=jit)


@pytest.mark.parametrize("name", refused())
@pytest.mark.multiprocess
def test_an_impure_stage_is_refused_on_every_layout(name):
    message = refused()[name][1]
    for ranks, jit in ((1, False), (3, False), (2, True)):
        with fp.local(ranks) as world, pytest.raises(fp.Error, match=message):
            attempt(world, name, jit)
    assert all(message in result.text for result in job(2).attempt(attempt, name))


def test_the_last_stage_may_change_its_containers():
    stages, params, batch = model(lambda p, h, b: h @ p["w"])
    stages[2] = fp.Stage(lambda w, h, b: last(w, h * b.pop("x"), b), "c")
    for found in on_every_layout(stages, params, batch):
        close(found, autograd(stages, params, dict(batch)))


def test_a_packed_constant_is_watched():
    packed = torch.ones(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    stages, params, batch = model(lambda p, h, b: h * packed.view(torch.uint8))
    close(next(on_every_layout(stages, params, batch)), autograd(stages, params, batch))


def test_a_refused_write_is_undone():
    norm = torch.nn.BatchNorm1d(4, affine=False).double()
    with pytest.raises(fp.Error, match="captures from outside"):
        next(on_every_layout(*model(lambda p, h, b: norm(h))))
    assert not norm.running_mean.any() and not norm.num_batches_tracked


def test_a_trained_parameter_cannot_be_captured():
    stages, params, batch = model(lambda p, h, b: h @ params["a"])
    with fp.local(3) as world, pytest.raises(fp.Error, match="captures a parameter of shape"):
        pipe = fp.Pipeline(stages, fp.schedules.gpipe(3, 1), world)
        params = pipe.shard(params)
        pipe.value_and_grad(params, batch)


def test_a_derivative_by_a_leaf_that_an_earlier_stage_reads_is_refused():
    def by_the_weight(p, h, b):
        return h @ torch.autograd.grad((h @ p["w"]).sin().sum(), p["w"], create_graph=True)[0]

    stages, params, batch = model(by_the_weight)
    batch = fp.Microbatches([batch] * 3)
    close(next(on_every_layout(stages, params, batch)), autograd(stages, params, batch))
    stages[0] = fp.Stage(lambda p, _, b: b["x"] @ p[0] @ p[1], ("a", "b.w"))
    with fp.local(3) as world, pytest.raises(fp.Error, match="derivative through"):
        step(world, stages, fp.schedules.gpipe(3, 3), params, batch)


def test_a_derivative_that_begins_in_a_later_step_is_refused():
    stages, params, batch = model(lambda p, x, b: penalty(p, x, b) if b["on"] else x["h"] @ p["w"])
    stages[0] = fp.Stage(with_skip, "a")
    with fp.local(3) as world:
        pipe = fp.Pipeline(stages, fp.schedules.gpipe(3, 2), world)
        pipe.value_and_grad(params, batch | {"on": False})
        with pytest.raises(fp.Error, match="derivative through"):
            pipe.value_and_grad(params, batch | {"on": True})


def test_remat_notices_a_change_to_a_few_values():
    calls = count(1)

    def masked(p, h, b):
        return h.repeat(1, 1000).index_fill(1, torch.tensor([next(calls) * 7]), 0)

    stages, params, batch = model(masked, remat=True)
    stages[2] = fp.Stage(lambda w, h, b: fp.Sum(h.sum()), "c")
    with pytest.raises(fp.Error, match=r"Stage 1 \(masked\) .* remat=True"):
        next(on_every_layout(stages, params, batch))


# What is right


def within_the_stage(p, h, b):
    return h + torch.autograd.grad((h @ p["w"]).sin().sum(), h, create_graph=True)[0]


def right():
    own, cache = torch.Generator(), {}
    overwrites = function(lambda g, y: y.mul_(g), torch.exp)
    unannounced = function(lambda g, y: y.data.mul_(g), torch.exp)
    doubles = function(lambda g, _: g.data.mul_(2), lambda x: x * 2)
    return {
        "a backward that overwrites an operand": lambda p, h, b: overwrites(h) @ p["w"],
        "one that raises no version": lambda p, h, b: unannounced(h) @ p["w"],
        "one that overwrites the next stage's operand": lambda p, h, b: unannounced(h @ p["w"]),
        "one that overwrites a cotangent": lambda p, h, b: (doubles(h) + h @ p["w"]).sin(),
        "a derivative within the stage": within_the_stage,
        "a generator seeded in each call": lambda p, h, b: h * torch.rand(4, generator=own.manual_seed(1)),
        "a new tensor changed in place": lambda p, h, b: h * torch.from_numpy(np.ones(4)).mul_(2),
        "a cache": lambda p, h, b: h * cache.setdefault("table", torch.zeros(4).add_(2)),
    }


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("name", right())
@pytest.mark.filterwarnings("ignore:jit runs stage")
def test_it_equals_plain_autograd(name, jit):
    stages, params, batch = model(right()[name])
    for found in on_every_layout(stages, params, batch, jit=jit and "generator" not in name):
        close(found, autograd(stages, params, batch))


NOISE = {
    "Python": lambda h: h * random.random(),
    "NumPy": lambda h: h * torch.tensor(np.random.rand(4)),
    "before a checkpoint": lambda h: checkpoint(torch.sin, jitter(h), use_reentrant=False),
    "a backward": function(lambda g, _: g * torch.rand_like(g)),
    "a hook": hooked(lambda g: g * random.random()),
}


@pytest.mark.parametrize("name", NOISE)
def test_the_key_sets_every_random_number(name):
    def noisy(p, h, b):
        return NOISE[name](h @ p["w"])

    stages, params, batch = model(noisy)
    stages.insert(1, fp.Stage(noisy, "b"))
    before = random.getstate(), np.random.get_state()[1].tolist()
    expected, *others = on_every_layout(stages, params, batch)
    stages[1] = fp.Stage(noisy, "b", remat=True)
    for found in (*others, *on_every_layout(stages, params, batch)):
        close(found, expected)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    with fp.local(1) as world:
        _, grads = step(world, stages, fp.schedules.gpipe(1, 3), params, batch, key=1)
    assert not torch.allclose(grads["a"], expected[1]["a"])


def test_other_devices_are_seeded_or_refused(monkeypatch):
    own = torch.Generator()
    monkeypatch.setattr(torch.mps, "_get_default_mps_generator", lambda: own)
    monkeypatch.setattr(torch.xpu, "init", lambda: None)
    monkeypatch.setattr(torch.xpu, "default_generators", (None, own))
    for device in ("mps", "xpu:1"):
        assert keys.generators(torch.device(device)) == (torch.default_generator, own)
    monkeypatch.delattr(torch.xpu, "default_generators")
    with pytest.raises(fp.Error, match="xpu devices cannot be set from a key"):
        keys.generators(torch.device("xpu:1"))


def test_an_ordinary_stage_runs_once_for_each_microbatch():
    calls = []
    stages, params, batch = model(lambda p, h, b: calls.append(None) or F.dropout(h @ p["w"]))
    next(on_every_layout(stages, params, batch))
    assert len(calls) == 3


def test_a_long_graph_is_freed_without_recursion():
    def chain(w, _, x):
        for _ in range(40_000):
            w = w + 1
        return fp.Sum(w.sum())

    with fp.local(1) as world:
        assert step(world, [fp.Stage(chain, "")], fp.schedules.gpipe(1, 1), randn(1), randn(1))[1] == 1


def with_an_empty_microbatch(world):
    def masked(w, h, batch):
        count = batch["mask"].sum()
        return fp.Mean(((h @ w).square().sum(1) * batch["mask"]).sum() / count * count, count)

    stages, params, batch = model(lambda p, h, b: h @ p["w"])
    stages[2], batch["mask"] = fp.Stage(masked, "c"), (torch.arange(12) % 8 > 3).double()
    close(step(world, stages, fp.schedules.zb_h1(world.size, 3), params, batch), autograd(stages, params, batch))


@pytest.mark.multiprocess
def test_a_mean_over_nothing_leaves_the_gradients_finite():
    job(2).run(with_an_empty_microbatch)
    with fp.local(3, replicas=2) as world:
        with_an_empty_microbatch(world)


# Whether a backward is linear


class Attach(torch.autograd.Function):
    forward = staticmethod(lambda ctx, h, aux: h.clone())
    backward = staticmethod(lambda ctx, g: (g, g.new_tensor(1e-3)))


def attached(h):
    return Attach.apply(h, h.square().mean())


def is_nonlinear(*layers, dtype=torch.float32, jit=False):
    """Runs a step for each of `layers`, of a stage that applies it."""
    engines, w = Engines(), torch.eye(4, dtype=dtype).requires_grad_()
    for layer in layers:
        stage = fp.Stage(lambda w, x, _, layer=layer: layer(x @ w), "", jit=jit)
        again = True
        while again:
            engines.begin()
            segment = engines.segment([Bound(0, stage, w, (w,), False)])
            for microbatch in range(2):
                with keys.borrowed(w.device) as generators:
                    turn = MicrobatchContext(None, Backward.SPLIT, generators, (0, 0, microbatch))
                    y, pull = segment(pack(randn(3, 4).to(dtype)), turn, {})
                    with torch.no_grad():
                        pull([y.tensors[0]], sums := GradAccumulator())[1](sums)
            again = engines.finish()
    return engines.nonlinear


BACKWARDS = {
    "an auxiliary loss": (True, attached),
    "one in a checkpoint": (True, partial(checkpoint, attached, use_reentrant=True)),
    "clipping": (True, function(lambda g, _: g.clamp(-1, 1))),
    "clipping in a hook": (True, hooked(lambda g: g / g.norm().clamp(min=1))),
    "torch's operators": (False, torch.tanh),
    "a reversal": (False, function(lambda g, _: -g)),
    "a mask in a hook": (False, hooked(lambda g: g * (torch.arange(4) < 2))),
    "a checkpoint": (False, partial(checkpoint, torch.tanh, use_reentrant=True)),
}


@pytest.mark.parametrize("name", BACKWARDS)
def test_a_backward_that_is_not_linear_is_found(name):
    expected, layer = BACKWARDS[name]
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        assert is_nonlinear(layer, dtype=dtype) is expected
    assert is_nonlinear(torch.neg, layer) is expected


def test_it_is_found_under_jit():
    assert is_nonlinear(attached, jit=True) and not is_nonlinear(torch.tanh, jit=True)
    assert is_nonlinear(torch.tanh, attached, jit=True)
