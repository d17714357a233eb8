"""The one view of the `fast` recipe."""

import torch
import torch.nn.functional as F
from torch import Tensor

_SCALE, _ASPECT = 0.3, 0.1  # as logarithms
_TURN, _SHIFT = 0.14, 0.1  # in radians, and in half sides


def zoomed(images: Tensor) -> Tensor:
    """Each image shrunk or enlarged at random, slightly turned and moved, and perhaps flipped.

    What lies beyond its border is mirrored. A third stay as they are, for a model that sees
    something else in a moved image.
    """
    draws = 2 * torch.rand(7, len(images), device=images.device, dtype=images.dtype) - 1
    scale, aspect, turn, across, down, flip = (draws[1:] * (draws[0] > -1 / 3)).unbind()
    wide = (_SCALE * scale + _ASPECT * aspect).exp() * torch.where(flip < 0, -1, 1)
    tall = (_SCALE * scale - _ASPECT * aspect).exp()
    cos, sin = (_TURN * turn).cos(), (_TURN * turn).sin()
    rows = [wide * cos, -tall * sin, _SHIFT * across, wide * sin, tall * cos, _SHIFT * down]
    grid = F.affine_grid(torch.stack(rows, 1).view(-1, 2, 3), list(images.shape), False)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
