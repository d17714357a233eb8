import os
from pathlib import Path

import pytest
import torch

from advfast import native

# Triton reads this when a kernel is defined, so it is set before any is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("ADVFAST_DATA"):
        pytest.skip("ADVFAST_DATA is not set")
    return Path(os.environ["ADVFAST_DATA"])


@pytest.fixture
def use_simd():
    """A function that holds the CPU kernels at one level until the test ends."""
    before = native.simd_level()

    def use(level):
        native.cap_simd(level)
        if native.simd_level() != level:
            pytest.skip(f"this CPU has no {level}")

    yield use
    native.cap_simd(before)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
