"""What a step must not cost on a GPU: synchronisations, copies, memory and communicators."""

import time
import warnings

import pytest
import torch
from gpus import gpus, needs_standin
from models import model, tokens

import fpipe as fp
from fpipe.core.packets import Packet
from fpipe.runtime.effects import Close, Open, Recv, Send, Wait

MIB = 1 << 20


def synchronisations(world, microbatches, leaves, count):
    def counting(w, h, x, state):
        return h @ w, [leaf + 1 for leaf in state]

    def last(w, h, x):
        return fp.Mean((h @ w).sum(), count(x)), {"rows": fp.Concat(h), "mean": fp.Mean(h.sum(), count(x))}

    stages = [
        fp.Stage(lambda w, _, x: x @ w, "a", remat=True),
        fp.Stage(counting, "b", state="", combine="mean"),
        fp.Stage(last, "a"),
    ]
    pipe = fp.Pipeline(stages, fp.schedules.zb_h1(2, microbatches), world)
    params, batch = pipe.shard({name: torch.ones(4, 4) for name in "ab"}), torch.ones(microbatches, 4)
    state = pipe.value_and_grad(params, batch, state=[torch.zeros(3) for _ in range(leaves)])[2]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        pipe.value_and_grad(params, batch, state=state)
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def float_count(x):
    return float(len(x))


def device_count(x):
    return x[:, 0].sum()


@pytest.mark.parametrize("count", [float_count, device_count])
def test_synchronisations_do_not_grow_with_the_microbatches_or_the_leaves(count):
    few, many = (gpus(4).run(synchronisations, size, size, count, replicas=2) for size in (2, 16))
    assert few == many and 0 < max(many) <= 8


def steady_counts(world, microbatches, pixels=4):
    import standin

    stages = [
        fp.Stage(lambda w, _, batch: batch["images"][:, :4] @ w, "a"),
        fp.Stage(lambda w, h, batch: fp.Sum(((h @ w) * batch["labels"]).sum()), "b"),
    ]
    pipe = fp.Pipeline(stages, fp.schedules.one_f_one_b(2, microbatches), world)
    params = pipe.shard({name: torch.ones(4, 4) for name in "ab"})
    batch = {"images": torch.ones(2 * microbatches, pixels), "labels": torch.ones(2 * microbatches, 4)}
    pipe.value_and_grad(params, batch)
    before = standin.counts()
    pipe.value_and_grad(params, batch)
    return standin.counts(before) | {"blocks": standin.most_blocks_of_a_receive()}


@needs_standin
def test_a_lone_tensor_travels_in_one_send_with_no_copy_and_its_receive_holds_few_blocks():
    for few, many in zip(*(gpus(2).run(steady_counts, count) for count in (2, 8)), strict=True):
        assert (many["sends"], many["opened"]) == (8, 0) and 0 < many["blocks"] <= 4
        assert (few["device_copies"], few["syncs"]) == (many["device_copies"], many["syncs"])


@needs_standin
def test_images_reach_only_the_device_that_reads_them():
    reader, other = gpus(2).run(steady_counts, 2, MIB)
    assert reader["bytes_to_device"] >= 16 * MIB and other["bytes_to_device"] < 1000


def one_value_differs(world, both_read):
    stages = [
        fp.Stage(lambda w, _, x: x.sum(1) * w, "a"),
        fp.Stage(lambda w, h, x: fp.Sum((h * w * (x.sum() if both_read else 1)).sum()), "b"),
    ]
    pipe = fp.Pipeline(stages, fp.schedules.gpipe(2, 2), world)
    batch = torch.zeros(4, MIB)
    batch[3, 1] = 1 + world.rank
    return float(pipe.value_and_grad(pipe.shard({name: torch.ones(()) for name in "ab"}), batch)[0])


def test_a_large_batch_is_compared_whole_between_the_ranks_that_read_it():
    assert gpus(2).run(one_value_differs, False) == [1, 1]
    assert all("disagree on the batch" in result.text for result in gpus(2).attempt(one_value_differs, True))


def receive_behind_a_compute(world, marker):
    import standin

    def program():
        tensor = torch.ones(4, device=world.device)
        yield Open({(0, 1): 1})
        if world.rank:
            standin.occupy(3)
            ticket = yield Recv(0, "the receive")
            while not marker.exists():
                time.sleep(0.01)
            computing = not torch.cuda.current_stream().query()
            yield Wait(ticket, "the receive")
        else:
            yield Wait((yield Send(1, Packet((tensor,)), "the send")), "the send")
            computing = torch.cuda.synchronize()
            marker.touch()
        yield Close()
        return computing

    return world.run([program()])[0]


@needs_standin
def test_a_transfer_ends_while_the_receiver_still_computes(tmp_path):
    assert gpus(2).run(receive_behind_a_compute, tmp_path / "sent")[1]


def communicators_left(world):
    import standin

    stages, params = model()
    pipe = fp.Pipeline(stages, fp.schedules.gpipe(2, 2), world)
    before = standin.counts()
    pipe.gather({"params": pipe.shard(params), "large": torch.ones(MIB)})
    return standin.counts(before)


@needs_standin
def test_shard_and_gather_free_their_communicators():
    assert all(counts["opened"] == counts["closed"] == 2 for counts in gpus(2).run(communicators_left))


def peak(call):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / MIB


def sharded_peaks(world):
    """Four stages of 8 MiB."""
    stages = [fp.Stage(lambda w, h, x: (x if h is None else h) * w[:4], str(n)) for n in range(4)]
    stages.append(fp.Stage(lambda _, h, x: fp.Sum(h.sum())))
    pipe = fp.Pipeline(stages, fp.schedules.looped_bfs(1, 1, stages_per_rank=4), world, sharded=True, cuts=[1, 2, 3])
    params = pipe.shard([torch.ones(2 * MIB) for _ in range(4)])
    return peak(lambda: pipe.apply(params, torch.ones(1, 4))), peak(lambda: pipe.gather(params, to=0))


def test_sharded_stages_are_gathered_with_no_second_buffer_and_a_host_gathers_past_the_device():
    for applying, gathering in gpus(4).run(sharded_peaks, replicas=4):
        assert 3 * 8 <= applying < 3 * 8 + 1 and gathering == 0


def private_generator(world):
    stages, params = model()
    generator = torch.Generator(world.device)

    def noisy(p, h, batch):
        return h * torch.rand(h.shape, generator=generator, device=h.device) + p["b"] + p["gain"] @ p["w"]

    stages[2] = fp.Stage(noisy, stages[2].params, remat=True)
    pipe = fp.Pipeline(stages, fp.schedules.zbv(2, 2), world)
    pipe.value_and_grad(pipe.shard(params), tokens())


def test_remat_with_a_private_generator_is_refused():
    assert all(issubclass(r.kind, fp.Error) and "generator" in r.text for r in gpus(2).attempt(private_generator))
