"""State that differs between replicas combines by the rule that its stage states, or is an error."""

import copy

import numpy as np
import pytest
import torch
from launch import job
from torch import nn

import fpipe as fp

DATA = torch.arange(8.0) - 2
START = {
    "extremes": {"top": torch.zeros(()), "bottom": 9.0, "seen": torch.tensor(False)},
    "counts": {"rows": 5, "total": torch.tensor(1.5), "bins": np.array([1, 1]), "endless": torch.tensor(torch.inf)},
    "same": {"name": "a", "big": 2**70, "nan": torch.tensor([torch.nan, 0.1]), "none": None},
}
RULES = {"extremes": "max", "extremes.bottom": "min", "counts": "sum"}


def tracking(w, _, x, state):
    extremes, counts = state["extremes"], state["counts"]
    extremes["top"] = torch.maximum(extremes["top"], x.max())
    extremes["bottom"] = min(extremes["bottom"], -x.max().item())
    extremes["seen"] |= (x == 4).any()
    counts["rows"] += len(x)
    counts["total"] += x.sum()
    counts["bins"] = counts["bins"] + np.bincount((x > 0).numpy(), minlength=2)
    return x * w, state


def end_state(world, fn, state, combine):
    stages = [fp.Stage(fn, "w", state="", combine=combine), fp.Stage(lambda _, h, x: fp.Sum(h.sum()))]
    pipe = fp.Pipeline(stages, fp.schedules.gpipe(world.size, 4 // world.replicas), world)
    batch = DATA if world.processes == 1 else DATA.chunk(world.replicas)[world.replica]
    return pipe.gather(pipe.value_and_grad(pipe.shard({"w": torch.ones(())}), batch, state=state)[2])


def check_rules(world):
    found = end_state(world, tracking, copy.deepcopy(START), RULES)
    assert found["extremes"] == {"top": 5, "bottom": -5.0, "seen": True}
    assert found["counts"].pop("bins").tolist() == [4, 6]
    assert found["counts"] == {"rows": 13, "total": 13.5, "endless": torch.inf}
    assert (type(found["counts"]["rows"]), type(found["extremes"]["bottom"])) == (int, float)
    assert repr(found["same"]) == repr(START["same"])


@pytest.mark.parametrize("replicas", [1, 2, 4])
def test_counts_and_extremes_do_not_depend_on_the_number_of_replicas(replicas):
    with fp.local(2, replicas=replicas) as world:
        check_rules(world)


@pytest.mark.multiprocess
def test_processes_combine_alike_and_all_raise_without_a_rule():
    job(4).run(check_rules, replicas=2)
    for raised in job(4).attempt(end_state, tracking, START, RULES | {"counts.total": None}, replicas=2):
        assert raised.kind is fp.Error
        assert "'counts.total'. Say how they combine: pass combine=" in raised.text


def test_a_mean_neither_overflows_nor_rounds_what_is_constant():
    def fn(w, _, x, state):
        return x * w, state | {"half": state["half"] + x[0].half() * 32}

    with fp.local(1, replicas=4) as world:
        found = end_state(world, fn, {"half": torch.tensor(40000.0).half(), "fixed": 0.1, "count": 3}, "mean")
    assert found == {"half": 40032, "fixed": 0.1, "count": 3}
    assert found["half"].dtype is torch.float16


@pytest.mark.parametrize(
    ("new", "combine", "message"),
    [
        (lambda x: x.sum(), None, "different values of the state 's'.*combine="),
        (lambda x: x.sum().long(), "mean", "'s', and combine='mean' does not apply"),
        (lambda x: x.sum() > 5, "sum", "'s', and combine='sum' does not apply"),
        (str, "max", "'s', and combine='max' does not apply"),
        (lambda x: x[x > 2], "max", "different shapes of the state 's'"),
        (lambda x: x.sum(), "average", "not 'average'"),
        (lambda x: x.sum(), {"ss": "mean"}, "names 'ss', which is not in the state"),
    ],
)
def test_state_that_no_rule_fits_is_named(new, combine, message):
    with fp.local(1, replicas=2) as world, pytest.raises(fp.Error, match=message):
        end_state(world, lambda w, _, x, state: (x * w, {"s": new(x + 1)}), {"s": torch.zeros(())}, combine)


class Peak(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("top", torch.zeros(()))

    def forward(self, x):
        self.top.copy_(torch.maximum(self.top, x.max()))
        return x


def test_a_module_has_rules_for_its_norms_and_takes_the_others():
    torch.manual_seed(0)
    module, x = nn.Sequential(Peak(), nn.BatchNorm1d(3), nn.Linear(3, 1)), torch.randn(8, 3)

    def run(**options):
        split = fp.from_module(module, lambda m, x: fp.Sum(m(x).sum()), x, **options)
        with fp.local(2, replicas=2) as world:
            pipe = fp.Pipeline(split.stages, fp.schedules.gpipe(2, 1), world)
            return pipe.value_and_grad(split.params, x, state=split.state)[2]

    for combine in ("max", {"0": "max"}):
        state = run(combine=combine)
        assert state["0.top"] == x.max()
        torch.testing.assert_close(state["1.running_mean"], x.mean(0) / 10)
    with pytest.raises(fp.Error, match=r"'0\.top'.*combine="):
        run()
    with pytest.raises(fp.Error, match=r"names '0\.tap'.*'0\.top'"):
        run(combine={"0.tap": "max"})
