"""Traced segments against plain autograd."""

import functools
import gc
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from random_stages import random_stage
from torch.nn.attention.flex_attention import flex_attention
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

from fpipe.core import keys
from fpipe.core.functions import LinearFunction
from fpipe.core.packets import pack
from fpipe.core.stage import Stage
from fpipe.core.trees import flatten, tree_map
from fpipe.errors import Error
from fpipe.jit import Tracer, cuts, modes
from fpipe.jit.trace import Trace
from fpipe.runtime.engines import Engines
from fpipe.vjp.segments import Backward, Bound, MicrobatchContext, eager
from fpipe.vjp.sums import GradAccumulator

pytestmark = pytest.mark.filterwarnings("error:jit runs stage")


def randn(*shape, seed=0, **options):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(**options)


def weights(seed=0, **options):
    return {"w": randn(6, 6, seed=seed, **options), "b": randn(6, seed=seed, **options)}


def trainable(tree):
    return tree_map(lambda t: t.detach().requires_grad_(t.is_floating_point()) if torch.is_tensor(t) else t, tree)


def tensors(tree):
    return list({id(t): t for t in flatten(tree)[0] if torch.is_tensor(t)}.values())


def bind(fn, params, number=0, **options):
    return Bound(number, Stage(fn, **options), params, tuple(t for t in tensors(params) if t.requires_grad), False)


def turn_for(batch=None, backward=Backward.SPLIT, microbatch=0, device="cpu"):
    return MicrobatchContext(batch, backward, keys.generators(torch.device(device)), (7, 0, microbatch))


def cotangents(outputs, missing=()):
    return [
        None if at in missing else randn(*t.shape, seed=at, dtype=t.dtype, device=t.device)
        for at, t in enumerate(outputs)
    ]


def run(segment, x, turn, sums, missing=(), states=None):
    with torch.no_grad():
        y, pull = segment(pack(x).detached(), turn, {} if states is None else states)
        dx, weight_pass = pull(cotangents([y.tensors[at] for at in y.wanted], missing), sums)
        weight_pass(sums)
    return y.tree(), dx


def check(fn, params=None, x=None, batch=None, *, tracer=None, missing=(), mode=True, rounds=3, **tolerance):
    """The output and all gradients are those of plain autograd, and the arguments stay as they were."""
    params = trainable(weights()) if params is None else params
    x = trainable(randn(4, 6)) if x is None else x
    bound = bind(fn, params)
    tracer = Tracer() if tracer is None else tracer
    segment = tracer([bound], mode)
    before = [t.detach().clone() for t in tensors((params, x, batch))]
    for microbatch in range(rounds):
        turn, sums = turn_for(batch, microbatch=microbatch, device=before[0].device), GradAccumulator()
        y, dx = run(segment, x, turn, sums, missing)
        torch.testing.assert_close(tensors((params, x, batch)), before, rtol=0, atol=0)
        copies = {id(t): t.clone() for t in tensors(x)}
        turn.seed(0)
        expected = fn(params, tree_map(lambda t, copies=copies: copies.get(id(t), t), x), batch)
        outputs = [t for t in tensors(expected) if t.requires_grad]
        pairs = [(t, dy) for t, dy in zip(outputs, cotangents(outputs, missing), strict=True) if dy is not None]
        with torch.autocast("cpu", enabled=False):
            torch.autograd.backward([t for t, _ in pairs], [dy for _, dy in pairs])
        assert flatten(y)[1] == flatten(expected)[1]
        for found, wanted in zip(flatten(y)[0], flatten(expected)[0], strict=True):
            if torch.is_tensor(wanted):
                assert not found.requires_grad
                torch.testing.assert_close(found, wanted, **tolerance)
            else:
                assert repr(found) == repr(wanted)
        leaves = [*(t for t in tensors(x) if t.requires_grad), *bound.trained]
        for leaf, grad in zip(leaves, [*dx, *map(sums.pop, bound.trained)], strict=True):
            found, wanted = (torch.zeros_like(leaf) if g is None else g.to(leaf.dtype) for g in (grad, leaf.grad))
            torch.testing.assert_close(found, wanted, **(tolerance or {"rtol": 1e-4, "atol": 1e-4}))
            leaf.grad = None
    assert next(reversed(tracer._variants.values())).may_replay(bound, turn)


def warmed(segment, x, **options):
    """The segment, once it replays its traces."""
    for _ in range(2):
        run(segment, x, turn_for(), GradAccumulator(), **options)
    return segment


def linear(p, x, _=None):
    return F.linear(x, p["w"], p["b"])


def block(p, x, _):
    batch, length, width = x.shape
    qkv = F.linear(F.layer_norm(x, (width,), p["gain"]), p["qkv"]).view(batch, length, 3, 2, -1).permute(2, 0, 3, 1, 4)
    x = x + F.linear(F.scaled_dot_product_attention(*qkv, is_causal=True).transpose(1, 2).flatten(2), p["out"])
    return x + F.linear(F.gelu(F.linear(F.layer_norm(x, (width,), p["gain2"]), p["up"], p["bias"])), p["down"])


def block_params(width, seed=0, **options):
    shapes = {"gain": (width,), "gain2": (width,), "bias": (4 * width,), "qkv": (3 * width, width)}
    shapes |= {"out": (width, width), "up": (4 * width, width), "down": (width, 4 * width)}
    return trainable({name: randn(*shape, seed=seed, **options) / width**0.5 for name, shape in shapes.items()})


@pytest.fixture
def recompute_all(monkeypatch):
    """Small tensors are held unless told otherwise."""
    monkeypatch.setattr(cuts, "_WORTH_RECOMPUTING", 0)


class Square(torch.autograd.Function):
    """Old style, and its backward changes both the cotangent and a saved tensor in place."""

    @staticmethod
    def forward(ctx, x):
        ctx.twice = x * 2
        return x * x

    @staticmethod
    def backward(ctx, dy):
        return dy.mul_(ctx.twice.add_(1).sub_(1))


@torch.library.custom_op("fpipe_jit_test::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy(force=True) ** 3)


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, dy: dy * 3 * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("fpipe_jit_test::noise", mutates_args=())
def noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


noise.register_fake(torch.empty_like)


def hooked(p, x, _):
    h = linear(p, x)
    h.register_hook(lambda dy: dy * 3 + 1)
    return h.tanh()


def slices_assigned(p, x, _):
    h = linear(p, x)
    before = h.sin().sum() * 0 + (h * 2).exp().mean().detach()
    out = torch.zeros(4, 8)
    out[:, 1:7] = h
    out[0].mul_(2)
    return out.relu_() @ out.t() + before


def changed_after_use(p, x, _):
    h = x * 2
    g = (h + 1).sin()
    h.add_(5)
    return linear(p, g) + linear(p, h.cos())


def constant_changed(p, x, _):
    scale = torch.tensor([1.0, 2, 3, 4, 5, 6])
    return linear(p, x) * scale.add_(x.detach()[0])


def dropped(p, x):
    return F.dropout(linear(p, F.dropout(x, 0.3)).tanh(), 0.5)


def lstm(p, x, _):
    cell = [torch.cat([p["w"]] * 4), torch.cat([p["w"].t()] * 4), p["b"].repeat(4), p["b"].repeat(4)]
    return torch.lstm(x[:, None], [torch.zeros(1, 1, 6)] * 2, cell, True, 1, 0.0, True, False, False)[0]


def autocast_inside(p, x, _):
    with torch.autocast("cpu", torch.bfloat16):
        return linear(p, F.gelu(linear(p, x))).float()


@dataclass
class Pair:
    first: object
    second: object


compiled = torch.compile(lambda x: x.sin() * 2, backend="aot_eager")
STAGES = {
    "linear": linear,
    "identity": lambda p, x, _: x,
    "view of the input": lambda p, x, _: x.t()[1:],
    "a parameter as output": lambda p, x, _: (x, p["w"], p["b"][None].expand(3, 6)),
    "one tensor twice": lambda p, x, _: (h := linear(p, x), h, h.detach(), h[0]),
    "plain values": lambda p, x, _: {"z": Pair(linear(p, x), "text"), "a": [None, 1.5, x > 0, x.argmax(), x[:0]]},
    "weight used thrice": lambda p, x, _: linear(p, linear(p, x).tanh()) * p["w"][0],
    "transformed weight": lambda p, x, _: x @ (p["w"] * p["b"]).softmax(0)[:, :4],
    "chunks": lambda p, x, _: (lambda a, b, c: a * c.sigmoid())(*linear(p, x).chunk(3, 1)),
    "input changed": lambda p, x, _: linear(p, x.mul_(2).relu_()),
    "shape changed in place": lambda p, x, _: linear(p, x).t_().unsqueeze_(0).exp() + x.t(),
    "slices assigned": slices_assigned,
    "changed after use": changed_after_use,
    "constant changed": constant_changed,
    "out argument": lambda p, x, _: linear(p, x) * torch.add(x.detach(), 1, out=torch.empty(0)),
    "custom function": lambda p, x, _: Square.apply(linear(p, x)) * 1,
    "custom op": lambda p, x, _: cube(linear(p, x)),
    "random custom op": lambda p, x, _: linear(p, x) * noise(x.detach()),
    "hook": hooked,
    "compiled": lambda p, x, _: compiled(linear(p, x)),
    "vmap and grad": lambda p, x, _: torch.func.vmap(torch.func.grad(lambda row: linear(p, row).sin().sum()))(x),
    "no_grad inside": lambda p, x, _: linear(p, x) * torch.no_grad()(linear)(p, x),
    "dropout": lambda p, x, _: dropped(p, x) + torch.rand(6) + F.rrelu(x, training=True),
    "unused random numbers": lambda p, x, _: (torch.rand(3), dropped(p, x))[1],
    "checkpoint": lambda p, x, _: dropped(p, checkpoint(dropped, p, x, use_reentrant=False)),
    "reentrant checkpoint": lambda p, x, _: dropped(p, checkpoint(lambda x: dropped(p, x), x, use_reentrant=True)),
    "lstm": lstm,
    "convolution": lambda p, x, _: F.max_pool1d(F.conv1d(x.t()[None], p["w"].view(2, 6, 3), p["b"][:2], padding=1), 2),
    "embedding": lambda p, x, _: F.embedding(x.argmax(1), p["w"], padding_idx=2) + F.one_hot(x.argmin(1), 6),
    "index": lambda p, x, _: linear(p, x)[torch.arange(4), x.argmax(1)].masked_fill(x[:, 0] > 0, float("-inf")).exp(),
    "complex": lambda p, x, _: (z := torch.fft.fft(linear(p, x))).conj().mul(z.sin()).conj().imag,
    "norms": lambda p, x, _: (
        F.group_norm(F.rms_norm(linear(p, x), (6,), p["b"]), 2) + F.batch_norm(x, None, None, training=True)
    ),
    "autocast inside": autocast_inside,
}


@pytest.mark.parametrize("name", STAGES)
def test_a_traced_stage_gives_what_autograd_gives(name, recompute_all):
    loose = {"rtol": 0.05, "atol": 0.1} if "autocast" in name else {}
    check(STAGES[name], **loose)


def check_random_stage(seed):
    fn, params, x, recipe = random_stage(seed)
    try:
        check(lambda p, x, _: fn(p, x), trainable(params), trainable(x), missing=[seed % 3], rtol=1e-9, atol=1e-9)
    except Exception as error:
        error.add_note(f"seed {seed}: {recipe}")
        raise


@pytest.mark.slow
def test_random_stages_give_what_autograd_gives(recompute_all):
    for seed in range(100):
        check_random_stage(seed)


def test_traced_blocks_use_the_eager_kernels_to_the_last_bit():
    bounds = [bind(block, block_params(64, seed), seed) for seed in range(3)]
    x, results = trainable(randn(4, 64, 64)), []
    for segment in eager(bounds), Tracer()(bounds, True):
        sums = GradAccumulator()
        outputs = [run(segment, x, turn_for(), sums) for _ in range(2)]
        results.append((outputs, [sums.pop(leaf) for bound in bounds for leaf in bound.trained]))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_identical_blocks_and_later_steps_share_one_trace():
    tracer, calls = Tracer(), []

    def counted(p, x, _):
        calls.append(1)
        return dropped(p, x)

    for step in range(3):
        bounds = [bind(counted, trainable(weights(step + at)), at) for at in range(4)]
        found = run(tracer(bounds, True), trainable(randn(4, 6)), turn_for(), GradAccumulator())
        assert (len(tracer), len(calls)) == (1, 5 + step)  # two watched calls, three to trace, and one for each step
    torch.testing.assert_close(found, run(eager(bounds), trainable(randn(4, 6)), turn_for(), GradAccumulator()))


def test_the_cache_is_bounded_and_frees_what_it_drops():
    tracer, params = Tracer(limit=4), trainable(weights())
    check(linear, params, tracer=tracer)
    first = weakref.ref(next(iter(tracer._variants.values())).trace)
    for rows in range(5, 10):
        check(linear, params, trainable(randn(rows, 6)), tracer=tracer)
    gc.collect()
    assert len(tracer) == 4
    assert first() is None


class Mix(LinearFunction):
    """Takes any number of earlier pieces, and saves its own output, as attention does."""

    @staticmethod
    def forward(ctx, h, *past):
        ctx.save_for_backward(y := sum(past, h).tanh())
        return y

    @staticmethod
    def backward(ctx, dy):
        return (dy * (1 - ctx.saved_tensors[0] ** 2),) * len(ctx.needs_input_grad)


def test_pieces_of_many_signatures_settle_and_what_they_pass_on_is_not_copied(monkeypatch):
    def piece(p, x, _):
        h = linear(p, x[0])
        return [Mix.apply(h, *x[1:]), *x[1:], h]

    tracer, bound, sums = Tracer(limit=2), bind(piece, trainable(weights())), GradAccumulator()
    pieces = [trainable([randn(4, 6, seed=at) for at in range(length)]) for length in range(2, 8)]
    for _ in range(2):
        segment = tracer([bound], True)
        for x in pieces:
            run(segment, x, turn_for(), sums)
    assert len(tracer) == len(pieces)
    assert all(variant._script for variant in tracer._variants.values())
    monkeypatch.delattr(Trace, "__init__")
    segment = tracer([bound], True)
    for x in pieces:
        y, dx = run(segment, x, turn_for(), sums)
        assert [t.data_ptr() for t in y[1:-1]] == [t.data_ptr() for t in x[1:]]
        torch.testing.assert_close((y, dx), run(eager([bound]), x, turn_for(), sums))


@pytest.mark.parametrize("missing", [(0,), (1,), (2,), (0, 2), (0, 1, 2)])
def test_a_missing_cotangent_is_zero_even_beside_an_infinite_slope(missing, recompute_all):
    def fn(p, x, _):
        h = linear(p, x.sin()).view(2, 2, 6)
        return h.tanh(), (h * 0).sqrt() if 1 in missing else linear(p, h.cos()), x.exp()

    check(fn, missing=missing)


def test_cotangents_of_any_strides_serve():
    bound, x = bind(lambda p, x, _: linear(p, x.view(2, 2, 6)), trainable(weights())), pack(trainable(randn(4, 6)))
    traced = warmed(Tracer()([bound], True), x.tree())
    for dy in randn(6, 2, 2).permute(2, 1, 0), randn(6).expand(2, 2, 6), randn(3, 2, 12)[1:, :, ::2]:
        results = []
        for segment in traced, eager([bound]):
            with torch.no_grad():
                dx, weight_pass = segment(x.detached(), turn_for(), {})[1]([dy], sums := GradAccumulator())
                weight_pass(sums)
            results.append((dx, [sums.pop(leaf) for leaf in bound.trained]))
        torch.testing.assert_close(*results)


def test_every_argument_that_a_trace_freezes_is_in_its_signature():
    def fn(p, x, batch):
        h = x["h"].reshape(-1, 6)
        for leaf in p.values():  # in the dictionary's order
            h = h.sin() * (leaf.sum() if torch.is_tensor(leaf) else leaf)
        return h, repr([x["note"], batch["note"]]), batch["a"] is batch["b"], x["h"].is_contiguous()

    tracer, h, a = Tracer(), trainable(randn(4, 6)), randn(2)
    usual = trainable(weights()), {"h": h, "note": 0}, {"note": 0, "a": a, "b": a}
    check(fn, *usual, tracer=tracer)
    for note in 1, 1.0, True, 0.0, -0.0, "a", ["a"], ["b"], None, np.float32(1), np.float32(2):
        check(fn, usual[0], usual[1] | {"note": note}, usual[2], tracer=tracer)
        check(fn, *usual[:2], usual[2] | {"note": note}, tracer=tracer)
    check(fn, *usual[:2], usual[2] | {"b": a.clone()}, tracer=tracer)
    for other in h.detach(), trainable(randn(6, 4).t()), trainable(randn(2, 6)), trainable(h.double()):
        check(fn, usual[0], usual[1] | {"h": other}, usual[2], tracer=tracer)
    w, b = usual[0].values()
    for params in {"b": b, "w": w}, {"w": w.detach(), "b": b}, {"w": b, "b": b}, {"w": w, "b": 2}, {"w": w, "b": 3}:
        check(fn, params, *usual[1:], tracer=tracer)


def test_autocast_around_the_call_is_part_of_the_signature():
    def fn(p, x, _):
        with torch.autocast("cpu", enabled=False):
            exact = x @ x.t() @ x
        return linear(p, x) @ captured, exact

    tracer, captured = Tracer(), torch.nn.Parameter(randn(6, 6), requires_grad=False)
    for enabled in True, False, True:
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            check(fn, tracer=tracer, rtol=0.02, atol=0.05)
        captured.data.mul_(-1)
    assert len(tracer) == 2


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_forward_alone_is_traced_without_gradients(context):
    def fn(p, x, _):
        return F.dropout(linear(p, x)) * (2 if torch.is_grad_enabled() else 3)

    tracer, params, turn = Tracer(), trainable(weights()), turn_for(backward=Backward.NONE)
    check(fn, params, tracer=tracer)
    with context():
        x = pack(randn(4, 6))
        traced = tracer([bind(fn, params)], True)
        *_, found, expected = (segment(x, turn, {}) for segment in (traced, traced, eager([bind(fn, params)])))
    assert len(tracer) == 2
    assert found[1] is None
    torch.testing.assert_close(found[0].tensors, expected[0].tensors)


SCALE = 2.0


def scaled(x):
    return x * SCALE


def test_captured_values_that_change_between_steps_are_seen(monkeypatch):
    table, config, options, drop = randn(6), SimpleNamespace(shift=1, step=0), {"power": 1}, torch.nn.Dropout()

    def fn(p, x, _):
        return drop(scaled(linear(p, x)) * table[: len(table)].exp() + config.shift) ** options["power"]

    tracer = Tracer()
    check(fn, tracer=tracer)
    [variant] = tracer._variants.values()
    trace = variant.trace
    table.mul_(-1)
    config.step += 1
    check(fn, tracer=tracer)
    assert variant.trace is trace
    table = randn(6, seed=1)
    check(fn, tracer=tracer)
    check(fn, tracer=tracer)
    for change in (
        lambda: setattr(table, "data", randn(1)),
        lambda: setattr(config, "shift", 2),
        lambda: options.update(power=2),
        lambda: monkeypatch.setitem(globals(), "SCALE", 3.0),
        drop.eval,
    ):
        change()
        for _ in range(2):
            check(fn, tracer=tracer)


def test_a_stage_that_is_traced_again_and_again_gets_a_warning():
    tracer = Tracer()
    with pytest.warns(UserWarning, match="traced stage 0 .* 50 times"):
        for step in range(50):
            check(lambda p, x, step: x * step, batch=step, tracer=tracer)


def test_a_stage_may_cache_its_tables():
    table = functools.cache(lambda width: torch.arange(width).float())
    tracer = Tracer()
    for rows in 2, 3:
        check(lambda p, x, _: linear(p, x) * table(6), x=trainable(randn(rows, 6)), tracer=tracer)


def test_state_is_threaded_as_in_the_eager_engine(recompute_all):
    def fn(p, x, _, state):
        h = F.batch_norm(linear(p, x * state["mean"].cos()), state["mean"], state["var"], training=True)
        return h.relu(), state | {"count": state["count"] + 1}

    bounds, results = [bind(fn, trainable(weights()), state="norm")], []
    start = {"mean": torch.zeros(6), "var": torch.ones(6), "count": 0}
    for segment in eager(bounds), Tracer()(bounds, True):
        states, sums = {0: start}, GradAccumulator()
        outputs = [run(segment, trainable(randn(4, 6, seed=at)), turn_for(), sums, states=states) for at in range(3)]
        results.append((outputs, states, [sums.pop(leaf) for leaf in bounds[0].trained]))
    torch.testing.assert_close(*results)
    assert not start["mean"].any()


def test_bfloat16_gradients_are_summed_in_float32():
    bound = bind(linear, trainable(weights(dtype=torch.bfloat16)))
    segment, x, once, often = (
        Tracer()([bound], True),
        trainable(randn(4, 6, dtype=torch.bfloat16)),
        GradAccumulator(),
        GradAccumulator(),
    )
    for sums in [once] + [often] * 300:
        run(segment, x, turn_for(), sums)
    for leaf in bound.trained:
        torch.testing.assert_close(often.pop(leaf), once.pop(leaf) * 300)


def test_parameters_may_be_freed_and_refilled_between_actions():
    params, x = block_params(64), trainable(randn(4, 64, 64))
    bound = bind(lambda p, x, _: (block(p, x, _), p["gain"][:3]), params)
    contents = [leaf.detach().clone() for leaf in bound.trained]
    expected = run(eager([bound]), x, turn_for(), expected_sums := GradAccumulator())

    def free_and_refill():
        for leaf, content in zip(bound.trained, contents, strict=True):
            leaf.untyped_storage().resize_(0)
            leaf.untyped_storage().resize_(content.nbytes)
            leaf.data.copy_(content)

    segment = warmed(Tracer()([bound], True), x)
    with torch.no_grad():
        y, pull = segment(pack(x).detached(), turn_for(), {})
        assert y.tensors[1].untyped_storage() is not params["gain"].untyped_storage()
        free_and_refill()
        dx, weight_pass = pull(cotangents(y.tensors), sums := GradAccumulator())
        free_and_refill()
        weight_pass(sums)
    torch.testing.assert_close((y.tree(), dx), expected)
    torch.testing.assert_close(*([found.pop(leaf) for leaf in bound.trained] for found in (sums, expected_sums)))


@pytest.mark.parametrize("first", [lambda p, x, _: linear(p, x).exp(), lambda p, x, _: linear(p, x).exp()[1:].t()])
def test_an_eager_neighbour_cannot_corrupt_what_a_trace_holds(first):
    stages = [bind(first, trainable(weights()), jit=True), bind(lambda p, x, _: x.mul_(2), None, 1)]
    segment, x = Engines().segment(stages), trainable(randn(4, 6))
    with torch.no_grad():
        segment(pack(x).detached(), turn_for(), {})
    with pytest.raises(Error, match="changed in place"):
        run(segment, x, turn_for(), GradAccumulator())


def test_a_cotangent_that_changes_before_w_is_an_error():
    segment, dy = warmed(Tracer()([bind(linear, trainable(weights()))], True), trainable(randn(4, 6))), randn(4, 6)
    with torch.no_grad():
        _, weight_pass = segment(pack(trainable(randn(4, 6))).detached(), turn_for(), {})[1]([dy], GradAccumulator())
        dy.zero_()
        with pytest.raises(Error, match="changed in place"):
            weight_pass(GradAccumulator())


def test_a_change_to_one_of_two_linked_entries_is_an_error():
    stages = [bind(lambda p, x, _: (x, x[0]), None), bind(lambda p, x, _: x[0].mul_(2) + x[1], None, 1)]
    with pytest.raises(Error, match="in place"):
        run(Tracer()(stages, True), trainable(randn(4, 6)), turn_for(), GradAccumulator())


sparse = torch.eye(4).to_sparse()
counter = torch.zeros(())
UNTRACEABLE = {
    "value in Python": lambda p, x, _: x if x.sum() > 0 else -x,
    "reads a tensor's value": lambda p, x, _: x * x.tolist()[0][0],
    "captured tensor's values": lambda p, x, _: x * counter.tolist(),
    "shape depends": lambda p, x, _: x[x > 0],
    "numpy": lambda p, x, _: x * torch.from_numpy(x.detach().numpy()),
    "data pointer": lambda p, x, _: x * (x.data_ptr() > 0),
    "own random generator": lambda p, x, _: x * torch.rand(6, generator=torch.Generator()),
    "seeds": lambda p, x, _: (torch.manual_seed(0), x * torch.rand(6))[1],
    "flex_attention": lambda p, x, _: flex_attention(*[x.detach()[None, None]] * 3),
    "sparse": lambda p, x, _: sparse @ x,
    "offset": lambda p, x, _: x.as_strided((2,), (1,), x.storage_offset() + 1),
    "the batch": lambda p, x, batch: x * batch.add_(1),
    "a parameter": lambda p, x, _: x * p["b"].detach().add_(1),
    "captured tensor": lambda p, x, _: x * counter.add_(1),
}


@pytest.mark.parametrize("reason", UNTRACEABLE)
def test_what_cannot_be_traced_is_an_error_with_the_line_and_the_way_out(reason):
    fn = UNTRACEABLE[reason]
    segment, batch = Tracer()([bind(fn, trainable(weights()))], True), torch.ones(6)
    with pytest.raises(Error, match=f"(?s)cannot trace stage 0.*{reason}.*jit=False") as caught:
        for _ in range(2):
            segment(pack(trainable(randn(4, 6))).detached(), turn_for(batch), {})
    assert f'test_jit.py", line {fn.__code__.co_firstlineno}' in str(caught.value)


def test_a_stages_own_exception_keeps_its_type():
    with pytest.raises(KeyError, match="absent"):
        check(lambda p, x, _: p["absent"])


def test_unknown_modes_and_opaque_arguments_are_refused():
    class Special(torch.Tensor):
        pass

    with pytest.raises(Error, match=r"'inductor' or 'cudagraphs', not 'fast'"):
        check(linear, mode="fast")
    with pytest.raises(Error, match=r"Special.*jit=False"):
        check(linear, batch=torch.ones(2).as_subclass(Special))
    with pytest.raises(Error, match=r"SimpleNamespace.*jit=False"):
        check(linear, batch=SimpleNamespace(scale=2))


def allocated_by(action):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = action()
    return result, sum(event.self_cpu_memory_usage for event in profiler.events())


def test_a_block_holds_no_activation_or_norm_and_frees_each_value_without_the_collector():
    segment, x, sums = Tracer()([bind(block, block_params(64))], True), trainable(randn(4, 64, 64)), GradAccumulator()
    run(warmed(segment, x), x, turn_for(), sums)
    packet = pack(x).detached()
    gc.disable()
    try:
        with torch.no_grad():
            pull, forward = allocated_by(lambda: segment(packet._replace(tensors=(x.clone(),)), turn_for(), {})[1])
            weight_pass, input_pass = allocated_by(lambda: pull([x.clone()], sums)[1])
            _, rest = allocated_by(lambda: weight_pass(sums))
    finally:
        gc.enable()
    assert 10 <= forward / x.nbytes < 10.2  # autograd holds 16
    assert (forward + input_pass) / x.nbytes == 16
    assert forward + input_pass + rest == 0


def mlp(p, x, _):
    return x + F.dropout(linear(p, F.gelu(linear({"w": p["v"], "b": None}, x))), 0.25)


def in_flight(mode, device):
    """Two identical stages and three microbatches, all forwards first, for two steps with new parameters."""
    tracer, results = Tracer(), []
    for step in range(2):
        params = [weights(step + at, device=device) | {"v": randn(6, 6, seed=9 + at, device=device)} for at in range(2)]
        bounds = [bind(mlp, trainable(tree), at) for at, tree in enumerate(params)]
        segment, sums = tracer(bounds, mode) if mode else eager(bounds), GradAccumulator()
        with torch.no_grad():
            inputs = [pack(trainable(randn(4, 6, seed=at, device=device))).detached() for at in range(3)]
            forwards = [segment(x, turn_for(microbatch=at, device=device), {}) for at, x in enumerate(inputs)]
            backwards = [pull(cotangents(y.tensors), sums) for y, pull in forwards]
            for _, weight_pass in backwards:
                weight_pass(sums)
        results += [y.tensors for y, _ in forwards] + [dx for dx, _ in backwards]
        results += [sums.pop(leaf) for bound in bounds for leaf in bound.trained]
    return results


@pytest.mark.multiprocess
def test_inductor_gives_the_eager_results():
    torch.testing.assert_close(in_flight("inductor", "cpu"), in_flight(False, "cpu"), rtol=1e-4, atol=1e-4)


def test_what_the_compiler_refuses_is_an_error_with_the_way_out():
    with pytest.raises(Error, match=r"jit='inductor'. Give it jit=True"):
        check(STAGES["out argument"], mode="inductor")


@pytest.fixture
def mock_graphs(monkeypatch):
    """Like a CUDA graph, a replay reads and writes the same memory every time."""
    captured = []

    def capture(run, device):
        run()
        captured.append(outputs := run())

        def replay():
            for output, new in zip(outputs, run(), strict=True):
                output.untyped_storage().copy_(new.untyped_storage())

        return outputs, replay

    monkeypatch.setattr(modes, "capture", capture)
    monkeypatch.setattr(modes, "capturable", bool)
    monkeypatch.setattr(torch, "compile", lambda fn, **options: fn)
    return captured


def test_one_graph_serves_all_blocks_and_microbatches_in_flight(mock_graphs):
    torch.testing.assert_close(in_flight("cudagraphs", "cpu"), in_flight(False, "cpu"))
    assert len(mock_graphs) == 2


@pytest.mark.parametrize("name", [name for name in STAGES if "autocast" not in name])
def test_graph_replay_gives_what_autograd_gives(name, mock_graphs, recompute_all):
    check(STAGES[name], x=trainable(randn(5, 12)[1:, ::2]), mode="cudagraphs")
