"""A small language model with a tied embedding and a masked loss, and the oracle: autograd on the whole batch."""

import optree
import torch
import torch.nn.functional as F

import fpipe as fp

SCHEDULES = [
    *("gpipe", "one_f_one_b", "interleaved", "looped_bfs", "zb_h1", "zb_h2"),
    *("interleaved_zb", "zbv", "v_half", "v_min", "dualpipe_v"),
]
VOCABULARY, WIDTH = 11, 6


def schedule(name, ranks, microbatches):
    return getattr(fp.schedules, name)(ranks, microbatches)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def embed(table, _, batch):
    return F.embedding(batch["tokens"], table)


def block(p, h, _):
    return h + F.linear(F.layer_norm(h, h.shape[-1:], p["gain"]), p["w"], p["b"]).tanh()


def head(table, h, batch):
    labels = batch["labels"].flatten()
    return fp.Mean(F.cross_entropy((h @ table.T).flatten(0, 1), labels, reduction="sum"), (labels != -100).sum())


def model(blocks=6, seed=0):
    torch.manual_seed(seed)
    layers = [{"gain": 1 + randn(WIDTH) / 9, "w": randn(WIDTH, WIDTH) / 2, "b": randn(WIDTH)} for _ in range(blocks)]
    middle = [fp.Stage(block, f"blocks.{i}") for i in range(blocks)]
    return [fp.Stage(embed, "wte"), *middle, fp.Stage(head, "wte")], {"wte": randn(VOCABULARY, WIDTH), "blocks": layers}


def tokens(rows=10, length=5, seed=0):
    generator = torch.Generator().manual_seed(seed)
    ids, labels = torch.randint(VOCABULARY, (2, rows, length), generator=generator)
    return {"tokens": ids, "labels": labels.masked_fill(torch.rand(rows, length, generator=generator) < 0.4, -100)}


def pick(tree, paths):
    def one(path):
        node = tree
        for key in path.split("."):
            node = node[int(key)] if isinstance(node, list) else node[key]
        return node

    return optree.tree_map(one, paths)


def autograd(stages, params, batch, frozen=()):
    """The loss and gradients, with no fpipe code but the reducers' fields."""
    leaves = optree.tree_map(lambda leaf: leaf.detach().clone().requires_grad_(leaf.is_floating_point()), params)
    losses = []
    for part in batch.parts if isinstance(batch, fp.Microbatches) else [batch]:
        x = None
        for stage in stages:
            x = stage.fn(optree.tree_map(lambda leaf: leaf, pick(leaves, stage.params)), x, part)
        losses.append(x if isinstance(x, fp.Mean | fp.Sum) else x[0])
    loss = sum(x.total for x in losses) / (sum(x.count for x in losses) if isinstance(losses[0], fp.Mean) else 1)
    loss.backward()
    fixed = {id(leaf) for leaf in optree.tree_leaves(pick(leaves, list(frozen)))}

    def grad(leaf):
        if id(leaf) in fixed or not leaf.requires_grad:
            return None
        return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense()

    return loss.detach(), optree.tree_map(grad, leaves)


def close(actual, expected, tolerance=1e-8):
    assert optree.tree_structure(actual) == optree.tree_structure(expected)
    leaves = map(optree.tree_leaves, (actual, expected))
    torch.testing.assert_close(*leaves, rtol=tolerance, atol=tolerance, check_device=False)  # The oracle is on the CPU.


def step(world, stages, program, params, batch, *, key=None, **options):
    """The value and the whole gradients of one step."""
    pipe = fp.Pipeline(stages, program, world, **options)
    value, grads = pipe.value_and_grad(pipe.shard(params), batch, key=key)
    return value, pipe.gather(grads)
