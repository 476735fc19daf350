"""Fine-tune a stock GPT-2 on paragraphs of their natural lengths, with no padding.

    torchrun --nproc-per-node 2 examples/finetune_gpt2.py book.txt run

Stop it, and start it again with any number of processes, or with plain `python`: it resumes from run/checkpoint.
At the end, `from_pretrained("run/model")` loads the result.
"""

import argparse
import random
import re
from pathlib import Path

import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import fpipe as fp

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("text", type=Path, help="a UTF-8 file with blank lines between paragraphs")
parser.add_argument("out", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--paragraphs", type=int, default=8, help="in each step; each is a microbatch")
parser.add_argument("--save-every", type=int, default=50)
parser.add_argument("--no-dropout", action="store_true")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
texts = [text.strip() for text in re.split(r"\n\s*\n", args.text.read_text("utf-8-sig")) if text.strip()]
paragraphs = [tokenizer(text + tokenizer.eos_token, truncation=True, return_tensors="pt").input_ids for text in texts]


def loss_fn(model, tokens):
    logits = model(tokens[:, :-1]).logits
    return fp.Mean(F.cross_entropy(logits[0], tokens[0, 1:], reduction="sum"), tokens.shape[1] - 1)


model = AutoModelForCausalLM.from_pretrained(args.model).train(not args.no_dropout)
split = fp.from_module(model, loss_fn, paragraphs[0][:, :8], cuts=["transformer.h.*", "lm_head"])

with fp.connect() as world:
    pipe = fp.Pipeline(split.stages, fp.schedules.zbv(world.size, args.paragraphs), world)
    optimizer = fp.optim.adamw(5e-5, clip=1.0, norm=pipe.global_norm, donate=True)
    params = pipe.shard(split.params)
    state = optimizer.init(params)
    if (args.out / "checkpoint").exists():
        params, state = pipe.load(args.out / "checkpoint", (params, state))
    for step in range(state["step"], args.steps):
        batch = fp.Microbatches(random.Random(step).choices(paragraphs, k=args.paragraphs))
        loss, grads = pipe.value_and_grad(params, batch, key=step)
        params, state = optimizer.update(grads, state, params)
        if world.process == 0:
            print(f"step {step}: loss {loss:.7f}", flush=True)
        if (step + 1) % args.save_every == 0:
            pipe.save(args.out / "checkpoint", (params, state))
    weights = pipe.gather(params)
    if world.process == 0:
        model.load_state_dict(weights, strict=False)  # lm_head.weight is tied, so it has no entry of its own
        model.save_pretrained(args.out / "model")
        tokenizer.save_pretrained(args.out / "model")
