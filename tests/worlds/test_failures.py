"""An exception, a death or a stall on one rank ends the call on all."""

import os
import signal
import time

import optree
import pytest
import torch
from launch import Job, job
from models import SCHEDULES, autograd, block, close, model, schedule, tokens

import fpipe as fp


class InBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, trouble):
        ctx.trouble = trouble
        return h.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.trouble()
        return grad, None


def troubled(world, name, trouble, number=3, backward=False):
    """A pipeline whose stage `number` calls `trouble` on a microbatch of one row, in the first replica."""

    def fn(p, h, batch):
        if len(h) == 1 and world.replica == 0:
            h = InBackward.apply(h, trouble) if backward else trouble() or h
        return block(p, h, batch)

    stages, params = model()
    stages[number] = fp.Stage(fn, stages[number].params)
    pipe = fp.Pipeline(stages, schedule(name, world.size, 4), world)
    return pipe, params, pipe.shard(params)


def fail_a_step(pipe, own):
    batch = fp.Microbatches(tokens(rows) for rows in (2, 2, 1, 2))
    with pytest.raises(BaseException) as caught:
        pipe.value_and_grad(own, batch)
    text = "\n".join([str(caught.value), *getattr(caught.value, "__notes__", ())])
    return caught.type, text


def boom():
    raise ValueError("boom")


def raise_and_go_on(world, name, backward):
    pipe, params, own = troubled(world, name, boom, backward=backward)
    before = optree.tree_map(torch.clone, own)
    failure = fail_a_step(pipe, own)
    close(own, before, 0)
    loss, grads = pipe.value_and_grad(own, tokens())
    close((loss, pipe.gather(grads)), autograd(pipe.stages, params, tokens()))
    return failure


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.multiprocess
def test_an_exception_keeps_its_type_the_others_name_its_rank_and_training_can_go_on(name, backward):
    results = job(4).run(raise_and_go_on, name, backward)
    program = schedule(name, 4, 4)
    slot = 3 * program.stages // 8
    culprit = program.placement[slot]
    with fp.local(4) as world:
        alone = raise_and_go_on(world, name, backward)
    for rank, (kind, text) in [*enumerate(results), (culprit, alone)]:
        assert kind is ValueError if rank == culprit else issubclass(kind, fp.Error)
        assert f"rank {culprit}" in text and "boom" in text and "microbatch 2" in text and "3 (fn)" in text
        assert any(f"action {slot}{letter}2" in text for letter in ("BI" if backward else "F"))
        assert "timeout" not in text


@pytest.mark.multiprocess
def test_an_exception_reaches_the_other_replicas():
    results = job(4).run(raise_and_go_on, "zbv", False, replicas=2)
    assert sum(kind is ValueError for kind, _ in results) == 1
    assert all("rank 1 of replica 0" in text for _, text in results)


def signalled(world, number):
    pipe, _, own = troubled(world, "one_f_one_b", lambda: os.kill(os.getpid(), number))
    return fail_a_step(pipe, own), number == signal.SIGKILL and fail_a_step(pipe, own)


@pytest.mark.multiprocess
def test_a_killed_rank_is_named_at_once_and_stays_gone():
    results = Job(4).attempt(signalled, signal.SIGKILL)
    assert results.pop(1) is None
    for (kind, text), again in results:
        assert issubclass(kind, fp.Error) and "rank 1 ended or was killed" in text and "(this one) was" in text
        assert issubclass(again[0], fp.Error) and "rank 1 ended or was killed" in again[1]


@pytest.mark.multiprocess
def test_a_frozen_process_ends_the_call_at_the_timeout():
    frozen = Job(3)
    results = frozen.attempt(signalled, signal.SIGSTOP, timeout=2, skip=[1])
    frozen.stop()
    for (kind, text), _ in (results[0], results[2]):
        assert (
            issubclass(kind, fp.Error) and "timeout of 2 s" in text and "(this one) was waiting for rank 1 in" in text
        )


@pytest.mark.multiprocess
def test_an_interrupt_ends_the_call_on_all():
    results = [failure for failure, _ in job(4).run(signalled, signal.SIGINT)]
    assert results.pop(1)[0] is KeyboardInterrupt
    assert all("rank 1: KeyboardInterrupt" in text for _, text in results)


def stall(world):
    pipe, _, own = troubled(world, "one_f_one_b", lambda: time.sleep(4))
    return fail_a_step(pipe, own)


@pytest.mark.multiprocess
def test_a_stalled_rank_is_named_with_its_action():
    results = job(4).run(stall, timeout=2)
    assert all(issubclass(kind, fp.Error) and "timeout of 2 s" in text for kind, text in results)
    assert all("rank 1 was in 1F2" in text and "(this one) was waiting" in text for _, text in results[::3])


def raise_between_steps(world):
    pipe, _, own = troubled(world, "zbv", boom)
    if world.rank == 1:
        raise OSError("no such data")
    pipe.value_and_grad(own, tokens())


@pytest.mark.multiprocess
def test_an_exception_between_steps_reaches_the_others():
    results = job(2).attempt(raise_between_steps)
    assert results[1].kind is OSError and "rank 1: OSError: no such data" in results[0].text


def fail_during_large_transfers(world):
    def last(w, h, batch):
        return boom() if batch[0] == 3 and not world.replica else fp.Sum((h * w).sum())

    stages = [fp.Stage(lambda w, _, batch: w * batch, "large"), fp.Stage(last, "small")]
    pipe = fp.Pipeline(stages, fp.schedules.zb_h1(world.size, 4), world)
    own = pipe.shard({"large": torch.ones(1 << 22), "small": torch.ones(())})
    for _ in range(5):
        with pytest.raises((ValueError, fp.Error), match="boom"):
            pipe.value_and_grad(own, torch.arange(4.0))


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.multiprocess
def test_a_transfer_that_is_cut_off_half_way_does_not_wait_for_the_timeout(replicas):
    job(2 * replicas).run(fail_during_large_transfers, replicas=replicas, timeout=3600)  # the job reports a hang


def skip_bad_batches(world):
    pipe, _, own = troubled(world, "zbv", boom)
    if world.rank == 1:  # it is still in the last exchange of a step when the others begin the next
        wait = world._links._waiter.wait
        world._links._waiter.wait = lambda *args: time.sleep(0.01) or wait(*args)
    log = ""
    for rows in (8, 0, 8, 0 if world.rank == 2 else 8, 8):
        try:
            pipe.value_and_grad(own, tokens(rows))
            log += "."
        except fp.Error:
            log += "x"
    return log


@pytest.mark.multiprocess
def test_ranks_that_skip_a_bad_batch_stay_in_step():
    assert job(4).run(skip_bad_batches) == [".x.x."] * 4


def fail_beside_a_collective(world, first_step):
    def centred(w, _, x):
        if x.isnan().any():
            boom()
        torch.distributed.all_reduce(mean := x.mean())
        return fp.Sum((w * (x - mean)).sum())

    pipe = fp.Pipeline([fp.Stage(centred, "")], fp.schedules.gpipe(1, 2), world)
    own = pipe.shard(torch.ones(()))
    if not first_step:
        pipe.value_and_grad(own, torch.ones(2))
    pipe.value_and_grad(own, torch.full((2,), torch.nan if world.replica else 1.0))


@pytest.mark.multiprocess
def test_a_replica_that_fails_does_not_leave_its_partner_in_a_stages_collective():
    waiting, culprit = job(2).attempt(fail_beside_a_collective, False, replicas=2, timeout=3600)
    assert culprit.kind is ValueError and issubclass(waiting.kind, fp.Error) and "ValueError: boom" in waiting.text


@pytest.mark.multiprocess
def test_an_exception_is_not_lost_if_its_rank_cannot_finish_the_step():
    waiting, culprit = job(2).attempt(fail_beside_a_collective, True, replicas=2, timeout=1.5)
    assert culprit.kind is ValueError and "after it raised ValueError: boom" in waiting.text


def raise_beside_the_users_collective(world):
    if world.rank:
        boom()
    torch.distributed.barrier()


@pytest.mark.multiprocess
def test_an_exception_ends_the_others_wait_in_the_default_group():
    assert "boom" in job(2).attempt(raise_beside_the_users_collective)[1].text
