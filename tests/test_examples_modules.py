"""The examples that use from_module, run as a user runs them."""

import os
import random
import re
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from safetensors.torch import load_file

hf = pytest.importorskip("transformers")

EXAMPLES = Path(__file__).parents[1] / "examples"
MODEL = "distilbert/distilgpt2"


def run(processes, script, *args):
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"] if processes > 1 else []
    command = [sys.executable, *torchrun, EXAMPLES / script, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def plain_loop(texts, steps):
    """The losses and the model of an ordinary loop over padded batches."""
    model, tokenizer = hf.AutoModelForCausalLM.from_pretrained(MODEL), hf.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    optimizer, losses = torch.optim.AdamW(model.parameters(), 5e-5, fused=True), []
    for step in range(steps):
        chosen = [text + tokenizer.eos_token for text in random.Random(step).choices(texts, k=2)]
        batch = tokenizer(chosen, padding=True, return_tensors="pt")
        loss = model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 1
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, model


@pytest.mark.multiprocess
def test_fine_tuning_follows_a_plain_loop_and_resumes_on_any_number_of_processes(tmp_path):
    paragraphs = (" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n"))
    texts = [text for text in paragraphs if 30 < len(text) < 90 and re.fullmatch(r"[A-Z][a-z ,]+[.:]", text)]
    (tmp_path / "text").write_text("\r\n\r\n".join(texts), "utf-8-sig")

    def finetune(processes):
        options = ["--steps=20", "--save-every=18", "--paragraphs=2", "--no-dropout"]
        output = run(processes, "finetune_gpt2.py", tmp_path / "text", tmp_path, *options)
        losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
        return losses, {name: x.clone() for name, x in load_file(tmp_path / "model/model.safetensors").items()}

    expected, model = plain_loop(texts, 20)
    losses, weights = finetune(2)
    assert losses == pytest.approx(expected, abs=1e-4)

    resumed, again = finetune(2)
    assert resumed == losses[18:]
    torch.testing.assert_close(again, weights, atol=0, rtol=0)

    assert finetune(1)[0] == pytest.approx(losses[18:], abs=1e-4)
    tokens, tuned = torch.arange(300, 308)[None], hf.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(tuned(tokens).logits, model(tokens).logits, atol=0.01, rtol=1e-3)


@pytest.mark.multiprocess
def test_a_resnet_learns_and_is_tested_with_its_statistics():
    accuracy = re.search(r"test accuracy (\S+)", run(2, "train_vision.py"))[1]
    assert float(accuracy) > 0.9
