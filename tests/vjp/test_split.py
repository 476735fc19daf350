"""`split_vjp` is a vjp in two halves, with the products in the second."""

import gc
import itertools
import weakref

import pytest
import torch
import torch.nn.functional as F
from models import close, randn
from random_stages import random_stage
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fpipe as fp
from fpipe.vjp import graphs


def by_autograd(fn, params, x, dy):
    params, x = {k: v.clone().requires_grad_() for k, v in params.items()}, x.clone().requires_grad_()
    y = fn(params, x)
    sum((y[name] * dy[name].conj()).real.sum() for name in y).add(x.sum().real * 0).backward()
    return x.grad, {k: torch.zeros_like(v) if v.grad is None else v.grad for k, v in params.items()}


def by_halves(fn, params, x, dy):
    dx, weight_vjp = fp.split_vjp(fn, params, x)[1](dy)
    return dx, weight_vjp()


def mlp(p, x):
    return F.linear(F.linear(F.layer_norm(x, (8,), p["gain"]), p["up"], p["bias"]).tanh(), p["down"])


def mlp_params():
    return {"gain": randn(8), "up": randn(16, 8), "bias": randn(16), "down": randn(8, 16)}


def flops(fn, *args):
    with FlopCounterMode(display=False) as counter:
        result = fn(*args)
    return counter.get_total_flops(), result


@pytest.mark.parametrize("start", range(0, 1500, 500))
@pytest.mark.slow
def test_random_stages_equal_autograd(start):
    for seed in range(start, start + 500):
        fn, params, x, recipe = random_stage(seed)
        dy = {"last": randn(4, 4), "middle": randn(4, 4).T}
        try:
            close(by_halves(fn, params, x, dy), by_autograd(fn, params, x, dy))
        except Exception as error:
            error.add_note(f"seed {seed}: {recipe}")
            raise


def test_it_is_torch_func_vjp():
    params, x, dy = mlp_params(), randn(3, 5, 8), randn(3, 5, 8)
    y, vjp = torch.func.vjp(mlp, params, x)
    close(fp.split_vjp(mlp, params, x)[0], y)
    close(by_halves(mlp, params, x, dy), vjp(dy)[::-1])


def test_complex_products_are_conjugated():
    def fn(p, x):
        return {"y": p["a"] @ torch.addmm(x, x, p["b"].T, alpha=1 + 2j) @ p["real"].to(x.dtype)}

    a, b, x, dy = torch.randn(4, 3, 3, dtype=torch.complex128)
    args = fn, {"a": a, "b": b, "real": randn(3, 3)}, x, {"y": dy}
    close(by_halves(*args), by_autograd(*args))


def test_a_hook_on_a_products_node_is_honoured():
    def fn(p, x):
        y = x @ p["w"]
        y.grad_fn.register_hook(lambda grads, _: tuple(None if grad is None else 3 * grad for grad in grads))
        return {"y": y}

    args = fn, {"w": randn(3, 3)}, randn(2, 3), {"y": randn(2, 3)}
    close(by_halves(*args), by_autograd(*args))


FORMS = {
    "linear": lambda w, x: F.linear(x, w),
    "product": lambda w, x: x @ w,
    "left": lambda w, x: w @ x,
    "einsum": lambda w, x: torch.einsum("ij,kj->ik", x, w),
    "cast": lambda w, x: F.linear(x.float(), w.float()).double(),
    "slices": lambda w, x: torch.cat([x @ part for part in w.chunk(2, 1)], 1),
    "rows": lambda w, x: torch.cat([F.linear(x, w[:3]), F.linear(x.float(), w[2:7].float()).double()], 1),
    "other rows": lambda w, x: torch.cat([x @ w[-2:].T, x @ w[:-6].T, x @ w[0:8:4].T, x @ w[:, :2]], 1),
    "masked": lambda w, x: x @ (w * (w > 0)),
    "twice": lambda w, x: (x @ w).tanh() @ w.T,
    "tied": lambda w, x: (x + F.embedding(torch.arange(8), w)) @ w.T,
    "convolution": lambda w, x: F.conv1d(x[None], w[..., None])[0],
}


@pytest.mark.parametrize("form", FORMS)
def test_no_flop_is_repeated_and_w_holds_the_products(form):
    w, x, dy = randn(3, 8, 8)
    forward, (_, input_vjp) = flops(fp.split_vjp, FORMS[form], w, x)
    inputs, (_, weight_vjp) = flops(input_vjp, dy)
    weights, _ = flops(weight_vjp)
    whole, _ = flops(lambda: FORMS[form](w.clone().requires_grad_(), x.clone().requires_grad_()).backward(dy))
    assert forward == inputs == weights > 0
    assert forward + inputs + weights == whole


def test_only_what_w_reads_outlives_i_and_nothing_outlives_w():
    storages = {}

    def fn(p, x):
        normed = F.layer_norm(x.sin(), (8,), p["gain"])
        hidden = F.linear(normed, p["up"], p["bias"])
        active = F.gelu(hidden)
        y = F.linear(active, p["down"]).exp()
        named = {"x": x, "normed": normed, "hidden": hidden, "active": active, "y": y}
        storages.update({name: weakref.ref(tensor.untyped_storage()) for name, tensor in named.items()})
        return y

    def alive():
        return {name for name, storage in storages.items() if storage() is not None}

    gc.disable()
    try:
        input_vjp = fp.split_vjp(fn, mlp_params(), randn(5, 8))[1]
        assert alive() == set(storages)
        weight_vjp = input_vjp(randn(5, 8))[1]
        assert alive() == {"normed", "active"}
        weight_vjp()
        assert alive() == set()
    finally:
        gc.enable()


def test_closures_are_single_use_unless_retained():
    params, x, dy = mlp_params(), randn(5, 8), randn(5, 8)
    expected = by_halves(mlp, params, x, dy)
    _, input_vjp = fp.split_vjp(mlp, params, x)
    _, weight_vjp = input_vjp(dy, retain_graph=True)
    close([weight_vjp(retain_graph=True), weight_vjp()], [expected[1]] * 2)
    close(input_vjp(dy)[0], expected[0])
    for again in (weight_vjp, lambda: input_vjp(dy)):
        with pytest.raises(fp.Error, match="retain_graph=True"):
            again()
    _, input_vjp = fp.split_vjp(
        lambda p, x: mlp({k: v.sin().asin() for k, v in p.items()}, x), params, x, retain_graph=True
    )
    results = [(dx, weight_vjp(), weight_vjp()) for dx, weight_vjp in (input_vjp(dy), input_vjp(dy))]
    close(results[0], results[1])


def test_into_accumulates_and_arguments_stay_untouched():
    params, x, dy = {k: v.requires_grad_() for k, v in mlp_params().items()}, randn(5, 8), randn(5, 8)
    totals = {name: torch.ones_like(leaf) for name, leaf in params.items()}
    y, input_vjp = fp.split_vjp(mlp, params, x)
    assert input_vjp(dy)[1](into=totals) is totals
    close(totals, {name: grad + 1 for name, grad in by_halves(mlp, params, x, dy)[1].items()})
    assert not y.requires_grad and all(leaf.grad is None for leaf in params.values())


def test_leaves_without_gradients_get_none():
    params, x = {"w": randn(4, 3), "n": 2, "mask": torch.ones(3, dtype=torch.bool)}, {"ids": torch.tensor([1, 1])}
    y, input_vjp = fp.split_vjp(lambda p, x: (F.embedding(x["ids"], p["w"]) * p["n"], x["ids"]), params, x)
    dx, weight_vjp = input_vjp((torch.ones_like(y[0]), None))
    expected = torch.tensor([0, 4, 0, 0.0], dtype=torch.float64)[:, None].expand(4, 3)
    assert dx == {"ids": None}
    close(weight_vjp(), {"w": expected, "n": None, "mask": None})


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_region_reruns_once(reentrant):
    calls = []

    def fn(p, x):
        return {"y": checkpoint(lambda x: calls.append(1) or mlp(p, x), x, use_reentrant=reentrant)}

    args = mlp_params(), randn(5, 8), {"y": randn(5, 8)}
    close(by_halves(fn, *args), by_autograd(lambda p, x: {"y": mlp(p, x)}, *args))
    assert len(calls) == 2


def test_mistakes_are_named():
    w, x, dy = randn(3, 4, 4)
    _, input_vjp = fp.split_vjp(lambda w, x: {"y": x @ w}, w, x)
    with pytest.raises(fp.Error, match=r"at 'y' must have the shape \(4, 4\)"):
        input_vjp({"y": dy[0]})
    with pytest.raises(fp.Error, match="leaves"):
        input_vjp(dy)
    _, weight_vjp = input_vjp({"y": dy})
    with pytest.raises(fp.Error, match="into"):
        weight_vjp(into=randn(4))
    x.zero_()
    with pytest.raises(fp.Error, match="changed in place"):
        weight_vjp()


@pytest.mark.parametrize("form", FORMS)
def test_offloading_hooks_leave_the_products_to_w(form):
    def fn(p, x):
        with torch.autograd.graph.save_on_cpu(pin_memory=True):  # which copies, also on a CPU
            return {"y": FORMS[form](p["w"], x)}

    w, x, cotangent = (4 * randn(3, 8, 8)).round() / 4  # Their sums are exact in the forms that use float32.
    params, dy = {"w": w}, {"y": cotangent}
    forward, (_, input_vjp) = flops(fp.split_vjp, fn, params, x)
    inputs, (dx, weight_vjp) = flops(input_vjp, dy)
    weights, grads = flops(weight_vjp)
    assert forward == inputs == weights
    close((dx, grads), by_autograd(fn, params, x, dy))


def test_a_hook_that_unpacks_only_once_is_not_asked_twice():
    def fn(p, x):
        store, tickets = {}, itertools.count()

        def pack(tensor):
            store[ticket := next(tickets)] = tensor.detach()
            return ticket

        with torch.autograd.graph.saved_tensors_hooks(pack, store.pop):
            return {"y": mlp(p, x)}

    args = fn, mlp_params(), randn(5, 8), {"y": randn(5, 8)}
    close(by_halves(*args), by_autograd(*args))


def test_graphs_with_the_same_nodes_and_other_edges_are_told_apart():
    params, x, dy = {name: randn(4, 4) for name in "abc"}, randn(4, 4), {"y": randn(4, 4)}
    for first, second, third in itertools.product("abc", repeat=3):
        args = lambda p, x: {"y": (x @ p[first]).sin() * p[second] @ p[third]}, params, x, dy  # noqa: B023
        close(by_halves(*args), by_autograd(*args))


def test_a_structure_is_analysed_once(monkeypatch):
    by_halves(mlp, mlp_params(), randn(5, 8), randn(5, 8))
    monkeypatch.delattr(graphs, "_candidate")
    params, x, dy = mlp_params(), randn(7, 8), randn(7, 8)
    close(by_halves(mlp, params, x, dy), torch.func.vjp(mlp, params, x)[1](dy)[::-1])
