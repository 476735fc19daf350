"""Loading gives the stored values, as `load_state_dict` would, or says which of them it would lose."""

import math

import launch
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import fpipe as fp
from fpipe.checkpoint import initialise

X = torch.linspace(-1, 1, 8).view(2, 4)


@pytest.mark.parametrize(
    ("value", "stored", "dtype", "fits"),
    [
        (7e4, torch.float32, torch.float16, False),
        (-7e4, torch.bfloat16, torch.float16, False),
        (65519.0, torch.float32, torch.float16, True),
        (-math.inf, torch.float32, torch.float16, True),
        (1e39, torch.float64, torch.float32, False),
        (500.0, torch.float16, torch.float8_e4m3fn, False),
        (2**31, torch.int64, torch.int32, False),
        (2**31 - 1, torch.int64, torch.int32, True),
        (-1, torch.int8, torch.uint8, False),
        (2, torch.uint8, torch.bool, False),
        (1, torch.uint8, torch.bool, True),
    ],
)
def test_a_value_that_the_leafs_dtype_cannot_hold_is_refused(tmp_path, value, stored, dtype, fits):
    values, like = torch.tensor([0, value], dtype=stored), {"w": torch.empty(2, dtype=dtype, device="meta")}
    save_file({"w": values}, tmp_path / "model.safetensors")
    for source in (tmp_path, lambda path, tensor: values):
        if fits:
            assert torch.equal(initialise(like, source)["w"], values.to(dtype))
        else:
            with pytest.raises(fp.Error, match=f"'w'.*{dtype} cannot hold"):
                initialise(like, source)


def loss_fn(module, x):
    return fp.Sum(module(x).square().sum())


def pipeline(module, world, **options):
    split = fp.from_module(module, loss_fn, X)
    return split, fp.Pipeline(split.stages, fp.schedules.gpipe(2, 1), world, **options)


def plain(layer=nn.Linear):
    return nn.Sequential(nn.Linear(4, 4), layer(4, 4))


class Transposed(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *arguments):
        state[prefix + "weight"] = state[prefix + "weight"].T
        super()._load_from_state_dict(state, prefix, *arguments)


class Legacy(nn.Sequential):
    def load_state_dict(self, state, **options):
        return super().load_state_dict({name: 2 * x for name, x in state.items()}, **options)


def swapped():
    def swap(module, state, *_):
        state["0.bias"], state["1.bias"] = state["1.bias"], state["0.bias"]

    (module := plain()).register_load_state_dict_pre_hook(swap)
    return module


def clamped():
    def clamp(*_):
        module[1].weight.data.clamp_(min=0)

    (module := plain())[1].register_load_state_dict_post_hook(clamp)
    return module


def normed():
    """torch's hook renames the tensors of its earlier weight norm."""
    return plain(lambda *sizes: nn.utils.parametrizations.weight_norm(nn.Linear(*sizes)))


def load_with_hooks(world, folder):
    for make in (lambda: plain(Transposed), lambda: Legacy(*plain()), swapped, clamped, normed):
        torch.manual_seed(0)
        stored, expected, module = plain().state_dict(), make(), make()
        if make is normed:
            stored |= {"1.weight_v": stored.pop("1.weight"), "1.weight_g": torch.rand(4, 1)}
        save_file(stored, file := folder / f"{world.process}.safetensors")
        expected.load_state_dict(stored)
        before = {name: x.clone() for name, x in module.state_dict().items()}
        split, pipe = pipeline(module, world, sharded=True)
        params = pipe.init({name: x.to("meta") for name, x in split.params.items()}, file)
        torch.testing.assert_close(pipe.gather(params), dict(expected.state_dict()), rtol=0, atol=0)
        torch.testing.assert_close(dict(module.state_dict()), before, rtol=0, atol=0)
    save_file(stored | {"0.bias": torch.tensor([0, 0, 0, 1e5])}, file)  # which only one process reads
    with pytest.raises(fp.Error, match="cannot hold"):
        pipe.init({name: x.half() for name, x in split.params.items()}, file)


@pytest.mark.multiprocess
def test_init_runs_the_modules_loading_code(tmp_path):
    with fp.local(2) as world:
        load_with_hooks(world, tmp_path)
    launch.job(4).run(load_with_hooks, tmp_path, replicas=2)


class Gained(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.gain, self.offset = 1.0, torch.zeros(4)
        self.register_buffer("table", torch.linspace(0.1, 1, 4), persistent=False)

    def forward(self, x):
        return super().forward(x) * self.gain * self.table + self.offset


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda layer: setattr(layer, "gain", layer.bias[0].item()), "attribute '1.gain'"),
        (lambda layer: layer.offset.copy_(layer.bias), "attribute '1.offset'"),
        (lambda layer: layer.table.copy_(layer.bias), "buffer '1.table'.*not persistent"),
    ],
)
def test_loading_code_that_sets_more_than_leaves_is_refused(tmp_path, change, message):
    module = plain(Gained)
    module[1].register_load_state_dict_post_hook(lambda layer, _: [change(layer)].clear())
    save_file(plain().state_dict(), tmp_path / "model.safetensors")
    before = module(X)
    with fp.local(2) as world:
        split, pipe = pipeline(module, world)
        with pytest.raises(fp.Error, match=message):
            pipe.init(split.params, tmp_path)
    assert torch.equal(module(X), before)


def test_loading_code_may_reset_an_attribute_to_what_it_is(tmp_path):
    module, stored = plain(), dict(plain().state_dict())
    module[1].cache = {"sizes": [4]}
    module[1].register_load_state_dict_post_hook(lambda layer, _: setattr(layer, "cache", {"sizes": [4]}))
    save_file(stored, tmp_path / "model.safetensors")
    with fp.local(2) as world:
        split, pipe = pipeline(module, world)
        torch.testing.assert_close(pipe.init(split.params, tmp_path), stored)


def store(tree, folder):
    save_file(tree, folder / "model.safetensors")
    fp.save(folder, tree)


def test_stored_values_of_a_buffer_that_is_not_persistent_must_be_its_own(tmp_path):
    module, stored = plain(Gained), dict(plain().state_dict())
    with fp.local(2) as world:
        split, pipe = pipeline(module, world)
        for read in (lambda: pipe.init(split.params, tmp_path), lambda: pipe.load(tmp_path, split.params)):
            store(stored | {"1.table": module[1].table.half()}, tmp_path)
            torch.testing.assert_close(read(), stored)
            store(stored | {"1.table": module[1].table * 1.001}, tmp_path)
            with pytest.raises(fp.Error, match=r"buffer '1.table'.*not persistent"):
                read()
        torch.testing.assert_close(pipe.init(split.params, tmp_path, ignore="*.table"), stored)


@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize(
    ("paths", "twin"),
    [
        (["gain", ("gain", "b")], "other"),
        (["gain", ("gain", "b")], "b.gain"),
        (["gain", ("gain", "b.w")], "b.gain"),
        ([("gain", "gain"), "b"], "other"),
    ],
)
def test_stages_that_tie_a_vector_refuse_files_that_do_not(tmp_path, paths, twin, shape):
    like = {"gain": torch.ones(shape), "b.w": torch.eye(2)}
    with fp.local(2) as world:
        pipe = fp.Pipeline([fp.Stage(print, each) for each in paths], fp.schedules.gpipe(2, 1), world)
        for read in (lambda: pipe.init(like, tmp_path), lambda: pipe.load(tmp_path, like)):
            store(like | {twin: torch.ones(shape), "step": torch.full(shape, 7)}, tmp_path)
            torch.testing.assert_close(read(), like)
            store(like | {twin: torch.zeros(shape)}, tmp_path)
            with pytest.raises(fp.Error, match=f"'gain' is tied here.*'{twin}'"):
                read()
