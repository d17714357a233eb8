import numpy as np
import pytest
import torch

from advfast.errors import InputError
from advfast.ops import projected_step
from tests.ops.helpers import LAYOUTS


def oracle(x, previous, grad, clean, eps, step, momentum, norm):
    """One image at a time, as the paper writes it."""

    def onto_ball(point):
        change = point - clean
        if norm == "linf":
            return np.clip(clean + np.clip(change, -eps, eps), 0, 1)
        return np.clip(clean + change * min(1, eps / np.linalg.norm(change)), 0, 1)

    z = onto_ball(x + step * (np.sign(grad) if norm == "linf" else grad / np.linalg.norm(grad)))
    return onto_ball(x + (1 - momentum) * (z - x) + momentum * (x - previous))


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 1.5), ("l2", 40.0)])
@pytest.mark.parametrize(
    ("shape", "layout"),
    [((3, 1, 5, 7), "contiguous"), ((3, 3, 37, 41), "channels_last"), ((3, 3, 4, 9), "window")],
)
def test_matches_the_formula(device, norm, eps, shape, layout):
    clean = torch.rand(shape)
    x, previous = ((clean + 0.05 * torch.randn(shape)).clamp(0, 1) for _ in "ab")
    grad = torch.randn(shape) * torch.tensor([1e-30, 1, 1e30]).view(3, 1, 1, 1)
    step, momentum = eps * torch.tensor([2, 0.3, 0.01]), torch.tensor([0.25, 0, 0.25])
    actual = projected_step(
        LAYOUTS[layout](x.to(device)), grad.to(device), clean.to(device), eps, step.to(device),
        previous=previous.to(device), momentum=momentum.to(device), norm=norm,
    )  # fmt: skip
    for row, result in enumerate(actual.cpu()):
        images = (tensor[row].double().numpy() for tensor in (x, previous, grad, clean))
        expected = oracle(*images, eps, float(step[row]), float(momentum[row]), norm)
        np.testing.assert_allclose(result, expected, atol=1e-6)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_gradient_of_zero_or_nan_moves_nothing(device, norm):
    clean = torch.rand(2, 70, device=device)
    grad = torch.tensor([[0.0], [torch.nan]], device=device).expand(2, 70)
    assert torch.equal(projected_step(clean, grad, clean, 0.1, 0.2, norm=norm), clean)
    assert projected_step(clean[:0], grad[:0], clean[:0], 0.1, 0.2, norm=norm).shape == (0, 70)


def test_opcheck(real_device):
    args = *torch.rand(4, 2, 9, device=real_device), *torch.rand(2, 2, device=real_device)
    checks = torch.library.opcheck(torch.ops.advfast.projected_step.default, (*args, 0.1, "l2"))
    assert set(checks.values()) == {"SUCCESS"}


def test_bad_arguments_are_refused():
    x = torch.rand(2, 5)
    for call in (
        lambda: projected_step(x, x[:1], x, 0.1, 0.1),
        lambda: projected_step(x, x, x, 0.1, torch.ones(3)),
        lambda: projected_step(x, x, x, -1.0, 0.1),
        lambda: projected_step(x, x, x, 0.1, 0.1, norm="l1"),
        lambda: projected_step(x.byte(), x, x, 0.1, 0.1),
        lambda: torch.ops.advfast.projected_step(x, x, x, x, x[:, 0], x[:, 0], 0.1, "l2"),
    ):
        with pytest.raises(InputError):
            call()
