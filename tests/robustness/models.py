"""Linear models, whose robust accuracy has a closed form."""

import torch
from torch import nn

import advfast


class Linear(nn.Module):
    def __init__(self, classes=5, before=None, after=None):
        super().__init__()
        weight = torch.randn(classes, 48, generator=torch.Generator().manual_seed(1))
        self.weight = nn.Parameter(weight)
        self.before, self.after = before or nn.Identity(), after or nn.Identity()

    def forward(self, x):
        return self.after((self.before(x).flatten(1) - 0.5) @ self.weight.T)


def data(classes=5, count=60):
    """No budget of these tests reaches 0 or 1. The first two images have wrong labels."""
    draws = torch.Generator().manual_seed(2)
    images = torch.randint(80, 176, (count, 3, 4, 4), generator=draws) / 255
    labels = Linear(classes)(images).argmax(1)
    labels[:2] = (labels[:2] + 1) % classes
    return images, labels


def radii(classes=5, norm="linf", count=60):
    """Each image's distance to the nearest other class."""
    (images, labels), weight = data(classes, count), Linear(classes).weight.detach()
    gaps = weight[labels][:, None] - weight
    leads = (gaps * (images.flatten(1) - 0.5)[:, None]).sum(2)
    return (leads / gaps.norm(1 if norm == "linf" else 2, 2)).nan_to_num(torch.inf).amin(1)


def audit(model, classes=5, count=60, **options):
    return advfast.audit(model, **{"data": data(classes, count), "progress": False} | options)
