"""An epoch of 500×375 JPEGs, ImageNet's usual size, and the start on a very large folder."""

import os
from collections import deque

import pytest
import torch
from PIL import Image
from torchvision import datasets, transforms

from advfast.data.folder import ImageFolder
from advfast.data.loader import decoding_threads, shuffled
from advfast.data.samples import crops
from advfast.data.training import TrainingImages

COUNT, BATCH, SIZE = 2000, 16, 224
GROUP = f"an epoch of {COUNT:,} photos"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    (root / "0").mkdir()
    names = ("astronaut", "chelsea", "coffee", "rocket")
    pictures = [pixels[:375] for name in names for pixels in crops(name, 25, 0.8, 500)]
    for index in range(COUNT):
        Image.fromarray(pictures[index % 100]).save(root / "0" / f"{index}.jpg", quality=95)
    return root


def epoch(images):
    order = shuffled(COUNT, BATCH, 0)
    deque(images.batches(next(order) for _ in range(COUNT // BATCH)), maxlen=0)


def test_pillow_dataloader(measure, photos, device):
    steps = [transforms.Resize(256), transforms.CenterCrop(SIZE), transforms.PILToTensor()]
    loader = torch.utils.data.DataLoader(
        datasets.ImageFolder(photos, transforms.Compose(steps)),
        BATCH,
        shuffle=True,
        num_workers=decoding_threads(),
        persistent_workers=True,
        pin_memory=device == "cuda",
    )

    def work():
        deque((pixels.to(device, non_blocking=True) for pixels, _ in loader), maxlen=0)

    measure(GROUP, "Pillow DataLoader", work, rounds=3)


@pytest.mark.parametrize("decoder", ["pillow", "dali"])
def test_first_epoch(measure, photos, device, decoder):
    if decoder == "dali":
        pytest.importorskip("nvidia.dali")

    def work():
        epoch(TrainingImages(ImageFolder(photos).read, COUNT, SIZE, device, decoder=decoder))

    measure(GROUP, f"first epoch, {decoder}", work, rounds=3)


def test_later_epochs(measure, photos, device):
    images = TrainingImages(ImageFolder(photos).read, COUNT, SIZE, device)
    measure(GROUP, "advfast", lambda: epoch(images), rounds=10)


def test_start_on_500_000_files(measure, photos, tmp_path, device):
    for folder in range(500):
        (tmp_path / str(folder)).mkdir()
        for index in range(1000):
            os.link(photos / "0" / f"{index}.jpg", f"{tmp_path}/{folder}/photo_{index}.JPEG")

    def work():
        folder = ImageFolder(tmp_path)
        images = TrainingImages(folder.read, len(folder), SIZE, device)
        next(images.batches(shuffled(len(folder), BATCH, 0)))

    measure("the first batch of 500,000 files", "advfast", work, rounds=3)
