"""LoRA over quantised weights, and float8 training, give the plain model's loss and gradients."""

import peft
import psutil
import pytest
import torch
import torch.nn.functional as F
import transformers
from architectures import assert_same_step, example_rows, plain_step, tiny
from launch import job

import fpipe as fp
from fpipe import hf

pytestmark = pytest.mark.slow

ROWS = example_rows()
TARGETS = ["q_proj", "v_proj", "down_proj"]


def llama():
    return tiny("llama", layers=2, hidden_size=64, intermediate_size=64, head_dim=32)


def int8(_):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_((model := llama()).model, Int8WeightOnlyConfig())
    return model


def nf4(_):
    from torchao.quantization import to_nf4

    for part in (model := llama()).model.modules():
        if isinstance(part, torch.nn.Linear):
            part.weight = torch.nn.Parameter(to_nf4(part.weight.detach(), 64, 16), requires_grad=False)
    return model


def bitsandbytes(**settings):
    def load(folder):
        llama().save_pretrained(folder)
        config = transformers.BitsAndBytesConfig(**settings)
        return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")

    return load


QUANTISED = {
    "int8": int8,
    "nf4": nf4,
    "bnb4": bitsandbytes(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True),
    "bnb8": bitsandbytes(load_in_8bit=True, llm_int8_threshold=0.0),  # Outliers would depend on the microbatch.
}


def with_lora(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=TARGETS, init_lora_weights=False)).train()


def loss_fn(model, row):
    logits = model(input_ids=row["input_ids"][None], use_cache=False).logits[0, :-1]
    return fp.Mean(F.cross_entropy(logits, row["labels"][1:], reduction="sum"), (row["labels"][1:] >= 0).sum())


def step(world, stages, params, batch):
    pipe = fp.Pipeline(stages, fp.schedules.zb_h1(world.size, 4), world)
    loss, grads = pipe.value_and_grad(params := pipe.shard(params), batch)
    return (loss, pipe.gather(grads)), pipe, params


@pytest.mark.parametrize("name", QUANTISED)
def test_lora_through_from_module(name, tmp_path):
    model = with_lora(QUANTISED[name](tmp_path))
    split = fp.from_module(model, loss_fn, ROWS[0], cuts="*.*.*.layers.*")
    with fp.local(2) as world:
        assert_same_step(step(world, split.stages, split.params, fp.Microbatches(ROWS))[0], plain_step(model, ROWS))


@pytest.mark.filterwarnings("error:.*Rows run whole")
@pytest.mark.parametrize("name", QUANTISED)
def test_lora_through_causal_lm(name, tmp_path):
    model = with_lora(QUANTISED[name](tmp_path))
    lm = hf.causal_lm(model.eval())
    with fp.local(2) as world:
        actual, pipe, params = step(world, lm.stages, lm.params, fp.pack(ROWS, max_tokens=24))
        lm.save_pretrained(pipe, params, tmp_path / "adapter")
        pipe.save(tmp_path / "run", params, omit_frozen=True)
        blank = {name: torch.zeros_like(x) for name, x in params.items() if "lora" in name}
        resumed = pipe.load(tmp_path / "run", params | blank)
    # On some CPUs, the plain 4-bit layer has no backward in eval mode.
    assert_same_step(actual, plain_step(model.train(name == "bnb4"), ROWS))
    assert all(torch.equal(resumed[name], params[name]) for name in blank)
    torch.testing.assert_close(peft.load_peft_weights(tmp_path / "adapter"), peft.get_peft_model_state_dict(model))


def torchao_int8(folder):
    from torchao.quantization import Int8WeightOnlyConfig

    llama().save_pretrained(folder)
    config = transformers.TorchAoConfig(Int8WeightOnlyConfig(version=2))
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)


@pytest.mark.parametrize("quantise", [QUANTISED["bnb4"], QUANTISED["bnb8"], torchao_int8])
def test_a_quantised_folder_stays_in_its_files(quantise, tmp_path):
    quantise(tmp_path / "plain").save_pretrained(base := tmp_path / "base")
    model = with_lora(transformers.AutoModelForCausalLM.from_pretrained(base, device_map="cpu"))
    model.save_pretrained(tmp_path / "adapter")
    lm = hf.causal_lm(tmp_path / "adapter")
    maps = [x for x in psutil.Process().memory_maps(grouped=False) if x.path == str(base / "model.safetensors")]
    spans = [range(*(int(end, 16) for end in x.addr.split("-"))) for x in maps]
    for weight in (x for name, x in lm.params.items() if "lora" not in name):
        assert any(getattr(weight, "qdata", weight).data_ptr() in span for span in spans)
    with fp.local(2) as world:
        pipe = fp.Pipeline(lm.stages, fp.schedules.zb_h1(2, 4), world)
        actual = pipe.value_and_grad(lm.load(pipe), fp.pack(ROWS, max_tokens=24))
    assert_same_step(actual, plain_step(model.train(quantise is QUANTISED["bnb4"]), ROWS))


def replicated_step(world):
    split = fp.from_module(with_lora(nf4(None)), loss_fn, ROWS[0], cuts="*.*.*.layers.*")
    rows = ROWS[:3] if world.replica == 0 else ROWS[3:]
    loss, grads = step(world, split.stages, split.params, fp.Microbatches(rows))[0]
    return loss, {name: grad for name, grad in grads.items() if "lora" in name}


@pytest.mark.multiprocess
def test_replicas_get_a_quantised_weight_bit_for_bit():
    assert_same_step(job(2).run(replicated_step, replicas=2)[1], plain_step(with_lora(nf4(None)), ROWS))


def check_gather(world, name):
    weight = QUANTISED[name](None).model.layers[0].mlp.down_proj.weight.detach()
    stages = [fp.Stage(F.linear, "weight"), fp.Stage(F.linear, "other")]
    pipe, x = fp.Pipeline(stages, fp.schedules.gpipe(2, 2), world, frozen=["weight"]), torch.eye(64, dtype=weight.dtype)
    params = pipe.shard({"weight": weight, "other": x})
    for found in filter(None, [pipe.gather(params), pipe.gather(params, to=1)]):
        assert type(found["weight"]) is type(weight) and torch.equal(found["other"], x)
        assert torch.equal(F.linear(x, found["weight"]), F.linear(x, weight))
    with pytest.raises(fp.Error, match="sparse or quantized tensor 'graph'"):
        pipe.gather({"graph": x.to_sparse()})


@pytest.mark.multiprocess
@pytest.mark.parametrize("name", ["int8", "nf4"])
def test_gather_keeps_a_quantised_weight(name):
    job(2).run(check_gather, name)


def test_float8_training():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    model = convert_to_float8_training(llama(), config=Float8LinearConfig(emulate=True))
    split = fp.from_module(model, loss_fn, ROWS[0], cuts="model.layers.*")
    with fp.local(2) as world:
        assert_same_step(step(world, split.stages, split.params, fp.Microbatches(ROWS))[0], plain_step(model, ROWS))
