"""A causal model with carries, random forests for it, and the oracle: dense autograd on whole sequences."""

from random import Random

import optree
import torch
import torch.nn.functional as F
from models import VOCABULARY, WIDTH, block, embed, head, pick, randn, tokens

import fpipe as fp


def attend(p, h, batch, past):
    """Its carry has a pair for each ancestor, which it passes on."""
    q, k, v = F.linear(h, p["qkv"]).chunk(3, -1)
    pairs = [*(past or []), {"k": k, "v": v}]
    keys, values = (torch.cat([pair[name].expand(len(h), -1, -1) for pair in pairs], 1) for name in "kv")
    seen = torch.ones(h.shape[1], keys.shape[1], dtype=torch.bool, device=h.device).tril(keys.shape[1] - h.shape[1])
    return h + (q @ keys.mT).masked_fill(~seen, -torch.inf).softmax(-1) @ values, pairs


def recur(p, h, batch, past):
    """Its carry is a view of its output, beside a number."""
    total, length = past or (0, 0)
    h = total + (h @ p["w"]).tanh().cumsum(1)
    return h, (h[:, -1:], length + h.shape[1])


def halve_in_place(p, h, batch):
    return h.mul_(0.5) + p


def model(seed=0, **options):
    torch.manual_seed(seed)
    params = {
        "wte": randn(VOCABULARY, WIDTH),
        "attention": [{"qkv": randn(3 * WIDTH, WIDTH) / 3} for _ in range(2)],
        "recurrence": {"w": randn(WIDTH, WIDTH) / 3},
        "shift": randn(WIDTH),
        "mlp": {"gain": 1 + randn(WIDTH) / 9, "w": randn(WIDTH, WIDTH) / 2, "b": randn(WIDTH)},
    }
    stages = [
        fp.Stage(embed, "wte"),
        fp.Stage(attend, "attention.0", carry=True, **options),
        fp.Stage(recur, "recurrence", carry=True, **options),
        fp.Stage(halve_in_place, "shift"),
        fp.Stage(attend, "attention.1", carry=True, **options),
        fp.Stage(block, "mlp"),
        fp.Stage(attend, "attention.0", carry=True),
        fp.Stage(head, "wte"),
    ]
    return stages, params


def random_parents(random, count):
    return [random.choice([None, m - 1, m - 1, random.randrange(m)]) if m else None for m in range(count)]


def forest(seed, count=None, parents=None):
    """A parent of one row may have children of more."""
    random, rows = Random(seed), []
    parents = parents or random_parents(random, count or random.randint(1, 9))
    for parent in parents:
        rows.append(rows[parent] if parent is not None and rows[parent] > 1 else random.choice([1, 1, 2]))
    parts = [tokens(n, random.randint(1, 4), 99 * seed + m) for m, n in enumerate(rows)]
    parts[-1]["labels"][0, 0] = 0  # so that the loss counts something
    return fp.Microbatches(parts, parents)


def together(batches):
    parts, parents = [], []
    for batch in batches:
        parents += [None if parent is None else parent + len(parts) for parent in batch.parents]
        parts += batch.parts
    return fp.Microbatches(parts, parents)


def dense(stages, params, batch):
    """Each microbatch runs as a whole sequence with its ancestors, whose labels are masked."""
    params = optree.tree_map(lambda leaf: leaf.detach().cpu().clone().requires_grad_(), params)
    total = count = 0
    for part, ancestor in zip(batch.parts, batch.parents, strict=True):
        while ancestor is not None:
            before = batch.parts[ancestor]["tokens"].expand(len(part["tokens"]), -1)
            part = {
                "tokens": torch.cat([before, part["tokens"]], 1),
                "labels": torch.cat([torch.full_like(before, -100), part["labels"]], 1),
            }
            ancestor = batch.parents[ancestor]
        h = None
        for stage in stages:
            own = pick(params, stage.params)
            h = stage.fn(own, h, part, None)[0].clone() if stage.carry else stage.fn(own, h, part)
        total, count = total + h.total, count + h.count
    (total / count).backward()
    return (total / count).detach(), optree.tree_map(lambda leaf: leaf.grad, params)
