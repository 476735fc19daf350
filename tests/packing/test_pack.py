"""Packed rows give the loss and the gradients of the same rows, each computed whole."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from launch import job

import fpipe as fp

WORDS, WIDTH = 5, 8


def embed(p, _, batch):
    return p["words"][batch["input_ids"]] + p["positions"][batch["position_ids"]]


def project(w, h):
    return (h @ w).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4).unbind()


def block(w, h, _, past):
    mixed, past = fp.layers.attention(*project(w, h), past)
    return h + mixed.transpose(1, 2).flatten(2).tanh(), past


def head(p, h, batch):
    terms, fields = batch["terms"], batch["fields"]
    nll = F.cross_entropy(h.flatten(0, 1)[terms["index"]] @ p["words"].T, terms["label"], reduction="none")
    return fp.Mean((nll * fields["weight"] * fields["reward"]).sum(), len(nll)), fp.Concat(nll)


def parameters():
    torch.manual_seed(0)
    shapes = {"words": (WORDS, WIDTH), "positions": (200, WIDTH), "a": (WIDTH, 3 * WIDTH), "b": (WIDTH, 3 * WIDTH)}
    return {name: torch.randn(shape, dtype=torch.float64) / 2 for name, shape in shapes.items()}


def random_rows(seed):
    """Each row goes on from some prefix of an earlier one, so some are duplicates or prefixes of others."""
    rng, texts, rows = random.Random(seed), [[]], []
    for _ in range(rng.randint(1, 9)):
        stem = rng.choice(texts)
        stem = stem[: rng.choice([len(stem), len(stem), rng.randint(0, len(stem))])]
        texts.append(stem + rng.choices(range(WORDS), k=rng.choice([0, 1, 3, 8, 20])))
        pads = [[0] * rng.choice([0, 0, 3]) for _ in range(2)]
        ids = pads[0] + texts[-1] + pads[1]
        row = {"input_ids": ids, "attention_mask": pads[0] + [1] * len(texts[-1]) + pads[1]}
        if rng.random() < 0.7:
            row["labels"] = [rng.choice([-100, rng.randrange(WORDS)]) for _ in ids]
        row |= {"weight": [rng.randint(-4, 4) / 4 for _ in ids], "reward": rng.choice([2, 0.5])}
        convert = rng.choice([torch.tensor, np.array, lambda x: x])
        rows.append({name: convert(value) for name, value in row.items()} | {"text": "left out", "tools": []})
    return rows


def dense(p, rows):
    """The loss, and for each row the loss at each label."""
    total, count, losses = 0 * p["words"].sum(), 0, []
    for row in rows:
        row = {name: torch.as_tensor(value) for name, value in row.items() if name not in ("text", "tools")}
        real = row["attention_mask"].bool()
        ids, labels = row["input_ids"][real].long(), row.get("labels", row["input_ids"])[real].long()
        losses.append(torch.zeros(len(real), dtype=torch.float64))
        if len(ids) > 1:
            h = (p["words"][ids] + p["positions"][: len(ids)])[None]
            for w in (p["a"], p["b"]):
                h = h + F.scaled_dot_product_attention(*project(w, h), is_causal=True).transpose(1, 2).flatten(2).tanh()
            losses[-1][real.nonzero()[1:, 0]] = F.cross_entropy(h[0, :-1] @ p["words"].T, labels[1:], reduction="none")
            total = total + (losses[-1] * row["weight"]).sum() * row["reward"]
            count += int((labels[1:] != -100).sum())
    return total / max(count, 1), losses


def looped(p, batch):
    carries, results = {None: (None, None)}, []
    for number, (part, parent) in enumerate(zip(batch.parts, batch.parents, strict=True)):
        h, first = block(p["a"], embed(p, None, part), part, carries[parent][0])
        h, second = block(p["b"], h, part, carries[parent][1])
        carries[number] = first, second
        results.append(head(p, h, part))
    loss = sum(mean.total for mean, _ in results) / max(sum(mean[1] for mean, _ in results), 1)
    return loss, batch.unpack(torch.cat([nll.x for _, nll in results]))


def differentiated(fn, p, batch):
    p = {name: leaf.clone().requires_grad_() for name, leaf in p.items()}
    loss, losses = fn(p, batch)
    grads = torch.autograd.grad(loss, list(p.values()), materialize_grads=True)
    return loss, losses, dict(zip(p, grads, strict=True))


def shapes(batch):
    return [tuple(part["input_ids"].shape) for part in batch.parts]


def unrelated(lengths):
    return [{"input_ids": np.full(length + 1, number)} for number, length in enumerate(lengths)]


@pytest.mark.parametrize("seed", range(60))
def test_random_rows_give_the_dense_loss_and_gradients(seed):
    rows, max_tokens = random_rows(seed), [3, 7, 16, 40, 100][seed % 5]
    batch = fp.pack(rows, max_tokens=max_tokens, width=[2, 1024][seed % 2])
    assert all(0 < part["input_ids"].numel() <= max_tokens for part in batch.parts)
    actual, expected = differentiated(looped, parameters(), batch), differentiated(dense, parameters(), rows)
    torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-8)


def through_a_pipeline(world, name, seeds, jit=False, remat=False):
    """Each replica has its own rows, and so its own forest."""
    blocks = [fp.Stage(block, path, carry=True, remat=remat) for path in "ab"]
    stages = [
        fp.Stage(embed, {"words": "words", "positions": "positions"}),
        *blocks,
        fp.Stage(head, {"words": "words"}),
    ]
    pipe = fp.Pipeline(stages, fp.schedules.BY_NAME[name](world.size, 4), world, jit=jit)
    params = pipe.shard(parameters())
    for seed in seeds:
        rows = [random_rows(seed + replica) for replica in range(world.replicas)]
        batch = fp.pack(rows[world.replica], max_tokens=16, width=WIDTH)
        (loss, nll), grads = pipe.value_and_grad(params, batch)
        joined = [row for own in rows for row in own]
        expected, _, expected_grads = differentiated(dense, parameters(), joined)
        torch.testing.assert_close((loss, pipe.gather(grads)), (expected, expected_grads), rtol=1e-8, atol=1e-8)
        for values in (nll, pipe.apply(params, batch)[1]):
            torch.testing.assert_close(batch.unpack(values, world), dense(parameters(), joined)[1])

    def preference(rows):
        scores = torch.stack([row.sum() for row in rows])
        return F.logsigmoid((scores - scores.roll(1)) / 50).mean()

    found = torch.func.grad(lambda p: preference(batch.unpack(pipe(p, batch)[1], world)))(params)
    expected = torch.func.grad(lambda p: preference(dense(p, joined)[1]))(parameters())
    torch.testing.assert_close(pipe.gather(found), expected, rtol=1e-8, atol=1e-8)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "seeds", "options"),
    [("zbv", [0, 5], {}), ("one_f_one_b", [7, 11], {"remat": True}), ("zb_h1", [12, 12], {"jit": True})],
)
def test_a_pipeline_gives_the_dense_loss_and_gradients(name, seeds, options):
    with fp.local(2) as world:
        through_a_pipeline(world, name, seeds, **options)


@pytest.mark.multiprocess
def test_replicas_get_the_joined_rows_back():
    job(4).run(through_a_pipeline, "zbv", [11], replicas=2)


def test_prefixes_are_computed_once_at_every_depth():
    system, answers = [9] * 100, [[number] * 51 for number in range(8)]
    rows = [{"input_ids": system + [question] * 200 + answer} for question in (10, 11) for answer in answers]
    batch = fp.pack([*rows, rows[0], {"input_ids": system}], max_tokens=300)
    assert shapes(batch) == [(1, 100), (1, 200), (4, 50), (4, 50), (1, 200), (4, 50), (4, 50)]
    assert batch.parents == (None, 0, 1, 1, 0, 4, 4)


def test_a_prefix_is_not_shared_where_that_does_not_pay():
    start_token = [{"input_ids": [0, *[number] * 32]} for number in range(1, 201)]
    one_pair = [{"input_ids": [0] * 20 + [number] * 100} for number in (1, 2)]
    assert set(fp.pack(start_token, max_tokens=512).parents) == set(fp.pack(one_pair, max_tokens=512).parents) == {None}


def test_unrelated_rows_are_cut_as_by_hand_or_with_little_padding():
    assert shapes(fp.pack(unrelated([128] * 16), max_tokens=256)) == [(2, 128)] * 8
    lengths = np.random.default_rng(0).integers(10, 300, 200)
    batch = fp.pack(unrelated(lengths), max_tokens=1024)
    assert sum(rows * tokens for rows, tokens in shapes(batch)) < 1.03 * sum(lengths)
    assert len(batch.parts) < 1.3 * sum(lengths) / 1024


def test_the_pieces_of_a_long_row_get_shorter_and_cost_alike():
    batch = fp.pack(unrelated([2048]), max_tokens=400, width=256)
    lengths = [tokens for _, tokens in shapes(batch)]
    assert sum(lengths) == 2048 and lengths == sorted(lengths, reverse=True) and 400 >= lengths[0] > 2 * lengths[-1]
    assert batch.parents == (None, *range(len(lengths) - 1)) and max(batch.work) < 1.02 * min(batch.work)


def test_the_pieces_of_a_very_long_row_do_not_become_tiny():
    assert 100 < min(tokens for _, tokens in shapes(fp.pack(unrelated([50000]), max_tokens=400, width=64))) < 200


def test_a_tree_may_be_deeper_than_pythons_stack():
    rows = [
        {"input_ids": np.array([0] * depth + [1, 1]), "labels": np.array([-100] * depth + [-100, 1])}
        for depth in range(1100)
    ]
    batch = fp.pack(rows, max_tokens=4)
    assert sum(len(part["terms"]["label"]) for part in batch.parts) == 1100 and len(batch.parts) > 2000


def test_a_batch_without_terms_has_one_microbatch():
    batch = fp.pack([{"input_ids": []}, {"input_ids": [1, 2], "labels": [-100, -100], "reward": 1}], max_tokens=8)
    assert shapes(batch) == [(1, 1)] and batch.parts[0]["fields"]["reward"].shape == (0,)


def test_unpack_is_differentiable_and_counts_its_values():
    batch = fp.pack([{"input_ids": [3, 2, 1]}, {"input_ids": [1, 2]}], max_tokens=8)
    labels = torch.cat([part["terms"]["label"] for part in batch.parts]).float().requires_grad_()
    rows = batch.unpack(labels)
    assert [row.tolist() for row in rows] == [[0, 2, 1], [0, 2]]
    assert torch.autograd.grad(rows[1].sum(), labels)[0].sum() == 1
    with pytest.raises(fp.Error, match="each of 3 loss terms"):
        batch.unpack(labels[:2])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([1, 2], "is a list"),
        ({"tokens": [1, 2]}, r"has only \['tokens'\]"),
        ({"input_ids": [[1, 2]]}, r"one dimension, and is int64\[1, 2\]"),
        ({"input_ids": [1.5, 2]}, "must be integers"),
        ({"input_ids": "text"}, "must be integers"),
        ({"input_ids": [1, [2]]}, "no sequence of integers"),
        ({"input_ids": [1, -100]}, "negative token"),
        ({"input_ids": [1, 2], "labels": [1, -1]}, "negative token"),
        ({"input_ids": [1, 2], "labels": [2]}, "2 'input_ids' and 1 'labels'"),
        ({"input_ids": [1, 2], "attention_mask": [1, 2]}, "other than 0 and 1"),
        ({"input_ids": [1, 2], "position_ids": [0, 0]}, "do not count"),
        ({"input_ids": [1, 2], "reward": [1, 2, 3]}, "'reward' has 3 entries"),
        ({"input_ids": [1, 2], "reward": [1, None]}, "'reward' is no array"),
        ({"input_ids": [1, 2], "reward": None}, "not {'reward'"),
    ],
)
def test_a_malformed_row_is_named(row, message):
    with pytest.raises(fp.Error, match=f"row 1: .*{message}"):
        fp.pack([{"input_ids": [1, 2], "reward": 1.0}, row], max_tokens=8)


@pytest.mark.parametrize(
    ("rows", "max_tokens", "message"),
    [([], 8, "at least one"), ({"input_ids": [[1, 2]]}, 8, "got one dict"), (unrelated([3]), 0, "positive integer")],
)
def test_other_mistakes_are_named(rows, max_tokens, message):
    with pytest.raises(fp.Error, match=message):
        fp.pack(rows, max_tokens=max_tokens)


@pytest.mark.parametrize("seed", range(20))
def test_a_model_without_a_carry_gets_whole_rows(seed):
    def body(p, _, batch):
        return block(p["b"], block(p["a"], embed(p, None, batch), batch, None)[0], batch, None)[0]

    rows, params = random_rows(seed), parameters()
    batch = fp.pack(rows, max_tokens=[3, 7, 16, 40][seed % 4])
    (loss, nll), grads = fp.sequential([fp.Stage(body, ""), fp.Stage(head, "")], params, batch)
    expected = differentiated(dense, params, rows)
    actual = loss if len(nll) else expected[0], batch.unpack(nll), grads  # A mean of no terms is NaN.
    torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-8)
