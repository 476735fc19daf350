"""Stages that keep logs are valid. The audit neither refuses them nor leaves its own values in the logs."""

import collections
import contextvars
import dataclasses
import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from launch import job
from models import autograd, close
from test_audit import function, hooked, model

import fpipe as fp
from fpipe.audit import captures
from fpipe.audit.snapshots import Snapshot
from fpipe.runtime.engines import Engines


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


def test_a_dict_may_have_a_key_whose_hash_has_changed():
    run = dataclasses.make_dataclass("Run", ["epoch"], unsafe_hash=True)(0)
    notes = {run: "first"}
    run.epoch += 1
    assert train(lambda *_: len(notes), 3)[-1] == 4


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


def log_on_one_partner(world, name):
    log, meter, is_first = [], SimpleNamespace(total=0.0), world.process == 0

    def mean(x):
        torch.distributed.all_reduce(x := x.detach().clone())
        return x / 2

    def logged(h):
        meter.total += h.sum().item()
        log.append(round(meter.total))
        return hooked(lambda g: log.append(g.sum().item()))(h)

    def at_once(h):
        return (logged(h) if is_first else h) * mean(torch.ones(()))

    def later(h):
        return (logged(h) if is_first and step == 1 else h) * mean(torch.ones(()))

    def in_the_backward(h):
        if is_first:
            log.append(h.sum().item())
        return function(lambda g, _: mean(g))(h)

    def a_later_collective(h):
        if step == 1 and mean(h).any() and is_first:
            log.append(h.detach().norm())
        return h

    layer, step = locals()[name], 0
    stages, params, batch = model(lambda p, h, b: layer(h) @ p["w"])
    stages.insert(1, stages[1])
    silent = [fp.Stage(lambda p, h, b: h @ p["w"], "b") if stage is stages[1] else stage for stage in stages]
    pipe = fp.Pipeline(stages, fp.schedules.gpipe(1, 2), world)
    for step in range(3):  # noqa: B007
        close(pipe.value_and_grad(pipe.shard(params), batch), autograd(silent, params, fp.Microbatches([batch])))


@pytest.mark.multiprocess
@pytest.mark.parametrize("name", ["at_once", "later", "in_the_backward", "a_later_collective"])
def test_one_partner_in_a_collective_may_log_alone(name):
    job(2).run(log_on_one_partner, name, replicas=2, timeout=5)


def test_a_log_with_a_name_for_each_step_soon_costs_no_runs():
    logs = {f"step {step}": {} for step in range(14)}
    assert train(lambda step, h, b: logs[f"step {step}"].update(rows=len(h)), 14)[-3:] == [4, 4, 4]


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    rows: int = 0


def keepers():
    """By name: a log that fails on a value that it has never had."""
    space, names = SimpleNamespace(is_ready=False, calls=0, longest=None), []
    frozen, variable = Frozen(), contextvars.ContextVar("rows")

    def set_up(step, h, b):
        if not space.is_ready:
            assert not names
            names.extend(["a name"] * 9)
            space.is_ready = True

    def longest(step, h, b):
        space.longest = max(space.longest, len(h)) if space.calls else len(h)
        space.calls += 1

    return {
        "a set-up": set_up,
        "a maximum": longest,
        "a frozen class": lambda step, h, b: object.__setattr__(frozen, "rows", frozen.rows + len(h)),
        "a context variable": lambda step, h, b: variable.set(variable.get(0) + len(h)),
    }


@pytest.mark.parametrize("name", keepers())
def test_a_log_may_fail_on_another_processs_values(name):
    assert train(keepers()[name], 2)[1] == 4


def test_stages_may_share_settings():
    """One is set for the backward, as in gradient reversal. The other gets a default, which the caller anneals."""
    settings, unused = SimpleNamespace(strength=1.0, temperature=None), torch.nn.LazyLinear(4)
    reverse = function(lambda g, _: -settings.strength * g)

    def middle(p, h, b):
        settings.strength = 0.5 + step / 10
        if settings.temperature is None:
            settings.temperature = h.data.shape[-1] ** 0.5
        return reverse(h @ p["w"]) / settings.temperature if unused.training else h

    stages, params, batch = model(middle)
    stages.insert(1, stages[1])
    with fp.local(2) as world:
        pipe = fp.Pipeline(stages, fp.schedules.gpipe(2, 1), world)
        for step in range(16):  # noqa: B007
            close(pipe.value_and_grad(params, batch), autograd(stages, params, fp.Microbatches([batch])))
            settings.temperature *= 0.99


def test_stages_with_meters_of_their_own_are_searched_once_each(monkeypatch):
    def metered():
        meter = SimpleNamespace(rows=0)
        return fp.Stage(lambda _, h, b: setattr(meter, "rows", meter.rows + len(h)) or h)

    find, searches = captures.find, itertools.count()
    monkeypatch.setattr(captures, "find", lambda roots: (next(searches), find(roots))[1])
    stages, params, batch = model(lambda p, h, b: h @ p["w"])
    stages[1:1] = [metered() for _ in range(30)]
    with fp.local(1) as world:
        fp.Pipeline(stages, fp.schedules.gpipe(1, 2), world).value_and_grad(params, batch)
    assert next(searches) < 2 * len(stages)


@pytest.mark.parametrize("rows", [100, 10_000])
def test_a_captured_data_set_is_not_read_in_every_step(rows):
    data = [{"ids": list(range(128))} for _ in range(rows)]
    holders = captures.find({0: lambda: len(data)}).holders.values()
    assert sum(len(holder.entries()) for holder in holders) < (300 if rows == 100 else 30)


def test_a_new_entry_is_seen_in_a_long_dict_that_keeps_its_size():
    table = dict.fromkeys(range(300))
    snapshot = Snapshot(captures.find({0: lambda: table}))
    assert not list(snapshot.changes())
    table["new"] = table.pop(0)
    assert [change.key for change in snapshot.changes()] == ["new"]


def test_what_a_loaders_thread_fetches_during_an_extra_run_stays():
    class Loader:
        def __init__(self, pool):
            self.pool, self.ready, self.source = pool, collections.deque(), itertools.count()

        def __next__(self):
            return self.ready.popleft()

        def let_it_work(self):
            self.pool.submit(lambda: self.ready.append(next(self.source))).result()

    with ThreadPoolExecutor(1) as pool, fp.local(2) as world:
        loader, meter = Loader(pool), SimpleNamespace(calls=0)

        def middle(p, h, b):
            meter.calls += 1
            loader.let_it_work()
            return h @ p["w"]

        stages, params, batch = model(middle)
        fp.Pipeline(stages, fp.schedules.gpipe(2, 3), world).value_and_grad(params, batch)
    assert list(loader.ready) == list(range(next(loader.source)))


@pytest.mark.parametrize("start", [0, 1])
def test_a_log_may_open_its_file_at_its_first_line(start, tmp_path):
    files, path = {}, tmp_path / "log"

    def log(step, h, b):
        if step >= start:
            if not files:
                files["log"] = path.open("w")
            print(step, file=files["log"], flush=True)

    calls = train(log, 3)
    files["log"].close()
    assert path.read_text().split() == [str(step) for step in range(start, 3) for _ in range(calls[step])]


@pytest.mark.parametrize("microbatches", [1, 2, 4])
def test_a_step_may_fill_an_array_to_its_end(microbatches):
    x, log = torch.randn(8, 4), SimpleNamespace(rows=np.zeros((8, 4), np.float32), end=0)

    def collect(_, h, b):
        log.rows[log.end : log.end + len(h)] = h.detach().numpy()
        log.end += len(h)
        return fp.Sum(h.sum())

    with fp.local(2) as world:
        stages = [fp.Stage(lambda _, h, b: b * 2), fp.Stage(collect)]
        fp.Pipeline(stages, fp.schedules.gpipe(2, microbatches), world).apply({}, x)
    assert log.end == 8 and np.array_equal(log.rows, x * 2)


@pytest.mark.parametrize("size", [2, 300])
def test_a_running_total_stays_in_step_with_its_count(size):
    meter = SimpleNamespace(total=0, count=0)

    def log(step, h, b):
        meter.total += h.new_ones(size, size)
        meter.count += 1

    train(log, 2)
    assert meter.total[0, 0] == meter.count


def test_a_step_that_runs_again_keeps_its_logs_once_and_a_flag_from_outside():
    run, stop, runs = {"calls": 0, "stop": False}, [], itertools.count()

    def middle(p, h, b):
        run["calls"] += 1 + 0 * len(stop)
        return h @ p["w"]

    def begin(engines, news=None, begin=Engines.begin):
        begin(engines, news)
        if news is not None:  # as a signal handler may
            next(runs)
            run["stop"] = True
            stop.append(True)

    stages, params, batch = model(middle)
    stages.insert(1, stages[1])
    with fp.local(2) as world, mock.patch.object(Engines, "begin", begin):
        fp.Pipeline(stages, fp.schedules.gpipe(2, 2), world).apply(params, batch)
    assert next(runs) and run == {"calls": 4, "stop": True} and stop
