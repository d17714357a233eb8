"""The random views of the iterative attacks. A whole batch shares each draw.

A view takes images, the random numbers and the model's height and width. Its resizes, pads and
crops are done on an identity matrix for each axis, and then reach the images in one pass.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from advfast.ops import sic_views
from advfast.ops.checks import trusted
from advfast.ops.resample import resample
from advfast.ops.sample_views import COLUMNS
from advfast.ops.uploads import upload
from advfast.transfer.transforms import placements

Sides = Sequence[int] | None  # None for models of several sizes, which each resize for themselves
View = Callable[[Tensor, torch.Generator, Sides], Tensor]

_DI_CHANCE, _DI_PAGE, _RDI_PAGE = 0.5, 1.1, 340 / 299
_SCALING_CHANCE, _MOST_SCALE = 0.9, 1.9
_LEAST_BLOCK, _USUAL_SIDE = 30, 224  # on a smaller side, blocks shrink in proportion
_CHANGES = ("flip", "hue", "brightness", "contrast", "saturation")
_UNCHANGED = dict.fromkeys(("brightness", "contrast", "saturation", "height", "width"), 1.0)
_TI_REACH, _TI_SIGMA = 2, 2 / 3


def _resized(matrix: Tensor, side: int, mode: str = "bilinear") -> Tensor:
    size, antialias = (side, matrix.shape[1]), mode == "bilinear" and side < len(matrix)
    return F.interpolate(matrix[None, None], size, mode=mode, antialias=antialias)[0, 0]


def _identity(side: int) -> Tensor:
    return torch.eye(side, dtype=torch.float32, device="cpu")


def _on_page(images: Tensor, draws: torch.Generator, size: Sides, page: float, mode: str) -> Tensor:
    sides, matrices = images.shape[2:], []
    placed = placements(sides, draws, (1, page), page)
    for axis, (side, (new, before, after)) in enumerate(zip(sides, placed, strict=True)):
        padded = F.pad(_resized(_identity(side), new, mode), (0, 0, before, after))
        matrices.append(_resized(padded, size[axis], mode) if size else padded)
    return resample(images, *matrices)


def diverse(images: Tensor, draws: torch.Generator, size: Sides) -> Tensor:
    """DI (Xie et al. 2019): half of the time, enlarged and put on a larger black page."""
    if torch.rand((), generator=draws) >= _DI_CHANCE:
        return images
    return _on_page(images, draws, size, _DI_PAGE, "bilinear")


def resized_diverse(images: Tensor, draws: torch.Generator, size: Sides) -> Tensor:
    """RDI (Zou et al. 2020), as CFM has it: every time, and by nearest neighbours."""
    return _on_page(images, draws, size, _RDI_PAGE, "nearest")


def scaled_blocks(images: Tensor, draws: torch.Generator, size: Sides) -> Tensor:
    """S4ST (Liu et al. 2024): a flip or a change of colour, then a scale for each block."""
    change, amount, grid = torch.rand(3, generator=draws).tolist()
    images = _changed(images, _CHANGES[int(change * len(_CHANGES))], amount)
    counts = (2, 3) if grid < 0.5 else (3, 2)
    heights, widths = (_cut(*x, draws) for x in zip(images.shape[2:], counts, strict=True))
    bands = (band.split(widths, 3) for band in images.split(heights, 2))
    return torch.cat([torch.cat([_scaled(x, draws) for x in band], 3) for band in bands], 2)


def _changed(images: Tensor, change: str, amount: float) -> Tensor:
    if change == "flip":
        return images.flip(3 if amount < 0.5 else 2)
    values = _UNCHANGED | {change: amount - 0.5 if change == "hue" else 2 * amount}
    params = upload(torch.tensor([values.get(name, 0.0) for name in COLUMNS]), images.device)
    with trusted():
        return sic_views(images, params.expand(len(images), -1)).chunk(3)[1]


def _cut(side: int, count: int, draws: torch.Generator) -> list[int]:
    """The lengths of `count` parts, uniform among those that are long enough."""
    least = max(_LEAST_BLOCK * min(side, _USUAL_SIDE) // _USUAL_SIDE, 1)
    count = min(count, side)
    spare = side - count * least
    cuts = sorted(int(x * (spare + 1)) for x in torch.rand(count - 1, generator=draws).tolist())
    return [least + end - start for start, end in pairwise([0, *cuts, spare])]


def _scaled(block: Tensor, draws: torch.Generator) -> Tensor:
    chance, scale, *places = torch.rand(4, generator=draws).tolist()
    if chance >= _SCALING_CHANCE:
        return block
    scale, matrices = 1 / _MOST_SCALE + scale * (_MOST_SCALE - 1 / _MOST_SCALE), []
    for side, place in zip(block.shape[2:], places, strict=True):
        part = max(round(side * min(scale, 1 / scale)), 1)  # the shrunk block, or the crop
        start = int(place * (side - part + 1))
        if scale < 1:
            margins = 0, 0, start, side - part - start
            matrices.append(F.pad(_resized(_identity(side), part), margins))
        else:
            matrices.append(_resized(_identity(side)[start : start + part], side))
    return resample(block, *matrices)


def blur(side: int) -> Tensor:
    """The matrix of TI's 5×5 Gaussian (Dong et al. 2019), with zero padding."""
    matrix = torch.zeros(side, side, dtype=torch.float32, device="cpu")
    taps = {x: math.exp(-0.5 * (x / _TI_SIGMA) ** 2) for x in range(-_TI_REACH, _TI_REACH + 1)}
    for offset, tap in taps.items():
        matrix.diagonal(offset).fill_(tap / sum(taps.values()))
    return matrix
