"""Tokens per second on Python's own manual, one paragraph to a microbatch, on two ranks.

fpipe goes through `plan`, with no padding. The peer needs one shape, so it gets each step padded to its longest
paragraph, and the best of its schedules and of the cuts that balance the ranks' FLOPs. It has to be built anew for each
length: that, and its first step, are not timed.
"""

import argparse
import random
import re
from collections import Counter
from functools import partial
from itertools import combinations, pairwise
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from common import PEER, Block, device_for, launch, peer_slots, race
from planning import cross_entropy, language_model
from torch import nn
from torch.distributed import pipelining
from torch.nn.utils.rnn import pad_sequence

import fpipe as fp

MICROBATCHES = 16


def paragraphs(vocabulary, shortest, longest):
    """The distinct paragraphs, shuffled, as numbered words and punctuation marks."""
    texts = sorted({text for topic in topics.values() for text in topic.split("\n\n")})
    split = [re.findall(r"\w+|[^\w\s]+", text) for text in texts]
    counts = Counter(word for words in split for word in words)
    numbers = {word: number for number, (word, _) in enumerate(counts.most_common(vocabulary - 1), 1)}
    random.Random(0).shuffle(split)
    return [torch.tensor([numbers.get(w, 0) for w in words[: longest + 1]]) for words in split if len(words) > shortest]


def unpadded(texts):
    return fp.Microbatches({"tokens": ids[None, :-1], "labels": ids[None, 1:]} for ids in texts)


def peer_layers(params, device):
    table = nn.Embedding.from_pretrained(params["wte"].clone(), freeze=False)
    head = nn.Linear(*params["head"].T.shape, bias=False)
    head.load_state_dict({"weight": params["head"]})
    return [layer.to(device) for layer in (table, *map(Block, params["blocks"]), head)]


def balanced_cuts(name, flops):
    """The two best divisions of the work between the ranks, each with its most even slots."""
    own = peer_slots(name, 0, 2)
    best = {}
    for cuts in combinations(range(1, len(flops)), 2 * len(own) - 1):
        slots = [sum(flops[a:b]) for a, b in pairwise((0, *cuts, len(flops)))]
        share = round(sum(slots[slot] for slot in own) / sum(flops), 6)
        best.setdefault(share, []).append((sum(slot**2 for slot in slots), cuts))
    return [min(best[share])[1] for share in sorted(best, key=lambda share: abs(share - 0.5))[:2]]


def peer_step(name, cuts, layers, texts, world):
    spans = list(pairwise((0, *cuts, len(layers))))
    slots = peer_slots(name, world.rank, world.size)
    model = nn.ModuleList(nn.Sequential(*layers[slice(*spans[slot])]) for slot in slots)
    stages = [pipelining.PipelineStage(m, slot, len(spans), world.device) for m, slot in zip(model, slots, strict=True)]
    tokens = pad_sequence([ids[:-1] for ids in texts], batch_first=True).to(world.device)
    labels = pad_sequence([ids[1:] for ids in texts], batch_first=True, padding_value=-100).to(world.device)
    count = int((labels != -100).sum())
    schedule = getattr(pipelining, PEER[name][0])(
        stages if len(slots) > 1 else stages[0],
        MICROBATCHES,
        lambda logits, target: cross_entropy(logits, target) / count,
        scale_grads=False,
    )
    inputs, target = (tokens,) if 0 in slots else (), labels if len(spans) - 1 in slots else None

    def step():
        losses = []
        schedule.step(*inputs, target=target, losses=losses, return_outputs=False)
        model.zero_grad()
        return losses

    return step


def main(world, options):
    stages, params = language_model(options.width, options.layers, options.vocabulary)
    texts = paragraphs(options.vocabulary, options.shortest, 512)
    example, *batches = (texts[n * MICROBATCHES :][:MICROBATCHES] for n in range(1 + options.steps))
    pipe = fp.plan(stages, params, unpadded(example), world, microbatches=MICROBATCHES)
    unsteered = fp.Pipeline(stages, pipe.schedule, world, cuts=pipe.cuts)
    own, layers = pipe.shard(params), peer_layers(params, world.device)

    flops = [0.1, *[1] * options.layers, options.vocabulary / (12 * options.width)]
    trials = {
        (name, cuts): race({"peer": peer_step(name, cuts, layers, example, world)}, 0, least=2, warm=1)["peer"]
        for name in options.peer
        for cuts in balanced_cuts(name, flops)
    }
    best = min(trials, key=trials.get)

    seconds = Counter()
    for texts in batches:
        steps = {
            "peer": peer_step(*best, layers, texts, world),
            "fpipe": partial(pipe.value_and_grad, own, unpadded(texts), key=0),
            "fpipe, order not steered": partial(unsteered.value_and_grad, own, unpadded(texts), key=0),
        }
        losses, (loss, _) = steps["peer"](), steps["fpipe"]()
        if losses:
            torch.testing.assert_close(sum(losses), loss)
        seconds.update(race(steps, 0, least=options.rounds, warm=0))
    if dist.get_rank() == 0:
        lengths = [[len(ids) - 1 for ids in texts] for texts in batches]
        real, padded = sum(map(sum, lengths)), MICROBATCHES * sum(map(max, lengths))
        print(f"{real} tokens in {options.steps} steps; padding makes them {padded / real:.2f} times as many")
        print(f"{pipe.plan}\nThe peer's best is {best[0]} with the cuts {best[1]}")
        for name, time in seconds.items():
            print(f"  {name:25} {real / time:7.0f} tokens/s  {seconds['peer'] / time:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--vocabulary", type=int, default=8192)
    parser.add_argument("--shortest", type=int, default=1, help="leave out paragraphs of fewer tokens")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=2, help="timings of each step")
    parser.add_argument("--peer", nargs="+", default=list(PEER))
    options = parser.parse_args()
    launch(2)
    with fp.connect(device=device_for(2)) as world:
        main(world, options)
