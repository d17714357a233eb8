"""The mean over a square around each pixel."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from advfast.ops.dispatch import backend_for, untraced
from advfast.ops.resample import resample


def box_blur(images: Tensor, width: int) -> Tensor:
    """`width` is odd. At a border, the mean is over the pixels that there are."""
    if images.dtype is torch.float32 and untraced([images]) and backend_for(images) == "cpp":
        return resample(images, *(_matrix(side, width) for side in images.shape[2:]))
    return reference(images, width)


def reference(images: Tensor, width: int) -> Tensor:
    rows = F.avg_pool2d(images, (width, 1), 1, (width // 2, 0), count_include_pad=False)
    return F.avg_pool2d(rows, (1, width), 1, (0, width // 2), count_include_pad=False)


def detail(images: Tensor, width: int) -> Tensor:
    """What that blur removes."""
    return images - box_blur(images, width)


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _matrix(side: int, width: int) -> Tensor:
    band = torch.ones(side, side, dtype=torch.float32, device="cpu")
    band = band.triu(-(width // 2)).tril(width // 2)
    return band / band.sum(1, keepdim=True)
