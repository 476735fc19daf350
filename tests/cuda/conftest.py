import pytest
import torch


@pytest.fixture(autouse=True, scope="session")
def _needs_cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, or `make test-cuda`")
