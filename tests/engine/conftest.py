import pytest
import torch

from advfast.engine.region import Region
from advfast.native import extension


@pytest.fixture(params=["avx2", "avx512", "avx512 bf16"])
def dtype(request, use_simd, monkeypatch):
    """Holds the layers at one level, and fails if a region leaves its work to torch."""
    use_simd(request.param.split()[0])
    if not extension.has_layers("bf16" in request.param):
        pytest.skip("this CPU runs torch's layers")
    choose = Region._passes
    monkeypatch.setattr(Region, "_passes", lambda *args: choose(*args) or pytest.fail("fell back"))
    return torch.bfloat16 if "bf16" in request.param else torch.float32


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
