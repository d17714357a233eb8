import pytest
import torch

from advfast.errors import InputError
from advfast.ops import sample_views
from advfast.ops.sample_views import COLUMNS


def draw(**options):
    params = sample_views(20_000, generator=torch.Generator().manual_seed(0), **options)
    return dict(zip(COLUMNS, params.T, strict=True))


def test_probabilities_and_ranges():
    p = draw(strength=1)
    shares = [x.float().mean().item() for x in (p["flip"], p["hue"] != 0, p["grey"])]
    assert shares == pytest.approx([0.5, 0.8, 0.2], abs=0.01)
    assert (p["turns"].long().bincount() / 20_000).tolist() == pytest.approx([0.25] * 4, abs=0.01)
    for name in ("brightness", "contrast", "saturation"):
        assert [p[name].min(), p[name].max()] == pytest.approx([0.2, 1.8], abs=0.01)
    assert [p["hue"].min(), p["hue"].max()] == pytest.approx([-0.2, 0.2], abs=0.01)
    assert p["height"].unique().tolist() == p["width"].unique().tolist() == [1]


def test_oblong_images_get_half_turns():
    assert draw(square=False)["turns"].unique().tolist() == [0, 2]


def test_crop_keeps_its_share():
    p = draw(crop=0.3)
    area, aspect = p["height"] * p["width"], p["height"] / p["width"]
    assert [area.min(), area.max()] == pytest.approx([0.3, 1], abs=0.01)
    assert [aspect.min(), aspect.max()] == pytest.approx([3 / 4, 4 / 3], abs=0.01)
    assert max(p["height"].max(), p["width"].max()) <= 1 + 1e-6


def test_a_generator_repeats():
    assert torch.equal(draw()["contrast"], draw()["contrast"])


@pytest.mark.parametrize("options", [{"strength": 2}, {"crop": 0}, {"crop": 224}, {"n": -1}])
def test_bad_arguments(options):
    with pytest.raises(InputError, match=next(iter(options))):
        sample_views(**{"n": 1} | options)
