"""`audit` beside torchattacks' APGD, APGDT, FAB and Square at AutoAttack's settings.

ADVFAST_AUDIT_IMAGES sets the number of images. The baseline takes minutes on a CPU.
"""

import os
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.transforms import Normalize

from advfast import audit
from advfast.data.sources import open_images
from advfast.ops import projected_step
from advfast.shapes import Shape
from advfast.transfer import Classifier
from tests.toys import trades_mnist

BATCH = 100  # of the baseline, which is no faster with other sizes
LEFT = {}


def photos(root, count):
    source = open_images(root / "nips2017").select(range(count))
    ((_, pixels),) = source.batches([range(count)], Shape(3, 224, 224))
    return pixels / 255, torch.tensor(source.labels(1000))


def digits(root, count):
    """TRADES' MNIST model. The schedule was tuned on the first 1,000 digits, and these follow."""
    test, rows = np.load(root / "mnist-trades/test.npz"), slice(1000, 1000 + count)
    images, labels = (torch.from_numpy(test[name][rows]) for name in ("images", "labels"))
    return trades_mnist(root), images[:, None] / 255, labels.long()


@cache
def colour(root, count):
    """A small CNN, trained with PGD to tell from which of ten photos a 32 px patch comes."""
    windows = photos(root, 10)[0].unfold(2, 32, 1).unfold(3, 32, 1)

    def patches(count):
        labels, (top, left) = torch.randint(10, (count,)), torch.randint(193, (2, count))
        return windows[labels, :, top, left], labels

    torch.manual_seed(7)
    layers, eps, steps = [], 8 / 255, 400
    for before, width, stride in (3, 32, 2), (32, 32, 2), (32, 64, 1), (64, 64, 2):
        layers += [nn.Conv2d(before, width, 3, stride, 1), nn.BatchNorm2d(width), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(model.to(memory_format=torch.channels_last).parameters())
    rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for clean, labels in (patches(64) for _ in range(steps)):
        x = (clean + eps * (2 * torch.rand_like(clean) - 1)).clamp(0, 1)
        for _ in range(3):
            (grad,) = torch.autograd.grad(F.cross_entropy(model(x.requires_grad_()), labels), x)
            x = projected_step(x, grad, clean, eps, 2 * eps / 3)
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        optimizer.step()
        rates.step()
    return model, *patches(count)


def resnet50(root, count):
    net = timm.create_model("resnet50.tv_in1k", pretrained=True)
    normalise = Normalize(net.pretrained_cfg["mean"], net.pretrained_cfg["std"])
    return nn.Sequential(normalise, net), *photos(root, count)


def autoattack(model, images, labels, eps):
    """Each attack takes only the images that are still right."""
    torchattacks = pytest.importorskip("torchattacks")
    suite = [
        torchattacks.APGD(model, eps=eps, steps=100),
        torchattacks.APGDT(model, eps=eps, steps=100, n_classes=10),
        torchattacks.FAB(model, eps=eps, steps=100, multi_targeted=True, n_classes=10),
        torchattacks.Square(model, eps=eps, n_queries=5000),
    ]
    left = 0
    for x, y in zip(images.split(BATCH), labels.split(BATCH), strict=True):
        for attack in (lambda x, _: x, *suite):
            if len(x):
                right = model(attack(x, y)).argmax(1) == y
                x, y = x[right], y[right]
        left += len(x)
    return left


def ours(model, images, labels, eps):
    given = Classifier(model, mean=0, std=1)
    return audit(given, data=(images, labels), eps=eps, progress=False).robust_accuracy.hits


@pytest.mark.parametrize("name", ["advfast", "torchattacks"])
@pytest.mark.parametrize(
    ("make", "count", "eps"),
    [(digits, 100, 0.3), (colour, 400, 8 / 255), (resnet50, 12, 1 / 255), (resnet50, 12, 4 / 255)],
    ids=["digits", "colour", "resnet50_1", "resnet50_4"],
)
def test_audit(measure, device, make, count, eps, name):
    if not os.environ.get("ADVFAST_DATA"):
        pytest.skip("ADVFAST_DATA is not set")
    count = int(os.environ.get("ADVFAST_AUDIT_IMAGES", count))
    model, images, labels = make(Path(os.environ["ADVFAST_DATA"]), count)
    # Channels-last, with no gradients for the weights, is the fastest plain form of each.
    model = model.eval().requires_grad_(False).to(device, memory_format=torch.channels_last)
    given = model, images.to(device).contiguous(), labels.to(device), eps
    work = ours if name == "advfast" else autoattack
    group = f"audit {make.__name__}, {count} images at eps {eps:.3g}"
    left = LEFT.setdefault(group, {})
    left[name] = measure(group, name, lambda: work(*given), rounds=1, warm=False)
    print(f"\n{group}: {name} leaves {left[name]} right")
    if len(left) == 2:
        assert left["advfast"] <= left["torchattacks"] + max(0.002 * count, 1)
