"""jit through the public interface."""

from dataclasses import replace

import models
import pytest
import torch
import torch.nn.functional as F
from hard_cases import CASES
from launch import job
from module_checks import check

import fpipe as fp

pytestmark = pytest.mark.filterwarnings("error:jit runs stage")


@pytest.mark.parametrize("name", models.SCHEDULES)
@pytest.mark.slow
def test_every_schedule_gives_the_whole_batchs_gradients(name):
    (stages, params), batch = models.model(), models.tokens()
    with fp.local(2) as world:
        found = models.step(world, stages, models.schedule(name, 2, 4), params, batch, jit=True)
    models.close(found, models.autograd(stages, params, batch))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_every_hard_case_is_right_or_cannot_be_traced(name):
    stages, params, batch, frozen, microbatches, tolerance = CASES[name]()
    with fp.local(2) as world:
        arguments = world, stages, fp.schedules.zbv(2, microbatches), params, batch
        if name == "shapes_that_depend_on_the_data":
            with pytest.raises(fp.Error, match=r"(?s)a shape depends.*hard_cases.py.*jit=False"):
                models.step(*arguments, jit=True)
            stages[1], stages[6] = (replace(stages[number], jit=False) for number in (1, 6))
        found = models.step(*arguments, frozen=frozen, jit=True)
    models.close(found, models.autograd(stages, params, batch, frozen), tolerance)


def test_a_module_cut_by_from_module_is_traced():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.ReLU(inplace=True)]
    module = torch.nn.Sequential(*layers, torch.nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0))
    batches = [{"x": torch.randn(rows, 4)} for rows in (3, 3, 5)]
    check(module, lambda module, batch: fp.Sum(module(batch["x"]).sin().sum()), batches, "[123]", ["zbv"], jit=True)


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


@pytest.mark.multiprocess
def test_sharded_parameters_work_on_real_processes():
    job(2).run(sharded_steps, replicas=2)
