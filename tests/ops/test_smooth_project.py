import pytest
import torch
import torch.nn.functional as F

from advfast.errors import InputError
from advfast.ops import smooth_project
from tests.ops.helpers import LAYOUTS, assert_matches

EPS = 1 / 8


def oracle(candidate, clean, eps, sigma=2.0, smooth="image"):
    if sigma is not None:
        axis = torch.tensor([-1.0, 0.0, 1.0], dtype=torch.float64)
        kernel = torch.exp(-(axis[:, None] ** 2 + axis**2) / (2 * sigma**2))
        base = clean if smooth == "delta" else 0
        weights = (kernel / kernel.sum()).expand(clean.shape[1], 1, 3, 3)
        candidate = base + F.conv2d(candidate - base, weights, padding=1, groups=len(weights))
    return (clean + (candidate - clean).clamp(-eps, eps)).clamp(0, 1)


def pair(shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    clean = torch.rand(shape, generator=generator)
    return clean + 0.3 * torch.randn(shape, generator=generator), clean


def check(candidate, clean, outer, **options):
    assert_matches(
        lambda *images: smooth_project(*images, EPS, **options),
        lambda *images: oracle(*images, EPS, **options),
        [candidate, clean],
        outer,
        atol=1e-6,
    )


@pytest.mark.parametrize("shape", [(2, 3, 7, 19), (1, 3, 1, 1), (1, 3, 5, 1), (1, 3, 2, 259)])
@pytest.mark.parametrize("smooth", ["image", "delta"])
@pytest.mark.parametrize("sigma", [2.0, 0.6, None])
def test_matches_oracle(device, shape, smooth, sigma):
    candidate, clean = (x.to(device) for x in pair(shape))
    check(candidate, clean, pair(shape, 1)[0], sigma=sigma, smooth=smooth)


@pytest.mark.parametrize("channels", [1, 2, 4])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_other_channels(device, channels, layout):
    candidate, clean = (LAYOUTS[layout](x.to(device)) for x in pair((2, channels, 5, 9)))
    check(candidate, clean, LAYOUTS[layout](pair(clean.shape, 1)[0]), smooth="delta")


@pytest.mark.parametrize("first", LAYOUTS)
@pytest.mark.parametrize("second", LAYOUTS)
def test_layouts(device, first, second):
    candidate, clean = (x.to(device) for x in pair((2, 3, 5, 35)))
    outer = LAYOUTS[second](pair(clean.shape, 1)[0].to(device))
    check(LAYOUTS[first](candidate), LAYOUTS[second](clean), outer, smooth="delta")


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_keeps_the_candidates_layout(real_device, layout):
    candidate, clean = (x.to(real_device) for x in pair((2, 3, 4, 4)))
    candidate = LAYOUTS[layout](candidate)
    assert smooth_project(candidate, clean, EPS).stride() == candidate.stride()


def test_gradient_passes_on_the_bounds_and_not_beyond(device):
    clean = torch.tensor([0.5, 0.5, 0.0, 1.0, 0.5, 0.5, 0.0, 1.0], device=device)
    candidate = torch.tensor([0.375, 0.625, 0, 1, 0.374, 0.626, -0.01, 1.01], device=device)
    candidate.requires_grad_()
    result = smooth_project(candidate.expand(1, 3, 1, 8), clean.expand(1, 3, 1, 8), EPS, sigma=None)
    result.sum().backward()
    assert result[0, 0, 0].tolist() == [0.375, 0.625, 0, 1] * 2
    assert candidate.grad.tolist() == [3] * 4 + [0] * 4


@pytest.mark.parametrize("seed", range(5))
def test_result_is_always_valid(device, seed):
    generator = torch.Generator().manual_seed(seed)
    height, width = torch.randint(1, 24, (2,), generator=generator).tolist()
    candidate, clean = (x.to(device) for x in pair((2, 3, height, width), seed))
    eps = torch.rand((), generator=generator).item() * (seed > 0)
    result = smooth_project(candidate * 10**seed, clean, eps)
    assert (result - clean).abs().max() <= eps + 1e-7
    assert 0 <= result.min() <= result.max() <= 1


@pytest.mark.parametrize("smooth", ["image", "delta"])
@pytest.mark.parametrize("which", [0, 1])
def test_nan_stays_nan(device, smooth, which):
    images = [x.to(device) for x in pair((1, 3, 6, 6))]
    images[which][0, 1, 2, 3] = torch.nan
    result = smooth_project(*images, EPS, smooth=smooth)
    assert result[0, 1, 2, 3].isnan()
    assert result.isnan().sum() == (1 if (smooth, which) == ("image", 1) else 9)


@pytest.mark.parametrize("shape", [(0, 3, 4, 4), (2, 3, 0, 4), (2, 3, 4, 0)])
def test_empty(device, shape):
    candidate = torch.zeros(shape, device=device, requires_grad=True)
    result = smooth_project(candidate, candidate.detach(), EPS)
    result.sum().backward()
    assert result.shape == candidate.grad.shape == shape


def test_half_precision_is_widened(device):
    candidate, clean = (x.to(device) for x in pair((1, 3, 6, 6)))
    result = smooth_project(candidate.bfloat16(), clean, EPS)
    assert torch.equal(result, smooth_project(candidate.bfloat16().float(), clean, EPS))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"eps": 16}, "16/255"),
        ({"eps": -0.1}, "eps must"),
        ({"eps": float("nan")}, "eps must"),
        ({"sigma": 0}, "sigma"),
        ({"smooth": "both"}, "smooth must"),
        ({"clean": torch.zeros(1, 3, 4, 5)}, "shape"),
        ({"clean": torch.zeros(1, 3, 4, 4, device="meta")}, "meta"),
        ({"clean": torch.zeros(1, 3, 4, 4, dtype=torch.uint8)}, "floats"),
        ({"candidate": torch.zeros(3, 4, 4)}, "N, C, H, W"),
        ({"candidate": torch.zeros(1).expand(1, 3, 20_000, 4)}, "at most"),
    ],
)
def test_bad_arguments(change, message):
    good = {"candidate": torch.zeros(1, 3, 4, 4), "clean": torch.zeros(1, 3, 4, 4), "eps": EPS}
    with pytest.raises(InputError, match=message):
        smooth_project(**good | change)
