"""Stock models, unmodified and in train mode, give the gradients of the unsplit module."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from module_checks import assert_same_grads, check, check_random, piped, plain

import fpipe as fp

hf = pytest.importorskip("transformers")

SMALL = dict(vocab_size=50, hidden_size=16, intermediate_size=32, num_hidden_layers=3, num_attention_heads=2)  # noqa: C408
DECODER = SMALL | {"num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
T5 = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "decoder_start_token_id": 0}
BART = {"vocab_size": 50, "d_model": 16, "encoder_layers": 3, "decoder_layers": 3, "decoder_ffn_dim": 8}


def make(head, kind, **config):
    torch.manual_seed(0)
    return getattr(hf, f"AutoModelFor{head}").from_config(hf.AutoConfig.for_model(kind, **config))


def lm(kind, **config):
    return make("CausalLM", kind, **DECODER | config)


def texts():
    """An unpadded example, for which models take shortcuts, then padded batches and other shapes."""
    generator, batches = torch.Generator().manual_seed(0), []
    for rows, length, kept in [(2, 6, 6), (3, 9, 4), (1, 2, 2), (2, 5, 3)]:
        ids, mask = torch.randint(3, 50, (rows, length), generator=generator), torch.ones(rows, length).long()
        mask[0, kept:] = 0
        batches.append({"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)})
    return batches


def images(*sizes):
    return [{"pixel_values": torch.randn(rows, 3, s, s), "labels": torch.arange(rows) % 2} for rows, s in sizes]


def loss_fn(model, batch):
    return fp.Sum(model(**batch).loss)


def lora():
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(lm("llama"), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))


def checkpointed():
    model = lm("llama")
    model.gradient_checkpointing_enable()
    return model


MODELS = {
    "gpt2": (lambda: lm("gpt2", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0), texts, "transformer.h.*"),
    "llama": (lambda: lm("llama"), texts, ["model.layers.*", "lm_head"]),
    "checkpointed": (checkpointed, texts, "model.layers.*"),
    "bert": (
        lambda: make("MaskedLM", "bert", **SMALL, hidden_dropout_prob=0, attention_probs_dropout_prob=0),
        texts,
        "bert.encoder.layer.*",
    ),
    "t5": (lambda: make("Seq2SeqLM", "t5", **T5, dropout_rate=0.0), texts, "*.block.*"),
    "t5 with its encoder whole": (
        lambda: make("Seq2SeqLM", "t5", **T5, dropout_rate=0.0),
        texts,
        ["decoder", "decoder.block.1", "lm_head"],
    ),
    "vit": (
        lambda: make("ImageClassification", "vit", **SMALL, image_size=16, patch_size=4),
        lambda: images((2, 16), (3, 16), (1, 16)),
        ["vit.*.[0-9]"],
    ),
    "resnet": (
        lambda: make("ImageClassification", "resnet", embedding_size=8, hidden_sizes=[8, 16], depths=[2, 2]),
        lambda: images((2, 32), (3, 24), (2, 40)),
        "resnet.encoder.stages.*.layers.*",
    ),
    "mixtral": (lambda: lm("mixtral", num_local_experts=4), texts, "model.layers.*"),
    "mixtral with the router's loss": (
        lambda: lm("mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=1.0),
        texts,
        "model.layers.*",
    ),
    "lora": (lora, texts, "base_model.model.model.layers.*"),
    "gemma2": (lambda: lm("gemma2", head_dim=8, sliding_window=4), texts, "model.layers.*"),
    "mamba": (lambda: lm("mamba"), texts, "backbone.layers.*"),
    "albert": (
        lambda: make("MaskedLM", "albert", **SMALL, classifier_dropout_prob=0),
        texts,
        "*.*.albert_layer_groups.0",
    ),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_gradients_equal_the_unsplit_modules(name):
    build, batches, cuts = MODELS[name]
    assert len(check(build(), loss_fn, batches(), cuts).stages) >= 4


RANDOM = {
    "gpt2": (lambda: lm("gpt2"), "transformer.h.*"),
    "t5": (lambda: make("Seq2SeqLM", "t5", **T5), ["decoder", "decoder.block.1"]),
    "opt": (lambda: lm("opt", ffn_dim=8, word_embed_proj_dim=16, layerdrop=0.3), "model.decoder.layers.*"),
    "bart": (
        lambda: make("Seq2SeqLM", "bart", **BART, encoder_ffn_dim=8, encoder_layerdrop=0.4, decoder_layerdrop=0.4),
        "model.*.layers.*",
    ),
}


@pytest.mark.parametrize("name", RANDOM)
@pytest.mark.slow
def test_dropout_and_dropped_layers_are_the_unsplit_modules(name):
    build, cuts = RANDOM[name]
    check_random(build(), loss_fn, texts() * 4, cuts)


def test_a_model_that_draws_from_numpy_does_not_depend_on_the_number_of_ranks():
    convolutions = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
    model = make("CTC", "wav2vec2", **SMALL, **convolutions)
    batches = [{"input_values": torch.randn(2, n), "labels": torch.randint(1, 20, (2, 3))} for n in (400, 700, 500)]
    split = fp.from_module(model, loss_fn, batches[0], cuts="wav2vec2.encoder.layers.*")
    grads = piped(split, batches, ranks=1)[1]
    assert grads["wav2vec2.masked_spec_embed"].any()
    assert_same_grads(piped(split, batches, ranks=4)[1], grads)


@pytest.mark.filterwarnings("error:jit runs stage")
@pytest.mark.parametrize("name", ["gpt2", "llama", "mixtral"])
@pytest.mark.slow
def test_stages_can_be_traced(name):
    build, batches, cuts = MODELS[name]
    unmasked = {name: batches()[0][name] for name in ("input_ids", "labels")}
    check(build(), loss_fn, [unmasked, batches()[1]] * 2, cuts, ["zbv"], ranks=1, jit=True)


@pytest.mark.parametrize("jitted", [0, 1])
@pytest.mark.filterwarnings("ignore:jit runs stage")
def test_a_models_traced_and_eager_stages_mix(jitted):
    build, batches, cuts = MODELS["llama"]
    model, batches = build(), batches()[:1] * 2
    split = fp.from_module(model, loss_fn, batches[0], cuts=cuts)
    stages = [replace(stage, jit=number % 2 == jitted) for number, stage in enumerate(split.stages)]
    found = piped(SimpleNamespace(stages=stages, params=split.params, state=None), batches)
    assert_same_grads(found[1], plain(model, loss_fn, batches)[1])


def test_a_model_on_the_meta_device_trains_with_weights_given_later():
    with fp.meta_parameters():
        empty = lm("llama", tie_word_embeddings=True)
    model = lm("llama", tie_word_embeddings=True)
    split = fp.from_module(empty, loss_fn, texts()[0], cuts="model.layers.*")
    assert all(param.is_meta for param in split.params.values())
    split.params.update({name: param.detach() for name, param in model.named_parameters()})
    assert_same_grads(piped(split, texts())[1], plain(model, loss_fn, texts())[1])


def test_rotary_tables_on_the_meta_device_are_an_error_that_names_them():
    with torch.device("meta"):
        model = lm("llama")
    with pytest.raises(fp.Error, match=r"rotary_emb\.inv_freq.*meta_parameters"):
        fp.from_module(model, loss_fn, texts()[0], cuts="model.layers.1")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
@pytest.mark.slow
def test_the_hidden_states_of_checkpointed_layers(reentrant):
    def with_states(model, batch):
        output = model(**batch, output_hidden_states=True)
        return fp.Sum(output.loss + sum(state.square().mean() for state in output.hidden_states))

    model = lm("llama")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check(model, with_states, texts()[:2], ["model.norm"], ["1f1b"])


def test_a_reference_pass_with_the_adapters_disabled():
    def distance(model, batch):
        with torch.no_grad(), model.disable_adapter():
            reference = model(batch["input_ids"]).logits
        return fp.Sum(F.mse_loss(model(batch["input_ids"]).logits, reference, reduction="sum"))

    check(lora(), distance, texts(), "base_model.model.model.layers.[12]")


def test_the_encoder_alone_runs_on_the_layout_of_the_whole_model():
    model, batch = make("Seq2SeqLM", "t5", **T5).eval(), texts()[1]

    def encode(model, batch):
        return fp.Concat(model.get_encoder()(batch["input_ids"], batch["attention_mask"]).last_hidden_state)

    whole, part = (fp.from_module(model, fn, batch, cuts="*.block.1") for fn in (loss_fn, encode))
    assert [stage.params for stage in part.stages] == [stage.params for stage in whole.stages]
    with fp.local(3) as world:
        found = fp.Pipeline(part.stages, fp.schedules.gpipe(3, 3), world).apply(whole.params, batch)
    torch.testing.assert_close(found, encode(model, batch).x)
