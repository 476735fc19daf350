"""`hf.causal_lm` gives the plain model's loss, gradients and log-probabilities on packed rows."""

import copy

import peft
import pytest
import torch
from architectures import assert_same_step, example_rows, plain_log_probs, plain_step, tiny
from launch import job
from transformers import AutoModelForCausalLM

import fpipe as fp
from fpipe import hf

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*ForCausalLM")]

ROWS = example_rows()
BATCH = fp.pack(ROWS, max_tokens=24)


def small(name, **settings):
    return tiny(name, layers=2, **settings)


def pipeline(lm, world, **options):
    return fp.Pipeline(lm.stages, fp.schedules.zbv(world.size, 4), world, **options)


def step(world, lm, rows=ROWS, **options):
    pipe = pipeline(lm, world, **options)
    loss, grads = pipe.value_and_grad(pipe.shard(lm.params), fp.pack(rows, max_tokens=24))
    return loss, pipe.gather(grads)


def check(model, lm, **options):
    with fp.local(2) as world:
        assert_same_step(step(world, lm, **options), plain_step(model, ROWS))


@pytest.fixture(scope="module")
def llama():
    model = small("llama", tie_word_embeddings=True)
    return model, hf.causal_lm(model, slices=2)


@pytest.mark.parametrize(
    ("name", "settings", "slices"),
    [
        ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": 2.0}, 3),  # with a window
        ("granitemoe", {"logits_scaling": 4.0}, 1),
        ("phi", {}, 2),  # with a bias in the head
    ],
)
def test_models_that_run_in_pieces(name, settings, slices):
    model = small(name, **settings)
    lm = hf.causal_lm(model, slices=slices)
    assert [stage.carry for stage in lm.stages] == [True] * 3 + [False] * slices
    assert lm.params.keys() == dict(model.named_parameters()).keys()
    assert "fpipe" not in model.config._attn_implementation
    check(model, lm)


def test_float64_as_the_default_dtype():
    model = small("llama")
    torch.set_default_dtype(torch.float64)
    try:
        lm = hf.causal_lm(model)
    finally:
        torch.set_default_dtype(torch.float32)
    check(model, lm)


def test_a_model_that_cannot_run_in_pieces_runs_whole_and_says_so():
    model = small("lfm2", layer_types=["conv", "full_attention"])
    with pytest.warns(UserWarning, match="Rows run whole.*convolutions") as caught:
        lm = hf.causal_lm(model)
    assert len(caught) == 1
    check(model, lm)


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "computes something else"),
        ("bart", {}, "computes something else"),
        ("llama", {"attention_dropout": 0.1}, "dropout"),
        ("llama4_text", {}, "neither causal nor a sliding window"),
        ("llama4_text", {"layer_types": ["full_attention"] * 2, "no_rope_layers": [0, 0]}, "positions of its own"),
        ("opt", {"layerdrop": 0.1}, "drops layers"),
        ("gpt_oss", {}, "s_aux"),
    ],
)
def test_obstacles_are_found_without_weights(name, settings, reason):
    config = small(name, **settings).config
    with fp.meta_parameters():
        model = AutoModelForCausalLM.from_config(config).train()
    assert reason in hf.trial.examine(model).obstacle


LONG_ROPE = {"rope_type": "longrope", "original_max_position_embeddings": 39, "factor": 2.0, "long_factor": [3.0] * 8}


@pytest.mark.parametrize(
    ("rope", "positions"),
    [({"rope_type": "dynamic", "factor": 2.0}, 39), (LONG_ROPE | {"short_factor": [1.0] * 8}, 78)],
)
def test_rotary_positions_that_scale_with_the_row(rope, positions):
    model = small("llama", max_position_embeddings=positions, rope_parameters=rope | {"rope_theta": 1e4})
    lm, ids = hf.causal_lm(model), ROWS[3]["input_ids"]
    rows = [*ROWS[:3], {"input_ids": ids[:39], "labels": ids[:39]}]
    with fp.local(2) as world:
        assert_same_step(step(world, lm, rows), plain_step(model, rows))
        with pytest.raises(fp.Error, match=r"has 40 tokens\. Beyond 39"):  # though its last token is never run
            step(world, lm)
        pipe = pipeline(lm, world)
        with pytest.raises(fp.Error, match=r"has 40 tokens\. Beyond 39"):
            lm.generate(pipe, pipe.shard(lm.params), [ids[:38]], max_new_tokens=3, stop=[])


def test_long_rows_run_under_one_scaling_for_all_lengths():
    rope = LONG_ROPE | {"short_factor": LONG_ROPE["long_factor"], "rope_theta": 1e4}
    model = small("llama", max_position_embeddings=78, rope_parameters=rope)
    check(model, hf.causal_lm(model))


def test_the_routers_loss_is_left_out_only_on_request():
    model = small("mixtral", output_router_logits=True)
    with pytest.raises(fp.Error, match=r"auxiliary loss.*loss=hf\.cross_entropy"):
        hf.causal_lm(model)
    check(model, hf.causal_lm(model, loss=hf.cross_entropy))


def test_a_folder_gives_stages_without_weights(llama, tmp_path):
    model, _ = llama
    model.config.save_pretrained(tmp_path)
    lm = hf.causal_lm(tmp_path)
    assert lm.stages[0].carry and all(leaf.is_meta for leaf in lm.params.values())
    with fp.local(2) as world:
        pipe = pipeline(lm, world)
        loss = pipe.apply(pipe.shard(llama[1].params), BATCH)
    torch.testing.assert_close(loss, plain_step(model, ROWS)[0])


def test_one_tree_serves_several_losses(llama):
    model, lm = llama
    rows = [row | {"reward": number - 2.0} for number, row in enumerate(ROWS)]
    batch, expected = fp.pack(rows, max_tokens=24), list(plain_log_probs(model, rows))
    weighted = lm.with_loss(lambda log_probs, batch: fp.Sum((log_probs * batch["fields"]["reward"]).sum()))
    with fp.local(2) as world:
        params = pipeline(lm, world).shard(lm.params)
        values = pipeline(lm.with_loss(hf.log_probs), world).apply(params, batch)
        total = pipeline(weighted, world).apply(params, batch)
    torch.testing.assert_close(batch.unpack(values), expected)
    torch.testing.assert_close(total, sum(x.sum() * row["reward"] for x, row in zip(expected, rows, strict=True)))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_lora_with_checkpointing_and_its_reference():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    base = small("llama")
    base.gradient_checkpointing_enable()
    model = peft.get_peft_model(copy.deepcopy(base), config).train()
    lm = hf.causal_lm(model)
    assert lm.stages[0].remat and lm.stages[0].carry
    check(model, lm)
    with model.disable_adapter():
        reference = hf.causal_lm(model, loss=hf.log_probs)
    with fp.local(2) as world:
        values = pipeline(reference, world).apply(pipeline(lm, world).shard(lm.params), BATCH)
    torch.testing.assert_close(BATCH.unpack(values), list(plain_log_probs(base, ROWS)))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_experts_with_checkpointing():
    """The embedding's output then requires a gradient, and the experts choose their operations by that."""
    model = small("mixtral").train()
    model.gradient_checkpointing_enable()
    check(model, hf.causal_lm(model))


def test_a_head_that_is_not_plain_runs_whole():
    model = small("llama")
    model.lm_head.register_forward_hook(lambda _module, _inputs, logits: logits.sin())
    with pytest.warns(UserWarning, match="head runs whole"):
        lm = hf.causal_lm(model)
    check(model, lm)


def test_jit(llama):
    with fp.local(2) as world:
        assert_same_step(step(world, llama[1], ROWS[:3], jit=True), plain_step(llama[0], ROWS[:3]))


def sharded_step(world):
    lm = hf.causal_lm(small("llama", tie_word_embeddings=True), slices=2)
    return step(world, lm, ROWS[:3] if world.replica == 0 else ROWS[3:], sharded=True)


@pytest.mark.multiprocess
def test_sharded_replicas_in_real_processes(llama):
    actual, _ = job(2).run(sharded_step, replicas=2)
    assert_same_step(actual, plain_step(llama[0], ROWS))


def test_mistakes_are_named(llama):
    model, lm = llama
    with pytest.raises(fp.Error, match="is not causal"):
        hf.causal_lm(small("bert", is_decoder=False))
    with pytest.raises(fp.Error, match="no causal language model"):
        hf.causal_lm(model.model)
    with pytest.raises(fp.Error, match="hub name, a folder or a model"):
        hf.causal_lm(model.config)
    with pytest.raises(fp.Error, match="A loss is a function"):
        lm.with_loss("mean")
    with pytest.raises(fp.Error, match="`slices`"):
        hf.causal_lm(model, slices=0)
    with fp.local(2) as world, pytest.raises(fp.Error, match=r"fp\.pack"):
        pipe = pipeline(lm, world)
        pipe.apply(pipe.shard(lm.params), {"input_ids": torch.ones(4, 4, dtype=torch.long)})
