"""A checkpoint without its frozen leaves loads over the base weights, and over no others."""

import json

import launch
import pytest
import torch
from test_storage import FIXTURES, assert_same, on_meta, stored_bytes

import fpipe as fp

STAGES = [fp.Stage(print, ["base.w", "adapter"]), fp.Stage(print, "base")]


def whole():
    base = {"w": torch.arange(900.0).view(30, 30), "gain": torch.tensor(2.0).bfloat16(), "ids": torch.arange(5)}
    base |= {"mask": torch.tensor([0, -torch.inf]), "on": torch.tensor([True]), "turn": torch.tensor([1j, 2])}
    return {"base": base | {"empty": torch.ones(0, 2)}, "adapter": torch.ones(3)}


def pipeline(world, sharded=False):
    return fp.Pipeline(STAGES, fp.schedules.gpipe(world.size, 1), world, frozen=["base"], sharded=sharded)


def save_adapter(world, folder, background=False):
    """The optimizer has a momentum for "gain", from before that was frozen."""
    pipe, opt = pipeline(world, sharded=True), fp.optim.sgd(0.0, momentum=0.5)
    grads = {"base": dict.fromkeys(whole()["base"]) | {"gain": torch.tensor(4.0)}, "adapter": torch.full((3,), 5.0)}
    params = pipe.shard(whole() | {"adapter": torch.full((3,), 7.0)})
    run = {"params": params, "opt": opt.update(pipe.shard(grads), opt.init(params), params)[1]}
    fp.tree.map(torch.Tensor.neg_, params["base"]["w"])
    pipe.save(folder, run, omit_frozen=True)
    fp.tree.map(torch.Tensor.neg_, params["base"]["w"])
    pipe.save(folder, run, omit_frozen=True, background=background)


def load_adapter(world, folder, sharded=False):
    pipe, opt = pipeline(world, sharded), fp.optim.sgd(0.0, momentum=0.5)
    params = pipe.shard(whole())
    run = pipe.gather(pipe.load(folder, {"params": params, "opt": opt.init(params)}))
    assert_same(run["params"], whole() | {"adapter": torch.full((3,), 7.0)})
    assert run["opt"]["slots"]["momentum_buffer"]["base"]["gain"] == 4
    with pytest.raises(fp.Error, match=r"'params.base.\w+' was frozen.*has the base weights"):
        pipe.load(folder, {"params": on_meta(params)})
    for name, change in {"w": torch.t, "gain": torch.neg, "ids": torch.zeros_like, "turn": torch.conj}.items():
        other = whole()
        other["base"][name] = change(other["base"][name]).resolve_conj()
        with pytest.raises(fp.Error, match=rf"'params.base.{name}' was frozen.*other values"):
            pipe.load(folder, {"params": pipe.shard(other)})


def load_over_one_other_element(world, folder, sharded=False):
    pipe, other = pipeline(world, sharded), whole()
    other["base"]["w"][29, 7] += 1
    with pytest.raises(fp.Error, match=r"'params.base.w' was frozen.*other values"):
        pipe.load(folder, {"params": pipe.shard(other)})


def test_only_the_trained_leaves_are_stored(tmp_path):
    with fp.local(2) as world:
        save_adapter(world, tmp_path)
        load_adapter(world, tmp_path)
        load_over_one_other_element(world, tmp_path)
    assert stored_bytes(tmp_path) < 100 and json.loads((tmp_path / "fpipe.json").read_text())["version"] == 3
    assert fp.load(tmp_path, {"params": {"adapter": torch.empty(3)}})["params"]["adapter"].tolist() == [7] * 3
    with pytest.raises(fp.Error, match="was frozen"):
        fp.load(tmp_path)


@pytest.mark.multiprocess
def test_the_base_is_known_under_any_layout(tmp_path):
    launch.job(4).run(save_adapter, tmp_path, True, replicas=2)
    with fp.local(2) as world:
        load_adapter(world, tmp_path)
    launch.job(4).run(load_adapter, tmp_path, True, replicas=2)
    launch.job(4).run(load_over_one_other_element, tmp_path, True, replicas=2)


def save_two_models(world, folder):
    """The critic has trained one element of a leaf that the actor freezes, and only one shard has that element."""
    pipe, critic = pipeline(world, sharded=True), whole()
    critic["base"]["w"][29, 7] += 1
    with pytest.warns(UserWarning, match="stores 2 frozen leaves, such as 'actor.base.w'"):
        pipe.save(folder, pipe.shard({"actor": whole(), "critic": critic}), omit_frozen=True)
    loaded = pipe.load(folder, pipe.shard({"actor": whole(), "critic": whole()}))
    assert_same(pipe.gather(loaded), {"actor": whole(), "critic": critic})


@pytest.mark.multiprocess
def test_a_leaf_that_a_second_model_has_trained_is_stored(tmp_path):
    launch.job(4).run(save_two_models, tmp_path, replicas=2)


def test_a_checkpoint_of_the_third_format_loads():
    """`save_adapter` wrote the fixture, on two ranks and two replicas."""
    with fp.local(2) as world:
        load_adapter(world, FIXTURES / "checkpoint-v3")


def test_a_leaf_that_another_pipeline_trains_between_saves_is_read_again(tmp_path):
    """A fused kernel writes to a leaf without raising its version."""
    opt = fp.optim.adamw(0.5, donate=True)
    with fp.local(2) as world:
        pipe = pipeline(world)
        params = pipe.shard({"base": {"w": torch.ones(30, 30)}, "adapter": torch.ones(3)})
        old = pipe.shard(params)
        pipe.save(tmp_path, params, omit_frozen=True)
        params, _ = opt.update(old, opt.init(params), params)
        pipe.save(tmp_path, params, omit_frozen=True)
        assert_same(pipe.load(tmp_path, params), params)
        with pytest.raises(fp.Error, match=r"'base.w' was frozen.*other values"):
            pipe.load(tmp_path, old | {"base": {"w": torch.ones(30, 30)}})


def resume_a_pair(world, folder):
    """The pair and the losses have the entries "0" and "1" too."""
    stages = [fp.Stage(lambda p, _, x: p["w"] * x, "0"), fp.Stage(lambda p, h, x: fp.Sum((p["w"] * h).sum()), "1")]
    pipe, opt = fp.Pipeline(stages, fp.schedules.gpipe(2, 1), world, frozen=["0"]), fp.optim.adamw(0.5)
    base = pipe.shard([{"w": torch.ones(500)}, {"w": torch.ones(1)}])
    loss, grads = pipe.value_and_grad(base, torch.ones(1, 500))
    params, state = opt.update(grads, opt.init(base), base)
    run = params, {"opt": state, "losses": [loss, loss]}
    resumed = fp.Pipeline(stages, pipe.schedule, world, frozen=["0"])  # which saves before its first step
    like = resumed.shard(pipe.gather(base)), {"opt": opt.init(base), "losses": []}
    for each in (pipe, resumed):
        each.save(folder, run, omit_frozen=True)
        assert_same(pipe.gather(each.load(folder, like)), pipe.gather(run))
        assert stored_bytes(folder) < 1000


@pytest.mark.multiprocess
def test_a_list_is_not_taken_for_the_parameters_by_its_length(tmp_path):
    with fp.local(2) as world:
        resume_a_pair(world, tmp_path)
    launch.job(2).run(resume_a_pair, tmp_path)


@pytest.mark.parametrize("holding", [lambda state: state, lambda state: {"opt": state}], ids=["bare", "nested"])
def test_a_pair_is_not_taken_for_the_parameters_before_a_step(tmp_path, holding):
    stages, params = [fp.Stage(print, "0"), fp.Stage(print, "1")], [torch.ones(2), torch.full((2,), 3.0)]
    state = holding(fp.optim.adamw(0.5).init(params))
    with fp.local(2) as world:
        pipe = fp.Pipeline(stages, fp.schedules.gpipe(2, 1), world, frozen=["0"])
        with pytest.raises(fp.Error, match="has not seen its parameters"):
            pipe.save(tmp_path, (params, state), omit_frozen=True)
        pipe.save(tmp_path, pipe.shard((params, state)), omit_frozen=True)
        assert_same(pipe.load(tmp_path, ([params[0], torch.zeros(2)], state))[0], params)


def test_a_pipeline_without_parameters_has_none_to_leave_out(tmp_path):
    with fp.local(1) as world:
        pipe = fp.Pipeline([fp.Stage(print)], fp.schedules.gpipe(1, 1), world)
        pipe.save(tmp_path, {"params": pipe.shard({}), "step": 3}, omit_frozen=True)
    assert fp.load(tmp_path)["step"] == 3


def test_the_state_of_a_frozen_layer_is_stored(tmp_path):
    net, x = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2)), torch.arange(8.0).view(4, 2)
    split = fp.from_module(net, lambda net, x: fp.Sum(net(x).sum()), x)
    with fp.local(2) as world:
        pipe = fp.Pipeline(split.stages, fp.schedules.gpipe(2, 1), world, frozen=["0"])
        params = pipe.shard(split.params)
        state = pipe.value_and_grad(params, x, state=split.state)[2]
        pipe.save(tmp_path, params | state, omit_frozen=True)
        assert_same(pipe.load(tmp_path, params | split.state), params | state)
