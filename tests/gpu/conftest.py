import pytest
import torch


@pytest.fixture
def as_on_a_gpu(use_simd):
    """The CPU runs networks on torch's layers, and a GPU repeats its results where it can."""
    use_simd("portable")
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield
