"""How a batch is cut, and when its tensors go to the device."""

from collections import deque
from types import SimpleNamespace

import pytest
import torch
from launch import job
from models import close, randn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import fpipe as fp
from fpipe.core.microbatches import cut
from fpipe.core.pending import has_arrived

X, Y = torch.arange(12.0).view(4, 3), torch.arange(4)
RAGGED = [torch.ones(n, 2) for n in (4, 1, 3, 4)]
OBJECTS = [SimpleNamespace(n=n) for n in range(4)]


def same(a, b):
    if isinstance(a, torch.Tensor):
        return torch.equal(a, b)
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple | deque):
        return type(a) is type(b) and len(a) == len(b) and all(map(same, a, b))
    return a == b


EXAMPLES = {
    "ragged tensors": RAGGED,
    "tensors of one shape": list(X),
    "a tuple of tensors": tuple(RAGGED),
    "scalar tensors": list(Y),
    "dicts": [{"boxes": boxes, "id": n} for n, boxes in enumerate(RAGGED)],
    "some missing": [RAGGED[1], None, RAGGED[2], None],
    "a tuple of numbers": (5, 6.5, 7, 8),
    "arrays and lists": [[n] * n for n in range(4)],
    "objects": OBJECTS,
    "a range": range(4),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_sequence_with_an_entry_for_each_example_is_cut_by_entry(name):
    items = EXAMPLES[name]
    assert same(cut({"items": items, "y": Y}, 2)[1], {"items": items[2:], "y": Y[2:]})
    assert same(cut([[X, items], Y], 2)[1], [[X[2:], items[2:]], Y[2:]])


def test_sequences_alone_say_how_many_examples_there_are():
    targets = tuple({"boxes": boxes} for boxes in RAGGED)
    assert same(cut((tuple(X), targets), 2)[0], (tuple(X[:2]), targets[:2]))
    assert same(cut(deque(RAGGED), 2)[1], deque(RAGGED[2:]))


def test_fields_are_cut_along_dimension_0():
    assert same(cut([X, X + 1], 2)[1], [X[2:], X[2:] + 1])
    assert same(cut((X,) * 4, 2)[1], (X[2:],) * 4)
    assert same(cut([[X, X], Y, (224, 224)], 2)[1], [[X[2:], X[2:]], Y[2:], (224, 224)])
    assert same(cut({"pair": (X, X)}, 2)[1], {"pair": (X[2:], X[2:])})


@pytest.mark.parametrize(
    "batch", [{"a": [X] * 4, "y": Y}, {"a": [X, X]}, [X] * 7, ((X,) * 6,), {"size": (9, 9), "y": Y[:2]}]
)
def test_what_could_be_examples_or_fields_is_refused(batch):
    with pytest.raises(fp.Error, match=r"could be examples or fields.*fp\.Shared"):
        cut(batch, 2)
    assert same(cut(batch, 1), [batch])


def test_a_loader_of_ids_masks_and_labels_holds_fields():
    ids = torch.arange(40).view(8, 5)
    batch = next(iter(DataLoader(TensorDataset(ids, ids + 1, ids + 2, ids + 3), batch_size=8)))
    assert same(cut(batch, 2)[1], [ids[4:] + n for n in range(4)])


def model(use):
    """The first stage mixes the rows of each tensor, as attention does those of one example."""

    def first(w, _, batch):
        return use(lambda x: (x.float() @ w).amax(0), batch)

    return [fp.Stage(first, "w"), fp.Stage(lambda _, h, batch: fp.Sum(sum(h).sum()))]


W = {"w": torch.eye(3)}
AS_EXAMPLES = [
    ([X, X + 1], lambda f, batch: [f(x) for x in batch]),
    ([X, X + 1, X], lambda f, batch: [f(batch[n]) for n in range(len(batch))]),
    ([X, X + 1], lambda f, batch: f(torch.cat(batch).view(len(batch), -1, 3).transpose(0, 1))),
    ((X, X + 1, X + 2), lambda f, batch: f(torch.stack(batch, dim=1))),
    ([X.long() + n for n in range(4)], lambda f, batch: f(pad_sequence(batch))),
    ({"images": (X, X + 1)}, lambda f, batch: [f(x) for x in batch["images"]]),
    ([{"x": X}, {"x": X + 1}], lambda f, batch: [f(example["x"]) for example in batch]),
    ([(X, X), (X, X + 1)], lambda f, batch: [f(x * y) for x, y in batch]),
    ([(X, X), (X, X + 1)], lambda f, batch: [f(x * y) for x, y in zip(batch[0], batch[1], strict=True)]),
]


def refuse_examples(world):
    for batch, use in AS_EXAMPLES:
        pipe = fp.Pipeline(model(use), fp.schedules.gpipe(2, 2), world)
        for call in (pipe.value_and_grad, pipe.apply):
            with pytest.raises(fp.Error, match="could be examples or fields"):
                call(pipe.shard(W), batch)


def triplet_loss(_, h, batch):
    anchor, positive, negative = h
    return fp.Sum((anchor * (negative - positive)).sum())


AS_FIELDS = [
    (lambda w, _, batch: [x @ w for x in batch], triplet_loss),
    (lambda w, _, batch: torch.stack(batch) @ w, triplet_loss),
    (lambda w, _, batch: batch[0] @ w, lambda _, h, batch: fp.Sum((h * batch[-1]).sum())),
    (lambda w, _, batch: batch[1] @ w, lambda _, h, batch: fp.Sum(h.square().sum())),
]


def accept_fields(world):
    batch = next(iter(DataLoader(TensorDataset(X, X.sin(), X.cos()), batch_size=4)))
    for first, last in AS_FIELDS:
        stages = [fp.Stage(first, "w"), fp.Stage(last)]
        grads, loss = torch.func.grad_and_value(lambda p: last(None, first(p["w"], None, batch), batch).total)(W)  # noqa: B023
        pipe = fp.Pipeline(stages, fp.schedules.gpipe(2, 2), world)
        for _ in range(2):
            value, found = pipe.value_and_grad(pipe.shard(W), batch)
            torch.testing.assert_close((value, pipe.gather(found)), (loss, grads))
        torch.testing.assert_close(fp.sequential(stages, W, batch, microbatches=2), (loss, grads))


@pytest.mark.multiprocess
@pytest.mark.parametrize("check", [refuse_examples, accept_fields])
def test_the_model_tells_fields_from_examples(check):
    job(2).run(check)
    with fp.local(2) as world:
        check(world)


@pytest.mark.parametrize(("batch", "use"), AS_EXAMPLES)
def test_sequential_refuses_examples_that_were_taken_for_fields(batch, use):
    with pytest.raises(fp.Error, match="could be examples or fields"):
        fp.sequential(model(use), W, batch, microbatches=2)


def views_in_one_pass(world):
    """Each microbatch has six rows, so that one more view would divide into chunks of one size too."""
    for n in 2, 3:

        def last(_, h, batch, n=n):
            first, *others = h.chunk(n)
            return fp.Sum(sum((first * other).sum() for other in others))

        stages = [fp.Stage(lambda w, _, batch: (torch.cat(batch) @ w).tanh(), "w"), fp.Stage(last)]
        batch = list(torch.arange(n * 36.0).view(n, 12, 3).sin())
        grads, loss = torch.func.grad_and_value(lambda p: last(None, stages[0].fn(p["w"], None, batch), batch).total)(W)  # noqa: B023
        pipe = fp.Pipeline(stages, fp.schedules.gpipe(2, 2), world)
        value, found = pipe.value_and_grad(pipe.shard(W), batch)
        torch.testing.assert_close((value, pipe.gather(found)), (loss, grads))
        torch.testing.assert_close(fp.sequential(stages, W, batch, microbatches=2), (loss, grads))


@pytest.mark.multiprocess
def test_fields_may_be_joined_and_chunked_again():
    job(2).run(views_in_one_pass)


def test_fields_are_checked_once_and_a_pair_never():
    def lengths(batch):
        seen = []
        stage = fp.Stage(lambda _, x, batch: seen.append(len(batch)) or fp.Sum(batch[0].sum()))
        with fp.local(1) as world:
            pipe = fp.Pipeline([stage], fp.schedules.gpipe(1, 2), world)
            for _ in range(3):
                pipe.apply(None, batch)
        return [length for length in seen if length != 2]

    assert (lengths([X, X]), lengths((X, X))) == ([4, 4], [])


def test_a_field_of_another_length_is_refused():
    with pytest.raises(fp.Error, match=r"it has 4 examples, and 'a\.0' has 3"):
        cut({"a": [X[:3], X[:3]], "y": Y}, 2)


def weighted(world, jit):
    def last(w, h, batch):
        return fp.Sum((h @ w * batch["by class"]["weight"]).square().sum())

    stages = [fp.Stage(lambda w, _, batch: batch["x"] @ w, "a"), fp.Stage(last, "b")]
    torch.manual_seed(0)
    params, x, weight = {"a": randn(4, 4), "b": randn(4, 4)}, randn(4, 4), randn(4)
    grads, loss = torch.func.grad_and_value(lambda p: (x @ p["a"] @ p["b"] * weight).square().sum())(params)
    pipe = fp.Pipeline(stages, fp.schedules.gpipe(2, 4), world, jit=jit)
    whole = {"by class": fp.Shared({"weight": weight})}
    for batch in ({"x": x} | whole, fp.Microbatches({"x": part} | whole for part in x.split(1))):
        value, found = pipe.value_and_grad(pipe.shard(params), batch)
        close((value, pipe.gather(found)), (loss, grads))
        close(fp.sequential(stages, params, batch, microbatches=4), (loss, grads))


def test_a_leaf_that_is_as_long_as_the_batch_by_chance_is_refused():
    def run(weigh):
        stage = fp.Stage(lambda _, x, batch: fp.Sum(weigh(batch["x"], batch["weight"]).sum()))
        with fp.local(1) as world:
            return fp.Pipeline([stage], fp.schedules.gpipe(1, 3), world).apply(None, {"x": X[:3], "weight": Y[:3]})

    with pytest.raises(fp.Error, match=r"broadcasts the batch at 'weight'.*fp\.Shared"):
        run(lambda x, weight: x * weight)
    assert run(lambda x, weight: x * weight[:, None]) == (X[:3] * Y[:3, None]).sum()


@pytest.mark.multiprocess
def test_a_shared_part_stays_whole():
    job(2).run(weighted, False)
    with fp.local(2) as world:
        weighted(world, True)


def test_a_host_tensor_goes_to_the_device_when_it_is_read():
    first, second = cut({"x": X, "y": Y, "all": fp.Shared(X)}, 2, torch.device("meta"))
    x = first["x"]
    assert (len(x), x.shape, x.dtype, x.device.type, x.size(1)) == (2, (2, 3), X.dtype, "meta", 3)
    assert not has_arrived(x)
    assert torch.cat([x, first["all"]]).is_meta
    assert list(map(has_arrived, (x, second["all"], second["x"], first["y"]))) == [True, True, False, False]


def check_fields_beside_collectives(world):
    def stage(w, _, batch):
        x, y = batch
        torch.distributed.all_reduce(torch.zeros(1))
        return fp.Sum((w * x * y).sum())

    pipe = fp.Pipeline([fp.Stage(stage, "")], fp.schedules.gpipe(1, 2), world)
    return [pipe.apply(pipe.shard(torch.tensor(1.0)), [torch.ones(4, 3)] * 2).item() for _ in range(2)]


@pytest.mark.multiprocess
def test_the_check_of_fields_does_not_end_a_job_whose_stages_have_collectives():
    assert job(2).run(check_fields_beside_collectives, replicas=2) == [[24, 24]] * 2
