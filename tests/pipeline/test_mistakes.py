"""A mistake is an error that names its cause."""

import itertools
import types

import pytest
import torch
from launch import Raised, job
from models import block, embed, head, model, randn, tokens

import fpipe as fp


def attempt(world, change):
    stages, params = model()
    call = {"stages": stages, "params": params, "batch": tokens(), "key": 0, "options": {}}
    call["schedule"] = fp.schedules.zbv(world.size, 4)
    change(call)
    pipe = fp.Pipeline(call["stages"], call["schedule"], world, **call["options"])
    pipe.value_and_grad(pipe.shard(call["params"]), call["batch"], key=call["key"])


def stage(number, fn, paths=None, **options):
    def change(call):
        call["stages"][number] = fp.Stage(fn, paths or call["stages"][number].params, **options)

    return change


def given(**values):
    return lambda call: call.update(values)


def views_then_in_place(call):
    stage(1, lambda p, h, b: {"h": h, "row": h[0]})(call)
    stage(2, lambda p, x, b: x)(call)
    stage(3, lambda p, x, b: x)(call)
    stage(4, lambda p, x, b: x["h"].mul_(2) + x["row"])(call)


def decaying(p, h, batch):
    with torch.no_grad():
        p["b"].mul_(0.5)
    return block(p, h, batch)


COUNTER = itertools.count(1)
CAPTURED = torch.nn.Linear(6, 6).double()

MISTAKES = {
    r"a bare tensor. Return fp.Mean\(total, count\).* or fp.Sum\(total\)": stage(7, lambda *args: head(*args).total),
    "at '1.accuracy'. Say how it combines": stage(7, lambda *args: (head(*args), {"accuracy": torch.ones(())})),
    "must be a real scalar": stage(7, lambda p, h, b: fp.Sum(h)),
    "count depends on the parameters": stage(7, lambda p, h, b: fp.Mean(h.sum(), h.abs().sum())),
    "for one microbatch and": stage(7, lambda p, h, b: fp.Sum(h.sum()) if len(h) == 3 else fp.Mean(h.sum(), 1)),
    r"Cannot add shapes \(3,\) and \(2,\)": stage(7, lambda p, h, b: (fp.Sum(h.sum()), fp.Sum(h[:, 0, 0]))),
    r"Stage 2 \(block\) names 'block.1'.* nearest match is 'blocks.1'": stage(2, block, "block.1"),
    "No stage names the parameter 'wpe'.* nearest match is 'wte'": lambda call: call["params"].update(wpe=randn(2)),
    "names 'wte', which is not in the parameters": lambda call: call.update(params=[call["params"]["blocks"]]),
    "`frozen` names 'wtee'": given(options={"frozen": ["wtee"]}),
    "Two leaves have the dotted path 'blocks.0.w'": lambda call: call["params"].update({"blocks.0.w": randn(2)}),
    "SimpleNamespace at 'extra.0' of a stage's output cannot travel": stage(
        3, lambda p, h, b: {"h": h, "extra": [types.SimpleNamespace(h=h)]}
    ),
    "sparse_coo tensor at 'the top'": stage(3, lambda p, h, b: h.to_sparse()),
    "changed its input 'h' in place": views_then_in_place,
    "changed the parameter 'blocks.2.b' in place": stage(3, decaying),
    "changed the batch at": stage(
        0, lambda p, _, b: embed(p, _, {"tokens": b["tokens"].clone(), "": b["labels"].add_(0)})
    ),
    "'labels' has 10 and 'tokens' has 9": given(batch=tokens() | {"tokens": tokens(9)["tokens"]}),
    "'labels' has 10 and 'texts' has 2": given(batch=tokens() | {"texts": ["a", "b"]}),
    "it has no examples": given(batch=tokens(0)),
    "and no microbatches": given(batch=fp.Microbatches([])),
    "Cannot cut the SimpleNamespace at 'graph'": given(batch=tokens() | {"graph": types.SimpleNamespace()}),
    "'blocks.0.w' and 'blocks.5.w' are one tensor": lambda call: call["params"]["blocks"][5].update(
        w=call["params"]["blocks"][0]["w"].detach()
    ),
    "have a Linear at 'blocks.2'": lambda call: call["params"]["blocks"].__setitem__(2, torch.nn.Linear(2, 2)),
    "have a generator at 'the top'": lambda call: call.update(params=CAPTURED.parameters()),
    "captures an nn.Parameter of shape": stage(3, lambda p, h, b: CAPTURED(h)),
    "A stage captures an nn.Parameter": stage(3, lambda p, h, b: CAPTURED(h), jit=True),
    "gave another result when it ran again": stage(3, lambda p, h, b: h * next(COUNTER), remat=True),
    "changed the batch at 'labels' in place, which": stage(1, lambda p, h, b: b.update(labels=b["tokens"]) or h),
    "`key` must be an integer": given(key=0.5),
    "schedule is for 3 ranks": given(schedule=fp.schedules.gpipe(3, 4)),
    "4 slots, and there are only 3 stages": lambda call: call.update(stages=call["stages"][:3]),
    "`cuts` must be 3 rising numbers": given(options={"cuts": [2, 2, 5]}),
    "Stage 0 is a function": lambda call: call["stages"].insert(0, embed),
    "Stage 3 has state. Pass state=": stage(3, block, state="norm"),
    "forwards must run in microbatch order": lambda call: (
        stage(0, embed, state="s")(call),
        call.update(schedule=fp.Schedule(["0F1 0F0 0B0 0B1", "1F0 1F1 1B0 1B1"])),
    ),
}


def attempt_by_name(world, message):
    attempt(world, MISTAKES[message])


@pytest.mark.parametrize("message", MISTAKES)
def test_in_one_process(message):
    with fp.local(2) as world, pytest.raises(fp.Error, match=message):
        attempt_by_name(world, message)


@pytest.mark.parametrize("message", MISTAKES)
@pytest.mark.multiprocess
def test_on_every_real_process(message):
    for result in job(2).attempt(attempt_by_name, message):
        assert isinstance(result, Raised) and issubclass(result.kind, fp.Error)
        with pytest.raises(fp.Error, match=message):
            raise fp.Error(result.text)


def test_changing_an_input_that_the_last_stage_saved_is_right_or_refused():
    stages = [fp.Stage(lambda w, _, x: (x @ w).tanh(), "w"), fp.Stage(lambda _, h, x: fp.Sum(h.mul_(2).sum()))]
    w, x = randn(2, 3, 3)
    with fp.local(2) as world:
        _, grads = fp.Pipeline(stages, fp.schedules.gpipe(2, 1), world).value_and_grad({"w": w}, x)
    torch.testing.assert_close(grads["w"], torch.func.grad(lambda w: 2 * (x @ w).tanh().sum())(w))
    with fp.local(1) as world, pytest.raises(RuntimeError, match="modified by an inplace operation"):
        fp.Pipeline(stages, fp.schedules.zbv(1, 1), world).value_and_grad({"w": w}, x)


def test_two_stages_cannot_share_state():
    stages = [fp.Stage(lambda _, x, batch, state: (fp.Sum(batch.sum()), state), state="n")] * 2
    with fp.local(1) as world, pytest.raises(fp.Error, match="all name the state 'n'"):
        fp.Pipeline(stages, fp.schedules.gpipe(1, 1), world).apply(None, randn(2), state={"n": 0})


def disagree(world, what):
    stages, params = model()
    odd = {what} if world.rank == 1 else set()
    if "stages" in odd:
        stages[3] = fp.Stage(lambda p, h, b: h, stages[3].params)
    make = fp.schedules.gpipe if "schedule" in odd else fp.schedules.one_f_one_b
    frozen = ["wte"] if "parameters" in odd else []
    own = fp.Pipeline(model()[0], fp.schedules.gpipe(world.size, 1), world).shard(params)
    pipe = fp.Pipeline(stages, make(world.size, 5 if "count" in odd else 4), world, frozen=frozen)
    batch = tokens(10, 3000 if what == "large batch" else 5)
    if odd & {"batch", "large batch"}:
        batch = {name: leaf[[1, 0, *range(2, 10)]] for name, leaf in batch.items()}
    if "call" in odd:
        pipe.gather(own)
    elif "exit" not in odd:
        pipe.value_and_grad(own, batch, key=len(odd & {"key"}))


DISAGREEMENTS = {
    "schedule": "disagree on the schedule",
    "count": "rank 1 has 4 slots, 5 microbatches",
    "stages": "disagree on the stages",
    "parameters": "rank 1 has 19 leaves, 1 frozen",
    "key": "key: rank 0 has 0, and rank 1 has 1",
    "batch": "seed the shuffle",
    "large batch": "seed the shuffle",
    "call": "rank 0 has value_and_grad, and rank 1 has gather",
}


@pytest.mark.parametrize("what", DISAGREEMENTS)
@pytest.mark.multiprocess
def test_ranks_that_disagree_all_say_what_differs(what):
    for result in job(4).attempt(disagree, what):
        assert issubclass(result.kind, fp.Error) and DISAGREEMENTS[what] in result.text


@pytest.mark.multiprocess
def test_a_rank_that_leaves_early_is_named():
    results = job(4).attempt(disagree, "exit")
    assert results.pop(1) is None
    assert all("rank 1 has the end of fp.connect()" in result.text for result in results)


def forget_to_shard(world):
    stages, params = model()
    fp.Pipeline(stages, fp.schedules.gpipe(2, 2), world).value_and_grad(params, tokens())


@pytest.mark.multiprocess
def test_the_whole_tree_is_refused_where_a_part_is_meant():
    assert all(
        "shard()" in result.text and "belongs on rank" in result.text for result in job(2).attempt(forget_to_shard)
    )


def let_copies_differ(world):
    stages, params = model(seed=world.process)
    pipe = fp.Pipeline(stages, fp.schedules.gpipe(world.size, 2), world)
    if world.replicas == 1:
        params = pipe.shard(params)
        params["wte"] *= 1 + world.rank / 100
    pipe.value_and_grad(params, tokens())


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.multiprocess
def test_copies_that_differ_are_noticed(replicas):
    assert all(
        "copies of the parameter 'wte' differ" in r.text for r in job(2).attempt(let_copies_differ, replicas=replicas)
    )


def save_another_tree_on_each_rank(world, folder):
    fp.Pipeline(model()[0], fp.schedules.gpipe(2, 2), world).save(
        folder, {"state": dict.fromkeys(range(world.rank + 1), 0)}
    )


@pytest.mark.multiprocess
def test_trees_that_differ_are_told_apart_by_a_path(tmp_path):
    assert all(
        "'state.1' is not in the tree of process 0" in r.text
        for r in job(2).attempt(save_another_tree_on_each_rank, tmp_path)
    )


def use_after_the_end():
    with fp.connect(device="cpu") as world:
        pipe = fp.Pipeline(model()[0], fp.schedules.gpipe(2, 2), world)
    pipe.shard(model()[1])


@pytest.mark.multiprocess
def test_a_world_that_has_ended_says_so():
    assert all("This world has ended" in r.text for r in job(2).attempt(use_after_the_end, connect=False))
