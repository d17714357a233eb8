import pytest
import torch

from advfast.ops import sample_views, sic_views
from bench import plain


def fused(images, params, dtype, crop):
    return sic_views(images, params, mean=plain.MEAN, std=plain.STD, dtype=dtype)


CASES = {
    "advfast": lambda: fused,
    "eager": lambda: plain.sic_views,
    "compile": lambda: plain.compiled(plain.sic_views),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "crop"), [(torch.float32, None), (torch.bfloat16, 0.3)], ids=str)
def test_sic_views(measure, device, name, dtype, crop):
    images = torch.rand(16, 3, 224, 224, device=device)
    params = sample_views(16, crop=crop, generator=torch.Generator().manual_seed(0), device=device)
    work = plain.forward_and_backward(CASES[name](), images, params, dtype, crop is not None)
    measure(f"sic_views 16×3×224×224, {dtype}, crop {crop}", name, work)
