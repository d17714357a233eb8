"""The parts of `fast` beside its tile: the photo that it starts from, the eraser and the view."""

import pytest
import torch

from advfast.training.run import read_settings
from advfast.transfer import Classifier
from advfast.transfer.generator.eraser import Eraser
from advfast.transfer.methods.recipes import choose_recipe
from advfast.transfer.zoom import zoomed
from tests.toys import SIZE, Matcher, colour_classifier, write_patterns

STRIPES = (torch.arange(SIZE) // 4 % 2 * 0.8).expand(SIZE, SIZE)


@pytest.mark.parametrize("labels", [None, "right", "of other classes", "too many"])
def test_tiles_start_from_the_training_photos_that_show_their_targets(quick_train, labels):
    images = torch.zeros(40, 3, SIZE, SIZE)
    images[:, 2], images[5, 0], images[21, 1] = 0.1, STRIPES.T, STRIPES
    classes = {
        "right": images.mean((2, 3)).argmax(1),
        "of other classes": torch.arange(40) // 2 % 4,
        "too many": torch.arange(40),
    }
    data = (images, classes[labels]) if labels else images
    attack = quick_train(recipe="fast", data=data, target=[0, 1], steps=1, photo_start=True)
    assert attack.recipe.endswith("from a training photo")
    for target, across in [(0, 2), (1, 3)]:
        made = attack.aimed(target)(torch.full((1, 3, SIZE, SIZE), 0.5))
        assert made.std(across).mean() > 3 * made.std(5 - across).mean()


@pytest.mark.parametrize("options", [{"photo_start": False}, {"photo_start": True, "target": None}])
def test_a_run_with_no_photo_says_so(quick_train, options):
    assert "training photo" not in quick_train(recipe="fast", **options).recipe


def test_the_eraser_takes_out_texture_and_leaves_brightness():
    images = 0.5 + 0.02 * torch.randn(2, 3, 40, 40)
    assert (images + Eraser()(images)).std() < 0.2 * images.std()
    assert Eraser()(torch.full((1, 1, 9, 30), 0.7)).abs().max() < 1e-6


def test_zoom_shrinks_enlarges_and_flips_each_image_by_itself():
    ramp = torch.linspace(0, 1, 41).expand(200, 1, 21, 41)
    made = zoomed(ramp)
    slopes = 40 * (made[:, 0, 10, 21] - made[:, 0, 10, 20])
    assert 45 < (slopes < 0).sum() < 90
    assert 45 < ((made - ramp).abs().amax((1, 2, 3)) < 1e-5).sum() < 90
    assert 0.65 < slopes.abs().min() < 0.8
    assert 1.3 < slopes.abs().max() < 1.5


def test_settings_of_the_three_views_choose_them():
    assert choose_recipe("cbla", {}).recipe.views == "zoom"
    assert choose_recipe("cbla", {"strength": 1}).recipe.views == "sic"


def test_small_images_get_a_network_that_sees_them_whole(quick_train, tmp_path):
    """A model that reads each pixel's place, which no repeating or zoomed pattern can follow."""
    data = write_patterns(tmp_path, each=12)
    options = {"recipe": "fast", "surrogate": Classifier(Matcher(), 12), "width": 8}
    attack = quick_train(data=data, target=None, eps=8 / 255, steps=120, **options)
    assert read_settings(attack.folder)["recipe"]["generator"] == "unet"
    assert attack.white_box.hits == attack.white_box.total == 6
    larger = quick_train(recipe="fast", surrogate=Classifier(colour_classifier().module, 48))
    assert read_settings(larger.folder)["recipe"]["generator"] == "shallow"
    assert larger.recipe.endswith("from a training photo")
