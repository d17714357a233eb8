import io
import itertools
import zipfile
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset
from torchvision.transforms import functional as TF

from advfast.data.images import read_image, write_png
from advfast.data.loader import in_order
from advfast.data.sources import open_images
from advfast.errors import InputError
from advfast.native import LEVELS
from advfast.ops.quantise import as_floats
from advfast.shapes import Shape

SHAPE = Shape(3, 6, 8)
BYTES = torch.randint(256, (7, *SHAPE), generator=torch.Generator().manual_seed(0)).byte()
FLOATS, LABELS = BYTES / 255, torch.tensor([2, 0, 1, 1, 4, 3, 0])
PICTURES = [TF.to_pil_image(image) for image in BYTES]
Named = namedtuple("Named", "picture label")


class Samples(Dataset):
    def __init__(self, make, count=7):
        self.make, self.count, self.reads = make, count, 0

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.reads += 1
        return self.make(index)


class Streamed(IterableDataset):
    def __iter__(self):
        return zip(FLOATS, LABELS, strict=True)


def pixels(source, shape=SHAPE):
    return torch.cat([as_floats(x) for _, x in source.batches(in_order(len(source), 3), shape)])


def npz(path, save=np.savez, part="", **arrays):
    save(path / "set.npz", **arrays)
    return f"{path}/set.npz{part}"


def pairs(i):
    return FLOATS[i], LABELS[i]


FORMS = {
    "floats": lambda _: (FLOATS, LABELS),
    "doubles, a list": lambda _: [FLOATS.double(), LABELS.tolist()],
    "NHWC, one-hot": lambda _: (BYTES.permute(0, 2, 3, 1).numpy(), np.eye(5)[LABELS]),
    "int64, a column": lambda _: (BYTES.long(), LABELS[:, None].float()),
    "a dict": lambda _: {"image": FLOATS, "label": LABELS},
    "pictures": lambda _: (PICTURES, LABELS),
    "TensorDataset": lambda _: TensorDataset(FLOATS, LABELS),
    "Subset": lambda _: Subset(Samples(pairs), range(7)),
    "dicts": lambda _: Samples(lambda i: {"id": "a", "img": PICTURES[i], "y": LABELS[i]}),
    "named tuples": lambda _: [Named(*pairs(i)) for i in range(7)],
    "shuffled": lambda _: DataLoader(Samples(pairs), 2, shuffle=True),
    "workers": lambda _: DataLoader(Samples(pairs), 2, num_workers=1),
    "a sampler": lambda _: DataLoader(Samples(pairs, 99), 3, sampler=range(7)),
    "iterable": lambda _: Streamed(),
    "its loader": lambda _: DataLoader(Streamed(), 4),
    "one pass": lambda _: zip(BYTES.split(4), LABELS.split(4), strict=True),
    "npz": lambda path: npz(path, x=np.asfortranarray(BYTES), y=LABELS, note=np.array([None])),
    "compressed": lambda path: npz(path, np.savez_compressed, images=FLOATS, labels=LABELS),
    "a part": lambda path: npz(
        path, part=":test", x_train=BYTES[:2], y_train=LABELS[:2], x_test=BYTES, y_test=LABELS
    ),
}  # fmt: skip


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_images(form, tmp_path):
    source = open_images(FORMS[form](tmp_path)).cached()
    assert source.suggested_shape() == SHAPE
    assert torch.equal(pixels(source), FLOATS)
    assert source.labels(5) == LABELS.tolist()
    assert torch.equal(pixels(source), FLOATS)
    part = source.select([4, 1])
    assert torch.equal(pixels(part), FLOATS[[4, 1]])
    assert (part.labels(5), part.targets(9, torch.arange(7))) == ([4, 0], [4, 1])
    assert part.fingerprint() != source.fingerprint() == part.whole().fingerprint()


@pytest.mark.parametrize("level", LEVELS)
def test_planar_images_are_packed_at_every_level(level, use_simd):
    use_simd(level)
    images = torch.randint(256, (5, 3, 131, 127), dtype=torch.uint8)
    for data in (images, images / 255, images[:, :, ::2]):
        assert torch.equal(pixels(open_images(data), Shape(*data.shape[1:])), as_floats(data))


def test_floats_between_grey_levels_are_kept():
    images = torch.rand(7, *SHAPE)
    for data in (images, Samples(lambda i: (images[i], 0)), iter(images)):
        source = open_images(data).cached()
        source.labels(2)
        assert torch.equal(pixels(source), images)


def test_a_dataset_is_read_once_and_its_draws_repeat():
    data = Samples(lambda i: (torch.rand(SHAPE), i % 2), 40)
    state, source = torch.get_rng_state(), open_images(data).cached()
    data.reads = 0
    source.labels(2)
    first = pixels(source)
    source.fingerprint(), pixels(source, Shape(1, 4, 4))
    assert data.reads == 40
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(pixels(open_images(data)), first)
    assert len(first.flatten(1).unique(dim=0)) == 40


def test_an_endless_stream_gives_its_first_images():
    source = open_images(itertools.cycle(FLOATS), max_images=9)
    assert torch.equal(pixels(source), FLOATS[[*range(7), 0, 1]])
    assert source.labels(5) is None


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5])
def test_resize_is_torchs(channels):
    images, shape = torch.rand(3, channels, 9, 14), Shape(channels, 6, 17)
    expected = F.interpolate(images, (6, 17), mode="bilinear", antialias=True)
    torch.testing.assert_close(pixels(open_images(images), shape), expected)


@pytest.mark.parametrize("channels", [1, 3])
def test_fits_are_torchvisions_for_files_and_tensors(channels, tmp_path):
    image = torch.randint(256, (channels, 30, 50)).byte()
    (picture := TF.to_pil_image(image)).save(tmp_path / "a.png")
    shape = Shape(channels, 14, 21)
    expected = {
        "crop": TF.center_crop(TF.resize(picture, 16), [14, 21]),
        "resize": TF.resize(picture, [14, 21]),
        "none": picture,
    }
    for (fit, wanted), data in itertools.product(expected.items(), [tmp_path, image[None]]):
        source = open_images(data, fit=fit)
        assert torch.equal(pixels(source, source.shape_for(shape))[0], TF.to_tensor(wanted))
    with pytest.raises(InputError, match="30x50 px, not 14x21"):
        pixels(open_images(tmp_path, fit="none"), shape)


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 7])
def test_a_png_holds_any_channels(channels, tmp_path):
    image = np.random.default_rng(0).integers(0, 256, (5, 9, channels), dtype=np.uint8)
    write_png(tmp_path / "a.png", image)
    assert np.array_equal(read_image(tmp_path / "a.png", Shape(channels, 5, 9)), image)


def test_targets_from_a_column(tmp_path):
    for name in "ab":
        Image.new("L", (2, 2)).save(tmp_path / f"{name}.png")
    (tmp_path / "dev.csv").write_text("ImageId,TrueLabel,TargetClass,other\nb,1,4,2\na,2,3,0\n")
    folder = open_images(tmp_path)
    assert [folder.targets(4, column) for column in ("TargetClass", "other")] == [[2, 3], [0, 2]]
    arrays = open_images(npz(tmp_path, x=BYTES, y=LABELS, aim=4 - LABELS))
    assert arrays.targets(5, "aim") == (4 - LABELS).tolist()
    for source in (folder, arrays):
        with pytest.raises(InputError, match="absent"):
            source.targets(5, "absent")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((FLOATS - 0.5) / 0.2, "Take Normalize out"),
        (Samples(lambda i: FLOATS[i % 7] - float(i == 98), 99), "image 98.*normalised"),
        (BYTES.float(), "divide them by 255"),
        (FLOATS / 0, "NaN"),
        (BYTES.int() * 9, "uint8"),
        (FLOATS.flatten(1), r"\(N, C, H, W\)"),
        (FLOATS[:0], "no images"),
        (iter([]), "no images"),
        (torch.rand(2, 5, 6, 8), "5 channels"),
        ((FLOATS, LABELS[:5]), "7 images, but 5 labels"),
        ((FLOATS, LABELS + 1), "subtract 1"),
        ((FLOATS, torch.rand(7, 5)), "one-hot"),
        (Samples(lambda i: 1 / 0), "ZeroDivisionError"),
        (Samples(lambda i: {"a": FLOATS[0], "b": FLOATS[1]}), "name it `image`"),
        ({"x_train": FLOATS, "x_test": FLOATS}, "choose a part"),
        (3, "not a int"),
        ("absent.npz", "no file"),
    ],
)
def test_refusals(data, message):
    def read():
        source = open_images(data)
        return pixels(source), source.labels(5)

    with pytest.raises(InputError, match=message):
        read()


def test_damaged_archives(tmp_path):
    np.save(content := io.BytesIO(), BYTES.numpy())
    with zipfile.ZipFile(tmp_path / "short.npz", "w") as archive:
        archive.writestr("x.npy", content.getvalue()[:-9])
    (tmp_path / "text.npz").write_text("no archive")
    for name in ("short.npz", "text.npz"):
        with pytest.raises(InputError, match="damaged"):
            open_images(tmp_path / name)
