"""How a batch is cut, and when its tensors go to the device."""

from collections import deque
from functools import partial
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
    "batch", [{"a": [X] * 4, "y": Y}, {"a": [X, X]}, [X] * 6, ((X,) * 6,), {"size": (9, 9), "y": Y[:2]}]
)
def test_what_could_be_examples_or_fields_is_refused(batch):
    with pytest.raises(fp.Error, match=r"could be examples or fields.*fp\.Shared"):
        cut(batch, 2)
    assert same(cut(batch, 1), [batch])


def test_a_loader_of_ids_masks_and_labels_holds_fields():
    ids = torch.arange(40).view(8, 5)
    batch = next(iter(DataLoader(TensorDataset(ids, ids + 1, ids + 2, ids + 3), batch_size=8)))
    assert same(cut(batch, 2)[1], [ids[4:] + n for n in range(4)])


def summed(world, batch, use):
    stages = [fp.Stage(lambda _, x, batch: use(batch)), fp.Stage(lambda _, x, batch: fp.Sum(x.sum()))]
    return fp.Pipeline(stages, fp.schedules.gpipe(2, 2), world).apply(None, batch)


def stack_examples(world):
    cases = [
        ([X, X + 1], torch.stack),
        ([X.long() + n for n in range(4)], lambda batch: pad_sequence(batch, batch_first=True)),
        ({"images": (X, X + 1)}, lambda batch: torch.stack(batch["images"], dim=0)),
        ([{"x": X}, {"x": X + 1}], lambda batch: torch.stack([example["x"] for example in batch])),
    ]
    for batch, use in cases:
        with pytest.raises(fp.Error, match="could be examples or fields"):
            summed(world, batch, use)


@pytest.mark.multiprocess
def test_examples_that_were_taken_for_fields_are_refused_where_they_are_stacked():
    job(2).run(stack_examples)
    with fp.local(2) as world:
        stack_examples(world)
        assert summed(world, [X, X + 1], partial(torch.stack, dim=1)) == (2 * X + 1).sum()
        assert summed(world, [[X, X + 1], Y], lambda batch: torch.stack(batch[0])) == (2 * X + 1).sum()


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
