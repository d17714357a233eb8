import pytest
import torch
from torch import nn

from advfast import freeze
from tests.toys import with_statistics


def results(function, x):
    """The output, the input's gradient, and the bytes that were kept for it."""
    kept, x = [], x.detach().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        y = function(x)
    maps = [t for t in kept if t.dim() == 4 and len(t) == len(x)]
    return y, *torch.autograd.grad(y, x, y.detach()), sum(t.nbytes for t in maps)


@pytest.mark.parametrize("shape", [(17, 20), (18, 19)])
def test_compiled_it_has_the_same_gradient_and_keeps_only_masks(use_simd, shape):
    use_simd("portable")  # torch's layers, as on a GPU
    model = nn.Sequential(
        nn.Conv2d(3, 8, (3, 5), (2, 3), (1, 2), bias=False), nn.BatchNorm2d(8), nn.ReLU(),
        nn.Conv2d(8, 4, 1, 2, groups=2), nn.ReLU(), nn.Conv2d(4, 4, 2),
    )  # fmt: skip
    model, x = with_statistics(model).eval(), torch.rand(5, 3, *shape)
    frozen = freeze(model)
    *_, eager_bytes = results(frozen, x)
    backend = "aot_eager_decomp_partition"
    *actual, kept = results(
        torch.compile(frozen, fullgraph=True, dynamic=False, backend=backend), x
    )
    torch.testing.assert_close(actual, list(results(model, x)[:2]))
    assert kept == model[:3](x).numel() + model[:5](x).numel() < eager_bytes / 4
