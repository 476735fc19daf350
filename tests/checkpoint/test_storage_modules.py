"""Checkpoints of a module: its constant buffers and its tied weights."""

import launch
import optree
import pytest
import torch
from safetensors.torch import save_file
from test_modules import batches, loss_fn
from test_modules_tensors import RELEASED, pipeline, shifted
from torch import nn

import fpipe as fp
from fpipe.core.trees import tree_map


def load_tied(world, folder):
    net = shifted(0)
    net[1].weight = net[0].weight
    split, pipe = pipeline(net, world, sharded=True)
    like = {"params": pipe.shard(split.params)}
    with pytest.raises(fp.Error, match=r"'params.0.weight' is tied here.*'params.1.weight'"):
        pipe.load(folder / "untied", like)
    return pipe.gather(pipe.load(folder / "tied", like))["params"]


@pytest.mark.multiprocess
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


@pytest.mark.multiprocess
def test_a_run_that_resumed_without_saved_buffers_resumes_again(tmp_path):
    with fp.local(2) as world:
        results = [resume_twice(world, tmp_path)]
    results += launch.job(4).run(resume_twice, tmp_path, replicas=2)
    net = shifted(0)
    net.load_state_dict({name: x for name, x in fp.load(tmp_path)["params"].items() if x is not None}, strict=False)
    expected = loss_fn(net, batches()[0])
    torch.testing.assert_close(results, [(expected.total / expected.count, 2)] * 5)


def test_a_load_without_a_pipeline_keeps_the_buffers_that_format_1_lacks():
    params, optimizer = fp.from_module(shifted(0), loss_fn, batches()[0]).params, fp.optim.adamw(0.1)
    run, saved = fp.load(RELEASED, {"params": params, "opt": optimizer.init(params)}), fp.load(RELEASED)
    torch.testing.assert_close(run["params"], params | saved["params"], rtol=0, atol=0)
    assert run["opt"]["counts"]["0.weight"] == 1


def test_a_missing_parameter_is_not_taken_for_a_buffer_whose_name_it_ends_in():
    net = shifted(0)
    net.register_buffer("gain", torch.ones(()))
    net[0].gain = nn.Parameter(torch.ones(()))
    with fp.local(2) as world:
        split, pipe = pipeline(net, world)
        for load in (pipe.load, fp.load):
            with pytest.raises(fp.Error, match=r"'params.0.gain' is missing"):
                load(RELEASED, {"params": split.params})


def zero_gradients(world, sharded):
    """What `torch.func.grad` gives a buffer."""
    net = shifted(0)
    net[0].register_buffer("narrow", torch.ones(4).to(torch.float8_e4m3fn))
    split, pipe = pipeline(net, world, sharded=sharded)
    optimizer = fp.optim.adamw(0.5, weight_decay=1.0)
    params = pipe.init(tree_map(lambda x: x.to("meta"), split.params), lambda _, x: x.fill_(1))
    params, _ = optimizer.update(optree.tree_map(torch.zeros_like, params), optimizer.init(params), params)
    expected = net.state_dict() | {name: torch.full_like(x, 0.5) for name, x in net.named_parameters()}
    torch.testing.assert_close(pipe.gather(params), dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.multiprocess
def test_neither_an_initialiser_nor_weight_decay_changes_a_buffer(sharded):
    launch.job(4).run(zero_gradients, sharded, replicas=2)


def test_init_knows_a_module_under_a_prefix(tmp_path):
    net = shifted(0).append(nn.BatchNorm1d(4))
    with fp.local(2) as world:
        split, pipe = pipeline(net, world)
        found = pipe.init({"policy": split.params}, lambda _, x: x.fill_(1))["policy"]
        assert torch.equal(found["0.shift"], net[0].shift)
        net(batches()[0]["x"])
        save_file(net.state_dict(), tmp_path / "model.safetensors")
        with pytest.raises(fp.Error, match="would keep the value"):
            pipe.init({"policy": split.params}, tmp_path, rename="policy.{}".format)


def test_a_saved_buffer_that_the_tree_lacks_must_equal_the_modules(tmp_path):
    fp.save(tmp_path, {"params": shifted(0).state_dict(), "other": shifted(2).state_dict()})
    with fp.local(2) as world:
        like = {"params": dict(shifted(3).named_parameters())}
        assert torch.equal(pipeline(shifted(0), world)[1].load(tmp_path, like)["params"]["0.bias"], shifted(0)[0].bias)
        with pytest.raises(fp.Error, match=r"buffer 'params.0.shift' would keep the value.*split.params"):
            pipeline(shifted(1), world)[1].load(tmp_path, like)


def test_a_buffer_that_no_file_can_hold_is_no_leaf():
    net = shifted(0)
    net.register_buffer("phases", torch.ones(2, dtype=torch.complex128))
    assert "phases" not in fp.from_module(net, loss_fn, batches()[0]).params


@pytest.mark.parametrize("wrap", [lambda tree: tree, lambda tree: {"params": tree}])
def test_stages_that_tie_a_matrix_refuse_an_untied_checkpoint(tmp_path, wrap):
    stages = [fp.Stage(print, "table"), fp.Stage(print, ("table", "square"))]
    like = {"table": torch.ones(2, 2), "square": torch.zeros(2, 2)}
    with fp.local(2) as world:
        pipe = fp.Pipeline(stages, fp.schedules.gpipe(2, 1), world)
        fp.save(tmp_path, wrap(like | {"head": torch.ones(2, 2), "average": dict.fromkeys(like, torch.eye(2))}))
        for asked in (like, {"table": like["table"]}):
            torch.testing.assert_close(pipe.load(tmp_path, wrap(asked)), wrap(asked))
        fp.save(tmp_path, wrap(like | {"head": torch.eye(2)}))
        with pytest.raises(fp.Error, match=r"table' is tied here.*head'"):
            pipe.load(tmp_path, wrap(like))
