"""The post-training examples follow plain loops over one model, resume on any number of processes, and export."""

import contextlib
import importlib
import io
import random
import re

import peft
import pytest
import torch
import torch.nn.functional as F
from architectures import plain_log_probs, stored_tensors, tiny
from launch import job
from tokenizers import Tokenizer, decoders, models
from training import ANSWER_TOKENS, TRAINING, question
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from fpipe.hf.sampling import Sampling

pytestmark = pytest.mark.slow

LETTERS = ["$", *sorted(set(question(123456789, 0)))]  # The first ends an answer.
STEPS, BATCH, GROUP, RATE = 4, 4, 8, 1e-3


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    tiny("llama", layers=2, vocab_size=len(LETTERS), tie_word_embeddings=True).save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(LETTERS)}, []))
    tokenizer.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="$").save_pretrained(folder)
    return folder


def run_here(script, *args):
    """The losses that the script prints."""
    options = f"--steps={STEPS}", f"--batch={BATCH}", f"--lr={RATE}", "--every=3", *map(str, args)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        importlib.import_module(script).main(options)
    return [float(loss) for loss in re.findall(r"loss (\S+)", output.getvalue())]


def run_on_two(script, *args):
    return job(2).run(run_here, script, *args, connect=False)[0]


def encode(text):
    return list(map(LETTERS.index, text))


def score(model, pair, answer):
    prompt = encode(question(*pair))
    row = {"input_ids": torch.tensor(prompt + answer), "labels": torch.tensor([-100] * len(prompt) + answer)}
    return next(plain_log_probs(model, [row])).sum()


def sft(model, _, pairs, step):
    answers = [encode(f" {a + b}$") for a, b in pairs]
    return -sum(score(model, *each) for each in zip(pairs, answers, strict=True)) / sum(map(len, answers))


def dpo(model, reference, pairs, step):
    def margin(model, pair):
        return score(model, pair, encode(f" {sum(pair)}$")) - score(model, pair, encode(f" {sum(pair) + 1}$"))

    return -F.logsigmoid(0.1 * torch.stack([margin(model, x) - margin(reference, x) for x in pairs])).mean()


@torch.no_grad()
def group(model, pair, first, key):
    """Answers from the plain model's logits, with the noise that `generate` gives these prompts."""
    ids = torch.tensor([encode(question(*pair))] * GROUP)
    for _ in range(ANSWER_TOKENS):
        places = [(first + number, ids.shape[1]) for number in range(GROUP)]
        tokens = Sampling(key, 1, None, 1).choose(model(ids).logits[:, -1], places)
        ids = torch.cat([ids, torch.tensor(tokens)[:, None]], 1)
    return [re.match(r"[^$]*\$?", "".join(LETTERS[x] for x in row))[0] for row in ids[:, -ANSWER_TOKENS:]]


def grpo(model, _, pairs, step):
    total, count = 0 * score(model, pairs[0], [0]), 0
    for number, pair in enumerate(pairs):
        texts = group(model, pair, number * GROUP, step)
        rewards = torch.tensor([float(bool(re.match(rf"\D*{sum(pair)}(?!\d)", text))) for text in texts])
        for text, advantage in zip(texts, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            total = total - advantage * score(model, pair, encode(text)) if advantage else total
        count += sum(map(len, texts))
    return total / count


def plain_loop(model, loss_of, source):
    """Trains `model`, and returns the losses."""
    reference = AutoModelForCausalLM.from_pretrained(source).requires_grad_(False)
    optimizer, losses = torch.optim.AdamW(model.parameters(), RATE), []
    for step in range(STEPS):
        loss = loss_of(model, reference, random.Random(step).sample(TRAINING, BATCH), step)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert len(set(losses)) > 2
    return losses


def assert_same_logits(actual, expected):
    ids = torch.tensor([encode(question(3, 4))])
    torch.testing.assert_close(actual(input_ids=ids).logits, expected(input_ids=ids).logits, atol=1e-3, rtol=1e-3)


@pytest.mark.multiprocess
@pytest.mark.parametrize("loss_of", [sft, dpo, grpo])
def test_it_follows_a_plain_loop_and_resumes_on_any_number_of_processes(loss_of, source, tmp_path):
    model, words = AutoModelForCausalLM.from_pretrained(source), (loss_of.__name__, tmp_path, "--model", source)
    losses = run_on_two(*words)
    assert losses == pytest.approx(plain_loop(model, loss_of, source), abs=1e-4)
    weights = {name: x.clone() for name, x in stored_tensors(tmp_path / "model").items()}

    assert run_on_two(*words) == losses[3:]
    torch.testing.assert_close(stored_tensors(tmp_path / "model"), weights, atol=0, rtol=0)

    assert run_here(*words) == pytest.approx(losses[3:], abs=1e-4)
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "model"), model)


@pytest.mark.parametrize("loss_of", [sft, dpo])
def test_with_lora(loss_of, source, tmp_path):
    def exported():
        base = AutoModelForCausalLM.from_pretrained(source)
        return peft.PeftModel.from_pretrained(base, tmp_path / "model", is_trainable=True)

    words = loss_of.__name__, tmp_path, "--model", source, "--lora=2"
    run_here(*words, "--steps=0")
    model = exported()
    losses = run_here(*words, "--steps=3") + run_here(*words)
    assert losses == pytest.approx(plain_loop(model, loss_of, source), abs=1e-4)
    assert_same_logits(exported(), model)
