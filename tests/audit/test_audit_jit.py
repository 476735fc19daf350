"""A trace does not run a stage's Python, and so moves neither its counters nor its iterators."""

import io
import itertools
import json
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from launch import job
from models import autograd, close
from test_audit import model

import fpipe as fp

ITERATORS = {
    "count": lambda: itertools.count(1),
    "cycle": lambda: itertools.cycle([1, 2]),
    "generator": lambda: (n / 10 for n in range(1, 100)),
}


@pytest.mark.parametrize("name", ITERATORS)
def test_jit_refuses_a_stage_that_computes_from_an_iterator(name):
    factors = ITERATORS[name]()
    stages, params, batch = model(lambda p, h, b: h @ p["w"] * next(factors))
    with fp.local(2) as world, pytest.raises(fp.Error, match="another result"):
        fp.Pipeline(stages, fp.schedules.gpipe(2, 2), world, jit=True).value_and_grad(params, batch)


BRANCHES = {
    "a warm-up": lambda n: 1 if n < 11 else 2,
    "a late ramp": lambda n: 1 + max(0, n - 9) / 10,
    "a staircase": lambda n: 2 ** (n // 7),
    "a period": lambda n: 2 if n % 5 == 0 else 1,
    "a ramp by a rate": lambda n: max(1, 0.1 * n),
    "a late decay": lambda n: min(1, 10 / n),
    "a table": lambda n: ([1] * 10 + [2] * 90)[n],
    "after a test of its type": lambda n: {int: 1}[type(n)] + (n > 10),
    "NumPy's ramp": lambda n: float(np.interp(n, [10, 20], [1, 2])),
}


def branch_on_a_counter(world, name):
    def problem():
        space = SimpleNamespace(calls=0)

        def middle(p, h, b):
            space.calls += 1
            return h @ p["w"] * BRANCHES[name](space.calls)

        return model(middle)

    (stages, params, batch), plain = problem(), problem()[0]
    parts = fp.Microbatches({"x": x} for x in batch["x"].split(3))
    pipe = fp.Pipeline(stages, fp.schedules.one_f_one_b(2, 4), world, jit=True)
    for _ in range(5):
        close(pipe.gather(pipe.value_and_grad(pipe.shard(params), parts)), autograd(plain, params, parts))


@pytest.mark.parametrize("name", BRANCHES)
@pytest.mark.multiprocess
def test_under_jit_a_stage_that_branches_on_its_counter_runs_eagerly(name):
    job(2).run(branch_on_a_counter, name)
    with fp.local(2) as world, pytest.warns(UserWarning, match="stage 1 .* looks at a count of its calls"):
        branch_on_a_counter(world, name)


@pytest.mark.filterwarnings("error:jit runs stage")
def test_a_stage_that_only_logs_its_counter_is_traced():
    space, log = SimpleNamespace(calls=0), {}

    def middle(p, h, b):
        space.calls += 1
        log[space.calls] = f"call {space.calls:3d}"
        return h @ p["w"]

    stages, params, batch = model(middle)
    with fp.local(2) as world:
        pipe = fp.Pipeline(stages, fp.schedules.gpipe(2, 4), world, jit=True)
        pipe.value_and_grad(params, batch)
        before = space.calls
        close(
            pipe.value_and_grad(params, batch),
            autograd(model(lambda p, h, b: h @ p["w"])[0], params, fp.Microbatches([batch])),
        )
    assert space.calls == before + 1


@pytest.mark.filterwarnings("error:jit runs stage")
def test_a_counter_that_is_written_to_a_file_is_a_plain_number_there():
    space, file = SimpleNamespace(calls=0), io.BytesIO()

    def middle(p, h, b):
        space.calls += 1
        pickle.dump([space.calls, json.dumps(space.calls), "%d" % space.calls], file)  # noqa: UP031
        return h @ p["w"]

    stages, params, batch = model(middle)
    with fp.local(2) as world:
        fp.Pipeline(stages, fp.schedules.gpipe(2, 4), world, jit=True).value_and_grad(params, batch)
    assert b"fpipe" not in file.getvalue()
