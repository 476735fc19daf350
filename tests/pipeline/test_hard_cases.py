"""Every hard case, under every schedule, with default settings."""

import pytest
from hard_cases import CASES
from launch import job
from models import SCHEDULES, autograd, close, schedule, step

import fpipe as fp


def check(world, name, schedules=SCHEDULES):
    stages, params, batch, frozen, microbatches, tolerance = CASES[name]()
    expected = autograd(stages, params, batch, frozen)
    for program in schedules:
        actual = step(world, stages, schedule(program, world.size, microbatches), params, batch, frozen=frozen)
        close(actual, expected, tolerance)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_in_one_process(name):
    with fp.local(4) as world:
        check(world, name)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.multiprocess
def test_in_real_processes(name):
    job(2).run(check, name)
