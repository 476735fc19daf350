"""`pipe(...)` is a function like any other: autograd and `torch.func` give what they give without a pipeline."""

import dataclasses
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from launch import job
from models import close, randn
from torch import nn
from torch.func import functional_call, grad, jacrev, vjp, vmap

import fpipe as fp
from fpipe.core.keys import derive


def first(p, _, batch):
    return F.dropout(batch["x"] @ p, batch.get("dropout", 0.0)).tanh() * batch["gain"]


def middle(p, h, batch):
    return h + (h @ p).tanh()


def last(p, h, batch):
    y, weight = h @ p + batch["x"], batch["x"][:, 0].sigmoid()
    return {
        "rows": fp.Concat(y),
        "terms": fp.Mean(y.square().sum(), len(y)) + 2 * fp.Sum(y.sum()),
        "weighted": fp.Mean(weight @ y, weight.sum()),
        "top": fp.Max(y.amax(0)),
        "least": fp.Min(y.min()),
        "signs": fp.Concat(y > 0),
    }


def problem(rows=8, **options):
    torch.manual_seed(0)
    stages = [fp.Stage(fn, path, **options) for fn, path in zip((first, middle, middle, last), "abca", strict=True)]
    return stages, {name: randn(4, 4) / 2 for name in "abc"}, randn(rows, 4), randn(4)


def plain(params, x, gain, masks=1):
    h = (x @ params["a"] * masks).tanh() * gain
    y, weight = middle(params["c"], middle(params["b"], h, None), None) @ params["a"] + x, x[:, 0].sigmoid()
    terms, weighted = y.square().sum() / len(y) + 2 * y.sum(), weight @ y / weight.sum()
    return {"rows": y, "terms": terms, "weighted": weighted, "top": y.amax(0), "least": y.min(), "signs": y > 0}


def objective(out):
    labels = torch.arange(len(out["rows"]), device=out["rows"].device).flip(0)
    contrast = F.cross_entropy(out["rows"] @ out["rows"].T / 9, labels)
    return contrast + (out["terms"] / 9).sin() + (out["weighted"] * out["top"]).sum() + out["least"].exp()


def own(world, x):
    return x if world.processes == 1 else x.chunk(world.replicas)[world.replica]


def check_every_reducer(world, name="zbv", remat=False, **options):
    stages, params, x, gain = problem(remat=remat)
    pipe = fp.Pipeline(stages, fp.schedules.BY_NAME[name](world.size, 3), world, **options)

    def piped(params, x, gain):
        return pipe(params, {"x": x, "gain": fp.Shared(pipe.replicated(gain))})

    expected = grad(lambda *args: objective(plain(*args)), (0, 1, 2))(params, x, gain)
    expected = expected[0], own(world, expected[1]), expected[2]
    args = pipe.shard(params), own(world, x), gain
    close(piped(*args), plain(params, x, gain))
    found = grad(lambda *args: objective(piped(*args)), (0, 1, 2))(*args)
    close((pipe.gather(found[0]), *found[1:]), expected)
    args = fp.tree.map(lambda leaf: leaf.clone().requires_grad_(), args)
    objective(piped(*args)).backward()
    found = fp.tree.map(lambda leaf: leaf.grad, args)
    close((pipe.gather(found[0]), *found[1:]), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{"name": "one_f_one_b", "remat": True}, {"jit": True}, {"sharded": True}])
def test_every_reducer_by_the_parameters_and_the_batch(options):
    with fp.local(2, replicas=2) as world:
        check_every_reducer(world, **options)


def masks_of(key, world, rows, microbatches):
    """Dropout's masks in stage 0, as the docs define them."""
    masks = []
    with torch.random.fork_rng([]):
        for replica in range(world.replicas):
            for microbatch in range(microbatches):
                torch.manual_seed(derive(key, replica, microbatch, 0))
                masks.append(F.dropout(torch.ones(rows // world.replicas // microbatches, 4).double(), 0.5))
    return torch.cat(masks)


def check_modules_around(world):
    stages, params, x, gain = problem()
    before, after = nn.Linear(4, 4).double(), nn.Linear(4, 4).double()
    pipe = fp.Pipeline(stages, fp.schedules.zbv(world.size, 2), world, sharded=True)
    outer = [*before.parameters(), *after.parameters()]
    whole = fp.tree.map(torch.Tensor.requires_grad_, params)
    out = plain(whole, before(x), gain, masks_of(7, world, len(x), 2))
    expected = torch.autograd.grad(objective(out | {"rows": after(out["rows"])}), [*outer, *fp.tree.leaves(whole)])

    params = pipe.shard(whole)
    h = functional_call(before, pipe.replicated(dict(before.named_parameters())), own(world, x))
    out = pipe(params, {"x": h, "gain": fp.Shared(gain), "dropout": 0.5}, key=7)
    objective(out | {"rows": after(out["rows"])}).backward()
    inner = pipe.gather(fp.tree.map(lambda leaf: leaf.grad, params))
    close([*(leaf.grad for leaf in outer), *fp.tree.leaves(inner)], list(expected))


def check_two_pipelines(world):
    stages, params, x, gain = problem()
    x = x[:4].repeat(2, 1)  # The replicas' own rows may be alike, as after a layer that starts at zero.
    lower = fp.Pipeline(stages, fp.schedules.zbv(world.size, 2), world)
    squares = fp.Stage(lambda p, h, _: fp.Mean((h @ p).square().sum(), len(h)), "b")
    upper = fp.Pipeline([fp.Stage(lambda p, _, x: x @ p, "a"), squares], fp.schedules.gpipe(world.size, 2), world)
    trees = params, {"a": randn(4, 4), "b": randn(4, 4)}
    expected = grad(lambda t: (plain(t[0], x, gain)["rows"] @ t[1]["a"] @ t[1]["b"]).square().sum() / len(x))(trees)
    trees, batch = (lower.shard(trees[0]), upper.shard(trees[1])), {"x": own(world, x), "gain": fp.Shared(gain)}
    for second in (upper, upper.loss):
        found = grad(lambda t: second(t[1], own(world, lower(t[0], batch)["rows"])))(trees)  # noqa: B023
        close(lower.gather(found), expected)
    if world.replicas > 1:
        with pytest.raises(fp.Error, match="its own rows"):
            grad(lambda t: upper(t[1], lower(t[0], batch)["rows"]))(trees)

        def local_loss(params, through):
            rows = through(lower(params, batch)["rows"])
            return (own(world, rows) @ rows.T).sin().sum()

        with pytest.raises(fp.Error, match="replicas disagree on the loss"):
            grad(local_loss)(trees[0], lambda rows: rows)
        expected = grad(lambda p: ((rows := plain(p, x, gain)["rows"]) @ rows.T).sin().sum())(params)
        close(lower.gather(grad(local_loss)(trees[0], lower.replicated)), expected)


def check_a_result_that_is_penalised_and_passed_on(world):
    stages, params, x, gain = problem()
    encoder = fp.Pipeline(stages, fp.schedules.zbv(world.size, 2), world)
    squares = [fp.Stage(lambda _, __, x: x.square()), fp.Stage(lambda _, h, x: fp.Sum(h.sum()))]
    decoder = fp.Pipeline(squares, fp.schedules.gpipe(world.size, 2), world)

    def loss(params, through):
        rows = encoder(params, {"x": own(world, x), "gain": fp.Shared(gain)})["rows"]
        return decoder.loss({}, own(world, through(rows))) + rows.sin().sum()

    with pytest.raises(fp.Error, match="Leave the terms that all replicas have alike"):
        grad(loss)(encoder.shard(params), lambda rows: rows)
    expected = grad(lambda p: ((rows := plain(p, x, gain)["rows"]).square() + rows.sin()).sum())(params)
    close(encoder.gather(grad(loss)(encoder.shard(params), encoder.replicated)), expected)


def check_one_clipping_around_two_pipelines(world):
    stages, params, _, _ = problem()
    lower = fp.Pipeline(stages, fp.schedules.zbv(world.size, 2), world, sharded=True)
    upper = fp.Pipeline(stages, fp.schedules.gpipe(world.size, 2), world)
    whole = {"lower": params, "upper": fp.tree.map(torch.cos, params), "after": [randn(4).float(), randn(2)]}
    tree = whole | {"lower": lower.shard(whole["lower"]), "upper": upper.shard(whole["upper"])}
    norm = torch.cat([x.flatten() for x in fp.tree.leaves(whole)]).norm()
    optimizer = fp.optim.sgd(1.0, clip=0.5, norm=lower.global_norm)
    new, _ = optimizer.update(tree, optimizer.init(tree), tree)
    close(lower.gather(new), fp.tree.map(lambda x: x - 0.5 * x / norm, whole), 1e-6)
    assert lower.global_norm([torch.tensor(torch.nan if world.process == 1 else 1.0)]).isnan()
    with pytest.raises(fp.Error, match="not a list of this rank's leaves"):
        lower.global_norm(fp.tree.leaves(tree["upper"]))


def check_idle_replica(world):
    stages, params, x, gain = problem()
    pipe = fp.Pipeline(stages, fp.schedules.zb_h1(world.size, 2), world)

    def piped(params, gain):
        return objective(pipe(params, {"x": x[:0] if world.replica else x, "gain": fp.Shared(pipe.replicated(gain))}))

    found = grad(piped, (0, 1))(pipe.shard(params), gain)
    close(pipe.gather(found), grad(lambda params, gain: objective(plain(params, x, gain)), (0, 1))(params, gain))


def check_ranks_that_differ(world):
    stages, params, x, gain = problem()
    pipe = fp.Pipeline(stages, fp.schedules.gpipe(2, 2), world)
    expected = grad(lambda x: objective(plain(params, x, gain)))(x)
    params, leaf = pipe.shard(params), x.clone().requires_grad_(world.rank == 1)
    batch = {"x": leaf, "gain": fp.Shared(gain)}
    objective(pipe(params, batch)).backward()
    close(leaf.grad, expected if world.rank else None)
    for outer in ({}, {"scale": W}):  # Rank 0 holds no leaf, or only one that comes after the call.
        with pytest.raises(fp.Error, match="no leaf of this call that rank 0 holds"):
            grad(lambda t: objective(pipe(params | {"c": t["c"]}, batch)) * t.get("scale", 1))(
                {"c": params["c"]} | outer
            )
    with pytest.raises(fp.Error, match="disagree on the loss"):
        (objective(pipe(params, batch)) * (1 + world.rank)).backward()
    loss = objective(pipe(params, batch))
    if world.rank:
        params["c"].add_(0)
    with pytest.raises(fp.Error, match="changed the parameters at 'c' in place"):
        loss.backward()
    loss = objective(pipe(params, batch))
    with pytest.raises(fp.Error, match="disagree on the call"):
        loss.backward() if world.rank else pipe(params, batch)


def check_vmap(world):
    stages, params, x, gain = problem()
    pipe = fp.Pipeline(stages, fp.schedules.zbv(world.size, 2), world)
    mine, xs = pipe.shard(params), torch.stack([x, x.cos()], 1)
    ensemble = fp.tree.map(lambda leaf: torch.stack([leaf, leaf.T]), params)

    def piped(params, x, gain):
        return pipe(params, {"x": x, "gain": fp.Shared(gain)})

    def transforms(f, params):
        def loss(params, x):
            return objective(f(params, x, gain))

        yield vmap(f, (None, 1, None))(params, xs, gain)
        yield vmap(grad(loss, (0, 1)), (None, 1))(params, xs)
        yield grad(lambda p: vmap(loss, (None, 1))(p, xs).prod())(params)
        yield vmap(jacrev(lambda x: f(params, x, gain)["top"][:2]), 1)(xs)

    close(pipe.gather(list(transforms(piped, mine))), list(transforms(plain, params)))
    members = pipe.shard(ensemble)
    close(vmap(piped, (0, None, None))(members, x, gain), vmap(plain, (0, None, None))(ensemble, x, gain))


def check_clip(world):
    from transformers import CLIPConfig, CLIPModel

    torch.manual_seed(0)
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = tower | {"vocab_size": 20, "bos_token_id": 0, "eos_token_id": 19, "pad_token_id": 1}
    config = CLIPConfig(text_config=text, vision_config=tower | {"image_size": 8, "patch_size": 4}, projection_dim=4)
    model = CLIPModel(config).double()
    batch = {"input_ids": torch.randint(20, (8, 5)), "pixel_values": randn(8, 3, 8, 8).requires_grad_()}
    model.visual_projection.register_forward_hook(lambda _, args, y: F.dropout(y, 0.5))

    def embed(model, batch):
        out = model(**batch)
        scale = model.logit_scale.exp()
        return fp.Concat({"text": out.text_embeds * scale, "image": out.image_embeds})

    split = fp.from_module(model, embed, fp.tree.map(lambda x: x[:2].detach(), batch), cuts=["text_model"])
    pipe = fp.Pipeline(split.stages, fp.schedules.zb_h1(world.size, 2), world)
    params = pipe.shard(split.params | dict(model.named_parameters()))
    mine = fp.tree.map(lambda x: own(world, x.detach()).requires_grad_(x.requires_grad), batch)
    out = pipe(params, mine, key=3)
    logits, labels = out["text"] @ out["image"].T, torch.arange(8)
    loss = (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2
    loss.backward()

    model.visual_projection._forward_hooks.clear()
    kept = out["image"].detach() != 0
    assert kept.any() and not kept.all()
    model.visual_projection.register_forward_hook(lambda _, args, y: 2 * y * kept)
    expected = model(**batch, return_loss=True).loss
    expected.backward()
    grads = pipe.gather({name: fp.tree.map(lambda x: x.grad, params[name]) for name, _ in model.named_parameters()})
    close((loss, grads), (expected, {name: leaf.grad for name, leaf in model.named_parameters()}), 1e-6)
    close(mine["pixel_values"].grad, own(world, batch["pixel_values"].grad), 1e-6)


@pytest.mark.multiprocess
@pytest.mark.parametrize("check", [check_modules_around, check_clip])
def test_on_two_ranks_and_on_two_by_two(check):
    job(2).run(check)
    job(4).run(check, replicas=2)


@pytest.mark.multiprocess
@pytest.mark.parametrize(
    "check",
    [
        check_every_reducer,
        check_two_pipelines,
        check_a_result_that_is_penalised_and_passed_on,
        check_one_clipping_around_two_pipelines,
        check_idle_replica,
    ],
)
def test_on_two_by_two(check):
    job(4).run(check, replicas=2)


@pytest.mark.multiprocess
@pytest.mark.parametrize("check", [check_ranks_that_differ, check_vmap])
def test_on_two_ranks(check):
    job(2).run(check)


@pytest.mark.parametrize("options", [{}, {"jit": True}, {"remat": True}])
def test_microbatches_with_parents(options):
    def scan(w, _, x, past):
        h = (x @ w).cumsum(0) + (0 if past is None else past)
        return h.tanh(), h[-1]

    def whole(w, pieces):
        chains = [(torch.cat([pieces[0], piece]) @ w).cumsum(0).tanh() for piece in pieces[1:]]
        return torch.cat([chains[0], chains[1][2:]]).softmax(0)[:, 0].square().sum()

    torch.manual_seed(0)
    w, pieces = randn(4, 4), [randn(2, 4), randn(3, 4), randn(3, 4)]
    stages = [fp.Stage(scan, "w", carry=True, **options), fp.Stage(lambda _, h, x: fp.Concat(h))]
    with fp.local(2) as world:
        pipe = fp.Pipeline(stages, fp.schedules.zb_h1(2, 2), world)

        def piped(w, pieces):
            return pipe({"w": w}, fp.Microbatches(pieces, [None, 0, 0])).softmax(0)[:, 0].square().sum()

        close(grad(piped, (0, 1))(w, pieces), grad(whole, (0, 1))(w, pieces))


@pytest.fixture
def world():
    with fp.local(2) as world:
        yield world


def scaling(world, fn, **options):
    """A pipeline of `fn(w * x, x)`."""
    stages = [fp.Stage(lambda w, _, x: w * x, ""), fp.Stage(lambda _, h, *rest: fn(h, *rest), **options)]
    return fp.Pipeline(stages, fp.schedules.zb_h1(2, 2), world)


W, X = torch.tensor(2.0), torch.arange(4.0)


def test_the_backward_has_the_first_passs_state_random_numbers_and_modes(world):
    def noisy(h, x, steps):
        return fp.Concat((h[:, None] @ torch.rand(1, 1))[:, 0] * steps), steps + 1

    pipe, w = scaling(world, noisy, state=""), W.clone().requires_grad_()
    with torch.autocast("cpu"):
        out, steps = pipe(w, X, state=torch.tensor(1))
    out.sum().backward()
    assert steps == 3 and out.dtype is torch.bfloat16
    torch.testing.assert_close(w.grad * W, out.float().sum(), rtol=0.02, atol=0)
    same = vmap(lambda x: pipe(W, x, state=steps)[0], randomness="same")(X.expand(2, 4))
    assert torch.equal(*same) and not same.requires_grad


def test_vmap_over_keys(world):
    pipe = scaling(world, lambda h, x: fp.Sum((h * torch.rand(len(h))).sum()))
    expected = torch.stack([pipe.value_and_grad(W, X, key=key)[1] for key in range(2)])
    assert expected[0] != expected[1]
    for method in (pipe, pipe.loss):
        close(vmap(lambda key: grad(method)(W, X, key=key))(torch.arange(2)), expected, 1e-6)  # noqa: B023


def test_an_empty_mean_adds_nothing(world):
    pipe = scaling(world, lambda h, x: fp.Mean((h * (x > 1)).sum() / (n := (x > 1).sum()) * n, n))
    assert grad(pipe)(W, X) == 2.5


def test_a_change_before_the_backward_is_an_error(world):
    settings = {"factor": 1}
    pipe = scaling(world, lambda h, x: fp.Sum(h.sum() * settings["factor"]))
    x = X.clone()
    _, pull = vjp(lambda w: pipe(w, x), W)
    settings["factor"] = 2
    with pytest.raises(fp.Error, match="gave another result"):
        pull(torch.tensor(1.0))
    x.add_(0)
    with pytest.raises(fp.Error, match="changed the batch in place"):
        pull(torch.tensor(1.0))


def test_a_result_that_is_kept_holds_nothing_after_its_backward(world):
    pipe, w = scaling(world, lambda h, x: fp.Sum(h.sum())), W.clone().requires_grad_()
    for method in (pipe, pipe.loss):
        x = X.clone()
        loss, batch = method(w, x), weakref.ref(x)
        loss.backward(retain_graph=True)
        loss.backward()
        del x
        gc.collect(0)
        assert batch() is None
    assert w.grad == 24


def test_second_derivatives_are_refused_on_every_route(world):
    pipe, w = scaling(world, lambda h, x: fp.Sum(h.square().sum())), W.clone().requires_grad_()

    def adapted():
        return pipe.loss(w - pipe.value_and_grad(w, X)[1], X)

    def penalised(measure):
        penalty = measure(pipe.value_and_grad(w, X)[1])
        return pipe.loss(w, X) + penalty

    optimizer = fp.optim.sgd(0.1)
    state = optimizer.init(W)
    for route in (
        lambda: grad(grad(pipe))(W, X),
        lambda: jacrev(grad(pipe.loss), 1)(W, X),
        lambda: torch.autograd.grad(pipe(w, X), w, create_graph=True)[0].backward(),
        lambda: adapted().backward(),
        lambda: torch.autograd.grad(adapted(), w),
        lambda: penalised(pipe.global_norm).backward(),
        lambda: torch.autograd.grad(penalised(pipe.global_norm), w),
        lambda: torch.autograd.grad(penalised(pipe.gather), w),
        lambda: (pipe.loss(w, X) + pipe.global_norm(w)).backward(),
        lambda: (pipe.global_norm(new := w * 1) + pipe.loss(new, X)).backward(),
        lambda: (pipe.global_norm(w) + pipe.loss(w * 1, X)).backward(),
        lambda: grad(lambda w: pipe.loss(optimizer.update(grad(pipe.loss)(w, X), state, w)[0], X))(W),
    ):
        with pytest.raises(fp.Error, match="no second derivative"):
            route()
    with pytest.raises(fp.Error, match="forward-mode"):
        torch.func.hessian(pipe)(W, X)


def test_refusing_second_derivatives_costs_an_ordinary_loop_nothing(world):
    pipe, optimizer = scaling(world, lambda h, x: fp.Sum(h.sum())), fp.optim.sgd(0.1)
    assert not pipe.value_and_grad(W, X)[1].requires_grad
    w = W.clone().requires_grad_()
    grads, old = pipe.value_and_grad(w, X)[1], weakref.ref(w)
    w, _ = optimizer.update(grads, optimizer.init(w), w)
    assert old() is None
    for _ in range(2):  # by hand, with a graph
        before, grads = weakref.ref(grads.untyped_storage()), pipe.value_and_grad(w, X)[1]
        w = w - grads / (grads * grads).sqrt()
    assert before() is None
    with pytest.raises(fp.Error, match="no second derivative"):
        w.backward()


def test_a_logged_norm_does_not_keep_earlier_parameters(world):
    pipe, w, norms = scaling(world, lambda h, x: fp.Sum(h.sum())), W.clone().requires_grad_(), []
    first, sizes = weakref.ref(w.untyped_storage()), []
    for _ in range(3):
        sizes.append(pipe.global_norm(w))
        grads = pipe.value_and_grad(w, X)[1]
        norms.append(pipe.global_norm(grads))
        w = (w - grads).detach().requires_grad_()
    assert first() is None and norms == [6, 6, 6]


def test_a_logged_norm_does_not_keep_clipped_gradients(world):
    pipe, w = scaling(world, lambda h, x: fp.Sum(h.sum())), W.clone().requires_grad_()
    grads = pipe.value_and_grad(w, X)[1]
    memory, norm = weakref.ref(grads.untyped_storage()), pipe.global_norm(grads / pipe.global_norm(grads))
    del grads
    assert memory() is None and norm == 1


def test_a_batchs_gradient_that_overflows_from_the_estimated_count_is_computed_again(world):
    stages = [fp.Stage(lambda _, __, x: x * 999), fp.Stage(lambda _, h, x: fp.Mean(h.sum() * 999, (x > 0).sum()))]
    pipe = fp.Pipeline(stages, fp.schedules.one_f_one_b(2, 2), world)
    x = torch.tensor([1e-5] + [0] * 99 + [1e-5] * 100, dtype=torch.float16)
    torch.testing.assert_close(grad(pipe.loss, 1)({}, x), torch.full_like(x, 999 * 999 / 101), rtol=0.01, atol=0)


def test_what_cannot_be_mapped_is_refused(world):
    with pytest.raises(fp.Error, match=r"Use torch\.func\.jacrev"):
        torch.autograd.functional.jacobian(scaling(world, lambda h, x: fp.Concat(h)), (W, X), vectorize=True)
    with pytest.raises(fp.Error, match="only in their tensors"):
        vmap(scaling(world, lambda h, x: fp.Concat(x.tolist())), (None, 0))(W, torch.stack([X, -X]))


def test_loss_returns_its_metrics(world):
    pipe = scaling(world, lambda h, x: (fp.Mean(h.sum(), len(x)), {"top": fp.Max(h.max()), "low": fp.Min(len(x))}))
    grads, metrics = grad(pipe.loss, (0, 1), has_aux=True)(W, X[:3], metrics=True)
    close((grads, metrics), ((torch.tensor(1.0), W.expand(3) / 3), {"top": 2 * W, "low": torch.tensor(1)}), 1e-6)
    close(vmap(grad(pipe.loss), (None, 0))(W, X.view(2, 2)), torch.tensor([0.5, 2.5]))


@dataclasses.dataclass
class Layer:
    w: torch.Tensor
    b: torch.Tensor
    activation: str = dataclasses.field(default="tanh", metadata={"static": True})


def check_stacked_dataclasses(world):
    torch.manual_seed(0)
    stacked, x = Layer(randn(4, 3, 3), randn(4, 3)), randn(4, 3)

    def layer(p, h, x):
        return getattr(torch, p.activation)((x if h is None else h) @ p.w + p.b)

    def whole(w, b):
        h = None
        for i in range(4):
            h = layer(Layer(w[i], b[i]), h, x)
        return h.sum()

    stages = [*(fp.Stage(layer, str(i)) for i in range(4)), fp.Stage(lambda _, h, x: fp.Sum(h.sum()))]
    pipe = fp.Pipeline(stages, fp.schedules.gpipe(2, 2), world, frozen=["0.b"], cuts=[2], sharded=True)
    params = pipe.shard(fp.tree.unstack(stacked))
    assert sum(leaf.untyped_storage().nbytes() for leaf in fp.tree.leaves(params)) <= 14 * 8  # of 48 elements
    grads = pipe.value_and_grad(params, own(world, x))[1]
    new = fp.tree.stack(pipe.gather(fp.tree.map(torch.sub, params, grads)))
    dw, db = grad(whole, (0, 1))(stacked.w, stacked.b)
    db[0] = 0
    close([new.w, new.b, fp.tree.stack(pipe.gather(grads)).b], [stacked.w - dw, stacked.b - db, db])
    assert new.activation == fp.tree.map(torch.clone, pipe.gather(params))[3].activation == "tanh"
    for mistake, message in (
        (lambda: fp.tree.stack([Layer(x, x), Layer(x, x, "sin")]), "differ in the static field 'activation'"),
        (lambda: fp.tree.stack(params), "pipe.gather first"),
        (lambda: fp.tree.map(torch.add, params, params[1:]), "only some have a leaf at '3.activation'"),
        (lambda: fp.tree.unstack(Layer(x, x.T)), "the same first size"),
    ):
        with pytest.raises(fp.Error, match=message):
            mistake()


@pytest.mark.multiprocess
def test_stacked_layers_in_dataclasses_with_a_frozen_leaf():
    job(4).run(check_stacked_dataclasses, replicas=2)
