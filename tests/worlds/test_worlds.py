"""The local world is strict, and the distributed one carries any packet."""

import pytest
import torch
from launch import job

import fpipe as fp
from fpipe.core.packets import Packet
from fpipe.runtime.effects import Close, Collective, Open, Recv, Send, Wait
from fpipe.runtime.grid import Grid
from fpipe.worlds.connect import choose_device
from fpipe.worlds.groups import GroupKey, place_in_order


def run(*programs):
    with fp.local(len(programs)) as world:
        return world.run(programs)


def sender(peer, then=lambda tensor: None, waits=1):
    tensor = torch.ones(2)
    ticket = yield Send(peer, Packet((tensor,)), "the send")
    then(tensor)
    for _ in range(waits):
        yield Wait(ticket, "the wait")
    return tensor


def receiver(peer):
    return (yield Wait((yield Recv(peer, "the receive")), "the wait")).tree()


def both(first, second):
    yield from first
    yield from second


def test_packets_are_copied():
    sent, received = run(sender(1), receiver(0))
    assert torch.equal(sent, received) and sent.data_ptr() != received.data_ptr()


def test_nothing_is_buffered_and_a_deadlock_is_reported_as_its_cycle():
    cycle = (
        "rank 0 waits in the send for rank 1; rank 1 waits in the send for rank 2; rank 2 waits in the send for rank 0"
    )
    with pytest.raises(fp.Error, match=cycle):
        run(*(both(sender((rank + 1) % 3), receiver((rank - 1) % 3)) for rank in range(3)))
    with pytest.raises(fp.Error, match="rank 0 waits in the receive for rank 1, which has finished"):
        run(both(receiver(1), receiver(1)), sender(0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"then": torch.Tensor.zero_}, "changed in flight"),
        ({"waits": 2}, "a second time"),
        ({"waits": 0}, "Nothing waited"),
    ],
)
def test_misused_tickets_are_refused(options, message):
    with pytest.raises(fp.Error, match=message):
        run(sender(1, **options), receiver(0))


def reducer(size=2):
    tensor = torch.ones(size)
    ticket = yield Collective("all_reduce", (0, 1), tensor, "the sum")
    early = tensor.clone()
    yield Wait(ticket, "the wait")
    return early, tensor


def test_a_collectives_buffer_is_poison_until_its_wait_and_its_order_is_checked():
    for early, late in run(reducer(), reducer()):
        assert early.isnan().all() and late.tolist() == [2, 2]
    with pytest.raises(fp.Error, match="do not match"):
        run(reducer(2), reducer(3))
    with pytest.raises(fp.Error, match="rank 0 waits in the sum for rank 1; rank 1 waits in the receive for rank 0"):
        run(both(reducer(), sender(1)), both(receiver(0), reducer()))


def stream(world):
    """Sizes that rise and fall across steps, taken in another order than they were sent."""

    def program(tensors):
        yield Open({(0, 1): len(tensors)})
        tickets = []
        for tensor in tensors:
            tickets.append((yield Recv(0, "") if world.rank else Send(1, Packet((tensor,)), "")))
        for tensor, ticket in reversed(list(zip(tensors, tickets, strict=True))):
            packet = yield Wait(ticket, "")
            assert packet is None or torch.equal(packet.tree(), tensor)
        yield Close()
        return len(tickets)

    torch.manual_seed(0)
    return sum(world.run([program([torch.randn(int(n)) for n in 4 ** (9 * torch.rand(5))])])[0] for _ in range(30))


@pytest.mark.multiprocess
def test_messages_of_any_size_arrive_whole():
    assert job(2).run(stream) == [150, 150]


@pytest.mark.parametrize("ranks", [4, 6, 16])
def test_a_ring_of_edges_opens_in_four_rounds(ranks):
    grid = Grid(ranks, 1, 1, tuple(range(ranks)))
    edges = [GroupKey("edge", (rank, (rank + step) % ranks)) for rank in range(ranks) for step in (1, -1)]
    rounds = [0] * ranks
    for _, (source, target) in sorted(edges, key=lambda key: place_in_order(grid, key)):
        rounds[source] = rounds[target] = 1 + max(rounds[source], rounds[target])
    assert max(rounds) == 4


def test_without_a_job_the_world_is_this_process():
    with fp.connect(device="cpu") as world:
        assert (world.size, world.replicas, world.rank, world.replica) == (1, 1, 0, 0)
    with pytest.raises(fp.Error, match="do not divide into 2 replicas"), fp.connect(replicas=2):
        pass


def test_more_ranks_than_gpus_names_the_ways_out(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert choose_device(None, None) == torch.device("cuda", 1)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    with pytest.raises(fp.Error, match=r"2 GPUs for 4 ranks.*--nproc-per-node.*fp.local.*device='cpu'"):
        choose_device(None, None)
    assert choose_device("cpu", None) == choose_device(None, "gloo") == torch.device("cpu")
