"""Calls that cannot run are refused at once, and every wait ends."""

import gc
import os
import signal
import time

import optree
import pytest
import torch
from launch import Job, job
from models import autograd, block, close, model, tokens

import fpipe as fp


def locally_and_in_processes(check, *args):
    with fp.local(2) as world:
        check(world, *args)
    job(2).run(check, *args)


def pipeline(world, during_a_step=lambda: None):
    stages, params = model()
    for number in (1, 6):
        stages[number] = fp.Stage(lambda *args: during_a_step() or block(*args), stages[number].params)
    pipe = fp.Pipeline(stages, fp.schedules.zb_h1(world.size, 2), world)
    return pipe, pipe.shard(params)


def check_a_step(pipe, own):
    loss, grads = pipe.value_and_grad(own, tokens())
    close((loss, pipe.gather(grads)), autograd(*model(), tokens()))


def call_from_a_signal_handler(world, folder):
    signals = [signal.SIGUSR1]
    pipe, own = pipeline(world, lambda: signal.raise_signal(signals.pop()) if signals else None)
    before = signal.signal(signal.SIGUSR1, lambda *_: pipe.save(folder, own))
    with pytest.raises(fp.Error, match=r"A call is under way.*set a flag"):
        pipe.value_and_grad(own, tokens())
    signal.signal(signal.SIGUSR1, before)
    signals.clear()
    check_a_step(pipe, own)


@pytest.mark.multiprocess
def test_a_call_inside_another_is_refused(tmp_path):
    locally_and_in_processes(call_from_a_signal_handler, tmp_path / "never")
    assert not (tmp_path / "never").exists()


def under_transforms(world):
    pipe, own = pipeline(world)

    def norm(params):
        return sum(leaf.square().sum() for leaf in optree.tree_leaves(pipe.value_and_grad(params, tokens())[1]))

    batches = optree.tree_map(lambda leaf: leaf.view(2, 5, -1), tokens())
    for call in (
        lambda: torch.func.grad(norm)(own),
        lambda: torch.func.jvp(norm, (own,), (own,)),
        lambda: torch.func.vmap(pipe.apply, (None, 0))(own, batches),
    ):
        with pytest.raises(fp.Error, match=r"cannot run under a torch\.func transform"):
            call()
    check_a_step(pipe, own)


@pytest.mark.multiprocess
def test_a_call_under_a_transform_is_refused():
    locally_and_in_processes(under_transforms)


def exchange_alone(world):
    pipe, own = pipeline(world)
    return world.exchange(1.5) if world.rank else pipe.gather(own)


@pytest.mark.multiprocess
def test_an_exchange_is_a_call_like_any_other():
    for result in job(2).attempt(exchange_alone):
        assert "disagree on the call: rank 0 has gather, and rank 1 has world.exchange" in result.text


def connect_without(absent):
    torch.distributed.init_process_group("gloo")
    try:
        if torch.distributed.get_rank() != absent:
            with pytest.raises(fp.Error) as caught, fp.connect(timeout=0.5):
                pass
        torch.distributed.barrier()
        return None if torch.distributed.get_rank() == absent else str(caught.value)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("absent", [0, 2])
@pytest.mark.multiprocess
def test_connect_ends_at_the_timeout_and_names_who_is_missing(absent):
    messages = job(4).run(connect_without, absent, connect=False)
    assert messages.pop(absent) is None
    assert all(f"rank {absent} did not come to fp.connect() within the timeout of 0.5 s" in text for text in messages)


def connect_alone():
    if os.environ["RANK"] == "0":
        with fp.connect(timeout=1):
            pass


@pytest.mark.multiprocess
def test_connect_ends_at_the_timeout_without_a_launchers_store():
    assert "fp.connect() within the timeout of 1 s" in job(2).attempt(connect_alone, connect=False)[0].text


def die_with_a_child(world):
    pipe, own = pipeline(world)
    if world.rank:
        if not os.fork():
            time.sleep(20)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    pipe.value_and_grad(own, tokens())


@pytest.mark.multiprocess
def test_a_forked_child_does_not_hide_its_parents_death():
    pair = Job(2)
    assert "rank 1 ended or was killed" in pair.attempt(die_with_a_child, timeout=10, skip=[1])[0].text
    pair.stop()


def slow_in_turn(world):
    """As when each rank compiles its stage. The last rank waits for longer than the timeout."""

    def slow(w, h, x):
        if delays:
            time.sleep(delays.pop())
        return w * (x if h is None else h)

    delays = [1.0]
    stages = [*(fp.Stage(slow, str(n)) for n in range(3)), fp.Stage(lambda _, h, x: fp.Sum(h.sum()))]
    pipe = fp.Pipeline(stages, fp.schedules.gpipe(4, 1), world)
    return float(pipe.apply(pipe.shard([torch.tensor(2.0 + n) for n in range(3)]), torch.ones(1)))


@pytest.mark.multiprocess
def test_the_timeout_counts_only_time_without_progress():
    assert job(4).run(slow_in_turn, timeout=2.5) == [24] * 4


def shard_twice(world, sharded):
    stages, whole = model()
    pipe = fp.Pipeline(stages, fp.schedules.zbv(world.size, 2), world, sharded=sharded)
    params, reference = pipe.shard(whole), pipe.shard(whole)
    optimizer = fp.optim.sgd(0.1, donate=True)
    optimizer.update(pipe.value_and_grad(params, tokens())[1], optimizer.init(params), params)
    close((whole, pipe.gather(reference)), (model()[1], model()[1]), 0)

    whole = optree.tree_map(torch.Tensor.requires_grad_, whole)
    params = pipe.shard(whole)
    pipe.loss(params, tokens()).backward()
    torch.optim.SGD(optree.tree_leaves(params), 0.1).step()
    with pytest.raises(fp.Error, match=r"as it was given to pipe\.shard"):
        torch.optim.SGD(optree.tree_leaves(whole), 0.1).step()


@pytest.mark.multiprocess
def test_shard_returns_memory_of_its_own_and_an_optimizer_on_the_originals_is_stopped():
    locally_and_in_processes(shard_twice, False)
    job(2).run(shard_twice, True, replicas=2)


def clip_by_the_ranks_own_norm(world):
    stages, params = model()
    pipe = fp.Pipeline(stages, fp.schedules.gpipe(2, 2), world)
    params = pipe.shard(optree.tree_map(lambda leaf: leaf.float().requires_grad_(), params))
    optimizer = torch.optim.AdamW(optree.tree_leaves(params), 3e-4)
    for seed in range(10):
        optimizer.zero_grad()
        pipe.loss(params, tokens(seed=seed)).backward()
        torch.nn.utils.clip_grad_norm_(optree.tree_leaves(params), 1.0)
        optimizer.step()


@pytest.mark.multiprocess
def test_copies_that_drift_are_noticed_within_a_few_steps():
    assert all("copies of the parameter 'wte' differ" in r.text for r in job(2).attempt(clip_by_the_ranks_own_norm))


def gather_to_one(world, to):
    stages, params = model()
    pipe = fp.Pipeline(stages, fp.schedules.zbv(world.size, 2), world, sharded=True)
    whole = pipe.gather({"params": pipe.shard(params), "step": 3, "none": None}, to=to)
    if whole is not None:
        close(whole, {"params": params, "step": 3, "none": None}, 0)
        assert all(leaf.is_cpu for leaf in optree.tree_leaves(whole["params"]))
    with pytest.raises(fp.Error, match="`to` must be a process"):
        pipe.gather(params, to=9)
    return whole is not None


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.multiprocess
def test_gather_to_one_process(replicas):
    assert job(4).run(gather_to_one, 2, replicas=replicas) == [False, False, True, False]
    with fp.local(2, replicas=replicas) as world:
        assert gather_to_one(world, 0)


def connect_again_and_again():
    for _ in range(3):
        with fp.connect(device="cpu", timeout=10) as world:
            check_a_step(*pipeline(world))
        del world
        if os.environ["RANK"] == "0":  # the store's host
            time.sleep(0.1)
            gc.collect()


@pytest.mark.multiprocess
def test_a_process_can_connect_several_times():
    job(2).run(connect_again_and_again, connect=False)


def exchange_within_init(world):
    pipe, _ = pipeline(world)
    with pytest.raises(fp.Error, match="A call is under way"):
        pipe.init(model()[1], lambda path, tensor: world.exchange(path))
    with torch.inference_mode():
        own = pipe.shard(model()[1])
    check_a_step(pipe, own)


@pytest.mark.multiprocess
def test_an_exchange_within_a_call_is_refused_and_shard_ignores_inference_mode():
    locally_and_in_processes(exchange_within_init)
