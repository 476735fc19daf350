"""A language model's head in blocks and in slices.

alone    the head's forward and backward under plain autograd, against `F.cross_entropy`
ranks    six blocks of width 256 and 32,768 words on two ranks, through `plan`, against the peer's best cut
standin  a model with the proportions of Qwen3-0.6B on eight stand-in GPUs. It is not run by default:
         STANDIN_DRY=1 tests/cuda/standin/run python examples/benchmarks/head.py standin
"""

import argparse
import os
import tempfile
from functools import partial

import torch
import torch.nn.functional as F
from common import PEER, Allocations, Block, block, block_params, device_for, launch, peer_slots, race
from torch import nn

import fpipe as fp

MIB = 1 << 20


def plain_loss(h, table, labels):
    total = F.cross_entropy(F.linear(h, table).flatten(0, -2), labels.flatten(), reduction="sum")
    return fp.Mean(total, labels.numel())


def alone(device, options):
    def step(loss, table, labels):
        torch.autograd.grad(loss(h, table, labels).total, [x for x in (h, table) if x.requires_grad])

    tokens, width, words = options.size
    torch.set_num_threads(1)
    torch.manual_seed(0)
    h, table = (
        torch.randn(tokens, width, device=device).requires_grad_(),
        torch.randn(words, width, device=device) * 0.02,
    )
    trained, labels = table.clone().requires_grad_(), torch.randint(words, (tokens,), device=device)
    cases = {
        "trained": (trained, labels),
        "frozen": (table, labels),
        "half ignored": (trained, labels.where(torch.arange(tokens, device=device) % 2 == 0, -100)),
    }
    for name, case in cases.items():
        steps, peaks = [partial(step, loss, *case) for loss in (plain_loss, fp.layers.cross_entropy)], []
        for run in steps:
            with Allocations(device) as allocations:
                run()
            peaks.append(allocations.peak / MIB)
        plain, ours = race(dict(enumerate(steps)), 0, least=options.rounds, warm=0).values()
        yield (
            f"{name}: {plain * 1e3:.0f} ms plain and {ours * 1e3:.0f} in blocks, {plain / ours:.2f} times as fast; "
            f"with the gradients, {peaks[0]:.0f} and {peaks[1]:.0f} MiB"
        )


class PeerSlot(nn.Module):
    """Some blocks, and perhaps the embedding or the head. A `blocked` head is left to the loss."""

    def __init__(self, layer, blocks, tables, blocked):
        super().__init__()
        self.layer, self.blocks, self.blocked = layer, nn.ModuleList(map(Block, blocks)), blocked
        self.tables = nn.ParameterDict({name: table.clone() for name, table in tables.items()})

    def forward(self, h):
        h = F.embedding(h, self.tables["wte"]) if "wte" in self.tables else h
        for module in self.blocks:
            h = self.layer(module._parameters, h)
        return F.linear(h, self.tables["head"]) if "head" in self.tables and not self.blocked else h

    def loss(self, y, labels):
        if self.blocked:
            return fp.layers.cross_entropy(y, self.tables["head"], labels).total / labels.numel()
        return F.cross_entropy(y.flatten(0, 1), labels.flatten())


def peer_step(name, blocked, layer, params, batch, world):
    """The head outweighs a rank's share, so the best cut gives its rank no block. The tables are never tied."""
    from torch.distributed import pipelining

    slots = peer_slots(name, world.rank, world.size)
    count = len(slots) * world.size
    others = [slot for slot in range(count - 1) if slot or len(slots) == 1]
    shares = dict(zip(others, torch.arange(len(params["blocks"])).tensor_split(len(others)), strict=True))

    def module(slot):
        tables = {name: params[name] for name, home in (("wte", 0), ("head", count - 1)) if slot == home}
        return PeerSlot(layer, [params["blocks"][i] for i in shares.get(slot, ())], tables, blocked).to(world.device)

    modules = nn.ModuleList(map(module, slots))
    stages = [pipelining.PipelineStage(*pair, count, world.device) for pair in zip(modules, slots, strict=True)]
    ids, labels = (batch[name].to(world.device) for name in ("input_ids", "labels"))
    schedule = getattr(pipelining, PEER[name][0])(stages if stages[1:] else stages[0], len(ids), modules[-1].loss)

    def step():
        losses, target = [], labels if count - 1 in slots else None
        schedule.step(*[ids] * (0 in slots), target=target, losses=losses, return_outputs=False)
        modules.zero_grad()
        return torch.stack(losses).mean() if losses else None

    return step


def problem(blocks, words, width, tokens, microbatches):
    """Both tables start equal, so that tied and untied steps give one loss."""
    table = torch.randn(words, width) * 0.02
    batch = {name: torch.randint(words, (microbatches, tokens)) for name in ("input_ids", "labels")}
    return {"wte": table, "head": table.clone(), "blocks": blocks}, batch


def sliced(layer, params, slices, tied):
    """fpipe's stages and parameters."""
    vocabulary = fp.layers.Vocabulary(len(params["wte"]), slices)
    own = {"head": vocabulary.split(params["head"]), "blocks": params["blocks"]}
    if tied:
        first = vocabulary.embedding("head")
    else:
        first = [fp.Stage(lambda table, _, batch: F.embedding(batch["input_ids"], table), "wte")]
        own["wte"] = params["wte"]
    middle = [fp.Stage(layer, f"blocks.{i}") for i in range(len(params["blocks"]))]
    return [*first, *middle, *vocabulary.cross_entropy("head")], own


def all_steps(pipe, own, layer, params, batch, world, options):
    own = pipe.shard(own)
    steps = {("fpipe", "plan"): lambda: pipe.value_and_grad(own, batch, key=0)[0]}
    for side, blocked in (("peer", False), ("peer with the blocked loss", True)):
        steps |= {(side, name): peer_step(name, blocked, layer, params, batch, world) for name in options.peer}
    return steps


def ratios(times):
    ours = min(seconds for (side, _), seconds in times.items() if side == "fpipe")
    for side in dict.fromkeys(side for side, _ in times):
        own = {name: seconds for (other, name), seconds in times.items() if other == side}
        listed = ", ".join(f"{name} {seconds * 1e3:.0f}" for name, seconds in own.items())
        yield f"{side}: {min(own.values()) / ours:.2f} of fpipe's time. In ms: {listed}"


def ranks(world, options):
    torch.manual_seed(0)
    blocks, microbatches = [block_params(256) for _ in range(6)], options.microbatches or 8
    params, batch = problem(blocks, 32768, 256, options.tokens or 128, microbatches)
    stages, own = sliced(block, params, options.slices, options.tied)
    pipe = fp.plan(stages, own, batch, world, microbatches=microbatches)
    yield pipe.plan
    steps = all_steps(pipe, own, block, params, batch, world, options)
    losses = [float(loss.detach()) for loss in (step() for step in steps.values()) if loss is not None]
    torch.testing.assert_close(losses, losses[:1] * len(losses), rtol=1e-5, atol=0)
    yield from ratios(race(steps, 0, least=options.rounds, warm=0))


def qwen_block(p, h, _=None):
    """Qwen3's products with its weights. Nothing else takes time on the stand-in, so a gate replaces attention."""
    h = h + F.linear(F.glu(F.linear(h, p["qkv"])), p["out"])
    return h + F.linear(F.glu(F.linear(h, p["up"])), p["down"])


def standin(options):
    """Width, words and tokens are an eighth of 1,024, 151,936 and 4,096. A transfer takes 0.1 of a block's forward."""
    import standin_gpus

    from fpipe.pipeline import opening

    width, tokens, microbatches = 128, options.tokens or 512, options.microbatches or 32
    shapes = {"qkv": (4, 1), "out": (1, 2), "up": (6, 1), "down": (1, 3)}
    flops, bandwidth = 30 * tokens * width**2 / options.forward, 4 * tokens * width / (0.1 * options.forward)
    hardware = fp.Hardware(flops=flops, memory=1e12, memory_bandwidth=float("inf"), bandwidth=bandwidth)

    def model():
        torch.manual_seed(0)
        blocks = [{name: torch.zeros(a * width, b * width) for name, (a, b) in shapes.items()} for _ in range(28)]
        params, batch = problem(blocks, 151936 // 8, width, tokens, microbatches)
        return *sliced(qwen_block, params, options.slices, tied=True), params, batch

    def run(path, world):
        stages, own, params, batch = model()
        standin_gpus.send_shapes_from_the_host()
        opening.check_copies = lambda *_: None  # It samples tied leaves with kernels, which do nothing here.
        steps = all_steps(fp.Plan.load(path).pipeline(stages, world), own, qwen_block, params, batch, world, options)
        turns = range(1 + options.rounds)
        yield from ratios({name: min(standin_gpus.seconds(world, step) for _ in turns) for name, step in steps.items()})

    def plan(path, _):
        stages, own, _, batch = model()
        with fp.local(8) as world:
            found = fp.plan(stages, own, batch, world, microbatches=microbatches, hardware=hardware).plan
        found.save(path)
        yield found

    with tempfile.TemporaryDirectory() as folder:  # A process that has run a backward cannot fork.
        path = os.path.join(folder, "plan.json")
        standin_gpus.in_processes(1, partial(plan, path))
        standin_gpus.in_processes(8, partial(run, path), STANDIN_GFLOPS=flops / 1e9, STANDIN_MBPS=bandwidth / 1e6)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["alone", "ranks"], help="default: alone ranks")
    parser.add_argument("--size", type=int, nargs=3, default=[2048, 128, 50000], help="alone: tokens, width and words")
    parser.add_argument("--slices", type=int, default=16)
    parser.add_argument("--tokens", type=int, help="in a microbatch")
    parser.add_argument("--microbatches", type=int)
    parser.add_argument("--tied", action="store_true", help="ranks: one table for fpipe's embedding and head")
    parser.add_argument("--forward", type=float, default=0.01, help="standin: the seconds of a block's forward")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--peer", nargs="*", default=["gpipe", "one_f_one_b", "zbv"], choices=[n for n in PEER if PEER[n][1] != "loop"]
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {"alone", "ranks", "standin"}:
        parser.error(f"there is no case {', '.join(unknown)}")
    if "RANK" not in os.environ:
        if "standin" in arguments.names:
            standin(arguments)
        for line in alone(device_for(1), arguments) if "alone" in arguments.names else ():
            print(line, flush=True)
    if "ranks" in arguments.names:
        launch(2)
        with fp.connect(device=device_for(2)) as connected:
            for line in ranks(connected, arguments):
                if connected.process == 0:
                    print(line, flush=True)
