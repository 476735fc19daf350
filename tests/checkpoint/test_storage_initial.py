"""Each rank makes or reads only its own leaves, and their values depend on no layout."""

import json
import random

import pytest
import torch
from safetensors.torch import save_file
from test_storage import assert_same, on_meta, random_layout

from fpipe.checkpoint import initialise
from fpipe.core.leaves import Elsewhere, Shard
from fpipe.errors import Error

WEIGHTS = {"a.w": torch.randn(6, 5, 3), "a.b": torch.randn(5), "gain": torch.randn(()), "ids": torch.arange(7)}
SHAPES = on_meta(WEIGHTS)


def normal(path, tensor):
    return tensor.normal_() if tensor.is_floating_point() else torch.randint(100, tensor.shape)


@pytest.fixture
def folder(tmp_path):
    """A model in two files with an index, as transformers saves it, beside a file that is not a part of it."""
    places = {name: f"model-0000{at % 2 + 1}-of-00002.safetensors" for at, name in enumerate(WEIGHTS)}
    for file in places.values():
        save_file({name: x for name, x in WEIGHTS.items() if places[name] == file}, tmp_path / file, {"format": "pt"})
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    save_file({"a.b": torch.zeros(5)}, tmp_path / "consolidated.safetensors")
    return tmp_path


@pytest.mark.parametrize("seed", range(6))
def test_values_depend_on_neither_cut_nor_sharding(folder, seed):
    for source, whole in [(folder, WEIGHTS), (normal, initialise(SHAPES, normal, 3))]:
        for mine in random_layout(whole, random.Random(seed)):
            found = initialise(on_meta(mine), source, 3)
            assert_same(found, mine)
            assert all(x.data.untyped_storage().nbytes() == x.data.nbytes for x in found.values() if type(x) is Shard)


def test_each_path_and_key_has_its_own_stream_and_the_callers_is_untouched():
    shapes, before = {"a": SHAPES["a.w"], "b": SHAPES["a.w"]}, torch.get_rng_state()
    drawn = [x for key in (0, 1) for x in initialise(shapes, normal, key).values()]
    assert torch.equal(torch.get_rng_state(), before)
    assert len({x.sum().item() for x in drawn}) == 4
    assert 0.8 < torch.stack(drawn).std() < 1.2


def test_only_own_leaves_are_made():
    asked = []
    like = {"mine": SHAPES["a.b"], "theirs": Elsewhere(), "bias": None, "eps": 0.1}
    found = initialise(like, lambda path, tensor: asked.append(path) or tensor.fill_(2)[0].zero_())
    assert asked == ["mine"]
    assert_same(found, like | {"mine": torch.tensor([0.0, 2, 2, 2, 2])})


def test_files_are_converted_renamed_and_completed(folder):
    like = {"base": {"a": {"w": SHAPES["a.w"].bfloat16()}}, "head": SHAPES["a.b"]}
    found = initialise(like, [str(folder), normal], rename=lambda name: "base." + name, ignore=["a.b", "[gi]*"])
    assert_same(found, {"base": {"a": {"w": WEIGHTS["a.w"].bfloat16()}}, **initialise({"head": like["head"]}, normal)})
    assert_same(initialise(SHAPES, list(folder.glob("model-*"))), WEIGHTS)


@pytest.mark.parametrize(
    ("like", "source", "message"),
    [
        ({"base.a.w": SHAPES["a.w"]}, lambda at: at, "'base.a.w' is missing. The nearest match is 'a.w'"),
        ({"base.a.w": SHAPES["a.w"]}, lambda at: [at, normal], "`rename`"),
        ({"a.b": SHAPES["a.w"]}, lambda at: at, r"'a.b' in .*model-00002.* is torch.float32 \(5,\)"),
        ({"ids": SHAPES["ids"].float()}, lambda at: at, "'ids' in .* is torch.int64"),
        (SHAPES, lambda at: list(at.glob("*.safetensors")), "give 'a.b'"),
        (SHAPES | {"a.b": None}, lambda at: at, "is a tensor, and 'a.b' is None here"),
        (SHAPES, lambda at: at / "absent", "absent: No such file"),
        (SHAPES, lambda at: at.parent, "has no safetensors files"),
        (SHAPES, lambda at: __file__, "not a safetensors file"),
        (SHAPES, lambda at: WEIGHTS, "The source must be"),
        (SHAPES, lambda at: lambda path, x: x.normal_() if x.ndim > 1 else None, "left elements of 'a.b' unset"),
        (SHAPES, lambda at: lambda path, x: torch.ones(1), r"gave 'a.b' the shape \(1,\)"),
    ],
)
def test_a_source_that_does_not_fit_is_named(folder, like, source, message):
    with pytest.raises(Error, match=message):
        initialise(like, source(folder))
