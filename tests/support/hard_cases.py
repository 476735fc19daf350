"""Models on which pipelines tend to go wrong. Each is right if it equals autograd on the whole batch.

`CASES[name]()` gives a `Case` with 8 stages. All but a few leave the model alone except at stages 2 to 5, so that
every schedule on two or four ranks cuts somewhere near the difficulty.
"""

import dataclasses
import enum
from collections import namedtuple
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from models import WIDTH, block, embed, head, model, randn, tokens
from random_stages import Opaque, hooked
from torch.utils.checkpoint import checkpoint

import fpipe as fp


class Case(NamedTuple):
    stages: list
    params: Any
    batch: Any
    frozen: tuple = ()
    microbatches: int = 4
    tolerance: float = 1e-8


CASES = {}


def case(make):
    CASES[make.__name__] = make
    return make


def variant(*functions, at=2, batch=None, **options):
    """The model with other functions in place of some blocks."""
    stages, params = model()
    for number, fn in enumerate(functions, at):
        stages[number] = fp.Stage(fn, stages[number].params)
    return Case(stages, params, batch or tokens(), **options)


def carried(wrap, unwrap, check=lambda x: None):
    """The model with `wrap(h)` passing from stage 1 to stage 6, which reads `unwrap(x)`."""

    def relay(p, x, _):
        check(x)
        return x

    stages, params = model(2)
    first = fp.Stage(lambda p, h, batch: wrap(block(p, h, batch)), "blocks.0")
    last = fp.Stage(lambda p, x, batch: block(p, unwrap(x), batch), "blocks.1")
    return Case([stages[0], first, *[fp.Stage(relay)] * 4, last, stages[-1]], params, tokens())


# Gradients


@case
def uneven_masks():
    batch = tokens(8, 11)
    batch["labels"] = batch["tokens"].flip(1).view(4, 22).clone()
    for part, kept in enumerate((3, 22, 5, 0)):
        batch["labels"][part, kept:] = -100
    return variant(batch=batch | {"labels": batch["labels"].view(8, 11)})


@case
def one_microbatch():
    return variant(microbatches=1)


@case
def one_example_each():
    return variant(batch=tokens(4))


@case
def summed_loss():
    stages, params = model()
    return Case([*stages[:-1], fp.Stage(lambda *args: fp.Sum(head(*args).total), "wte")], params, tokens())


@case
def one_block_in_every_stage():
    stages, params = model(1)
    return Case([stages[0], *[stages[1]] * 6, stages[-1]], params, tokens())


@case
def one_leaf_twice_in_a_stage():
    stages, params = model()
    stages[3] = fp.Stage(
        lambda p, h, b: block(p[0], block(p[1], h, b), b) @ p[2], ("blocks.2", "blocks.2", "blocks.5.w")
    )
    return Case(stages, params, tokens())


@case
def weight_in_a_product_and_elementwise():
    return variant(*[lambda p, h, b: block(p, h, b) * p["w"].diagonal() + p["w"][0]] * 4)


@case
def frozen_first_stages():
    return variant(frozen=("wte", "blocks.0", "blocks.1", "blocks.2"))


@case
def frozen_middle_stages():
    return variant(frozen=("blocks.1", "blocks.2", "blocks.3", "blocks.4.w"))


@case
def only_the_first_block_trained():
    return variant(frozen=("wte", *(f"blocks.{i}" for i in range(1, 6))))


@case
def low_rank_adapters():
    stages, params, batch, *_ = variant(*[lambda p, h, b: block(p, h, b) + h @ p["down"] @ p["up"]] * 4)
    for layer in params["blocks"][1:5]:
        layer |= {"down": randn(WIDTH, 2) / 3, "up": randn(2, WIDTH) / 3}
    return Case(stages, params, batch, ("wte", *(f"blocks.{i}.{k}" for i in range(6) for k in ("w", "b", "gain"))))


def ragged(*shapes):
    return fp.Microbatches(tokens(*shape, seed=seed) for seed, shape in enumerate(shapes))


@case
def parameters_that_some_microbatches_skip():
    functions = lambda p, h, b: block(p, h, b) if len(h) == 2 else h, lambda p, h, b: h
    return variant(*functions, *functions, batch=ragged((1, 3), (2, 3), (3, 3), (2, 3)))


@case
def gradient_stopped_for_some_microbatches():
    return variant(lambda p, h, b: block(p, h.detach() if len(h) == 2 else h, b), at=4)._replace(
        batch=ragged((1, 3), (2, 3), (3, 3), (2, 3))
    )


@case
def output_that_nobody_reads():
    return carried(lambda h: (h.exp(), h, h.sin()), lambda x: x[1])


@case
def split_weights():
    return variant(*[lambda p, h, b: h + torch.cat([h @ part.T for part in p["w"].split(2)[::-1]], -1).tanh()] * 4)


@case
def lstm():
    def recurrent(p, h, _):
        start = h.new_zeros(1, len(h), WIDTH)
        out, last, cell = torch.lstm(h, (start, start), [p["ih"], p["hh"]], False, 1, 0.0, True, False, True)
        return out + (last * cell)[0, :, None]

    found = variant(recurrent, at=3)
    found.params["blocks"][2] = {"ih": randn(4 * WIDTH, WIDTH), "hh": randn(4 * WIDTH, WIDTH)}
    return found


@case
def old_style_function():
    return variant(*[lambda p, h, b: h + Opaque.apply(h.flatten(0, 1), p["w"]).view(h.shape).tanh()] * 4)


@torch.library.custom_op("fpipe_tests::scale", mutates_args=())
def scale(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    return x * gain


scale.register_fake(lambda x, gain: torch.empty_like(x))
scale.register_autograd(
    lambda ctx, grad: (grad * ctx.saved_tensors[1], (grad * ctx.saved_tensors[0]).sum((0, 1))),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@case
def custom_op():
    return variant(*[lambda p, h, b: scale(block(p, h, b), p["gain"])] * 4)


@case
def checkpointed():
    return variant(*[lambda p, h, b: checkpoint(block, p, h, b, use_reentrant=False)] * 4)


@case
def reentrant_checkpoint():
    return variant(lambda p, h, b: checkpoint(lambda h: block(p, h, b), h, use_reentrant=True), at=3)


class Reversible(torch.autograd.Function):
    """Runs its layer again in its backward, and calls `backward` there, out of the graph's sight."""

    @staticmethod
    def forward(ctx, anchor, h, layer):
        ctx.layer = layer
        ctx.save_for_backward(h)
        return layer(h)

    @staticmethod
    def backward(ctx, grad):
        h = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.layer(h).backward(grad)
        return None, h.grad, None


@case
def backward_within_a_backward():
    def fn(p, h, b):
        return Reversible.apply(torch.empty(0, requires_grad=True), h, lambda h: block(p, h, b))

    return variant(fn, fn, at=1, frozen=("wte",))


@case
def cotangent_without_memory():
    return carried(lambda h: (h, h.sin()), lambda x: x[0] * x[1].sgn())


@case
def a_librarys_mean_times_its_count():
    def last(table, h, batch):
        count = (batch["labels"] != -100).sum()
        return fp.Mean(F.cross_entropy((h @ table.T).flatten(0, 1), batch["labels"].flatten()) * count, count)

    return variant(last, at=7, batch=uneven_masks().batch)


@case
def compiled():
    return variant(torch.compile(block, backend="aot_eager", dynamic=True), at=3, batch=tokens(8))


@case
def gradient_hook():
    return variant(*[lambda p, h, b: h + hooked(h.flatten(0, 1) @ p["w"]).view(h.shape).tanh()] * 4)


@case
def torch_func_inside():
    def fn(p, h, b):
        return torch.func.vmap(lambda row: torch.func.grad(lambda x: block(p, x, b).sin().sum())(row))(h).tanh()

    return variant(lambda p, h, b: fn(p | {"gain": None}, h, b), at=3)


@case
def sparse_embedding():
    return variant(lambda table, _, batch: F.embedding(batch["tokens"], table, sparse=True) + table[0], at=0)


@case
def a_leaf_in_column_order():
    found = variant(*[lambda p, h, b: h + ((h @ p["up"]).tanh() @ p["wide"].T).tanh() @ p["up"].T] * 2, at=3)
    for layer in (2, 3):
        found.params["blocks"][layer] = {"up": randn(WIDTH, 192) / 9, "wide": randn(192, 192).T / 9}
    return found


@case
def autocast_inside():
    def fn(p, h, _):
        with torch.autocast(h.device.type, torch.bfloat16):
            return h + F.linear(h.float(), p["w"].float(), p["b"].float()).double().tanh()

    return variant(*[fn] * 4, tolerance=2e-2)


@case
def assignment_to_the_params():
    def fn(p, h, b):
        p["b"] = p["b"] + 1
        return block(p, h, b)

    return variant(fn, fn)


# Values between stages

Pair = namedtuple("Pair", "h rest")


@dataclasses.dataclass(frozen=True)
class Box:
    pair: Pair
    name: str


class Colour(enum.Enum):
    RED = 1


PLAIN = [None, 3, 2.5, True, "naïve", b"\0", Colour.RED, torch.float16, torch.Size([2, 3]), (), {}]


@case
def nested_containers():
    def check(x):
        assert type(x["box"]) is Box and x["box"].name == "a" and type(x["box"].pair) is Pair
        assert [(type(value), value) for value in x["box"].pair.rest] == [(type(value), value) for value in PLAIN]
        assert list(x) == ["z", "box"]

    return carried(
        lambda h: {"z": [(2 * h,)], "box": Box(Pair(h, PLAIN), "a")}, lambda x: x["box"].pair.h * x["z"][0][0], check
    )


@case
def classes_defined_in_a_function():
    @dataclasses.dataclass
    class Inner:
        h: torch.Tensor

    Outer = namedtuple("Outer", "inner")
    return carried(lambda h: Outer(Inner(h)), lambda x: x.inner.h)


@case
def tensors_of_every_kind():
    def wrap(h):
        z = torch.complex(h, h.sin()).conj()
        return z, h > 0, h.argmax(-1).short(), h.new_tensor(2.0), h[:0], h.detach().bfloat16(), h.new_ones(()).int()

    def unwrap(x):
        z, mask, best, two, empty, rounded, one = x
        assert (best.dtype, rounded.dtype, empty.shape[0], two.shape) == (torch.int16, torch.bfloat16, 0, ())
        return (z * z).imag * mask / two + best[..., None] + empty.sum() + rounded * one

    return carried(wrap, unwrap)


@case
def strided_outputs_and_cotangents():
    def wrap(h):
        return h.permute(2, 0, 1), h[:, :1].expand_as(h), h[..., ::2], h.sum(-1)

    return carried(
        wrap,
        lambda x: x[0].permute(1, 2, 0).view(-1, WIDTH).view_as(x[1]) * x[1] + x[2].sum(-1, True) + x[3][..., None],
    )


@case
def one_tensor_twice():
    def check(x):
        assert x[0] is x[1]

    return carried(lambda h: (h, h, h.view(h.shape)), lambda x: x[0] * x[1].sin() + x[2], check)


@case
def one_tensor_twice_and_changed_in_place():
    return carried(lambda h: (h, h), lambda x: x[0].mul_(2).sin() + x[1])


@case
def a_parameter_as_output():
    functions = lambda p, h, b: (h, p["w"], p["b"][1:]), lambda p, x, b: x, lambda p, x, b: x
    return variant(*functions, lambda p, x, b: block(p, x[0] @ x[1], b) + x[2].sum())


@case
def shapes_that_change_per_microbatch():
    return variant(batch=ragged((1, 3), (30, 40), (2, 1), (7, 90)))


@case
def an_empty_microbatch():
    return variant(batch=ragged((2, 3), (0, 3), (1, 4), (3, 2)))


@case
def dtypes_that_change_per_microbatch():
    found = carried(lambda h: h.to(torch.complex128) if len(h) % 2 else h, torch.real)
    return found._replace(batch=ragged((1, 3), (2, 3), (3, 3), (2, 3)))


@case
def shapes_that_depend_on_the_data():
    def unwrap(x):
        rows, mask = x
        return rows.new_zeros(*mask.shape, WIDTH).index_put((mask,), rows)

    return carried(lambda h: (h[h[..., 0] > 0], h[..., 0] > 0), unwrap)


@case
def skip_connection_and_middle_loss():
    def middle(p, x, batch):
        h = block(p, x["h"], batch)
        return x | {"h": h, "penalty": x["penalty"] + h.square().sum() / 99}

    def first(table, _, batch):
        h = embed(table, _, batch)
        return {"h": h, "skip": h.sin(), "penalty": 0.0}

    def last(table, x, batch):
        total, count = head(table, x["h"] + x["skip"], batch)
        return fp.Mean(total + x["penalty"], count)

    return variant(first, *[middle] * 6, last, at=0)


@case
def input_changed_in_place():
    return variant(*[lambda p, h, b: block(p, h.mul_(0.9).relu_(), b)] * 6, at=1)


@case
def batch_with_strings_and_scalars():
    def fn(p, h, batch):
        lengths = h.new_tensor([len(text) + sum(ids) for text, ids in zip(batch["texts"], batch["ids"], strict=True)])
        assert batch["task"] == "lm"
        return block(p, h, batch) * batch["scale"] * batch["rate"] + lengths[:, None, None] / 9

    extra = {"texts": ["x" * n for n in range(10)], "task": "lm", "rate": 0.5, "scale": torch.tensor(1.5), "none": None}
    return variant(fn, at=4, batch=tokens() | extra | {"ids": [[1] * (n % 3) for n in range(10)]})
