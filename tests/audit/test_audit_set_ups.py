"""A stage may write to a captured tensor once, unless it would have written something else for another microbatch."""

import functools
from types import SimpleNamespace

import pytest
import torch
from launch import job
from models import autograd, close
from test_audit import last, model
from test_audit_caches import REFUSAL
from torch import nn

import fpipe as fp

pytestmark = pytest.mark.filterwarnings("ignore:jit runs stage")


class Scale(nn.Module):
    """Writes its scale in its first call, as ActNorm does."""

    def __init__(self, write):
        super().__init__()
        self.write, self.scale = write, nn.Buffer(torch.ones(4))
        self.is_ready = nn.Buffer(torch.tensor(False))

    def forward(self, h):
        if not self.is_ready:
            self.write(self.scale, h.detach())
            self.is_ready.fill_(True)
        return h * self.scale


def with_a_python_flag(write):
    space = SimpleNamespace(scale=torch.ones(4), is_ready=False)

    def scaled(h):
        if not space.is_ready:
            write(space.scale, h.detach())
            space.is_ready = True
        return h * space.scale

    return scaled


FROM_THE_BATCH = {
    "copy_": lambda scale, h: scale.copy_(h.std(0)),
    "an index": lambda scale, h: scale.__setitem__(0, h.std().item()),
    "through data": lambda scale, h: scale.data.div_(h.std()),
    "new data": lambda scale, h: setattr(scale, "data", h.std(0)),
}


def calibrate(world, layer, microbatches=3, **options):
    stages, params, batch = model(lambda p, h, b: layer(h @ p["w"]), **options)
    pipe = fp.Pipeline(stages, fp.schedules.one_f_one_b(world.size, microbatches), world)
    with pytest.raises(fp.Error, match=REFUSAL):
        for step in range(1 + (microbatches == 1)):
            pipe.value_and_grad(pipe.shard(params), {"x": batch["x"] + step * batch["x"].square()})


@pytest.mark.parametrize("make", [Scale, with_a_python_flag])
@pytest.mark.parametrize("name", FROM_THE_BATCH)
@pytest.mark.parametrize("options", [{}, {"remat": True}, {"jit": True}], ids=str)
def test_a_calibration_in_place_is_refused(make, name, options):
    with fp.local(2) as world:
        calibrate(world, make(FROM_THE_BATCH[name]), **options)


def test_with_one_microbatch_the_next_step_shows_it():
    with fp.local(2) as world:
        calibrate(world, Scale(FROM_THE_BATCH["copy_"]), microbatches=1)


def calibrate_for_another_stage(world):
    layer = Scale(FROM_THE_BATCH["copy_"])
    stages, params, batch = model(lambda p, h, b: layer(h @ p["w"]))
    stages[2] = fp.Stage(lambda w, h, b: last(w, h * layer.scale, b), "c")
    pipe = fp.Pipeline(stages, fp.schedules.gpipe(world.size, 2), world, cuts=[2][: world.size - 1])
    with pytest.raises(fp.Error, match=REFUSAL):
        pipe.value_and_grad(pipe.shard(params), batch)


@pytest.mark.multiprocess
@pytest.mark.parametrize("replicas", [1, 2])
def test_it_is_refused_in_processes_too(replicas):
    job(2).run(calibrate_for_another_stage, replicas=replicas)


def with_a_flag_out_of_sight(write):
    scale = torch.ones(4)
    set_up = functools.cache(lambda: write(scale, None))
    return lambda h: (set_up(), h * scale)[1]


def with_a_counter(write):
    space = SimpleNamespace(scale=torch.ones(4), calls=0)

    def scaled(h):
        if not space.calls:
            write(space.scale, h)
        space.calls += 1
        return h * space.scale

    return scaled


def set_up(world, make, options):
    layer = make(lambda scale, _: scale.div_(2))
    stages, params, batch = model(lambda p, h, b: layer(h @ p["w"]), **options)
    stages.insert(1, stages[1])
    plain = model(lambda p, h, b: h @ p["w"] / 2)[0]
    pipe = fp.Pipeline(stages, fp.schedules.gpipe(world.size, 3), world, cuts=[2][: world.size - 1])
    for _ in range(3):
        value, grads = pipe.value_and_grad(pipe.shard(params), batch)
        close((value, pipe.gather(grads)), autograd([*plain[:2], *plain[1:]], params, fp.Microbatches([batch])))


@pytest.mark.multiprocess
@pytest.mark.parametrize("make", [with_a_python_flag, with_a_flag_out_of_sight, with_a_counter])
@pytest.mark.parametrize("options", [{}, {"remat": True}, {"jit": True}], ids=str)
def test_a_set_up_from_constants_writes_once(make, options):
    job(2).run(set_up, make, options)
    for ranks in (1, 2):
        with fp.local(ranks) as world:
            set_up(world, make, options)


def test_its_flag_may_be_a_buffer():
    with fp.local(2) as world:
        set_up(world, Scale, {})
