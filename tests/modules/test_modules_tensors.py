"""A module's buffers are leaves, and its parameters keep their class, attributes and hooks."""

import copy
from pathlib import Path

import pytest
import torch
from launch import job
from module_checks import assert_same_grads, check, piped
from safetensors.torch import save_file
from test_modules import CUTS, Block, Net, batches, chain, loss_fn
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import fpipe as fp

RELEASED = Path(__file__).parents[1] / "fixtures" / "checkpoint-v1-module"


class Shifted(nn.Linear):
    def __init__(self, kind="saved"):
        super().__init__(4, 4)
        if kind == "attribute":
            self.shift = torch.randn(4)
        else:
            self.register_buffer("shift", torch.randn(4), persistent=kind == "saved")
        self.register_buffer("order", torch.tensor([3, 1, 0, 2]))

    def forward(self, x):
        return super().forward(x)[:, self.order] + self.shift


def shifted(seed, kind="saved"):
    torch.manual_seed(seed)
    return nn.Sequential(Shifted(kind), Shifted(kind))


def pipeline(module, world, **options):
    split = fp.from_module(module, loss_fn, batches()[0])
    return split, fp.Pipeline(split.stages, fp.schedules.gpipe(world.size, 1), world, **options)


def value(module):
    loss = loss_fn(module, batches()[0])
    return (loss.total / loss.count).detach()


def check_buffers_are_shared_and_saved(world, folder, sharded):
    split, pipe = pipeline(shifted(seed=world.replica), world, sharded=sharded)
    params = pipe.shard(split.params)
    torch.testing.assert_close(pipe.apply(params, batches()[0]), value(shifted(0)))
    pipe.save(folder, params)
    split, pipe = pipeline(shifted(seed=7), world, sharded=sharded)
    torch.testing.assert_close(pipe.apply(pipe.load(folder, pipe.shard(split.params)), batches()[0]), value(shifted(0)))


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.multiprocess
def test_replicas_share_saved_buffers_and_checkpoints_keep_them(tmp_path, sharded):
    job(4).run(check_buffers_are_shared_and_saved, tmp_path, sharded, replicas=2)


def shard_parameters_alone(world, kind):
    module = shifted(world.process, kind)
    pipeline(module, world)[1].shard(dict(module.named_parameters()))


@pytest.mark.parametrize("kind", ["saved", "unsaved", "attribute"])
@pytest.mark.multiprocess
def test_a_tensor_outside_the_tree_must_be_equal_where_it_is_read(kind):
    for raised in job(2).attempt(shard_parameters_alone, kind, replicas=2):
        assert issubclass(raised.kind, fp.Error)
        assert "'0.shift' differs between processes" in raised.text
    job(2).run(shard_parameters_alone, kind)


def test_a_tree_without_the_buffers_uses_the_modules_own_and_a_sparse_one_is_no_leaf():
    module = Net(lambda m, x: chain(m, (m.graph @ x.T).T), b=Shifted())
    module.register_buffer("graph", torch.eye(4).flip(0).to_sparse())
    split = check(module, loss_fn, batches(), CUTS)
    assert split.params.keys() == module.state_dict().keys() - {"graph"}
    expected = piped(split, batches())[0]
    del split.params["b.shift"], split.params["b.order"]
    assert piped(split, batches())[0] == expected


@pytest.mark.parametrize("empty", [lambda: torch.device("cpu"), fp.meta_parameters])
def test_a_run_that_was_saved_before_buffers_were_leaves_resumes(empty):
    """The fixture is one AdamW step from `shifted(0)`, with a rate of 0.1, saved by version 0.1.0."""
    oracle = shifted(0)
    reference = torch.optim.AdamW(oracle.parameters(), 0.1, weight_decay=0)
    for _ in range(2):
        reference.zero_grad()
        loss = loss_fn(oracle, batches()[0])
        (loss.total / loss.count).backward()
        reference.step()
    module = shifted(0)
    with empty():
        for layer in module:
            layer.weight = nn.Parameter(torch.zeros(4, 4))
    with fp.local(2) as world:
        (split, pipe), optimizer = pipeline(module, world), fp.optim.adamw(0.1, weight_decay=0)
        like = pipe.shard(split.params)
        run = pipe.load(RELEASED, {"params": like, "opt": optimizer.init(like)})
        params, _ = optimizer.update(pipe.value_and_grad(run["params"], batches()[0])[1], run["opt"], run["params"])
    torch.testing.assert_close(params, dict(oracle.state_dict()))


def initialised(make, tensors, folder, source=(), empty=fp.meta_parameters, **options):
    save_file({name: x.clone() for name, x in tensors.items()}, folder / "model.safetensors")
    with empty():
        module = make()
    with fp.local(2) as world:
        split, pipe = pipeline(module, world)
        return pipe.apply(pipe.init(split.params, [folder, *source], **options), batches()[0])


def tied():
    module = shifted(0)
    module[1].weight = module[0].weight
    return module


def zeros(path, tensor):
    tensor.zero_()


def without(tensors, name):
    return {key: x for key, x in tensors.items() if key != name}


@pytest.mark.parametrize("empty", [fp.meta_parameters, lambda: torch.device("meta")])
def test_init_reads_saved_buffers(tmp_path, empty):
    found = initialised(lambda: shifted(1), shifted(0).state_dict(), tmp_path, empty=empty)
    torch.testing.assert_close(found, value(shifted(0)))


@pytest.mark.parametrize("dropped", ["0.weight", "1.weight", None])
def test_init_finds_a_tied_weight_under_any_of_its_names(tmp_path, dropped):
    torch.testing.assert_close(initialised(tied, without(tied().state_dict(), dropped), tmp_path), value(tied()))


def test_init_makes_up_only_what_no_unused_tensor_could_be(tmp_path):
    expected, saved = shifted(0), without(shifted(0).state_dict(), "1.shift")
    expected[1].bias.data.zero_()
    found = initialised(lambda: shifted(0), saved, tmp_path, [zeros], lambda: torch.device("cpu"), ignore="1.b*")
    torch.testing.assert_close(found, value(expected))


SAVED = dict(shifted(0).state_dict())
EIGHT_BITS = SAVED | {"0.weight": SAVED["0.weight"].to(torch.float8_e4m3fn)}
MISSED = without(SAVED, "1.bias") | {"1.beta": SAVED["1.bias"]}


@pytest.mark.parametrize(
    ("make", "tensors", "options", "message"),
    [
        (tied, SAVED, {}, r"'0\.weight' is tied here, but the files have other values for '1\.weight'"),
        (None, EIGHT_BITS | {"0.weight_scale_inv": torch.ones(1)}, {}, r"'0\.weight_scale_inv', which may be its"),
        (None, EIGHT_BITS | {"scales.0": torch.ones(1)}, {}, r"'scales\.0', which may be its scale"),
        (None, SAVED | {"0.weight_scale": torch.ones(1)}, {}, "may be its scale"),
        (None, MISSED, {"source": [zeros]}, r"(?s)'1\.bias' is missing, and would be made up.*'1\.beta' is unused"),
        (None, MISSED, {"source": [zeros], "rename": {name: name for name in SAVED}.get}, r"'1\.beta' is unused"),
        (None, without(SAVED, "1.shift"), {}, r"(?s)\[files, initialiser\].*'1\.shift' is missing"),
    ],
)
def test_init_refuses_to_lose_or_invent_values(tmp_path, make, tensors, options, message):
    with pytest.raises(fp.Error, match=message):
        initialised(make or (lambda: shifted(0)), tensors, tmp_path, **options)


def test_init_loads_state_beside_the_parameters_or_says_so(tmp_path):
    def make():
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

    trained = make()
    with fp.local(2) as world:
        split, pipe = pipeline(make(), world)
        save_file(trained.state_dict(), tmp_path / "model.safetensors")
        assert torch.equal(pipe.init(split.params, tmp_path)["0.bias"], trained[0].bias)  # the state is as it was built
        trained(batches()[0]["x"])
        save_file(trained.state_dict(), tmp_path / "model.safetensors")
        with pytest.raises(fp.Error, match=r"would keep the value.*pipe\.init\(\(split\.params, split\.state\)"):
            pipe.init(split.params, tmp_path)
        params, state = pipe.init((split.params, split.state), tmp_path)
    torch.testing.assert_close(params | state, dict(trained.state_dict()))


class Scaled(nn.Parameter):
    def factor(self):
        return self.base * 2


class Doubling(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        return result * 2 if func is nn.functional.linear else result


class Curious(nn.Linear):
    def forward(self, x):
        factor = self.weight.factor() if isinstance(self.weight, Scaled) else getattr(self.weight, "base", 1.0)
        return super().forward(x) * factor * (2 if isinstance(self.bias, nn.Parameter) else 5)


def with_class(cls, body=chain):
    module = Net(body, b=Curious(4, 4))
    weight = module.b.weight = cls(module.b.weight.detach())
    weight.base = 1.5
    return module


def with_hooks():
    module = Net(chain)
    module.d.weight = weight = module.a.weight
    weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    weight.register_hook(lambda grad: grad + 0.1 * weight.data)
    module.b.bias.register_hook(lambda grad: None)
    module.c.bias.register_hook(lambda grad: grad * (torch.arange(4) < 2))
    return module


def one_backward(module):
    """The oracle. A deep copy would drop the attributes and the hooks."""
    losses = [loss_fn(module, batch) for batch in batches()]
    (sum(loss.total for loss in losses) / sum(loss.count for loss in losses)).backward()
    return {name: param.grad for name, param in module.named_parameters()}


PARAMETERS = {
    "an attribute": lambda: with_class(nn.Parameter),
    "a subclass": lambda: with_class(Scaled, lambda m, x: chain(m, x * m.b.weight.factor()) * m.b.weight.factor()),
    "__torch_function__": lambda: with_class(Doubling),
    "the exact class": lambda: Net(chain, b=Block(lambda self, y: y * (type(self.weight) is nn.Parameter))),
    "hooks": with_hooks,
}


@pytest.mark.parametrize("name", PARAMETERS)
@pytest.mark.parametrize("meta", [False, True])
def test_parameters_keep_their_class_attributes_and_hooks(name, meta):
    with fp.meta_parameters() if meta else torch.device("cpu"):
        module = PARAMETERS[name]()
    oracle = PARAMETERS[name]()
    oracle.b.weight.data.mul_(0.5), oracle.a.weight.data.add_(0.1)  # as if trained for a while
    split = fp.from_module(module, loss_fn, batches()[0], cuts=CUTS)
    split.params.update({key: param.data.as_subclass(torch.Tensor) for key, param in oracle.named_parameters()})
    expected = one_backward(oracle)
    assert_same_grads(piped(split, batches())[1], expected)
    assert_same_grads(piped(split, batches(), "zbv")[1], expected)
    assert not any(vars(leaf) for leaf in split.params.values())


def test_hooks_run_once_under_loss_and_sequential_and_are_refused_where_they_cannot_run():
    module, expected = with_hooks(), one_backward(with_hooks())
    split, batch = fp.from_module(module, loss_fn, batches()[0], cuts=CUTS), fp.Microbatches(batches())
    assert_same_grads(fp.sequential(split.stages, split.params, batch)[1], expected)
    with fp.local(2) as world:
        pipe = fp.Pipeline(split.stages, fp.schedules.zbv(2, 4), world)
        for params in (dict(module.named_parameters()), dict(copy.deepcopy(module).named_parameters())):
            pipe.loss(params, batch).backward()
            assert_same_grads({name: param.grad for name, param in params.items()}, expected)
        module.b.weight.register_hook(lambda grad: grad * module.c.weight)
        pipe = fp.Pipeline(fp.from_module(module, loss_fn, batch, cuts=CUTS).stages, pipe.schedule, world)
        with pytest.raises(fp.Error, match=r"hook of 'b\.weight' reads the parameter 'c\.weight'"):
            pipe.value_and_grad(split.params, batch)
    with fp.local(2, replicas=2) as world, pytest.raises(fp.Error, match=r"'a\.weight' has a hook.*sharded=True"):
        fp.Pipeline(split.stages, fp.schedules.zbv(2, 2), world, sharded=True)
    module.c.weight.register_post_accumulate_grad_hook(print)
    with pytest.raises(fp.Error, match=r"'c\.weight' has a hook from register_post_accumulate"):
        fp.from_module(module, loss_fn, batch, cuts=CUTS)


def test_tensors_that_wrap_others_are_distinct_leaves():
    params = {name: TwoTensor(torch.full((2,), at), torch.zeros(2)) for name, at in (("a", 1.0), ("b", 2.0))}
    with fp.local(2) as world:
        pipe = fp.Pipeline([fp.Stage(print, "a"), fp.Stage(print, "b")], fp.schedules.gpipe(2, 1), world)
        assert [leaf.a[0] for leaf in pipe.shard(params).values()] == [1, 2]
        with pytest.raises(fp.Error, match="are one tensor"):
            pipe.shard(params | {"b": params["a"]})


def test_buffers_that_change_their_shape_are_state():
    class Growing(nn.Linear):
        def forward(self, x):
            self.seen.data = torch.cat([self.seen, x.detach().sum()[None]])
            return super().forward(x)

    layer = Growing(4, 4)
    layer.register_buffer("seen", torch.zeros(2))
    assert list(check(Net(chain, b=layer), loss_fn, batches(), CUTS).state) == ["b.seen"]


def check_hooks_follow_shard(world):
    def hooked():
        torch.manual_seed(0)
        params = {name: nn.Parameter(torch.randn(4, 4)) for name in "ab"}
        params["a"].register_hook(lambda grad: grad.clamp(-0.1, 0.1) + params["a"].detach())
        params["b"].register_post_accumulate_grad_hook(lambda leaf: setattr(leaf, "grad", leaf.grad * 2))
        return params

    stages = [fp.Stage(lambda w, _, x: x @ w, "a"), fp.Stage(lambda w, h, _: fp.Sum((h @ w).square().sum()), "b")]
    pipe, x, oracle = fp.Pipeline(stages, fp.schedules.gpipe(2, 2), world), torch.eye(4), hooked()
    params = pipe.shard(hooked())
    own = {name: leaf for name, leaf in params.items() if isinstance(leaf, torch.Tensor)}
    for leaf in (*oracle.values(), *own.values()):
        leaf.data.mul_(0.5)  # as an optimizer would
    (x @ oracle["a"] @ oracle["b"]).square().sum().backward()
    pipe.loss(params, x).backward()
    torch.testing.assert_close([leaf.grad for leaf in own.values()], [oracle[name].grad for name in own])


@pytest.mark.multiprocess
def test_the_leaves_that_shard_returns_keep_their_hooks():
    with fp.local(2) as world:
        check_hooks_follow_shard(world)
        module = with_hooks()
        pipe = fp.Pipeline(
            fp.from_module(module, loss_fn, batches()[0], cuts=CUTS).stages, fp.schedules.zbv(2, 4), world
        )
        params = pipe.shard(dict(module.named_parameters()))
        pipe.loss(params, fp.Microbatches(batches())).backward()
        assert_same_grads({name: leaf.grad for name, leaf in params.items()}, one_backward(with_hooks()))
    job(2).run(check_hooks_follow_shard)


@pytest.mark.parametrize("view", [lambda w: w.data, lambda w: w.T, lambda w: nn.Buffer(w.data[1:2], persistent=False)])
def test_a_kept_view_of_a_parameter_is_refused_where_it_is_read(view):
    def make(body):
        layer = Block(body)
        layer.kept = view(layer.weight)
        return Net(chain, b=layer)

    fp.from_module(make(lambda _, y: y), loss_fn, batches()[0], cuts=CUTS)
    with pytest.raises(fp.Error, match=r"kept view of 'b\.weight'"):
        fp.from_module(make(lambda self, y: y * self.kept[0]), loss_fn, batches()[0], cuts=CUTS)


def test_tensors_side_by_side_in_one_block_are_no_views():
    module, block = Net(chain, b=Shifted()), torch.randn(8)
    module.b.bias.data, module.b.shift = block[:4], block[4:]
    check(module, loss_fn, batches(), CUTS)
