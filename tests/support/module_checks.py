"""Oracles for from_module: plain autograd on the user's own module."""

import copy

import torch

import fpipe as fp

SCHEDULES = {"1f1b": fp.schedules.one_f_one_b, "zbv": fp.schedules.zbv}


def plain(module, loss_fn, batches):
    """The loss, the gradients and the module after a loop over the microbatches."""
    module = copy.deepcopy(module)
    losses = [loss_fn(module, copy.copy(batch)) for batch in batches]
    count = sum(loss.count for loss in losses) if isinstance(losses[0], fp.Mean) else 1
    value = sum(loss.total for loss in losses) / count
    value.backward()
    return value.detach(), {name: param.grad for name, param in module.named_parameters()}, module


def assert_same_grads(found, expected):
    assert found.keys() >= expected.keys()
    assert all(found[buffer] is None for buffer in found.keys() - expected.keys())
    assert any(grad is not None and grad.any() for grad in expected.values())
    for name, grad in expected.items():
        if grad is None:
            assert found[name] is None or not found[name].any(), name
        else:
            scale = 1e-5 * max(1, float(grad.abs().max()))
            torch.testing.assert_close(found[name], grad, atol=scale, rtol=1e-4, msg=lambda e, n=name: f"{n}: {e}")


def piped(split, batches, schedule="1f1b", ranks=None, **options):
    """`value_and_grad` on a local world: by default, as many ranks as the stages can fill."""
    ranks = ranks or len(split.stages) // (2 if schedule == "zbv" else 1)
    with fp.local(ranks) as world:
        pipe = fp.Pipeline(split.stages, SCHEDULES[schedule](ranks, len(batches)), world, **options)
        state = {"state": split.state} if split.state else {}
        return pipe.value_and_grad(split.params, fp.Microbatches(batches), key=0, **state)


def check(module, loss_fn, batches, cuts, schedules=("1f1b", "zbv"), **options):
    """Cut on the first batch, run on all, and compare the loss, the gradients and the state."""
    split = fp.from_module(module, loss_fn, batches[0], cuts=cuts)
    value, grads, after = plain(module, loss_fn, batches)
    for schedule in schedules:
        found = piped(split, batches, schedule, **options)
        torch.testing.assert_close(found[0], value)
        assert_same_grads(found[1], grads)
        for name, buffer in after.named_buffers():
            torch.testing.assert_close(found[2][name] if name in split.state else module.get_buffer(name), buffer)
    return split


def check_random(module, loss_fn, batches, cuts):
    """As `check`, for code that draws random numbers: the stages run in turn on the plain run's random stream."""
    split = fp.from_module(module, loss_fn, batches[0], cuts=cuts)
    for seed, batch in enumerate(batches):
        trained = dict(module.named_parameters())
        params = {name: leaf.detach().requires_grad_(name in trained) for name, leaf in split.params.items()}
        torch.manual_seed(seed)
        x, links = None, []
        for stage in split.stages:
            if x:
                got = {n: value.detach().requires_grad_(value.requires_grad) for n, value in x["values"].items()}
                links.append((x["values"], got))
                x = x | {"values": {n: value.clone() for n, value in got.items()}}
            x = stage.fn({name: params[name] for name in stage.params}, x, batch)
        loss = x.total / (x.count if isinstance(x, fp.Mean) else 1)
        loss.backward()
        for sent, got in reversed(links):
            used = [n for n in got if got[n].grad is not None]
            torch.autograd.backward([sent[n] for n in used], [got[n].grad for n in used])
        torch.manual_seed(seed)
        value, grads, _ = plain(module, loss_fn, [batch])
        torch.testing.assert_close(loss, value)
        assert_same_grads({name: param.grad for name, param in params.items()}, grads)
