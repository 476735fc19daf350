"""Microbatches with parents, and any number of them, equal dense autograd."""

import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from forests import dense, forest, model, together
from launch import job
from models import SCHEDULES, WIDTH, autograd, close, randn, schedule, tokens
from models import model as plain_model

import fpipe as fp

CHAIN = [None, 0, 1, 2]


def check_forests(world, names, seeds, sharded=False, jit=False, remat=False):
    """Each step has another forest, and so has each replica."""
    stages, params = model(remat=remat)
    for name in names:
        pipe = fp.Pipeline(stages, schedule(name, world.size, 4), world, sharded=sharded, jit=jit)
        own = pipe.shard(params)
        for seed in seeds:
            batches = [forest(7 * seed + len(name) + 100 * replica) for replica in range(world.replicas)]
            batch = together(batches) if world.processes == 1 else batches[world.replica]
            expected = dense(stages, params, together(batches))
            loss, grads = pipe.value_and_grad(own, batch)
            close((loss, pipe.gather(grads)), expected)
            close(pipe.apply(own, batch), expected[0])


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_random_forests_under_every_schedule(ranks):
    with fp.local(ranks) as world:
        check_forests(world, SCHEDULES, [ranks, ranks + 10])


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.slow
def test_replicas_with_forests_of_their_own(sharded):
    with fp.local(2, replicas=3) as world:
        check_forests(world, SCHEDULES, [0], sharded)


@pytest.mark.parametrize(("jit", "remat"), [(False, True), (True, False), (True, True)])
@pytest.mark.slow
def test_forests_with_jit_and_remat(jit, remat):
    with fp.local(2) as world:
        check_forests(world, ["zbv"], [1, 1], jit=jit, remat=remat)


@pytest.mark.parametrize(("replicas", "sharded"), [(1, False), (2, False), (2, True)])
@pytest.mark.multiprocess
def test_random_forests_in_real_processes(replicas, sharded):
    assert job(4).run(check_forests, SCHEDULES, [3], sharded, replicas=replicas) == [None] * 4


@pytest.mark.parametrize("seed", range(3))
def test_sequential_has_the_same_meaning(seed):
    (stages, params), batch = model(), forest(seed, 7)
    close(fp.sequential(stages, params, batch), dense(stages, params, batch))


def test_a_carry_goes_with_state_and_keys():
    def noisy(p, h, batch, state, past):
        h = F.dropout(h @ p, 0.3) + (0 if past is None else past) + state
        return h, h.detach().mean() / 4, h.mean((0, 1))

    stages, params = model()
    stages[5], params["mlp"] = fp.Stage(noisy, "mlp", state="", carry=True, remat=True), randn(WIDTH, WIDTH)
    batch, state = forest(0, parents=[None, None, 0, 1, 2, 0, None]), randn()
    with fp.local(2) as world:
        found = fp.Pipeline(stages, schedule("zbv", 2, 4), world).value_and_grad(params, batch, key=1, state=state)
    close(found, fp.sequential(stages, params, batch, key=1, state=state))


def test_a_frozen_stage_and_the_last_one_may_have_a_carry():
    def first(table, _, batch, past):
        h = F.embedding(batch["tokens"], table) + (0 if past is None else past)
        return h, h.mean((0, 1))

    def last(w, h, batch, past):
        y = (h @ w).sum() * (1 if past is None else past.tanh())
        return (fp.Mean(y.square(), len(h)), {"y": fp.Concat(y)}), y

    stages = [fp.Stage(first, "wte", carry=True, frozen=["wte"]), fp.Stage(last, "w", carry=True)]
    params, batch = {"wte": model()[1]["wte"], "w": randn(WIDTH) / 5}, forest(1, parents=[None, None, 0, 1, 2, 0])
    with fp.local(2) as world:
        found = fp.Pipeline(stages, schedule("zb_h1", 2, 4), world).value_and_grad(params, batch)
    close(found, fp.sequential(stages, params, batch))


@pytest.mark.parametrize("remat", [False, True])
def test_a_carry_is_not_copied_and_is_freed_after_its_last_use(remat):
    made, alive = {}, []

    def stage(w, _, x, past):
        if past is not None:
            assert past[0].data_ptr() in made
        alive.append(sum(storage() is not None for storage in made.values()))
        h = x * w + (0 if past is None else sum(past))
        made[h.data_ptr()] = weakref.ref(h.untyped_storage())
        return fp.Sum(h.sum()), (*(past or ()), h)

    batch = fp.Microbatches([torch.ones(64)] * 12, [None if m % 3 == 0 else m - 1 for m in range(12)])
    with fp.local(1) as world:
        pipe = fp.Pipeline([fp.Stage(stage, "", carry=True, remat=remat)], schedule("one_f_one_b", 1, 4), world)
        for call in pipe.value_and_grad, pipe.apply:
            call(torch.ones(64), batch)
            alive.clear()
            call(torch.ones(64), batch)
            assert max(alive) == 2
            assert all(storage() is None for storage in made.values())


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda w, _, x, past: (fp.Sum((w * x).sum()), w * x if past is None else past.add_(1)), "its past in place"),
        (lambda w, _, x, past: fp.Sum((w * x).sum()), r"must return \(activation, carry\)"),
        (lambda w, _, x, past: (fp.Sum((w * x).sum()), object()), "object at 'carry'"),
    ],
)
def test_a_stage_that_misuses_its_carry_is_refused(fn, message):
    with fp.local(1) as world, pytest.raises(fp.Error, match=message):
        pipe = fp.Pipeline([fp.Stage(fn, "", carry=True)], schedule("gpipe", 1, 2), world)
        pipe.value_and_grad(torch.ones(2), fp.Microbatches([torch.ones(2)] * 4, CHAIN))


@pytest.mark.parametrize(
    ("parents", "message"),
    [
        ([None, 1], "parent of microbatch 1 is 1"),
        ([-1, 0], "is -1"),
        ([None], "has 1 entries"),
        ([None, 0.0], "number"),
    ],
)
def test_a_parent_must_be_an_earlier_microbatch(parents, message):
    with pytest.raises(fp.Error, match=message):
        fp.Microbatches([1, 2], parents)


def check_any_number(world, sharded):
    """With one row for two replicas, the second has nothing to do."""
    stages, params = plain_model()
    pipe = fp.Pipeline(stages, schedule("zbv", world.size, 4), world, sharded=sharded)
    own = pipe.shard(params)
    for rows in 1, 3, 9, 1:
        batch = tokens(rows)
        part = {name: x.tensor_split(world.replicas)[world.replica] for name, x in batch.items()}
        given, expected = batch if world.processes == 1 else part, autograd(stages, params, batch)
        loss, grads = pipe.value_and_grad(own, given)
        close((loss, pipe.gather(grads)), expected)
        close(pipe.apply(own, given), expected[0])
    with pytest.raises(fp.Error, match="The batch is empty"):
        pipe.apply(own, tokens(0))
    many = [tokens(1 + m % 3, seed=m) for m in range(22)]
    given = fp.Microbatches(many if world.processes == 1 else many[world.replica :: world.replicas])
    loss, grads = pipe.value_and_grad(own, given)
    close((loss, pipe.gather(grads)), autograd(stages, params, fp.Microbatches(many)))


@pytest.mark.parametrize(("replicas", "sharded"), [(1, False), (2, False), (2, True)])
def test_a_step_takes_any_number_of_microbatches(replicas, sharded):
    with fp.local(2, replicas=replicas) as world:
        check_any_number(world, sharded)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.multiprocess
def test_any_number_of_microbatches_in_real_processes(sharded):
    assert job(4).run(check_any_number, sharded, replicas=2) == [None] * 4


def pass_different_parents(world):
    stages, params = model()
    pipe = fp.Pipeline(stages, schedule("gpipe", 2, 4), world)
    with pytest.raises(fp.Error, match="disagree on the batch"):
        pipe.apply(pipe.shard(params), fp.Microbatches([tokens(1)] * 3, [None, 0, world.rank]))


@pytest.mark.multiprocess
def test_ranks_must_agree_on_the_parents():
    assert job(2).run(pass_different_parents) == [None] * 2


def test_a_program_written_for_the_parents_runs_as_written():
    rows = ["0F0 0F2 0F1 0B1 0B2 0B0", "1F0 1F1 1F2 1I2 1I1 1I0 1W0 1W1 1W2"]
    (stages, params), batch = model(), forest(0, parents=[None, 0, 0])
    with fp.local(2) as world:
        pipe = fp.Pipeline(stages, fp.Schedule(rows, parents=batch.parents), world)
        timeline = pipe.record(params, batch)
        close(pipe.value_and_grad(params, batch), dense(stages, params, batch))
        close(pipe.value_and_grad(params, other := forest(1, 6)), dense(stages, params, other))
    assert [" ".join(str(span.action) for span in row) for row in timeline.rows] == rows
    assert timeline.parents == (None, 0, 0)


def test_actions_of_the_users_follow_their_microbatches():
    seen = []
    log = fp.ActionKind("LOG", lambda context: seen.append(context.action.microbatch), reads=["weight_grad"])
    (stages, params), batch = model(), forest(0, parents=CHAIN)
    with fp.local(1) as world:
        pipe = fp.Pipeline(stages, fp.Schedule(["0F0 0B0 0LOG0 0F1 0B1 0LOG1"], [log]), world)
        close(pipe.value_and_grad(params, batch), dense(stages, params, batch))
        assert seen == [3, 2, 1, 0]
        pipe = fp.Pipeline(stages, fp.Schedule(["0F0 0B0 0LOG0 0F1 0B1"], [log]), world)
        with pytest.raises(fp.Error, match="differ between microbatches 0 and 1"):
            pipe.value_and_grad(params, batch)


@pytest.mark.slow
def test_a_plan_is_made_for_the_parents_and_keeps_them(tmp_path):
    (stages, params), batch = model(), forest(0, parents=[*CHAIN, None, 4, 4])
    with fp.local(2) as world:
        pipe = fp.plan(stages, params, batch, world)
        pipe.plan.save(tmp_path / "plan.json")
        assert fp.Plan.load(tmp_path / "plan.json") == pipe.plan
        assert pipe.schedule.parents == batch.parents
        for given in batch, forest(1, 9):
            close(pipe.value_and_grad(params, given), dense(stages, params, given))
        flat = fp.plan(stages, params, fp.Microbatches(batch.parts), world, memory_limit=1e9)
        least = max(fp.simulate(fp.schedules.reorder(flat.schedule, [None]), flat.costs).peak_memory)
        with pytest.raises(fp.Error, match="No cut fits"):
            fp.plan(stages, params, batch, world, memory_limit=1.5 * least)


def test_a_parameter_may_be_the_carry():
    stage = fp.Stage(
        lambda w, h, _, past: ((w if h is None else w * h) * (1 if past is None else past), w), "", carry=True
    )
    stages, batch = (
        [stage, stage, fp.Stage(lambda _, h, batch: fp.Sum(h.sum()))],
        fp.Microbatches([0] * 3, [None, 0, 0]),
    )
    with fp.local(1) as world:
        found = fp.Pipeline(stages, schedule("zb_h1", 1, 4), world).value_and_grad(w := randn(2), batch)
    close(found, ((w**2 + 2 * w**4).sum(), 2 * w + 8 * w**3))


def test_without_a_graph_a_carry_keeps_only_its_own_part_of_a_tensor():
    def stage(w, _, x, past):
        assert past is None or past.untyped_storage().nbytes() == past.nbytes
        return fp.Sum((h := w * x).sum()), h[::4]

    with fp.local(1) as world:
        pipe = fp.Pipeline([fp.Stage(stage, "", carry=True, remat=True)], schedule("gpipe", 1, 4), world)
        for call in pipe.value_and_grad, pipe.apply:
            call(torch.ones(8), fp.Microbatches([torch.ones(8)] * 4, CHAIN))


@pytest.mark.parametrize("remat", [False, True])
def test_the_next_stage_may_change_an_entry_that_shares_memory_only_with_the_carry(remat):
    def carrier(w, views, x, past):
        h = w * x + (0 if past is None else past)
        return (h, h[0] if len(w) == 3 else None, views), h[-1]

    stages = [
        fp.Stage(lambda _, __, x: (x, x[0])),
        fp.Stage(carrier, "", carry=True, remat=remat),
        fp.Stage(lambda _, entries, x: fp.Sum(entries[0].mul_(2).sum())),
    ]
    with fp.local(2) as world:
        pipe = fp.Pipeline(stages, schedule("zb_h1", 2, 4), world)
        _, grad = pipe.value_and_grad(torch.ones(2), fp.Microbatches([torch.ones(2)] * 2, [None, 0]))
        assert grad.tolist() == [4, 8]
        with pytest.raises(fp.Error, match="view of the same memory"):
            pipe.value_and_grad(torch.ones(3), fp.Microbatches([torch.ones(3)] * 2, [None, 0]))


def test_the_gradient_of_a_16_bit_carry_is_summed_in_32_bits():
    stage = fp.Stage(lambda w, _, x, past: (fp.Sum(x * (w if past is None else past).sum()), w * 1), "", carry=True)
    with fp.local(1) as world:
        pipe = fp.Pipeline([stage], schedule("one_f_one_b", 1, 2), world)
        batch = fp.Microbatches([0, 256, 1, 1], [None, 0, 0, 0])
        assert pipe.value_and_grad(torch.ones(1, dtype=torch.bfloat16), batch)[1] == 258


@pytest.mark.parametrize("rule", [None, "mean", "sum", "min"])
def test_a_replica_without_microbatches_takes_the_state_of_the_others(rule):
    stage = fp.Stage(lambda w, _, x, state: (fp.Sum((w * x).sum()), state + 1), "", state="", combine=rule)
    with fp.local(1, replicas=3) as world:
        pipe = fp.Pipeline([stage], schedule("one_f_one_b", 1, 2), world)
        for batch in randn(1), fp.Microbatches([randn(1)] * 2, [None, 0]):
            steps = 1 + isinstance(batch, fp.Microbatches)
            assert pipe.value_and_grad(randn(1), batch, state=torch.tensor(5.0))[2] == 5 + steps


@pytest.mark.parametrize("carry", [torch.detach, lambda h: h.view_as(h)])
def test_jit_tells_a_carry_from_the_output_at_the_same_place(carry):
    def first(w, _, x, past):
        h = (w * x + (0 if past is None else past)).tanh()
        return h, carry(h)

    stages = [fp.Stage(first, "", carry=True), fp.Stage(lambda _, h, x: fp.Sum(h.sum()))]
    w, batch = randn(2), fp.Microbatches(randn(5, 2), [*CHAIN, 3])
    with fp.local(1) as world:
        found = fp.Pipeline(stages, schedule("zb_h1", 1, 4), world, jit=True).value_and_grad(w, batch)
    close(found, fp.sequential(stages, w, batch))


def test_a_lone_tree_goes_to_the_replica_that_is_recorded():
    (stages, params), batch = model(), forest(0, parents=[None, 0, 1])
    with fp.local(1, replicas=3) as world:
        assert fp.Pipeline(stages, schedule("gpipe", 1, 2), world).record(params, batch).parents == batch.parents


@pytest.mark.parametrize("remat", [False, True])
def test_a_child_that_changes_an_array_in_its_past_does_not_change_its_siblings(remat):
    def stage(w, _, batch, past):
        depth = np.zeros(1) if past is None else past
        depth += 1
        return fp.Sum(w * depth.item()), depth

    with fp.local(1) as world:
        pipe = fp.Pipeline([fp.Stage(stage, "", carry=True, remat=remat)], schedule("gpipe", 1, 4), world)
        loss, grad = pipe.value_and_grad(torch.tensor(1.0), fp.Microbatches([0] * 4, [None, 0, 0, 0]))
    assert loss == grad == 1 + 2 + 2 + 2
