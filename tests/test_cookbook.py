"""Each recipe of the cookbook gives what a plain loop gives on the whole batch."""

import warnings
from pathlib import Path

import launch
import optree
import pages
import pytest
import torch
import torch.nn.functional as F

import fpipe as fp

PAGE = Path(__file__).parents[1] / "docs" / "cookbook.md"


def trainable(tree):
    return optree.tree_map(lambda x: x.detach().clone().requires_grad_(), tree)


def same_step(page, params, loss_of, grads=None):
    params = trainable(params)
    (loss := loss_of(params)).backward()
    found = page.loss, page.pipe.gather(page.grads if grads is None else grads)
    torch.testing.assert_close(found, (loss, optree.tree_map(lambda x: x.grad, params)))


def logits(p, x):
    return (x @ p["body"]).tanh() @ p["head"]


def nll(p, data, rows=slice(None)):
    return F.cross_entropy(logits(p, data["x"][rows]), data["y"][rows])


def plain_loop(params, cls, lr, losses):
    """The parameters after each step."""
    optimizer = cls(optree.tree_leaves(params := trainable(params)), lr)
    for loss_of in losses:
        optimizer.zero_grad()
        loss_of(params).backward()
        optimizer.step()
        yield trainable(params)


def own_loss(page):
    params = dict(page.model.named_parameters())
    grads = {name: page.grads[name] for name in params}
    same_step(page, params, lambda p: torch.func.functional_call(page.model, p, (), page.batch).loss, grads)


def contrastive(page):
    def loss(p):  # Every replica passes the same rows.
        left, right = (page.views[name].repeat(page.world.replicas, 1) @ p["body"] for name in ("left", "right"))
        return -(10 * F.cosine_similarity(left[:, None], right, dim=2)).log_softmax(1).diag().mean()

    same_step(page, {"body": page.weights["body"]}, loss)


def distillation(page):
    def loss(p):
        student, teacher = ((logits(each, page.data["x"]) / 2).softmax(1) for each in (p, page.teacher))
        return 4 * (teacher * (teacher / student).log()).sum(1).mean()

    same_step(page, page.weights, loss, page.grads["student"])
    assert page.pipe.gather(page.grads["teacher"]) == {"body": None, "head": None}


def average(page):
    expected = page.weights
    for params in plain_loop(page.weights, torch.optim.AdamW, 1e-2, [lambda p: nll(p, page.data)] * 3):
        expected = {name: 0.9 * expected[name] + 0.1 * x for name, x in params.items()}
    torch.testing.assert_close((page.pipe.gather(page.average), page.loss), (expected, nll(expected, page.data)))


def loss_scale(page):
    skipped = page.state["skipped"]
    assert 0 < skipped < 6 and page.scale == 2 ** (22 - skipped)
    *_, expected = plain_loop(page.weights, torch.optim.SGD, 0.1, [lambda p: nll(p, page.data)] * (8 - skipped))
    torch.testing.assert_close(page.pipe.gather(page.params), expected, rtol=0, atol=2e-4)


def experts(page):
    def loss(p):
        h, balance = page.data["x"], 0
        for layer in p["layers"]:
            probabilities = (h @ layer["router"]).softmax(1)
            chosen = F.one_hot(probabilities.argmax(1), 4).float()
            h = h + ((probabilities * chosen).T[..., None] * (h @ layer["experts"]).tanh()).sum(0)
            balance += 4 * probabilities.mean(0) @ chosen.mean(0)
        return F.cross_entropy(h @ p["head"], page.data["y"]) + 0.01 * balance

    same_step(page, {"layers": page.layers, "head": page.weights["head"]}, loss)


def diffusion(page):
    def loss(p):
        image, noise, level = page.batch.values()
        large = F.silu(F.conv2d(level.cos() * image + level.sin() * noise, p[0], padding=1) + level)
        small = F.silu(F.conv2d(F.avg_pool2d(large, 2), p[1], padding=1) + level)
        h = F.conv2d(torch.cat([F.interpolate(F.avg_pool2d(small, 2), 4), small], 1), p[2], padding=1)
        return F.mse_loss(F.conv2d(torch.cat([F.interpolate(h, 8), large], 1), p[3], padding=1), noise)

    same_step(page, page.unet, loss)


def multimodal(page):
    def loss(p):
        pairs = zip(page.batch["patches"], page.tokens, strict=True)
        h = torch.stack([torch.cat([(x @ p["vision"]).tanh(), p["table"][row]]).mean(0) for x, row in pairs])
        return F.cross_entropy(h @ p["head"], page.batch["y"])

    same_step(page, page.whole, loss)


def evaluation(page):
    accuracy = (logits(page.weights, page.data["x"]).argmax(1) == page.data["y"]).float().mean()
    torch.testing.assert_close((page.loss, page.accuracy), (nll(page.weights, page.data), accuracy))


def resuming(page):
    orders = [torch.randperm(18, generator=torch.Generator().manual_seed(epoch)) for epoch in range(2)]
    losses = [lambda p, rows=rows: nll(p, page.data, rows) for order in orders for rows in order.split(8)]
    *_, expected = plain_loop(page.weights, torch.optim.AdamW, 1e-2, losses[:5])
    torch.testing.assert_close(page.trained, expected)
    assert fp.load("run")["seen"] == 26


def lora(page):
    def merged(adapters):
        return [w + a @ b for w, (a, b) in zip(page.whole["base"]["layers"], adapters, strict=True)]

    def loss(adapters):
        first, second = merged(adapters)
        return nll({"body": second, "head": page.weights["head"]}, page.data | {"x": (page.data["x"] @ first).tanh()})

    *_, expected = plain_loop(page.adapters, torch.optim.AdamW, 1e-2, [loss] * 3)
    torch.testing.assert_close(page.merged, merged(expected))


ORACLES = {
    "A model's own loss": own_loss,
    "Contrastive training": contrastive,
    "Distillation": distillation,
    "An average of weights": average,
    "float16 with a loss scale": loss_scale,
    "Mixtures of experts": experts,
    "Diffusion with skips": diffusion,
    "Multimodal batches": multimodal,
    "Evaluation with a short last batch": evaluation,
    "Resuming with the data's position": resuming,
    "LoRA": lora,
}


def check_recipes(world, folder):
    oracles = {"Cookbook": lambda page: None} | ORACLES
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The optimizer skips")
        pages.run_in(world, PAGE, folder, lambda heading, page: oracles.pop(heading)(page))
    assert not oracles


def test_the_recipes_in_one_process(tmp_path):
    with fp.local(2) as world:
        check_recipes(world, tmp_path)


@pytest.mark.multiprocess
@pytest.mark.parametrize("replicas", [1, 2])
def test_the_recipes_on_two_processes(tmp_path, replicas):
    launch.job(2).run(check_recipes, tmp_path, replicas=replicas)
