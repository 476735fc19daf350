"""The head in blocks and in slices equals `F.cross_entropy` under plain autograd."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from launch import job
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import fpipe as fp
from fpipe.layers import Vocabulary, blocks, cross_entropy, log_probs

WORDS, WIDTH = 23, 6
ALL = {"scale": 0.7, "soft_cap": 2.0}
VOCABULARY = Vocabulary(WORDS, 3)
close = partial(torch.testing.assert_close, check_device=False)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    for name in ("_CPU_BLOCK", "_DEVICE_BLOCK"):
        monkeypatch.setattr(blocks, name, blocks._BlockSize(8, 10, 4))


def plain(h, table, labels, bias=None, scale=1, soft_cap=None):
    logits = F.linear(h, table, bias).double() * scale
    logits = logits if soft_cap is None else soft_cap * (logits / soft_cap).tanh()
    return -F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="none").view(labels.shape)


def sliced(h, table, labels, bias=None, **options):
    """The stages of the slices, called one after another under plain autograd."""
    parts = {"table": VOCABULARY.split(table), "bias": bias is None or VOCABULARY.split(bias)}
    start, *slices, end = VOCABULARY.log_probs("table", bias=None if bias is None else "bias", **options)
    x = start.fn(None, h, {"labels": labels})
    for stage in slices:
        x = stage.fn([path and parts[path.split(".")[0]][int(path[-1])] for path in stage.params], x, None)
    return end.fn(None, x, {"labels": labels})


def operands(shape=(3, 7), ignored=0.3, dtype=torch.float64, device="cpu"):
    torch.manual_seed(0)
    tensors = [torch.randn(size).to(device, dtype) for size in ((*shape, WIDTH), (WORDS, WIDTH), (WORDS,))]
    return *tensors, torch.randint(WORDS, shape).masked_fill(torch.rand(shape) < ignored, -100).to(device)


def with_grads(head, h, table, bias, labels, trained=(0, 1, 2), **options):
    leaves = [x if x is None else x.detach().requires_grad_(n in trained) for n, x in enumerate((h, table, bias))]
    values = head(*leaves[:2], labels, bias=leaves[2], **options)
    weights = torch.arange(values.numel(), device=values.device).view(values.shape).cos()
    weights = weights.where(labels != -100, torch.nan)  # as from a square root of the values
    return values, torch.autograd.grad(
        (values * weights).sum(), [x for x in leaves if x is not None and x.requires_grad]
    )


BOTH = pytest.mark.parametrize("head", [log_probs, sliced])


@BOTH
@pytest.mark.parametrize("trained", [(0, 1, 2), (0,), (1,), (0, 2)])
@pytest.mark.parametrize("options", [{}, {"scale": -1.5}, ALL])
@pytest.mark.parametrize(("shape", "ignored"), [((3, 7), 0.3), ((17,), 0), ((2, 3), 1), ((0, 4), 0)])
def test_values_and_gradients(head, trained, options, shape, ignored):
    h, table, bias, labels = operands(shape, ignored)
    given = h, table, bias if options else None, labels, trained
    close(with_grads(head, *given, **options), with_grads(plain, *given, **options), rtol=0, atol=1e-12)


@BOTH
def test_huge_logits_and_forbidden_words(head):
    h, table, bias, labels = operands(dtype=torch.float32)
    bias[:10] = bias[14:] = -torch.inf
    given = h * 1e3, table, bias, labels.where(labels < 0, 10 + labels % 4)
    close(with_grads(head, *given), with_grads(plain, *given), check_dtype=False, rtol=1e-4, atol=1e-3)


def check_16_bits(head, dtype, autocast, trained, device="cpu"):
    given = operands((300,), dtype=torch.float32 if autocast else dtype, device=device)
    exact = with_grads(plain, *(x.double() for x in given[:3]), given[3], trained, **ALL)
    with torch.autocast(device, dtype, enabled=autocast):
        ours, theirs = (with_grads(fn, *given, trained, **ALL) for fn in (head, plain))
    assert ours[0].dtype is torch.float32 and [x.dtype for x in ours[1]] == [x.dtype for x in theirs[1]]
    for a, b, c in zip(*([values, *grads] for values, grads in (ours, theirs, exact)), strict=True):
        assert 1e-6 < (a - c).norm() < 1.5 * (b - c).norm()


@BOTH
@pytest.mark.parametrize("trained", [(0, 1, 2), (0,)])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_are_about_as_exact_as_in_the_plain_head(head, dtype, autocast, trained):
    check_16_bits(head, dtype, autocast, trained)


@pytest.mark.parametrize(
    ("head", "trained", "products"),
    [(log_probs, (0, 1), 4), (log_probs, (0,), 2), (sliced, (0, 1), 3), (sliced, (0,), 2)],
)
def test_ignored_rows_and_frozen_tables_get_no_work(head, trained, products):
    h, table, _, labels = operands()
    with FlopCounterMode(display=False) as counter:
        with_grads(head, h, table, None, labels, trained)
    assert counter.get_total_flops() == products * 2 * (labels != -100).sum() * WORDS * WIDTH


@BOTH
def test_a_second_derivative_is_an_error(head):
    h, table, _, labels = operands()
    [dh] = torch.autograd.grad(head(h.requires_grad_(), table, labels).sum(), h, create_graph=True)
    with pytest.raises(fp.Error, match="no second derivative"):
        dh.sum().backward()


@BOTH
def test_meta_tensors_give_shapes(head):
    values, grads = with_grads(head, *operands(device="meta"))
    assert [x.shape for x in (values, *grads)] == [(3, 7), (3, 7, WIDTH), (WORDS, WIDTH), (WORDS,)]


H, TABLE, BIAS, LABELS = operands()


@BOTH
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": LABELS.where(LABELS < 0, WORDS)}, "label 23 is outside the vocabulary, whose 23 words"),
        ({"labels": LABELS.clamp(min=-1)}, "label -1 is outside.* no loss is -100"),
        ({"labels": LABELS[:, 1:]}, r"int32 labels of shape \[3, 7\], not torch.int64\[3, 6\]"),
        ({"labels": LABELS.double()}, "need int64 or int32 labels"),
        ({"labels": LABELS.byte()}, "need int64 or int32 labels"),
        ({"table": TABLE[:, 1:]}, r"a table of \[words, width\]"),
        ({"table": TABLE.float()}, "all of one dtype"),
        ({"bias": BIAS[:, None]}, r"a bias of \[words\]"),
        ({"soft_cap": 0}, "a positive one or None"),
        ({"h": {"h": H}}, "dict"),
    ],
)
def test_mistakes_are_named(head, change, message):
    with pytest.raises(fp.Error, match=message):
        head(**{"h": H, "table": TABLE, "labels": LABELS} | change)


def block(w, h, _):
    return h + (h @ w).tanh()


def embed(table, _, batch):
    return F.embedding(batch["input_ids"], table)


def blocked_head(p, h, batch):
    return cross_entropy(h, p[0], batch["labels"], bias=p[1], **ALL)


def model(slices):
    """The stages and parameters of a tied model, its batch, and the loss and gradients by plain autograd."""
    _, table, bias, labels = operands((8, 5))
    labels[:2] = -100
    params = {"wte": table, "bias": bias, "w": torch.randn(WIDTH, WIDTH).double() / 3}
    batch = {"input_ids": torch.randint(WORDS, (8, 5)), "labels": labels}

    def loss(p):
        h = block(p["w"], embed(p["wte"], None, batch), None)
        return -plain(h, p["wte"], labels, p["bias"], **ALL).sum() / (labels != -100).sum()

    grads, value = torch.func.grad_and_value(loss)(params)
    if not slices:
        stages = [fp.Stage(embed, "wte"), fp.Stage(block, "w"), fp.Stage(blocked_head, ("wte", "bias"))]
        return stages, params, batch, (value, grads)
    params, grads = (
        tree | {name: VOCABULARY.split(tree[name]) for name in ("wte", "bias")} for tree in (params, grads)
    )
    stages = [*VOCABULARY.embedding("wte"), fp.Stage(block, "w"), *VOCABULARY.cross_entropy("wte", bias="bias", **ALL)]
    return stages, params, batch, (value, grads)


def check_pipeline(world, slices, remat=False, **options):
    stages, params, batch, (value, grads) = model(slices)
    grads |= {name: torch.utils._pytree.tree_map(lambda _: None, grads[name]) for name in options.get("frozen", ())}
    schedule = fp.schedules.zbv(world.size, 4) if slices else fp.schedules.zb_h1(world.size, 4)
    pipe = fp.Pipeline([replace(stage, remat=remat) for stage in stages], schedule, world, **options)
    if world.replicas > 1 and world.processes > 1:
        batch = {name: x.chunk(world.replicas)[world.replica] for name, x in batch.items()}
    for _ in range(2):
        loss, found = pipe.value_and_grad(pipe.shard(params), batch)
        close((loss, pipe.gather(found)), (value, grads))
    close(pipe.apply(pipe.shard(params), batch), value)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("slices", [False, True])
@pytest.mark.parametrize(
    ("replicas", "options"),
    [(1, {}), (1, {"remat": True}), (1, {"jit": True}), (1, {"frozen": ["wte", "bias"]}), (2, {"sharded": True})],
)
def test_pipelines(slices, replicas, options):
    with fp.local(2, replicas=replicas) as world:
        check_pipeline(world, slices, **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{"frozen": ["wte", "bias"]}, {"remat": True}])
def test_more_of_jit(options):
    with fp.local(1) as world:
        check_pipeline(world, False, jit=True, **options)


@pytest.mark.multiprocess
@pytest.mark.parametrize("slices", [False, True])
def test_in_processes(slices):
    job(2).run(check_pipeline, slices)


@pytest.mark.parametrize("slices", [False, True])
def test_sequential(slices):
    *given, expected = model(slices)
    close(fp.sequential(*given, microbatches=4), expected)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("schedule", [fp.schedules.one_f_one_b, fp.schedules.zb_h1])
def test_a_step_skips_ignored_rows_and_makes_one_tensor_of_the_tables_size(schedule, jit, monkeypatch):
    class Tables(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args, kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.numel() == WORDS * WIDTH:
                tables.append(result)
            return result

    stages, params, batch, _ = model(False)
    monkeypatch.setattr("fpipe.vjp.products._LARGE_ON_CPU", WORDS * WIDTH)
    tables, rows, products = [], [], blocks._products
    with fp.local(1) as world, Tables():
        step = partial(fp.Pipeline(stages, schedule(1, 4), world, jit=jit).value_and_grad, params, batch)
        step(), step()
        monkeypatch.setattr(blocks, "_products", lambda *args: rows.append(len(args[2])) or products(*args))
        tables.clear()
        step()
    assert len({x.data_ptr() for x in tables} - {params["wte"].data_ptr()}) == 1
    assert sum(rows) == 2 * (batch["labels"] != -100).sum()


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(("slices", "name"), [(False, "labels"), (True, "labels"), (True, "input_ids")])
def test_a_later_word_out_of_range_is_an_error(slices, name, jit):
    stages, params, batch, _ = model(slices)
    stages = [replace(stage, jit=jit and number in (0, 2, 4)) for number, stage in enumerate(stages)]
    batch[name][-1, -1] = WORDS
    with fp.local(1) as world, pytest.raises((fp.Error, RuntimeError), match="outside the vocabulary, whose 23"):
        fp.Pipeline(stages, fp.schedules.gpipe(1, 4), world).apply(params, batch)


def attend(w, h, _, past):
    mixed, past = fp.layers.attention(*[(h @ w)[:, None]] * 3, past)
    return h + mixed[:, 0], past


@pytest.mark.parametrize("slices", [False, True])
def test_a_loss_of_ones_own_over_the_terms_of_pack(slices):
    def head(table, x, batch):
        return log_probs(x[0].flatten(0, 1)[batch["terms"]["index"]], table, batch["terms"]["label"]), x[1]

    def weighted(_, x, batch):
        values, penalty = x
        return fp.Sum((values.exp() * batch["fields"]["reward"]).sum() + penalty), fp.Concat(values)

    _, table, _, _ = operands()
    params, prompt = {"wte": table, "w": torch.randn(WIDTH, WIDTH).double() / 3}, list(range(20))
    rows = [
        {"input_ids": prompt + end, "labels": [-100] * 20 + end, "reward": len(end)} for end in ([1, 22], [9, 8, 7])
    ]
    batch = fp.pack(rows, max_tokens=8)

    def loss(p):
        values = []
        for row in rows:
            h = attend(p["w"], p["wte"][None, row["input_ids"][:-1]], None, None)[0]
            values.append(plain(h[0], p["wte"], torch.tensor(row["labels"][1:])))
        total = sum((x[19:].exp() * row["reward"]).sum() for x, row in zip(values, rows, strict=True))
        return total + len(batch.parts) * p["w"].sum(), [F.pad(x, (1, 0)) for x in values]

    grads, (value, values) = torch.func.grad_and_value(loss, has_aux=True)(params)
    first, last = [fp.Stage(embed, "wte")], [fp.Stage(head, "wte")]
    if slices:
        params, grads = (tree | {"wte": VOCABULARY.split(tree["wte"])} for tree in (params, grads))
        first, last = VOCABULARY.embedding("wte"), VOCABULARY.log_probs("wte")
    middle = [fp.Stage(attend, "w", carry=True), fp.Stage(lambda w, h, _: (h, w.sum()), "w")]
    with fp.local(2) as world:
        pipe = fp.Pipeline([*first, *middle, *last, fp.Stage(weighted)], fp.schedules.zbv(2, 4), world)
        (total, terms), found = pipe.value_and_grad(pipe.shard(params), batch)
        close((total, list(batch.unpack(terms)), pipe.gather(found)), (value, values, grads))


@pytest.mark.parametrize(("words", "slices"), [(5, 5), (23, 1), (1000, 3), (50257, 16)])
def test_slices_are_about_equal_and_join_again(words, slices):
    parts = Vocabulary(words, slices).split(torch.arange(words))
    assert torch.equal(torch.cat(parts), torch.arange(words)) and len(parts) == slices
    assert max(map(len, parts)) <= 1.25 * words / slices


def test_mistakes_with_slices_are_named():
    stages, params, batch, _ = model(True)
    pair = fp.Stage(lambda _, h, batch: (h, h))
    for message, call in {
        "one for each word": lambda: Vocabulary(3, 4),
        "a row for each word": lambda: VOCABULARY.split(TABLE.T),
        "needs 7 rows, and has 8": lambda: fp.sequential(stages, params | {"wte": TABLE.chunk(3)}, batch),
        "no entry 'input_ids'.*`tokens=`": lambda: fp.sequential(stages, params, {"labels": batch["labels"]}),
        "no entry 'labels'.*`labels=`": lambda: fp.sequential(stages, params, {"input_ids": batch["input_ids"]}),
        "would drop": lambda: fp.sequential([*stages[:4], pair, *stages[4:]], params, batch),
    }.items():
        with pytest.raises(fp.Error, match=message):
            call()
