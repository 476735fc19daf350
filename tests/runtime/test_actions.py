"""A kind of action that the user declares is checked, simulated, drawn, stored and run."""

import json
import pickle
import random
import weakref
from xml.etree import ElementTree

import pytest
import torch
from launch import job
from models import autograd, close, head, model, pick, schedule, tokens
from random_programs import random_schedule

import fpipe as fp
from fpipe.programs.lower import lower

NORM = fp.ActionKind("NORM", reads=["weight_grad"], cost=2)
PEEK = fp.ActionKind("PEEK", reads=["saved", "output"], writes=["note"])
USE = fp.ActionKind("USE", uses_up=["note"], cost=lambda costs, stage: costs.forward[stage] / 2)
KINDS = NORM, PEEK, USE


def following(program, kinds, after):
    """The program with an action of the kind `after[kind]` behind each action of that kind."""

    def row(actions):
        for action in actions:
            yield action
            yield from (action._replace(kind=name) for name in after.get(action.kind, ()))

    return fp.Schedule(map(row, program.actions), kinds)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["0F0 0B0 0OTHER0"], "'0OTHER0' is not an action.*Declare a kind"),
        (["0F0 0NORM0 0B0"], r"0NORM0 \(rank 0, position 1\) stands before 0B0"),
        (["0F0 0B0 0PEEK0"], "0PEEK0 .* stands after 0B0 .* which uses up its 'saved'"),
        (["0F0 1F0 0PEEK0 1B0 0B0"], "stands after 1F0 .* which uses up its 'output'"),
        (["0F0 0USE0 0B0"], "needs 'note', which no action writes"),
        (["0F0 0B0 0NORM0 0NORM0"], "is doubled"),
        (["0F0 0B0", "1F0 1B0 0NORM0"], "is on the wrong rank"),
        (["0F0 0B0 0REDUCE_GRAD 0NORM0"], "0REDUCE_GRAD .* stands before 0NORM0"),
    ],
)
def test_faults_are_named(rows, message):
    with pytest.raises(fp.Error, match=message):
        fp.Schedule(rows, KINDS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "my2"}, "capital letters"),
        ({"name": "UNSHARD"}, "already"),
        ({"reads": ["gradient"]}, "needs 'gradient'. The values of a stage are"),
        ({"writes": ["output"]}, "which another kind does"),
        ({"uses_up": ["saved"]}, "Read it instead"),
        ({"cost": -1}, "from 0 up"),
    ],
)
def test_bad_declarations_are_named(options, message):
    with pytest.raises(fp.Error, match=message):
        fp.Schedule(["0F0"], [fp.ActionKind(**{"name": "MINE"} | options)])


def test_it_is_simulated_drawn_and_stored():
    program = fp.Schedule(["0F0 0PEEK0 0USE0 0B0 0NORM0", "1F0 1B0 1NORM0"], KINDS)
    timeline = fp.simulate(program)
    assert (timeline.makespan, timeline.busy) == (8, (5.5, 5))
    assert "N0" in (text := fp.pictures.terminal(program, width=40, color=False)).replace("NORM", "N") and "+" in text
    assert "NORM, PEEK, USE" in "".join(ElementTree.fromstring(fp.pictures.svg(program)).itertext())
    assert "1NORM0" in [event["name"] for event in json.loads(fp.pictures.perfetto(program))["traceEvents"]]
    assert fp.Schedule.from_csv(program.to_csv().lower(), KINDS) == program
    for change in (fp.passes.split_backward, fp.passes.add_transfers, fp.passes.compute_only):
        assert "1NORM0" in change(program).to_csv()
    with pytest.raises(fp.Error, match=r"Row 1, column 2: '0PEEK0' is not an action"):
        fp.Schedule.from_csv(program.to_csv())
    plain = fp.Schedule(["0F0 0B0 0NORM0"], [NORM])
    assert pickle.loads(pickle.dumps(plain)) == plain


def test_lowering_keeps_the_actions_of_random_programs_in_order():
    for seed in range(40):
        program = following(random_schedule(seed), KINDS, {"F": ["PEEK"], "B": ["NORM", "USE"], "W": ["NORM"]})
        rows = lower(program, sharded=random.Random(seed).random() < 0.5)
        assert fp.passes.compute_only(fp.Schedule(rows, KINDS)).actions == fp.passes.compute_only(program).actions


def each_microbatchs_gradient(world, name, options):
    stages, params = model()
    batches = [[tokens(1 + (r + m) % 3, seed=9 * r + m) for m in range(4)] for r in range(world.replicas)]
    everything = [part for parts in batches for part in parts]
    count = sum((part["labels"] != -100).sum() for part in everything)
    seen = {}

    def share(context):
        assert context.params.keys() == context.grads.keys() == context.values["weight_grad"].keys()
        for path, grad in context.values["weight_grad"].items():
            close(context.params[path], pick(params, path), 0)
            total = yield from context.all_reduce(grad)
            seen[context.replica, *context.action, path] = total

    kind = fp.ActionKind("SHARE", share, reads=["weight_grad"])
    program = following(schedule(name, world.size, 4), [kind], {"B": ["SHARE"], "W": ["SHARE"]})
    pipe = fp.Pipeline(stages, program, world, **options)
    batch = fp.Microbatches(batches[world.replica] if world.processes > 1 else everything)
    loss, grads = pipe.value_and_grad(pipe.shard(params), batch)
    close((loss, pipe.gather(grads)), autograd(stages, params, fp.Microbatches(everything)))

    summing = [*stages[:-1], fp.Stage(lambda *args: fp.Sum(head(*args).total / count), "wte")]
    expected = [autograd(summing, params, fp.Microbatches(parts))[1] for parts in zip(*batches, strict=True)]
    untied = {key: total for key, total in seen.items() if key[-1] != "wte"}
    for (*_, microbatch, path), total in untied.items():
        close(total, pick(expected[microbatch], path))
    return len(untied)


@pytest.mark.parametrize(("name", "options"), [("one_f_one_b", {}), ("zbv", {"sharded": True, "jit": True})])
@pytest.mark.multiprocess
def test_a_handler_sees_each_microbatchs_gradient_and_yields_effects(name, options):
    with fp.local(2, replicas=2) as world:
        assert each_microbatchs_gradient(world, name, options) == 2 * 4 * 18
    assert sum(job(2).run(each_microbatchs_gradient, name, options)) == 4 * 18
    assert sum(job(4).run(each_microbatchs_gradient, name, options, replicas=2)) == 2 * 4 * 18


@pytest.mark.parametrize("options", [{}, {"jit": True}, {"remat": True}])
def test_held_activations_are_reached_and_own_values_are_freed(options):
    x, w, notes = torch.randn(4, 3), torch.randn(3, 5), []

    def peek(context):
        held = [tensor for tensor in context.values["saved"] if tensor.shape == (2, 5)]
        assert options.get("remat") or any(
            torch.allclose(t, (context.batch @ w).tanh()) or torch.allclose(t, context.batch @ w) for t in held
        )
        close(context.values["output"], (context.batch @ w).tanh().sum(1), 1e-6)
        return {"note": torch.full((), context.action.microbatch)}

    def use(context):
        assert context.values["note"] == context.action.microbatch and all(note() is None for note in notes)
        notes.append(weakref.ref(context.values["note"]))

    kinds = [
        fp.ActionKind("PEEK", peek, reads=PEEK.reads, writes=["note"]),
        fp.ActionKind("USE", use, uses_up=["note"]),
    ]
    program = fp.Schedule(["0F0 0PEEK0 0F1 0PEEK1 0B0 0USE0 0B1 0USE1", "1F0 1B0 1F1 1B1"], kinds)
    stages = [fp.Stage(lambda w, _, x: (x @ w).tanh().sum(1), "", **options), fp.Stage(lambda _, h, x: fp.Sum(h.sum()))]
    with fp.local(2) as world:
        pipe = fp.Pipeline(stages, program, world)
        close(pipe.value_and_grad(w, x)[1], torch.func.grad(lambda w: (x @ w).tanh().sum())(w), 1e-6)
        pipe.apply(w, x)
    assert len(notes) == 2


def sending(context):
    yield fp.effects.Recv(0, "mine")


BAD_HANDLERS = {
    "has no handler": (None, ()),
    r"must return a dict with the keys \['note'\]": (lambda context: None, ["note"]),
    "may yield a Collective over": (sending, ()),
    "returns a generator": (lambda context: context.all_reduce(torch.ones(1)), ()),
}


def run_a_bad_handler(world, message):
    handler, writes = BAD_HANDLERS[message]
    stages, params = model()
    program = fp.Schedule(["0F0 0B0", "1F0 1BAD0 1B0"], [fp.ActionKind("BAD", handler, writes=writes)])
    pipe = fp.Pipeline(stages, program, world)
    with pytest.raises(fp.Error, match=message):
        pipe.value_and_grad(pipe.shard(params), tokens())


@pytest.mark.parametrize("message", BAD_HANDLERS)
@pytest.mark.multiprocess
def test_a_bad_handler_is_named_on_every_rank(message):
    with fp.local(2) as world:
        run_a_bad_handler(world, message)
    job(2).run(run_a_bad_handler, message)


@pytest.mark.parametrize(
    ("name", "after"), [("dualpipe_v", ("B", "I")), ("zbv", ("B", "I")), ("one_f_one_b", ("B",)), (None, ("W",))]
)
def test_a_reader_of_the_input_gradient_follows_its_microbatch(name, after):
    """Whether that had a B or an I, and also if the stage before it is on the same rank."""
    rows = ["0F0 1F0 2F0 3F0 3I0 3W0 2I0 2W0 1I0 1W0 0I0 0W0"]
    program = schedule(name, 2, 4) if name else fp.Schedule(rows)
    program = following(program, [fp.ActionKind("LOOK", reads=["input_grad"])], dict.fromkeys(after, ("LOOK",)))
    order = fp.schedules.reorder(program, [None, 0, 1, None, 3])
    assert sum(action.kind == "LOOK" for row in order.actions for action in row) == 5 * program.stages


def test_actions_that_do_not_run_do_not_limit_an_evaluation():
    def total(context):
        yield from context.all_reduce(torch.ones(1))

    (stages, params), batch = model(), tokens(3)
    with fp.local(1, replicas=2) as world:
        pipe = fp.Pipeline(stages, fp.Schedule(["0F0 0B0 0F1 0B1 0TOTAL1"], [fp.ActionKind("TOTAL", total)]), world)
        close(pipe.apply(params, batch), autograd(stages, params, batch)[0])
