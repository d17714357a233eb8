"""Each example does its job, as plain PyTorch judges it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision import datasets, transforms

from advfast.transfer import Attack
from examples import hashing_map, own_classifier, training_script


def tinted(root, count):
    """Ten classes, each a faint tint under noise."""
    random = np.random.default_rng(0)
    for label, name in enumerate("abcdefghij"):
        (root / name).mkdir(parents=True)
        tint = 12 * np.array([label % 2, label // 2 % 2, label // 4])
        for index in range(count):
            pixels = random.integers(100, 130, (32, 32, 3)) + tint
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{index}.png")
    return root


def loaded(photos):
    images, labels = zip(*datasets.ImageFolder(photos, transforms.ToTensor()), strict=True)
    return torch.stack(images), torch.tensor(labels)


def test_own_classifier(tmp_path):
    photos = tinted(tmp_path / "photos", 6)
    (images, labels), model = loaded(photos), own_classifier.small_cnn()
    normalise = transforms.Normalize(own_classifier.MEAN, own_classifier.STD)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(40):
        optimizer.zero_grad()
        F.cross_entropy(model(normalise(images)), labels).backward()
        optimizer.step()
    torch.save(model.eval().state_dict(), tmp_path / "weights.pt")

    def right(x):
        return (model(normalise(x)).argmax(1) == labels).sum().item()

    results = own_classifier.main(tmp_path / "weights.pt", photos, photos, tmp_path / "run", 40)
    found = {(r.method, round(255 * r.eps)): r.victims[0] for r in results}
    assert found["cbla", 16].clean_accuracy.hits == right(images) > 50
    assert found["cbla", 16].accuracy.hits == right(Attack(tmp_path / "run")(images)) < 40
    assert found["mim", 16].accuracy.hits < 10 < found["noise", 4].accuracy.hits


def test_training_script(tmp_path):
    photos = tinted(tmp_path, 32)
    images, labels = loaded(photos)
    model, generator = (net.cpu() for net in training_script.main(photos, "test_resnet", 32, 8))
    adversarial = training_script.attacked(generator, images)
    assert (adversarial - images).abs().max() <= training_script.EPS + 1e-6
    clean, attacked = (model(training_script.normalise(x)) for x in (images, adversarial))
    assert (attacked.argmax(1) == labels).float().mean() > 0.3  # chance is 0.1
    assert F.cross_entropy(attacked, labels) > F.cross_entropy(clean, labels)


def test_hashing_map():
    for before, after in hashing_map.main(20, 1000):
        assert after == pytest.approx(before, abs=1e-6)
