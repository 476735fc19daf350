"""Every causal architecture in `transformers`, built tiny: `hf.causal_lm` on two ranks against the plain model.

Each is right, refused with an error, WRONG, or not built because the plain model does not run at this size.
With --results, a later run goes on where this one stopped.
"""

import argparse
import copy
import json
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as ARCHITECTURES

import fpipe as fp
from fpipe import hf

WORDS, LAYERS = 384, 4
SIZES = {  # The value of each of these settings that a config has. Windows are longer than causal_lm's own example.
    32: "hidden_size d_model n_embd embed_dim emb_dim embedding_size word_embed_proj_dim lru_width qk_head_dim "
    "hidden_size_global index_n_heads input_embedding_size output_embedding_size attention_hidden_size "
    "cross_attention_hidden_size",
    48: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_inner dff dim_ff ffn_hidden_size "
    "feed_forward_size intermediate_size_mlp dense_intermediate_size shared_intermediate_size",
    16: "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size q_lora_rank "
    "expert_ffn_hidden_size kv_lora_rank o_lora_rank sliding_window window_size attention_window_size "
    "attention_chunk_size floor_scale index_topk head_dim v_head_dim d_head dim_head kv_channels attention_head_size "
    "global_head_dim swa_head_dim index_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim "
    "mamba_d_head mamba_head_dim qk_rope_head_dim qk_nope_head_dim",
    8: "rotary_dim state_size mamba_d_state ssm_state_size chunk_size "
    "mamba_chunk_size hidden_size_per_layer_input laurel_rank",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num mamba_n_heads mamba_num_heads",
    2: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "num_decoder_attention_heads num_key_value_heads num_experts_per_tok num_experts_per_token moe_topk moe_k "
    "moe_top_k top_k_experts linear_num_key_heads linear_num_value_heads linear_num_heads swa_num_attention_heads "
    "swa_num_key_value_heads",
    1: "n_group num_expert_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers "
    "o_groups depth",
    64: "mamba_d_ssm",
    WORDS: "vocab_size unpadded_vocab_size vocab_size_per_layer_input",
}
SETTINGS = {name: value for value, names in SIZES.items() for name in names.split()}
DEPTHS = [
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "decoder_layers",
    "encoder_layers",
    "num_decoder_layers",
]
INDEXER = {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 16}
INDEXER |= {"indexer_compress_ratio": 2}
OWN_SETTINGS = {  # of the architectures that the sizes above do not fit, or whose defaults are incomplete
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {
        "num_hidden_layers": 8,
        "n_input_layers": 2,
        "n_recurrent_layers": 4,
        "n_output_layers": 2,
        "layer_types": None,
    },
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_layers": None, "index_num_heads": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "ministral": {"head_dim": 16},
    "musicgen": {"num_codebooks": 1},
    "musicgen_melody": {"num_codebooks": 1},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp": INDEXER,
    "qwen4_exp_text": INDEXER,
    "xlm": {"causal": True},
    "xlnet": {"attn_type": "uni"},
    "xlstm": {"embedding_dim": 128, "hidden_size": 128, "num_blocks": 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 64, "attention_head_dim": 32},
    "zamba2": {"attention_hidden_size": 64, "attention_head_dim": 32, "mamba_headdim": 8, "hybrid_layer_ids": [1, 3]},
    "zaya": {"num_experts_per_tok": 1},
}


def shrunken(settings, depth):
    """A config's settings, made small. A list with an entry for each layer keeps each kind of entry."""
    layers = next((settings[name] for name in DEPTHS if settings.get(name)), None)
    small = {}
    for name, value in settings.items():
        if name == "per_layer_config":  # The config derives it again.
            continue
        if isinstance(value, dict):
            value = shrunken(value, depth)
        elif (name in SETTINGS or name in DEPTHS) and type(value) is int and value > 0:
            value = SETTINGS.get(name, depth)
        elif isinstance(value, list | tuple) and len(value) == layers:
            kinds = [entry for number, entry in enumerate(value) if entry not in value[:number]]
            value = [min(x, SETTINGS.get(name, x)) if type(x) is int else x for x in (kinds * depth)[:depth]]
        elif str(name).endswith(("token_id", "token_index")) and type(value) is int:
            value = min(value, 2 if name[:3] in ("pad", "bos", "eos") else WORDS - 1)
        elif name == "is_decoder":
            value = True
        small[name] = value
    return small


def tiny(name, layers=LAYERS, **settings):
    """A seeded model in eval mode, in which no weight is zero or so small that a fault could hide behind it."""
    model_class = getattr(transformers, ARCHITECTURES[name])
    config_class = model_class.config_class
    config = config_class.from_dict(shrunken(config_class().to_dict(), layers) | OWN_SETTINGS.get(name, {}) | settings)
    with torch.device("meta"):
        size = sum(param.numel() for param in model_class(copy.deepcopy(config)).parameters())
    if size > 100e6:
        raise ValueError(f"It has {size:,} parameters.")
    torch.manual_seed(0)
    model = model_class(config).eval()
    with torch.no_grad():
        for param in model.parameters():
            if param.is_floating_point():
                param += 0.1 * torch.randn_like(param)
    return model


def example_rows():
    """Answers to one prompt, a row that needs a chain, and short rows."""
    generator = torch.Generator().manual_seed(0)
    prompt, *rests = (torch.randint(3, 99, (n,), generator=generator) for n in (20, 7, 5, 4, 40, 9, 6))
    answered = [{"input_ids": torch.cat([prompt, x]), "labels": F.pad(x, (20, 0), value=-100)} for x in rests[:3]]
    return answered + [{"input_ids": x, "labels": x} for x in rests[3:]]


def plain_log_probs(model, rows):
    """Those of each row's labels, from the plain model, one row at a time."""
    for row in rows:
        logits = model(input_ids=row["input_ids"][None], use_cache=False).logits[0, :-1]
        yield F.pad(-F.cross_entropy(logits, row["labels"][1:], reduction="none"), (1, 0))


def plain_step(model, rows):
    """The loss, and the gradients by name."""
    loss = -torch.cat(list(plain_log_probs(model, rows))).sum() / sum((row["labels"][1:] >= 0).sum() for row in rows)
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    grads = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    return loss.detach(), dict(zip(trained, grads, strict=True))


def assert_same_step(actual, expected):
    """Each gradient is compared at its own scale, unless it is only rounding beside the others."""
    torch.testing.assert_close(actual[0], expected[0], rtol=1e-5, atol=1e-5)
    floor = 1e-5 * max(grad.norm() for grad in expected[1].values())
    for name, grad in expected[1].items():
        error = (actual[1][name] - grad).norm()
        assert error <= 1e-3 * grad.norm() + floor, f"The gradient of {name} is off by {error / grad.norm():.2g}."


def gradients(case):
    loss, grads = case.pipe.value_and_grad(case.params, fp.pack(case.rows, max_tokens=24))
    assert_same_step((loss, case.pipe.gather(grads)), case.expected)


def assert_same_weights(actual, model):
    expected = model.state_dict()
    torch.testing.assert_close(actual, {name: expected[name] for name in actual}, rtol=0, atol=0)


def load(case):
    with tempfile.TemporaryDirectory() as folder:
        case.model.save_pretrained(folder)
        params = case.pipe.init({name: x.to("meta") for name, x in case.lm.params.items()}, folder)
        assert_same_weights(params, type(case.model).from_pretrained(folder))


def stored_tensors(folder):
    return {name: x for file in Path(folder).glob("*.safetensors") for name, x in load_file(file).items()}


def export(case):
    """The folder has the tensors that the model's own `save_pretrained` writes, and loads as that one does."""
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        case.lm.save_pretrained(case.pipe, case.params, ours)
        case.model.save_pretrained(theirs)
        torch.testing.assert_close(stored_tensors(ours), stored_tensors(theirs), rtol=0, atol=0)
        actual, expected = map(type(case.model).from_pretrained, (ours, theirs))
        assert_same_weights(actual.state_dict(), expected)


def plain_tokens(model, prompts, count, **options):
    """What `model.generate` adds to each prompt alone, greedily."""
    for prompt in prompts:
        ids = torch.as_tensor(prompt)[None]
        options |= {"attention_mask": torch.ones_like(ids), "max_new_tokens": count, "do_sample": False}
        yield model.generate(input_ids=ids, **options)[0, len(prompt) :].tolist()


@torch.no_grad()
def tokens_by_forward(model, prompt, count):
    """The same from the model's forward alone, without a cache."""
    ids, stop = prompt.tolist(), model.generation_config.eos_token_id
    for _ in range(count):
        ids.append(int(model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
        if ids[-1] in (stop if isinstance(stop, list) else [stop]):
            break
    return ids[len(prompt) :]


def tokens(case):
    """The longest prompt grows past the window. Where `generate` contradicts the model's own forward, that decides."""
    prompts = [case.rows[3]["input_ids"][:length] for length in (14, 3, 9)]
    actual = case.lm.generate(case.pipe, case.params, prompts, max_new_tokens=6)
    try:
        if actual == list(plain_tokens(case.model, prompts, 6, forced_eos_token_id=None)):
            return
        case.notes.append("Its own generate differs from its forward.")
    except Exception as error:
        case.notes.append(f"Its own generate raises {type(error).__name__}.")
    expected = [tokens_by_forward(case.model, prompt, 6) for prompt in prompts]
    assert actual == expected, f"The tokens are {actual}, not {expected}."


# Each takes the case, and raises AssertionError if a result is wrong.
CHECKS = {"gradients": gradients, "load": load, "export": export, "tokens": tokens}


def examine(name, checks, verbose):
    """The outcome, and what there is to say about it."""
    outcome, step = "not built", "plain model"
    try:
        with warnings.catch_warnings(action="ignore"):
            model, rows = tiny(name), example_rows()
            expected = plain_step(model, rows)
            if not expected[0].isfinite():
                raise ValueError("Its loss is not finite.")
        outcome, step = "refused", "causal_lm"
        with warnings.catch_warnings(record=True, action="always") as caught:
            lm = hf.causal_lm(model)
        with fp.local(2) as world, warnings.catch_warnings(action="ignore"):
            pipe = fp.Pipeline(lm.stages, fp.schedules.zbv(2, 4), world)
            case = SimpleNamespace(model=model, rows=rows, expected=expected, lm=lm, world=world, pipe=pipe)
            case.params, case.notes = pipe.shard(lm.params), []
            for step in checks:
                CHECKS[step](case)
    except Exception as error:
        if verbose:
            traceback.print_exc()
        is_wrong = outcome == "refused" and isinstance(error, AssertionError)
        return "WRONG" if is_wrong else outcome, f"{step}: {type(error).__name__}: {' '.join(str(error).split())[:200]}"
    prefix = f"{type(model).__name__}: "
    notes = [text.removeprefix(prefix) for x in caught if (text := str(x.message)).startswith(prefix)]
    return "right", " ".join(notes + case.notes)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="model types, which run even if they have a result; by default all")
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--results", type=Path, help="a JSON file that keeps the results")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no architecture after this long")
    parser.add_argument("--verbose", action="store_true", help="print tracebacks")
    options = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    end = time.monotonic() + options.seconds
    for name in options.names or [name for name in ARCHITECTURES if name not in results]:
        if time.monotonic() > end:
            break
        results[name] = examine(name, options.checks, options.verbose)
        print(f"{name:28}{results[name][0]:10}{results[name][1]}", flush=True)
        if options.results:
            options.results.write_text(json.dumps(results, indent=0))
    counts = Counter(outcome for outcome, _ in results.values())
    built = len(results) - counts["not built"]
    pieces = sum(outcome == "right" and "Rows run whole" not in note for outcome, note in results.values())
    print(f"{len(results)} of {len(ARCHITECTURES)}: {dict(counts)}.")
    print(f"{counts['right'] / max(built, 1):.1%} of those built are right, and {pieces} share prefixes.")
    raise SystemExit(counts["WRONG"] > 0)


if __name__ == "__main__":
    main()
