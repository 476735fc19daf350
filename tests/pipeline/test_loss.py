"""`pipe.loss` composes with `torch.func` and with `backward`."""

import dataclasses
import functools

import optree
import pytest
import torch
from launch import job
from models import autograd, close, model, tokens
from test_semantics import microbatch_loop, with_batch_norm
from torch.utils.checkpoint import checkpoint

import fpipe as fp


def check_composition(world):
    stages, params = model()
    pipe = fp.Pipeline(stages, fp.schedules.zbv(world.size, 2), world, sharded=True)
    own, batch = pipe.shard(params), tokens()
    loss, expected = autograd(stages, params, batch)
    close(pipe.gather(torch.func.grad(pipe.loss)(own, batch)), expected)
    grads, value = torch.func.grad_and_value(lambda p: pipe.loss(optree.tree_map(lambda x: 2 * x, p), batch).exp())(
        optree.tree_map(lambda x: x / 2, own)
    )
    close((value, pipe.gather(grads)), (loss.exp(), optree.tree_map(lambda g: 2 * loss.exp() * g, expected)), 1e-7)
    value, vjp = torch.func.vjp(lambda p: pipe.loss(p, batch), own)
    close(pipe.gather(vjp(-torch.ones_like(value))[0]), optree.tree_map(torch.neg, expected))

    own = optree.tree_map(lambda x: x.clone().requires_grad_(), own)
    optimizer = torch.optim.SGD(optree.tree_leaves(own), 0.5)
    pipe.loss(own, batch).backward()
    optimizer.step()
    close(pipe.gather(own), optree.tree_map(lambda p, g: p - g / 2, params, expected))


@pytest.mark.multiprocess
def test_grad_vjp_and_backward():
    with fp.local(2) as world:
        check_composition(world)
    job(2).run(check_composition)
    job(4).run(check_composition, replicas=2)


def train_the_last_rank_only(world):
    stages, params = model()
    frozen = ["wte", "blocks.0", "blocks.1", "blocks.2"]
    pipe = fp.Pipeline(stages, fp.schedules.gpipe(2, 2), world, frozen=frozen)
    own = optree.tree_map(lambda x: x.requires_grad_(world.rank == 1), pipe.shard(params))
    pipe.loss(own, tokens()).backward()
    close(pipe.gather(optree.tree_map(lambda x: x.grad, own)), autograd(stages, params, tokens(), frozen)[1])


@pytest.mark.multiprocess
def test_a_rank_with_nothing_to_train_keeps_step():
    job(2).run(train_the_last_rank_only)


def test_no_grad_runs_forward_only_and_state_comes_back():
    stages, params, state = with_batch_norm()
    batch, seen = fp.Microbatches([tokens(3), tokens(4)]), []
    watching = fp.Stage(lambda _, h, batch: seen.append(h.requires_grad) or h)
    loss, expected, new = microbatch_loop(stages, params, state, batch.parts)
    with fp.local(2) as world:
        pipe = fp.Pipeline([stages[0], watching, *stages[1:]], fp.schedules.zbv(2, 2), world)
        with torch.no_grad():
            close(pipe.loss(params, batch, state=state), (loss, new))
        assert seen == [False] * 2
        close(torch.func.grad(pipe.loss, has_aux=True)(params, batch, state=state), (expected, new))


def check_checkpointed_stages(world):
    def checkpointed(stage):
        return dataclasses.replace(stage, fn=functools.partial(checkpoint, stage.fn, use_reentrant=False))

    def loss_then_hooks(params):
        loss = pipe.loss(params, batch)
        with pytest.raises(RuntimeError, match="saved tensor hooks"), torch.autograd.graph.save_on_cpu():
            pass  # the transform's own graph still cannot have them
        return loss

    (stages, params), batch = model(), tokens()
    pipe = fp.Pipeline(list(map(checkpointed, stages)), fp.schedules.zbv(world.size, 2), world)
    close(pipe.gather(torch.func.grad(loss_then_hooks)(pipe.shard(params))), autograd(stages, params, batch)[1])


@pytest.mark.multiprocess
def test_stages_may_use_checkpoints_under_torch_func():
    with fp.local(2) as world:
        check_checkpointed_stages(world)
    job(2).run(check_checkpointed_stages)


def test_what_cannot_work_is_an_error_and_never_zeros():
    stages, params = model()
    with fp.local(2) as world:
        pipe, batch = fp.Pipeline(stages, fp.schedules.zbv(2, 2), world), tokens()

        def loss(table):
            return pipe.loss(params | {"wte": table}, batch)

        table = params["wte"]
        with pytest.raises(fp.Error, match="nothing would be trained"):
            loss(table).backward()
        with pytest.raises(fp.Error, match="no second derivative"):
            torch.func.grad(lambda t: torch.func.grad(loss)(t).square().sum())(table)
        with pytest.raises(fp.Error, match="no second derivative"):
            leaf = table.clone().requires_grad_()
            torch.autograd.grad(loss(leaf), leaf, create_graph=True)[0].sum().backward()
        with pytest.raises(fp.Error, match="forward-mode"):
            torch.func.jvp(loss, (table,), (table,))
