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
    "through int": lambda n: 1 + (int(n) > 9),
    "a dict's key": lambda n: {11: 2, 12: 3}.get(n, 1),
}


def integer():
    space = SimpleNamespace(calls=0)

    def count():
        space.calls += 1
        return space.calls

    return count


def fraction():
    calls = 0.0

    def count():
        nonlocal calls
        calls += 1.0
        return calls

    return count


def length():
    logs = {"rows": []}

    def count():
        logs["rows"].append(3)
        return sum(map(len, logs.values()))

    return count


def countdown():
    rest = [float(n) for n in range(99, 0, -1)]
    return lambda: rest.pop()


def by_name():
    space = SimpleNamespace(calls=np.int64(0))

    def count(name="calls"):
        space.calls += 1
        return vars(space)[name]

    return count


def iterator():
    numbers = itertools.count(1)
    return lambda: next(numbers)


def generator():
    numbers = (n for n in range(1, 100))
    return lambda: next(numbers)


def branch_on_a_counter(world, name, counter):
    def problem():
        count = counter()
        return model(lambda p, h, b: h @ p["w"] * BRANCHES[name](count()))

    (stages, params, batch), plain = problem(), problem()[0]
    parts = fp.Microbatches({"x": x} for x in batch["x"].split(3))
    pipe = fp.Pipeline(stages, fp.schedules.one_f_one_b(2, 4), world, jit=True)
    for _ in range(5):
        close(pipe.gather(pipe.value_and_grad(pipe.shard(params), parts)), autograd(plain, params, parts))


@pytest.mark.parametrize(
    ("name", "counter"),
    [(name, integer) for name in BRANCHES]
    + [("a warm-up", x) for x in (fraction, length, countdown, by_name, iterator, generator)],
)
@pytest.mark.multiprocess
def test_under_jit_a_stage_that_branches_on_its_counter_runs_eagerly(name, counter):
    job(2).run(branch_on_a_counter, name, counter)
    with fp.local(2) as world, pytest.warns(UserWarning, match="jit runs stage .* (with each call|an iterator)"):
        branch_on_a_counter(world, name, counter)


def test_so_does_one_whose_backward_counts():
    def losses(jit):
        space = SimpleNamespace(calls=0)

        def count(_):
            space.calls += 1

        def middle(p, h, b):
            (y := h @ p["w"]).register_hook(count)
            return y * (2 if space.calls >= 8 else 1)

        stages, params, batch = model(middle)
        pipe = fp.Pipeline(stages, fp.schedules.gpipe(2, 4), world, jit=jit)
        return [pipe.value_and_grad(params, batch)[0] for _ in range(4)]

    with fp.local(2) as world, pytest.warns(UserWarning, match="its backward counts in space.calls"):
        close(losses(True), eager := losses(False))
    assert eager[0] == eager[1] != eager[2]


def test_jit_refuses_a_stage_that_computes_from_a_file():
    file = io.StringIO("123456789")
    stages, params, batch = model(lambda p, h, b: h @ p["w"] * int(file.read(1)))
    with fp.local(2) as world, pytest.raises(fp.Error, match="another result"):
        fp.Pipeline(stages, fp.schedules.gpipe(2, 2), world, jit=True).value_and_grad(params, batch)


@pytest.mark.filterwarnings("error:jit runs stage")
def test_a_stage_that_only_counts_and_logs_is_traced():
    space, log, calls, by_name = SimpleNamespace(calls=0), [], 0, {"middle": 0}

    def middle(p, h, b):
        nonlocal calls
        space.calls = space.calls + 1
        calls += 1
        by_name["middle"] += 1
        log.append(f"call {space.calls:3d}")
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
