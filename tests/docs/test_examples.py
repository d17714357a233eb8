"""Each example does its job, as plain PyTorch judges it."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, transforms

from advfast import freeze
from advfast.transfer import Attack
from examples import (
    hashing_map,
    nips_targets,
    own_classifier,
    own_dataset,
    pgd_training,
    training_script,
)
from tests.toys import write_images
from tests.transfer.test_own import IMAGES, LABELS, Patterns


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


@pytest.mark.slow
def test_pgd_training(tmp_path):
    photos = tinted(tmp_path, 8)
    images, labels = loaded(photos)
    model = pgd_training.main(photos, "test_resnet", 32, 3).cpu()
    attacked = []
    for seen in (model, freeze(model)):
        torch.manual_seed(0)
        attacked.append(pgd_training.pgd(seen, images, labels))
    assert (attacked[1] - images).abs().max() <= pgd_training.EPS + 1e-6
    clean, plain, ours = (F.cross_entropy(model(x), labels).item() for x in (images, *attacked))
    assert ours - clean == pytest.approx(plain - clean, rel=0.05)
    assert ours > clean


def test_hashing_map():
    for before, after in hashing_map.main(20, 1000):
        assert after == pytest.approx(before, abs=1e-6)


class Digits(Dataset):
    def __init__(self, images, labels):
        self.images, self.labels = images, labels

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return transforms.functional.to_tensor(self.images[index]), int(self.labels[index])


def check_own_dataset(model, data, out):
    results = own_dataset.main(model, data, data, out, steps=3)
    right = sum(int((model(x).argmax(1) == y).sum()) for x, y in DataLoader(data, 50))
    assert results[0].victims[0].clean_accuracy.hits == right > 0.9 * len(data)
    assert f"{len(data)} images of Digits" in (out / "report.html").read_text()
    return results[-2].victims[0].accuracy.value


def test_own_dataset(tmp_path):
    assert check_own_dataset(Patterns(), Digits(IMAGES[:, 0].numpy(), LABELS), tmp_path) == 0


@pytest.mark.slow
def test_own_dataset_on_mnist(real_data, tmp_path):
    def pair(first, second):
        convolutions = nn.Conv2d(first, second, 3), nn.Conv2d(second, second, 3)
        return convolutions[0], nn.ReLU(), convolutions[1], nn.ReLU(), nn.MaxPool2d(2)

    head = nn.Linear(1024, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)
    model = nn.Sequential(*pair(1, 32), *pair(32, 64), nn.Flatten(), *head)
    model.load_state_dict(load_file(real_data / "mnist-trades/weights.safetensors"))
    digits = np.load(real_data / "mnist-trades/test.npz")
    data = Digits(digits["images"][:100], digits["labels"])
    assert 0.85 < check_own_dataset(model, data, tmp_path) < 1


def test_own_loss(tmp_path, capsys):
    pytest.importorskip("torchattacks")
    from examples import own_loss

    data = IMAGES, LABELS
    results = own_loss.main(Patterns(), [Patterns(gain=2)], data, data, tmp_path, steps=2)
    assert [result.victims[0].white_box for result in results] == [True] * 3
    assert results[2].black_box_mean == 1
    tests = capsys.readouterr().out.partition("Paired tests")[2].partition("Clean")[0]
    assert "PGD 20 steps" in tests
    assert "loss=margin" in tests


def test_nips_targets(provide):
    provide("photos")
    write_images(Path("nips/images"), ["a.png", "b.png", "c.png"])
    Path("nips/images.csv").write_text("ImageId,TrueLabel,TargetClass\nc,1,8\na,2,1000\nb,5,5\n")
    results = nips_targets.main("nips", "photos")
    assert Attack("runs/nips").targets == [4, 7, 999]
    assert [result.victims[0].outcomes[1] for result in results] == ["-"] * 3
    assert results[0].target_name == "each image's TargetClass"


@pytest.mark.parametrize("name", ["own_dataset", "own_loss", "nips_targets"])
def test_an_example_is_short(name):
    assert len(Path(own_dataset.__file__).with_stem(name).read_text().splitlines()) < 30
