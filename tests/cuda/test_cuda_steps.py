"""Every feature gives the CPU's results on CUDA, in one process and over NCCL."""

import copy
import os
import re
import subprocess
from pathlib import Path

import optree
import pytest
import test_calls
import test_counts
import test_forests
import test_hard_cases
import test_pipeline
import test_replicas
import test_saving_memory
import test_semantics
import torch
import torch.nn.functional as F
from gpus import ON_STANDIN, GpuJob, gpus, needs_standin, torchrun
from hard_cases import CASES
from models import SCHEDULES, autograd, block, close, head, model, randn, schedule, step, tokens
from torch import nn

import fpipe as fp


def every_schedule(world, length):
    stages, params = model()
    batch = tokens(8, length)
    expected = autograd(stages, params, batch)
    for name in SCHEDULES:
        value, grads = step(world, stages, schedule(name, world.size, 4), params, batch)
        assert value.device == grads["wte"].device == world.device
        close((value, grads), expected)


@pytest.mark.parametrize(("ranks", "length"), [(2, 5), (4, 5), (2, 10_000)])
def test_every_schedule(ranks, length):
    """Small sends can slip into NCCL's buffer, which would hide a deadlock."""
    gpus(ranks).run(every_schedule, length)


def test_every_schedule_in_one_process():
    with fp.local(2, device="cuda") as world:
        every_schedule(world, 5)


def test_random_programs():
    assert gpus(4).run(test_pipeline.check_random_programs, range(40))[0] > 3


def hard_cases(world):
    for name in sorted(CASES.keys() - ({"lstm"} if ON_STANDIN else set())):  # The CPU has no kernel like CUDA's.
        try:
            test_hard_cases.check(world, name, ["zbv"])
        except Exception as error:
            error.add_note(f"in the case {name}")
            raise


def test_the_hard_cases():
    gpus(2).run(hard_cases)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("replicas", [2, 4])
def test_replicas_equal_the_joined_batch(replicas, sharded):
    gpus(4).run(test_replicas.check_equal_to_joined_batch, sharded, ["zbv"], replicas=replicas)


@pytest.mark.parametrize(("replicas", "sharded"), [(1, False), (2, True)])
def test_forests_and_any_number_of_microbatches(replicas, sharded):
    gpus(4).run(test_forests.check_forests, ["zbv", "one_f_one_b"], [3, 4], sharded, replicas=replicas)
    gpus(4).run(test_forests.check_any_number, sharded, replicas=replicas)


@pytest.mark.parametrize("kind", test_saving_memory.PASSES)
def test_recomputing_and_offloading(kind):
    gpus(2).run(test_saving_memory.check_equal_to_autograd, kind, ["zbv", "gpipe"], {})


@pytest.mark.parametrize("jit", [False, True])
def test_offloading_frees_the_device(jit):
    def stage(w, _, x):
        for _ in range(8):
            x = (x @ w).tanh()
        return fp.Sum(x.sum())

    w, x, peaks = torch.eye(64, device="cuda"), torch.ones(8, 512, 64, device="cuda"), []
    for order in schedule("gpipe", 1, 8), fp.passes.offload(schedule("gpipe", 1, 8), 1):
        with fp.local(1) as world:
            pipe = fp.Pipeline([fp.Stage(stage, "")], order, world, jit=jit)
            pipe.value_and_grad(w, x)
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            pipe.value_and_grad(w, x)
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[1] < peaks[0] / 3


def large_leaves(world, sharded):
    """Large leaves skip the buckets. 1,025 squared does not divide between the replicas."""
    torch.manual_seed(0)
    params = {"a": torch.randn(1025, 1025, dtype=torch.float64) / 32, "b": torch.randn(1025, dtype=torch.float64)}
    stages = [fp.Stage(lambda w, _, x: (x @ w).tanh(), "a"), fp.Stage(lambda w, h, x: fp.Sum((h @ w).sum()), "b")]
    x = torch.randn(4, 1025, dtype=torch.float64)
    own = x.chunk(world.replicas)[world.replica]
    close(step(world, stages, fp.schedules.zbv(1, 2), params, own, sharded=sharded), autograd(stages, params, x))


@pytest.mark.parametrize("sharded", [False, True])
def test_large_leaves(sharded):
    gpus(2).run(large_leaves, sharded, replicas=2)


def test_state_and_metrics_over_replicas():
    gpus(4).run(test_replicas.check_state_and_metrics, replicas=2)


def test_tensor_parallelism(tmp_path):
    check = test_replicas.check_tensor_parallel
    gpus(4).run(test_replicas.on_mesh, "cuda", (2, 2), ("pp", "tp"), check, tmp_path / "run", connect=False)


def dropout_on_dtensors(world, mesh):
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

    def first(w, _, x):
        h = DTensor.from_local(x, mesh["tp"], [Replicate()]) @ w
        return F.dropout(h, 0.5).redistribute(placements=[Replicate()])

    stages = [fp.Stage(first, "a"), fp.Stage(lambda w, h, x: fp.Sum(F.dropout(h @ w, 0.5).sum()), "b")]
    pipe = fp.Pipeline(stages, fp.schedules.one_f_one_b(2, 2), world)
    params = pipe.shard({name: distribute_tensor(torch.ones(8, 8), mesh["tp"], [Shard(1)]) for name in "ab"})
    return [float(pipe.value_and_grad(params, torch.ones(4, 8), key=key)[0]) for key in (1, 1, 2)]


def test_dropout_on_dtensors_follows_the_key():
    job = GpuJob(4)  # DTensor's generator starts once in a process.
    results = job.run(test_replicas.on_mesh, "cuda", (2, 2), ("pp", "tp"), dropout_on_dtensors, connect=False)
    job.stop()
    first, again, other = results[0]
    assert first == again != other and results == [results[0]] * 4


def dropout_and_remat(world):
    with fp.local(1, device=world.device) as alone:
        stages, params = test_semantics.with_dropout()
        expected = step(alone, stages, fp.schedules.gpipe(1, 4), params, tokens(), key=3)
    before = torch.cuda.get_rng_state()
    for remat in (False, True):
        stages, _ = test_semantics.with_dropout(remat=remat)
        close(step(world, stages, fp.schedules.zbv(world.size, 4), params, tokens(), key=3), expected)
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_dropout_and_remat_depend_on_the_key_alone():
    gpus(2).run(dropout_and_remat)


@pytest.mark.parametrize("name", ["strides_survive_cuts_and_remat", "batch_norm_follows_a_microbatch_loop"])
def test_strides_and_state(name):
    gpus(2).run(getattr(test_semantics, name), "zbv")


def large_results(world):
    stages, params = model()
    stages[-1] = fp.Stage(lambda table, h, batch: (head(table, h, batch), fp.Concat(h)), "wte")
    batch, pipe = tokens(8, 3000), fp.Pipeline(stages, fp.schedules.zbv(world.size, 2), world)
    with fp.local(1) as alone:
        expected = fp.Pipeline(stages, fp.schedules.gpipe(1, 1), alone).apply(params, batch)
    close(pipe.value_and_grad(pipe.shard(params), batch)[0], expected)


def test_large_results_reach_every_rank():
    gpus(2).run(large_results)


def under_autocast(world, dtype):
    stages, params = model()
    params = optree.tree_map(lambda leaf: leaf.float().to(world.device), params)
    batch = optree.tree_map(lambda leaf: leaf.to(world.device), tokens())
    with torch.autocast("cuda", dtype):
        actual = step(world, stages, fp.schedules.zbv(world.size, 2), params, batch)
        expected = autograd(stages, params, batch)
    close(actual, expected, 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    gpus(2).run(under_autocast, dtype)


def traced(world):
    stages, params = model()
    batch = {name: leaf.chunk(2)[world.replica] for name, leaf in tokens(16).items()}
    pipe = fp.Pipeline(stages, fp.schedules.zbv(2, 2), world, jit=True, sharded=True)
    own = pipe.shard(params)
    for _ in range(2):
        loss, grads = pipe.value_and_grad(own, batch)
        close((loss, pipe.gather(grads)), autograd(stages, params, tokens(16)))


def test_jit():
    gpus(4).run(traced, replicas=2)


def planned_module(world):
    torch.manual_seed(0)
    net = nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.Tanh()) for _ in range(4))).double()
    x, oracle = torch.randn(8, 6, dtype=torch.float64), copy.deepcopy(net)
    (loss := oracle(x).square().sum() / len(x)).backward()
    split = fp.from_module(net, lambda net, x: fp.Mean(net(x).square().sum(), len(x)), x[:2])
    pipe = fp.plan(split.stages, split.params, x, world, microbatches=4)
    value, grads = pipe.value_and_grad(pipe.shard(split.params), x)
    close((value, pipe.gather(grads)), (loss, {name: leaf.grad for name, leaf in oracle.named_parameters()}))


def test_a_module_and_plan():
    gpus(2).run(planned_module)


def test_training_moves_between_layouts_and_devices_through_its_checkpoint(tmp_path):
    with fp.local(2) as world:
        expected = test_replicas.train(world, False, tmp_path / "oracle", 4)
        test_replicas.train(world, False, tmp_path / "run", 1)
    for steps, (replicas, sharded) in enumerate([(2, True), (1, False), (4, True)], 2):
        results = gpus(4).run(trained_on_host, sharded, tmp_path / "run", steps, replicas=replicas)
    close(results, [expected] * 4)


def trained_on_host(*args):
    return optree.tree_map(torch.Tensor.cpu, test_replicas.train(*args))


def test_a_sum_of_means_and_a_nonlinear_backward():
    gpus(4).run(test_counts.sum_of_means, "zb_h1", False, replicas=2)
    gpus(2).run(test_counts.nonlinear_backward, test_counts.attaching)


def doubled(x):
    return x * 2


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_host_batch_may_be_moved_by_a_stage_or_read_by_torchscript():
    scripted = torch.jit.script(doubled)

    def first(w, _, batch):
        with torch.jit.optimized_execution(False):
            h = scripted(batch["x"]) @ w
        batch["y"] = batch["y"].to(w.device)
        return h * batch["y"]

    def second(w, h, batch):
        batch["y"] = batch["y"].to(w.device)
        return h @ w * batch["y"]

    stages = [fp.Stage(first, "0"), fp.Stage(second, "1"), fp.Stage(lambda w, h, _: fp.Sum((h @ w).sum()), "2")]
    params, batch = list(randn(3, 4, 4)), {"x": randn(4, 4), "y": randn(4, 4)}
    with fp.local(3, device="cuda") as world:
        close(step(world, stages, schedule("gpipe", 3, 2), params, batch), autograd(stages, params, batch))


def test_gather_to_one_host():
    assert gpus(4).run(test_calls.gather_to_one, 1, replicas=2) == [False, True, False, False]


def naming_devices(world):
    def second(p, x, batch):
        assert x["device"] == x["h"].device == world.device and x["host"].is_cpu
        return block(p, x["h"], batch) + torch.zeros(1, device=x["device"])

    stages, params = model(2)
    expected = autograd(stages, params, tokens())
    stages[1] = fp.Stage(lambda p, h, b: {"h": block(p, h, b), "device": h.device, "host": torch.ones(2)}, "blocks.0")
    stages[2] = fp.Stage(second, "blocks.1")
    close(step(world, stages, fp.schedules.gpipe(2, 2), params, tokens()), expected)


def test_a_device_in_an_activation_becomes_the_receivers():
    gpus(2).run(naming_devices)


@needs_standin
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="with one GPU, processes pose as separate hosts")
def test_each_process_may_see_only_its_own_gpu():
    for visible, fault in (([0, 1], None), ([0, 0], "Several ranks have the same GPU")):
        job = GpuJob(2, CUDA_VISIBLE_DEVICES=visible)
        results = job.attempt(naming_devices)
        job.stop()
        assert results == [None, None] if fault is None else all(fault in result.text for result in results)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="torchrun gives each process a GPU of its own")
def test_the_gpt_follows_the_cpu_and_exits_cleanly_and_quietly():
    script = Path(__file__).parents[2] / "examples" / "train_gpt.py"
    losses = []
    for device in ("cuda", "cpu"):
        command = torchrun(2, script, "--steps=25", "--width=32", "--layers=2", "--sample=5", f"--device={device}")
        settings = {"OMP_NUM_THREADS": "1", "STANDIN_CLOSE_SECONDS": "0.3"}
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        assert f"on {device}: ranks=2" in done.stdout
        losses.append([float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)])
    assert losses[0] == pytest.approx(losses[1], abs=2e-3) and len(losses[0]) == 2
