"""The head in blocks and in slices on the device."""

import warnings

import pytest
import test_head
import torch
from gpus import gpus
from test_head import BOTH, small_blocks  # noqa: F401
from torch.utils._pytree import tree_map

import fpipe as fp


@BOTH
@pytest.mark.parametrize("trained", [(0, 1, 2), (0,)])
def test_autocast(head, trained):
    test_head.check_16_bits(head, torch.bfloat16, True, trained, "cuda")


@pytest.mark.parametrize("slices", [False, True])
@pytest.mark.parametrize("jit", [False, True])
def test_pipelines(slices, jit):
    with fp.local(2, device="cuda") as world:
        test_head.check_pipeline(world, slices, jit=jit)


def synchronisations(world, slices, microbatches, device):
    stages, params, batch, _ = test_head.model(slices)
    pipe = fp.Pipeline(stages, fp.schedules.zb_h1(2, microbatches), world)
    params, batch = pipe.shard(params), {name: x[2:].to(device) for name, x in batch.items()}
    pipe.value_and_grad(params, batch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        pipe.value_and_grad(params, batch)
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("slices", [False, True])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_no_microbatch_waits_for_the_device(slices, device):
    assert gpus(2).run(synchronisations, slices, 2, device) == gpus(2).run(synchronisations, slices, 6, device)


def test_labels_from_the_host_are_read_there(monkeypatch):
    stages, params, batch, _ = test_head.model(False)
    stages[-1] = fp.Stage(lambda w, h, batch: fp.layers.cross_entropy(h[:, :-1], w, batch["labels"][:, 1:]), "wte")
    params.pop("bias")
    rows, products = [], test_head.blocks._products
    with fp.local(1, device="cuda") as world:
        pipe = fp.Pipeline(stages, fp.schedules.gpipe(1, 2), world)
        pipe.apply(params := pipe.shard(params), batch)
        monkeypatch.setattr(test_head.blocks, "_products", lambda *args: rows.append(len(args[2])) or products(*args))
        pipe.apply(params, batch)
        assert sum(rows) == (batch["labels"][:, 1:] != -100).sum()
        with pytest.raises(fp.Error, match="label 99 is outside"):
            pipe.apply(params, batch | {"labels": batch["labels"].clamp(min=99)})


@pytest.mark.parametrize("slices", [False, True])
def test_sequential(slices):
    stages, params, batch, expected = test_head.model(slices)
    test_head.close(fp.sequential(stages, tree_map(torch.Tensor.cuda, params), batch, microbatches=2), expected)
