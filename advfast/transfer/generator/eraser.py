"""The part of a perturbation that hides the image's own texture."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from advfast.ops.box_blur import box_blur

_WIDTHS, _SHARES = (3, 9, 25), (1.0, 0.7, 0.2)


class Eraser(nn.Module):
    """A learned share of each of three bands of detail."""

    def __init__(self) -> None:
        super().__init__()
        self.shares = nn.Parameter(torch.tensor(_SHARES))

    def forward(self, images: Tensor) -> Tensor:
        levels = pairwise([images, *(box_blur(images, width) for width in _WIDTHS)])
        first, *others = (
            share * (smooth - sharp)
            for share, (sharp, smooth) in zip(self.shares, levels, strict=True)
        )
        return sum(others, first)
