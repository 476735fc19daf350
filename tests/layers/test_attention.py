"""`attention` in pieces equals dense attention, written out as products."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import fpipe as fp
from fpipe.layers import attention

# The rows and tokens of each piece of a chain, and the options.
CASES = {
    "one piece": ([(2, 9)], {}),
    "one piece of several blocks": ([(1, 390)], {}),
    "chain": ([(2, 7), (2, 260), (2, 1)], {"scale": 0.2}),
    "a parent of one row": ([(1, 11), (2, 4), (6, 5)], {}),
    "many ancestors": ([(1, 3), (1, 1), (1, 4), (2, 2), (2, 1), (2, 3)], {}),
    "many in a window": ([(1, 3), (1, 1), (1, 4), (2, 2), (2, 1), (2, 3)], {"window": 5}),
    "empty pieces": ([(1, 0), (1, 5), (3, 0), (3, 4)], {}),
    "no rows": ([(1, 5), (0, 3)], {}),
    "window of one": ([(1, 4), (2, 3)], {"window": 1}),
    "short window": ([(1, 260), (2, 6), (2, 257)], {"window": 10}),
    "long window": ([(1, 270), (1, 260)], {"window": 300}),
    "window over all": ([(1, 5), (2, 6)], {"window": 11}),
}


def operands(sizes, dtype=torch.float64, device="cpu", kv_heads=2, v_width=8):
    torch.manual_seed(0)
    shapes = (4, 8), (kv_heads, 8), (kv_heads, v_width)
    made = [[torch.randn(rows, tokens, *shape).transpose(1, 2) for shape in shapes] for rows, tokens in sizes]
    return [[x.to(device, dtype).requires_grad_() for x in piece] for piece in made]


def in_pieces(pieces, **options):
    past, outs = None, []
    for piece in pieces:
        out, past = attention(*piece, past, **options)
        outs.append(out)
    return outs


def dense(pieces, scale=8**-0.5, window=math.inf):
    outs = []
    for number, (q, _, _) in enumerate(pieces):
        seen = [[x.repeat_interleave(len(q) // max(len(x), 1), 0) for x in piece] for piece in pieces[: number + 1]]
        _, k, v = (torch.cat(xs, 2).repeat_interleave(4 // xs[0].shape[1], 1) for xs in zip(*seen, strict=True))
        distance = torch.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None] - torch.arange(k.shape[2])
        outs.append((q @ k.mT * scale).masked_fill((distance < 0) | (distance >= window), -math.inf).softmax(-1) @ v)
    return outs


def loss_of(outs):
    return sum(out.double().sin().sum() for out in outs)


def with_grads(fn, pieces, **options):
    outs = fn(pieces, **options)
    leaves = [x for piece in pieces for x in piece]
    return [*outs, *torch.autograd.grad(loss_of(outs), leaves, materialize_grads=True)]


def check(name, tolerance, **settings):
    sizes, options = CASES[name]
    pieces = operands(sizes, **settings)
    exact = [[x.detach().cpu().double().requires_grad_() for x in piece] for piece in pieces]
    actual, expected = with_grads(in_pieces, pieces, **options), with_grads(dense, exact, **options)
    assert {x.dtype for x in actual} == {pieces[0][0].dtype}
    torch.testing.assert_close([x.cpu().double() for x in actual], expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("shapes", [{"kv_heads": 4}, {"kv_heads": 2}, {"kv_heads": 1, "v_width": 6}], ids=str)
def test_pieces_equal_dense_attention(name, shapes):
    check(name, 1e-11, **shapes)


@pytest.mark.parametrize("name", ["chain", "a parent of one row", "short window"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float16, 5e-3), (torch.bfloat16, 4e-2)])
@pytest.mark.parametrize("v_width", [8, 6])
def test_each_dtype_keeps_its_precision(name, dtype, tolerance, v_width):
    check(name, tolerance, dtype=dtype, v_width=v_width)


@pytest.mark.parametrize("v_width", [8, 6])
def test_autocast_gives_what_its_dtype_gives(v_width):
    pieces = operands(CASES["chain"][0], torch.float32, v_width=v_width)
    actual = with_grads(torch.autocast("cpu", torch.bfloat16)(in_pieces), pieces)
    expected = with_grads(lambda pieces: in_pieces([[x.bfloat16() for x in piece] for piece in pieces]), pieces)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_operands_and_cotangents_may_have_any_strides():
    pieces = [[x.mT.contiguous().mT for x in piece] for piece in operands([(1, 5), (2, 256)])]
    results = [(outs := fn(pieces), torch.autograd.grad(outs[1].sum(), pieces[0][1:])) for fn in (in_pieces, dense)]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", ["a parent of one row", "short window"])
def test_torch_func_gives_the_same_gradients(name):
    sizes, options = CASES[name]
    grads = [torch.func.grad(lambda p, fn=fn: loss_of(fn(p, **options)))(operands(sizes)) for fn in (in_pieces, dense)]
    torch.testing.assert_close(*grads)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["chain", "a parent of one row", "short window"])
def test_jit_traces_it(name):
    sizes, options = CASES[name]
    params = [[x.detach() for x in piece] for piece in operands(sizes)]
    stages = [fp.Stage(lambda p, _, batch: fp.Sum(loss_of(in_pieces(p, **options))), "")]
    with fp.local(1) as world:
        pipe = fp.Pipeline(stages, fp.schedules.zb_h1(1, 3), world, jit=True)
        pipe.value_and_grad(params, torch.zeros(3))
        grads, loss = torch.func.grad_and_value(lambda p: 3 * loss_of(dense(p, **options)))(params)
        torch.testing.assert_close(pipe.value_and_grad(params, torch.zeros(3)), (loss, grads))


def test_the_backward_holds_no_copy_of_the_prefix():
    pieces, held = operands([(1, 32)] * 4 + [(4, 8)]), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: held.append(x) or x, lambda x: x):
        outs = in_pieces(pieces)
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in held}
    logsumexps = sum(out[..., 0].nbytes for out in outs)
    assert sum(storages.values()) == sum(x.nbytes for piece in [*pieces, outs] for x in piece) + logsumexps


def test_without_a_backward_the_past_does_not_hold_the_queries():
    with torch.no_grad():
        _, [(k, v)] = attention(*torch.randn(3, 1, 2, 5, 8))
    assert k.untyped_storage().nbytes() == v.untyped_storage().nbytes() == k.nbytes


@pytest.mark.parametrize(("window", "most"), [(None, 0.57), (64, 0.25)])
def test_masked_blocks_get_no_work(window, most):
    class Pairs(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args, kwargs=None):
            if "attention" in func.name():
                self.count += args[0].shape[2] * args[1].shape[2]
            return func(*args, **kwargs or {})

    with Pairs() as pairs:
        in_pieces(operands([(1, 512)] * 2), window=window)
    assert 0 < pairs.count < most * 1024**2


def test_a_second_derivative_is_an_error():
    pieces = operands([(1, 5), (3, 4)], v_width=6)
    [dq] = torch.autograd.grad(loss_of(in_pieces(pieces)), pieces[1][0], create_graph=True)
    with pytest.raises(fp.Error, match="no second derivative"):
        dq.sum().backward()


def test_meta_tensors_give_shapes():
    assert in_pieces(operands([(1, 5), (3, 4)], device="meta"))[1].shape == (3, 4, 4, 8)


def test_one_short_piece_is_torchs_attention():
    [piece] = operands([(2, 9)], torch.float32, kv_heads=4)
    assert torch.equal(attention(*piece)[0], F.scaled_dot_product_attention(*piece, is_causal=True))


X = torch.zeros(4, 4, 5, 8)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((X[0], X[0], X[0]), {}, r"\[rows, heads, tokens, width\], and got float32\[4, 5, 8\]"),
        ((X, X[:, :3], X[:, :3]), {}, "must divide"),
        ((X, X[:, :, :4], X[:, :, :4]), {}, r"float32\[4, 4, 4, 8\]"),
        ((X, X, X.double()), {}, "one dtype"),
        ((X, X, X, (X, X)), {}, r"a tuple of \(k, v\) pairs"),
        ((X, X, X, X), {}, r"a tuple of \(k, v\) pairs"),
        ((X, X, X, [(X[:3], X[:3])]), {}, "rows that divides"),
        ((X, X, X, [(X[:, :2], X[:, :2])]), {}, "the same heads"),
        ((X, X, X), {"window": 0}, "positive integer"),
    ],
)
def test_mistakes_are_named(arguments, options, message):
    with pytest.raises(fp.Error, match=message):
        attention(*arguments, **options)
