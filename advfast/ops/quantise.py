"""Adversarial images as they would be saved: in 8 bits, and still within the budget."""

import math

import torch
from torch import Tensor

from advfast.eps import check_eps
from advfast.errors import InputError

_ROUND_OFF = 1e-4  # grey levels


def budget_levels(eps: float) -> int:
    """The whole grey levels that fit in `eps`."""
    check_eps(eps)
    levels = math.floor(255 * eps + _ROUND_OFF)
    if levels == 0:
        raise InputError(f"eps is {eps:g}, below 1/255, so a saved image could not change")
    return levels


def quantise(adversarial: Tensor, clean: Tensor, eps: float) -> Tensor:
    """Round to uint8, at most `budget_levels(eps)` from the clean image."""
    if adversarial.isnan().any():
        raise FloatingPointError("the adversarial images hold NaN")
    return rounded(adversarial, clean, eps).to(torch.uint8)


def as_floats(pixels: Tensor) -> Tensor:
    """A batch of uint8, or of floats in [0, 1], as channels-last fp32 in [0, 1]."""
    floats = pixels.to(torch.float32, memory_format=torch.channels_last)
    return floats if pixels.is_floating_point() else floats.div_(255)


def host_bytes(images: Tensor) -> Tensor:
    """Images in [0, 1] as uint8 on the CPU."""
    return (255 * images.detach()).round_().to(torch.uint8).cpu()


def rounded(adversarial: Tensor, clean: Tensor, eps: float) -> Tensor:
    """The same grey levels as floats, in which a NaN stays one."""
    # A clean value between two grey levels reaches fewer of them.
    reach, origin = budget_levels(eps) + _ROUND_OFF, 255 * clean
    low, high = (origin - reach).ceil_(), (origin + reach).floor_()
    return (255 * adversarial).round().clamp(low, high).clamp(0, 255)
