"""A module's stages, sharded over replicas in real processes: for training, and for its other methods."""

import copy

import pytest
import torch
from launch import job
from models import close
from torch import nn

import fpipe as fp


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(*(nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(3)))
        self.decoder = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 5))

    def encode(self, x):
        return self.encoder(x)

    def reconstruction_error(self, x):
        return fp.Mean((self.decoder(self.encode(x)) @ self.encoder[0][0].weight - x).square().sum(), len(x))


def check(world):
    torch.manual_seed(0)
    module, x = Autoencoder().double(), torch.randn(11, 5, dtype=torch.float64)
    cuts, mine = ["encoder.*", "decoder.*"], x.tensor_split(world.replicas)[world.replica]
    train = fp.from_module(module, Autoencoder.reconstruction_error, x[:2], cuts=cuts)
    codes = fp.from_module(module, lambda module, x: fp.Concat(module.encode(x)), x[:2], cuts=cuts)
    oracle = copy.deepcopy(module)
    loss = oracle.reconstruction_error(x).total / len(x)
    loss.backward()
    expected = {name: leaf.grad for name, leaf in oracle.named_parameters()}

    pipe = fp.Pipeline(train.stages, fp.schedules.zbv(2, 2), world, sharded=True)
    params = pipe.shard(train.params)
    close(pipe.gather(torch.func.grad(pipe.loss)(params, mine)), expected)
    close(fp.Pipeline(codes.stages, pipe.schedule, world, sharded=True).apply(params, mine), oracle.encode(x))
    planned = fp.plan(train.stages, train.params, mine, world, microbatches=2, sharded=True)
    value, grads = planned.value_and_grad(planned.shard(train.params), mine)
    close((value, planned.gather(grads)), (loss, expected))
    close(fp.sequential(train.stages, train.params, x), (loss, expected))


@pytest.mark.multiprocess
def test_training_planning_and_another_method():
    job(4).run(check, replicas=2)
