"""Benchmarks on the stand-in for GPUs, where only matrix products, transfers and openings take time.

make bench-standin

They show the order of work on the streams, and torch's own allocator. None of their figures is a GPU's.
"""

import argparse
import multiprocessing
import os
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import common
import sequences
import torch
import torch.distributed as dist
from common import PEER, peer_slots
from torch.distributed import pipelining

import fpipe as fp

RANKS, LAYERS, MICROBATCHES, TOKENS, WIDTH = 8, 16, 16, 256, 512
FORWARD = 0.02  # seconds for one layer
MIB = 1 << 20
SEARCHED = "search", "unlimited"


def in_processes(count, fn, replicas=1, **settings):
    """Run `fn(world)` in forked processes, which spares each the import of torch."""

    def main(rank):
        job = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        os.environ.update({name: str(value) for name, value in (job | settings).items()})
        with fp.connect(device="cuda", replicas=replicas) as world:
            for line in fn(world):
                if world.process == 0:
                    print(line, flush=True)

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    processes = [multiprocessing.get_context("fork").Process(target=main, args=[rank]) for rank in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        sys.exit("A process failed.")


def seconds(world, run):
    world.exchange(None)
    start = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return max(world.exchange(time.perf_counter() - start))


def chain(x, count):
    stages = [fp.Stage(lambda w, h, _: (x if h is None else h) @ w, str(n)) for n in range(count - 1)]
    return [*stages, fp.Stage(lambda w, h, _: fp.Sum((h @ w).sum()), str(count - 1))]


def peer_step(name, world, x):
    slots = peer_slots(name, world.rank, RANKS)
    count = RANKS * len(slots)

    def stage(slot):
        layers = (torch.nn.Linear(WIDTH, WIDTH, bias=False, device="cuda") for _ in range(LAYERS // count))
        return pipelining.PipelineStage(torch.nn.Sequential(*layers), slot, count, world.device)

    stages = [stage(slot) for slot in slots]
    schedule = getattr(pipelining, PEER[name][0])(
        stages if stages[1:] else stages[0], MICROBATCHES, lambda y, _: y.sum()
    )
    inputs, target = [x] if 0 in slots else [], x if count - 1 in slots else None
    return lambda: schedule.step(*inputs, target=target, return_outputs=False)


def our_schedule(name, transfer):
    """A schedule and its costs. "search" has ZB-V's placement and memory, and "unlimited" any memory, as GPipe does."""
    schedule = fp.schedules.BY_NAME["zbv" if name in SEARCHED else name](RANKS, MICROBATCHES)
    each = FORWARD * LAYERS / schedule.stages
    costs = fp.Costs.uniform(schedule.stages, each, each, each, latency=transfer * FORWARD)
    if name in SEARCHED:
        limit = max(fp.simulate(schedule, costs).peak_memory) if name == "search" else None
        schedule = fp.schedules.search(costs, schedule.placement, MICROBATCHES, limit)
    return schedule, costs


def send_shapes_from_the_host():
    """The peer packs them with kernels, which do nothing here."""
    for name in ("send_object_list", "recv_object_list"):
        real = getattr(dist, name)
        setattr(dist, name, lambda *a, real=real, **k: real(*a, **k | {"device": "cpu", "use_batch": False}))


def race(world, transfer, peers, schedules):
    send_shapes_from_the_host()
    x = torch.zeros(MICROBATCHES * TOKENS, WIDTH, device="cuda")
    yield f"A transfer takes {transfer} of a layer's forward. Seconds for a step, and the excess over fp.simulate:"
    theirs, ours, worst = {}, {}, 0
    for name in peers:
        step = peer_step(name, world, x)
        theirs[name] = min(seconds(world, step) for _ in range(3))
        yield f"  torch's {name}: {theirs[name]:.3f}"
    for name, (schedule, costs) in schedules.items():
        predicted, cells = fp.simulate(schedule, costs).makespan, []
        for label, given in (("", None), ("with costs= ", costs)):
            pipe = fp.Pipeline(chain(x[:TOKENS], LAYERS), schedule, world, costs=given)
            params = pipe.shard([torch.zeros(WIDTH, WIDTH) for _ in range(LAYERS)])
            step = partial(pipe.value_and_grad, params, torch.arange(MICROBATCHES), key=0)
            ours[name, label] = taken = min(seconds(world, step) for _ in range(3))
            worst = max(worst, taken / predicted - 1)
            cells.append(f"{label}{taken:.3f} ({taken / predicted - 1:+.1%})")
        yield f"  {name}: {', '.join(cells)}"
    ratio = min(theirs.values()) / min(ours.values())
    yield f"  torch's best over fpipe's best: {ratio:.3f}; worst excess {worst:+.1%}"


def races(options):
    for transfer in options.transfers:
        rates = {"STANDIN_GFLOPS": 2 * TOKENS * WIDTH**2 / FORWARD / 1e9}
        rates["STANDIN_MBPS"] = 4 * TOKENS * WIDTH / (transfer * FORWARD) / 1e6
        schedules = {name: our_schedule(name, transfer) for name in options.schedules}
        in_processes(RANKS, partial(race, transfer=transfer, peers=options.peers, schedules=schedules), **rates)


def long_race(world, options):
    send_shapes_from_the_host()
    chosen = argparse.Namespace(peer=options.peers, ours=["one_f_one_b", "zb_h1", "zbv"], max_tokens=None)
    params = sequences.parameters(LAYERS, world.device)
    steps = sequences.long_steps(2, params, world, chosen, width=10**6)  # Attention takes no time here.
    count = 2 * (sequences.LONG - 1)  # Its estimate would be made by kernels.
    steps |= {name: partial(step, count=count) for name, step in steps.items() if name[0] == "fpipe"}
    times = {name: min(seconds(world, step) for _ in range(3)) for name, step in steps.items()}
    yield f"Two sequences of {sequences.LONG} tokens on {RANKS} ranks. Seconds for a step:"
    yield from (f"  {side} {name}: {taken:.3f}" for (side, name), taken in times.items())
    theirs, ours = (min(taken for name, taken in times.items() if name[0] == side) for side in ("peer", "fpipe"))
    yield f"  torch's best over fpipe's best: {theirs / ours:.2f}"


def long(options):
    """A block's forward on a whole sequence takes 0.1 s, and the transfer of its output 0.005 s."""
    tokens, width = sequences.LONG, sequences.WIDTH
    rates = {"STANDIN_GFLOPS": 24 * tokens * width**2 / 0.1 / 1e9, "STANDIN_MBPS": 4 * tokens * width / 0.005 / 1e6}
    in_processes(RANKS, partial(long_race, options=options), DISABLE_ADDMM_CUDA_LT=1, **rates)  # cuBLASLt is not timed.


def host_times(world):
    """Kernels take no time, so a step lasts as long as the host needs to launch them."""
    send_shapes_from_the_host()
    for width in (128, 1024):
        stages, params, batch = common.problem(width, 8, 16, 8, world.device)
        on_host = {name: torch.zeros(x.shape) for name, x in batch.items()}  # Its checksum would need kernels.
        steps = {
            "torch": common.peer_step("one_f_one_b", params, batch, world, 8),
            "fpipe": common.our_step("one_f_one_b", stages, params, on_host, world, 8),
        }
        listed = ", ".join(f"{name} {taken * 1e3:.1f} ms" for name, taken in common.race(steps, 3).items())
        yield f"The host's time for a 1F1B step of 8 blocks of width {width}: {listed}"


def host(_):
    in_processes(2, host_times, DISABLE_ADDMM_CUDA_LT=1)


def uneven_model():
    """Blocks of two products, and a head that costs as much as three blocks."""

    def block(p, h, x):
        h = x if h is None else h
        return h + (h @ p[0]).relu() @ p[1]

    stages = [*(fp.Stage(block, str(n)) for n in range(LAYERS)), fp.Stage(lambda w, h, _: fp.Sum((h @ w).sum()), "16")]
    blocks = [[torch.zeros(WIDTH // 4, WIDTH), torch.zeros(WIDTH, WIDTH // 4)] for _ in range(LAYERS)]
    return stages, [*blocks, torch.zeros(WIDTH // 4, 6 * WIDTH)], torch.zeros(MICROBATCHES * 4 * TOKENS, WIDTH // 4)


def planned_race(world, plans):
    stages, params, batch = uneven_model()
    for label, plan in plans.items():
        pipe = plan.pipeline(stages, world)
        step = partial(pipe.value_and_grad, pipe.shard(params), batch.cuda(), key=0)
        taken = min(seconds(world, step) for _ in range(3))
        yield f"{label}: {taken:.3f} s, predicted {plan.seconds:.3f} ({plan.seconds / taken - 1:+.1%})"


def counted_plans(hardware, ranks):
    with fp.local(ranks) as cluster:
        plan = partial(fp.plan, *uneven_model(), cluster, microbatches=MICROBATCHES, hardware=hardware)
        free = plan().plan
        tight = plan(device_memory=max(memory.peak for memory in free.memory) / 4).plan
    return {"The default budget": free, "A quarter of that plan's memory": tight}


def predictions(options):
    """`plan(hardware=)`, given only the stand-in's two rates, beside real steps."""
    flops = 4 * TOKENS * WIDTH**2 / FORWARD
    for transfer in options.transfers:
        bandwidth = 4 * TOKENS * WIDTH / (transfer * FORWARD)
        hardware = fp.Hardware(flops=flops, memory=80e9, memory_bandwidth=float("inf"), bandwidth=bandwidth)
        with multiprocessing.get_context("fork").Pool(1) as pool:  # Autograd's threads would not survive a fork.
            plans = pool.apply(counted_plans, (hardware, 4))
        print(f"On four ranks, where a transfer takes {transfer} of a block's forward:", flush=True)
        in_processes(4, partial(planned_race, plans=plans), STANDIN_GFLOPS=flops / 1e9, STANDIN_MBPS=bandwidth / 1e6)


def sharded_peaks(world, leaves):
    """Four replicas, and four stages of 128 MiB on a rank."""
    width = int((128 * MIB / 4 / leaves) ** 0.5)
    x = torch.zeros(8, width, device="cuda")
    pipe = fp.Pipeline(chain(x, 4 * leaves), fp.schedules.looped_bfs(1, 4, stages_per_rank=4), world, sharded=True)
    params = pipe.shard([torch.empty(width, width) for _ in range(4 * leaves)])
    peaks = {}
    for call in (pipe.value_and_grad, pipe.apply):
        call(params, torch.arange(4))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call(params, torch.arange(4))
        peaks[call.__name__] = max(world.exchange(torch.cuda.max_memory_allocated() - before)) / MIB
    listed = ", ".join(f"{name} {peak:.0f} MiB" for name, peak in peaks.items())
    yield f"Sharded stages of {leaves} leaves add: {listed}"


def peaks(_):
    for leaves in (2, 8, 32):
        in_processes(4, partial(sharded_peaks, leaves=leaves), replicas=4)


def first_step(world):
    pipe = fp.Pipeline(chain(torch.zeros(2, 2, device="cuda"), 32), fp.schedules.interleaved(16, 16), world)
    params = pipe.shard([torch.zeros(2, 2) for _ in range(32)])
    first = seconds(world, partial(pipe.value_and_grad, params, torch.arange(16)))
    yield f"16 ranks in a ring, at 5 s for each communicator: the first step takes {first:.1f} s"


def opening(_):
    in_processes(16, first_step, STANDIN_OPEN_SECONDS=5)


def exits(options):
    script = Path(__file__).parents[1] / "train_gpt.py"
    command = ["torchrun", "--standalone", "--nproc-per-node=2", script, "--steps=2", "--layers=2", "--sample=1"]
    environment = os.environ | {"STANDIN_DRY": "", "STANDIN_CLOSE_SECONDS": "0.3"}
    runs = [subprocess.run(command, env=environment, capture_output=True) for _ in range(options.runs)]
    clean = sum(run.returncode == 0 and not run.stderr for run in runs)
    print(f"With slow closes and aborts, {clean} of {len(runs)} runs of the GPT exit with 0 and no warning.")


if __name__ == "__main__":
    benchmarks = {fn.__name__: fn for fn in (races, predictions, host, long, peaks, opening, exits)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(benchmarks), help=f"default: {' '.join(benchmarks)}")
    parser.add_argument("--transfers", nargs="+", type=float, default=[0.05, 0.3])
    parser.add_argument("--schedules", nargs="+", default=[*fp.schedules.BY_NAME, *SEARCHED])
    parser.add_argument("--peers", nargs="+", default=list(PEER))
    parser.add_argument("--runs", type=int, default=50)
    arguments = parser.parse_args()
    for chosen in arguments.names:
        benchmarks[chosen](arguments)
