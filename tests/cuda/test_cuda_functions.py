"""Autograd runs the backward of `pipe(...)`, which is a whole step, on the device's own thread."""

import threading

import pytest
import test_functions
import torch
from gpus import gpus

import fpipe as fp


@pytest.mark.parametrize("check", [test_functions.check_every_reducer, test_functions.check_ranks_that_differ])
def test_on_two_ranks(check):
    gpus(2).run(check)


def test_two_by_two():
    gpus(4).run(test_functions.check_idle_replica, replicas=2)


def keeps_its_modes(world):
    seen = {}

    def stage(w, h, x):
        modes = torch.cuda.current_device(), torch.cuda.current_stream(), torch.is_autocast_enabled("cuda")
        seen[threading.get_ident()] = *modes, torch.ones(1).device
        return torch.nn.functional.dropout((x if h is None else h) * w, 0.5)

    stages = [fp.Stage(stage, ""), fp.Stage(lambda *args: fp.Concat(stage(*args)), "")]
    pipe = fp.Pipeline(stages, fp.schedules.zb_h1(2, 2), world)
    w, x = pipe.shard(torch.tensor(2.0, requires_grad=True)), torch.ones(64, requires_grad=True)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()), torch.autocast("cuda"), world.device:
        towers = pipe(w, x), pipe(w, 2 * x)  # Neither backward may begin within the other.
        loss = towers[0].sum() + towers[1].sum()
    loss.backward()
    torch.cuda.synchronize()
    assert list(seen.values()) == [(world.device.index, stream, True, world.device)] * 2
    assert loss > 0 and w.grad == loss and x.grad.sum() == loss.cpu()


def test_the_backward_has_the_calls_device_stream_modes_and_random_numbers():
    gpus(2).run(keeps_its_modes)
