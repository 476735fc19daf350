"""Differentiated calls, with what ordinary code puts around them."""

import pytest
import torch
import torch.nn.functional as F
from launch import job
from models import close, randn
from test_replicas import on_mesh
from torch.func import grad, jacrev

import fpipe as fp


def check_dropout_after_a_channels_last_result(world):
    def objective(maps):
        torch.manual_seed(1)
        return F.dropout(maps, 0.5).sin().sum()

    torch.manual_seed(0)
    w, x = randn(4, 3, 2, 2).contiguous(memory_format=torch.channels_last).requires_grad_(), randn(4, 3, 5, 5)
    stages = [fp.Stage(lambda w, _, x: F.conv2d(x, w), "w"), fp.Stage(lambda _, h, x: fp.Concat(h))]
    pipe = fp.Pipeline(stages, fp.schedules.gpipe(2, 2), world)
    params = pipe.shard({"w": w})
    objective(pipe(params, x)).backward()
    objective(F.conv2d(x, w).contiguous()).backward()
    found = pipe.gather(fp.tree.map(lambda leaf: leaf.grad, params))["w"]
    close(found, w.grad)
    assert found.is_contiguous()


@pytest.mark.multiprocess
def test_a_result_has_the_same_strides_on_all_ranks():
    job(2).run(check_dropout_after_a_channels_last_result)


def check_a_frozen_leaf_with_an_empty_shard(world, folder):
    torch.manual_seed(0)
    whole, x = {"gain": randn(), "w": randn(3)}, randn(4, 3)
    stage = fp.Stage(lambda p, _, x: fp.Sum((x * p["gain"] * p["w"]).sum()), "")
    pipe = fp.Pipeline([stage], fp.schedules.gpipe(1, 2), world, frozen=["gain"], sharded=True)
    params, optimizer = pipe.shard(whole), fp.optim.sgd(0.1, weight_decay=0.5)
    grads = grad(pipe.loss)(params, x.chunk(2)[world.replica])
    pipe.save(folder, optimizer.update(grads, optimizer.init(params), params))
    params, state = fp.load(folder)
    close(params, whole | {"w": 0.95 * whole["w"] - 0.1 * whole["gain"] * x.sum(0)})
    assert state["counts"] == {"gain": 0, "w": 1}


@pytest.mark.multiprocess
def test_a_leaf_is_frozen_also_on_a_replica_that_holds_none_of_it(tmp_path):
    job(2).run(check_a_frozen_leaf_with_an_empty_shard, tmp_path, replicas=2)


def chain(world):
    """A pipeline of `x @ a @ b`."""
    stages = [fp.Stage(lambda w, _, x: x @ w, "a"), fp.Stage(lambda w, h, _: fp.Concat(h @ w), "b")]
    torch.manual_seed(0)
    return fp.Pipeline(stages, fp.schedules.gpipe(world.size, 2), world), {"a": randn(3, 3), "b": randn(3, 3)}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_training_step_under_torch_compile():
    def step(params, state, x):
        pipe(params, x.cos()).sin().sum().backward()
        return optimizer.update(fp.tree.map(lambda leaf: leaf.grad, params), state, params)[0]

    with fp.local(2) as world:
        (pipe, whole), x, optimizer = chain(world), randn(4, 3), fp.optim.sgd(0.1)
        params = fp.tree.map(torch.nn.Parameter, pipe.shard(whole))
        found = torch.compile(step, backend="eager")(params, optimizer.init(params), x)
    grads = grad(lambda p: (x.cos() @ p["a"] @ p["b"]).sin().sum())(whole)
    close(found, {name: whole[name] - 0.1 * grads[name] for name in whole})


def test_a_set_up_under_torch_compile():
    def set_up():
        params = pipe.shard(whole)
        return params, fp.optim.adamw(0.1).init(params)

    with fp.local(2) as world:
        pipe, whole = chain(world)
        close(fp.tree.leaves(torch.compile(set_up, backend="eager")()), fp.tree.leaves(set_up()))


def test_a_save_and_a_load_under_torch_compile(tmp_path):
    def restored(tree):
        fp.save(str(tmp_path), tree)
        return fp.load(str(tmp_path), tree)

    tree = {"b": randn(2), "a": randn(2, 3)}
    close(torch.compile(restored, backend="eager")(tree), tree)


def test_the_tree_functions_under_torch_compile():
    def doubled(tree):
        layers = [fp.tree.map(lambda leaf: 2 * leaf, layer) for layer in fp.tree.unstack(tree)]
        return fp.tree.stack(layers), fp.tree.leaves(layers[0])

    a, b = randn(2, 3), randn(2)
    found = torch.compile(doubled, backend="eager")({"b": b, "a": a})
    close(found, ({"b": 2 * b, "a": 2 * a}, [2 * a[0], 2 * b[0]]))


def check_weights_that_not_all_replicas_use(world):
    (pipe, whole), x = chain(world), randn(4, 3)
    weights = {name: randn(3).requires_grad_() for name in ("all", "one", "none")}
    shared = pipe.replicated(weights)
    rows = x.chunk(2)[world.replica] * shared["all"] + (shared["one"] if world.replica else 0)
    pipe(pipe.shard(whole), rows).sin().sum().backward()
    rows = x * weights["all"] + torch.tensor([[0], [0], [1], [1]]) * weights["one"]
    expected = torch.autograd.grad((rows @ whole["a"] @ whole["b"]).sin().sum(), [weights["all"], weights["one"]])
    close((weights["all"].grad, weights["one"].grad), expected)
    assert weights["none"].grad is None


@pytest.mark.multiprocess
def test_a_replicated_weight_that_no_replica_uses_gets_no_gradient():
    job(2).run(check_weights_that_not_all_replicas_use, replicas=2)


@pytest.mark.parametrize("make", [fp.optim.adamw, fp.optim.sgd])
def test_a_donated_update_before_the_backward_is_an_error(make):
    with fp.local(2) as world:
        (pipe, whole), optimizer = chain(world), make(1e-4, donate=True)
        params = fp.tree.map(torch.nn.Parameter, pipe.shard(whole))
        result = pipe(params, randn(4, 3))
        optimizer.update(whole, optimizer.init(params), params)
        with pytest.raises(fp.Error, match="changed the parameters at 'a' in place"):
            result.sum().backward()


def test_a_donated_update_leaves_a_logged_parameter_alone():
    def logging(w, _, x):
        return fp.Sum((w * x).sum()), (fp.Sum(w), fp.Concat([w, w.detach().numpy()]), fp.Concat(w))

    stage, w, optimizer = fp.Stage(logging, ""), torch.ones(1), fp.optim.sgd(0.25, donate=True)
    with fp.local(1) as world:
        (_, logged), grads = fp.Pipeline([stage], fp.schedules.gpipe(1, 1), world).value_and_grad(w, torch.ones(2))
    assert optimizer.update(grads, optimizer.init(w), w)[0] == 0.5
    assert logged == (1, [1, 1], 1)


def test_a_mean_over_nothing_has_no_gradient():
    def means(w, _, x):
        return fp.Mean((w * x).sum(), len(x)), fp.Mean((w * x * (x > 0)).sum(0), (x > 0).sum(0))

    def objective(params):
        mean, by_column = pipe(params, torch.tensor([[1.0, -1.0], [3.0, -5.0]]))
        return mean + by_column.square().nansum()

    with fp.local(1) as world:
        pipe = fp.Pipeline([fp.Stage(means, "w")], fp.schedules.gpipe(1, 2), world)
        assert grad(objective)({"w": torch.ones(2)})["w"].tolist() == [10, -3]


@pytest.mark.parametrize("method", ["__call__", "loss"])
def test_the_zeros_that_autograd_gives_a_frozen_leaf_do_not_decay_it(method):
    stage = fp.Stage(lambda p, _, x: fp.Sum((x * p[0] * p[1]).sum()), "", frozen=["0"])
    params, optimizer = [torch.ones(1, requires_grad=True) for _ in range(2)], fp.optim.sgd(0.25, weight_decay=1)
    with fp.local(1) as world:
        loss = getattr(fp.Pipeline([stage], fp.schedules.gpipe(1, 2), world), method)(params, torch.ones(2))
        grads = list(torch.autograd.grad(loss, params, materialize_grads=True))
    assert optimizer.update(grads, optimizer.init(params), params)[0] == [1, 0.25]


def check_a_leaf_that_another_pipeline_freezes(world, folder, measured):
    stages = [fp.Stage(lambda p, _, x: fp.Sum((x * p["w"]).sum() + p["bias"].sum()), "")]
    pipe, frozen = (fp.Pipeline(stages, fp.schedules.gpipe(1, 1), world, frozen=x, sharded=True) for x in ([], [""]))
    params, x = pipe.shard({"w": torch.ones(2), "bias": torch.ones(1)}), torch.tensor([[1.0, 0.0]])
    optimizer = fp.optim.sgd(0.25, weight_decay=1, world=world, norm=pipe.global_norm if measured else None)
    _, grads = pipe.value_and_grad(params, x)
    frozen.value_and_grad(params, x)
    pipe.save(folder, optimizer.update(grads, optimizer.init(params), params))
    close(fp.load(folder)[0], {"w": torch.tensor([0.25, 0.75]), "bias": torch.tensor([0.25])})


@pytest.mark.multiprocess
@pytest.mark.parametrize("measured", [False, True])
def test_a_gradient_in_one_shard_trains_all_shards_of_a_leaf_that_another_pipeline_freezes(tmp_path, measured):
    job(2).run(check_a_leaf_that_another_pipeline_freezes, tmp_path, measured, replicas=2)


def check_lists_of_frozen_leaves(world):
    """Each rank's list has one leaf, and a penalty trains only the first rank's."""
    (pipe, whole), optimizer = chain(world), fp.optim.sgd(0.25, weight_decay=1, world=world)
    pipe = fp.Pipeline(pipe.stages, pipe.schedule, world, frozen=[""])
    pipe(params := pipe.shard(whole), randn(4, 3))
    (own,) = fp.tree.leaves(params)
    (new,), _ = optimizer.update([own * (1 - world.rank)], optimizer.init([own]), [own])
    close(new, own if world.rank else own / 2)


@pytest.mark.multiprocess
def test_a_gradient_on_another_rank_does_not_train_a_frozen_leaf():
    job(2).run(check_lists_of_frozen_leaves)


def check_sparse_gradients(world):
    def objective(params):
        rows = F.embedding(tokens.chunk(world.replicas)[world.replica], pipe.replicated(table), sparse=True)
        return pipe(params, rows).sin().sum()

    (pipe, whole), table, tokens = chain(world), randn(5, 3).requires_grad_(), torch.tensor([0, 1, 1, 4])
    objective(pipe.shard(whole)).backward()
    (expected,) = torch.autograd.grad((table[tokens] @ whole["a"] @ whole["b"]).sin().sum(), table)
    close(table.grad.to_dense(), expected)
    close(pipe.global_norm([table.grad]), expected.norm())


@pytest.mark.multiprocess
@pytest.mark.parametrize("replicas", [1, 2])
def test_an_embedding_with_sparse_gradients_before_the_pipeline(replicas):
    job(2).run(check_sparse_gradients, replicas=replicas)


def check_a_jacobian_by_shards(world):
    (pipe, whole), x = chain(world), randn(4, 3)
    pipe = fp.Pipeline(pipe.stages, pipe.schedule, world, sharded=True)
    found = jacrev(pipe)(pipe.shard(whole), x.chunk(2)[world.replica])
    close(pipe.gather(found), jacrev(lambda p: x @ p["a"] @ p["b"])(whole))
    with pytest.raises(fp.Error, match=r"shard of 'a' has shape \(\)"):
        pipe.gather(fp.tree.map(torch.sum, found))


@pytest.mark.multiprocess
def test_gather_joins_shards_with_leading_dimensions():
    job(2).run(check_a_jacobian_by_shards, replicas=2)


@pytest.mark.parametrize("other", [2, torch.ones(2)])
def test_stack_names_a_leaf_that_does_not_stack(other):
    with pytest.raises(fp.Error, match="'heads'"):
        fp.tree.stack([{"heads": torch.ones(1)}, {"heads": other}])


def check_dtensors(world, mesh):
    from torch.distributed.tensor import Shard, distribute_tensor

    whole, x = chain(world)[1], randn(4, 3)
    stages = [
        fp.Stage(lambda w, _, x: x @ w.full_tensor(), "a", frozen=["a"]),
        fp.Stage(lambda w, h, _: fp.Concat(h @ w.full_tensor()), "b"),
    ]
    pipe = fp.Pipeline(stages, fp.schedules.gpipe(2, 2), world)
    params = pipe.shard({name: distribute_tensor(w, mesh["tp"], [Shard(0)]) for name, w in whole.items()})
    grads = grad(lambda p: pipe(p, x).sin().sum())(params)
    optimizer = fp.optim.sgd(0.1, weight_decay=0.5, donate=True)
    result = pipe(params := fp.tree.map(torch.nn.Parameter, params), x)
    found = pipe.gather(optimizer.update(grads, optimizer.init(params), params)[0])
    expected = grad(lambda b: (x @ whole["a"] @ b).sin().sum())(whole["b"])
    close(found, whole | {"b": 0.95 * whole["b"] - 0.1 * expected})
    with pytest.raises(fp.Error, match="changed the parameters at 'b' in place"):
        result.sum().backward()


@pytest.mark.multiprocess
def test_torch_func_and_a_donated_update_on_dtensors():
    job(4).run(on_mesh, "cpu", (2, 2), ("pp", "tp"), check_dtensors, connect=False)
