"""Stages that keep logs are valid. The audit neither refuses them nor leaves its own values in the logs."""

import collections
import itertools
import math
from types import SimpleNamespace

import pytest
import torch
from launch import job
from models import autograd, close
from test_audit import hooked, model

import fpipe as fp
from fpipe.audit import captures


def train(log, steps):
    """Two stages call `log(step, h, batch)`. Returns the number of their calls in each step."""
    counter, calls = itertools.count(), []

    def middle(p, h, b):
        next(counter)
        log(step, h.detach(), b)
        return h @ p["w"]

    stages, params, batch = model(middle)
    stages.insert(1, stages[1])
    parts, step = fp.Microbatches({"x": x} for x in batch["x"].chunk(2)), 0
    silent = [fp.Stage(lambda p, h, b: h @ p["w"], "b") if stage.fn is middle else stage for stage in stages]
    with fp.local(2) as world:
        pipe = fp.Pipeline(stages, fp.schedules.gpipe(2, 2), world)
        for step in range(steps):  # noqa: B007
            start = next(counter)
            close(pipe.value_and_grad(params, parts), autograd(silent, params, parts))
            calls.append(next(counter) - start - 1)
    return calls


@pytest.mark.parametrize("in_place", [False, True])
def test_running_totals_may_begin_in_any_step(in_place):
    totals = collections.defaultdict(float)

    def log(step, h, b):
        if step and in_place:
            totals[min(step, 6)] += h.norm()
        elif step:
            totals[min(step, 6)] = totals[min(step, 6)] + h.norm()

    train(log, 17)
    assert all(total > 0 for total in totals.values())


def test_there_may_be_a_total_for_each_example():
    totals = collections.defaultdict(float)

    def log(step, h, b):
        for row, values in zip(b["x"], h, strict=True):
            totals[step, float(row[0])] += values.norm()

    train(log, 17)
    assert len(totals) == 17 * 12


def test_a_total_that_begins_later_may_not_be_read():
    totals = {"norm": 0.0}

    def middle(p, h, b):
        if b["on"]:
            totals["norm"] += h.detach().norm()
        return h @ p["w"] * (1 + 1e-9 * float(totals["norm"]))

    stages, params, batch = model(middle)
    with fp.local(1) as world:
        pipe = fp.Pipeline(stages, fp.schedules.gpipe(1, 2), world)
        pipe.value_and_grad(params, batch | {"on": False})
        with pytest.raises(fp.Error, match=r"totals\.norm by stage 1"):
            pipe.value_and_grad(params, batch | {"on": True})


def test_a_log_with_a_new_key_for_each_call_soon_costs_no_runs():
    seen = {}
    calls = train(lambda step, h, b: seen.__setitem__(len(seen), b["x"]), 4)
    assert calls[0] < 40 and calls[2:] == [4, 4]


@pytest.mark.parametrize("show", [float, round])
def test_a_meter_keeps_its_true_mean(show):
    meter = SimpleNamespace(total=0.0, count=0, ones=0.0, history=[])

    def log(step, h, b):
        meter.total += h.new_ones(()).item()
        meter.ones += h.new_ones(())
        meter.count += 1
        meter.shown = show(meter.total)
        if step == 15 and meter.count % 2 == 0:
            meter.history.append(meter.total / meter.count)

    train(log, 17)
    assert meter.total == meter.ones == meter.count
    assert not math.isnan(meter.shown) and set(meter.history) == {1.0}


def test_a_log_of_gradients_has_only_real_ones():
    norms = []
    stages, params, batch = model(lambda p, h, b: hooked(lambda g: norms.append(g.norm()))(h @ p["w"]))
    with fp.local(2) as world:
        pipe = fp.Pipeline(stages, fp.schedules.gpipe(2, 2), world)
        for _ in range(2):
            pipe.value_and_grad(params, batch, count=12)
    found = norms.copy()
    norms.clear()
    autograd(stages, params, fp.Microbatches({"x": x} for x in batch["x"].chunk(2)))
    close(found[:2], found[2:])
    close(sorted(found[:2]), sorted(norms))


def log_on_one_partner(world):
    log = []

    def middle(p, h, b):
        torch.distributed.all_reduce(one := torch.ones(()))
        if world.process == 0:
            log.append(h.sum().item())
            h = hooked(lambda g: log.append(g.sum().item()))(h)
        return h @ p["w"] * one

    stages, params, batch = model(middle)
    stages.insert(1, stages[1])
    silent = [fp.Stage(lambda p, h, b: h @ p["w"] * 2, "b") if stage.fn is middle else stage for stage in stages]
    pipe = fp.Pipeline(stages, fp.schedules.gpipe(1, 1), world)
    for _ in range(2):
        close(pipe.value_and_grad(pipe.shard(params), batch), autograd(silent, params, fp.Microbatches([batch])))


@pytest.mark.multiprocess
def test_one_partner_in_a_collective_may_log_alone():
    job(2).run(log_on_one_partner, replicas=2, timeout=5)


@pytest.mark.parametrize("rows", [100, 10_000])
def test_a_captured_data_set_is_not_read_in_every_step(rows):
    data = [{"ids": list(range(128))} for _ in range(rows)]
    holders = captures.find({0: lambda: len(data)}).holders.values()
    assert sum(len(holder.entries()) for holder in holders) < (300 if rows == 100 else 30)
