"""A pipeline returns what autograd gives on the whole batch."""

import pytest
from launch import job
from models import SCHEDULES, autograd, close, model, schedule, step, tokens
from random_programs import random_schedule

import fpipe as fp


def check(world, program):
    stages, params = model(max(6, program.stages))
    batch = tokens(max(10, program.microbatches))
    close(step(world, stages, program, params, batch), autograd(stages, params, batch))


def check_every_schedule(world):
    for name in SCHEDULES:
        for microbatches in (1, 4, 7):
            check(world, schedule(name, world.size, microbatches))


def check_random_programs(world, seeds):
    programs = [program for program in map(random_schedule, seeds) if program.ranks == world.size]
    for program in programs:
        check(world, program)
    return len(programs)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.slow
def test_every_schedule_equals_autograd_in_one_process(ranks):
    with fp.local(ranks) as world:
        check_every_schedule(world)


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.multiprocess
def test_every_schedule_equals_autograd_in_real_processes(ranks):
    job(ranks).run(check_every_schedule)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.slow
def test_random_programs_equal_autograd_in_one_process(ranks):
    with fp.local(ranks) as world:
        assert check_random_programs(world, range(120)) > 10


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.multiprocess
def test_random_programs_equal_autograd_in_real_processes(ranks):
    assert job(ranks).run(check_random_programs, range(120, 220))[0] > 10
