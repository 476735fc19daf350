"""Replicas, sharded parameters and tensor parallelism equal autograd on the joined batch."""

import optree
import pytest
import torch
import torch.nn.functional as F
from hard_cases import CASES
from launch import job
from models import SCHEDULES, WIDTH, autograd, close, embed, head, model, randn, schedule, step, tokens
from test_semantics import microbatch_loop, with_batch_norm

import fpipe as fp
from fpipe.runtime.weights import Sharded

THREE = ["one_f_one_b", "zbv", "dualpipe_v"]


def own_batch(world, batches):
    """This replica's batch. In one process, the microbatches of all replicas follow each other."""
    if world.processes > 1:
        return batches[world.replica]
    return fp.Microbatches(part for batch in batches for part in batch.parts)


def uneven_batches(replicas):
    return [fp.Microbatches(tokens(1 + r + m % 2, 3 + r, seed=9 * r + m) for m in range(4)) for r in range(replicas)]


def joined(batches):
    return fp.Microbatches(part for batch in batches for part in batch.parts)


def check_equal_to_joined_batch(world, sharded, names):
    batches = uneven_batches(world.replicas)
    for name in names:
        stages, params = model(seed=world.process)  # the replicas' own initial values must not matter
        params["blocks"][2]["b"] = params["blocks"][2]["b"][0]  # a leaf with fewer elements than there are replicas
        stages[3] = fp.Stage(lambda p, h, b: F.linear(h, p["w"]).tanh() * p["gain"] + p["b"], "blocks.2")
        pipe = fp.Pipeline(stages, schedule(name, world.size, 4), world, sharded=sharded, frozen=["blocks.1.w"])
        own = pipe.shard(params)
        expected = autograd(
            stages, optree.tree_map(torch.Tensor.cpu, pipe.gather(own)), joined(batches), ["blocks.1.w"]
        )
        loss, grads = pipe.value_and_grad(own, own_batch(world, batches))
        close((loss, pipe.gather(grads)), expected)
        close(pipe.apply(own, own_batch(world, batches)), expected[0])
        close(pipe.global_norm(grads), torch.cat([g.flatten() for g in optree.tree_leaves(expected[1])]).norm())
    return sum(leaf.untyped_storage().nbytes() for leaf in optree.tree_leaves(own))


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(("ranks", "replicas"), [(1, 2), (2, 3), (4, 2)])
@pytest.mark.slow
def test_replicas_in_one_process(ranks, replicas, sharded):
    with fp.local(ranks, replicas=replicas) as world:
        check_equal_to_joined_batch(world, sharded, SCHEDULES)


@pytest.mark.parametrize("replicas", [2, 4])
@pytest.mark.multiprocess
def test_replicas_in_real_processes_and_shards_are_a_share(replicas):
    plain, sharded = (job(4).run(check_equal_to_joined_batch, flag, THREE, replicas=replicas) for flag in (False, True))
    assert sum(sharded) * replicas == sum(plain)


def check_hard_cases_sharded(world):
    for make in CASES.values():
        stages, params, batch, frozen, microbatches, tolerance = make()
        if isinstance(batch, fp.Microbatches) or microbatches == 1 or len(batch["tokens"]) < 8:
            continue
        pipe = fp.Pipeline(
            stages, fp.schedules.interleaved_zb(2, 2, stages_per_rank=4), world, frozen=frozen, sharded=True
        )
        loss, grads = pipe.value_and_grad(params, batch)
        close((loss, grads), autograd(stages, params, batch, frozen), tolerance)


def test_hard_cases_while_stages_are_freed_and_gathered_again(monkeypatch):
    whole, reshard = [], Sharded.reshard

    def counting(self, action):
        whole.append(sum(any(x.untyped_storage().nbytes() for x in slot.values()) for slot in self.leaves.values()))
        reshard(self, action)

    monkeypatch.setattr(Sharded, "reshard", counting)
    with fp.local(2, replicas=2) as world:
        check_hard_cases_sharded(world)
    assert max(whole) == 3


def check_state_and_metrics(world):
    stages, params, state = with_batch_norm()
    stages[-1] = fp.Stage(lambda t, h, b: (head(t, h, b), fp.Concat(b["tokens"][:, 0])), "wte")
    batches = uneven_batches(2)
    pipe = fp.Pipeline(stages, fp.schedules.zbv(2, 4), world, sharded=True)
    (_, firsts), _, new = pipe.value_and_grad(pipe.shard(params), own_batch(world, batches), state=state)
    assert torch.equal(firsts.cpu(), torch.cat([part["tokens"][:, 0] for part in joined(batches).parts]))
    each = [microbatch_loop(with_batch_norm()[0], params, state, batch.parts)[2] for batch in batches]
    close(pipe.gather(new), optree.tree_map(lambda a, b: (a + b) / 2 if a.is_floating_point() else a, *each))


@pytest.mark.multiprocess
def test_state_is_averaged_and_metrics_are_joined_in_replica_order():
    job(4).run(check_state_and_metrics, replicas=2)
    with fp.local(2, replicas=2) as world:
        check_state_and_metrics(world)


def train(world, sharded, folder, steps):
    """Go on from the checkpoint in `folder`, if there is one."""
    stages, params = model()
    pipe = fp.Pipeline(stages, fp.schedules.zbv(world.size, 2), world, sharded=sharded)
    optimizer = fp.optim.adamw(0.01, clip=0.5, norm=pipe.global_norm)
    params = pipe.shard(params)
    run = {"params": params, "opt": optimizer.init(params)}
    run = pipe.load(folder, run) if folder.exists() else run
    for number in range(run["opt"]["step"], steps):
        batch = {name: leaf.chunk(world.replicas)[world.replica] for name, leaf in tokens(8, seed=number).items()}
        grads = pipe.value_and_grad(run["params"], batch)[1]
        run["params"], run["opt"] = optimizer.update(grads, run["opt"], run["params"])
    pipe.save(folder, run)
    return pipe.gather(run["params"])


@pytest.mark.multiprocess
def test_a_run_moves_between_layouts_through_its_checkpoint(tmp_path):
    layouts = [(2, True), (4, True), (1, False), (2, False)]
    for steps, (replicas, sharded) in enumerate(layouts, 1):
        results = job(4).run(train, sharded, tmp_path / "run", steps, replicas=replicas)
    stages, params = model()
    leaves = optree.tree_leaves(params)
    optimizer = torch.optim.AdamW(leaves, 0.01)
    for number in range(len(layouts)):
        for leaf, grad in zip(
            leaves, optree.tree_leaves(autograd(stages, params, tokens(8, seed=number))[1]), strict=True
        ):
            leaf.grad = grad
        torch.nn.utils.clip_grad_norm_(leaves, 0.5)
        optimizer.step()
    close(results, [params] * 4)


def on_mesh(device, shape, names, check, *args):
    import torch.distributed as dist
    from torch.distributed.device_mesh import DeviceMesh

    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    try:
        mesh = DeviceMesh(device, torch.arange(4).view(shape), mesh_dim_names=names)
        with fp.connect(mesh=mesh, timeout=30) as world:
            result = check(world, mesh, *args)
        assert dist.is_initialized()
        return result
    finally:
        dist.destroy_process_group()


def check_tensor_parallel(world, mesh, folder):
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

    def mlp(p, h, batch):
        if batch.get("fail") and mesh.get_coordinate() == (0, 1):
            raise ValueError("one lane")
        if isinstance(p["up"], DTensor) and not isinstance(h, DTensor):
            h = DTensor.from_local(h, mesh["tp"], [Replicate()])
        h = h.redistribute(placements=[Replicate()]) if isinstance(h, DTensor) else h
        out = h + F.linear(F.linear(h, p["up"], p["bias"]).tanh(), p["down"])
        return out.redistribute(placements=[Shard(1)]) if isinstance(out, DTensor) else out  # by sequence, unevenly

    def last(table, h, batch):
        return head(table, h.full_tensor() if isinstance(h, DTensor) else h, batch)

    torch.manual_seed(0)
    layers = [{"up": randn(8, WIDTH), "bias": randn(8), "down": randn(WIDTH, 8) / 3} for _ in range(3)]
    params = {"wte": randn(11, WIDTH), "layers": layers}
    stages = [fp.Stage(embed, "wte"), *(fp.Stage(mlp, f"layers.{i}") for i in (0, 1, 2, 0)), fp.Stage(last, "wte")]
    placed = {"up": Shard(0), "bias": Shard(0), "down": Shard(1)}
    spread = [{k: distribute_tensor(v, mesh["tp"], [placed[k]]) for k, v in layer.items()} for layer in layers]
    batch = tokens(10, 5 if torch.__version__ >= "2.13" else 6)  # older ones mislay the strides of uneven shards
    expected = autograd(stages, params, batch)
    for name in THREE:
        pipe = fp.Pipeline(stages, schedule(name, 2, 4), world)
        own = pipe.shard(params | {"layers": spread})
        loss, grads = pipe.value_and_grad(own, batch)
        close((loss, pipe.gather(grads)), expected)
        close(pipe.global_norm(grads), torch.cat([g.flatten() for g in optree.tree_leaves(expected[1])]).norm())
    leaves = fp.tree.map(lambda leaf: leaf.detach().requires_grad_(), own)
    pipe(leaves, batch).backward()
    close(pipe.gather(fp.tree.map(lambda leaf: leaf.grad, leaves)), expected[1])
    optimizer = fp.optim.sgd(0.1)
    pipe.save(folder, optimizer.update(grads, optimizer.init(own), own)[0])
    close(pipe.gather(pipe.load(folder, own)), optree.tree_map(lambda p, g: p - 0.1 * g, params, expected[1]))
    with pytest.raises((fp.Error, ValueError), match="one lane"):
        pipe.value_and_grad(own, batch | {"fail": True})


@pytest.mark.multiprocess
def test_tensor_parallel_stages_and_a_failure_in_one_lane(tmp_path):
    job(4).run(on_mesh, "cpu", (2, 2), ("pp", "tp"), check_tensor_parallel, tmp_path / "run", connect=False)


def check_mesh_of_replicas(world, mesh):
    check_equal_to_joined_batch(world, True, ["zbv"])
    return world.replica, world.rank


@pytest.mark.multiprocess
def test_a_users_mesh_lays_out_ranks_and_replicas():
    results = job(4).run(on_mesh, "cpu", (2, 2), ("dp", "pp"), check_mesh_of_replicas, connect=False)
    assert results == [(0, 0), (0, 1), (1, 0), (1, 1)]


def step_on(world, ranks):
    step(world, model()[0], fp.schedules.gpipe(ranks, 2), model()[1], tokens())


@pytest.mark.multiprocess
def test_a_world_that_does_not_fit_is_an_error_on_every_rank():
    assert all("4 processes do not divide into 3 replicas" in r.text for r in job(4).attempt(step_on, 1, replicas=3))
    assert all(
        "is for 4 ranks, and a pipeline in this world has 2" in r.text for r in job(4).attempt(step_on, 4, replicas=2)
    )
