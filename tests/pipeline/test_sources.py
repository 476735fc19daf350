"""Arguments that are computed from other tensors: each of those gets its whole gradient, or the call is refused."""

from concurrent.futures import ThreadPoolExecutor

import optree
import pytest
import torch
from launch import job
from models import close, randn
from torch import nn
from torch.func import functional_call, grad, vmap

import fpipe as fp
from fpipe.pipeline.sources import sources_of


def layer(w, h, x):
    return ((x if h is None else h) @ w).tanh()


def problem(world, layers, **options):
    torch.manual_seed(0)
    stages = [fp.Stage(layer, str(index)) for index in range(layers - 1)]
    stages.append(fp.Stage(lambda w, h, x: fp.Mean(layer(w, h, x).sum(), len(x)), str(layers - 1)))
    pipe = fp.Pipeline(stages, fp.schedules.one_f_one_b(world.size, 2), world, **options)
    return pipe, [randn(4, 4) for _ in range(layers)], randn(12, 4)


def plain(weights, x):
    for w in weights:
        x = (x @ w).tanh()
    return x.sum() / len(x)


def scaled(params, scale):
    return fp.tree.map(lambda w: w * scale, params)


def share_a_scale(world, layers, sharded):
    pipe, whole, x = problem(world, layers, sharded=sharded)
    params, scale = pipe.shard(whole), torch.ones((), dtype=x.dtype)
    for route in (
        lambda: pipe.loss(scaled(params, scale.clone().requires_grad_()), x),
        lambda: grad(lambda scale: pipe(scaled(params, scale), x))(scale),
        lambda: grad(lambda scales: vmap(lambda scale: pipe.loss(scaled(params, scale), x))(scales).sum())(x[0]),
    ):
        with pytest.raises(fp.Error, match="only its own process's part"):
            route()
    close(pipe.loss(scaled(params, scale), x), plain(whole, x))


@pytest.mark.multiprocess
@pytest.mark.parametrize(("layers", "replicas"), [(2, 1), (4, 1), (2, 2)])
def test_a_tensor_behind_the_parameters_of_several_processes_is_refused(layers, replicas):
    job(2).run(share_a_scale, layers, replicas > 1, replicas=replicas)


def scale_one_leaf_among_casts(world, start):
    pipe, whole, x = problem(world, 4)
    masters = fp.tree.map(lambda w: torch.ones_like(w).float().requires_grad_(), pipe.shard(whole))
    params, gate = fp.tree.map(torch.Tensor.double, masters), torch.full((), start, requires_grad=True)
    with pytest.raises(fp.Error, match="only its own process's part"):
        pipe.loss([w if index % 2 else scaled(w, 1 + gate) for index, w in enumerate(params)], x)
    close(pipe.loss(params, x), plain([torch.ones_like(w) for w in whole], x))


@pytest.mark.multiprocess
@pytest.mark.parametrize("start", [0.0, 0.5])
def test_so_is_one_behind_a_single_leaf_of_each(start):
    job(2).run(scale_one_leaf_among_casts, start)


def share_tensors_behind_one_leaf_each(world):
    pipe, whole, x = problem(world, 4)
    params, ones, zeros = pipe.shard(whole), torch.ones((), dtype=x.dtype), torch.zeros(4, 4, dtype=x.dtype)

    def placed(fn):
        return [fp.tree.map(lambda w, index=index: fn(w, index), layer) for index, layer in enumerate(params)]

    def pair(start):
        return [start.clone(), start.clone()]

    for shared, compute in (
        (pair(ones), lambda s: placed(lambda w, i: w * s[i % 2])),
        (torch.stack(pair(ones)), lambda s: placed(lambda w, i: w * s[i % 2])),
        (pair(ones), lambda s: placed(lambda w, i: w * pipe.replicated(s)[i % 2])),
        (pair(zeros), lambda s: placed(lambda w, i: w + s[i % 2])),
        (pair(zeros + 1), lambda s: placed(lambda w, i: s[i % 2].exp())),
        (whole[0].float(), lambda s: placed(lambda w, i: s.double() if i % 2 else w)),
        (pipe.shard({"params": whole, "s": pair(ones)})["s"], lambda s: placed(lambda w, i: w * s[i % 2])),
    ):
        with pytest.raises(fp.Error, match="only its own process's part"):
            grad(lambda s, compute=compute: pipe.loss(compute(s), x))(shared)

    scale = ones.clone().requires_grad_()
    for passed_on in lambda _: scale, lambda _: scale.view(()), lambda _: {"scale": scale}:
        fp.tree.map(passed_on, params)
    pipe.loss(placed(lambda w, i: w * scale if i == 3 else w), x)
    with pytest.raises(fp.Error, match="'1' and '3'"):
        pipe.loss(placed(lambda w, i: w * scale if i % 2 else w), x)


def share_a_gain_between_shards(world):
    pipe, whole, x = problem(world, 2, sharded=True)
    params, mine, one = pipe.shard(whole), x.chunk(2)[world.replica], torch.ones((), dtype=x.dtype)
    with pytest.raises(fp.Error, match="only its own process's part"):
        gains = fp.tree.map(lambda _: one.clone().requires_grad_(), params)
        pipe.loss(fp.tree.map(torch.mul, params, gains), mine)
    found = grad(lambda scale: pipe.loss(scaled(params, pipe.replicated(scale)), mine))(one)
    close(found, grad(lambda scale: plain(scaled(whole, scale), x))(one))


def pass_uneven_shards(world):
    """Each replica has one zero, from another leaf."""
    stage = fp.Stage(lambda p, _, x: fp.Sum((x + p[0].sum() + p[1]).sum()), "")
    pipe = fp.Pipeline([stage], fp.schedules.gpipe(1, 2), world, sharded=True)
    grads = grad(lambda p: pipe.loss(scaled(p, 1), torch.ones(2)))(pipe.shard([torch.zeros(3), torch.zeros(1)]))
    close(pipe.gather(grads), [torch.full((3,), 4.0), torch.full((1,), 4.0)])


@pytest.mark.multiprocess
def test_shards_of_one_leaf_share_what_is_not_cut_like_them():
    job(2).run(share_a_gain_between_shards, replicas=2)
    job(2).run(pass_uneven_shards, replicas=2)


def compute_two_parameters_from_one_that_is_tied(world):
    stages = [fp.Stage(layer, "0"), fp.Stage(lambda w, h, x: fp.Sum(layer(w, h, x).sum()), "0")]
    pipe, whole, x = problem(world, 2)
    (tied,) = fp.Pipeline(stages, pipe.schedule, world).shard(whole[:1])
    params = pipe.shard(whole)
    with pytest.raises(fp.Error, match="only its own process's part"):
        grad(lambda tied: pipe.loss(scaled(params, tied), x))(tied)


@pytest.mark.multiprocess
@pytest.mark.parametrize("replicas", [1, 2])
def test_so_are_several_that_are_each_behind_one_leaf(replicas):
    job(2 * replicas).run(share_tensors_behind_one_leaf_each, replicas=replicas)
    job(2).run(compute_two_parameters_from_one_that_is_tied)


def compute_from_what_was_made_of_own_tensors(world, folder, sharded):
    """All weights are alike."""
    pipe, whole, x = problem(world, 4, sharded=sharded)
    whole, optimizer = [torch.full_like(w, 0.1) for w in whole], fp.optim.sgd(0.0)
    own, mine = pipe.shard(whole), x.chunk(world.replicas)[world.replica]
    expected = grad(plain)(whole, x)
    pipe.save(folder, own)

    def check(compute, params):
        fresh = problem(world, 4, sharded=sharded)[0]
        close(pipe.gather(grad(lambda p: fresh.loss(compute(p), mine))(params)), expected)

    check(lambda p: fp.tree.map(torch.add, own, p), fp.tree.map(torch.zeros_like, own))
    check(lambda p: scaled(p, 1), optimizer.update(own, optimizer.init(own), own)[0])
    check(lambda p: scaled(p, 1), pipe.load(folder, pipe.shard([w.to("meta") for w in whole])))
    for compute in lambda p: p, lambda p: fp.tree.map(lambda leaf: leaf.to(copy=True), p):
        check(compute, optree.tree_map(torch.clone, own))
        check(compute, [optree.tree_map(torch.clone, w) if index % 2 else w for index, w in enumerate(own)])
    if not sharded:
        zeros = fp.tree.map(lambda w: {"update": torch.zeros_like(w)}, own)
        updates = [zero["update"] if type(zero) is dict else zero for zero in zeros]
        check(lambda p: fp.tree.map(torch.add, own, p), updates)


@pytest.mark.multiprocess
@pytest.mark.parametrize("replicas", [1, 2])
def test_what_is_made_of_a_ranks_own_tensors_is_its_own(replicas, tmp_path):
    job(2 * replicas).run(
        compute_from_what_was_made_of_own_tensors, tmp_path / "saved", replicas > 1, replicas=replicas
    )


def compute_from_own_tensors(world, layers):
    """The tensors that begin alike are each process's own."""
    pipe, whole, x = problem(world, layers)
    down, gains = [randn(4, 2) for _ in whole], [torch.ones(4, dtype=x.dtype) for _ in whole]

    def weights(whole, down, up, gains):
        return fp.tree.map(lambda w, a, b, gain: (w + a @ b) * gain, whole, down, up, gains)

    def with_up(whole, down, gains):
        return whole, down, fp.tree.map(lambda a: torch.zeros_like(a.T), down), gains

    expected = grad(lambda trees: plain(weights(*trees), x))(with_up(whole, down, gains))
    found = grad(lambda trees: pipe.loss(weights(*trees), x))(with_up(*map(pipe.shard, (whole, down, gains))))
    close(pipe.gather(found), expected)


def split_initialised_tensors(world):
    """Each rank holds a gain and a bias in one tensor, and all begin alike."""
    stages = [
        fp.Stage(lambda p, _, x: x * p["gain"] + p["bias"], "0"),
        fp.Stage(lambda p, h, _: fp.Sum((h * p["gain"] + p["bias"]).sum()), "1"),
    ]
    pipe = fp.Pipeline(stages, fp.schedules.gpipe(2, 2), world)
    fused = pipe.init([torch.Size([2])] * 2, lambda _, tensor: tensor.fill_(1))

    def loss(fused):
        pairs = [pair.unbind() if torch.is_tensor(pair) else (pair, pair) for pair in fused]
        return pipe.loss([{"gain": gain, "bias": bias} for gain, bias in pairs], torch.ones(4))

    close(pipe.gather(grad(loss)(fused)), [torch.tensor([4.0, 4.0]), torch.tensor([8.0, 4.0])])


def share_a_source_between_replicas(world):
    pipe, whole, x = problem(world, 2)
    params, scale = pipe.shard(whole), torch.ones((), dtype=x.dtype)
    found = grad(lambda scale: pipe.loss(scaled(params, scale), x.chunk(2)[world.replica]))(scale)
    close(found, grad(lambda scale: plain(scaled(whole, scale), x))(scale))


@pytest.mark.multiprocess
def test_sources_that_get_their_whole_gradient_pass():
    for layers in (2, 4):
        job(2).run(compute_from_own_tensors, layers)
    job(2).run(split_initialised_tensors)
    job(2).run(share_a_source_between_replicas, replicas=2)


def train_a_module_before(world, summed):
    pipe, whole, x = problem(world, 2)
    params, before, x = pipe.shard(whole), nn.Linear(4, 4).double(), x.chunk(2)[world.replica]
    optimizer, weights = torch.optim.SGD(before.parameters(), 0.1), dict(before.named_parameters())
    for _ in range(3):
        optimizer.zero_grad()
        pipe.loss(
            params, functional_call(before, pipe.replicated(weights) if summed == "replicated" else weights, x)
        ).backward()
        for weight in weights.values() if summed == "by hand" else ():
            weight.grad = sum(world.exchange(weight.grad))
        optimizer.step()
    return before.weight.detach()


def train_a_shared_tensor(world):
    stage = fp.Stage(lambda _, __, batch: fp.Sum((batch["x"] * batch["gain"]).sum()))
    pipe, gain = fp.Pipeline([stage], fp.schedules.gpipe(1, 2), world), torch.ones(())
    for _ in range(2):
        x = torch.full((4,), float(world.replica))
        gain = gain - grad(lambda gain, x: pipe.loss({}, {"x": x, "gain": fp.Shared(gain)}))(gain, x)


def free_a_weight_after_its_forward(world):
    """As FSDP does."""
    pipe, whole, x = problem(world, 2)
    h = x + (weight := nn.Parameter(torch.zeros_like(x[0])))
    weight.untyped_storage().resize_(0)
    close(pipe.loss(pipe.shard(whole), h), plain(whole, x))


def attack_own_rows(world):
    pipe, whole, x = problem(world, 2)
    params, own = pipe.shard(whole), x.chunk(2)[world.replica]
    for change, cut in (
        (randn(6, 1).requires_grad_(), torch.clone),
        (randn(6, 4).requires_grad_(), lambda x: fp.Microbatches(x.chunk(2))),
        (nn.Parameter(randn(6, 4)), torch.clone),
    ):
        for _ in range(2):
            change.data += torch.autograd.grad(pipe.loss(params, cut(own + change)), change)[0]
    return change.detach()


@pytest.mark.multiprocess
def test_replicas_that_do_not_sum_the_gradients_before_the_pipeline_are_stopped():
    for outcomes in (
        job(2).attempt(train_a_module_before, None, replicas=2),
        job(2).attempt(train_a_shared_tensor, replicas=2),
    ):
        assert all("through pipe.replicated" in outcome.text for outcome in outcomes)
    close(*(job(2).run(train_a_module_before, summed, replicas=2) for summed in ("replicated", "by hand")))
    job(2).run(free_a_weight_after_its_forward, replicas=2)
    assert not torch.equal(*job(2).run(attack_own_rows, replicas=2))


def test_tree_map_compiles_into_one_graph():
    double = torch.compile(lambda tree: scaled(tree, 2), backend="eager", fullgraph=True)
    close(double({"w": torch.ones(2)}), {"w": torch.full((2,), 2.0)})


def test_a_graph_may_come_from_several_threads():
    """Each thread numbers its nodes from zero."""

    def on_a_new_thread(fn):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(fn).result()

    source = torch.ones(()).requires_grad_()
    h = on_a_new_thread(lambda: source.sin().sin().sin())
    assert sources_of({3: on_a_new_thread(h.cos)}) == [(source, [3])]


def test_an_optimizer_of_what_was_computed_before_shard_is_stopped():
    with fp.local(2) as world:
        pipe, whole, x = problem(world, 2)
        scale = nn.Parameter(torch.ones((), dtype=x.dtype))
        params = pipe.shard(scaled(whole, scale))
        pipe.loss(params, x).backward()
        with pytest.raises(fp.Error, match="computed from"):
            torch.optim.SGD([scale], 0.1).step()


@pytest.mark.parametrize("method", ["__call__", "loss"])
@pytest.mark.parametrize("penalty", [0, 1])
def test_the_zeros_that_torch_func_gives_a_frozen_leaf_do_not_decay_it(method, penalty):
    stage = fp.Stage(lambda p, _, x: fp.Sum((x * p["base"] * p["gain"] * p["w"]).sum()), "", frozen=["base", "gain"])
    params, optimizer = {"base": randn(3), "gain": randn(), "w": randn(3)}, fp.optim.adamw(0.1, weight_decay=0.5)
    with fp.local(1) as world:
        call = getattr(fp.Pipeline([stage], fp.schedules.gpipe(1, 2), world), method)
        grads = grad(lambda p: call(fp.tree.map(torch.Tensor.float, p), torch.ones(4, 3)) + penalty * p["gain"])(params)
    new, _ = optimizer.update(fp.tree.map(lambda g: g / 2, grads), optimizer.init(params), params)
    assert [name for name in params if not torch.equal(new[name], params[name])] == ["gain"] * penalty + ["w"]


def test_nor_a_frozen_layer_that_is_a_view_of_a_stack():
    torch.manual_seed(0)
    stacked, x, optimizer = randn(2, 3), randn(4, 3), fp.optim.sgd(0.1, weight_decay=0.5)
    stage = fp.Stage(lambda p, _, x: fp.Sum((x * p[0] * p[1]).sum()), "", frozen=["0"])
    params = fp.tree.unstack(stacked)
    with fp.local(1) as world:
        grads = grad(fp.Pipeline([stage], fp.schedules.gpipe(1, 2), world).loss)(params, x)
    new, _ = optimizer.update(grads, optimizer.init(params), params)
    torch.testing.assert_close(new, [stacked[0], 0.95 * stacked[1] - 0.1 * stacked[0] * x.sum(0)])


@pytest.mark.parametrize("by_autograd", [False, True])
@pytest.mark.parametrize(
    ("compute", "expected"),
    [(lambda w: [w, w.detach()], 0.75), (lambda w: [w, w], 0.75), (lambda w: [w.detach(), w.double()], 1)],
    ids=["beside a frozen view", "beside itself", "through a frozen cast"],
)
def test_a_tensor_is_frozen_if_all_that_comes_from_it_is(compute, expected, by_autograd):
    def objective(w):
        return pipe.loss(compute(w), torch.zeros(2))

    stage = fp.Stage(lambda p, _, x: fp.Sum((x * p[0] * p[1]).sum()), "", frozen=["1"])
    w, optimizer = torch.ones(1, requires_grad=by_autograd), fp.optim.sgd(0.25, weight_decay=1)
    with fp.local(1) as world:
        pipe = fp.Pipeline([stage], fp.schedules.gpipe(1, 2), world)
        zeros = torch.autograd.grad(objective(w), w, materialize_grads=True)[0] if by_autograd else grad(objective)(w)
    assert optimizer.update(zeros, optimizer.init(w), w)[0] == expected


def test_a_frozen_first_layer_stays_so_beside_its_trained_stack():
    """The layer and the stack begin at one address."""
    layers, optimizer = torch.ones(2, 1, requires_grad=True).unbind(), fp.optim.sgd(0.25, weight_decay=1)
    stage = fp.Stage(lambda p, _, x: fp.Sum((x * p[0] * p[1]).sum()), "", frozen=["0"])
    with fp.local(1) as world:
        loss = fp.Pipeline([stage], fp.schedules.gpipe(1, 2), world).loss(layers, torch.ones(2))
        grads = torch.autograd.grad(loss, layers, materialize_grads=True)
    params = fp.tree.map(torch.detach, layers)
    assert optimizer.update(grads, optimizer.init(params), params)[0] == (1, 0.25)
