"""A small learned pattern that repeats over the image, and the windows on which it is learned."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advfast.ops.box_blur import detail

_PHOTO_SHARE = 0.8  # of a photo's side, since its subject is seldom at the border
_PHOTO_BLUR = 25  # pixels: what is coarser than this would only use up the budget


class Tiles(nn.ParameterList):
    """One tile for each target, as the sum of a full-size and a half-size layer."""

    def __init__(self, targets: int, side: int, channels: int = 3, chroma: float = 0.5) -> None:
        super().__init__(torch.zeros(targets, channels, n, n) for n in (side, -(-side // 2)))
        self.chroma = chroma

    def over(self, images: Tensor, slots: int | Tensor, *, shifted: bool = False) -> Tensor:
        """The tiles of `slots` repeated to the images' size, in (-1, 1), from random offsets if
        `shifted`. A batch of 1 stands for a pattern that all images share."""
        fine, coarse = self[0], self[1]
        if isinstance(slots, int):
            fine, coarse = fine[slots : slots + 1], coarse[slots : slots + 1]
        elif len(slots) < len(fine):
            fine, coarse, slots = fine.index_select(0, slots), coarse.index_select(0, slots), 0
        side, (height, width) = fine.shape[2], images.shape[2:]
        wrapped = F.pad(coarse, (1, 1, 1, 1), mode="circular")  # so that no seam shows
        doubled = F.interpolate(wrapped, scale_factor=2, mode="bilinear")
        scores = fine + doubled[:, :, 2 : 2 + side, 2 : 2 + side]
        # Steps in brightness are made longer than steps in colour, which find textures, not shapes.
        grey = (0.5 + 0.5 * fine.shape[1] ** 0.5 - self.chroma) * scores.mean(1, keepdim=True)
        tiles = (self.chroma * scores + grey).tanh()
        if isinstance(slots, Tensor):
            tiles = tiles.index_select(0, slots)
        if shifted:
            corners = torch.randint(side, (2, len(images)), device=images.device)
            return _cut(tiles.expand(len(images), -1, -1, -1), corners, height, width)
        return tiles.repeat(1, 1, -(-height // side), -(-width // side))[:, :, :height, :width]

    @torch.no_grad()
    def start_from(self, slot: int, photo: Tensor) -> None:
        """Let a tile start as the fine detail of a (C, H, W) photo."""
        height, width = (int(side * (1 - _PHOTO_SHARE) / 2) for side in photo.shape[1:])
        middle = photo[None, :, height : photo.shape[1] - height, width : photo.shape[2] - width]
        small = F.interpolate(middle, self[0].shape[2:], mode="bilinear", antialias=True)
        found = detail(small, _PHOTO_BLUR)[0]
        self[0][slot] = found / found.std().clamp(min=1 / 255)


def random_windows(images: Tensor, side: int) -> Tensor:
    """A square of `side` pixels from each of the images."""
    count, device = (len(images),), images.device
    corners = [torch.randint(whole - side + 1, count, device=device) for whole in images.shape[2:]]
    return _cut(images, corners, side, side)


def _cut(images: Tensor, corners: Iterable[Tensor], height: int, width: int) -> Tensor:
    """A part of each image from its (row, column) of `corners`, wrapping around the edges."""
    rows, columns = (
        (start[:, None] + torch.arange(length, device=images.device)) % whole
        for start, length, whole in zip(corners, (height, width), images.shape[2:], strict=True)
    )
    places = (rows[:, :, None] * images.shape[3] + columns[:, None, :]).flatten(1)
    # Unlike indexing, gather has a gradient that repeats exactly on several CPU threads.
    places = places[..., None].expand(-1, -1, images.shape[1])
    pixels = images.permute(0, 2, 3, 1).flatten(1, 2).gather(1, places)
    return pixels.unflatten(1, (height, width)).permute(0, 3, 1, 2)
