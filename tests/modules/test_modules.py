"""from_module on code as people write it: the right gradients, or an error that names the place."""

import copy
import dataclasses
import functools
import gc
import itertools
import random
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from module_checks import assert_same_grads, check, check_random, piped, plain
from torch import nn
from torch.utils.checkpoint import checkpoint

import fpipe as fp


class Net(nn.Module):
    """Four layers `a` to `d`, and any function as the forward."""

    def __init__(self, body, **parts):
        super().__init__()
        torch.manual_seed(0)
        self.body = body
        for name, part in ({name: nn.Linear(4, 4) for name in "abcd"} | parts).items():
            setattr(self, name, part)

    def forward(self, x):
        return self.body(self, x)


def chain(m, x):
    return m.d(m.c(m.b(m.a(x)).tanh()).tanh())


def loss_fn(module, batch):
    errors = module(batch["x"]).square()
    return fp.Mean(errors.sum(), errors.numel())


def batches(rows=(3, 5, 2, 4)):
    generator = torch.Generator().manual_seed(1)
    return [{"x": torch.randn(n, 4, generator=generator)} for n in rows]


CUTS = ["b", "c", "d"]
COMPILED = torch.compile(lambda x: x.sin() * 2, backend="eager")


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, how):
        return how(x)

    @staticmethod
    def backward(ctx, dy):
        return -2 * dy, None


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, unread, x):
        return x.round()

    @staticmethod
    def backward(ctx, dy):
        return dy, dy


@dataclasses.dataclass
class Pair:
    value: torch.Tensor
    rows: int


class Block(nn.Linear):
    """A layer with any function as its forward. The function gets the layer's result."""

    def __init__(self, body):
        super().__init__(4, 4)
        self.body, self.extra = body, 0

    def forward(self, x, *rest):
        return self.body(self, super().forward(x), *rest)


def recomputed(layer, x):
    return checkpoint(layer, x, use_reentrant=False)


def unet(m, x):
    skips = [x]
    for layer in (m.a, m.b):
        skips.append(layer(skips[-1]).tanh())
    return m.d(m.c(skips.pop()) + skips.pop()) * skips.pop()


def in_place(m, x):
    h = m.a(x)
    h[:, 0] += 1
    h = m.b(h).relu_()
    return m.d(m.c(h).mul_(2)) + h


def by_the_data(m, x):
    h = m.a(x)
    h = h[h[:, 0] > h[:, 0].min()]
    scale = h.abs().max().item()
    h = m.b(h.sin() if len(h) % 2 else h.cos() * 2)
    return m.d(m.c(h)) * scale * sum(h.detach().argmax(1).tolist(), 1)


def through_numpy(m, x):
    order = np.argsort(m.a(x).detach().numpy()[:, 0])
    return chain(m, x[torch.from_numpy(order)]) * torch.from_numpy(order)[:, None]


def hooked(m, x):
    h = m.a(x)
    if h.requires_grad:
        h.register_hook(lambda grad: grad * 3)
    return m.d(m.c(m.b(h))) + h


def under_autocast(m, x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return chain(m, x).float()


def with_a_teacher(m, x):
    with torch.no_grad():
        target = m.b(m.a(x))
    return m.d(m.c(m.a(x))) - target


def briefly_frozen(m, x):
    m.d.requires_grad_(False)
    y = chain(m, x)
    m.d.requires_grad_(True)
    return y


def briefly_in_eval_mode(m, x):
    x = x * (2 if m.training else 3)
    y = chain(m.eval(), x)
    m.train()
    return y


def catching(m, x):
    try:
        return chain(m, x)
    except Exception:
        return x


def profiled(m, x):
    with torch.profiler.record_function("forward"):
        return chain(m, x)


def straight_through(m, x):
    early = m.a(x)
    return m.d(StraightThrough.apply(early, m.c(m.b(x))))


BODIES = {
    "skips": unet,
    "in place": in_place,
    "shapes, branches and numbers from the data": by_the_data,
    "numpy": through_numpy,
    "a tensor hook": hooked,
    "no_grad across a cut": with_a_teacher,
    "a layer frozen for a while": briefly_frozen,
    "eval mode for a while": briefly_in_eval_mode,
    "except Exception": catching,
    "a profiler's range": profiled,
    "a Function with an input that only its backward knows": straight_through,
    "a Function before a cut": lambda m, x: m.d(m.c(m.b(Reverse.apply(m.a(x), torch.sin)))),
    "a Function that returns a view": lambda m, x: m.d(m.c(m.b(Reverse.apply(m.a(x), lambda h: h.view_as(h))))),
    "a Function that returns its input": lambda m, x: m.d(m.c(m.b(Reverse.apply(m.a(x), lambda h: h)))),
    "checkpointed layers": lambda m, x: m.d(recomputed(m.c, recomputed(m.b, m.a(x)))),
    "a reentrant checkpoint between cuts": lambda m, x: m.d(m.c(m.b(checkpoint(m.a, m.a(x), use_reentrant=True)))),
    "a Function, then a checkpoint": lambda m, x: m.d(m.c(recomputed(m.b, Reverse.apply(m.a(x), torch.sin)))),
    "a weight read far from its layer": lambda m, x: chain(m, x @ m.d.weight) @ m.a.weight,
    "weight decay by hand": lambda m, x: chain(m, x) + sum(p.square().sum() for p in m.parameters() if p.requires_grad),
    "the model twice": lambda m, x: chain(m, x) * chain(m, x.flip(0)),
    "a layer that is never called": lambda m, x: m.d(m.b(m.a(x))),
    "forward called by name": lambda m, x: m.d.forward(m.c.forward(m.b.forward(m.a.forward(x)))),
    "vmap": lambda m, x: (h := torch.vmap(torch.sin)(m.a(x))) * chain(m, h),
    "a compiled function": lambda m, x: COMPILED(chain(m, COMPILED(m.a(x)))),
    "a loop as long as the batch": lambda m, x: m.d(m.c(torch.stack([m.b(row) for row in m.a(x)]))),
    "a distribution": lambda m, x: torch.distributions.Normal(m.a(x), 1).log_prob(m.d(m.c(m.b(x)))),
    "several results": lambda m, x: (top := m.a(x).topk(2)).values.sum() * m.d(m.c(m.b(x))).gather(1, top.indices),
}


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.slow
def test_code_between_the_layers_gives_the_unsplit_gradients(name):
    check(Net(BODIES[name]), loss_fn, batches(), CUTS)


def test_autocast_in_the_users_code_spans_the_cuts():
    module = Net(under_autocast)
    value, grads, _ = plain(module, loss_fn, batches())
    found = piped(fp.from_module(module, loss_fn, batches()[0], cuts=CUTS), batches())
    torch.testing.assert_close(found[0], value)
    torch.testing.assert_close(found[1], grads, atol=2e-3, rtol=0.02)  # bfloat16 rounds sums by their order


def keeps(self, y):
    self.extra = y.square().mean()
    return y


def appends(self, y, losses):
    losses.append(y)
    return y


@functools.cache
def ramp(rows):
    return torch.arange(rows)[:, None] + 1


def caches(self, y):
    if not torch.is_tensor(self.extra):
        self.extra = torch.arange(4.0)
    return y * self.extra


def with_a_hook(m, x):
    seen = []
    handle = m.a[0].register_forward_hook(lambda _, args, y: seen.append(y))
    y = chain(m, x)
    handle.remove()
    return y + sum(seen)


def with_a_list(m, x):
    losses = []
    return m.d(m.c(m.b(m.a(x, losses)))) + sum(losses)


def with_a_backward_hook():
    layer = nn.Linear(4, 4)
    layer.register_full_backward_hook(lambda _, dx, dy: (dx[0] * 2,))
    return layer


LAYERS = {
    "an attribute": (lambda m, x: chain(m, x) + m.a.extra, lambda: {"a": Block(keeps)}),
    "a list": (with_a_list, lambda: {"a": Block(appends)}),
    "a forward hook": (with_a_hook, lambda: {"a": nn.Sequential(nn.Linear(4, 4), nn.Tanh())}),
    "a backward hook": (chain, lambda: {"b": with_a_backward_hook()}),
    "a cache": (chain, lambda: {"b": Block(caches)}),
    "a dataclass": (
        lambda m, x: m.d(m.c(m.b((p := m.a(x)).value))) * p.value * p.rows,
        lambda: {"a": Block(lambda _, y: Pair(y, len(y)))},
    ),
    "an object": (
        lambda m, x: m.a(x).log_prob(m.d(m.c(m.b(x)))),
        lambda: {"a": Block(lambda _, y: torch.distributions.Normal(y, 1))},
    ),
    "a compiled layer": (chain, lambda: {"b": torch.compile(nn.Sequential(nn.Linear(4, 4)), backend="eager")}),
    "a global cache": (chain, lambda: {"b": Block(lambda _, y: y * ramp(len(y)))}),
    "an LSTM": (lambda m, x: m.d(m.c(m.b(m.a(x))[0])), lambda: {"b": nn.LSTM(4, 4)}),
    "a transformer layer": (chain, lambda: {"b": nn.TransformerEncoderLayer(4, 2, 8, dropout=0)}),
    "spectral norm": (chain, lambda: {"b": nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))}),
    "BatchNorm": (chain, lambda: {"b": nn.BatchNorm1d(4), "d": nn.BatchNorm1d(4, momentum=None)}),
    "one layer under two names": (chain, lambda: dict.fromkeys("bd", nn.Linear(4, 4))),
    "a parameter of the root": (lambda m, x: chain(m, x + m.e) * m.e, lambda: {"e": nn.Parameter(torch.ones(4))}),
}


@pytest.mark.parametrize("name", LAYERS)
def test_what_a_layer_leaves_behind_reaches_later_stages(name):
    body, parts = LAYERS[name]
    check(Net(body, **parts()), loss_fn, batches(), CUTS)


@pytest.mark.parametrize("seed", range(20))
def test_random_graphs_with_random_cuts_give_the_unsplit_gradients(seed):
    rng = random.Random(seed)
    operations = [torch.add, torch.mul, lambda a, b: a.detach() * b, lambda a, b: a.T.T, lambda a, b: a.clone().add_(b)]
    steps = [(rng.choice("abcd"), rng.choice(operations), rng.random(), rng.random()) for _ in range(8)]

    def body(m, x):
        values = [m.a(x)]
        for name, operation, i, j in steps:
            mixed = operation(values[int(i * len(values))], values[int(j * len(values))])
            values.append(getattr(m, name)(mixed).tanh())
        return values[-1] + values[4]

    cuts = rng.sample(sorted({name for name, *_ in steps}), 2)
    check(Net(body), loss_fn, batches(), cuts, [rng.choice(["1f1b", "zbv"])])


def test_vmap_works_beside_dropout():
    check_random(Net(lambda m, x: torch.vmap(torch.sin)(x) * chain(m, F.dropout(x))), loss_fn, batches(), CUTS)


def test_random_numbers_drawn_between_the_layers_are_drawn_once():
    def body(m, x):
        noise, h = torch.randn_like(x), m.a(x)
        for layer in (m.b, m.c, m.d):
            h = layer(F.dropout(h + noise)) if torch.rand(()) > 0.3 else h
        return h - noise

    check_random(Net(body), loss_fn, batches() * 5, CUTS)


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_every_stage_sees_the_same_draws_from_python_and_numpy(draw):
    def scaled(module, batch):
        factor = 1 + 10 * draw()
        return fp.Sum(module(batch["x"] * factor).sum() / factor), {"factors": fp.Concat(torch.tensor([factor]))}

    module = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3)))
    before = repr((random.getstate(), np.random.get_state()))
    (_, metrics), grads = piped(fp.from_module(module, scaled, batches()[0]), batches())
    assert len(metrics["factors"].unique()) == 4
    assert repr((random.getstate(), np.random.get_state())) == before
    assert_same_grads(grads, plain(module, lambda m, batch: fp.Sum(m(batch["x"]).sum()), batches())[1])


def test_layers_that_draw_from_python_get_different_numbers():
    draws = []
    layers = {name: Block(lambda _, y: draws.append(random.random()) or y) for name in "abcd"}
    split = fp.from_module(Net(chain, **layers), loss_fn, batches()[0], cuts=CUTS)
    draws.clear()
    piped(split, batches()[:1])
    assert len(set(draws)) == 4


def test_a_hook_can_fill_an_object_that_loss_fn_reads():
    class Recorder:
        def hook(self, layer, args, y):
            self.features = y

    def with_features(module, batch):
        return fp.Sum(module(batch["x"]).sum() + recorder.features.square().sum())

    module, recorder = Net(chain, a=nn.Sequential(nn.Linear(4, 4), nn.Tanh())), Recorder()
    module.a[0].register_forward_hook(recorder.hook)
    sum(with_features(module, batch).total for batch in batches()).backward()
    grads = piped(fp.from_module(module, with_features, batches()[0], cuts=CUTS), batches())[1]
    assert_same_grads(grads, {name: param.grad for name, param in module.named_parameters()})


def test_dropout_does_not_depend_on_which_stages_share_a_rank_or_on_remat():
    split = fp.from_module(Net(lambda m, x: chain(m, F.dropout(x)), c=nn.Dropout()), loss_fn, batches()[0], cuts=CUTS)
    expected = piped(split, batches(), ranks=4)[1]
    for ranks in (1, 2):
        assert_same_grads(piped(split, batches(), ranks=ranks)[1], expected)
    again = dataclasses.replace(split, stages=[dataclasses.replace(stage, remat=True) for stage in split.stages])
    assert_same_grads(piped(again, batches(), "zbv")[1], expected)


def test_a_sequential_is_cut_at_each_child_and_a_pattern_at_each_match():
    module = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    assert len(check(module, loss_fn, batches(), None).stages) == 3
    split = check(module, loss_fn, batches(), "2.*")
    assert [list(stage.params) for stage in split.stages] == [[f"{n}.weight", f"{n}.bias"] for n in ("0", "2.0", "2.1")]
    assert len(check(module, loss_fn, batches(), [], ["1f1b"]).stages) == 1


def test_only_what_is_read_later_crosses_a_cut():
    def body(m, x):
        first = m.a(x)
        second = m.b(first)
        third = m.c(second)
        return m.d(third) + second

    split, x, sent = fp.from_module(Net(body), loss_fn, batches()[0], cuts=CUTS), None, []
    for stage in split.stages[:-1]:
        x = stage.fn({name: split.params[name].detach().requires_grad_() for name in stage.params}, x, batches()[1])
        sent.append(len(x["values"]))
    assert sent == [1, 1, 2]


def test_frozen_parameters_get_no_gradient():
    module = Net(chain)
    module.a.requires_grad_(False)
    module.c.bias.requires_grad_(False)
    grads = piped(check(module, loss_fn, batches(), CUTS), batches())[1]
    assert [name for name, grad in grads.items() if grad is None] == ["a.weight", "a.bias", "c.bias"]


def test_loss_fn_may_call_other_methods_and_take_the_batch_apart():
    def by_hand(module, batch):
        return fp.Sum(chain(module, batch.pop("x")).sum())

    check(Net(None), by_hand, batches(), CUTS)


def test_the_module_and_the_generators_are_left_alone_and_later_changes_do_not_reach_the_stages():
    module = Net(chain, a=Block(keeps), b=nn.BatchNorm1d(4), c=nn.Dropout())
    before, generator = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    split = fp.from_module(module, loss_fn, batches()[0], cuts=CUTS)
    first = piped(split, batches())
    assert torch.equal(torch.get_rng_state(), generator)
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    assert module.a.extra == 0
    assert all(param.grad is None for param in module.parameters())
    module.eval()
    torch.testing.assert_close(piped(split, batches()), first, atol=0, rtol=0)


def test_constant_buffers_are_no_state_and_batchnorm_evaluates_with_the_trained_state():
    module = Net(lambda m, x: chain(m, x * m.table) + m.table, b=nn.BatchNorm1d(4))
    module.register_buffer("table", torch.arange(4.0))
    train = fp.from_module(module, loss_fn, batches()[0], cuts=CUTS)
    assert list(train.state) == ["b.running_mean", "b.running_var", "b.num_batches_tracked"]
    state, trained = piped(train, batches())[2], plain(module, loss_fn, batches())[2].eval()
    batch = batches([8])[0]
    test = fp.from_module(module.eval(), lambda m, b: fp.Concat(m(b["x"])), batch, cuts=CUTS, state=train.state)
    with fp.local(2) as world:
        found, _ = fp.Pipeline(test.stages, fp.schedules.gpipe(2, 2), world).apply(train.params, batch, state=state)
    torch.testing.assert_close(found, trained(batch["x"]))


def test_stages_hold_neither_the_module_nor_any_tensor_of_a_call():
    module = Net(unet, b=Block(keeps))
    stages = fp.from_module(module, loss_fn, batches()[0], cuts=CUTS).stages
    params = {name: param.detach().clone().requires_grad_() for name, param in module.named_parameters()}
    storage = weakref.ref(module.a.weight.untyped_storage())
    del module
    gc.collect()
    assert storage() is None
    gc.disable()
    try:
        x, seen = None, [weakref.ref(param) for param in params.values()]
        for stage in stages:
            x = stage.fn({name: params[name] for name in stage.params}, x, batches()[0])
            seen += map(weakref.ref, x["values"].values() if isinstance(x, dict) else ())
        del x, params
        assert not any(reference() is not None for reference in seen)
    finally:
        gc.enable()


def test_a_step_frees_its_parameters_without_the_garbage_collector():
    split = fp.from_module(Net(unet), loss_fn, batches()[0], cuts=CUTS)
    with fp.local(2) as world:
        pipe = fp.Pipeline(split.stages, fp.schedules.zb_h1(2, 4), world)
        params = {name: param.clone() for name, param in split.params.items()}
        storages = [weakref.ref(param.untyped_storage()) for param in params.values()]
        gc.disable()
        try:
            pipe.value_and_grad(params, fp.Microbatches(batches()))
            del params
            assert all(storage() is None for storage in storages)
        finally:
            gc.enable()


def counts(self, y):
    self.extra += 1
    return y


def clamps(self, y):
    self.weight.data.clamp_(-0.1, 0.1)
    return y


def rebinds(self, y):
    self.weight.data = self.weight.data.clamp(-0.1, 0.1)
    return y


def differentiates(m, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(chain(m, x).sum(), x, create_graph=True)[0]


OWN, CLOCK, OUTSIDE = np.random.default_rng(0), itertools.count(), nn.Linear(4, 4)
REFUSED = {
    "a counter": (lambda: Net(chain, b=Block(counts)), r"'b\.extra' changes with every call"),
    "a clock": (lambda: Net(lambda m, x: chain(m, x * next(CLOCK))), r"next\(CLOCK\).*does not repeat itself"),
    "a private generator": (
        lambda: Net(lambda m, x: (noise := torch.from_numpy(OWN.random(4)).float()) + chain(m, x + noise)),
        r"OWN\.random.*computes something else",
    ),
    "a parameter changed in place": (lambda: Net(chain, b=Block(clamps)), r"clamp_.*changes a parameter in place"),
    "a parameter given new data": (lambda: Net(chain, b=Block(rebinds)), r"sets the data of 'b\.weight'"),
    "the batch changed in place": (lambda: Net(lambda m, x: chain(m, x.mul_(2))), r"mul_.*changes the batch"),
    "a parameter outside the module": (lambda: Net(lambda m, x: OUTSIDE(chain(m, x))), r"OUTSIDE.*not in the module"),
    "a derivative across the cuts": (lambda: Net(differentiates), "cannot be cut"),
    "state in two stages": (
        lambda: Net(chain, **dict.fromkeys("bd", nn.BatchNorm1d(4))),
        r"'b\.running_mean' is state",
    ),
    "a cut within a reentrant checkpoint": (
        lambda: Net(lambda m, x: m.d(checkpoint(m.b, m.a(x), use_reentrant=True))),
        "'b' lies within.*use_reentrant=False",
    ),
    "random numbers within vmap": (
        lambda: Net(lambda m, x: (h := torch.vmap(F.dropout, randomness="different")(x)) * chain(m, h)),
        "computes something else",
    ),
    "TorchScript": (lambda: Net(chain, b=torch.jit.script(nn.Linear(4, 4))), "'b' is TorchScript"),
    "a lazy layer": (lambda: Net(chain, a=nn.LazyLinear(4)), r"'a\.weight' has no shape"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_code_that_cannot_be_cut_is_an_error_that_names_the_place(name):
    module, batch = REFUSED[name][0](), batches()[0]
    before = None if "lazy" in name else copy.deepcopy((module.state_dict(), batch))
    with pytest.raises(fp.Error, match=REFUSED[name][1]):
        fp.from_module(module, loss_fn, batch, cuts=CUTS)
    if before:
        torch.testing.assert_close((module.state_dict(), batch), before, atol=0, rtol=0)


def test_mistakes_in_the_call_are_named():
    module, batch = Net(chain, block=nn.Tanh()), batches()[0]
    for options, message in [
        ({"cuts": ["blocks"]}, "'blocks' names no submodule. The nearest match is 'block'"),
        ({"cuts": [module.b]}, "not Linear"),
        ({}, "needs cuts"),
        ({"cuts": CUTS, "state": ["a.weight"]}, "not a buffer"),
    ]:
        with pytest.raises(fp.Error, match=message):
            fp.from_module(module, loss_fn, batch, **options)
    with pytest.raises(fp.Error, match=r"'a\.weight' of the original module"):
        fp.from_module(module, lambda _, batch: loss_fn(module, batch), batch, cuts=CUTS)


def rarely_keeps(self, y):
    self.extra = 0
    return keeps(self, y) if len(y) == 5 else y


def rarely_reads(m, x):
    early = m.a(x) * 2
    return m.d(m.c(m.b(x))) + (early if len(x) == 5 else 0)


def rarely_counts(m, x):
    if len(x) == 5:
        m.c.count += 1
    return chain(m, x)


@pytest.mark.parametrize(
    ("body", "parts"),
    [
        (rarely_reads, {}),
        (lambda m, x: chain(m, x) + m.a.extra, {"a": Block(rarely_keeps)}),
        (lambda m, x: chain(m, x) @ (m.a.weight if len(x) == 5 else torch.eye(4)), {}),
        (rarely_counts, {}),
    ],
)
def test_a_path_that_the_example_did_not_take_is_right_or_an_error_and_right_as_the_example(body, parts):
    module = Net(body, **parts)
    module.c.register_buffer("count", torch.zeros(()))
    with pytest.raises(fp.Error, match="example batch that takes this path"):
        piped(fp.from_module(module, loss_fn, batches()[0], cuts=CUTS), batches())
    check(module, loss_fn, batches([5, 3, 2, 4]), CUTS)
