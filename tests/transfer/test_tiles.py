import pytest
import torch
from torch import nn

from advfast.models.classifier import Classifier
from advfast.models.ensemble import load_surrogate
from advfast.models.windows import on_windows, takes_windows
from advfast.transfer import evaluate
from advfast.transfer.generator.tiles import Tiles, random_windows
from tests.toys import SIZE, colour_classifier

CPU = torch.device("cpu")


def random_tiles(targets, side):
    torch.manual_seed(0)
    tiles = Tiles(targets, side).requires_grad_(False)
    for layer in tiles:
        layer.normal_()
    return tiles


@pytest.mark.parametrize("side", [1, 6, 7])
def test_a_tile_repeats_to_any_size(side):
    pattern = random_tiles(2, side).over(torch.empty(4, 3, 17, 23), 1)
    assert pattern.shape == (1, 3, 17, 23)
    assert torch.equal(pattern[:, :, side:, side:], pattern[:, :, :-side, :-side])


def test_a_tile_has_no_seam():
    tiles, images = random_tiles(1, 8), torch.empty(1, 3, 8, 8)
    before = tiles.over(images, 0)
    for layer, step in zip(tiles, (2, 1), strict=True):
        layer.copy_(layer.roll((step, step), (2, 3)))
    torch.testing.assert_close(tiles.over(images, 0), before.roll((2, 2), (2, 3)))


@pytest.mark.parametrize("slots", [[2, 0], [1, 2, 2, 0]])
def test_each_image_gets_its_targets_tile_at_some_offset(slots):
    tiles, images = random_tiles(3, 6), torch.empty(len(slots), 3, 9, 9)
    plain, shifted = (tiles.over(images, torch.tensor(slots), shifted=s) for s in (False, True))
    assert not torch.equal(plain, shifted)
    for slot, unmoved, moved in zip(slots, plain, shifted, strict=True):
        (whole,) = tiles.over(torch.empty(1, 3, 15, 15), slot)
        torch.testing.assert_close(unmoved, whole[:, :9, :9])
        parts = (whole[:, y : y + 9, x : x + 9] for y in range(6) for x in range(6))
        assert any(torch.allclose(moved, part, atol=1e-6) for part in parts)


def test_windows_lie_inside_and_reach_every_place():
    torch.manual_seed(0)
    image = torch.arange(3 * 25.0).view(3, 5, 5)
    corners = set()
    for window in random_windows(image.expand(100, -1, -1, -1), 3):
        corners.add(corner := divmod(int(window[0, 0, 0]), 5))
        assert torch.equal(window, image[:, corner[0] :, corner[1] :][:, :3, :3])
    assert len(corners) == 9


def test_windows_are_for_models_that_save_work_on_them():
    pooled = colour_classifier()
    fixed = Classifier(nn.Sequential(nn.Flatten(), nn.Linear(3 * SIZE**2, 4)), SIZE)
    resizing = Classifier(nn.Sequential(nn.Upsample(SIZE), pooled.module), SIZE)
    for models, side, expected in [
        (pooled, 16, True),
        (pooled, SIZE, False),
        (fixed, 16, False),
        (resizing, 16, False),
        ([pooled, pooled], 16, True),
        ([pooled, fixed], 16, False),
    ]:
        assert takes_windows(load_surrogate(models, CPU, torch.float32), side, CPU) is expected


def test_an_ensembles_members_keep_their_scales():
    large = Classifier(colour_classifier().module, 2 * SIZE)
    whole = load_surrogate([colour_classifier(), large], CPU, torch.float32)
    assert [member.size for member in on_windows(whole, 16).members] == [16, 32]
    assert [member.size for member in whole.members] == [SIZE, 2 * SIZE]


@pytest.mark.parametrize("method", ["cbla", "gap", "cda"])
def test_training_on_windows_fools_on_whole_images(quick_train, photos, method):
    attack = quick_train(method, recipe="fast", steps=30, tile=12, window=16, fade=1)
    (result,) = evaluate(attack, data=photos, victims=colour_classifier(2), progress=False)
    assert result.black_box_mean == 1
