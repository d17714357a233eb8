import pytest
import torch

from advfast import native
from advfast.retrieval import backend, index, packing

# "triton+cuda" runs the CUDA kernel's own tasks; "triton" is an install without the CUDA module.
DEVICE_BACKENDS = ("triton+cuda", "triton")


@pytest.fixture(params=[*native.LEVELS, *DEVICE_BACKENDS])
def put(request, use_simd, monkeypatch):
    """A function that turns a NumPy array into the input that reaches one backend."""
    if request.param in native.LEVELS:
        use_simd(request.param)
        return lambda array: array

    pytest.importorskip("triton")
    from advfast.retrieval.device import Device

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if request.param == "triton":
        walk = None
    elif device.type == "cuda":
        walk = pytest.importorskip("advfast._cuda").hamming_walk
    else:
        walk = native.extension.hamming_walk
    chosen = Device(device, walk)
    for module in (index, packing):
        monkeypatch.setattr(
            module, "backend_of", lambda array: chosen if torch.is_tensor(array) else backend.HOST
        )
    return lambda array: torch.tensor(array, device=device)


@pytest.fixture
def use_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
