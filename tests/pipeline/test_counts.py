"""The backward starts from the mean, as in a plain loop: for float16, nonlinear backwards and sums of means."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from launch import job
from models import close, randn, schedule

import fpipe as fp


def everywhere(check, *args):
    with fp.local(2) as world:
        check(world, *args)
    job(2).run(check, *args)
    job(4).run(check, *args, replicas=2)


def own(world, batch):
    return {name: leaf.chunk(world.replicas)[world.replica] for name, leaf in batch.items()}


def plain(params, objective):
    leaves = {name: leaf.clone().requires_grad_() for name, leaf in params.items()}
    (loss := objective(leaves)).backward()
    return loss.detach(), {name: leaf.grad for name, leaf in leaves.items()}


def first(w, _, batch):
    return (batch["x"] @ w).relu()


def masked_error(w, h, batch):
    error = ((h @ w).float().squeeze(-1) - batch["y"]) * batch["mask"]
    return fp.Mean(error.square().sum(), batch["mask"].sum())


def in_float16(world, target, empty_rows, loss_scale):
    torch.manual_seed(0)
    params = {"a": torch.rand(4, 4) / 4, "b": torch.rand(4, 1) / 4}
    batch = {"x": torch.rand(8, 4096, 4), "y": torch.full((8, 4096), target), "mask": torch.ones(8, 4096)}
    batch["mask"].view(2, 4, -1)[:, :empty_rows] = 0
    if not target:  # The errors are so small that their mean's gradient underflows.
        batch["y"] = (first(params["a"], None, batch) @ params["b"]).squeeze(-1) + 2e-3
    stages = [fp.Stage(first, "a"), fp.Stage(masked_error, "b")]
    pipe = fp.Pipeline(stages, fp.schedules.one_f_one_b(2, 4), world)

    def objective(p):
        total, count = masked_error(p["b"], first(p["a"], None, batch), batch)
        return loss_scale * total / count

    with torch.autocast("cpu", torch.float16):
        grads = pipe.value_and_grad(pipe.shard(params), own(world, batch), loss_scale=loss_scale)[1]
        expected = plain(params, objective)[1]
    for name, grad in pipe.gather(grads).items():
        torch.testing.assert_close(grad, expected[name] / loss_scale, rtol=1e-2, atol=0)


@pytest.mark.parametrize(("target", "empty_rows", "loss_scale"), [(50.0, 0, 1), (50.0, 2, 1), (0, 0, 4096)])
@pytest.mark.multiprocess
def test_float16_behaves_as_in_a_plain_loop(target, empty_rows, loss_scale):
    everywhere(in_float16, target, empty_rows, loss_scale)


def problem():
    torch.manual_seed(0)
    batch = {"x": randn(12, 4), "mask": torch.arange(12) % 5 > 1}
    return {"a": randn(4, 4), "b": randn(4, 4)}, batch


def three_terms(w, h, batch):
    y = h @ w
    penalty = fp.Mean(y[batch["mask"]].abs().sum(), batch["mask"].sum())
    return fp.Mean(y.square().sum(), len(y)) + np.float64(0.3) * penalty - fp.Sum(y.sum()) / 7, {"penalty": 2 * penalty}


def sum_of_means(world, name, jit):
    def objective(p):
        y = first(p["a"], None, batch) @ p["b"]
        return y.square().sum() / 12 + 0.3 * y[batch["mask"]].abs().sum() / batch["mask"].sum() - y.sum() / 7

    def last(w, h, batch):
        y, mask = h @ w, batch["mask"]
        terms = fp.Mean(y.square().sum(), len(y)), fp.Mean((y.abs().sum(1) * mask).sum(), mask.sum()) * 0.3
        return sum(terms) - fp.Sum(y.sum() / 7), None

    params, batch = problem()
    stages = [fp.Stage(first, "a"), fp.Stage(last if jit else three_terms, "b")]
    expected = plain(params, objective)
    pipe = fp.Pipeline(stages, schedule(name, 2, 3), world, jit=jit, sharded=True)
    for count in (None, None, [12, batch["mask"].sum()]):
        (loss, _), grads = pipe.value_and_grad(pipe.shard(params), own(world, batch), count=count, loss_scale=3)
        close((loss, pipe.gather(grads)), expected)
    close(pipe.apply(pipe.shard(params), own(world, batch))[0], expected[0])
    (loss, _), grads = fp.sequential(stages, params, batch, microbatches=3)
    close((loss, grads), expected)


@pytest.mark.parametrize(("name", "jit"), [("one_f_one_b", False), ("zb_h1", True)])
@pytest.mark.multiprocess
def test_a_sum_of_means_with_different_counts(name, jit):
    everywhere(sum_of_means, name, jit)


class Attach(torch.autograd.Function):
    """Adds the gradient of `extra` in the backward, as layers of experts do with their balancing loss."""

    @staticmethod
    def forward(ctx, h, extra):
        return h.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.new_ones(())


def attaching(w, _, batch):
    h = first(w, None, batch)
    return Attach.apply(h, h.square().sum())


def clipping(w, _, batch):
    h = first(w, None, batch)
    if h.requires_grad:
        h.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    return h


def squares(w, h, batch):
    return fp.Mean(((h @ w).square().sum(1) * batch["mask"]).sum(), batch["mask"].sum())


def nonlinear_backward(world, fn):
    params, batch = problem()
    pipe = fp.Pipeline([fp.Stage(fn, "a"), fp.Stage(squares, "b")], fp.schedules.zb_h1(2, 3), world)
    expected = plain(params, lambda p: torch.div(*squares(p["b"], fn(p["a"], None, batch), batch)))
    leaves = pipe.shard({name: leaf.requires_grad_() for name, leaf in problem()[0].items()})
    for count in (None, None, batch["mask"].sum()):
        loss, grads = pipe.value_and_grad(leaves, own(world, batch), count=count)
        close((loss, pipe.gather(grads)), expected)
    pipe.loss(leaves, own(world, batch)).backward()
    with pytest.raises(fp.Error, match="not linear in its cotangent"):
        (pipe.loss(leaves, own(world, batch)) / 2).backward()


@pytest.mark.parametrize("fn", [attaching, clipping])
@pytest.mark.multiprocess
def test_a_backward_that_is_not_linear(fn):
    everywhere(nonlinear_backward, fn)


def test_only_models_that_need_the_count_pay_for_it():
    def forwards(last, **options):
        calls = []
        stages = [fp.Stage(lambda *args: calls.append(0) or first(*args), "a"), fp.Stage(last, "b")]
        pipe = fp.Pipeline(stages, fp.schedules.zb_h1(2, 3), world)
        pipe.value_and_grad(*problem(), **options)
        calls.clear()
        pipe.value_and_grad(*problem(), **options)
        return len(calls)

    with fp.local(2) as world:
        assert (forwards(squares), forwards(three_terms), forwards(three_terms, count=[12, 6])) == (3, 6, 3)


MISTAKES = {
    r"`count` is \[5.0\], and the loss counted \[6.0\]": {"count": 5},
    "one number for each fp.Mean in the loss: 1, and not 2": {"count": [6, 6]},
    "`count` must be": {"count": "six"},
    "`loss_scale` must be a positive number": {"loss_scale": 0},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_bad_options_are_named(message):
    with fp.local(2) as world, pytest.raises(fp.Error, match=message):
        pipe = fp.Pipeline([fp.Stage(first, "a"), fp.Stage(squares, "b")], fp.schedules.zb_h1(2, 3), world)
        pipe.value_and_grad(*problem(), **MISTAKES[message])


def test_a_bare_tensor_cannot_join_a_loss():
    loss = fp.Mean(F.relu(torch.ones(())), 2)
    for add in (lambda: loss + torch.ones(()), lambda: torch.ones(()) + loss):
        with pytest.raises(fp.Error, match=r"wrap it in fp\.Mean or fp\.Sum"):
            add()


def test_a_loss_scale_saves_the_small_gradients_of_float16_leaves():
    stages = [fp.Stage(lambda w, _, x: fp.Mean((w * x).float().sum() * 2.0**-30, np.array(len(x))), "")]
    with fp.local(1) as world:
        pipe = fp.Pipeline(stages, fp.schedules.gpipe(1, 2), world)
        w, x = torch.ones(3, dtype=torch.float16, requires_grad=True), torch.ones(4, 3, dtype=torch.float16)
        assert pipe.value_and_grad(w, x, loss_scale=2**20)[1].tolist() == [2.0**-30] * 3
        (pipe.loss(w, x, loss_scale=2**20) * 2**20).backward()
    assert w.grad.tolist() == [2.0**-10] * 3
