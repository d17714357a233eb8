import pytest
import torch

from advfast.errors import InputError
from advfast.ops import use_backend
from advfast.ops.resample import resample


def banded(rows, columns):
    """With bands of uneven width, and rows of zeros."""
    start, width = torch.randint(columns, (rows, 1)), torch.randint(4, (rows, 1))
    places = torch.arange(columns)
    return torch.randn(rows, columns) * ((places >= start) & (places < start + width))


def test_it_is_two_matrix_products(device):
    for trial in range(40):
        count, channels, height, width, *size = torch.randint(1, 10, (6,)).tolist()
        layout = torch.channels_last if trial % 2 else torch.contiguous_format
        page = torch.rand(count, channels, height + 2, width + 3).contiguous(memory_format=layout)
        images = page.to(device)[:, :, 2:, 1:-2].requires_grad_()
        rows, columns = banded(size[0], height), banded(width, size[1]).T
        outer = torch.randn(count, channels, *size)
        found = resample(images, rows, columns)
        expected = torch.einsum("iy,ncyx,jx->ncij", rows, images.cpu(), columns)
        torch.testing.assert_close(found.cpu(), expected)
        (grad,) = torch.autograd.grad(found, images, outer.to(device))
        expected = torch.einsum("iy,ncij,jx->ncyx", rows, outer, columns)
        torch.testing.assert_close(grad.cpu(), expected)


@pytest.mark.parametrize("backend", ["cpp", "reference"])
def test_autocast_rounds_nothing(backend):
    images = torch.rand(2, 3, 4, 5)
    with use_backend(backend), torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(resample(images, torch.eye(4), torch.eye(5)), images)


def test_a_matrix_must_fit():
    with pytest.raises(InputError, match="columns"):
        resample(torch.rand(1, 3, 4, 5), torch.eye(4), torch.eye(4))
