"""`fp.plan`: right gradients, no side effects, true memory figures, and plans that last."""

import json
import time
import weakref
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import optree
import pytest
import torch
import torch.nn.functional as F
from launch import Raised, job
from models import autograd, close, model, tokens

import fpipe as fp
from fpipe.core.trees import flatten
from fpipe.planner import Plan
from fpipe.planner.measure import MeasuredModel, rehearse

FIRST_FORMAT = Path(__file__).parents[1] / "fixtures" / "plan-v1.json"
SECOND_FORMAT = FIRST_FORMAT.with_name("plan-v2.json")


def check(pipe, stages, params, batch, frozen=()):
    loss, grads = pipe.value_and_grad(pipe.shard(params), batch)
    close((loss, pipe.gather(grads)), autograd(stages, params, batch, frozen))


def uneven(seed=0):
    return fp.Microbatches(tokens(1, length, seed + length) for length in (3, 20, 1, 9, 14, 2))


@pytest.mark.parametrize("ranks", [1, 3, 8])
def test_a_planned_pipeline_gives_autograds_gradients(ranks):
    stages, params = model()
    with fp.local(ranks) as world:
        pipe = fp.plan(stages, params, tokens(), world, microbatches=4)
        assert isinstance(pipe, fp.Pipeline)
        check(pipe, stages, params, tokens(7, 3))


def test_frozen_reaches_the_pipeline():
    (stages, params), frozen = model(2), ["wte", "blocks.0"]
    with fp.local(2, replicas=2) as world:
        pipe = fp.plan(stages, params, tokens(8), world, microbatches=2, frozen=frozen)
        check(pipe, stages, params, tokens(8), frozen)


@pytest.mark.parametrize("jit", [False, True])
def test_jit_reaches_the_measurement_and_the_pipeline(monkeypatch, jit):
    (stages, params), calls, measured, times = model(2), [], set(), MeasuredModel.times

    def counted(*arguments):
        calls.append(1)
        return stages[-1].fn(*arguments)

    def spy(self, *arguments):
        measured.update(bool(stage.jit) for stage in self.stages)
        return times(self, *arguments)

    monkeypatch.setattr(MeasuredModel, "times", spy)
    with fp.local(2) as world:
        pipe = fp.plan(
            [*stages[:-1], replace(stages[-1], fn=counted)], params, tokens(8), world, microbatches=8, jit=jit
        )
        for _ in range(2):
            calls.clear()
            check(pipe, stages, params, tokens(8))
    assert measured == {jit}
    assert (len(calls) < 8) == jit  # a traced stage's Python does not run for each microbatch


def test_microbatches_of_any_sizes_give_the_same_gradients_in_their_steered_order():
    stages, params = model()
    with fp.local(2) as world:
        check(fp.plan(stages, params, uneven(), world, microbatches=6), stages, params, uneven(1))
        pipe = fp.Pipeline(stages, fp.schedules.zbv(2, 6), world, costs=fp.Costs.uniform(4))
        check(pipe, stages, params, uneven())
        first = pipe.record(pipe.shard(params), uneven()).rows[0][0].action
        assert first.microbatch == 2  # the shortest


def test_a_slow_head_gets_a_rank_of_its_own(monkeypatch):
    stages, params = model()
    spent = []
    monkeypatch.setattr("fpipe.planner.measure._clock", lambda device: sum(spent))

    def taking(seconds, stage):
        return replace(stage, fn=lambda *arguments: spent.append(seconds) or stage.fn(*arguments))

    slowed = [*(taking(1, stage) for stage in stages[:-1]), taking(7, stages[-1])]
    with fp.local(2) as world:
        plan = fp.plan(slowed, params, tokens(8), world, microbatches=8, memory_limit=1 << 30).plan
    assert fp.simulate(plan.schedule, plan.costs).busy == (8 * 7, 8 * 7)
    assert 8 * 7 < plan.seconds <= 9 * 7


def first(w, _, x):
    return F.linear(x, w)


def layer(w, h, _):
    return F.linear(h.sin(), w)


def last(_, h, batch):
    return fp.Sum(h.sum())


def chain(layers=4, device="cpu"):
    params = [torch.ones(32, 32, device=device) for _ in range(layers + 1)]
    return [fp.Stage(first, "0"), *(fp.Stage(layer, str(n + 1)) for n in range(layers)), fp.Stage(last)], params


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_memory_is_what_autograd_saves_for_the_largest_microbatch(device):
    stages, params = chain(device=device)
    batch = fp.Microbatches(torch.ones(rows, 32) for rows in (10, 50, 10))
    with fp.local(1) as world:
        costs = fp.plan(stages, params, batch, world, microbatches=3).costs
    activation = 50 * 32 * 4
    assert costs.held_after_forward == (4 * 2 * activation,)  # Each layer saves its input and the sine.
    assert costs.held_after_input_grad == ((4 * 2 + 1) * activation,)  # Each product keeps its operand and cotangent.


def test_frozen_and_rematerialised_stages_hold_less():
    stages, params = chain()
    stages[3] = replace(stages[3], remat=True)
    with fp.local(1) as world:
        costs = fp.plan(stages, params, torch.ones(10, 32), world, microbatches=1, frozen=["0", "1"]).costs
    assert costs.held_after_forward == ((1 + 1 + 2) * 10 * 32 * 4,)


def test_memory_stays_within_the_limit_and_nothing_is_recomputed_for_it():
    stages, params = chain(6)
    activation = 10 * 32 * 4

    def peak(**limit):
        with fp.local(2) as world:
            pipe = fp.plan(stages, params, torch.ones(80, 32), world, microbatches=8, **limit)
        assert not pipe.plan.remat and "R" not in pipe.schedule.to_csv()
        return max(fp.simulate(pipe.schedule, pipe.costs).peak_memory)

    assert peak(memory_limit=7 * activation) <= 7 * activation
    with pytest.raises(fp.Error, match=f"The least found that fits is {6 * activation}"):
        peak(memory_limit=activation)


def test_a_compiled_stage_is_measured_and_stays_compiled():
    stages, params = chain(1)
    calls = []

    def backend(graph, _):
        return lambda *inputs: calls.append(1) or graph(*inputs)

    stages[1] = replace(stages[1], fn=torch.compile(layer, backend=backend, fullgraph=True))
    with fp.local(1) as world:
        pipe = fp.plan(stages, params, torch.ones(10, 32), world, microbatches=1)
        calls.clear()
        pipe.value_and_grad(params, torch.ones(10, 32))
    assert pipe.costs.held_after_forward == (2 * 10 * 32 * 4,)
    assert calls == [1]


def noisy(_, h, batch, state):
    state["calls"] += 1
    return F.dropout(h.mul_(2)), state


@pytest.mark.parametrize("ranks", [1, 2])
def test_planning_leaves_parameters_state_and_generators_alone(ranks):
    stages, params = model(3)
    stages.insert(2, fp.Stage(noisy, state={"calls": "calls"}))
    params = optree.tree_map(torch.Tensor.requires_grad_, params)
    given = params, {"calls": torch.zeros(())}, list(uneven().parts)
    before, generator = optree.tree_map(torch.clone, given), torch.get_rng_state()
    with fp.local(ranks) as world:
        pipe = fp.plan(stages, params, fp.Microbatches(given[2]), world, microbatches=6, state=given[1])
        assert torch.equal(generator, torch.get_rng_state())
        close(given, before, 0)
        assert all(leaf.grad is None for leaf in optree.tree_leaves(params))
        found = pipe.value_and_grad(pipe.shard(params), uneven(), key=3, state=given[1])
    close(found, fp.sequential(stages, params, uneven(), key=3, state=given[1]))


def test_a_model_on_the_meta_device_is_never_whole():
    stages, params = chain(8, "meta")
    seen, most = weakref.WeakSet(), []

    def watched(w, h, batch):
        seen.add(w.untyped_storage())
        most.append(len(seen))
        return layer(w, h, batch)

    stages[1:-1] = [replace(stage, fn=watched) for stage in stages[1:-1]]
    with fp.local(4) as world:
        fp.plan(stages, params, torch.ones(8, 32), world, microbatches=8)
    assert set(most) == {1}


def test_a_module_with_batch_norm_can_be_planned():
    torch.manual_seed(0)
    net = torch.nn.Sequential(*(m for _ in range(3) for m in (torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)))).double()
    batch = torch.randn(12, 4, dtype=torch.float64)
    cut = fp.from_module(net, lambda net, x: fp.Sum(net(x).sin().sum()), batch)
    with fp.local(2) as world:
        pipe = fp.plan(cut.stages, cut.params, batch, world, microbatches=2, state=cut.state)
        _, grads, _ = pipe.value_and_grad(pipe.shard(cut.params), batch, state=cut.state)
    for part in batch.chunk(2):
        net(part).sin().sum().backward()
    close(grads, {name: leaf.grad for name, leaf in net.named_parameters()})


def plan_and_step(world, folder):
    stages, params = model()
    shapes = optree.tree_map(lambda leaf: leaf.to("meta"), params) if world.replicas > 1 else params
    pipe = fp.plan(stages, shapes, uneven(world.replica), world, microbatches=6, sharded=True)
    kinds = {type(leaf) for leaf in flatten(pipe.shard(params))[0]} - {fp.Elsewhere}
    assert kinds == {fp.Shard if world.replicas > 1 else torch.Tensor}  # which fp.local cannot show
    pipe.plan.save(folder / "plan.json")
    again = Plan.load(folder / "plan.json").pipeline(stages, world, sharded=True)
    loss, grads = again.value_and_grad(again.shard(params), uneven(world.replica))
    joined = fp.Microbatches(part for replica in range(world.replicas) for part in uneven(replica).parts)
    close((loss, again.gather(grads)), autograd(stages, params, joined))
    return pipe.plan


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.multiprocess
def test_all_processes_get_one_plan(replicas, tmp_path):
    plans = job(2 * replicas).run(plan_and_step, tmp_path, replicas=replicas)
    assert set(plans) == {Plan.load(tmp_path / "plan.json")}
    assert plans[0].costs.latency > 0
    assert [path.name for path in tmp_path.iterdir()] == ["plan.json"]


def rehearse_on_meta_leaves(world):
    stages, params = model()
    torch.manual_seed(world.process)
    pipe = fp.Pipeline(stages, fp.schedules.gpipe(2, 2), world)  # which ties "wte" across the ranks
    return rehearse(pipe, optree.tree_map(lambda leaf: leaf.to("meta"), params), tokens(), None, world.device)[1]


@pytest.mark.multiprocess
def test_stand_ins_for_tied_and_replicated_leaves_are_equal_on_all_processes():
    assert all(len(timeline.rows[1]) == 4 for timeline in job(4).run(rehearse_on_meta_leaves, replicas=2))


def plan_a_slow_model(world):
    stages, params = model(2)
    slowed = [replace(stage, fn=lambda *args, fn=stage.fn: time.sleep(0.002) or fn(*args)) for stage in stages]
    return fp.plan(slowed, params, tokens(), world, microbatches=4).plan


@pytest.mark.multiprocess
def test_the_costs_after_a_rehearsal_cover_every_stage_of_each_slot():
    plan = job(2).run(plan_a_slow_model)[0]
    sizes = [b - a for a, b in pairwise((0, *plan.cuts, 4))]
    assert all(seconds >= 0.002 * size for seconds, size in zip(plan.costs.forward, sizes, strict=True))
    assert plan.seconds >= 4 * 0.002 * 2


def plan_badly(world, fault):
    stages, params = model()
    if fault == "raises" and world.rank:
        params["blocks"][2]["w"] = torch.ones(1)
    fp.plan(stages, params, tokens(), world, microbatches=2 + world.rank * (fault == "differs"))


@pytest.mark.multiprocess
def test_a_fault_on_one_rank_ends_the_call_on_all():
    assert all("disagree on the options" in result.text for result in job(2).attempt(plan_badly, "differs"))
    other, own = job(2).attempt(plan_badly, "raises")
    assert isinstance(other, Raised) and issubclass(other.kind, fp.Error) and "rank 1" in other.text
    assert own.kind is RuntimeError and "stage 3" in own.text


def test_bad_arguments_are_named():
    stages, params = model(2)
    with fp.local(2) as world:
        for change, message in [
            ({"stages": stages[:1]}, "only 1 stages"),
            ({"params": params | {"wte": fp.Elsewhere()}}, "'wte' is not whole"),
            ({"params": params | {"spare": torch.ones(1)}}, "No stage names the parameter 'spare'"),
            ({"stages": [*stages[:2], fp.Stage(noisy, state="s"), *stages[2:]]}, "Stage 2 has state"),
            ({"microbatches": 0}, "microbatches must be"),
            ({"microbatches": None}, "needs microbatches="),
            ({"batch": tokens(0)}, "The batch is empty"),
            ({"batch": torch.ones(4, device="meta")}, "a batch with values"),
            ({"memory_limit": "1 GB"}, "memory_limit"),
            ({"device_memory": -1}, "device_memory"),
            ({"optimizer": torch.optim.AdamW}, "must be one of fp.optim"),
            ({"hardware": "H100"}, "must be an fp.Hardware"),
            ({"world": 2}, "Expected a world"),
        ]:
            with pytest.raises(fp.Error, match=message):
                fp.plan(
                    **{"stages": stages, "params": params, "batch": tokens(), "world": world, "microbatches": 2}
                    | change
                )


def test_a_plan_in_the_first_format_prints_and_runs():
    stages, params = model()
    plan = Plan.load(FIRST_FORMAT)
    assert str(plan).splitlines() == [
        "8 stages on 2 ranks, 2 microbatches: 14.0 ms a step, bubble 14.3%",
        "  rank 0: stages 0-2, 7; busy 12.0 ms; holds 3.00 MiB",
        "  rank 1: stages 3-4, 5-6; busy 12.0 ms; holds 4.00 MiB",
    ]
    with fp.local(2) as world:
        check(plan.pipeline(stages, world), stages, params, tokens())
        with pytest.raises(fp.Error, match="for 8 stages, and there are 7"):
            plan.pipeline(stages[1:], world)


def test_a_plan_in_the_second_format_prints_runs_and_is_saved_as_it_was(tmp_path):
    stages, params = model()
    plan = Plan.load(SECOND_FORMAT)
    assert [" ".join(line.split()) for line in str(plan).splitlines()] == [
        "8 stages on 2 ranks, 2 microbatches: 20.5 ms a step, bubble 40.8%",
        "rank 0: stages 0-3; busy 7.0 ms; holds 8.00 MiB; recomputes 1 of 2 forwards",
        "rank 1: stages 4-7; busy 16.0 ms; holds 3.00 MiB; remat in 4-5",
        "MiB parameters gradients optimizer other gathered activations in flight temporaries update peak",
        "rank 0 1.00 2.00 3.00 4.00 5.00 4.00 7.00 8.00 9.00 34.00",
        "rank 1 2.00 4.00 6.00 4.00 10.00 3.00 1.00 2.00 30.00 46.00",
    ]
    plan.save(tmp_path / "plan.json")
    assert json.loads((tmp_path / "plan.json").read_text()) == json.loads(SECOND_FORMAT.read_text())
    with fp.local(2) as world:
        pipe = plan.pipeline(stages, world)
        assert [number for number, stage in enumerate(pipe.stages) if stage.remat] == [4, 5]
        check(pipe, stages, params, tokens())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_saved_again_by_an_editor_reads_the_same(encoding, tmp_path):
    (tmp_path / "plan").write_text(FIRST_FORMAT.read_text(), encoding, newline="\r\n")
    assert Plan.load(tmp_path / "plan") == Plan.load(FIRST_FORMAT)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fpipe_plan": 3}, "version 3"),
        ({"fpipe_plan": 2}, "lacks 'memory'"),
        ({"fpipe_plan": 2, "memory": [], "remat": [8]}, "stages go from 0 to 7"),
        ({"cuts": [5, 3, 7]}, "do not divide"),
        ({"cuts": [3]}, "number of slots"),
        ({"schedule": ["0F0,0X0"]}, "0X0"),
        ("{}", "lacks 'fpipe_plan'"),
        ('{"fpipe_plan": 1, "sta', "Unterminated"),
    ],
)
def test_a_damaged_plan_is_refused_with_its_path_and_the_cause(change, message, tmp_path):
    text = change if isinstance(change, str) else json.dumps(json.loads(FIRST_FORMAT.read_text()) | change)
    (tmp_path / "plan.json").write_text(text)
    with pytest.raises(fp.Error, match=f"(?s)plan.json.*{message}"):
        Plan.load(tmp_path / "plan.json")
