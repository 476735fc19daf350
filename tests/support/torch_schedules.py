"""torch.distributed.pipelining's own schedules, built on stand-ins for stages, so that no process group is needed."""

from types import SimpleNamespace

from torch.distributed import pipelining

PEERS = {
    "looped_bfs": pipelining.ScheduleLoopedBFS,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "interleaved_zb": pipelining.ScheduleInterleavedZeroBubble,
    "zbv": pipelining.ScheduleZBVZeroBubble,
    "dualpipe_v": pipelining.ScheduleDualPipeV,
}


def stand_ins(ranks, stages_per_rank):
    stage = {"num_stages": ranks * stages_per_rank, "group_size": ranks, "group_rank": 0, "submod": None}
    return [SimpleNamespace(stage_index=n * ranks, **stage) for n in range(stages_per_rank)]


def torch_schedule(name, ranks, microbatches, stages_per_rank=2, **keywords):
    return PEERS[name](stand_ins(ranks, stages_per_rank), microbatches, **keywords)


def dump(peer, form, folder):
    """The CSV text that torch writes, as "compute_only" or "compute_comms"."""
    path = folder / "dump.csv"
    peer._dump_csv(str(path), form)
    return path.read_bytes().decode()
