"""What the benchmarks share: one transformer block for both sides, the peer's schedules, and timing."""

import os
import statistics
import subprocess
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import fpipe as fp

# Each of the peer's schedules: its class, and how it places stages.
PEER = {
    "gpipe": ("ScheduleGPipe", "single"),
    "one_f_one_b": ("Schedule1F1B", "single"),
    "interleaved": ("ScheduleInterleaved1F1B", "loop"),
    "looped_bfs": ("ScheduleLoopedBFS", "loop"),
    "interleaved_zb": ("ScheduleInterleavedZeroBubble", "loop"),
    "zbv": ("ScheduleZBVZeroBubble", "v"),
    "dualpipe_v": ("ScheduleDualPipeV", "v"),
}


def block(p, h, _=None):
    """A pre-norm transformer block."""
    return finish(p, h, F.scaled_dot_product_attention(*project(p, h), is_causal=True))


def project(p, h):
    """The queries, keys and values."""
    rows, tokens, width = h.shape
    qkv = F.linear(F.layer_norm(h, (width,), p["g1"], p["b1"]), p["qkv"], p["qkv_bias"])
    return qkv.view(rows, tokens, 3, max(1, width // 64), -1).permute(2, 0, 3, 1, 4).unbind()


def finish(p, h, mixed):
    """All that follows attention."""
    width = h.shape[-1]
    h = h + F.linear(mixed.transpose(1, 2).reshape(h.shape), p["out"], p["out_bias"])
    hidden = F.gelu(F.linear(F.layer_norm(h, (width,), p["g2"], p["b2"]), p["up"], p["up_bias"]))
    return h + F.linear(hidden, p["down"], p["down_bias"])


def block_params(width, device="cpu"):
    sizes = {"qkv": (3 * width, width), "out": (width, width), "up": (4 * width, width), "down": (width, 4 * width)}
    params = {name: torch.randn(size) * 0.02 for name, size in sizes.items()}
    params |= {f"{name}_bias": torch.zeros(size[0]) for name, size in sizes.items()}
    params |= {name: torch.full((width,), float(name[0] == "g")) for name in ("g1", "b1", "g2", "b2")}
    return {name: leaf.to(device) for name, leaf in params.items()}


class Block(nn.Module):
    """The same function, as the module that the peer needs."""

    def __init__(self, params):
        super().__init__()
        for name, leaf in params.items():
            self.register_parameter(name, nn.Parameter(leaf.clone()))

    def forward(self, h):
        return block(self._parameters, h)


def first_block(p, _, batch):
    return block(p, batch["x"])


def last_block(p, h, batch):
    return fp.Mean(F.mse_loss(block(p, h), batch["y"], reduction="sum"), batch["y"].numel())


def problem(width, layers, tokens, rows, device="cpu"):
    """The stages, parameters and batch of a stack of blocks with a squared error."""
    torch.manual_seed(0)
    functions = [first_block, *[block] * (layers - 2), last_block]
    stages = [fp.Stage(fn, str(layer)) for layer, fn in enumerate(functions)]
    batch = {name: torch.randn(rows, tokens, width, device=device) for name in "xy"}
    return stages, [block_params(width, device) for _ in range(layers)], batch


def our_step(name, stages, params, batch, world, microbatches, **options):
    if name == "plan":  # with as much memory as the peer's GPipe may take
        pipe = fp.plan(stages, params, batch, world, microbatches=microbatches, memory_limit=float("inf"), **options)
    else:
        pipe = fp.Pipeline(stages, fp.schedules.BY_NAME[name](world.size, microbatches), world, **options)
    own = pipe.shard(params)
    return lambda: pipe.value_and_grad(own, batch, key=0)


def peer_slots(name, rank, ranks):
    return {"single": [rank], "loop": [rank, rank + ranks], "v": [rank, 2 * ranks - 1 - rank]}[PEER[name][1]]


def peer_step(name, params, batch, world, microbatches, group=None, wrap=lambda module: module, rate=None):
    """A step of `torch.distributed.pipelining`, with the options that cost it least. It returns the losses.

    With a `rate`, it ends with an update by SGD.
    """
    from torch.distributed import pipelining

    slots = peer_slots(name, world.rank, world.size)
    count = len(slots) * world.size
    size = len(params) // count
    modules = [wrap(nn.Sequential(*map(Block, params[slot * size : (slot + 1) * size]))) for slot in slots]
    stages = [
        pipelining.PipelineStage(module, slot, count, world.device, group=group)
        for module, slot in zip(modules, slots, strict=True)
    ]
    schedule = getattr(pipelining, PEER[name][0])(stages if len(slots) > 1 else stages[0], microbatches, F.mse_loss)
    inputs = (batch["x"],) if 0 in slots else ()
    target = batch["y"] if count - 1 in slots else None
    leaves = [leaf for module in modules for leaf in module.parameters()]
    optimizer = rate and torch.optim.SGD(leaves, rate)

    def step():
        losses = []
        schedule.step(*inputs, target=target, losses=losses, return_outputs=False)
        if optimizer:
            optimizer.step()
        for leaf in leaves:
            leaf.grad = None
        return losses

    return step


def synchronise():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def race(runners, seconds, least=5, warm=2):
    """Median seconds of each runner. They take turns, so that all see the same machine, for about `seconds`."""
    together = dist.is_initialized()
    times = {name: [] for name in runners}
    rounds = spent = 0
    while rounds < warm + least or spent < seconds:
        row = []
        for run in runners.values():
            if together:
                dist.all_reduce(torch.zeros(1))
            synchronise()
            start = time.perf_counter()
            run()
            synchronise()
            row.append(time.perf_counter() - start)
        row = torch.tensor(row, dtype=torch.float64)
        if together:  # a step lasts until its slowest rank ends
            dist.all_reduce(row, dist.ReduceOp.MAX)
        if (rounds := rounds + 1) > warm:
            spent += float(row.sum())
            for name, elapsed in zip(runners, row.tolist(), strict=True):
                times[name].append(elapsed)
    return {name: statistics.median(values) for name, values in times.items()}


class Allocations:
    """Follows the bytes of live tensors made within the block. `held` and `peak` are set at its end."""

    def __init__(self, device):
        self.cuda = torch.device(device).type == "cuda"

    def __enter__(self):
        if self.cuda:
            torch.cuda.reset_peak_memory_stats()
            self.base = torch.cuda.memory_allocated()
        else:
            self.profile = torch.profiler.profile(profile_memory=True).__enter__()
        return self

    def __exit__(self, *error):
        if self.cuda:
            self.held, self.peak = (
                n - self.base for n in (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated())
            )
            return
        self.profile.__exit__(*error)
        events = [event for event in self.profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        self.held = self.peak = 0
        for event in sorted(events, key=lambda event: event.start_ns()):
            self.held += event.nbytes()
            self.peak = max(self.peak, self.held)


def launch(processes):
    """Start this script again under torchrun, unless it is there already. Each process gets one thread."""
    torch.set_num_threads(1)
    if "RANK" not in os.environ:
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
        sys.exit(subprocess.run([*command, *sys.argv], env=os.environ | {"OMP_NUM_THREADS": "1"}).returncode)


def device_for(processes):
    """GPUs if there is one for each process."""
    return "cuda" if torch.cuda.device_count() >= processes else "cpu"
