"""A plan's bytes, beside the peaks of torch's CUDA allocator."""

import pytest
import torch
from budgets import peaks
from gpus import gpus


@pytest.mark.parametrize(("room", "replicas"), [(1, 1), (1.02, 2)])
def test_the_allocators_peak_is_within_the_budget_and_near_the_plans_figure(room, replicas):
    for found in gpus(2).run(peaks, room, torch.float32, True, replicas > 1, replicas=replicas):
        found.check()
