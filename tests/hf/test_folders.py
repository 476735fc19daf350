"""`pipe.init` gives what `from_pretrained` gives, and `save_pretrained` writes what that reads."""

import copy
import json
import os
import shutil

import optree
import peft
import pytest
import torch
import transformers
from architectures import assert_same_weights, stored_tensors, tiny
from kills import contents, states_left_by
from launch import job
from safetensors.torch import save_file
from torch import nn

import fpipe as fp
from fpipe import hf

pytestmark = pytest.mark.slow

IDS = torch.arange(3, 9)[None]


def small(name, **settings):
    return tiny(name, layers=2, **settings)


def empty(model):
    with fp.meta_parameters():
        return type(model)(copy.deepcopy(model.config)).eval()


def pipeline(model, world, cut="*.layers.1", run=lambda model, ids: model(ids)):
    split = fp.from_module(model, lambda model, ids: fp.Sum(run(model, ids).logits.sum()), IDS, cuts=cut)
    return split.params, fp.Pipeline(split.stages, fp.schedules.gpipe(2, 1), world)


def assert_same_folders(actual, expected):
    torch.testing.assert_close(stored_tensors(actual), stored_tensors(expected), rtol=0, atol=0)


@pytest.fixture
def world():
    with fp.local(2) as world:
        yield world


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model, folder = small("llama", tie_word_embeddings=True), tmp_path_factory.mktemp("llama")
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(folder)
    tokenizer = transformers.GPT2Tokenizer(vocab={"a": 0, "b": 1, "<|endoftext|>": 2}, merges=[])
    tokenizer.save_pretrained(folder)
    return model, folder


@pytest.mark.parametrize("name", ["mixtral", "gpt_neox"])  # fused experts, and a renamed head
def test_converted_weights_go_in_and_out(name, world, tmp_path):
    model = small(name)
    model.save_pretrained(tmp_path / "source", max_shard_size="50KB")
    assert stored_tensors(tmp_path / "source").keys() != model.state_dict().keys()
    shapes, pipe = pipeline(bare := empty(model), world)
    assert_same_weights(params := pipe.init(shapes, tmp_path / "source"), model)
    hf.save_pretrained(pipe, params, tmp_path / "out", bare)
    assert_same_folders(tmp_path / "out", tmp_path / "source")
    assert_same_weights(params, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"))


def test_sixteen_bits_leave_in_float32_what_from_pretrained_does(world, tmp_path):
    small("glm4_moe").save_pretrained(tmp_path)
    lm = hf.causal_lm(tmp_path, dtype=torch.bfloat16)
    params = lm.load(fp.Pipeline(lm.stages, fp.schedules.gpipe(2, 1), world))
    assert {x.dtype for x in params.values()} == {torch.bfloat16, torch.float32}
    assert_same_weights(params, transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16))


def test_a_model_within_a_module_takes_a_base_models_folder(llama, world, tmp_path):
    model, _ = llama
    model.model.save_pretrained(tmp_path)
    shapes, pipe = pipeline(nn.ModuleDict({"lm": empty(model)}), world, "lm.model.layers.1", lambda x, ids: x.lm(ids))
    assert_same_weights(pipe.init(shapes, tmp_path, rename="lm.{}".format), nn.ModuleDict({"lm": model}))


def test_a_config_may_name_the_weights(llama, world, tmp_path):
    model, source = llama
    shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    weights = {name: x + 1 for name, x in stored_tensors(source).items()}
    save_file(weights, tmp_path / "tuned.safetensors")
    config = json.loads((source / "config.json").read_text()) | {"transformers_weights": "tuned.safetensors"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    shapes, pipe = pipeline(empty(model), world)
    assert_same_weights(pipe.init(shapes, tmp_path), transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


def test_an_export_replaces_only_the_model_and_only_once_it_is_whole(llama, world, tmp_path, monkeypatch):
    model, source = llama
    lm = hf.causal_lm(source)
    pipe = fp.Pipeline(lm.stages, fp.schedules.gpipe(2, 1), world)
    params = {name: x + 1 for name, x in lm.load(pipe).items()}
    model.save_pretrained(tmp_path)
    save_file({"own": torch.ones(1)}, tmp_path / "value_head.safetensors")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}

    def full_disk(tensors, file, metadata):
        if "00002" in file.name:
            raise OSError("No space left on device")
        save_file(tensors, file, metadata)

    with monkeypatch.context() as patch:
        patch.setattr(hf.export, "save_file", full_disk)
        patch.setattr(hf.shards, "FILE_BYTES", 1)
        for folder in (tmp_path, tmp_path / "new"):
            with pytest.raises(fp.Error, match="No space left"):
                lm.save_pretrained(pipe, params, folder)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
    for _ in range(2):
        lm.save_pretrained(pipe, params, tmp_path)
    assert_same_weights(params, loaded := transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    shards = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"].values()
    assert {file.name for file in tmp_path.glob("*.safetensors")} == {*shards, "value_head.safetensors"}
    assert loaded.generation_config.max_new_tokens == 7
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)("ba").input_ids == [1, 0]


def test_the_files_that_the_old_index_names_go(llama, world, tmp_path):
    model, source = llama
    shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    old = (tmp_path / "model.safetensors").rename(tmp_path / "model-00001-of-000001.safetensors")
    index = {"weight_map": dict.fromkeys(stored_tensors(source), old.name)}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    shapes, pipe = pipeline(model, world)
    hf.save_pretrained(pipe, pipe.shard(shapes), tmp_path, model)
    assert not old.exists()
    assert_same_folders(tmp_path, source)


def test_a_killed_export_leaves_the_old_model_or_the_new(llama, world, tmp_path, monkeypatch):
    """The old one has one file of weights, which `from_pretrained` prefers to an index, and another config."""
    (new, source), old = llama, tiny("llama", layers=1)
    old.save_pretrained(folder := tmp_path / "model")
    monkeypatch.chdir(folder)
    lm = hf.causal_lm(source)
    pipe = fp.Pipeline(lm.stages, fp.schedules.gpipe(2, 1), world)
    params, before = lm.load(pipe), contents(folder)
    states = states_left_by(lambda: lm.save_pretrained(pipe, params, "."), folder, tmp_path / "states")
    assert all(contents(state) in (before, contents(folder)) for state in states)
    switch = [contents(state) == before for state in states].index(False)
    for state, model in zip(states[switch - 1 :], [old, new], strict=False):
        assert (state / "config.json").is_symlink()
        assert_same_weights(model.state_dict(), loaded := transformers.AutoModelForCausalLM.from_pretrained(state))
        assert loaded.generation_config.max_new_tokens == model.generation_config.max_new_tokens
    assert_same_weights(pipe.init(lm.params, states[switch]), new)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    "settings", [{"use_dora": True, "modules_to_save": ["lm_head"]}, {"init_lora_weights": "olora"}]
)
def test_new_adapters_start_as_pefts_do(settings, llama, world):
    model, source = llama
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], **settings)
    with fp.meta_parameters():
        tuned = peft.get_peft_model(empty(model), copy.deepcopy(config))
    shapes, pipe = pipeline(tuned, world, "*.*.*.layers.1")
    params, expected = pipe.init(shapes, source), peft.get_peft_model(copy.deepcopy(model), config).state_dict()
    for name, x in params.items():
        if "lora_A" in name and config.init_lora_weights is True:  # uniform, within 1 / sqrt(inputs)
            assert 0.8 < x.abs().max() * x.shape[1] ** 0.5 <= 1
        else:
            torch.testing.assert_close(x, expected[name])


def adapter_and_model(world, source, folder):
    """Returns the new adapters, and exports them and the plain model, each with one added to every weight."""
    plain = hf.causal_lm(source)
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], task_type="CAUSAL_LM")
    torch.manual_seed(world.process)
    for name, lm in [
        ("model", plain),
        ("adapter", hf.causal_lm(peft.get_peft_model(copy.deepcopy(plain.model), config))),
    ]:
        pipe = fp.Pipeline(lm.stages, fp.schedules.gpipe(world.size, 1), world, sharded=world.replicas > 1)
        params = lm.load(pipe)
        lm.save_pretrained(pipe, optree.tree_map(lambda x: x + 1, params), folder / name)
    return {name: x for name, x in pipe.gather(params).items() if "lora" in name}


@pytest.mark.multiprocess
@pytest.mark.parametrize("replicas", [1, 2])
def test_real_processes_load_and_export(replicas, llama, world, tmp_path):
    model, source = llama
    adapters = job(2).run(adapter_and_model, source, tmp_path, replicas=replicas)[0]
    torch.testing.assert_close(adapters, adapter_and_model(world, source, tmp_path / "local"), rtol=0, atol=0)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert_same_weights({name: x + 1 for name, x in model.state_dict().items()}, exported)
    tuned = peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path / "adapter")
    assert_same_weights({name: x + 1 for name, x in adapters.items()}, tuned)
    lm = hf.causal_lm(tmp_path / "adapter")
    assert {name for name, x in lm.model.named_parameters() if x.requires_grad} == adapters.keys()
    assert_same_weights(lm.load(fp.Pipeline(lm.stages, fp.schedules.gpipe(2, 1), world)), tuned)


def test_an_adapter_in_the_folder_of_its_base_model(llama, world, tmp_path):
    shutil.copytree(llama[1], tmp_path, dirs_exist_ok=True)
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    tuned = peft.get_peft_model(base, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    tuned.save_pretrained(tmp_path)
    lm = hf.causal_lm(tmp_path)
    assert_same_weights(lm.load(fp.Pipeline(lm.stages, fp.schedules.gpipe(2, 1), world)), tuned)


def export_in_small_files(world, source, folder, is_shared):
    """Returns the names in each file that this process has written, and those that it holds."""
    lm, written = hf.causal_lm(source), []
    pipe = fp.Pipeline(lm.stages, fp.schedules.gpipe(world.size, 1), world)
    params = lm.load(pipe)

    def watched(tensors, file, metadata):
        written.append(set(tensors))
        save_file(tensors, file, metadata)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hf.shards, "FILE_BYTES", 1)
        patch.setattr(hf.export, "save_file", watched)
        if world.process and not is_shared:
            patch.setattr(os, "access", lambda *_: False)
        lm.save_pretrained(pipe, params, folder)
    return written, {name for name, x in params.items() if isinstance(x, torch.Tensor)}


@pytest.mark.multiprocess
@pytest.mark.parametrize("is_shared", [True, False])
def test_processes_that_see_the_folder_write_their_own_layers(is_shared, llama, tmp_path):
    _, source = llama
    (first, _), (second, held) = job(2).run(export_in_small_files, source, tmp_path, is_shared)
    assert_same_folders(tmp_path, source)
    assert len(first) + len(second) == 3  # two blocks, and the rest
    assert bool(second) == is_shared and all(names <= held for names in second)


def test_mistakes_are_named(llama, world, tmp_path):
    model, source = llama
    peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(target_modules=["k_proj"])).save_pretrained(tmp_path)
    other = peft.get_peft_model(empty(model), peft.LoraConfig(target_modules=["q_proj"]))
    shapes, pipe = pipeline(other, world, "*.*.*.layers.1")
    with pytest.raises(fp.Error, match=r"no place for .*k_proj\.lora_A"):
        pipe.init(shapes, [source, tmp_path])
    shapes, pipe = pipeline(model, world)
    with pytest.raises(fp.Error, match="It has an adapter"):
        hf.save_pretrained(pipe, pipe.shard(shapes), tmp_path, model)
    with pytest.raises(fp.Error, match="The parameters lack"):
        hf.save_pretrained(pipe, {}, tmp_path / "new", model)
    with pytest.raises(fp.Error, match="is on the meta device"):
        hf.save_pretrained(pipe, pipeline(empty(model), world)[0], tmp_path / "new", model)
    assert not (tmp_path / "new").exists()
