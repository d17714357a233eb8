import pytest
import torch

from advfast.errors import InputError
from advfast.ops.quantise import quantise


@pytest.mark.parametrize(("eps", "levels"), [(16 / 255, 16), (1 / 255, 1), (0.03, 7), (1, 255)])
def test_every_level_reaches_the_budget_and_no_further(eps, levels):
    origin = torch.arange(256)
    for sign in (1, -1):
        pixels = quantise(origin / 255 + sign * eps, origin / 255, eps)
        assert torch.equal(pixels.long(), (origin + sign * levels).clamp(0, 255))


def test_refusals():
    with pytest.raises(InputError, match="below 1/255"):
        quantise(torch.zeros(1), torch.zeros(1), 0.003)
    with pytest.raises(FloatingPointError):
        quantise(torch.tensor([torch.nan]), torch.zeros(1), 0.1)


@pytest.mark.parametrize("levels", [1, 8])
def test_the_budget_holds_between_grey_levels(levels):
    clean, eps = torch.rand(10_000), levels / 255
    change = quantise(clean + eps * torch.randn(10_000).sign(), clean, eps) - 255 * clean
    assert levels - 0.01 < change.abs().max() < levels + 1e-3
