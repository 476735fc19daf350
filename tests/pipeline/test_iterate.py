"""`pipe.iterate` gives what a plain loop over the stages gives, and an exception ends it on all ranks."""

import pytest
import torch
from launch import job

import fpipe as fp

LAYERS, ROUNDS = 8, 5
BATCH = fp.Microbatches({"x": torch.full((2, 3), n / 4), "left": left} for n, left in enumerate([3, 1, 99, 2, 4]))


def cell(weight, h, batch, past):
    """It changes its input and its past in place, and returns one tensor as both results."""
    h = batch["x"] @ weight if h is None else h.mul_(0.5) @ weight
    past = h if past is None else past.add_(h).tanh_()
    return past, past


def last(weight, h, batch):
    y = h @ weight
    return y, {"x": y, "left": batch["left"] - 1} if batch["left"] > 1 else None


STAGES = [*(fp.Stage(cell, str(n), carry=True) for n in range(LAYERS)), fp.Stage(last, "0")]
PARAMS = list(torch.randn(LAYERS, 3, 3, generator=torch.Generator().manual_seed(0)))


def plain(batch):
    outputs, pasts = [], [None] * LAYERS
    while batch and len(outputs) < ROUNDS:
        h = None
        for number, weight in enumerate(PARAMS):
            h, pasts[number] = cell(weight, h if h is None else h.clone(), batch, pasts[number])
        output, batch = last(PARAMS[0], h, batch)
        outputs.append(output)
    return outputs


EXPECTED = list(map(plain, BATCH.parts))


def iterate(world, stages=STAGES, batch=BATCH, schedule="zbv", rounds=ROUNDS, key=0, **options):
    pipe = fp.Pipeline(stages, fp.schedules.BY_NAME[schedule](world.size, 4), world, **options)
    return pipe.iterate(pipe.shard(PARAMS), batch, rounds=rounds, key=key)


@pytest.mark.parametrize("schedule", ["gpipe", "interleaved", "zbv"])
@pytest.mark.parametrize(("ranks", "replicas"), [(1, 1), (2, 1), (4, 1), (2, 2), (2, 6)])
def test_it_follows_a_plain_loop(schedule, ranks, replicas):
    with fp.local(ranks, replicas=replicas) as world:
        torch.testing.assert_close(iterate(world, schedule=schedule, sharded=True), EXPECTED)


def test_rounds_that_nobody_needs_cost_nothing():
    with fp.local(4) as world:
        torch.testing.assert_close(iterate(world, batch=fp.Microbatches(BATCH.parts[:1]), rounds=10**12), EXPECTED[:1])


def test_random_numbers_go_by_key_microbatch_round_and_stage():
    draw = fp.Stage(lambda _, h, batch: [*(h or []), torch.rand(()).item()], "")
    stages = [*[draw] * LAYERS, fp.Stage(lambda _, h, batch: (h, batch))]
    with fp.local(1) as alone, fp.local(4) as world:
        draws = iterate(alone, stages, schedule="gpipe")
        assert iterate(world, stages) == draws != iterate(world, stages, key=1)
    assert len(torch.tensor(draws, dtype=torch.float64).unique()) == len(BATCH.parts) * ROUNDS * LAYERS


def failing(weight, h, batch, past):
    if batch["left"] == 97:
        raise ValueError("the third round")
    return cell(weight, h, batch, past)


def unsendable(weight, h, batch, past):
    return torch.nn.Parameter(torch.ones(2, 3)) if batch["left"] == 97 else h, None


def failures_and_then_a_result(world):
    messages = []
    for number, fn in [(0, failing), (4, failing), (7, failing), (2, unsendable)]:
        stages = [*STAGES[:number], fp.Stage(fn, str(number), carry=True), *STAGES[number + 1 :]]
        with pytest.raises((ValueError, fp.Error)) as caught:
            iterate(world, stages, rounds=10**12)
        messages.append(str(caught.value))
    return messages, iterate(world)


@pytest.mark.multiprocess
def test_an_exception_ends_the_call_on_all_ranks_and_the_next_one_works():
    for messages, outputs in job(2).run(failures_and_then_a_result):
        assert all("the third round" in message for message in messages[:3]) and "cannot travel" in messages[3]
        torch.testing.assert_close(outputs, EXPECTED)


def own_part(world):
    return iterate(world, batch=fp.Microbatches(BATCH.parts[: 5 * world.replica]), sharded=True)


@pytest.mark.multiprocess
def test_each_replica_gets_the_outputs_of_its_own_microbatches():
    torch.testing.assert_close(job(2).run(own_part, replicas=2), [[], EXPECTED])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rounds": 0}, "`rounds`"),
        ({"key": 0.5}, "`key`"),
        ({"batch": fp.Microbatches(BATCH.parts[:2], [None, 0])}, "without parents"),
        ({"stages": [*STAGES[:-1], fp.Stage(lambda _, h, batch: fp.Sum(h))]}, "next microbatch"),
        ({"stages": [*STAGES[:-1], fp.Stage(lambda _, h, batch, past: h, carry=True)]}, "activation, carry"),
        ({"stages": [*STAGES[:-1], fp.Stage(last, "0", state="count")]}, "has state"),
        ({"stages": [*STAGES[:-1], fp.Stage(lambda w, h, batch: (w.zero_(), None), "0")]}, "parameter '0' in place"),
    ],
)
def test_mistakes_are_named(options, message):
    with fp.local(2) as world, pytest.raises(fp.Error, match=message):
        iterate(world, **options)
