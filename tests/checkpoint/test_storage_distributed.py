"""Initialisation, the optimizer and checkpoints together, on real processes."""

import resource
import threading
from pathlib import Path

import launch
import models
import optree
import pytest
import torch
from safetensors.torch import save_file

import fpipe as fp
from fpipe.checkpoint import initialise

STAGES, WHOLE = models.model()
SHAPES = optree.tree_map(lambda leaf: leaf.to("meta"), WHOLE)
OPTIONS = {"weight_decay": 0.3, "eps": 1e-3}


def normal(path, tensor):
    tensor.normal_(0, 0.5)


def batch(step, replica=0, replicas=1):
    return {name: x.chunk(replicas)[replica] for name, x in models.tokens(rows=16, seed=step).items()}


def train(world, schedule, sharded, steps, resume=None, save=None):
    pipe = fp.Pipeline(STAGES, models.schedule(schedule, world.size, 4), world, sharded=sharded, frozen=["blocks.1"])
    opt = fp.optim.adamw(0.05, **OPTIONS, clip=0.5, norm=pipe.global_norm, donate=True)
    if resume:
        like = pipe.shard(SHAPES)
        params, state = pipe.load(resume, (like, opt.init(like)))
    else:
        params = pipe.init(SHAPES, normal, key=7)
        state = opt.init(params)
    for step in range(state["step"], steps):
        _, grads = pipe.value_and_grad(params, batch(step, world.replica, world.replicas))
        params, state = opt.update(grads, state, params)
    if save:
        pipe.save(save, (params, state))
    return pipe.gather(pipe.shard(pipe.gather((params, state))))


def plain_loop(steps):
    params = initialise(SHAPES, normal, 7)
    leaves = optree.tree_leaves(params)
    optimizer = torch.optim.AdamW(leaves, 0.05, **OPTIONS)
    for step in range(steps):
        grads = models.autograd(STAGES, params, batch(step), frozen=["blocks.1"])[1]
        for leaf, grad in zip(leaves, optree.tree_leaves(grads, none_is_leaf=True), strict=True):
            leaf.grad = grad
        torch.nn.utils.clip_grad_norm_(leaves, 0.5)
        optimizer.step()
    return params


@pytest.mark.multiprocess
def test_a_run_moves_through_every_layout_and_follows_a_plain_loop(tmp_path):
    layouts = [(2, "zbv", True), (1, "one_f_one_b", False), (4, "gpipe", True), (2, "dualpipe_v", False)]
    for at, (replicas, schedule, sharded) in enumerate(layouts):
        arguments = schedule, sharded, 2 * at + 2, tmp_path if at else None, tmp_path
        results = launch.job(4).run(train, *arguments, replicas=replicas)
        torch.testing.assert_close(fp.load(tmp_path), results[-1], rtol=0, atol=0)
    with fp.local(3) as world:
        params, _ = train(world, "zb_h1", False, 10, tmp_path)
    models.close(params, plain_loop(10))


@pytest.mark.multiprocess
def test_a_resumed_run_continues_bit_for_bit(tmp_path):
    straight = launch.job(4).run(train, "zbv", True, 4, replicas=2)
    launch.job(4).run(train, "zbv", True, 2, None, tmp_path, replicas=2)
    torch.testing.assert_close(launch.job(4).run(train, "zbv", True, 4, tmp_path, replicas=2), straight, rtol=0, atol=0)


def update_in_bfloat16(world, sharded, steps, folder, resume):
    pipe = fp.Pipeline(STAGES, models.schedule("gpipe", world.size, 4), world, sharded=sharded)
    opt, params = fp.optim.adamw(1e-3, donate=True), pipe.shard(mixed_precision())
    state = opt.init(params)
    if resume:
        params, state = pipe.shard(pipe.gather(pipe.load(folder, (params, state))))
    for _ in range(steps):
        params, state = opt.update(pipe.shard(optree.tree_map(torch.cos, mixed_precision())), state, params)
    pipe.save(folder, (params, state))


def mixed_precision():
    """The blocks are float32, so some ranks have no leaf with a master."""
    return optree.tree_map(lambda x: x.float(), WHOLE) | {"wte": WHOLE["wte"].bfloat16()}


@pytest.mark.multiprocess
def test_master_weights_move_through_every_layout(tmp_path):
    launch.job(4).run(update_in_bfloat16, True, 2, tmp_path, False, replicas=2)
    launch.job(4).run(update_in_bfloat16, False, 2, tmp_path, True)
    launch.job(4).run(update_in_bfloat16, True, 2, tmp_path, True, replicas=2)
    start = mixed_precision()["wte"]
    optimizer = torch.optim.AdamW([expected := start.float()], 1e-3)
    for _ in range(6):
        expected.grad = start.cos().float()
        optimizer.step()
    params, state = fp.load(tmp_path)
    torch.testing.assert_close(state["masters"]["wte"], expected)
    assert torch.equal(params["wte"], state["masters"]["wte"].bfloat16())


def resume_without_masters(world):
    stages = [fp.Stage(print, ["w", "gain"]), fp.Stage(print, ["wide", "frozen"])]
    pipe, opt = fp.Pipeline(stages, fp.schedules.gpipe(2, 1), world, sharded=True), fp.optim.sgd(1.0, momentum=0.5)
    folder = Path(__file__).parents[1] / "fixtures" / "checkpoint-v1-bfloat16"
    like = pipe.shard(whole := fp.load(folder)["params"])
    run = pipe.load(folder, {"params": like, "opt": opt.init(like)})
    return pipe.gather(opt.update(pipe.shard(optree.tree_map(torch.ones_like, whole)), run["opt"], run["params"]))


@pytest.mark.multiprocess
def test_a_state_without_master_weights_resumes_on_shards():
    for params, state in launch.job(4).run(resume_without_masters, replicas=2):
        assert torch.equal(state["masters"]["w"], torch.arange(15.0).view(3, 5) - 3)
        assert (params["gain"], params["wide"].tolist()) == (-3, [-3, -2])


def at_step(step):
    return optree.tree_map(lambda leaf: torch.full_like(leaf, step), WHOLE)


def load_often(world, folder):
    pipe = fp.Pipeline(STAGES, models.schedule("gpipe", world.size, 4), world)
    like = pipe.shard(SHAPES)
    with pytest.raises(fp.Error, match="different checkpoints"):
        pipe.load(folder / f"host {world.process}", like)
    loaded = [optree.tree_leaves(pipe.load(folder / "live", like)) for _ in range(25)]
    return [{leaf.max().item() for leaf in leaves} for leaves in loaded]


@pytest.mark.multiprocess
def test_ranks_load_one_whole_checkpoint_while_another_job_saves(tmp_path):
    def save_until_done():
        step = 0
        while not done.is_set():
            fp.save(tmp_path / "live", at_step(step := step + 1))

    for step, name in enumerate(["live", "host 0", "host 1"]):
        fp.save(tmp_path / name, at_step(-step))
    done, job = threading.Event(), launch.job(2)
    (writer := threading.Thread(target=save_until_done)).start()
    try:
        first, second = job.run(load_often, tmp_path)
    finally:
        done.set()
        writer.join()
    assert first == second and all(len(steps) == 1 for steps in first)


def fill_one_disk(world, folder):
    pipe = fp.Pipeline(STAGES, models.schedule("gpipe", world.size, 4), world)
    params, limits = pipe.shard(WHOLE), resource.getrlimit(resource.RLIMIT_FSIZE)
    pipe.save(folder, (params, "old"))
    resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]) if world.process == 2 else limits)
    try:
        with pytest.raises(fp.Error, match=r"process 2.*too large"):
            pipe.save(folder, (params, "new"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    found = pipe.load(folder, (params, ""))[1]
    pipe.save(folder, (params, "new"))
    return found


@pytest.mark.multiprocess
def test_one_full_disk_fails_the_save_on_all_and_the_job_can_go_on(tmp_path):
    assert launch.job(4).run(fill_one_disk, tmp_path) == ["old"] * 4
    assert fp.load(tmp_path)[1] == "new"
    assert len(list(tmp_path.iterdir())) == 2


def tensor_parallel(world, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (2, 2))
    torch.manual_seed(0)
    whole = {"a": torch.randn(5, 7), "b": torch.randn(3, 2, 3), "c": torch.randn(1, 4), "d": torch.randn(7)}
    save_file(whole, file := folder / f"{world.process}.safetensors")
    choices = [(Shard(0), Shard(1)), (Replicate(), Shard(-1)), (Shard(0), Shard(0)), (Replicate(), Replicate())]
    others = [(Shard(1), Shard(1)), (Shard(1), Replicate()), (Shard(1), Shard(0)), (Shard(0), Shard(0))]

    def spread(tree, placements):
        return {k: distribute_tensor(x.clone(), mesh, p) for (k, x), p in zip(tree.items(), placements, strict=True)}

    def same(tree, expected):
        joined = optree.tree_map(lambda x: x.full_tensor() if isinstance(x, DTensor) else x, tree)
        torch.testing.assert_close(joined, expected)

    hollow = spread({name: x.to("meta") for name, x in whole.items()}, choices)
    same(initialise(hollow, normal), initialise(whole, normal))
    same(params := initialise(hollow, file), whole)
    opt, expected = fp.optim.adamw(0.1), whole
    state, expected_state = opt.init(params), opt.init(whole)
    for placements in (choices, others):  # gradients may lie otherwise than their leaves
        params, state = opt.update(spread(whole, placements), state, params)
        expected, expected_state = opt.update(whole, expected_state, expected)
    fp.save(folder / "run", (params, state), world)
    same(fp.load(folder / "run"), (expected, expected_state))
    like = spread(whole, others)
    loaded = fp.load(folder / "run", (like, opt.init(like)))
    same(loaded, (expected, expected_state))
    assert loaded[1]["slots"]["exp_avg"]["a"].placements == others[0]
    narrow = {name: x.bfloat16() for name, x in whole.items()}
    params, expected = spread(narrow, choices), narrow
    state, expected_state = opt.init(params), opt.init(narrow)
    for _ in range(2):
        params, state = opt.update(spread(narrow, others), state, params)
        expected, expected_state = opt.update(narrow, expected_state, expected)
        fp.save(folder / "run", (params, state), world)
        params, state = fp.load(folder / "run", (like := spread(narrow, others), opt.init(like)), world)
    same((params, state), (expected, expected_state))
    with pytest.raises(fp.Error, match="Partial"):
        fp.save(folder / "run", DTensor.from_local(whole["a"], mesh, (Partial(), Replicate())), world)
    with pytest.raises(fp.Error, match="whole leaves"):
        fp.optim.from_torch(torch.optim.Adafactor, 0.1).init(params)


@pytest.mark.multiprocess
def test_dtensors_are_initialised_updated_saved_and_placed_anew(tmp_path):
    launch.job(4).run(tensor_parallel, tmp_path)
