"""Train a stock ResNet, whose BatchNorm statistics are the pipeline's state, then test it in eval mode.

    torchrun --nproc-per-node 2 examples/train_vision.py

The images are noisy stripes that run in one of four directions, so there is nothing to download.
"""

import torch
import torch.nn.functional as F
from transformers import ResNetConfig, ResNetForImageClassification

import fpipe as fp


def stripes(seed, count=32, size=32):
    generator = torch.Generator().manual_seed(seed)  # every rank makes the same batch
    labels = torch.randint(4, (count,), generator=generator)
    angle, phase = labels.view(-1, 1, 1, 1) * torch.pi / 4, 7 * torch.rand(count, 1, 1, 1, generator=generator)
    waves = (angle.cos() * torch.arange(size) + angle.sin() * torch.arange(size)[:, None] + phase).sin()
    return {"images": waves + torch.randn(count, 3, size, size, generator=generator), "labels": labels}


def loss_fn(model, batch):
    return fp.Mean(
        F.cross_entropy(model(batch["images"]).logits, batch["labels"], reduction="sum"), len(batch["labels"])
    )


def accuracy(model, batch):
    return fp.Mean((model(batch["images"]).logits.argmax(1) == batch["labels"]).sum(), len(batch["labels"]))


torch.manual_seed(0)
model = ResNetForImageClassification(
    ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[2, 2], num_labels=4)
)
cuts = "resnet.encoder.stages.*.layers.*"
train = fp.from_module(model, loss_fn, stripes(0, 2), cuts=cuts)
test = fp.from_module(model.eval(), accuracy, stripes(0, 2), cuts=cuts, state=train.state)

with fp.connect() as world:
    schedule = fp.schedules.zb_h1(world.size, 4)
    pipe, tester = fp.Pipeline(train.stages, schedule, world), fp.Pipeline(test.stages, schedule, world)
    optimizer = fp.optim.adamw(3e-3)
    params, statistics = pipe.shard(train.params), train.state
    state = optimizer.init(params)
    for step in range(30):
        loss, grads, statistics = pipe.value_and_grad(params, stripes(step), state=statistics)
        params, state = optimizer.update(grads, state, params)
    right, _ = tester.apply(params, stripes(1000, 256), state=statistics)
    if world.process == 0:
        print(f"last loss {loss:.4f}, test accuracy {right:.3f}")
