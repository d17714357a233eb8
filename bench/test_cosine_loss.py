import pytest
import torch

from advfast.ops import cosine_loss
from bench import plain

CASES = {
    "advfast": lambda: cosine_loss,
    "eager": lambda: plain.cosine_loss,
    "compile": lambda: plain.compiled(plain.cosine_loss),
}


@pytest.mark.parametrize("name", CASES)
def test_cosine_loss(measure, device, name):
    work = plain.forward_and_backward(CASES[name](), torch.randn(48, 1000, device=device), 24)
    measure("cosine_loss 48×1000", name, work)
