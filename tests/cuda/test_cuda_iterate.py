"""`pipe.iterate` over NCCL."""

import torch
from gpus import gpus
from test_iterate import EXPECTED, failures_and_then_a_result
from torch.utils._pytree import tree_map


def on_host(world):
    messages, outputs = failures_and_then_a_result(world)
    return messages, tree_map(lambda x: (x.is_cuda, x.cpu()), outputs)


def test_failures_and_then_a_plain_loop():
    for messages, outputs in gpus(2).run(on_host):
        assert all("the third round" in message for message in messages[:3]) and "cannot travel" in messages[3]
        torch.testing.assert_close(outputs, tree_map(lambda x: (True, x), EXPECTED), atol=1e-4, rtol=1e-4)
