"""Adversarial training with PGD (Madry et al. 2018), with the attack's passes on `freeze`.

    python examples/pgd_training.py photos

`photos` has a folder for each class. The attack sees the model in evaluation mode, with the weights
of the present step. `fused(model, x)` is `model(x)` in training, on the same layers as `freeze`.
"""

from collections.abc import Callable
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
import typer
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import advfast

EPS, STEP, ITERATIONS = 8 / 255, 2 / 255, 7


def pgd(model: Callable[[Tensor], Tensor], clean: Tensor, labels: Tensor) -> Tensor:
    low, high = (clean - EPS).clamp(min=0), (clean + EPS).clamp(max=1)
    x = (clean + torch.empty_like(clean).uniform_(-EPS, EPS)).clamp(low, high)
    for _ in range(ITERATIONS):
        loss = F.cross_entropy(model(x.requires_grad_()).float(), labels)
        (grad,) = torch.autograd.grad(loss, x)
        x = (x.detach() + STEP * grad.sign()).clamp(low, high)
    return x


def main(
    photos: Path, architecture: str = "resnet18", size: int = 32, epochs: int = 10
) -> nn.Module:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    steps = [transforms.Resize(size), transforms.CenterCrop(size), transforms.ToTensor()]
    data = datasets.ImageFolder(photos, transforms.Compose(steps))
    loader = DataLoader(data, min(128, len(data)), shuffle=True, drop_last=True)
    model = timm.create_model(architecture, num_classes=len(data.classes)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=5e-4)
    frozen = advfast.freeze(model)

    for epoch in range(1, epochs + 1):
        for clean, labels in loader:
            clean, labels = clean.to(device), labels.to(device)
            frozen.load_state_dict(model.state_dict())  # far cheaper than freezing again
            loss = F.cross_entropy(advfast.fused(model, pgd(frozen, clean, labels)), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: adversarial loss {loss.item():.3f}")
    return model.eval()


if __name__ == "__main__":
    typer.run(main)
