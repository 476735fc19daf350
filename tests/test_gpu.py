"""The local world on CUDA, and real NCCL. With one GPU, each process poses as another host so that NCCL accepts it."""

import optree
import pytest
import torch
from launch import Job
from models import SCHEDULES, autograd, close, model, schedule, step, tokens
from test_failures import boom, fail_a_step, troubled
from test_semantics import with_dropout

import fpipe as fp

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_host(tree):
    return optree.tree_map(torch.Tensor.cpu, tree)


def check_every_schedule(world, sharded=False):
    stages, params = model()
    for name in SCHEDULES:
        for length in (5, 50_000):  # small sends can slip into a buffer, which would hide a deadlock
            batch = tokens(8, length)
            own = (
                batch if world.processes == 1 else {k: v.chunk(world.replicas)[world.replica] for k, v in batch.items()}
            )
            value, grads = step(world, stages, schedule(name, world.size, 4), params, own, sharded=sharded)
            assert value.is_cuda and grads["wte"].is_cuda
            close(on_host((value, grads)), autograd(stages, params, batch))


def test_the_local_world():
    with fp.local(2, replicas=2, device="cuda") as world:
        check_every_schedule(world, sharded=True)


def test_dropout_depends_on_the_key_alone_and_leaves_the_generator():
    results = []
    for ranks, name, remat in ((1, "gpipe", False), (4, "zbv", True)):
        stages, params = with_dropout(remat=remat)
        before = torch.cuda.get_rng_state()
        with fp.local(ranks, device="cuda") as world:
            results.append(step(world, stages, schedule(name, ranks, 4), params, tokens(), key=3))
        assert torch.equal(torch.cuda.get_rng_state(), before)
    close(*results)


def environment(rank):
    if torch.cuda.device_count() >= 2:
        return {}
    return {"NCCL_HOSTID": f"host{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket"}


@pytest.fixture(scope="module")
def nccl():
    job = Job(2, environment)
    yield lambda *args, **options: job.run(*args, device="cuda" if not environment(0) else "cuda:0", **options)
    job.stop()


def test_nccl_transfers(nccl):
    nccl(check_every_schedule)


@pytest.mark.parametrize("sharded", [False, True])
def test_nccl_collectives(nccl, sharded):
    nccl(check_every_schedule, sharded, replicas=2)


def fail_and_go_on(world):
    pipe, params, own = troubled(world, "zbv", boom)
    text = fail_a_step(pipe, own)[1]
    close(pipe.value_and_grad(own, tokens())[0].cpu(), autograd(pipe.stages, params, tokens())[0])
    return text


def test_nccl_recovers_from_an_exception(nccl):
    assert all("boom" in text for text in nccl(fail_and_go_on))
