"""`evaluate` beside a plain script that takes one victim after another, with real weights."""

import os
from pathlib import Path

import pytest
import timm
import torch
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets.folder import default_loader

from advfast.data.folder import ImageFolder
from advfast.ops.quantise import quantise
from advfast.transfer import evaluate, train

VICTIMS = ["resnet50.tv_in1k", "densenet121.tv_in1k", "wide_resnet50_2.tv_in1k"]
IMAGES, TARGET, EPS = 96, 24, 16 / 255
COUNTS = {}


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    if not os.environ.get("ADVFAST_DATA"):
        pytest.skip("ADVFAST_DATA is not set")
    data = Path(os.environ["ADVFAST_DATA"], "nips2017")
    models = [timm.create_model(name, pretrained=True).eval() for name in VICTIMS]
    options = {"surrogate": models[0], "steps": 1, "batch_size": 2, "progress": False}
    attack = train("cbla", data=data, target=TARGET, out=tmp_path_factory.mktemp("run"), **options)
    return data, models, attack


class Photos:
    def __init__(self, folder):
        self.folder, self.labels = folder, folder.labels(1000)

    def __len__(self):
        return len(self.folder)

    def __getitem__(self, index):
        image = default_loader(self.folder.root / self.folder.names[index])
        return transforms.functional.to_tensor(image), self.labels[index]


@torch.inference_mode()
def plain(data, models, attack, device):
    counts, eager = [], attack.generator.network
    for model in models:
        normalise = transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
        model, right, fooled = model.to(device), 0, 0
        for clean, labels in DataLoader(Photos(ImageFolder(data, max_images=IMAGES)), 16):
            clean, labels = clean.to(device), labels.to(device)
            adversarial = quantise(attack.generator(clean, EPS, eager), clean, EPS) / 255
            right += (model(normalise(clean)).argmax(1) == labels).sum().item()
            hits = model(normalise(adversarial)).argmax(1) == TARGET
            fooled += hits[labels != TARGET].sum().item()
        counts.append((right, fooled))
    return counts


def ours(data, models, attack, precision):
    options = {"max_images": IMAGES, "precision": precision, "progress": False}
    (result,) = evaluate(attack, data=data, victims=models, **options)
    return [(victim.clean_accuracy.hits, victim.asr.hits) for victim in result.victims]


@pytest.mark.parametrize("name", ["advfast", "advfast bf16", "plain"])
def test_evaluate(measure, device, setup, name):
    def work():
        if name == "plain":
            return plain(*setup, device)
        return ours(*setup, "bf16" if "bf16" in name else "fp32")

    group = f"evaluate {IMAGES} images on {len(VICTIMS)} victims"
    counts = measure(group, name, work, rounds=1, warm=False)
    assert "bf16" in name or counts == COUNTS.setdefault(device, counts)
