"""Checkpoints of a module: its constant buffers and its tied weights."""

import launch
import pytest
import torch
from test_modules import batches, loss_fn
from test_modules_tensors import RELEASED, pipeline, shifted

import fpipe as fp
from fpipe.stages.trees import tree_map


def load_tied(world, folder):
    net = shifted(0)
    net[1].weight = net[0].weight
    split, pipe = pipeline(net, world, sharded=True)
    like = {"params": pipe.shard(split.params)}
    with pytest.raises(fp.Error, match=r"'params.0.weight' is tied here.*'params.1.weight'"):
        pipe.load(folder / "untied", like)
    return pipe.gather(pipe.load(folder / "tied", like))["params"]


def test_a_tied_module_takes_equal_copies_and_refuses_different_ones(tmp_path):
    saved = shifted(1).state_dict()
    saved["1.weight"] = saved["0.weight"].clone()
    fp.save(tmp_path / "tied", {"params": saved})
    saved["1.weight"][-1, -1] += 1  # which only one replica reads
    fp.save(tmp_path / "untied", {"params": saved})
    del saved["1.weight"]
    with fp.local(2) as world:
        results = [load_tied(world, tmp_path)]
    for params in results + launch.job(4).run(load_tied, tmp_path, replicas=2):
        torch.testing.assert_close(params, saved, rtol=0, atol=0)


def resume_twice(world, folder):
    split, pipe = pipeline(shifted(0), world, sharded=True)
    optimizer, batch = fp.optim.adamw(0.1), batches()[0]
    shapes = pipe.shard(tree_map(lambda x: x.to("meta"), split.params))
    like = {"params": shapes, "opt": optimizer.init(shapes)}
    run = pipe.load(RELEASED, like)
    params, state = optimizer.update(pipe.value_and_grad(run["params"], batch)[1], run["opt"], run["params"])
    pipe.save(folder, {"params": params, "opt": state})
    run = pipe.load(folder, like)
    return pipe.apply(run["params"], batch), run["opt"]["step"]


def test_a_run_that_resumed_without_saved_buffers_resumes_again(tmp_path):
    with fp.local(2) as world:
        results = [resume_twice(world, tmp_path)]
    results += launch.job(4).run(resume_twice, tmp_path, replicas=2)
    net = shifted(0)
    net.load_state_dict({name: x for name, x in fp.load(tmp_path)["params"].items() if x is not None}, strict=False)
    expected = loss_fn(net, batches()[0])
    torch.testing.assert_close(results, [(expected.total / expected.count, 2)] * 5)
