"""A language model's head in blocks and in slices.

alone    the head's forward and backward under plain autograd, against `F.cross_entropy`
ranks    six blocks of width 256 and 32,768 words on two ranks, through `plan`, against the peer's best cut
standin  a model with the proportions of Qwen3-0.6B on eight stand-in GPUs. It is not run by default:
         STANDIN_DRY=1 tests/cuda/standin/run python examples/benchmarks/head.py standin
"""

import argparse
import os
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


def planned(slices, tied, layer, params, batch, world, **options):
    """A pipeline and its step. With no slices, the head is one stage, in blocks."""
    stages = [fp.Stage(lambda table, _, batch: F.embedding(batch["input_ids"], table), "wte")]
    middle = [fp.Stage(layer, f"blocks.{i}") for i in range(len(params["blocks"]))]
    last = [
        fp.Stage(lambda table, h, batch: fp.layers.cross_entropy(h, table, batch["labels"]), "wte" if tied else "head")
    ]
    params = {name: part for name, part in params.items() if name != "head" or not tied}
    if slices:
        vocabulary, name = fp.layers.Vocabulary(len(params["wte"]), slices), last[0].params
        params[name], last = vocabulary.split(params[name]), vocabulary.cross_entropy(name)
        stages = vocabulary.embedding(name) if tied else stages
    pipe = fp.plan([*stages, *middle, *last], params, batch, world, microbatches=len(batch["labels"]), **options)
    own = pipe.shard(params)
    return pipe, lambda: pipe.value_and_grad(own, batch, key=0)[0]


def contest(layer, blocks, words, width, tokens, microbatches, world, options, tied):
    """Each side's steps, and the plans. Both tables start equal, so that all steps give one loss."""
    table = torch.randn(words, width) * 0.02
    params = {"wte": table, "head": table.clone(), "blocks": blocks}
    batch = {name: torch.randint(words, (microbatches, tokens)) for name in ("input_ids", "labels")}
    steps, plans = {}, []
    for slices in options.slices:
        memory = {"memory_limit": options.memory_limit}
        pipe, steps["fpipe", f"{slices} slices"] = planned(slices, tied, layer, params, batch, world, **memory)
        plans.append(f"{slices} slices: {pipe.plan}")
    for side, blocked in (("peer", False), ("peer with the blocked loss", True)):
        steps |= {(side, name): peer_step(name, blocked, layer, params, batch, world) for name in options.peer}
    return steps, plans


def ratios(times):
    ours = min(seconds for (side, _), seconds in times.items() if side == "fpipe")
    for side in dict.fromkeys(side for side, _ in times):
        own = {name: seconds for (other, name), seconds in times.items() if other == side}
        listed = ", ".join(f"{name} {seconds * 1e3:.0f}" for name, seconds in own.items())
        yield f"{side}: {min(own.values()) / ours:.2f} of fpipe's time. In ms: {listed}"


def ranks(world, options):
    torch.manual_seed(0)
    blocks, tokens, microbatches = (
        [block_params(256) for _ in range(6)],
        options.tokens or 128,
        options.microbatches or 8,
    )
    steps, plans = contest(block, blocks, 32768, 256, tokens, microbatches, world, options, options.tied)
    losses = [float(loss.detach()) for loss in (step() for step in steps.values()) if loss is not None]
    torch.testing.assert_close(losses, losses[:1] * len(losses), rtol=1e-5, atol=0)
    yield from plans
    yield from ratios(race(steps, 0, least=options.rounds, warm=0))


def qwen_block(p, h, _=None):
    """Its products are Qwen3's. Norms and rotations take no time on the stand-in, and are left out."""
    q, k, v = F.linear(h, p["qkv"]).unflatten(-1, (32, -1)).transpose(1, 2).split([16, 8, 8], 1)
    mixed = F.scaled_dot_product_attention(q, *(x.repeat_interleave(2, 1) for x in (k, v)), is_causal=True)
    h = h + F.linear(mixed.transpose(1, 2).flatten(2), p["out"])
    return h + F.linear(F.glu(F.linear(h, p["up"])), p["down"])


def standin(options):
    """Width, words and tokens are an eighth of 1,024, 151,936 and 4,096. A transfer takes 0.1 of a block's forward."""
    import standin_gpus

    from fpipe.pipeline import runner

    width, words, tokens = 128, 151936 // 8, options.tokens or 512
    shapes = {"qkv": (4, 1), "out": (1, 2), "up": (6, 1), "down": (1, 3)}

    def run(world):
        standin_gpus.send_shapes_from_the_host()
        runner.check_copies = lambda *_: None  # It samples tied leaves with kernels, which do nothing here.
        torch.manual_seed(0)
        blocks = [{name: torch.zeros(a * width, b * width) for name, (a, b) in shapes.items()} for _ in range(28)]
        sizes = words, width, tokens, options.microbatches or 32
        steps, plans = contest(qwen_block, blocks, *sizes, world, options, tied=True)
        yield from plans
        turns = range(1 + options.rounds)
        yield from ratios({name: min(standin_gpus.seconds(world, step) for _ in turns) for name, step in steps.items()})

    rates = {"STANDIN_GFLOPS": 30 * tokens * width**2 / options.forward / 1e9}
    rates["STANDIN_MBPS"] = 4 * tokens * width / (0.1 * options.forward) / 1e6
    standin_gpus.in_processes(8, run, **rates)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["alone", "ranks"], help="default: alone ranks")
    parser.add_argument("--size", type=int, nargs=3, default=[2048, 128, 50000], help="alone: tokens, width and words")
    parser.add_argument("--slices", type=int, nargs="+", default=[16], help="0 is the blocked head in one stage")
    parser.add_argument("--tokens", type=int, help="in a microbatch")
    parser.add_argument("--microbatches", type=int)
    parser.add_argument("--memory-limit", type=float, help="for plan")
    parser.add_argument("--tied", action="store_true", help="ranks: one table for fpipe's embedding and head")
    parser.add_argument("--forward", type=float, default=0.01, help="standin: the seconds of a block's forward")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--peer", nargs="+", default=["gpipe", "one_f_one_b", "zbv"], choices=[n for n in PEER if PEER[n][1] != "loop"]
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {"alone", "ranks", "standin"}:
        parser.error(f"there is no case {', '.join(unknown)}")
    torch.set_num_threads(1)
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
