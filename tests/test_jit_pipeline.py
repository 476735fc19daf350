"""jit through the public interface."""

from dataclasses import replace

import models
import pytest
import torch
import torch.nn.functional as F
from launch import job

import fpipe as fp


@pytest.mark.parametrize("name", models.SCHEDULES)
def test_every_schedule_gives_the_whole_batchs_gradients(name):
    (stages, params), batch = models.model(), models.tokens()
    with fp.local(2) as world:
        found = models.step(world, stages, models.schedule(name, 2, 4), params, batch, jit=True)
    models.close(found, models.autograd(stages, params, batch))


def noisy(p, h, batch):
    return F.dropout(models.block(p, h, batch), 0.3)


def test_traced_eager_and_rematerialised_stages_mix_with_the_same_random_numbers():
    (stages, params), batch = models.model(), models.tokens()
    stages[1:-1] = [replace(stage, fn=noisy) for stage in stages[1:-1]]
    mixed = [replace(stage, jit=number % 3 != 1, remat=number in (2, 4)) for number, stage in enumerate(stages)]
    options = {"key": 3, "frozen": ["blocks.0.w", "blocks.2"]}
    with fp.local(2) as world:
        found = models.step(world, mixed, fp.schedules.zbv(2, 4), params, batch, **options)
    models.close(found, fp.sequential(stages, params, batch, microbatches=4, **options))


def test_apply_and_loss_work_between_training_steps():
    (stages, params), batch = models.model(), models.tokens()
    value, grads = models.autograd(stages, params, batch)
    with fp.local(2) as world:
        pipe = fp.Pipeline(stages, fp.schedules.zbv(2, 5), world, jit=True)
        models.close(torch.func.grad(pipe.loss)(params, batch), grads)
        with torch.inference_mode():
            models.close(pipe.apply(params, batch), value)
        models.close(pipe.apply(params, batch), value)
        models.close(pipe.value_and_grad(params, batch), (value, grads))


def sharded_steps(world):
    (stages, params), batch = models.model(), models.tokens(rows=8)
    ours = {name: rows.chunk(2)[world.replica] for name, rows in batch.items()}
    pipe = fp.Pipeline(stages, fp.schedules.zbv(1, 4), world, jit=True, sharded=True)
    for _ in range(2):
        value, grads = pipe.value_and_grad(pipe.shard(params), ours)
        models.close((value, pipe.gather(grads)), models.autograd(stages, params, batch))


def test_sharded_parameters_work_on_real_processes():
    job(2).run(sharded_steps, replicas=2)
