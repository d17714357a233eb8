"""DALI against Pillow, on the CPU and on a GPU where there is one."""

import numpy as np
import pytest
import torch
from PIL import Image

from advfast.data import images
from advfast.data.folder import ImageFolder
from advfast.data.loader import in_order
from advfast.data.training import TrainingImages, pick_decoder
from tests.toys import write_images

pytest.importorskip("nvidia.dali")
pytestmark = pytest.mark.filterwarnings("ignore:cannot read")

# In grey levels: any pixel, and an image's mean. docs/images.md states these.
TOLERANCE = {"cpu": (1, 0.5), "cuda": (16, 1.0)}


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


def load(folder, size, device, decoder, batch_size=40):
    loader = TrainingImages(folder.read, len(folder), size, device, decoder=decoder)
    indices, pixels = zip(*loader.batches(in_order(len(folder), batch_size)), strict=True)
    return indices, torch.cat(pixels).cpu().float(), loader.skipped


@pytest.fixture
def compare(device, monkeypatch):
    """Checks that both decoders agree, and gives the names that DALI left to Pillow."""

    def run(folder, size):
        indices, expected, skipped = load(folder, size, device, "pillow")
        left, read = set(), images.read_image
        with monkeypatch.context() as patch:
            patch.setattr(images, "read_image", lambda path, *a: left.add(path) or read(path, *a))
            dali_indices, pixels, dali_skipped = load(folder, size, device, "dali")
        assert (dali_indices, dali_skipped) == (indices, skipped)
        difference = (pixels - expected).abs().flatten(1)
        assert difference.max() <= TOLERANCE[device][0]
        assert difference.mean(1).max() <= TOLERANCE[device][1]
        return [name for n, name in enumerate(folder.names) if folder.read.path(n) in left]

    return run


def test_dali_is_the_default_only_on_a_gpu():
    assert [pick_decoder(torch.device(name)) for name in ("cpu", "cuda")] == ["pillow", "dali"]


@pytest.mark.parametrize("size", [33, 224])
def test_jpegs_of_any_shape(tmp_path, compare, size):
    draw = np.random.default_rng(size)
    shapes = [(size, size), (1, 1), (3, 50), *draw.integers(60, 400, (33, 2))]
    for n, shape in enumerate(shapes):
        image = Image.fromarray(draw.integers(0, 256, (*shape, 3), np.uint8))
        image = image.convert("L" if n % 5 == 4 else "RGB")
        image.save(tmp_path / f"{n}.jpg", subsampling=n % 3, restart_marker_rows=n % 2)
    assert compare(ImageFolder(tmp_path), size) == []


def test_other_files_go_through_pillow(tmp_path, compare):
    image = Image.open(write_images(tmp_path, ["plain.jpg", "a.png"], (50, 37)) / "a.png")
    for orientation in range(2, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        image.save(tmp_path / f"{orientation}.jpg", exif=exif)
    image.save(tmp_path / "xmp.jpg", xmp=b'<x tiff:Orientation="6"/>')
    image.save(tmp_path / "rgb.jpg", keep_rgb=True)
    image.save(tmp_path / "progressive.jpg", progressive=True)
    image.convert("CMYK").save(tmp_path / "cmyk.jpg")
    folder = ImageFolder(tmp_path)
    assert set(folder.names) - set(compare(folder, 24)) == {"plain.jpg"}


def test_both_skip_the_same_damaged_files(tmp_path, device):
    write_images(tmp_path, [f"good{n}.jpg" for n in range(90)], (40, 30))
    whole, draw = (tmp_path / "good0.jpg").read_bytes(), np.random.default_rng(0)
    for n in range(60):
        content, place = bytearray(whole), draw.integers(2, len(whole))
        content[place : None if n % 3 == 0 else place + 2] = [255 * (n % 2), draw.integers(256)]
        (tmp_path / f"good{n}-damaged.jpg").write_bytes(content)
    folder = ImageFolder(tmp_path)
    indices, _, skipped = load(folder, 16, device, "pillow")
    dali_indices, _, dali_skipped = load(folder, 16, device, "dali")
    assert (dali_indices, dali_skipped) == (indices, skipped)
    assert 20 <= len(skipped) < 60


def test_a_file_that_ends_the_pipeline_leaves_its_neighbours_alone(tmp_path, device, compare):
    from advfast.data.dali import plain_jpeg

    folder = ImageFolder(write_images(tmp_path, [f"{n}.jpg" for n in range(4)], (40, 30)))
    before = load(folder, 16, device, "dali")[1]
    content = bytearray((tmp_path / "1.jpg").read_bytes())
    content[content.index(b"\xff\xc4") + 5] = 200  # an impossible Huffman table
    (tmp_path / "1.jpg").write_bytes(content)
    assert plain_jpeg(folder.read.path(1), 16)
    assert compare(folder, 16) == ["1.jpg"]
    assert torch.equal(load(folder, 16, device, "dali")[1][[0, 2, 3]], before[[0, 2, 3]])


def test_real_photos(real_data, compare):
    awkward = ImageFolder(real_data / "awkward")
    assert set(awkward.names) - set(compare(awkward, 224)) == {"grey.jpg"}
    assert compare(ImageFolder(real_data / "pascal-sentences", max_images=50), 224) == []
