"""`lm.generate` gives the plain model's greedy tokens, and samples that depend only on the key."""

import copy
from collections import Counter

import peft
import pytest
import torch
from architectures import plain_tokens, tiny
from launch import job
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import fpipe as fp
from fpipe import hf

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(Rows run|head runs) whole")]

PROMPTS = [list(range(20, 34)), [5], [9, 8, 7], [9, 8, 7], list(range(50, 41, -1))]


def generate(world, lm, prompts=PROMPTS, schedule="zbv", cuts=None, sharded=False, **options):
    pipe = fp.Pipeline(lm.stages, fp.schedules.BY_NAME[schedule](world.size, 4), world, cuts=cuts, sharded=sharded)
    return lm.generate(pipe, pipe.shard(lm.params), prompts, **{"max_new_tokens": 6} | options)


def check(model, lm):
    with fp.local(2) as world:
        assert generate(world, lm) == list(plain_tokens(model, PROMPTS, 6))


def gemma():
    """With a window, grouped heads, and a capped head in slices. Every fifth word ends an answer."""
    model = tiny("gemma2", layers=2, attn_logit_softcapping=None, num_key_value_heads=1, tie_word_embeddings=False)
    model.generation_config.eos_token_id = list(range(0, 384, 5))
    return model, hf.causal_lm(model, slices=3)


@pytest.fixture(scope="module")
def both():
    return gemma()


def test_greedy_tokens_and_stop_tokens(both):
    model, lm = both
    expected = list(plain_tokens(model, PROMPTS, 12))
    assert len({len(answer) for answer in expected}) > 2
    with fp.local(2) as world:
        assert generate(world, lm, max_new_tokens=12) == expected
        assert generate(world, lm, stop=[]) == list(plain_tokens(model, PROMPTS, 6, eos_token_id=None))
        assert generate(world, lm, PROMPTS[1:2], max_new_tokens=10**12, stop=expected[1][:1]) == [expected[1][:1]]
        assert generate(world, lm, []) == [] and generate(world, lm, [[5]], max_new_tokens=0) == [[]]


def test_a_model_without_a_carry_and_with_a_head_of_its_own():
    model = tiny("lfm2", layers=2, layer_types=["conv", "full_attention"])
    model.lm_head.register_forward_hook(lambda _module, _inputs, logits: logits.sin())
    check(model, hf.causal_lm(model))


def test_lora_in_train_mode_generates_without_dropout():
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, lora_dropout=0.5)
    model = peft.get_peft_model(tiny("llama", layers=2, attention_dropout=0.5), config).train()
    check(copy.deepcopy(model).eval(), hf.causal_lm(model))


def sampled(world, lm, prompts=PROMPTS, **options):
    return generate(world, lm, prompts, **{"key": 1, "top_p": 0.9} | options)


def test_samples_depend_only_on_the_key(both):
    _, lm = both
    with fp.local(1) as alone, fp.local(3) as three, fp.local(2, replicas=2) as replicated:
        expected = sampled(alone, lm)
        assert expected[2] != expected[3] and sampled(alone, lm, key=2) != expected
        assert sampled(three, lm, schedule="gpipe", cuts=[1, 5]) == expected
        assert sampled(replicated, lm, schedule="interleaved", sharded=True) == expected


def test_a_tiny_temperature_is_greedy(both):
    with fp.local(1) as world:
        assert generate(world, both[1], key=0, temperature=1e-40) == generate(world, both[1])


def test_samples_have_the_models_distribution(both):
    model, lm = both
    logits = model(torch.tensor([[5]])).logits[:, -1].detach()
    for warper in TemperatureLogitsWarper(0.2), TopKLogitsWarper(8), TopPLogitsWarper(0.8):
        logits = warper(None, logits)
    expected = {word: p for word, p in enumerate(logits[0].softmax(0).tolist()) if p}
    with fp.local(1) as world:
        answers = generate(world, lm, [[5]] * 2000, max_new_tokens=1, key=0, temperature=0.2, top_k=8, top_p=0.8)
    assert 1 < len(expected) < 8
    assert {word: count / 2000 for (word,), count in Counter(map(tuple, answers)).items()} == pytest.approx(
        expected, abs=0.03
    )


def own_samples(world):
    return sampled(world, gemma()[1], PROMPTS[3:] if world.replica else PROMPTS[:3], sharded=True)


@pytest.mark.multiprocess
def test_each_replica_gets_the_samples_for_its_own_prompts(both):
    first, second = job(2).run(own_samples, replicas=2)
    with fp.local(1) as world:
        assert first + second == sampled(world, both[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": ["Once upon"]}, "list of token ids"),
        ({"prompts": [5, 6]}, "list of token ids"),
        ({"prompts": [[]]}, "at least one token"),
        ({"prompts": [[384]]}, "from 0 to 383"),
        ({"stop": "."}, "`stop`"),
        ({"max_new_tokens": -1}, "`max_new_tokens`"),
        ({"temperature": 0.7}, "Pass `key=`"),
        ({"key": 0, "temperature": -1}, "`temperature`"),
        ({"key": 0, "top_k": 0}, "`top_k`"),
        ({"key": 0, "top_p": 0}, "`top_p`"),
    ],
)
def test_mistakes_are_named(both, options, message):
    with fp.local(2) as world, pytest.raises(fp.Error, match=message):
        generate(world, both[1], **options)
