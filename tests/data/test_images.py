import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from advfast.data.images import read_image
from advfast.data.loader import in_order, load_batches, shuffled
from advfast.errors import InputError
from tests.toys import write_images


@pytest.mark.parametrize("size", [(500, 375), (333, 501), (299, 299), (100, 41), (256, 256)])
def test_preprocessing_is_torchvisions(tmp_path, size):
    path = write_images(tmp_path, ["a.png"], size) / "a.png"
    expected = transforms.CenterCrop(224)(transforms.Resize(256)(Image.open(path)))
    assert np.array_equal(read_image(path, 224), expected)


def test_an_image_at_the_models_size_is_left_alone(tmp_path):
    path = write_images(tmp_path, ["a.png"], (224, 224)) / "a.png"
    assert np.array_equal(read_image(path, 224), Image.open(path))


def test_depth_transparency_and_orientation(tmp_path):
    Image.fromarray(np.full((2, 2), 100 * 257, np.uint16)).save(tmp_path / "deep.png")
    assert (read_image(tmp_path / "deep.png", 2) == 100).all()
    Image.new("RGBA", (2, 2)).save(tmp_path / "clear.png")
    assert (read_image(tmp_path / "clear.png", 2) == 255).all()
    exif = Image.Exif()
    exif[0x0112] = 6  # shown turned clockwise
    Image.fromarray(np.array([[1, 2], [3, 4]], np.uint8)).save(tmp_path / "side.png", exif=exif)
    assert read_image(tmp_path / "side.png", 2)[..., 0].tolist() == [[3, 1], [4, 2]]


def test_an_unreadable_image_is_named(tmp_path):
    path = write_images(tmp_path, ["cut.jpg"]) / "cut.jpg"
    path.write_bytes(path.read_bytes()[:800])
    with pytest.raises(InputError, match=r"cut\.jpg"):
        read_image(path, 32)


def test_batches_come_in_order():
    batches = list(load_batches(lambda i, size: np.full((size, size, 3), i), in_order(11, 2), 4))
    assert torch.cat(batches)[:, 0, 0, 0].tolist() == list(range(11))
    assert batches[0].is_contiguous(memory_format=torch.channels_last)


def test_each_epoch_has_each_index_once():
    order = shuffled(5, 2, seed=0)
    indices = [index for _ in range(5) for index in next(order)]
    assert sorted(indices[:5]) == sorted(indices[5:]) == list(range(5))
    assert indices[:5] != indices[5:]
