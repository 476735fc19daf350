"""B is autograd's own backward, straight into the sums."""

import pytest
import torch
import torch.nn.functional as F
from models import close, randn
from random_stages import random_stage
from test_memory import allocations
from torch.utils.checkpoint import checkpoint

import fpipe as fp
from fpipe.core.packets import pack
from fpipe.vjp import products, tape
from fpipe.vjp.sums import AddsToSum, GradAccumulator


def step(fn, params, batch, schedule=fp.schedules.one_f_one_b, microbatches=3, **options):
    with fp.local(1) as world:
        pipe = fp.Pipeline([fp.Stage(fn, "")], schedule(1, microbatches), world, **options)
        return pipe.value_and_grad(params, batch)[1]


def by_autograd(fn, params, parts):
    leaves = {name: leaf.detach().requires_grad_() for name, leaf in params.items()}
    for part in parts:
        fn(leaves, None, part).total.backward()
    return {name: leaf.grad for name, leaf in leaves.items()}


@pytest.mark.parametrize("large", [0, 1 << 30])
@pytest.mark.slow
def test_random_stages_that_share_their_sums_equal_autograd(large, monkeypatch):
    """Many of these graphs have the size of an earlier one, and are not walked."""
    monkeypatch.setattr(products, "_LARGE_ON_CPU", large)
    own, plain = ({k: v.requires_grad_() for k, v in random_stage(0)[1].items()} for _ in range(2))
    sums, sizes = GradAccumulator(), {}
    for seed in range(400):
        fn, _, x, _ = random_stage(seed)
        entry = pack(x)._replace(wanted=(0,))
        y, recorded = tape.record(lambda x: fn(own, x), {id(v): v for v in own.values()}, entry, sizes)  # noqa: B023
        dy = [randn(4, 4) for _ in y.wanted]
        with torch.no_grad():
            (dx,), _ = recorded.pull(dy, sums, defer=False)
        expected = pack(fn(plain, x.requires_grad_()))
        torch.autograd.backward([expected.tensors[index] for index in expected.wanted], dy)
        close(dx, x.grad)
    close({k: sums.pop(v) for k, v in own.items()}, {k: v.grad for k, v in plain.items()})
    assert all(leaf.grad is None for leaf in own.values())


def relu_mlp(p, _, x):
    for w in p.values():
        x = F.linear(x, w).relu()
    return fp.Sum(x.sum())


def checkpointed_mlp(p, _, x):
    return checkpoint(relu_mlp, p, _, x, use_reentrant=False)


@pytest.mark.parametrize(
    ("fn", "width", "rows"),
    [(relu_mlp, 32, 2048), (relu_mlp, 128, 8), (relu_mlp, 384, 512), (checkpointed_mlp, 384, 8)],
)
def test_b_peaks_as_plain_autograd_does(fn, width, rows):
    params, parts = {str(n): torch.randn(width, width) / width**0.5 for n in range(12)}, torch.randn(2, rows, width)
    with fp.local(1) as world:
        pipe, batch = fp.Pipeline([fp.Stage(fn, "")], fp.schedules.one_f_one_b(1, 2), world), fp.Microbatches(parts)
        torch.testing.assert_close(pipe.value_and_grad(params, batch)[1], by_autograd(fn, params, parts))
        peak, _ = allocations(lambda: pipe.value_and_grad(params, batch))
    assert peak < 1.2 * allocations(lambda: by_autograd(fn, params, parts))[0]


def test_a_large_table_gets_no_dense_gradient():
    table = torch.randn(1 << 14, 16)
    peak, _ = allocations(lambda: step(lambda w, _, ids: fp.Sum(F.embedding(ids, w).sum()), table, torch.arange(6)))
    assert peak < 1.2 * table.nbytes


def test_a_step_walks_its_graph_once(monkeypatch):
    walks, survey = [], tape.survey
    with fp.local(1) as world:
        pipe = fp.Pipeline([fp.Stage(relu_mlp, "")], fp.schedules.one_f_one_b(1, 8), world)
        pipe.value_and_grad({"w": randn(4, 4)}, randn(8, 4))
        monkeypatch.setattr(tape, "survey", lambda *args: walks.append(None) or survey(*args))
        pipe.value_and_grad({"w": randn(4, 4)}, randn(8, 4))
    assert len(walks) == 1


def test_a_parameter_that_is_captured_later_in_a_graph_of_the_same_size_is_refused():
    gain, expert = (torch.nn.Parameter(randn(4, 4), requires_grad=False) for _ in range(2))
    stage = fp.Stage(lambda w, _, x: fp.Sum((x @ (expert if len(x) == 1 else w) * gain).sum()), "")
    with fp.local(1) as world:
        pipe = fp.Pipeline([stage], fp.schedules.one_f_one_b(1, 2), world)
        pipe.value_and_grad(randn(4, 4), randn(8, 4))
        for captured, rows in ((gain, 4), (expert, 1)):
            captured.requires_grad_()
            with pytest.raises(fp.Error, match=r"captures an nn\.Parameter"):
                pipe.value_and_grad(randn(4, 4), fp.Microbatches([randn(4, 4), randn(rows, 4)]))
            captured.requires_grad_(False)


@pytest.mark.parametrize("grad", [None, torch.ones(4, dtype=torch.float64)])
def test_a_parameter_that_takes_the_place_of_a_constant_within_a_step_is_refused(grad):
    constant, gain = randn(4), torch.nn.Parameter(randn(4))
    gain.grad = grad
    stage = fp.Stage(lambda w, _, x: fp.Sum((x @ w * (gain if len(x) == 1 else constant)).sum()), "")
    with fp.local(1) as world:
        pipe = fp.Pipeline([stage], fp.schedules.one_f_one_b(1, 2), world)
        pipe.value_and_grad(randn(4, 4), randn(8, 4))
        with pytest.raises(fp.Error, match=r"captures an nn\.Parameter"):
            pipe.value_and_grad(randn(4, 4), fp.Microbatches([randn(4, 4), randn(1, 4)]))


def test_16_bit_leaves_are_summed_in_32_bits():
    w = torch.ones(2, 2, dtype=torch.bfloat16)
    x = torch.tensor([256, 1, 1], dtype=torch.bfloat16)[:, None].expand(3, 2)
    assert step(lambda w, _, x: fp.Sum((x @ w).sum()), w, x).unique().tolist() == [258]


class Product(AddsToSum):
    dense = 0  # how often it has returned the weight's gradient

    @staticmethod
    def forward(ctx, w, x):
        ctx.save_for_backward(w, x)
        return x @ w

    @staticmethod
    def backward(ctx, grad):
        w, x = ctx.saved_tensors
        if offer := AddsToSum.running_sum(ctx):
            sums, leaf = offer
            sums.add_product(leaf, x.T, grad)
            return None, grad @ w.T
        Product.dense += 1
        return x.T @ grad, grad @ w.T


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("schedule", [fp.schedules.one_f_one_b, fp.schedules.zb_h1])
@pytest.mark.parametrize("computed", [False, True])
def test_a_function_adds_straight_to_the_sum_of_a_leaf(computed, schedule, jit):
    def fn(p, _, x):
        return fp.Sum(Product.apply(p["w"].sin() if computed else p["w"], x @ p["w"]).square().sum())

    params, x = {"w": randn(4, 4)}, randn(3, 2, 4)
    expected, Product.dense = by_autograd(fn, params, x), 0
    close(step(fn, params, fp.Microbatches(x), schedule, jit=jit), expected)
    close(fp.split_vjp(lambda p, x: fn(p, None, x).total, params, x.view(6, 4))[1](randn() ** 0)[1](), expected)
    assert bool(Product.dense) is computed
