import errno
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import transforms

from advfast.data.folder import ImageFolder
from advfast.data.images import UnreadableImage, read_image
from advfast.data.loader import in_order, indexed_batches, load_batches, shuffled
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


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(10))
def test_orientation_is_pillows(tmp_path, suffix, orientation):
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[0x0112] = orientation
    Image.open(write_images(tmp_path, ["b.png"], (23, 14)) / "b.png").save(path, exif=exif)
    with Image.open(path) as image:
        expected = transforms.CenterCrop(7)(transforms.Resize(8)(ImageOps.exif_transpose(image)))
    assert np.array_equal(read_image(path, 7), expected)


@pytest.mark.parametrize("value", [0.4, 102])
def test_floating_point_grey(tmp_path, value):
    Image.new("F", (2, 2), value).save(tmp_path / "a.tif")
    assert (read_image(tmp_path / "a.tif", 2) == 102).all()


def test_awkward_files_show_the_same_picture(real_data):
    folder = real_data / "awkward"
    reference = Image.fromarray(read_image(folder / "reference.png", 64))
    for name, mode, within in [
        ("cmyk.jpg", "RGB", 3), ("grey-16-bit.png", "L", 1), ("grey.jpg", "L", 3),
        ("palette.png", "RGB", 8), ("photo.webp", "RGB", 4), ("png-inside.JPEG", "RGB", 0),
        ("rgba.png", "RGB", 0),
    ]:  # fmt: skip
        expected = np.array(reference.convert(mode).convert("RGB"), int)
        assert abs(read_image(folder / name, 64) - expected).mean() <= within, name


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_000, 12_000, 100_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    path = write_images(tmp_path, ["a.png"]) / "a.png"
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(UnreadableImage, match=r"a\.png.*pixels"):
        read_image(path, 32)


def test_a_fault_of_the_machine_is_not_a_bad_image(monkeypatch):
    def fail(path):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(Image, "open", fail)
    with pytest.raises(OSError, match=r"Too many open files: 'a\.png'"):
        read_image("a.png", 32)


def test_evaluation_stops_unless_told_to_skip(tmp_path):
    folder = ImageFolder(write_images(tmp_path, [f"{n}.png" for n in range(7)]))
    for n in (1, 2, 3):
        (tmp_path / f"{n}.png").write_text("not a picture")
    batches = [[6, 1], [2, 3], [0, 5]]
    with pytest.raises(UnreadableImage, match=r"1\.png"):
        list(indexed_batches(folder.read, batches, 8))
    with pytest.warns(UserWarning, match=r"[123]\.png.*skipping") as named:
        kept = list(indexed_batches(folder.read, batches, 8, skip=True))
    assert ([indices for indices, _ in kept], len(named)) == ([[6], [0, 5]], 3)
    assert np.array_equal(kept[1][1][1].permute(1, 2, 0), folder.read(5, 8))
