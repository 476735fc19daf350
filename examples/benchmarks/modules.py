"""The time of a step through from_module over that of hand-written stages, taken in turns; and from_module's own cost.

torchrun --nproc-per-node 2 examples/benchmarks/modules.py
"""

import resource
import statistics
import time
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from transformers import LlamaConfig, LlamaForCausalLM

import fpipe as fp

VOCABULARY = 512
# width, layers, tokens, microbatches, turns
SIZES = [(64, 8, 32, 8, 40), (64, 80, 32, 8, 10), (256, 8, 128, 4, 20), (768, 4, 128, 4, 8)]


def nll(logits, tokens):
    return fp.Mean(F.cross_entropy(logits.flatten(0, 1), tokens.flatten(), reduction="sum"), tokens.numel())


def attend(qkv):
    q, k, v = qkv.unflatten(-1, (3, -1, 32)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm2, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, h):
        h = h + self.out(attend(self.qkv(self.norm1(h))))
        return h + self.down(F.gelu(self.up(self.norm2(h))))


def block(p, h, _):
    def linear(name, x):
        return F.linear(x, p[f"{name}.weight"], p[f"{name}.bias"])

    def norm(name, x):
        return F.layer_norm(x, x.shape[-1:], p[f"{name}.weight"], p[f"{name}.bias"])

    h = h + linear("out", attend(linear("qkv", norm("norm1", h))))
    return h + linear("down", F.gelu(linear("up", norm("norm2", h))))


def gpt(width, layers):
    """A plain module, beside stages that use no module at all."""
    blocks = (Block(width) for _ in range(layers))
    model = nn.Sequential(nn.Embedding(VOCABULARY, width), *blocks, nn.Linear(width, VOCABULARY, bias=False))
    stages = [
        fp.Stage(lambda table, _, tokens: F.embedding(tokens, table), "0.weight"),
        *(fp.Stage(block, str(1 + i)) for i in range(layers)),
        fp.Stage(lambda weight, h, tokens: nll(F.linear(h, weight), tokens), f"{layers + 1}.weight"),
    ]
    return model, lambda model, tokens: nll(model(tokens), tokens), None, stages


def llama(width, layers):
    """A stock model, beside stages that call its layers through functional_call."""
    sizes = {"hidden_size": width, "intermediate_size": 8 * width // 3, "num_attention_heads": width // 32}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=layers, use_cache=False, **sizes))

    def embed(table, _, tokens):
        h = F.embedding(tokens, table)
        return h, model.model.rotary_emb(h, torch.arange(tokens.shape[1])[None])

    def layer(module, params, x, _):
        return functional_call(module, params, x[0], {"position_embeddings": x[1]}), x[1]

    def head(params, x, tokens):
        return nll(F.linear(functional_call(model.model.norm, params[0], x[0]), params[1]), tokens)

    stages = [
        fp.Stage(embed, "model.embed_tokens.weight"),
        *(fp.Stage(partial(layer, module), f"model.layers.{i}") for i, module in enumerate(model.model.layers)),
        fp.Stage(head, ("model.norm", "lm_head.weight")),
    ]
    return model, lambda model, tokens: nll(model(tokens).logits, tokens), ["model.layers.*", "model.norm"], stages


def ratio(world, build, width, layers, length, microbatches, turns):
    torch.manual_seed(0)
    model, loss_fn, cuts, by_hand = build(width, layers)
    tokens, schedule = torch.randint(VOCABULARY, (microbatches, length)), fp.schedules.zb_h1(world.size, microbatches)
    split = fp.from_module(model, loss_fn, tokens[:1, :4], cuts=cuts)
    pipes = [fp.Pipeline(stages, schedule, world) for stages in (split.stages, by_hand)]
    params = pipes[0].shard(split.params)
    torch.testing.assert_close(*(pipe.value_and_grad(params, tokens) for pipe in pipes))

    def timed(pipe):
        start = time.perf_counter()
        pipe.value_and_grad(params, tokens)
        return time.perf_counter() - start

    times = [[timed(pipe) for pipe in pipes[::order]][::order] for order in [1, -1] * (turns // 2)]
    return f"{statistics.median(a / b for a, b in times):.2f} ({statistics.median(b for _, b in times) * 1e3:.0f} ms)"


def start_up():
    with fp.meta_parameters():
        model = LlamaForCausalLM(LlamaConfig(hidden_size=2048, intermediate_size=5632, num_hidden_layers=22))
    peak, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    tokens = torch.ones(1, 8, dtype=torch.long)
    fp.from_module(model, lambda model, tokens: nll(model(tokens).logits, tokens), tokens, cuts="model.layers.*")
    seconds, grown = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak
    return f"{model.num_parameters() / 1e9:.1f} billion parameters on meta: {seconds:.1f} s, peak +{grown >> 10} MiB"


torch.set_num_threads(1)
with fp.connect() as world:
    say = partial(print, flush=True) if world.process == 0 else lambda *_: None
    say(start_up())
    say("width, layers, tokens, microbatches | plain module | Llama")
    for size in SIZES:
        say(", ".join(map(str, size[:4])), *(f"| {ratio(world, build, *size)}" for build in (gpt, llama)))
