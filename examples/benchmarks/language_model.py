"""A stock Llama through `hf.causal_lm`, beside the peer on padded rows in one run. Our steps include packing.

prompts    prompts of 200 to 260 tokens, each with six answers of 40 to 100
unrelated  rows of 64 to 384 tokens that share nothing

fpipe takes the default cut. The peer runs the model's own layers, under several cuts made by hand. As "peer" it forms
all logits, as the model does, and as "lean peer" only those that have a label.
"""

import argparse
from functools import partial

import torch
import torch.nn.functional as F
from common import PEER, device_for, launch, peer_slots, race
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM

import fpipe as fp
from fpipe import hf

WIDTH, LAYERS, WORDS = 256, 8, 16384
# A schedule, the layers in each slot, and the rows of a microbatch. The last slot also has the head.
CUTS = {
    "peer": ["one_f_one_b:62:1", "one_f_one_b:62:2", "one_f_one_b:71:1", "zbv:2330:1", "interleaved:3230:1"],
    "lean peer": ["one_f_one_b:62:1", "one_f_one_b:53:1", "one_f_one_b:53:2", "zbv:2231:1", "zbv:2330:1"],
}


def tokens(least, most):
    return torch.randint(WORDS, (int(torch.randint(least, most + 1, ())),))


def prompts(count):
    pairs = [(prompt, tokens(40, 100)) for prompt in [tokens(200, 260) for _ in range(count // 6)] for _ in range(6)]
    return [{"input_ids": torch.cat([p, a]), "labels": F.pad(a, (len(p), 0), value=-100)} for p, a in pairs]


def unrelated(count):
    return [{"input_ids": ids, "labels": ids} for ids in [tokens(64, 384) for _ in range(count)]]


def our_step(lm, rows, world, name, max_tokens):
    pack = partial(fp.pack, rows, max_tokens=max_tokens, width=WIDTH)
    if name == "plan":
        pipe = fp.plan(lm.stages, lm.params, pack(), world)
    else:
        pipe = fp.Pipeline(lm.stages, fp.schedules.BY_NAME[name](world.size, 8), world)
    params = pipe.shard(lm.params)
    return lambda: pipe.value_and_grad(params, pack(), key=0)[0]


class PeerSlot(nn.Module):
    """Some layers, with the embedding in the first slot. The last one returns the sum of its microbatch's losses."""

    def __init__(self, model, counts, slot, lean):
        super().__init__()
        self.rotary, self.lean = model.model.rotary_emb, lean
        self.embed = model.model.embed_tokens if slot == 0 else nn.Identity()
        self.layers = model.model.layers[sum(counts[:slot]) : sum(counts[: slot + 1])]
        self.head = nn.Sequential(model.model.norm, model.lm_head) if slot == len(counts) - 1 else None

    def forward(self, x, labels):
        h = self.embed(x)
        angles = self.rotary(h, torch.arange(h.shape[1], device=h.device)[None])
        for layer in self.layers:  # Padding is on the right, so no mask is needed.
            h = layer(h, position_embeddings=angles)
        if self.head is None:
            return h
        h, labels = (h[labels >= 0], labels[labels >= 0]) if self.lean else (h.flatten(0, 1), labels.flatten())
        return F.cross_entropy(self.head(h), labels, reduction="sum")[None]


def peer_step(model, rows, world, cut, lean):
    """The step returns the loss on the rank that has it."""
    from torch.distributed import pipelining

    name, counts, size = cut.split(":")
    ids = pad_sequence([row["input_ids"][:-1] for row in rows], batch_first=True).to(world.device)
    labels = pad_sequence([row["labels"][1:] for row in rows], batch_first=True, padding_value=-100).to(world.device)
    slots, terms = peer_slots(name, world.rank, world.size), int((labels >= 0).sum())
    modules = nn.ModuleList(PeerSlot(model, list(map(int, counts)), slot, lean) for slot in slots)
    stages = [pipelining.PipelineStage(*pair, len(counts), world.device) for pair in zip(modules, slots, strict=True)]
    schedule = getattr(pipelining, PEER[name][0])(
        stages if stages[1:] else stages[0], len(rows) // int(size), lambda x, _: x[0] / terms, scale_grads=False
    )

    def step():
        losses = []
        schedule.step(*[ids] * (0 in slots), labels=labels, target=labels, losses=losses, return_outputs=False)
        modules.zero_grad()
        return sum(losses).detach() if losses else None

    return step


def compare(model, lm, rows, world, options):
    """Checks that all steps give one loss. Yields their times, and each side's best over ours."""
    steps = {("fpipe", x): our_step(lm, rows, world, x.split(":")[0], int(x.split(":")[1])) for x in options.ours}
    for side, cuts in {"peer": options.peer, "lean peer": options.lean_peer}.items():
        steps |= {(side, cut): peer_step(model, rows, world, cut, side == "lean peer") for cut in cuts}
    losses = [loss for step in steps.values() if (loss := step()) is not None]
    torch.testing.assert_close(losses, losses[:1] * len(losses))
    sides = {}
    for (side, name), seconds in race(steps, 0, least=options.rounds, warm=0).items():
        sides.setdefault(side, {})[name] = seconds
    for side, times in sides.items():
        listed = ", ".join(f"{name} {seconds * 1e3:.0f}" for name, seconds in times.items())
        yield f"{side:>10}: {min(times.values()) / min(sides['fpipe'].values()):.2f} of fpipe's time. In ms: {listed}"


def main():
    cases = {case.__name__: case for case in (prompts, unrelated)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--rows", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ours", nargs="+", default=["zbv:384"], help="each a schedule or plan, and max_tokens")
    for side, cuts in CUTS.items():
        parser.add_argument(f"--{side.replace(' ', '-')}", nargs="*", default=cuts)
    options = parser.parse_args()
    launch(2)
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 688, "num_attention_heads": 4, "num_hidden_layers": LAYERS}
    with fp.connect(device=device_for(2)) as world:
        model = LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, **sizes)).to(world.device)
        lm = hf.causal_lm(model)
        for name in options.cases:
            torch.manual_seed(0)
            lines = [name, *compare(model, lm, cases[name](options.rows), world, options)]
            if world.process == 0:
                print("\n".join(lines), flush=True)


if __name__ == "__main__":
    main()
