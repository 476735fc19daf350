"""What the post-training examples share: options, the model, a task, and a loop that evaluates, resumes and exports.

The task is to add two digits. Stop a run, and start it again with any number of processes, or with plain `python`: it
resumes from OUT/checkpoint. At the end, OUT/model is a folder for `from_pretrained`, or with --lora an adapter's.
"""

import argparse
import random
import re
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import fpipe as fp
from fpipe import hf

SUMS = random.Random(0).sample([(a, b) for a in range(10) for b in range(10)], 100)
HELD_OUT, TRAINING = SUMS[:16], SUMS[16:]
ANSWER_TOKENS = 4


def question(a, b):
    return f"Q: What is {a} + {b}?\nA:"


def parser(description, *, batch):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--lora", type=int, metavar="RANK", help="train adapters, and freeze the rest")
    parser.add_argument("--lr", type=float, help="by default 1e-5, or 5e-4 with --lora")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=batch, help="questions in each step")
    parser.add_argument("--max-tokens", type=int, default=128, help="in each microbatch")
    parser.add_argument("--every", type=int, default=10, help="steps between evaluations and checkpoints")
    return parser


def with_adapters(name, rank):
    """The model has no weights yet. Each rank will read its own."""
    from peft import LoraConfig, get_peft_model

    with fp.meta_parameters():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=torch.float32)
        adapters = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
        return get_peft_model(model, adapters).eval()


class Run:
    """A model on the ranks. `params` is this rank's part, and `loss` is as for `hf.causal_lm`."""

    def __init__(self, args, world, loss=hf.cross_entropy):
        self.args, self.world = args, world
        self.tokenizer = AutoTokenizer.from_pretrained(args.model)
        self.lm = hf.causal_lm(with_adapters(args.model, args.lora) if args.lora else args.model, loss=loss)
        self.pipe = fp.Pipeline(self.lm.stages, fp.schedules.zbv(world.size, 8), world)
        self.params = self.lm.load(self.pipe)

    def row(self, pair, answer):
        """A row for `fp.pack` with a loss on the answer, which is tokens or a number."""
        prompt = self.tokenizer.encode(question(*pair))
        if isinstance(answer, int):
            answer = [*self.tokenizer.encode(f" {answer}", add_special_tokens=False), self.tokenizer.eos_token_id]
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    def pack(self, rows):
        return fp.pack(rows, max_tokens=self.args.max_tokens)

    def answers(self, params, pairs, key=None):
        """Greedy, or sampled under a key."""
        prompts = [self.tokenizer.encode(question(*pair)) for pair in pairs]
        stop = [self.tokenizer.eos_token_id]
        return self.lm.generate(self.pipe, params, prompts, max_new_tokens=ANSWER_TOKENS, stop=stop, key=key)

    def reward(self, pair, answer):
        """1 if the first number in the answer is the sum, and otherwise 0."""
        numbers = re.findall("[0-9]+", self.tokenizer.decode(answer, skip_special_tokens=True))
        return float(numbers[:1] == [str(sum(pair))])

    def say(self, text):
        if self.world.process == 0:
            print(text, flush=True)

    def evaluate(self, step):
        rewards = list(map(self.reward, HELD_OUT, self.answers(self.params, HELD_OUT)))
        self.say(f"after {step} steps: {sum(rewards):.0f} of {len(rewards)} held-out sums are right")

    def train(self, gradient):
        """`gradient(params, pairs, step)` returns a dict of figures to print, and the gradients."""
        args, pipe, checkpoint = self.args, self.pipe, self.args.out / "checkpoint"
        rate = args.lr or (5e-4 if args.lora else 1e-5)
        optimizer = fp.optim.adamw(rate, clip=1.0, norm=pipe.global_norm, donate=True)
        state = optimizer.init(self.params)
        if checkpoint.exists():
            self.params, state = pipe.load(checkpoint, (self.params, state))
        self.evaluate(state["step"])
        for step in range(state["step"], args.steps):
            start = time.perf_counter()
            figures, grads = gradient(self.params, random.Random(step).sample(TRAINING, args.batch), step)
            self.params, state = optimizer.update(grads, state, self.params)
            shown = ", ".join(f"{name} {value:.6f}" for name, value in figures.items())
            self.say(f"step {step + 1}/{args.steps}: {shown} ({time.perf_counter() - start:.1f} s)")
            if (step + 1) % args.every == 0:
                self.evaluate(step + 1)
                pipe.save(checkpoint, (self.params, state), omit_frozen=True)
        self.lm.save_pretrained(pipe, self.params, args.out / "model")
