"""`freeze` where torch runs the layers, as it does on a GPU."""

import pytest
import torch
from torch import nn

from advfast import freeze
from advfast.ops.precision import ieee_fp32
from tests.gpu.toys import DEVICE
from tests.toys import with_statistics

pytestmark = pytest.mark.usefixtures("as_on_a_gpu")


def affine_network():
    layers = [nn.Conv2d(3, 8, 3, 2, 1), nn.Identity(), nn.Conv2d(8, 8, 3, 1, 2, 2, groups=8)]
    layers += [nn.ZeroPad2d(1), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 2, 3, groups=2)]
    return with_statistics(nn.Sequential(*layers)).eval().to(DEVICE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_convolutions_and_norms_keep_nothing_for_the_gradient(dtype):
    model, x = affine_network(), torch.rand(3, 3, 20, 17, device=DEVICE, requires_grad=True)
    frozen, kept = freeze(model, dtype=dtype), []
    with ieee_fp32():
        frozen(x)
        with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda x: x):
            y = frozen(x)
        assert frozen.explain()[""].accelerated
        assert not kept
        outer = torch.randn_like(y)
        (grad,) = torch.autograd.grad(y, x, outer)
    (exact,) = torch.autograd.grad(model.double()(x.double()), x, outer.double())
    assert (grad - exact).norm() < (1e-5 if dtype is torch.float32 else 0.03) * exact.norm()


def test_a_second_derivative_passes_through_them():
    model, x = affine_network(), torch.rand(2, 3, 12, 12, device=DEVICE, requires_grad=True)

    def second(module):
        (grad,) = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)[0]

    with ieee_fp32():
        torch.testing.assert_close(second(freeze(model)), second(model))
