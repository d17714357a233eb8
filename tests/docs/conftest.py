"""The files, names and models that the manual's snippets take for granted, as tiny toys."""

import csv
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from torch import nn

from advfast.models.generators import ResNetGenerator
from advfast.settings.training import Length
from advfast.transfer import train
from tests.cli.conftest import cli as cli
from tests.data.mat_files import save_v5
from tests.toys import SIZE, write_images

PHOTOS = ["0/a.jpg", "1/b.jpg", "3/c.jpg", "4/d.jpg"]
CAPTIONS = ["a red cat", "a blue dog"]


def _labelled(path):
    write_images(path, PHOTOS)


def _pairs(path):
    names = [f"{index}.png" for index in range(12)]
    write_images(path.parent / "images", names)
    with path.open("w", newline="") as file:
        rows = [(name, CAPTIONS[index % 2], index % 2) for index, name in enumerate(names)]
        csv.writer(file).writerows([("image", "text", "labels"), *rows])


def _flickr(path):
    ids = np.arange(12_000)[:, None] % 2
    save_v5(path, {"XAll": np.eye(2)[ids[:, 0]], "YAll": np.eye(3)[ids[:, 0]], "LAll": ids})


def _run(path):
    data = write_images(Path("training"), PHOTOS)
    train("cbla", data=data, target=24, recipe="fast", out=path, progress=False)


# What makes each path, where a page names it.
FILES = {
    "photos": _labelled,
    "held-out": _labelled,
    "imagenet/train": _labelled,
    "ILSVRC/val": _labelled,
    "LOC_val_solution.csv": lambda path: path.write_text("image,label\na,0\nb,1\nc,3\nd,4\n"),
    "pairs.csv": _pairs,
    "pascal-sentences/pairs.csv": _pairs,
    "FLICKR-25K.mat": _flickr,
    "netG_resnet50_19_24.pth": lambda path: torch.save(ResNetGenerator().state_dict(), path),
    "runs/owl": _run,
}


def _model(classes=1000):
    pooled = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), *pooled, nn.Linear(4, classes))


def _names(code):
    size = 224 if "size=224" in code else SIZE
    codes, labels = torch.randn(80, 16).sign(), torch.arange(80) % 3
    return {
        "device": "cpu",
        "images": torch.rand(12, 3, size, size),
        "captions": 6 * CAPTIONS,
        "labels": 6 * [0, 1],
        "test_x": torch.rand(3, 3, 24, 32),
        "test_y": torch.arange(3),
        "my_model": _model(),
        "module": _model(10),
        "other_module": _model(10),
        "image_encoder": _model(8),
        "text_encoder": nn.Linear(4, 8),
        "mean": [0.5] * 3,
        "std": [0.25] * 3,
        "query_codes": codes[:10],
        "database_codes": codes[10:],
        "query_labels": labels[:10],
        "database_labels": labels[10:],
    }


@pytest.fixture
def names():
    """names(code) gives a snippet its globals."""
    return _names


@pytest.fixture
def provide(cli, monkeypatch):
    """provide(code) makes the files that it reads. Models are tiny, and trainings one step."""
    create = timm.create_model

    def tiny(name, pretrained=False, **options):
        if name.startswith("vgg16"):  # LPIPS needs its layers
            return timm.models.vgg.VGG(timm.models.vgg.cfgs["vgg16"], mlp_ratio=0.001)
        overlay = {"input_size": (3, SIZE, SIZE)}
        return create("test_resnet", pretrained_cfg_overlay=overlay, **options)

    def make(code):
        for name, write in FILES.items():
            made = f"--out {name}" in code or f'out="{name}"' in code
            if name in code and not made and not Path(name).exists():
                Path(name).parent.mkdir(parents=True, exist_ok=True)
                write(Path(name))

    monkeypatch.setattr(timm, "create_model", tiny)
    monkeypatch.setattr(Length, "share", lambda self, steps, *_: min(steps, 1))
    return make
