"""Shared prompts and long sequences through `pack` and carries, beside the peer in one run. Our steps include packing.

prompts    prompts of 320 tokens with eight answers of 96, against dense rows and against a tree mask
long       one sequence of 2,048 tokens
memory     the peak of four such sequences: all tensors but parameters and their gradients
unrelated  rows that share nothing, against the same rows cut by hand
packing    the time to pack and to order a step, at 1 and 10 times the rows
"""

import argparse
import statistics
from functools import partial

import torch
import torch.nn.functional as F
from common import PEER, Allocations, Block, block, block_params, device_for, finish, launch, peer_slots, project, race
from torch import nn

import fpipe as fp

WIDTH, WORDS, LONG = 256, 256, 2048
PROMPT, ANSWER, ANSWERS = 320, 96, 8
MIB = 1 << 20


def parameters(layers, device):
    torch.manual_seed(0)
    shapes = {"wte": (WORDS, WIDTH), "wpe": (LONG, WIDTH), "head": (WORDS, WIDTH)}
    params = {name: torch.randn(shape).to(device) * 0.02 for name, shape in shapes.items()}
    return params | {"blocks": [block_params(WIDTH, device) for _ in range(layers)]}


def embed(p, _, batch):
    return F.embedding(batch["input_ids"], p["wte"]) + F.embedding(batch["position_ids"], p["wpe"])


def carrying_block(p, h, _, past):
    mixed, past = fp.layers.attention(*project(p, h), past)
    return finish(p, h, mixed), past


def packed_head(table, h, batch):
    index, labels = batch["terms"]["index"], batch["terms"]["label"]
    return fp.Mean(F.cross_entropy(F.linear(h.flatten(0, 1)[index], table), labels, reduction="sum"), len(labels))


def dense_head(table, h, batch):
    labels = batch["labels"].flatten()
    return fp.Mean(F.cross_entropy(F.linear(h.flatten(0, 1), table), labels, reduction="sum"), len(labels))


def our_step(name, params, world, carry=True):
    """A function of the batch. The blocks are cut evenly, as the peer's are."""
    layers = len(params["blocks"])
    stages = [fp.Stage(embed, {"wte": "wte", "wpe": "wpe"})]
    stages += [fp.Stage(carrying_block if carry else block, f"blocks.{i}", carry=carry) for i in range(layers)]
    stages += [fp.Stage(packed_head if carry else dense_head, "head")]
    schedule = fp.schedules.BY_NAME[name](world.size, 4 * world.size)
    cuts = [1 + slot * layers // schedule.stages for slot in range(1, schedule.stages)]
    pipe = fp.Pipeline(stages, schedule, world, cuts=cuts)
    own = pipe.shard(params)
    return lambda batch, **call: pipe.value_and_grad(own, batch, key=0, **call)[0]


def packed_steps(rows, params, world, options, max_tokens, width=WIDTH):
    def step(run, limit, **call):
        return run(fp.pack(rows, max_tokens=limit, width=width), **call)

    return {
        ("fpipe", f"{name}/{limit}"): partial(step, our_step(name, params, world), limit)
        for name in options.ours
        for limit in options.max_tokens or max_tokens
    }


class PeerSlot(nn.Module):
    """Some blocks, with the embedding in the first slot and the head in the last. All rows have one `layout`."""

    def __init__(self, params, slot, slots, layout):
        super().__init__()
        size = len(params["blocks"]) // slots
        self.blocks = nn.ModuleList(map(Block, params["blocks"][slot * size : (slot + 1) * size]))
        names = ["wte", "wpe"] * (slot == 0) + ["head"] * (slot == slots - 1)
        self.ends = nn.ParameterDict({name: params[name].clone() for name in names})
        self.positions, self.mask, self.predicting = layout

    def forward(self, h):
        if "wte" in self.ends:
            h = embed(self.ends, None, {"input_ids": h, "position_ids": self.positions})
        for p in (layer._parameters for layer in self.blocks):
            h = finish(p, h, F.scaled_dot_product_attention(*project(p, h), self.mask, is_causal=self.mask is None))
        return F.linear(h[:, self.predicting], self.ends["head"]) if "head" in self.ends else h


def peer_steps(side, ids, labels, layout, params, world, options):
    """The peer's schedules that take these rows, one in each microbatch. A step returns the losses."""
    from torch.distributed import pipelining

    def loss(logits, target):
        return F.cross_entropy(logits.flatten(0, 1), target.flatten())

    def step(schedule, slots, modules):
        losses, last = [], len(slots) * world.size - 1
        target = labels if last in slots else None
        schedule.step(*[ids] * (0 in slots), target=target, losses=losses, return_outputs=False)
        modules.zero_grad()
        return losses

    steps = {}
    for name in options.peer:
        slots = peer_slots(name, world.rank, world.size)
        count = len(slots) * world.size
        modules = nn.ModuleList(PeerSlot(params, slot, count, layout) for slot in slots)
        stages = [pipelining.PipelineStage(*pair, count, world.device) for pair in zip(modules, slots, strict=True)]
        try:
            schedule = getattr(pipelining, PEER[name][0])(stages if stages[1:] else stages[0], len(ids), loss)
        except ValueError:  # It needs more microbatches.
            continue
        steps[side, name] = partial(step, schedule, slots, modules)
    return steps


def dense_steps(ids, first_label, params, world, options):
    """The peer, too, leaves out the last token, and the logits that have no label."""
    ids = ids.to(world.device)
    layout = torch.arange(ids.shape[1] - 1, device=world.device), None, slice(first_label - 1, None)
    return peer_steps("peer", ids[:, :-1], ids[:, first_label:], layout, params, world, options)


def tree_steps(ids, params, world, options):
    """Each prompt and its answers as one row, with a mask that hides the answers from each other."""
    groups = ids.view(-1, ANSWERS, PROMPT + ANSWER).to(world.device)
    joined = torch.cat([groups[:, 0, :PROMPT], groups[:, :, PROMPT:-1].flatten(1)], 1)
    positions = torch.cat([torch.arange(PROMPT), torch.arange(PROMPT, PROMPT + ANSWER - 1).repeat(ANSWERS)])
    answer = (torch.arange(len(positions)) - PROMPT) // (ANSWER - 1)
    visible = ((answer < 0) | (answer == answer[:, None])).tril()
    predicting = F.pad(torch.arange(PROMPT, len(positions)).view(ANSWERS, -1), (1, 0), value=PROMPT - 1).flatten()
    layout = [x.to(world.device) for x in (positions, torch.where(visible, 0.0, -torch.inf), predicting)]
    return peer_steps("tree mask", joined, groups[:, :, PROMPT:].flatten(1), layout, params, world, options)


def compare(steps, options):
    """Checks that all steps give one loss. Yields their times, and each side's best over ours."""
    results = [step() for step in steps.values()]
    losses = [torch.stack(x).mean() if isinstance(x, list) else x for x in results if not isinstance(x, list) or x]
    torch.testing.assert_close(losses, losses[:1] * len(losses))
    sides = {}
    for (side, name), seconds in race(steps, options.seconds, least=options.rounds, warm=0).items():
        sides.setdefault(side, {})[name] = seconds
    for side, times in sides.items():
        listed = ", ".join(f"{name} {seconds * 1e3:.0f}" for name, seconds in times.items())
        yield f"{side:>9}: {min(times.values()) / min(sides['fpipe'].values()):.3f} of fpipe's time. In ms: {listed}"


def answered(count):
    """The tokens of prompts with their answers, as a tensor and as rows."""
    shared = torch.randint(WORDS, (count, PROMPT)).repeat_interleave(ANSWERS, 0)
    answers = torch.randint(WORDS, (count * ANSWERS, ANSWER))
    ids, labels = torch.cat([shared, answers], 1), F.pad(answers, (PROMPT, 0), value=-100)
    return ids, [{"input_ids": row, "labels": own} for row, own in zip(ids, labels, strict=True)]


def prompts(params, world, options):
    ids, rows = answered(options.prompts)
    steps = dense_steps(ids, PROMPT, params, world, options) | tree_steps(ids, params, world, options)
    yield from compare(steps | packed_steps(rows, params, world, options, [384]), options)


def long_steps(count, params, world, options, width=WIDTH):
    ids = torch.randint(WORDS, (count, LONG))
    rows = [{"input_ids": row} for row in ids]
    return dense_steps(ids, 1, params, world, options) | packed_steps(rows, params, world, options, [256, 384], width)


def long(params, world, options):
    yield from compare(long_steps(1, params, world, options), options)


def memory(params, world, options):
    gradients = sum(leaf.nbytes for layer in params["blocks"] for leaf in layer.values()) // world.size
    peaks = {}
    for name, step in long_steps(4, params, world, options).items():
        with Allocations(world.device) as first:  # What a first step leaves, such as buffers, counts too.
            step()
        with Allocations(world.device) as second:
            step()
        peaks[name] = max(world.exchange(first.held + second.peak - gradients))
    least = min(peak for (side, _), peak in peaks.items() if side == "peer")
    for (side, name), peak in peaks.items():
        yield f"{side:>9}: {name} {peak / MIB:.0f} MiB, {peak / least:.2f} of the peer's least"


def unrelated(params, world, options):
    ids = torch.randint(WORDS, (16, 129))
    batch = {"input_ids": ids[:, :-1], "position_ids": torch.arange(128).repeat(16, 1), "labels": ids[:, 1:]}
    steps = {("by hand", name): partial(our_step(name, params, world, carry=False), batch) for name in options.ours}
    rows = [{"input_ids": row} for row in ids]
    yield from compare(steps | packed_steps(rows, params, world, options, [256]), options)


def ordering_seconds(batch, name, world):
    """How much longer a step of stages that do next to nothing takes if its forest is new."""
    schedule = fp.schedules.BY_NAME[name](world.size, 4 * world.size)
    stages = [fp.Stage(lambda w, h, _, past: (w + 1 if h is None else w * h, None), "w", carry=True)] * schedule.stages
    pipe = fp.Pipeline([*stages, fp.Stage(lambda _, h, batch: fp.Sum(h.sum()))], schedule, world)
    own = pipe.shard({"w": torch.ones(1)})
    pipe.value_and_grad(own, fp.Microbatches([0] * 3, [None, 0, 0]))
    step = partial(pipe.value_and_grad, own, fp.Microbatches([0] * len(batch.parts), batch.parents, work=batch.work))
    new, known = race({"new": step, "known": step}, 0, least=1, warm=0).values()
    return new - known


def packing(params, world, options):
    for count in (options.prompts, 10 * options.prompts):
        pack = partial(fp.pack, answered(count)[1], max_tokens=384, width=WIDTH)
        times = {"packing": race({"": pack}, 0.2)[""]}
        for name in options.ours:
            times[f"a new order for {name}"] = statistics.median(
                ordering_seconds(pack(), name, world) for _ in range(5)
            )
        yield f"{count * ANSWERS} rows, in ms: " + ", ".join(
            f"{name} {taken * 1e3:.1f}" for name, taken in times.items()
        )


if __name__ == "__main__":
    cases = {fn.__name__: fn for fn in (prompts, long, memory, unrelated, packing)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(cases), help="default: all")
    parser.add_argument("--layers", type=int, default=4, help="a multiple of 4")
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, nargs="+", help="default: one for each case")
    parser.add_argument("--seconds", type=float, default=10, help="for each case")
    parser.add_argument("--rounds", type=int, default=3, help="at least")
    parser.add_argument("--peer", nargs="+", default=["gpipe", "one_f_one_b", "interleaved", "zbv"], choices=PEER)
    parser.add_argument("--ours", nargs="+", default=["one_f_one_b", "zb_h1", "zbv"], choices=fp.schedules.BY_NAME)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(cases):
        parser.error(f"there is no case {', '.join(unknown)}")
    launch(2)
    with fp.connect(device=device_for(2)) as connected:
        for chosen in arguments.names:
            for line in cases[chosen](parameters(arguments.layers, connected.device), connected, arguments):
                if connected.process == 0:
                    print(f"{chosen:>9} {line}", flush=True)
