"""The checks of jit's traces on a GPU."""

import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from gpus import gpus
from test_jit_checks import Reverse, Slots, problem

import fpipe as fp

READERS = {
    "dry run": lambda h, settings: F.dropout(h) * settings.scale,
    "watched call": lambda h, settings: Reverse.apply(F.dropout(h), settings),
}


def annealed(world, name, remat, dtype, jit):
    """The results of four steps, and how often the last of them synchronised."""
    settings, results = Slots(), []
    stages, params, batch = problem(lambda h: READERS[name](h, settings), remat=remat)
    pipe = fp.Pipeline(stages, fp.schedules.zbv(2, 4), world, jit=jit)
    params = pipe.shard(params)
    for settings.scale in 1.0, 1.0, 2.0, 2.0:
        with warnings.catch_warnings(record=True) as caught, torch.autocast("cuda", dtype) if dtype else nullcontext():
            warnings.simplefilter("always")
            warnings.filterwarnings("error", "jit runs stage")
            torch.cuda.set_sync_debug_mode("warn")
            loss, grads = pipe.value_and_grad(params, batch, key=0)
            torch.cuda.set_sync_debug_mode("default")
        results.append([tensor.cpu() for tensor in (loss, *grads) if torch.is_tensor(tensor)])
    return results, sum("called a synchronizing" in str(warning.message) for warning in caught)


def traced_and_eager(world, *options):
    (found, waits), (expected, eager_waits) = (annealed(world, *options, jit) for jit in (True, False))
    torch.testing.assert_close(found, expected)
    assert waits == eager_waits


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize(("remat", "dtype"), [(False, None), (True, torch.bfloat16)])
def test_a_changed_value_is_seen_and_a_check_does_not_synchronise(name, remat, dtype):
    gpus(2).run(traced_and_eager, name, remat, dtype)
