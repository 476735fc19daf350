"""Random numbers, state, rematerialisation, precision and results: what a pipeline computes beyond plain gradients."""

from collections import Counter
from dataclasses import replace

import optree
import pytest
import torch
import torch.nn.functional as F
from launch import job
from models import SCHEDULES, WIDTH, autograd, block, close, head, model, pick, randn, schedule, step, tokens
from torch.utils.flop_counter import FlopCounterMode

import fpipe as fp

PROMISES = []


def promise(check):
    """`check(world, name)` must hold under every schedule, in one process and in two."""
    PROMISES.append(check)
    return check


def under_every_schedule(world, check):
    for name in SCHEDULES:
        check(world, name)


def dropping(p, h, batch):
    return F.dropout(block(p, h, batch).transpose(0, 1).contiguous().transpose(0, 1), 0.3)


def with_dropout(**options):
    stages, params = model()
    noisy = [fp.Stage(lambda p, h, b: dropping(p, F.dropout(h, 0.1), b), s.params, **options) for s in stages[1:-1]]
    return [stages[0], *noisy, stages[-1]], params


@promise
def dropout_depends_on_the_key_alone(world, name):
    stages, params = with_dropout()
    with fp.local(1) as alone:
        expected = step(alone, stages, fp.schedules.gpipe(1, 4), params, tokens(), key=7)
    before = torch.get_rng_state()
    close(step(world, stages, schedule(name, world.size, 4), params, tokens(), key=7), expected)
    assert torch.equal(torch.get_rng_state(), before)
    close(step(world, with_dropout(remat=True)[0], schedule(name, world.size, 4), params, tokens(), key=7), expected)


@promise
def strides_survive_cuts_and_remat(world, name):
    """Kernels choose by strides, so dropout's mask may depend on them."""

    def views(h):
        return h[:, :1].expand_as(h), h[:, 1:], h.permute(2, 0, 1)[::2], h.unfold(1, 2, 1)

    def reader(_, x, batch):
        assert [view.stride() for view in x] == [view.stride() for view in views(torch.empty(x[0].shape))]
        return x

    stages, params = model(0)
    last = fp.Stage(lambda table, x, batch: head(table, x[0] * sum(view.sum() for view in x).sin(), batch), "wte")
    stages = [stages[0], fp.Stage(lambda _, h, b: views(h)), *[fp.Stage(reader, remat=True)] * 5, last]
    batch = fp.Microbatches(tokens(2, seed=seed) for seed in range(2))
    close(step(world, stages, schedule(name, world.size, 2), params, batch), autograd(stages, params, batch))


def normalising(p, h, batch, state):
    y = F.batch_norm(block(p, h, batch).flatten(0, 1), state["mean"], state["var"], training=True)
    return y.view(h.shape), state | {"count": state["count"] + 1}


def with_batch_norm(remat=False):
    stages, params = model()
    state = {}
    for number in (1, 4, 6):
        stages[number] = fp.Stage(
            normalising, stages[number].params, state=f"norm{number}", combine="mean", remat=remat
        )
        state[f"norm{number}"] = {"mean": randn(WIDTH), "var": 1 + randn(WIDTH).abs(), "count": torch.tensor(0)}
    return stages, params, state


def microbatch_loop(stages, params, state, parts):
    params, state = optree.tree_map(lambda x: x.clone().requires_grad_(), params), optree.tree_map(torch.clone, state)
    losses = []
    for part in parts:
        x = None
        for stage in stages:
            if stage.state is None:
                x = stage.fn(pick(params, stage.params), x, part)
            else:
                x, state[stage.state] = stage.fn(pick(params, stage.params), x, part, state[stage.state])
        losses.append(x)
    loss = sum(x.total for x in losses) / sum(x.count for x in losses)
    loss.backward()
    return loss.detach(), optree.tree_map(lambda x: x.grad, params), state


@promise
def batch_norm_follows_a_microbatch_loop(world, name):
    batch = fp.Microbatches(tokens(3, seed=seed) for seed in range(4))
    for remat in (False, True):
        stages, params, state = with_batch_norm(remat)
        expected, original = microbatch_loop(stages, params, state, batch.parts), optree.tree_map(torch.clone, state)
        pipe = fp.Pipeline(stages, schedule(name, world.size, 4), world)
        loss, grads, new = pipe.value_and_grad(pipe.shard(params), batch, state=state)
        close((loss, *pipe.gather((grads, new))), expected)
        close(state, original, 0)
    _, again = pipe.apply(pipe.shard(params), batch, state=new)
    close(pipe.gather(again), microbatch_loop(stages, params, expected[2], batch.parts)[2])


def with_metrics(table, h, batch):
    logits, loss = h @ table.T, head(table, h, batch)
    hits = (logits.argmax(-1) == batch["labels"]).sum()
    rest = {"logits": fp.Concat(logits), "names": fp.Concat(batch["names"]), "rows": fp.Sum(len(h)), "none": None}
    return loss, {"accuracy": fp.Mean(hits, loss.count), "nll": fp.Sum(loss.total), **rest}


@promise
def metrics_are_reduced_and_hold_no_graph(world, name):
    stages, params = model()
    batch = tokens(10, 90) | {"names": list("abcdefghij")}  # logits large enough to be broadcast
    h = None
    for stage in stages[:-1]:
        h = stage.fn(pick(params, stage.params), h, batch)
    (total, count), whole = with_metrics(params["wte"], h, batch)
    pipe = fp.Pipeline([*stages[:-1], fp.Stage(with_metrics, "wte")], schedule(name, world.size, 4), world)
    own = pipe.shard(params)
    for loss, metrics in (pipe.value_and_grad(own, batch)[0], pipe.apply(own, batch)):
        assert metrics.pop("names") == batch["names"] and metrics.pop("rows") == 10
        accuracy = whole["accuracy"].total / count
        close(
            (loss, metrics),
            (total / count, {"accuracy": accuracy, "nll": total, "logits": whole["logits"].x, "none": None}),
        )
        assert not any(leaf.requires_grad for leaf in optree.tree_leaves((loss, metrics)))


@promise
def calls_are_independent_and_leave_their_arguments_alone(world, name):
    stages, params = model()
    pipe = fp.Pipeline(stages, schedule(name, world.size, 3), world)
    own = optree.tree_map(lambda x: x.clone().requires_grad_(), pipe.shard(params))
    batches = [tokens(rows, length, seed=rows) for rows, length in ((9, 2), (40, 50), (3, 7))]
    results = []
    for batch in batches:
        with torch.inference_mode():
            evaluated = pipe.apply(own, batch)
        results.append((evaluated, *pipe.value_and_grad(own, batch)))
    for (evaluated, loss, grads), batch in zip(results, batches, strict=True):
        close((loss, pipe.gather(grads)), autograd(stages, params, batch))
        close(evaluated, loss)
    close(pipe.gather(own), params, 0)
    assert all(leaf.grad is None for leaf in optree.tree_leaves(own))


@promise
def tied_copies_start_equal_and_count_once(world, name):
    stages, params = model(seed=world.process)
    pipe = fp.Pipeline(stages, schedule(name, world.size, 4), world)
    own = pipe.shard(params)
    _, grads = pipe.value_and_grad(own, tokens())
    copies = [pair for pair in world.exchange((own["wte"], grads["wte"])) if isinstance(pair[0], torch.Tensor)]
    close(copies, [copies[0]] * len(copies), 0)
    whole = autograd(stages, pipe.gather(own), tokens())[1]
    close(pipe.global_norm(grads), torch.cat([grad.flatten() for grad in optree.tree_leaves(whole)]).norm())


@promise
def autocast_around_the_call_equals_autocast_around_a_loop(world, name):
    stages, params = model()
    params, parts = optree.tree_map(torch.Tensor.float, params), [tokens(2, seed=seed) for seed in range(4)]
    inside = [replace(stage, fn=torch.autocast("cpu", torch.bfloat16)(stage.fn)) for stage in stages]
    expected = autograd(inside, params, fp.Microbatches(parts))
    assert (expected[0] - autograd(stages, params, fp.Microbatches(parts))[0]).abs() > 1e-4
    for remat in (False, True):
        with torch.autocast("cpu", torch.bfloat16):
            chosen = [replace(stage, remat=remat) for stage in stages]
            actual = step(world, chosen, schedule(name, world.size, 4), params, fp.Microbatches(parts))
        close(actual[0], expected[0], 1e-6)
        close(actual[1], expected[1], 1e-2)


@promise
def bfloat16_error_does_not_grow_with_the_count(world, name):
    def layer(p, h, batch):
        return (batch if h is None else h) @ p["w"] + p["b"]

    torch.manual_seed(0)
    stages = [*(fp.Stage(layer, str(i)) for i in range(3)), fp.Stage(lambda _, h, b: fp.Mean(h.square().sum(), len(h)))]
    stages += [fp.Stage(lambda _, loss, b: loss)] * (2 * world.size - 4)
    params = [{"w": torch.randn(4, 4).bfloat16(), "b": torch.randn(4).bfloat16()} for _ in range(3)]
    row = torch.randn(1, 4).bfloat16()
    one, many = (step(world, stages, schedule(name, world.size, n), params, row.expand(n, 4)) for n in (1, 64))
    close(many, one, 0)  # 64 equal terms add up exactly in float32, and not in bfloat16
    assert all(grad.dtype is torch.bfloat16 for grad in optree.tree_leaves(many[1]))


@pytest.mark.parametrize("check", PROMISES)
@pytest.mark.slow
def test_in_one_process(check):
    with fp.local(3) as world:
        under_every_schedule(world, check)


@pytest.mark.parametrize("check", PROMISES)
@pytest.mark.multiprocess
def test_in_real_processes(check):
    job(2).run(under_every_schedule, check)


def test_random_numbers_differ_by_stage_microbatch_replica_and_key():
    def draw(_, drawn, batch):
        return [*(drawn or []), torch.rand((), dtype=torch.float64)]

    stages = [*[fp.Stage(draw)] * 3, fp.Stage(lambda _, drawn, batch: fp.Concat(torch.stack(drawn)))]
    with fp.local(2, replicas=2) as world:
        pipe = fp.Pipeline(stages, fp.schedules.gpipe(2, 3), world)
        drawn = [pipe.apply(None, torch.zeros(6), key=key) for key in (0, 1, -1, -2, 2**32, None, None)]
        assert len(torch.cat(drawn).unique()) == 7 * 3 * 6
        torch.manual_seed(0)
        first = pipe.apply(None, torch.zeros(6))
        torch.manual_seed(0)
        assert torch.equal(pipe.apply(None, torch.zeros(6)), first)


def test_concat_keeps_examples_whole():
    def last(_, x, batch):
        names = tuple(batch["names"])
        return fp.Concat(
            {"rows": batch["x"].tolist(), "array": batch["x"].numpy(), "each": list(batch["x"]), "names": names}
        )

    x = torch.arange(8).view(4, 2)
    with fp.local(1) as world:
        found = fp.Pipeline([fp.Stage(last)], fp.schedules.gpipe(1, 2), world).apply(
            None, {"x": x, "names": tuple("abcd")}
        )
    assert found["rows"] == found["array"].tolist() == torch.stack(found["each"]).tolist() == x.tolist()
    assert found["names"] == list("abcd")


def count_flops(stages, params, **options):
    with fp.local(2) as world, FlopCounterMode(display=False) as counter:
        step(world, stages, fp.schedules.zbv(2, 2), params, tokens(), **options)
    return counter.get_total_flops() / (2 * 50 * WIDTH * WIDTH)


def test_frozen_leaves_and_remat_cost_what_they_should():
    stages, params = model()
    stages[-1] = fp.Stage(lambda _, h, batch: fp.Sum(h.sum()))
    assert count_flops(stages, params) == 6 * 3
    assert count_flops(stages, params, frozen=["blocks.3.w"]) == 6 * 3 - 1
    assert count_flops(stages, params, frozen=["wte", "blocks.0", "blocks.1"]) == 2 + 4 * 3
    assert count_flops([replace(stage, remat=True) for stage in stages], params) == 6 * 4


def test_remat_keeps_the_products_in_w():
    stages, params = model(2)
    with fp.local(1) as world, torch.profiler.profile() as profile:
        step(world, [replace(stage, remat=True) for stage in stages], fp.Schedule(["0F0 0I0 0W0"]), params, tokens())
    products = Counter()
    for event in profile.events():
        if event.name in ("aten::mm", "aten::addmm", "aten::addmm_"):
            while event.cpu_parent:
                event = event.cpu_parent
            products[event.name] += 1
    assert products == {"0F0": 3, "0I0": 6, "0W0": 3}


def test_the_sequential_meaning_is_autograds():
    stages, params = model()
    close(
        fp.sequential(stages, params, tokens(), frozen=["blocks.1"]), autograd(stages, params, tokens(), ["blocks.1"])
    )
    stages[1:-1] = [fp.Stage(lambda *args: F.dropout(block(*args)), stage.params) for stage in stages[1:-1]]
    with fp.local(2) as world:
        expected = step(world, stages, fp.schedules.zbv(2, 3), params, tokens(), key=5)
    close(fp.sequential(stages, params, tokens(), microbatches=3, key=5), expected)
    stages, params, state = with_batch_norm()
    batch = fp.Microbatches(tokens(3, seed=seed) for seed in range(4))
    close(fp.sequential(stages, params, batch, state=state), microbatch_loop(stages, params, state, batch.parts))


def test_a_mean_over_nothing_has_no_gradient():
    stages, params = model()
    batch = tokens() | {"labels": torch.full((10, 5), -100)}
    with fp.local(2) as world:
        loss, grads = step(world, stages, fp.schedules.zbv(2, 2), params, batch)
    assert loss.isnan() and not any(grad.any() for grad in optree.tree_leaves(grads))


def test_paths_reach_into_flat_dictionaries_and_any_cut_is_the_same():
    stages, nested = model()
    flat = {
        ".".join(map(str, path)): leaf for path, leaf in zip(*optree.tree_flatten_with_path(nested)[:2], strict=True)
    }
    with fp.local(3) as world:
        pipe = fp.Pipeline(stages, fp.schedules.zb_h1(3, 2), world, cuts=[1, 7])
        close(
            list(pipe.value_and_grad(flat, tokens())[1].values()),
            optree.tree_leaves(autograd(stages, nested, tokens())[1]),
        )


def shard_and_gather(world):
    stages, params = model()
    pipe = fp.Pipeline(stages, fp.schedules.gpipe(2, 2), world)
    tree = {"model": params, "moments": [params], "step": torch.tensor(3)}
    own = pipe.shard(tree)
    snapshot = pipe.gather(own)
    close(snapshot, tree, 0)
    assert not {x.data_ptr() for x in optree.tree_leaves(snapshot)} & {x.data_ptr() for x in optree.tree_leaves(own)}
    assert own["moments"][0]["blocks"][0 if world.rank else -1]["w"] == fp.Elsewhere()
    return len(optree.tree_leaves(own)), pipe.record(own["model"], tokens())


@pytest.mark.multiprocess
def test_each_rank_holds_its_own_leaves_and_all_see_a_recorded_step():
    (first, timeline), (second, same) = job(2).run(shard_and_gather)
    assert first == second == 2 * (1 + 3 * 3) + 1 and timeline == same
    assert [[span.action for span in row] for row in timeline.rows] == list(map(list, fp.schedules.gpipe(2, 2).rows))
    assert all(0 <= span.start <= span.end for row in timeline.rows for span in row)
