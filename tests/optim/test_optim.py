"""The functional optimizer follows torch.optim, on whole leaves and on any rank's part of them."""

import collections
import math
import subprocess
import sys

import launch
import pytest
import torch
from test_storage import part

import fpipe as fp
from fpipe import optim
from fpipe.core.leaves import Elsewhere
from fpipe.core.trees import flatten, tree_map
from fpipe.errors import Error

O = torch.optim  # noqa: E741
ELEMENTWISE = [
    (O.SGD, {}),
    (O.SGD, {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    (O.SGD, {"momentum": 0.9, "nesterov": True, "foreach": True}),
    (O.Adam, {"weight_decay": 0.1, "amsgrad": True}),
    (O.AdamW, {"betas": (0.8, 0.9), "eps": 1e-3, "maximize": True}),
    (O.AdamW, {"fused": False}),
    (O.Adagrad, {"initial_accumulator_value": 0.5, "lr_decay": 0.1}),
    (O.RMSprop, {"centered": True, "momentum": 0.5}),
    *((cls, {}) for cls in (O.Adadelta, O.Adamax, O.ASGD, O.NAdam, O.RAdam, O.Rprop)),
]
SHAPES = {"w": (5, 7), "conv": (3, 2, 4), "bias": (2,), "gain": ()}


class Lion(O.Optimizer):
    """Another library's optimizer, with a Python step count."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            if p.grad is not None:
                state = self.state[p]
                state["step"] = state.get("step", -1) + 1
                p -= self.param_groups[0]["lr"] * (state.setdefault("m", torch.zeros_like(p)) + p.grad).sign()
                state["m"].lerp_(p.grad, 1 / (2 + state["step"]))


def tree(seed, shapes=SHAPES, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator, dtype=dtype) for name, shape in shapes.items()}


def copy(values):
    return tree_map(lambda x: x.clone() if isinstance(x, torch.Tensor) else x, values)


def run(opt, params, all_grads):
    params, state = copy(params), opt.init(params)
    for grads in all_grads:
        params, state = opt.update(copy(grads), state, params)
    return params, state


def reference(make, params, all_grads, before_step=lambda optimizer, params, step: None):
    params = copy(params)
    optimizer = make(params)
    for step, grads in enumerate(all_grads):
        for name, p in params.items():
            p.grad = copy(grads[name])
        before_step(optimizer, params, step)
        optimizer.step()
    return params


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize(("cls", "options"), [*ELEMENTWISE, (O.Adafactor, {}), (Lion, {})])
def test_every_algorithm_follows_torch_also_when_leaves_miss_steps(cls, options, donate):
    grads = [tree(seed) for seed in range(1, 9)]
    grads[0]["w"] = grads[1]["w"] = grads[4]["bias"] = None
    expected = reference(lambda p: cls(p.values(), lr=0.05, **options), tree(0), grads)
    opt = optim.from_torch(cls, 0.05, donate=donate, **options)
    params, state = run(opt, tree(0), grads)
    torch.testing.assert_close(params, expected)
    assert (state["step"], state["counts"]) == (8, {"w": 6, "conv": 8, "bias": 7, "gain": 8})
    forms = [tree_map(lambda x: getattr(x, "shape", None), each) for each in (state, opt.init(params))]
    assert forms[0] == forms[1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.complex64])
@pytest.mark.parametrize(
    ("cls", "options"), [(O.AdamW, {"eps": 0.1}), (O.Adagrad, {"eps": 0.1}), (O.SGD, {"momentum": 0.9})]
)
def test_other_dtypes_follow_torch(cls, options, dtype):
    start, *grads = (tree(seed, {"w": (9, 33)}, dtype) for seed in range(4))
    expected = reference(lambda p: cls(p.values(), lr=0.1, **options), start, grads)
    loose = {"atol": 0.04, "rtol": 0.02} if dtype.itemsize == 2 else {}
    params, state = run(optim.from_torch(cls, 0.1, masters=False, **options), start, grads)
    torch.testing.assert_close(params, expected, **loose)
    assert {x.dtype for x in flatten(state)[0] if isinstance(x, torch.Tensor)} == {dtype}


def cast(values, dtype):
    return tree_map(lambda x: x.to(dtype) if isinstance(x, torch.Tensor) else x, values)


@pytest.mark.parametrize(("dtype", "donate"), [(torch.bfloat16, False), (torch.float16, True)])
@pytest.mark.parametrize(("cls", "options"), [*ELEMENTWISE, (O.Adafactor, {}), (Lion, {})])
def test_16_bit_leaves_follow_torch_on_float32_copies(cls, options, dtype, donate):
    start, *grads = (tree(seed, dtype=dtype) for seed in range(7))
    grads[0]["w"] = grads[3]["bias"] = None
    expected = reference(lambda p: cls(p.values(), lr=1e-3, **options), *cast((start, grads), torch.float32))
    params, state = run(optim.from_torch(cls, 1e-3, donate=donate, **options), start, grads)
    torch.testing.assert_close(state["masters"], expected)
    torch.testing.assert_close(params, cast(state["masters"], dtype), rtol=0, atol=0)
    assert {x.dtype for x in flatten(state)[0] if isinstance(x, torch.Tensor)} == {torch.float32}


@pytest.mark.parametrize("donate", [False, True])
def test_a_weight_that_the_user_changes_wins_over_its_master(donate):
    opt, step = optim.sgd(2**-12, donate=donate), 2**-12
    grads = {"w": torch.tensor([1, 1, math.nan]).bfloat16()}
    params, state = run(opt, {"w": torch.ones(3).bfloat16()}, [grads])
    params["w"][1:] = torch.tensor([0, 5])  # pruned, and reloaded after it diverged
    params, state = opt.update({"w": torch.ones(3).bfloat16()}, state, params)
    assert state["masters"]["w"].tolist() == [1 - 2 * step, -step, 5 - step]
    assert params["w"].tolist() == [1, -step, 5]


def test_only_16_bit_leaves_that_are_updated_have_masters_and_they_survive_a_change_of_dtype():
    opt, ones = optim.sgd(2**-12), torch.ones(50)
    start = {"wide": ones, "narrow": ones.bfloat16(), "frozen": ones.bfloat16()}
    grads = {"wide": ones, "narrow": ones, "frozen": None}
    params, state = run(opt, start, [grads])
    assert state["masters"]["wide"] is None and state["masters"]["frozen"].untyped_storage().nbytes() == 4
    params, state = opt.update(grads, state, params | {"wide": ones.bfloat16()})
    assert (state["masters"]["wide"][0], state["masters"]["narrow"][0]) == (1 - 2**-12, 1 - 2**-11)


def test_float16_gradients_whose_norm_is_past_its_range_are_clipped():
    params, _ = run(optim.sgd(1.0, clip=2.0), torch.zeros(4).half(), [torch.full((4,), 6e4).half()])
    assert params.tolist() == [-1] * 4


@pytest.mark.parametrize(("cls", "options"), ELEMENTWISE)
def test_shards_join_into_the_whole_update(cls, options):
    opt, trees = optim.from_torch(cls, 0.05, **options), [tree(seed) for seed in range(4)]
    parts = []
    for replica in range(3):
        start, *grads = ({name: part(x, replica, 3) for name, x in each.items()} for each in trees)
        params, state = run(opt, start, grads)
        assert all(not isinstance(leaf, torch.Tensor) for leaf in flatten(state)[0])
        parts.append(params)
    joined = {name: torch.cat([each[name].data for each in parts]).view(shape) for name, shape in SHAPES.items()}
    torch.testing.assert_close(joined, run(opt, trees[0], trees[1:])[0])


@pytest.mark.parametrize("cls", [O.Adafactor, O.Muon, Lion])
def test_an_update_that_may_need_the_whole_leaf_is_refused_on_shards(cls):
    params = {"w": part(torch.ones(4, 4), 0, 2)}
    with pytest.raises(Error, match=r"needs whole leaves.*'w'"):
        optim.from_torch(cls, 0.1).init(params)
    assert optim.from_torch(Lion, 0.1, elementwise=True).init(params)["slots"]["m"]["w"].data.shape == (8,)


@pytest.mark.parametrize("cls", [O.AdamW, O.NAdam, O.Adafactor])
def test_ranks_hold_parts_of_one_state_and_tied_copies_stay_equal(cls):
    opt, trees = optim.from_torch(cls, 0.05), [tree(seed) for seed in range(4)]
    whole = flatten(run(opt, trees[0], trees[1:]))
    for mine in ({"w", "conv"}, {"w", "gain"}, {"bias"}, set()):
        start, *grads = ({k: x if k in mine else Elsewhere() for k, x in each.items()} for each in trees)
        leaves, structure = flatten(run(opt, start, grads))
        assert structure == whole[1]
        for path, found, expected in zip(structure.paths(), leaves, whole[0], strict=True):
            if path in ("1.step", "1.skipped") or path.split(".")[-1] in mine:
                torch.testing.assert_close(found, expected, rtol=0, atol=0)
            else:
                assert isinstance(found, Elsewhere)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("clip", [None, 0.1])
@pytest.mark.parametrize(("cls", "options"), ELEMENTWISE)
def test_update_changes_no_argument(cls, options, clip, dtype):
    opt = optim.from_torch(cls, 0.1, clip=clip, **options)
    params, state = run(opt, tree(0, dtype=dtype), [tree(1)])
    before = copy(arguments := (tree(2), state, params))
    opt.update(*arguments)
    torch.testing.assert_close(arguments, before, rtol=0, atol=0)
    assert all(x.grad is None for x in params.values())


def test_donation_reuses_memory_and_updates_an_aliased_tensor_once():
    w, g, opt = torch.ones(4), torch.full((4,), 3.0), optim.sgd(0.5, momentum=0.5, clip=100, donate=True)
    params = {"a": w, "b": w.detach()}
    params, state = opt.update({"a": g, "b": g}, opt.init(params), params)
    assert params["a"] is w and params["a"].tolist() == params["b"].tolist() == [-0.5] * 4
    assert (
        opt.update(params, state, params)[1]["slots"]["momentum_buffer"]["a"] is state["slots"]["momentum_buffer"]["a"]
    )


@pytest.mark.parametrize("donate", [False, True])
def test_layouts_and_gradient_types_do_not_change_the_result(donate):
    start, *grads = (tree(seed, {"conv": (4, 3, 5, 5), "w": (6, 6), "table": (3, 3)}) for seed in range(4))
    expected = reference(lambda p: O.AdamW(p.values(), lr=0.1), start, grads)
    start["conv"] = start["conv"].to(memory_format=torch.channels_last)
    for each in grads:
        each |= {"w": each["w"].double().T.contiguous().T, "table": each["table"].to_sparse()}
    params, _ = run(optim.adamw(0.1, donate=donate), start, grads)
    torch.testing.assert_close(params, expected)
    assert params["conv"].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    "per_path",
    [{"[bg]*": {"weight_decay": 0}}, lambda path, shape: {"weight_decay": 0} if len(shape) < 2 else None],
)
def test_schedule_options_and_clipping_follow_the_usual_loop(per_path):
    def make(p):
        plain = {"params": [p["bias"], p["gain"]], "weight_decay": 0}
        return O.AdamW([{"params": [p["w"], p["conv"]]}, plain], weight_decay=0.5, eps=0.1)

    def before_step(optimizer, params, step):
        torch.nn.utils.clip_grad_norm_(params.values(), 8.0)
        for group in optimizer.param_groups:
            group["lr"] = 0.1 / (1 + step)

    grads = [tree_map(lambda x, seed=seed: x * seed / 3, tree(seed)) for seed in range(1, 7)]
    opt = optim.adamw(lambda step: 0.1 / (1 + step), weight_decay=0.5, eps=0.1, per_path=per_path, clip=8.0)
    torch.testing.assert_close(run(opt, tree(0), grads)[0], reference(make, tree(0), grads, before_step))


def test_two_optimizers_share_a_tree():
    start, *grads = (tree(seed, {"w": (5, 7), "bias": (2,)}) for seed in range(4))
    params, _ = run(optim.from_torch(O.Muon, 0.1, per_path={"bias": {"frozen": True}}), start, grads)
    params, _ = run(optim.adamw(0.1, per_path={"w": {"frozen": True}}), params, grads)
    torch.testing.assert_close(params["w"], reference(lambda p: O.Muon([p["w"]], lr=0.1), start, grads)["w"])
    torch.testing.assert_close(params["bias"], reference(lambda p: O.AdamW([p["bias"]], lr=0.1), start, grads)["bias"])


def is_matrix(path, shape):
    return len(shape) == 2


@pytest.mark.parametrize("where", ["w", is_matrix])
def test_rules_share_one_clipping_and_follow_the_rate_of_each_call(where):
    rates, grads = [0.1, 0.3, 0.0, 0.05], [tree(seed) for seed in range(1, 5)]
    expected = tree(0)
    muon = O.Muon([expected["w"]], momentum=0.8)
    adamw = O.AdamW([expected["conv"], expected["bias"], expected["gain"]], eps=0.1)
    opt = optim.adamw(1.0, eps=0.1, clip=2.0, rules=[optim.rule(where, O.Muon, 4.0, momentum=0.8)])
    params, state = tree(0), opt.init(tree(0))
    for lr, each in zip(rates, grads, strict=True):
        params, state = opt.update(each, state, params, lr=lr)
        for name, p in expected.items():
            p.grad = each[name].clone()
        torch.nn.utils.clip_grad_norm_(expected.values(), 2.0)
        muon.param_groups[0]["lr"], adamw.param_groups[0]["lr"] = 4 * lr, lr
        muon.step(), adamw.step()
    torch.testing.assert_close(params, expected)


@pytest.mark.parametrize(("lr", "message"), [(-1, "negative"), (math.nan, "finite"), (abs, "number"), (1, "ratio")])
def test_a_rate_that_means_nothing_is_refused(lr, message):
    opt = optim.sgd(0.0, per_path={"w": {"lr": 0.1}})
    with pytest.raises(Error, match=message):
        opt.update(tree(1), opt.init(tree(0)), tree(0), lr=lr)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("options", [{"clip": 1.0, "donate": True}, {"norm": lambda grads: grads["bias"].norm()}])
def test_a_step_that_is_not_finite_is_skipped_and_counted(options, bad):
    opt, spoilt = optim.adamw(0.1, **options), tree(9) | {"bias": torch.tensor([1, bad])}
    with pytest.warns(UserWarning, match=r"skips step [02]") as warned:
        params, state = run(opt, tree(0), [spoilt, tree(1), spoilt, tree(2)])
    assert [warning.filename for warning in warned] == [__file__] * 2
    expected, clean = run(opt, tree(0), [tree(1), tree(2)])
    torch.testing.assert_close((params, state), (expected, clean | {"step": 4, "skipped": 2}), rtol=0, atol=0)


SPREAD = {"tied": (5, 7), "tiny": (1, 1), "w": (6, 3), "bias": (3,), "gain": ()}


def update_shards(world, cls, dtype, donate, folder):
    """Rank 1 has no matrix of its own. Its third gradient is NaN on one replica, and the run resumes after that."""
    stages = [fp.Stage(print, ["tied", "tiny", "w"]), fp.Stage(print, ["tied", "bias", "gain"])]
    pipe = fp.Pipeline(stages, fp.schedules.gpipe(2, 1), world, sharded=True)
    rules = [optim.rule(is_matrix, cls, 0.05)]
    opt = optim.adamw(0.1, rules=rules, norm=pipe.global_norm if donate else None, world=world, donate=donate)
    params = pipe.shard(tree(0, SPREAD, dtype))
    state = opt.init(params)
    for step in range(1, 6):
        grads = tree(step, SPREAD, dtype)
        if step != 3:
            params, state = opt.update(pipe.shard(grads), state, params)
            continue
        grads["bias"][-1] = math.nan
        with pytest.warns(UserWarning, match="skips step 2"):
            params, state = opt.update(pipe.shard(grads), state, params)
        pipe.save(folder, pipe.shard(pipe.gather((params, state))))
        params, state = pipe.load(folder, (params, opt.init(params)))
    if world.processes > 1:
        with pytest.raises(Error, match="different leaves"):
            lopsided = pipe.shard(tree(1, SPREAD, dtype)) | ({"tied": None} if world.process == 0 else {})
            opt.update(lopsided, state, params)
    return params["tied"], pipe.gather(params), state["skipped"]


@pytest.mark.multiprocess
@pytest.mark.parametrize(
    ("cls", "dtype", "donate"),
    [(O.Muon, torch.bfloat16, True), (O.Adafactor, torch.float32, False)],
)
def test_a_class_that_needs_whole_leaves_runs_on_shards(cls, dtype, donate, tmp_path):
    start, *grads = cast([tree(seed, SPREAD, dtype) for seed in (0, 1, 2, 4, 5)], torch.float32)
    expected = reference(lambda p: cls([p["tied"], p["tiny"], p["w"]], lr=0.05), start, grads)
    vectors = reference(lambda p: O.AdamW([p["bias"], p["gain"]], lr=0.1), start, grads)
    results = launch.job(4).run(update_shards, cls, dtype, donate, tmp_path, replicas=2)
    with fp.local(2, replicas=2) as world:
        results.append(update_shards(world, cls, dtype, donate, tmp_path))
    torch.testing.assert_close([x[0] for x in results[:2]], [x[0] for x in results[2:4]], rtol=0, atol=0)
    for _, params, skipped in results:
        assert skipped == 1 and all(torch.equal(params[k], expected[k].to(dtype)) for k in ("tied", "tiny", "w"))
        torch.testing.assert_close(params["bias"], vectors["bias"].to(dtype))


def test_a_part_of_a_model_is_never_clipped_by_its_own_norm():
    params = {"a": torch.zeros(1), "b": Elsewhere()}
    with pytest.raises(Error, match=r"pipe\.global_norm"):
        optim.sgd(1.0, clip=1.0).init(params)
    opt = optim.sgd(1.0, clip=1.0, norm=lambda grads: torch.tensor(4.0))
    assert run(opt, params, [{"a": torch.ones(1), "b": Elsewhere()}])[0]["a"].item() == pytest.approx(-0.25)


def test_frozen_leaves_cost_no_memory_and_other_leaves_pass_through():
    params = collections.OrderedDict(z=torch.ones(100, 100), w=torch.ones(3), ids=torch.arange(3), none=None, n=3)
    new, state = run(optim.adamw(0.1), params, [dict.fromkeys(params) | {"w": torch.ones(3)}] * 2)
    assert state["slots"]["exp_avg"]["z"].untyped_storage().nbytes() == 4
    torch.testing.assert_close(new | {"w": params["w"]}, params, rtol=0, atol=0)
    assert new["w"].max() < 0.9


def test_a_sum_of_gradients_that_starts_from_zeros_does_not_decay_a_frozen_leaf():
    stages = [fp.Stage(lambda p, _, x: fp.Sum((0 * x * p["base"] * p["w"]).sum()), "")]
    opt, params = optim.sgd(1.0, weight_decay=0.5, donate=True), {"base": torch.ones(2), "w": torch.ones(2)}
    with fp.local(1) as world:
        for frozen in (["base"], []):
            pipe = fp.Pipeline(stages, fp.schedules.gpipe(1, 1), world, frozen=frozen)
            grads = pipe.value_and_grad(params, torch.ones(1))[1]
            total = fp.tree.map(torch.add, fp.tree.map(torch.zeros_like, params), grads)
            params, _ = opt.update(total, opt.init(params), params)
    assert params["base"][0] == 0.5 and params["w"][0] == 0.25


def test_schedules_pass_through_their_corners():
    linear, cosine = optim.warmup_linear(2.0, 4, 12, end=1.0), optim.warmup_cosine(2.0, 0, 8)
    assert [linear(step) for step in (0, 1, 4, 8, 12, 99)] == [0, 0.5, 2, 1.5, 1, 1]
    assert [cosine(step) for step in (0, 2, 8, 99)] == pytest.approx([2, 1 + math.sqrt(0.5), 0, 0])
    with pytest.raises(Error, match="warmup"):
        optim.warmup_cosine(1.0, 10, 5)


class Assigning(Lion):
    """In the style of older libraries."""

    def step(self):
        for p in self.param_groups[0]["params"]:
            if p.requires_grad:
                p.data = p.data - self.param_groups[0]["lr"] * p.grad.data


@pytest.mark.parametrize("donate", [False, True])
def test_a_class_that_assigns_to_data_updates_the_leaves(donate):
    start, *grads = (tree(seed) for seed in range(3))
    expected = reference(lambda p: O.SGD(p.values(), 0.1), start, grads)
    torch.testing.assert_close(run(optim.from_torch(Assigning, 0.1, donate=donate), start, grads)[0], expected)


@pytest.mark.parametrize("options", [{}, {"per_path": {"reference": {"frozen": True}}}])
def test_donation_spares_a_frozen_leaf_on_the_memory_of_a_trained_one(options):
    opt, params = optim.sgd(1.0, donate=True, **options), dict.fromkeys(["policy", "reference"], torch.ones(2))
    grads = {"policy": torch.ones(2), "reference": torch.ones(2) if options else None}
    params, _ = opt.update(grads, opt.init(params), params)
    assert (params["policy"].tolist(), params["reference"].tolist()) == ([0, 0], [1, 1])


class Clipping(Lion):
    """As LAMB does in some libraries."""

    def step(self):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1.0)
        super().step()


class Counting(Lion):
    def step(self):
        self.param_groups[0]["k"] = self.param_groups[0].get("k", 0) + 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optim.adamw(0.1, wieght_decay=1), "wieght_decay"),
        (lambda: optim.adamw(-1.0), "learning rate"),
        (lambda: optim.adamw(0.1, clip=0), "positive"),
        (lambda: optim.adamw(0.1, per_path={"bais": {}}), "'bais'.*nearest match is 'bias'"),
        (lambda: optim.adamw(0.1, per_path={"w": {"amsgrad": True}}), "'w' add the slots"),
        (lambda: optim.from_torch(O.Muon, 0.1), "'bias'.*2D"),
        (lambda: optim.from_torch(O.LBFGS, 0.1), "closure"),
        (lambda: optim.from_torch(Counting, 0.1), "would be lost"),
        (lambda: optim.from_torch(Clipping, 0.1), "gradients of others"),
        (lambda: optim.adamw(0.1, rules=[optim.rule("W", O.Muon, 0.1)]), "'W' matches no leaf"),
        (lambda: optim.adamw(0.1, rules=[optim.rule("*", O.Muon, 0.1)]), "'bias'.*2D"),
        (lambda: optim.adamw(0.1, rules=[optim.rule(["w"], O.Muon, 0.1)]), "glob pattern"),
        (lambda: optim.adamw(0.1, rules=[optim.sgd(0.1)]), "fp.optim.rule"),
        (lambda: optim.from_torch("adam", 0.1), "optimizer class"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(make, message):
    with pytest.raises(Error, match=message):
        make().init(tree(0))


def test_a_mismatch_is_named_and_nothing_is_overwritten():
    opt = optim.adamw(0.1, donate=True)
    params, state = run(opt, tree(0), [tree(1)])
    before, other = (
        copy((params, state)),
        run(opt, *[tree(0, SHAPES | {"w": (2, 2)})], [])[1] | {"counts": state["counts"]},
    )
    for arguments, message in [
        ((tree(1) | {"w": torch.ones(7, 5)}, state, params), r"gradient of 'w' must have shape \(5, 7\)"),
        ((tree(1) | {"w": Elsewhere()}, state, params), "gradient of 'w'"),
        ((tree(1) | {"extra": None}, state, params), "only one has 'extra'"),
        ((tree(1), other, params), "slot 'exp_avg' of 'w'"),
        ((tree(1), params, state), r"\(grads, state, params\)"),
    ]:
        with pytest.raises(Error, match=message):
            opt.update(*arguments)
    torch.testing.assert_close((params, state), before, rtol=0, atol=0)


@pytest.mark.multiprocess
def test_updates_do_not_import_the_compiler():
    code = """if True:
        import sys, torch
        from fpipe import optim
        for opt in optim.adamw(0.1, clip=1), optim.sgd(0.1, momentum=0.9):
            params = torch.ones(3)
            state = opt.init(params)
            for _ in range(2):
                params, state = opt.update(torch.ones(3), state, params)
        assert "torch._dynamo" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], check=True)
