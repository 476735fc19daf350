"""`plan(device_memory=)` and `plan(hardware=)`, judged by torch's profiler, by autograd and by arithmetic."""

from dataclasses import replace
from functools import partial

import optree
import pytest
import torch
import torch.nn.functional as F
from budgets import language_model, least_budget, peaks, rise
from launch import job
from models import autograd, close, model, tokens

import fpipe as fp
from fpipe.planner.sizes import _host_bytes

FLOPS_ONLY = fp.Hardware(flops=1e9, memory=1e12, memory_bandwidth=float("inf"), bandwidth=float("inf"))


def planned(stages, params, batch, ranks=2, replicas=1, microbatches=4, hardware=FLOPS_ONLY, **options):
    with fp.local(ranks, replicas=replicas) as world:
        return fp.plan(stages, params, batch, world, microbatches=microbatches, hardware=hardware, **options).plan


@pytest.mark.parametrize(("room", "dtype", "donate"), [(1, torch.bfloat16, True), (1.1, torch.float32, False)])
@pytest.mark.multiprocess
def test_the_real_peak_is_within_the_budget_and_near_the_plans_figure(room, dtype, donate):
    for found in job(2).run(peaks, room, dtype, donate):
        found.check()
        assert found.recorded.parameters == found.planned.parameters
        unseen = found.planned.optimizer + found.planned.other + found.planned.parameters  # the last gradients
        assert found.recorded.peak + unseen == pytest.approx(found.planned._replace(update=0).peak, rel=0.15)


def test_less_memory_means_more_recomputation_and_the_same_gradients():
    (stages, params), batch = model(4), tokens(8, 40)
    plan = partial(planned, stages, params, batch)
    free, least = plan(), least_budget(plan)
    most = max(memory.peak for memory in free.memory)
    middle, tight = plan(device_memory=(least + most) / 2), plan(device_memory=least)
    assert not free.remat and "R" not in free.schedule.to_csv() and tight.remat
    assert free.seconds <= middle.seconds < tight.seconds
    for found, budget in (middle, (least + most) / 2), (tight, least):
        assert max(memory.peak for memory in found.memory) <= budget
        with fp.local(2) as world:
            close(found.pipeline(stages, world).value_and_grad(params, batch), autograd(stages, params, batch))
    with pytest.raises(fp.Error, match=f"fits is {least}"):
        plan(device_memory=least - 1)


def attending(w, h, x, past):
    h = x if h is None else h
    mixed, past = fp.layers.attention(*F.linear(h, w).chunk(3, -1), past)
    return h + mixed.sin().cos().tanh(), past


def test_carries_and_their_gradients_count():
    stages = [*(fp.Stage(attending, str(n), carry=True) for n in range(3)), fp.Stage(total)]
    params = [torch.randn(96, 32) / 9 for _ in range(3)]
    batch = fp.Microbatches(torch.randn(4, 1, 1, 128, 32), parents=[None, 0, 1, 2])
    with fp.local(1) as world:
        plan = partial(fp.plan, stages, params, batch, world, optimizer=None)
        pipe = plan(device_memory=least_budget(plan))
        (memory,), added = pipe.plan.memory, rise(world.device, lambda: pipe.value_and_grad(params, batch))[1]
    assert 0.85 * memory.peak <= memory.parameters + memory.other + added <= memory.peak


def test_the_16_bit_gradients_that_autograd_holds_until_a_backward_ends_count():
    def in_step(width):
        batch = torch.ones(1, width, dtype=torch.bfloat16)
        (memory,) = planned(*mlp(4, width, torch.bfloat16), batch, ranks=1, microbatches=1).memory
        return (memory.activations + memory.temporaries) / memory.parameters

    assert in_step(128) > 1 > in_step(1024)  # A large weight's gradient goes straight to its sum.


def linear(w, h, x):
    return F.linear(x if h is None else h, w).relu()


def total(_, h, x):
    return fp.Sum(h.sum())


def mlp(layers, width=64, dtype=torch.float32, calls=1):
    params = [torch.empty(width, width, dtype=dtype, device="meta") for _ in range(layers)]
    return [*(fp.Stage(linear, str(n)) for _ in range(calls) for n in range(layers)), fp.Stage(total)], params


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (2, 6, 12, 14)),
        ({"optimizer": fp.optim.from_torch(torch.optim.RMSprop, 1)}, (2, 6, 8, 14)),
        ({"optimizer": fp.optim.sgd(1, momentum=0.9, masters=False, donate=True)}, (2, 6, 2, 2)),
        ({"optimizer": None, "frozen": ["0", "1"]}, (2, 2, 0, 1)),
        ({"replicas": 2, "sharded": True}, (1, 7, 6, 7)),
    ],
)
def test_the_bytes_of_each_parameter_in_16_bits(options, expected):
    stages, params = mlp(4, dtype=torch.bfloat16)
    (memory,) = planned(stages, params, torch.ones(8, 64, dtype=torch.bfloat16), ranks=1, **options).memory
    found = memory.parameters, memory.gradients, memory.optimizer, memory.update
    assert found == tuple(size * 4 * 64 * 64 for size in expected)
    assert memory.gathered == 2 * 4 * 64 * 64 * ("sharded" in options)


def test_a_tensor_that_two_layers_save_counts_once():
    assert planned(*mlp(4), torch.ones(10, 64), ranks=1, microbatches=1).costs.held_after_forward == (4 * 10 * 64 * 4,)


def test_the_default_budget_is_the_devices(monkeypatch):
    stages, params, batch = language_model(2, tokens=8)
    with pytest.raises(fp.Error, match="device_memory=90000"):
        planned(stages, params, batch, hardware=replace(FLOPS_ONLY, memory=1e5))
    assert 1 << 28 < _host_bytes() < 1 << 50
    monkeypatch.setattr("fpipe.planner.sizes._host_bytes", lambda: 1e5)
    with pytest.raises(fp.Error, match="device_memory=45000"):
        planned(stages, params, batch, hardware=None)


def homes(plan):
    bounds = 0, *plan.cuts, plan.stages
    return [rank for rank, a, b in zip(plan.schedule.placement, bounds, bounds[1:], strict=False) for _ in range(a, b)]


@pytest.mark.parametrize("frozen", [[], ["0", "1", "2", "3", "4"]])
def test_both_calls_of_a_layer_are_on_one_rank(frozen):
    plan = planned(*mlp(6, calls=2), torch.ones(8, 64), ranks=3, frozen=frozen)
    assert homes(plan)[:6] == homes(plan)[6:12]
    assert sum(memory.parameters for memory in plan.memory) == 6 * 64 * 64 * 4 and plan.costs.tied_sum == 0


def test_a_module_that_is_called_twice_is_held_once():
    torch.manual_seed(0)
    net, batch = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(4))).double(), torch.randn(8, 4).double()

    def loss(net, x):
        return fp.Sum((net(x) - net(x.cos())).square().sum())

    split = fp.from_module(net, loss, batch)
    with fp.local(2) as world:
        pipe = fp.plan(split.stages, split.params, batch, world, microbatches=2)
        grads = pipe.value_and_grad(split.params, batch)[1]
    assert sum(memory.parameters for memory in pipe.plan.memory) == sum(x.nbytes for x in net.parameters())
    loss(net, batch).total.backward()
    close(grads, {name: leaf.grad for name, leaf in net.named_parameters()})


def test_one_block_that_makes_all_layers_is_spread_and_counted_on_every_rank():
    plan = planned(*mlp(1, calls=8), torch.ones(64, 64), hardware=replace(FLOPS_ONLY, bandwidth=1e9))
    assert [memory.parameters for memory in plan.memory] == [64 * 64 * 4] * 2
    assert plan.costs.tied_sum == pytest.approx(64 * 64 * 4 / 1e9)


def test_a_counted_step_is_its_flops_its_gathers_and_its_reductions():
    (stages, params), rows, width = mlp(3, 1024), 16, 1024
    hardware = replace(FLOPS_ONLY, replica_bandwidth=1e8)
    plan = planned(stages, params, torch.ones(2 * 4 * rows, width), 1, 2, hardware=hardware, sharded=True)
    products = 4 * (3 * 3 - 1)  # The first layer has no input gradient.
    half = 3 * width * width * 4 / 2
    assert plan.seconds == pytest.approx(products * 2 * rows * width**2 / 1e9 + 2 * half / 1e8)
    assert "<svg" in fp.pictures.svg(plan.timeline)


def test_counted_bytes_are_the_measured_ones():
    stages, params, batch = language_model(2, tokens=64)
    shapes = optree.tree_map(lambda leaf: leaf.to("meta"), params)
    counted, measured = planned(stages, shapes, batch, ranks=1), planned(stages, params, batch, ranks=1, hardware=None)
    assert counted.costs.held_after_forward == measured.costs.held_after_forward
    assert counted.costs.held_after_input_grad == measured.costs.held_after_input_grad


def test_counting_computes_nothing_and_takes_equal_layers_once():
    stages, params = mlp(12, 1 << 14)  # 12 GiB
    backwards = []

    def noted(w, h, x):
        y = linear(w, h, x)
        y.grad_fn.register_prehook(lambda _: backwards.append(w.shape))
        return y

    def count(layers):
        backwards.clear()
        planned([*(replace(s, fn=noted) for s in stages[:layers]), stages[-1]], params[:layers], torch.ones(4, 1 << 14))
        return len(backwards)

    assert count(12) == count(2) > 0


def test_with_defaults_no_named_schedule_on_an_even_cut_is_faster():
    plan = planned(*mlp(15), torch.ones(8 * 32, 64), ranks=4, microbatches=8)
    unit = 2 * 32 * 64 * 64 / 1e9
    for make in fp.schedules.BY_NAME.values():
        each = 16 // (schedule := make(4, 8)).stages
        times = [each * unit] * (schedule.stages - 1) + [(each - 1) * unit]
        costs = fp.Costs(times, [times[0] - unit, *times[1:]], times, times, times)
        assert plan.seconds <= fp.simulate(schedule, costs).makespan * (1 + 1e-9)


def test_what_cannot_be_counted_is_named():
    stages, params = mlp(2)
    stages[1] = fp.Stage(lambda w, h, x: linear(w, h, x) if h.sum() > 0 else h, "1")
    with pytest.raises(fp.Error, match=r"(?s)_local_scalar_dense.*without hardware="):
        planned(stages, params, torch.ones(8, 64))
    with pytest.raises(fp.Error, match="The flops of Hardware must be a positive number, not 0"):
        replace(FLOPS_ONLY, flops=0)


def test_no_step_under_autocast_takes_more_than_the_first():
    """The casts are cached, so a second microbatch has a graph of a new size, which the audit watches in step two."""
    stages, params, batch = language_model(2, tokens=16)
    with fp.local(1) as world, torch.autocast("cpu"):
        step = partial(fp.Pipeline(stages, fp.schedules.one_f_one_b(1, 2), world).value_and_grad, params, batch)
        first, second = (rise(world.device, step)[1] for _ in range(2))
    assert second <= first
