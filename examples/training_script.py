"""Train a classifier on generated examples, in a plain PyTorch script with advfast's parts.

    python examples/training_script.py photos

`photos` has a folder for each class. In each epoch a generator learns to fool a frozen copy of
the classifier, and the classifier learns from clean and generated images. That hardens it against
this generator only: measure the result with a new attack, as in own_classifier.py.
"""

from pathlib import Path

import timm
import torch
import torch.nn.functional as F
import typer
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import advfast
from advfast.ops import cosine_loss, sample_views, sic_views, smooth_project

MEAN, STD, EPS = (0.5, 0.5, 0.5), (0.25, 0.25, 0.25), 8 / 255
normalise = transforms.Normalize(MEAN, STD)


def attacked(generator: nn.Module, clean: torch.Tensor) -> torch.Tensor:
    return smooth_project(clean + 2 * EPS * generator(clean).tanh(), clean, EPS, smooth="delta")


def main(
    photos: Path, architecture: str = "resnet18", size: int = 32, epochs: int = 10
) -> tuple[nn.Module, nn.Module]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    steps = [transforms.Resize(size), transforms.CenterCrop(size), transforms.ToTensor()]
    data = datasets.ImageFolder(photos, transforms.Compose(steps))
    loader = DataLoader(data, min(32, len(data)), shuffle=True, drop_last=True)
    model = timm.create_model(architecture, num_classes=len(data.classes)).to(device)
    generator = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 3, 3, padding=1)
    ).to(device)
    optimizer = torch.optim.Adam([*model.parameters(), *generator.parameters()], 2e-3)

    for epoch in range(1, epochs + 1):
        frozen = advfast.freeze(model)  # a snapshot, so it is taken anew in each epoch
        for clean, labels in loader:
            clean, labels = clean.to(device), labels.to(device)
            adversarial = attacked(generator, clean)
            params = sample_views(len(clean), device=device)
            views = sic_views(adversarial, params, mean=MEAN, std=STD)
            fooling = -cosine_loss(frozen(views), labels.repeat(3))  # away from the label

            both = torch.cat([clean, adversarial.detach()])
            learning = F.cross_entropy(model(normalise(both)), labels.repeat(2))

            optimizer.zero_grad()
            (fooling + learning).backward()  # each reaches only its own network
            optimizer.step()
        print(f"epoch {epoch}: generator {fooling.item():.3f}, classifier {learning.item():.3f}")
    return model.eval(), generator


if __name__ == "__main__":
    typer.run(main)
