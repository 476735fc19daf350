"""Sampling from a Llama: `lm.generate` on two ranks against `model.generate` on one thread, on the same prompts."""

import argparse
from functools import partial

import torch
from common import launch, race
from transformers import LlamaConfig, LlamaForCausalLM

import fpipe as fp
from fpipe import hf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--prompts", type=int, default=16, help="of 16 to 48 tokens")
parser.add_argument("--new-tokens", type=int, default=32)
parser.add_argument("--schedules", nargs="+", default=["zbv", "one_f_one_b"], choices=fp.schedules.BY_NAME)
parser.add_argument("--greedy", action="store_true")
parser.add_argument("--seconds", type=float, default=10)
args = parser.parse_args()
launch(2)

torch.manual_seed(0)
sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 8, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=16384, eos_token_id=None, pad_token_id=0, **sizes)).eval()
prompts = [torch.randint(1, 16384, (length,)) for length in torch.randint(16, 49, (args.prompts,))]
padded = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side="left")
sampling = {} if args.greedy else {"do_sample": True, "top_k": None}
plain = partial(model.generate, padded, attention_mask=padded.ne(0), max_new_tokens=args.new_tokens, **sampling)
lm = hf.causal_lm(model)

with fp.connect(device="cpu") as world:
    runners = {"model.generate": plain if world.process == 0 else lambda: None}
    for name in args.schedules:
        pipe = fp.Pipeline(lm.stages, fp.schedules.BY_NAME[name](world.size, 8), world)
        options = {"max_new_tokens": args.new_tokens, "key": None if args.greedy else 0}
        runners[name] = partial(lm.generate, pipe, pipe.shard(lm.params), prompts, **options)
    times = race(runners, args.seconds, least=3, warm=1)
    for name, seconds in times.items() if world.process == 0 else ():
        rate = args.prompts * args.new_tokens / seconds
        print(f"{name:16}{seconds:7.3f} s{rate:7.0f} tokens/s{times['model.generate'] / seconds:6.2f} times")
