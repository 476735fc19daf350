"""The base of fpipe's own autograd functions."""

import torch


class LinearFunction(torch.autograd.Function):
    """A function that is trusted like one of torch's operators: the audit does not probe it, and jit traces through it.

    Its forward and backward must be pure, and depend only on their arguments. The backward must be linear in its
    cotangents, draw no random numbers, and change neither them nor the saved tensors.
    """
