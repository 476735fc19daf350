"""R, OFFLOAD and FETCH change what a rank holds, and nothing that it returns."""

import weakref
from random import Random

import pytest
import torch
import torch.nn.functional as F
from forests import dense, forest
from forests import model as model_with_carries
from launch import job
from models import SCHEDULES, autograd, close, model, schedule, tokens
from test_semantics import with_batch_norm
from torch.utils.flop_counter import FlopCounterMode

import fpipe as fp
from fpipe.core import internals
from fpipe.programs.forests import Forest
from fpipe.schedules.greedy import Problem

PASSES = {"R": fp.passes.recompute, "FETCH": fp.passes.offload}


def count(order, kind):
    return sum(action.kind == kind for row in order.actions for action in row)


def check_equal_to_autograd(world, kind, names, options):
    for name in names:
        order = PASSES[kind](schedule(name, world.size, 4), 1)
        assert count(order, kind)
        (stages, params), batch = model(), tokens(8 * world.replicas)
        pipe = fp.Pipeline(stages, order, world, **options)
        own, rows = (
            pipe.shard(params),
            slice(None) if world.processes == 1 else slice(world.replica, None, world.replicas),
        )
        for _ in range(2):
            loss, grads = pipe.value_and_grad(own, {name: x[rows] for name, x in batch.items()})
            close((loss, pipe.gather(grads)), autograd(stages, params, batch))


@pytest.mark.parametrize("kind", PASSES)
def test_under_every_schedule(kind):
    with fp.local(2) as world:
        check_equal_to_autograd(world, kind, SCHEDULES, {})


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.slow
@pytest.mark.filterwarnings("error:jit runs stage")
def test_with_jit(kind):
    with fp.local(2) as world:
        check_equal_to_autograd(world, kind, ["zbv"], {"jit": True})


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.multiprocess
def test_sharded_in_real_processes(kind):
    assert job(4).run(check_equal_to_autograd, kind, ["zbv", "gpipe"], {"sharded": True}, replicas=2) == [None] * 4


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("remat", [False, True])
def test_a_step_of_another_forest_saves_memory_in_the_same_way(kind, remat):
    (stages, params), batch = model_with_carries(remat=remat), forest(3, 9)
    with fp.local(2) as world:
        pipe = fp.Pipeline(stages, PASSES[kind](schedule("zbv", 2, 4), 2), world)
        close(pipe.value_and_grad(params, batch), dense(stages, params, batch))
        assert any(span.action.kind == kind for row in pipe.record(params, batch).rows for span in row)


@pytest.mark.parametrize("kind", PASSES)
def test_with_state_and_dropout(kind):
    stages, params, state = with_batch_norm()
    stages.insert(2, fp.Stage(lambda _, h, batch: F.dropout(h, 0.2)))
    with fp.local(2) as world:
        found, expected = (
            fp.Pipeline(stages, order, world).value_and_grad(params, tokens(), state=state, key=1)
            for order in (PASSES[kind](schedule("gpipe", 2, 4), 1), schedule("gpipe", 2, 4))
        )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "most"), [(None, 6), ("R", 2), ("FETCH", 2)])
def test_what_is_dropped_is_freed(kind, most):
    hidden, alive = [], []

    def stage(w, _, x):
        h = (x @ w).tanh()
        hidden.append(weakref.ref(h.untyped_storage()))
        alive.append(sum(storage() is not None for storage in hidden))
        return fp.Sum((h @ w).sum())

    order = schedule("gpipe", 1, 6)
    with fp.local(1) as world:
        pipe = fp.Pipeline([fp.Stage(stage, "")], PASSES[kind](order, 2) if kind else order, world)
        pipe.value_and_grad(torch.eye(4), torch.ones(6, 4))
    assert max(alive) == most


def test_the_products_of_offloaded_activations_still_wait_for_w():
    flops, counter = [], FlopCounterMode(display=False)
    note = fp.ActionKind("NOTE", lambda _: flops.append(counter.get_total_flops()), reads=["deferred"])
    stages = [fp.Stage(lambda w, _, x: fp.Sum(((x @ w["a"]).tanh() @ w["b"]).sum()), "")]
    params, order = (
        {"a": torch.eye(8), "b": torch.eye(8)},
        fp.Schedule(["0F0 0OFFLOAD0 0FETCH0 0I0 0NOTE0 0W0"], [note]),
    )
    with fp.local(1) as world:
        pipe = fp.Pipeline(stages, order, world)
        pipe.value_and_grad(params, torch.ones(8, 8), count=[])
        with counter:
            pipe.value_and_grad(params, torch.ones(8, 8), count=[])
    assert counter.get_total_flops() - flops[-1] == 2 * 2 * 8**3


def test_a_saved_tensor_that_was_changed_is_refused_when_offloaded_too():
    stage = fp.Stage(lambda w, _, x: fp.Sum((w * x).exp().mul_(2).sum()), "")
    with fp.local(1) as world, pytest.raises(fp.Error, match="changed in place after it was saved"):
        fp.Pipeline([stage], fp.Schedule(["0F0 0OFFLOAD0 0FETCH0 0B0"]), world).value_and_grad(*torch.ones(2, 3))


def test_torch_counts_the_tensors_on_a_storage():
    x = torch.ones(4)
    views = [x[1:], x.detach()]
    assert internals.tensors_on(x.untyped_storage()) == 1 + len(views)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0F0 0B0 0R0", "0R0 .* stands after 0B0"),
        ("0R0 0F0 0B0", "0R0 .* stands before 0F0"),
        ("0F0 0OFFLOAD0 0B0", "lacks 0FETCH0"),
        ("0F0 0FETCH0 0B0", "needs 'on_host'"),
        ("0F0 0OFFLOAD0 0FETCH0 0R0 0B0", "nothing to move"),
    ],
)
def test_they_are_checked(row, message):
    with pytest.raises(fp.Error, match=message):
        fp.Schedule([row])


def test_an_r_runs_in_the_bubble_and_the_simulator_knows_what_is_held():
    plain, costs = schedule("one_f_one_b", 2, 2), fp.Costs.uniform(2, held_before_recompute=0.25)
    order = fp.passes.recompute(plain, 1.25, costs)
    assert " ".join(map(str, order.rows[0])) == "0F0 0F1 0R0 0B0 0R1 0B1"
    assert fp.simulate(order, costs).makespan == fp.simulate(plain, costs).makespan
    assert fp.simulate(order, costs).peak_memory == (1.25, 1)
    with pytest.raises(fp.Error, match=r"need at least \[1.25, 1"):
        fp.passes.recompute(plain, 1, costs)


@pytest.mark.parametrize("seed", range(8))
def test_search_fits_any_limit_from_the_least_and_is_never_slower_for_recomputing(seed):
    random, placement = Random(seed), [(0, 1, 2), (0, 1, 1, 0), (0, 1, 0, 1, 0, 1)][seed % 3]
    costs = fp.Costs(*([random.uniform(1, 2) for _ in placement] for _ in range(5)), 0.1, [0.1] * len(placement))
    problem = Problem(costs, placement, Forest.flat(6), [0] * len(set(placement)))
    least, whole = max(problem.least_recomputing()), max(problem.least_limits)
    with pytest.raises(fp.Error, match="The least that fits"):
        fp.schedules.search(costs, placement, 6, 0.99 * least, recompute=True)
    for limit in least, whole, 1.5 * whole:
        timeline = fp.simulate(fp.schedules.search(costs, placement, 6, limit, recompute=True, effort=0.03), costs)
        assert max(timeline.peak_memory) <= limit + 1e-6
    assert (
        timeline.makespan <= fp.simulate(fp.schedules.search(costs, placement, 6, limit, effort=0.03), costs).makespan
    )
