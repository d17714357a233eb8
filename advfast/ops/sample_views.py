"""Random parameters for `sic_views`."""

import math

import torch
from torch import Tensor

from advfast.errors import InputError

COLUMNS = (
    "flip", "brightness", "contrast", "saturation", "hue", "grey", "turns",
    "top", "left", "height", "width",
)  # fmt: skip
DEFAULT_STRENGTH = 0.25


def check_view_settings(strength: float, crop: float | None) -> None:
    if not 0 <= strength <= 1.25:
        raise InputError(f"strength must lie in [0, 1.25], not {strength}")
    if crop is not None and not (isinstance(crop, (int, float)) and 0 < crop <= 1):
        raise InputError(f"crop is the least share of the area to keep, in (0, 1], not {crop}")


def sample_views(
    n: int,
    *,
    square: bool = True,
    strength: float = DEFAULT_STRENGTH,
    crop: float | None = None,
    generator: torch.Generator | None = None,
    device: torch.device | str | None = None,
) -> Tensor:
    """Draw an (n, 11) fp32 tensor with one row of `COLUMNS` per image.

    An image is flipped with probability 0.5, jittered with 0.8 and made grey with 0.2. Strength 1
    is `ColorJitter(0.8, 0.8, 0.8, 0.2)`. Turns are 0 to 3, or 0 and 2 unless `square`. With `crop`,
    the appearance view keeps between that share of the area and all of it, at an aspect ratio of
    3/4 to 4/3 of the image's.
    """
    if n < 0:
        raise InputError(f"n must not be negative, but is {n}")
    check_view_settings(strength, crop)
    drawn_on = device if generator is None else generator.device
    draws = torch.rand(12, n, generator=generator, device=drawn_on, dtype=torch.float32)
    flip, jitter, grey, turn, top, left, area, aspect = draws[4:].unbind()
    change = (2 * draws[:4] - 1) * strength * (jitter < 0.8)
    area = 1 - area * (0.0 if crop is None else 1 - crop)
    stretch = ((aspect - 0.5) * (0.0 if crop is None else math.log(4 / 3))).exp()
    stretch = stretch.clamp(area.sqrt(), area.rsqrt())  # so that neither side exceeds the image
    columns = [
        (flip < 0.5).float(),
        *(1 + 0.8 * change[:3]).unbind(),
        0.2 * change[3],
        (grey < 0.2).float(),
        (4 * turn).floor() if square else 2 * (2 * turn).floor(),
        top,
        left,
        area.sqrt() / stretch,
        area.sqrt() * stretch,
    ]
    return torch.stack(columns, dim=1).to(device)
