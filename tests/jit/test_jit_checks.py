"""A trace is checked, not trusted: whatever the stage's Python does, jit gives the eager result."""

import collections
import dataclasses
import enum
import gc
import io
import os
import random
import sys
import warnings
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from launch import job
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils.checkpoint import checkpoint

import fpipe as fp
from fpipe.jit import code
from fpipe.jit.trace import Trace

pytestmark = pytest.mark.filterwarnings("error:jit runs stage")


def problem(middle, **options):
    """Four stages. The two in the middle share one function, which applies `middle` to its activation."""

    def layer(w, h, batch):
        return middle(h @ w).tanh()

    stages = [
        fp.Stage(lambda w, _, x: x @ w, "0"),
        *(fp.Stage(layer, str(at), **options) for at in (1, 2)),
        fp.Stage(lambda w, h, x: fp.Sum(F.mse_loss(h @ w, x)), "3"),
    ]
    generator = torch.Generator().manual_seed(0)
    return stages, list(torch.randn(4, 4, 4, generator=generator) / 2), torch.randn(8, 4, generator=generator)


@pytest.fixture
def replays(monkeypatch):
    """Has an entry for each run of a trace."""
    runs, call = [], Trace.__call__
    monkeypatch.setattr(Trace, "__call__", lambda *args: (runs.append(1), call(*args))[1])
    return runs


def stepper(world, middle, schedule="gpipe", jit=True, **options):
    """A function that takes a step, and compares it with the eager engine's."""
    stages, params, batch = problem(middle, **options)
    schedule = fp.schedules.BY_NAME[schedule](world.size, 4)
    pipes = [fp.Pipeline(stages, schedule, world, jit=option) for option in (jit, False)]

    def numbers(pipe, key):
        loss, grads = pipe.value_and_grad(pipe.shard(params), batch, key=key)
        return torch.cat([loss[None], *(grad.flatten() for grad in grads if torch.is_tensor(grad))])

    def step(key=0):
        found, expected = (numbers(pipe, key) for pipe in pipes)
        torch.testing.assert_close(found, expected)
        return found

    return step


@dataclasses.dataclass(slots=True)
class Slots:
    scale: float = 1.0

    @property
    def twice(self):
        return 2 * self.scale


def forward_cases(patch):
    """For each place to keep a value: the function that reads it, and one that changes it."""
    slots, names, queue, array, table = Slots(), set(), collections.deque([1.0]), np.ones(4, "f"), [torch.ones(4)]
    module, flag, scripted = nn.Identity(), SimpleNamespace(on=False), torch.jit.CompilationUnit(SCRIPTS)

    def switch():
        flag.on = True

    def hooked(h):
        if flag.on:
            h.register_hook(lambda dy: dy * 2)
        return h

    def autocast(h):
        with torch.autocast("cpu", torch.bfloat16, enabled=flag.on):
            return (h @ torch.eye(4)).float()

    def without_gradient(h):
        with torch.set_grad_enabled(not flag.on):
            other = h.sin()
        return h + other

    def rounding_what_is_saved(h):
        if not flag.on:
            return h.sin()
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, torch.round):
            return h.sin()

    return {
        "property": (lambda h: h * slots.twice, lambda: setattr(slots, "scale", 3.0)),
        "set": (lambda h: h.sin() if "sine" in names else h.cos(), lambda: names.add("sine")),
        "deque": (lambda h: F.leaky_relu(h, negative_slope=queue[-1]), lambda: queue.append(0.5)),
        "environment": (lambda h: h * float(os.environ.get("SCALE", 1)), lambda: patch.setenv("SCALE", "2")),
        "array": (lambda h: h * torch.tensor(array), lambda: array.fill(2)),
        "shared array": (lambda h: h * torch.from_numpy(array * 2), lambda: array.fill(2)),
        "index": (lambda h: h[:, [0, 1, 2, len(names)]], lambda: names.add("one")),
        "another tensor": (lambda h: h * table[-1], lambda: table.append(torch.full((4,), 2.0))),
        "operand": (lambda h: (other := h.sin()) * (h if flag.on else other), switch),
        "result": (lambda h: (h.sin(), h.cos())[flag.on], switch),
        "module hook": (module, lambda: module.register_forward_hook(lambda _, x, y: y * 2)),
        "tensor hook": (hooked, switch),
        "custom function": (lambda h: Reverse.apply(h, slots) if flag.on else h.view_as(h), switch),
        "autocast": (autocast, switch),
        "grad mode": (without_gradient, switch),
        "saved-tensor hooks": (rounding_what_is_saved, switch),
        "TorchScript": (lambda h: scripted.scale(h, slots.scale), lambda: setattr(slots, "scale", 3.0)),
        "vmap": (lambda h: torch.vmap(torch.cumsum, int(flag.on), int(flag.on))(h, dim=0), switch),
    }


SCRIPTS = "def scale(h: Tensor, factor: float):\n    return h * factor\n"


@pytest.mark.parametrize("name", forward_cases(None))
def test_a_value_is_current_wherever_it_is_kept(name, monkeypatch, replays):
    middle, change = forward_cases(monkeypatch)[name]
    with fp.local(1) as world:
        step = stepper(world, middle)
        before = step()
        change()
        assert not torch.equal(step(), before)
        replays.clear()
        step()
    assert len(replays) >= 12  # of 16 calls


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, settings):
        ctx.settings = settings
        return h.view_as(h)

    @staticmethod
    def backward(ctx, dy):
        return dy * -ctx.settings.scale, None


def with_hook(h, settings):
    h.register_hook(lambda dy: dy * settings.scale)
    return h


@pytest.mark.parametrize(
    ("read", "schedule", "ranks", "remat"),
    [
        (Reverse.apply, "gpipe", 1, False),
        (Reverse.apply, "zbv", 2, True),
        (with_hook, "one_f_one_b", 2, False),
        (with_hook, "looped_bfs", 1, True),
        (lambda h, settings: checkpoint(Reverse.apply, h, settings, use_reentrant=False), "zbv", 1, False),
    ],
)
def test_a_value_that_only_the_backward_reads_is_current(read, schedule, ranks, remat, replays):
    settings = Slots()
    with fp.local(ranks) as world:
        step = stepper(world, lambda h: read(h, settings), schedule, remat=remat)
        for settings.scale in 1.0, 1.0, 2.0, 2.0:
            replays.clear()
            step()
    assert len(replays) >= 12


def test_a_cache_that_is_refilled_after_a_change_gets_real_values():
    settings = Slots()

    def results(jit):
        cache = SimpleNamespace(scale=None)

        def middle(h):
            with torch.autocast("cpu", torch.bfloat16):
                steps = torch.arange(4.0)[None] @ torch.eye(4)
            steps = torch.cat([*steps[:, 1:].split(2, dim=-1), torch.tensor(np.ones((1, 1), "f"))], 1).clamp(max=2.5)
            h = h.add_(1)
            if cache.scale != settings.scale:
                cache.scale = settings.scale
                cache.table = (steps * settings.scale).type_as(h)
            return h.mul_(cache.table)

        stages, params, batch = problem(middle)
        pipe = fp.Pipeline(stages, fp.schedules.gpipe(1, 4), world, jit=jit)
        return [pipe.value_and_grad(params, batch) for settings.scale in (1.0, 1.0, 0.5)]

    with fp.local(1) as world, warnings.catch_warnings(action="ignore"):
        torch.testing.assert_close(results(True), results(False))


def test_a_hook_that_is_added_later_gets_real_activations():
    module, seen = nn.Identity(), {True: [], False: []}
    stages, params, batch = problem(module)
    with fp.local(1) as world, pytest.warns(UserWarning, match="stores a tensor"):
        for jit, outputs in seen.items():
            pipe = fp.Pipeline(stages, fp.schedules.gpipe(1, 4), world, jit=jit)
            pipe.value_and_grad(params, batch)
            with module.register_forward_hook(lambda _, x, y, outputs=outputs: outputs.append(y)):
                pipe.value_and_grad(params, batch)
    assert {tuple(h.flatten().tolist()) for h in seen[True]} == {tuple(h.flatten().tolist()) for h in seen[False]}


@pytest.mark.parametrize("remat", [False, True])
def test_a_steady_step_runs_the_python_once_and_computes_nothing_twice(remat):
    calls = []
    stages, params, batch = problem(lambda h: (calls.append(1), h)[1], remat=remat)
    counts = []
    with fp.local(1) as world:
        for jit in False, True:
            pipe = fp.Pipeline(stages, fp.schedules.gpipe(1, 4), world, jit=jit)
            pipe.value_and_grad(params, batch)
            calls.clear()
            with torch.profiler.profile() as profiler:
                pipe.value_and_grad(params, batch)
            counts.append(sum(event.name == "aten::tanh" for event in profiler.events()))
    assert len(calls) == 1
    assert counts[0] == counts[1]


@pytest.mark.parametrize("middle", [torch.sin, lambda h: Reverse.apply(h, Slots())])
def test_a_pipeline_keeps_no_parameters_or_batch_of_a_past_step(middle):
    stages, params, batch = problem(middle)
    memories = [weakref.ref(tensor.untyped_storage()) for tensor in (params[0], batch)]
    with fp.local(1) as world:
        pipe = fp.Pipeline(stages, fp.schedules.gpipe(1, 4), world, jit=True)
        pipe.value_and_grad(params, batch)
        del params, batch
        gc.collect()
        assert [memory() for memory in memories] == [None, None]


def anneal(world):
    settings = Slots()
    step = stepper(world, lambda h: Reverse.apply(h * settings.twice, settings), "zbv")
    for settings.scale in 1.0, 1.0, 0.5, 0.25, 0.25:
        step()
    return True


@pytest.mark.multiprocess
def test_values_are_current_in_real_processes():
    assert job(2).run(anneal) == [True, True]


@pytest.mark.parametrize("values", [(1, 2), (b"a", b"b"), tuple(enum.Enum("Phase", "warm cool")), (1, True)], ids=str)
def test_a_plain_value_in_the_output_is_current(values):
    settings = SimpleNamespace()
    stages = [
        fp.Stage(lambda w, _, x: (x * w, settings.value), ""),
        fp.Stage(lambda _, h, x: fp.Sum(h[0].sum() * (2 if repr(h[1]) == repr(values[1]) else 1))),
    ]
    with fp.local(1) as world:
        pipe = fp.Pipeline(stages, fp.schedules.gpipe(1, 4), world, jit=True)
        losses = [pipe.value_and_grad(torch.ones(()), torch.ones(4))[0] for settings.value in values]
    assert losses == [4, 8]


def test_a_value_that_changes_in_every_step_is_not_traced_in_every_step(monkeypatch):
    settings, traces, build = Slots(), [], Trace.build
    monkeypatch.setattr(Trace, "build", lambda trace, mode: (traces.append(1), build(trace, mode))[1])
    with fp.local(1) as world:
        step = stepper(world, lambda h: h * settings.scale)
        for settings.scale in range(1, 20):
            step()
    assert len(traces) <= 2 + 5


def test_a_modules_loss_reads_the_current_value(replays):
    torch.manual_seed(0)
    net, x, settings = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(8, 4), Slots()

    def loss_fn(net, x):
        return fp.Sum(net(x * settings.scale).abs().sum() * settings.twice)

    split = fp.from_module(net, loss_fn, x)
    with fp.local(2) as world:
        pipe = fp.Pipeline(split.stages, fp.schedules.one_f_one_b(2, 4), world, jit=True)
        for settings.scale in 1.0, 1.0, 3.0, 3.0:
            replays.clear()
            torch.testing.assert_close(pipe.value_and_grad(split.params, x)[0], loss_fn(net, x).total)
    assert len(replays) == 4 * len(split.stages)


stored = []
EAGER = {
    "another path": lambda h: h * (2 if isinstance(h, FakeTensor) else 1),
    "another path when": lambda h: h.relu() if type(h) is torch.Tensor else h.clamp(0, 100),  # alike on these inputs
    "stores a tensor": lambda h: (stored.append(h.detach()), h)[1],
}


@pytest.mark.parametrize("reason", EAGER)
def test_a_stage_whose_trace_would_differ_runs_eagerly(reason):
    with fp.local(1) as world, pytest.warns(UserWarning, match=f"jit runs stage 2 .* eagerly: it .*{reason}"):
        step = stepper(world, EAGER[reason])
        step()
        step()


@pytest.mark.parametrize("operation", [torch.ops.aten.sin.default, torch.ops.aten.cos.default])
def test_a_trace_with_a_wrong_value_or_gradient_is_not_used(operation, monkeypatch):
    direct = code._direct
    monkeypatch.setattr(code, "_direct", lambda op: torch.tanh if op.target is operation else direct(op))
    with fp.local(1) as world, pytest.warns(UserWarning, match="other values or gradients"):
        stepper(world, torch.sin)()


def test_a_stage_whose_operations_change_from_call_to_call_runs_eagerly():
    factors = io.StringIO("248" * 100)
    stages, params, batch = problem(lambda h: h * (factor := int(factors.read(1))) / factor)
    with fp.local(1) as world:
        traced, eager = (fp.Pipeline(stages, fp.schedules.gpipe(1, 4), world, jit=jit) for jit in (True, False))
        with pytest.warns(UserWarning, match="changes from call to call"):
            torch.testing.assert_close(traced.value_and_grad(params, batch), eager.value_and_grad(params, batch))


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_a_rare_branch_on_pythons_random_numbers_is_not_frozen(draw):
    stages, params, batch = problem(lambda h: h * 2 if draw() < 0.2 else h)

    def results(jit):
        random.seed(0)
        np.random.seed(0)
        pipe = fp.Pipeline(stages, fp.schedules.gpipe(1, 4), world, jit=jit)
        return [pipe.value_and_grad(params, batch, key=key) for key in range(4)]

    with fp.local(1) as world, pytest.warns(UserWarning, match="draws from Python's or NumPy's"):
        torch.testing.assert_close(results(True), results(False))


@pytest.mark.parametrize("remat", [False, True])
def test_the_key_sets_the_draws_in_checked_and_replayed_calls(remat):
    with fp.local(2) as world:
        step = stepper(world, lambda h: F.dropout(h) + torch.randn_like(h), "zbv", remat=remat)
        first, other, again = step(0), step(1), step(0)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("remat", [False, True])
def test_every_step_rounds_alike_under_a_compiler(remat, monkeypatch):
    def compile_(fn, **options):
        return lambda inputs, sums: [value * 1.01 if value.is_floating_point() else value for value in fn(inputs, sums)]

    monkeypatch.setattr(torch, "compile", compile_)
    stages, params, batch = problem(torch.sin, remat=remat)
    with fp.local(1) as world:
        pipe = fp.Pipeline(stages, fp.schedules.one_f_one_b(1, 4), world, jit="inductor")
        steps = [pipe.value_and_grad(params, batch) for _ in range(2)]
    torch.testing.assert_close(*steps, rtol=0, atol=0)


def test_the_cache_of_autocast_is_not_taken_for_a_change(replays):
    with fp.local(2) as world, torch.autocast("cpu", torch.bfloat16):
        step = stepper(world, torch.sin, "zbv")
        step()
        replays.clear()
        step()
    assert len(replays) == 16


def test_a_true_number_does_not_select_a_compiler(monkeypatch, replays):
    monkeypatch.delattr(torch, "compile")
    with fp.local(1) as world:
        stepper(world, torch.sin, jit=1)()
    assert replays


class Compiling(nn.Linear):
    def forward(self, h):
        return super().forward(h) * (2 if torch.compiler.is_compiling() else 1)


class Adversarial(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        return self.c(self.b(Reverse.apply(self.a(x), Slots())))


MODULES = {
    "asks for a compiler": (lambda: nn.Sequential(Compiling(4, 4), Compiling(4, 4)), ["1"]),
    "custom function between submodules": (Adversarial, ["b", "c"]),
    "GRU": (lambda: nn.GRU(4, 4, batch_first=True), []),
    "LSTM": (lambda: nn.LSTM(4, 4, 2, batch_first=True, bidirectional=True), []),
    "RNN": (lambda: nn.RNN(4, 4, batch_first=True), []),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_traced_module_gives_what_the_plain_one_gives(name, replays, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", sys.modules.get("transformers"))  # which is told of a compiler
    torch.manual_seed(0)
    net, x = MODULES[name][0](), torch.randn(4, 3, 4)

    def loss_fn(net, x):
        y = net(x)
        return fp.Sum((y[0] if isinstance(y, tuple) else y).square().sum())

    split = fp.from_module(net, loss_fn, x, cuts=MODULES[name][1])
    (expected := loss_fn(net, x).total).backward()
    with fp.local(1) as world:
        pipe = fp.Pipeline(split.stages, fp.schedules.gpipe(1, 2), world, jit=True)
        for _ in range(3):
            replays.clear()
            loss, grads = pipe.value_and_grad(split.params, x)
            torch.testing.assert_close((loss, grads), (expected, {n: p.grad for n, p in net.named_parameters()}))
    assert len(replays) >= len(split.stages)
