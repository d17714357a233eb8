"""The ops as a user would write them in plain PyTorch."""

import math

import torch
import torch.nn.functional as F

from advfast.ops.sic_views import reference

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SCALE = [1 / std for std in STD]
SHIFT = [-mean / std for mean, std in zip(MEAN, STD, strict=True)]
SIDE = 1 / (2 + math.exp(1 / 8))  # the outer tap at sigma 2
TAPS = torch.tensor([SIDE, 1 - 2 * SIDE, SIDE])
KERNEL = TAPS.outer(TAPS).repeat(3, 1, 1, 1)


def smooth_project(candidate, clean, eps):
    smoothed = F.conv2d(candidate, KERNEL.to(candidate.device), padding=1, groups=3)
    return smoothed.clamp(clean - eps, clean + eps).clamp(0, 1)


def smooth_project_slices(candidate, clean, eps):
    """Without the convolution, torch.compile can fuse the whole op."""
    x = F.pad(candidate, (1, 1, 1, 1))
    x = SIDE * (x[..., :-2, :] + x[..., 2:, :]) + (1 - 2 * SIDE) * x[..., 1:-1, :]
    x = SIDE * (x[..., :-2] + x[..., 2:]) + (1 - 2 * SIDE) * x[..., 1:-1]
    return x.clamp(clean - eps, clean + eps).clamp(0, 1)


def cosine_loss(logits, target):
    return 1 - (logits[:, target] / logits.norm(dim=1).clamp(min=1e-8)).mean()


def sic_views(images, params, dtype=torch.float32, crop=False):
    return reference(images, params, SCALE, SHIFT, dtype, crop)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False)


def forward_and_backward(function, x, *rest):
    x = x.detach().requires_grad_()
    outer = torch.randn_like(function(x, *rest))
    return lambda: torch.autograd.grad(function(x, *rest), x, outer)
