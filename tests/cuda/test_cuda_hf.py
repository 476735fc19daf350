"""A language model of `transformers` on the device: loading, a step, export and generation."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from architectures import assert_same_step, assert_same_weights, example_rows, plain_step, plain_tokens, tiny
from gpus import gpus
from torch.utils._pytree import tree_map

import fpipe as fp
from fpipe import hf

ROWS = example_rows()
PROMPTS = [ROWS[3]["input_ids"][:length] for length in (14, 3, 9)]


def run(world, source, folder):
    lm = hf.causal_lm(source)
    pipe = fp.Pipeline(lm.stages, fp.schedules.zbv(world.size, 4), world)
    params = lm.load(pipe)
    assert lm.stages[0].carry and {x.device.type for x in params.values() if torch.is_tensor(x)} == {"cuda"}
    loss, grads = pipe.value_and_grad(params, fp.pack(ROWS, max_tokens=24))
    lm.save_pretrained(pipe, params, folder)
    greedy = lm.generate(pipe, params, PROMPTS, max_new_tokens=4)
    assert lm.generate(pipe, params, PROMPTS, max_new_tokens=4, key=0, top_k=1) == greedy
    return tree_map(torch.Tensor.cpu, (loss, pipe.gather(grads))), greedy


def check(results, model, folder):
    assert_same_step(results[0], plain_step(model, ROWS))
    assert results[1] == list(plain_tokens(model, PROMPTS, 4))
    assert_same_weights(model.state_dict(), transformers.AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.parametrize("name", ["llama", "mixtral"])  # a tied table; fused experts and a window
def test_a_folder_in_real_processes(name, tmp_path):
    (model := tiny(name, layers=2, tie_word_embeddings=name == "llama")).save_pretrained(tmp_path / "in")
    check(gpus(2).run(run, tmp_path / "in", tmp_path / "out")[1], model, tmp_path / "out")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_model_with_weights(device, tmp_path):
    with fp.local(2, device="cuda") as world:
        results = run(world, tiny("llama", layers=2).to(device), tmp_path)
    check(results, tiny("llama", layers=2), tmp_path)


class Packed(torch.nn.Parameter):
    """Like a weight of bitsandbytes, which keeps its scales in attributes."""


class Quantised(torch.nn.Module):
    def __init__(self, linear):
        super().__init__()
        scales = linear.weight.detach().abs().amax(1, keepdim=True) / 127
        self.weight = Packed((linear.weight.detach() / scales).round().to(torch.int8), requires_grad=False)
        self.weight.state = SimpleNamespace(scales=scales)

    def forward(self, x):
        return x @ (self.weight.data * self.weight.state.scales).T


def test_scales_follow_a_quantised_weight_from_the_host():
    model = tiny("llama", layers=2)
    for layer in model.model.layers:
        layer.mlp.up_proj = Quantised(layer.mlp.up_proj)
    lm = hf.causal_lm(model)
    with fp.local(2, device="cuda") as world:
        pipe = fp.Pipeline(lm.stages, fp.schedules.gpipe(2, 4), world)
        loss = pipe.apply(lm.load(pipe), fp.pack(ROWS, max_tokens=24))
    torch.testing.assert_close(loss.cpu(), plain_step(model, ROWS)[0])
