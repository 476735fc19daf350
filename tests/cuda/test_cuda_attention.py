"""`attention` on the device. The stand-in lacks the fused kernels, so there only their host code runs, dry."""

import os
import subprocess
import sys

import pytest
import test_attention
import torch
from gpus import needs_standin
from test_attention import CASES
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 1e-4), (torch.float16, 1e-2)])
def test_pieces_equal_dense_attention(name, dtype, tolerance):
    test_attention.check(name, tolerance, dtype=dtype, device="cuda")


def kernels_used(name, dtype):
    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args, kwargs=None):
            names.add(func.name().removeprefix("aten::_scaled_dot_product_"))
            return func(*args, **kwargs or {})

    names, (sizes, options) = set(), CASES[name]
    pieces = test_attention.operands(sizes, dtype, "cuda")
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        _, past = test_attention.attention(*pieces[0], **options)
        with Names():
            out, _ = test_attention.attention(*pieces[1], tuple((k.detach(), v.detach()) for k, v in past), **options)
            torch.autograd.grad(out.sum(), pieces[1])
    return {name for name in names if "attention" in name or "softmax" in name}


@needs_standin
def test_the_fused_kernels_are_chosen_and_accept_their_arguments():
    environment = os.environ | {"STANDIN_DRY": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    torch.autograd.set_multithreading_enabled(False)  # A thread that lets go of the mode while Python exits aborts it.
    flash, efficient = ({f"{kernel}_attention", f"{kernel}_attention_backward"} for kernel in ("flash", "efficient"))
    assert kernels_used("a parent of one row", torch.bfloat16) == flash
    assert kernels_used("a parent of one row", torch.float32) == efficient
    assert kernels_used("short window", torch.bfloat16) == flash | efficient  # Only the second takes a mask.
