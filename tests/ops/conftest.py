import pytest
import torch

from advfast.native import LEVELS
from advfast.ops import use_backend

GPU = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(params=["reference", *LEVELS, "triton"])
def device(request, use_simd):
    """Holds the ops on one backend, and gives the device that it runs on."""
    name = request.param
    if name == "triton":
        pytest.importorskip("triton")
    if name in LEVELS:
        use_simd(name)
    with use_backend("cpp" if name in LEVELS else name):
        yield GPU if name == "triton" else "cpu"


@pytest.fixture(params=sorted({"cpu", GPU}))
def real_device(request):
    """Each device, on the backend that users get."""
    return request.param
