"""peft's methods give the plain model's loss and gradients, or are refused."""

import peft
import pytest
import torch
import torch.nn.functional as F
from architectures import assert_same_step, example_rows, plain_step, tiny
from transformers import AutoConfig, AutoModelForCausalLM

import fpipe as fp
from fpipe import hf

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

ROWS = example_rows()
LORA = {"r": 2, "target_modules": ["v_proj"], "task_type": "CAUSAL_LM"}
ALORA = peft.LoraConfig(**LORA, alora_invocation_tokens=ROWS[0]["input_ids"][17:19].tolist())


def adapted(config, name="llama"):
    model = peft.get_peft_model(tiny(name, layers=2, tie_word_embeddings=True), config).eval()
    with torch.no_grad():
        for param in (param for param in model.parameters() if param.requires_grad):
            param += 0.1 * torch.randn_like(param)
    return model


def step(split, batch):
    with fp.local(2) as world:
        pipe = fp.Pipeline(split.stages, fp.schedules.zb_h1(2, 4), world)
        return pipe.value_and_grad(pipe.shard(split.params), batch)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("gpt2", peft.LoraConfig(r=2, target_modules=["c_attn", "wte"], use_dora=True)),  # It transposes these.
        ("llama", peft.LoraConfig(**LORA, trainable_token_indices=ROWS[0]["input_ids"].unique().tolist())),
        ("llama", peft.IA3Config(modules_to_save=["embed_tokens"])),
        ("llama", peft.PrefixTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")),
    ],
)
def test_methods_that_run(name, config):
    model = adapted(config, name)
    assert_same_step(step(hf.causal_lm(model), fp.pack(ROWS, max_tokens=24)), plain_step(model, ROWS))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (ALORA, "last invocation"),
        (peft.LilyConfig(r=2, target_modules=["v_proj"]), "mean over all tokens"),
        (peft.LoraConfig(r=2, target_modules=["embed_tokens"], ensure_weight_tying=True), "would train apart"),
    ],
)
def test_methods_that_are_refused(config, cause):
    with pytest.raises(fp.Error, match=cause):
        hf.causal_lm(adapted(config))


@pytest.mark.parametrize(
    ("config", "is_new"),
    [
        (peft.VeraConfig(r=2, target_modules=["v_proj"]), True),  # Its layers share tensors.
        (peft.VeraConfig(r=2, target_modules=["v_proj"]), False),
        (peft.OSFConfig(target_modules=["v_proj"]), True),  # It does not save its buffers.
        (peft.ShiraConfig(r=2, target_modules=["v_proj"]), False),  # peft cannot build it.
    ],
)
def test_methods_that_need_weights_say_so(config, is_new, tmp_path):
    tiny("llama", layers=2).save_pretrained(base := tmp_path / "base")
    if is_new:
        with fp.meta_parameters():
            source = peft.get_peft_model(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base)), config)
    else:
        peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(source := tmp_path)
    with fp.local(2) as world, pytest.raises(fp.Error, match=f"{config.peft_type.value} does not work on the meta"):
        lm = hf.causal_lm(source)
        lm.load(fp.Pipeline(lm.stages, fp.schedules.gpipe(2, 1), world))


def test_alora_through_from_module():
    """The first row has a second invocation, which turns its first one off. The example has none."""
    model, ids = adapted(ALORA), torch.cat([ROWS[0]["input_ids"][:25], ROWS[0]["input_ids"][17:22]])
    rows = [{"input_ids": ids, "labels": ids}, *ROWS[1:]]

    def loss_fn(model, row):
        logits = model(input_ids=row["input_ids"][None], use_cache=False).logits[0, :-1]
        return fp.Mean(F.cross_entropy(logits, row["labels"][1:], reduction="sum"), (row["labels"][1:] >= 0).sum())

    split = fp.from_module(model, loss_fn, ROWS[-1], cuts="*.*.*.layers.1")
    assert_same_step(step(split, fp.Microbatches(rows)), plain_step(model, rows))
