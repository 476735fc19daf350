"""The parts that choose their kernels by device: the optimizer, jit's modes and checkpoints."""

import pytest
import test_jit
import test_optim
import test_storage
import torch
from gpus import gpus, needs_hardware
from optree import tree_map

import fpipe as fp
from fpipe import checkpoint
from fpipe.jit import modes


@pytest.mark.parametrize(("cls", "options"), test_optim.ELEMENTWISE)
def test_the_optimizer_follows_torch(cls, options):
    def reference(start):
        return test_optim.reference(lambda p: cls(p.values(), lr=0.05, **options), start, grads)

    optimizer = fp.optim.from_torch(cls, 0.05, **options)
    start, *grads = (tree_map(torch.Tensor.cuda, test_optim.tree(seed)) for seed in range(4))
    torch.testing.assert_close(test_optim.run(optimizer, start, grads)[0], reference(start))
    start = test_optim.cast(start, torch.bfloat16)
    masters = test_optim.run(optimizer, start, grads)[1]["masters"]
    torch.testing.assert_close(masters, reference(test_optim.cast(start, torch.float32)))


def muon_on_shards(world, folder):
    return tree_map(torch.Tensor.cpu, test_optim.update_shards(world, torch.optim.Muon, torch.float32, True, folder)[1])


def test_muon_on_shards_equals_muon_on_whole_leaves(tmp_path):
    with fp.local(2, device="cuda") as world:
        expected = muon_on_shards(world, tmp_path)
    torch.testing.assert_close(gpus(4).run(muon_on_shards, tmp_path, replicas=2), [expected] * 4)


@pytest.mark.parametrize("mode", [True, *(pytest.param(m, marks=needs_hardware) for m in modes.MODES if m is not True)])
def test_each_mode_of_jit_gives_the_eager_results(mode):
    actual, expected = (test_jit.in_flight(option, "cuda") for option in (mode, False))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    x, params = test_jit.trainable(test_jit.randn(4, 64, 64, device="cuda")), test_jit.block_params(64, device="cuda")
    test_jit.check(test_jit.block, params, x, mode=mode, rounds=3, rtol=1e-3, atol=1e-3)


def test_a_save_in_the_background_is_a_snapshot_of_the_device(tmp_path):
    with fp.local(1, device="cuda") as world:
        pipe = fp.Pipeline([fp.Stage(print, ["w", "base"])], fp.schedules.gpipe(1, 1), world, frozen=["base"])
        params = pipe.shard({"w": torch.arange(15.0).view(5, 3).T, "base": torch.arange(4.0)})
        pipe.save(tmp_path, params, omit_frozen=True, background=True)
        params["w"].zero_()
        assert pipe.load(tmp_path, params)["w"].T.flatten().tolist() == list(range(15))


def test_a_checkpoint_comes_back_to_the_device(tmp_path):
    tree = {"w": torch.randn(5, 3, device="cuda")}
    fp.save(tmp_path, tree)
    test_storage.assert_same(fp.load(tmp_path, tree), tree)
    with fp.local(1, device="cuda") as world:
        test_storage.assert_same(checkpoint.load(tmp_path, test_storage.on_meta(tree), world), tree)
